"""SmolLM2-135M beside its peers: ARC-Easy with five shots, and greedy answers to 64 prompts or to one.

python benchmarks/language_model.py [arc] [answers] [one-answer] [--size ROWS] [--dtype bf16] [--json FILE]

The peers sort their rows by length, and each runs at two batch sizes. `work_seconds` leaves imports and loading out.
Without the published model or the data, it takes random weights of that shape and random texts of those lengths.
"""

import argparse
import json
import random
import time
from pathlib import Path
from typing import Any

from side_by_side import Row, Side, Workload, call, command, device, main
from smollm2 import random_text, smollm2

SHOTS, MAX_NEW_TOKENS = 5, 128
TORCH_DTYPES = {"fp32": "float32", "bf16": "bfloat16"}


def write_rows(path: Path, rows: list[Row]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_rows(path: str | Path) -> list[Row]:
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def peer_batch_sizes(rows: int) -> list[int]:
    return sorted({min(rows, size) for size in ((64, 256) if device() == "cuda" else (8, 32))})


def arc_sides(folder: Path, options: argparse.Namespace) -> dict[str, Side]:
    """The file's last questions are the shots, and its first ones are scored."""
    source, rng = options.data / "arc-easy/arc_easy.jsonl", random.Random(0)
    model, is_real = smollm2(folder, source)
    if is_real:
        rows = [
            {"question": f"{row['query']}\nAnswer:", "choices": row["choices"], "answer": row["gold"]}
            for row in read_rows(source)
        ]
    else:
        rows = [
            {
                "question": random_text(rng, 8, 2.4),
                "choices": [random_text(rng, 1, 0.9) for _ in "ABCD"],
                "answer": 0,
            }
            for _ in range(options.size + SHOTS)
        ]
    test = write_rows(folder / "test.jsonl", rows[:-SHOTS][: options.size])
    shots = write_rows(folder / "shots.jsonl", rows[-SHOTS:])
    words = ["--input", test, "--shots", SHOTS, "--examples", shots, "--dtype", options.dtype, "--json"]
    return {
        "megalith": command("test", model, *words, show=("accuracy", "accuracy_norm")),
        "megalith-python": call(our_arc, model, test, shots, options.dtype),
        **{
            f"lm-eval-{size}": call(peer_arc, model, test, shots, options.dtype, size)
            for size in peer_batch_sizes(4 * options.size)
        },
    }


def our_arc(model: str, test: str, shots: str, dtype: str) -> Row:
    from megalith.train import evaluate

    scores = evaluate(model, test, shots=SHOTS, examples=shots, dtype=dtype)
    return {name: scores[name] for name in ("accuracy", "accuracy_norm")}


def peer_arc(model: str, test: str, shots: str, dtype: str, batch_size: int) -> Row:
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    task = {
        "task": "arc",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": test, "train": shots}, "cache_dir": str(Path(test).parent)},
        "test_split": "test",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": "first_n"},
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
    }
    report = simple_evaluate(
        HFLM(model, device=device(), dtype=TORCH_DTYPES[dtype], batch_size=batch_size),
        tasks=[task],
        task_manager=TaskManager(include_defaults=False),
        num_fewshot=SHOTS,
        bootstrap_iters=0,
        log_samples=False,
    )["results"]["arc"]
    return {"accuracy": report["acc,none"], "accuracy_norm": report["acc_norm,none"]}


def answer_sides(folder: Path, options: argparse.Namespace) -> dict[str, Side]:
    """The prompts are Dolly's first instructions, some of which come with a passage."""
    source, rng = options.data / "dolly/dolly_hhrlhf_train_small.jsonl", random.Random(0)
    model, is_real = smollm2(folder, source)
    if is_real:
        bare = (
            row["prompt"].partition("### Instruction:")[2].partition("### Response:")[0]
            for row in read_rows(source)
        )
        texts = [text.strip() for text in bare if len(text) < 4000][: options.size]
    else:
        texts = [random_text(rng, 5, 3.4) for _ in range(options.size)]
    file = write_rows(folder / "prompts.jsonl", [{"prompt": text} for text in texts])
    words = ["--chat", "--input", file, "--max-new-tokens", MAX_NEW_TOKENS, "--dtype", options.dtype]
    return {
        "megalith": command("predict", model, *words, "--output", folder / "answers.jsonl"),
        "megalith-python": call(our_answers, model, texts, options.dtype),
        **{
            f"transformers-{size}": call(peer_answers, model, texts, options.dtype, size)
            for size in peer_batch_sizes(len(texts))
        },
    }


def our_answers(model: str, texts: list[str], dtype: str) -> Row:
    from megalith.train import Decoding, Predictor

    predictor = Predictor(model, dtype=dtype)
    began = time.perf_counter()
    return answered(predictor.predict(texts, Decoding(max_new_tokens=MAX_NEW_TOKENS), chat=True), began)


def peer_answers(model: str, texts: list[str], dtype: str, batch_size: int) -> Row:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    network: Any = AutoModelForCausalLM.from_pretrained(model, dtype=TORCH_DTYPES[dtype]).to(device())
    began, answers = time.perf_counter(), []
    chats = [[{"role": "user", "content": text}] for text in texts]
    prompts = sorted(tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"], key=len)
    for start in range(0, len(prompts), batch_size):
        batch = tokenizer.pad({"input_ids": prompts[start : start + batch_size]}, return_tensors="pt").to(
            device()
        )
        output = network.generate(**batch, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)
        answers += tokenizer.batch_decode(output[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
    return answered(answers, began)


def answered(answers: list[str], began: float) -> Row:
    """Returns the time since `began`, and the answers' size, which is the same on both sides if they agree."""
    return {
        "work_seconds": time.perf_counter() - began,
        "characters": sum(len(text.strip()) for text in answers),
    }


if __name__ == "__main__":
    main(
        __doc__,
        {
            "arc": Workload(arc_sides, size=2371 if device() == "cuda" else 100, target=2),
            "answers": Workload(answer_sides, size=64, target=2),
            "one-answer": Workload(answer_sides, size=1),
        },
    )
