"""Continues ModernBERT-base's masked-token training on rows of 2,048 tokens, beside transformers' Trainer.

The size is the number of steps. A step is one row on a CPU, and eight on a GPU. Every side loads the model, trains
with AdamW and 30% masking, and saves the model and the optimizer's state.
"""

import time
from pathlib import Path

from side_by_side import Workload, call, command, device, main

MODEL = "answerdotai/ModernBERT-base"
LENGTH, MASKED, RATE = 2048, 0.3, 2e-5


def sides(folder, options):
    """Writes documents of one row each, cut from WikiText-2, and returns the sides."""
    from huggingface_hub import snapshot_download

    from megalith.indexed_data import IndexedDatasetWriter
    from megalith.tokenize import load_tokenizer

    model = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    tokenizer, batch = load_tokenizer(model), 8 if device() == "cuda" else 1
    text = (options.data / "wikitext-2" / "test-raw-joined.txt").read_text()
    width = LENGTH - 2
    ids = tokenizer.encode(text[: 8 * width * batch * options.size])
    rows = [ids[start : start + width] for start in range(0, len(ids) - width + 1, width)]
    with IndexedDatasetWriter(folder / "rows", vocab_size=tokenizer.vocab_size) as writer:
        for row in rows:
            writer.add_document([row])
    framed = [[tokenizer.cls_id, *row, tokenizer.sep_id] for row in rows]
    (folder / "rows.txt").write_text("\n".join(" ".join(map(str, row)) for row in framed))

    settings = {
        "init_from": model,
        "data.prefixes": folder / "rows",
        "data.split": "1,0,0",
        "data.seq_length": LENGTH,
        "data.short_probability": 0,
        "data.mask_probability": MASKED,
        "batch.micro_size": batch,
        "batch.global_size": batch,
        "duration.steps": options.size,
        "optimizer.lr": RATE,
        "precision.dtype": options.dtype,
        "hardware.devices": 1,
        "log.every": 1,
    }
    words = [f"{key}={value}" for key, value in settings.items()]
    return {
        "megalith": command("train", *words, f"run_dir={folder}/command"),
        "megalith-python": call(train_from_python, words, folder / "python", batch * LENGTH),
        "transformers": call(train_in_transformers, model, folder, batch, options.size, options.dtype),
    }


def train_from_python(words, folder, tokens):
    import json
    from statistics import median

    from megalith.train import train

    train([*words, f"run_dir={folder}"])
    rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return {
        "step_seconds": median(
            tokens / row["tokens_per_second"] for row in rows if "tokens_per_second" in row
        )
    }


def train_in_transformers(model, folder, batch, steps, dtype):
    from itertools import pairwise
    from statistics import median

    import transformers

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            times.append(time.perf_counter())

        on_step_end = on_train_begin

    times = []
    rows = [
        {"input_ids": [*map(int, line.split())]} for line in Path(folder, "rows.txt").read_text().splitlines()
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    arguments = transformers.TrainingArguments(
        f"{folder}/transformers",
        per_device_train_batch_size=batch,
        max_steps=steps,
        learning_rate=RATE,
        bf16=dtype == "bf16",
        report_to=[],
    )
    transformers.Trainer(
        # Like Megalith, it then computes logits at the masked positions only.
        transformers.AutoModelForMaskedLM.from_pretrained(model, sparse_prediction=True),
        arguments,
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=MASKED),
        rows,
        callbacks=[Clock()],
    ).train()
    return {"step_seconds": median(later - earlier for earlier, later in pairwise(times))}


if __name__ == "__main__":
    main(__doc__, {"modernbert": Workload(sides, size=8, target=2)})
