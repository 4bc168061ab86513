"""The work of heads.py as a plain script on transformers: SDPA, fused AdamW, and padding batch by batch."""

import argparse
import csv
import json
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
BATCH_SIZE = 32
TEST_BATCH_SIZE = 256 if DEVICE == "cuda" else 32


def read_table(path: Path, label: str) -> tuple[list[str], list[str]]:
    with path.open(newline="", encoding="utf-8") as table:
        rows = list(csv.DictReader(table))
    return [row["text"] for row in rows], [row[label] for row in rows]


def batches(encoded, order: list[int], size: int) -> Iterator[tuple[list[int], dict[str, torch.Tensor]]]:
    for start in range(0, len(order), size):
        rows = order[start : start + size]
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(encoded["input_ids"][row]) for row in rows], True)
        yield rows, {"input_ids": ids.to(DEVICE), "attention_mask": (ids != 0).to(DEVICE)}


def test_batches(encoded, by_length: bool) -> Iterator[tuple[list[int], dict[str, torch.Tensor]]]:
    lengths = list(map(len, encoded["input_ids"]))
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row] * by_length)
    return batches(encoded, order, TEST_BATCH_SIZE)


@torch.inference_mode()
def accuracy(model, tokenizer, texts: list[str], labels: list[int], by_length: bool) -> dict[str, float]:
    wanted, hits = torch.tensor(labels, device=DEVICE), 0
    for rows, batch in test_batches(tokenizer(texts, truncation=True, max_length=512), by_length):
        hits += (model.eval()(**batch).logits.argmax(1) == wanted[rows]).sum()
    return {"accuracy": int(hits) / len(labels)}


def fine_tune(options: argparse.Namespace, tokenizer, autocast) -> dict[str, float]:
    (texts, names), (test_texts, test_names) = (read_table(file, "category") for file in options.files)
    numbers = {name: number for number, name in enumerate(sorted(set(names)))}
    torch.manual_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        options.model, num_labels=len(numbers)
    )
    optimizer = torch.optim.AdamW(model.to(DEVICE).train().parameters(), 3e-4, fused=True)
    steps, labels = (
        -(-len(texts) // BATCH_SIZE),
        torch.tensor([numbers[name] for name in names], device=DEVICE),
    )
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    encoded = tokenizer(texts, truncation=True, max_length=512)
    for rows, batch in batches(encoded, torch.randperm(len(texts)).tolist(), BATCH_SIZE):
        with autocast:
            loss = model(**batch, labels=labels[rows]).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(options.save)
    with autocast:
        return accuracy(model, tokenizer, test_texts, [numbers[name] for name in test_names], options.sorted)


@torch.inference_mode()
def answer(options: argparse.Namespace, tokenizer) -> dict[str, float]:
    from megalith.eval import Scorer

    model = transformers.AutoModelForQuestionAnswering.from_pretrained(options.model).to(DEVICE)
    paragraphs = json.loads(options.files[0].read_bytes())["data"][0]["paragraphs"]
    asked = [(question, one["context"]) for one in paragraphs for question in one["qas"]]
    encoded = tokenizer(
        [question["question"].strip() for question, _ in asked],
        [context for _, context in asked],
        truncation="only_second",
        max_length=384,
        stride=128,
        return_overflowing_tokens=True,
        return_offsets_mapping=True,
    )
    best = [(-torch.inf, "")] * len(asked)
    for rows, batch in test_batches(encoded, options.sorted):
        output = model(**batch)
        ends = (logits.float().cpu() for logits in (output.start_logits, output.end_logits))
        for row, starts, stops in zip(rows, *ends, strict=True):
            parts, offsets = encoded.sequence_ids(row), encoded["offset_mapping"][row]
            first, size = parts.index(1), parts.count(1)
            later = torch.nn.functional.pad(stops[first : first + size], (0, 29), value=-torch.inf).unfold(
                0, 30, 1
            )
            score, place = (starts[first : first + size, None] + later).flatten().max(0)
            (start, more), number = divmod(int(place), 30), encoded["overflow_to_sample_mapping"][row]
            text = asked[number][1][offsets[first + start][0] : offsets[first + start + more][1]]
            best[number] = max(best[number], (float(score), text))
    labels = [[one["text"] for one in question["answers"]] for question, _ in asked]
    return Scorer("squad").score([text for _, text in best], labels)


def main() -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("workload", "model", "dtype"):
        parser.add_argument(name)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--sorted", action="store_true", help="test the rows in the order of their length")
    parser.add_argument("--save", type=Path)
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    autocast = torch.autocast(DEVICE, torch.bfloat16, enabled=options.dtype == "bf16")
    if options.workload == "banking77":
        return fine_tune(options, tokenizer, autocast)
    with autocast:
        if options.workload == "test-qa":
            return answer(options, tokenizer)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(options.model).to(DEVICE)
        texts, names = read_table(options.files[0], "label")
        numbers = {name: number for number, name in model.config.id2label.items()}
        return accuracy(model, tokenizer, texts, [numbers[name] for name in names], options.sorted)


if __name__ == "__main__":
    print(json.dumps(main()))
