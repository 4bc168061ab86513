"""Greedy answers to SQuAD questions from Megalith and from transformers: their agreement and speed.

    python benchmarks/t5_generate.py dev-v1.1.json [--questions 200] [--device cuda]

Both sides get the same batches, sorted by length, in fp32. Loading and tokenizing are not timed.
"""

import argparse
import json
import time
from collections import Counter
from pathlib import Path

import torch
from transformers import AutoTokenizer, T5ForConditionalGeneration

from megalith.models import generate, load_model

MODELS = ["google-t5/t5-small", "google/flan-t5-small"]
MAX_NEW_TOKENS = 32


def read_prompts(path: Path, count: int) -> list[str]:
    """Questions spread evenly over the file, since neighbours share their context."""
    prompts = [
        f"question: {question['question']} context: {paragraph['context']}"
        for article in json.loads(path.read_bytes())["data"]
        for paragraph in article["paragraphs"]
        for question in paragraph["qas"]
    ]
    return prompts[:: max(len(prompts) // count, 1)][:count]


def compare(name: str, texts: list[str], batch_size: int, device: str) -> bool:
    tokenizer = AutoTokenizer.from_pretrained(name)
    eos = tokenizer.eos_token_id
    prompts = sorted(tokenizer(texts, truncation=True, max_length=512).input_ids, key=len)
    model = load_model(name, device=device)
    peer = T5ForConditionalGeneration.from_pretrained(name, dtype=torch.float32).to(device)

    def ours(batch: list[list[int]]) -> list[list[int]]:
        return generate(model, batch, eos_id=eos, max_new_tokens=MAX_NEW_TOKENS)

    def theirs(batch: list[list[int]]) -> list[list[int]]:
        inputs = tokenizer.pad({"input_ids": batch}, return_tensors="pt").to(device)
        rows = peer.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS, do_sample=False, num_beams=1).tolist()
        return [row[1 : row.index(eos) if eos in row else None] for row in rows]

    for warm_up in (ours, theirs):
        warm_up(prompts[:1])
    seconds = Counter()
    same = 0
    # The sides take turns, so that a change in the machine's load falls on both.
    for start in range(0, len(prompts), batch_size):
        answers = []
        for side in (ours, theirs):
            began = time.perf_counter()
            answers.append(side(prompts[start : start + batch_size]))
            seconds[side] += time.perf_counter() - began
        same += sum(left == right for left, right in zip(*answers, strict=True))
    print(
        f"{name}: {same} of {len(prompts)} answers are the same; questions/s: "
        f"megalith {len(prompts) / seconds[ours]:.1f}, transformers {len(prompts) / seconds[theirs]:.1f} "
        f"({seconds[theirs] / seconds[ours]:.2f}x)"
    )
    return same == len(prompts)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("squad", type=Path, help="a dataset in SQuAD's JSON format")
    parser.add_argument("--questions", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    texts = read_prompts(arguments.squad, arguments.questions)
    agreed = [compare(name, texts, arguments.batch_size, arguments.device) for name in MODELS]
    if not all(agreed):
        raise SystemExit("some answers differ")


if __name__ == "__main__":
    main()
