"""Trains and runs all-MiniLM-L6-v2 beside sentence-transformers.

contrastive*  Steps of 256 pairs with gradient caching; the size is the number of steps. No batch repeats a text, and
              dropout is off unless the name says otherwise, so every side should give the same `last_loss`. The peer
              runs in a bare loop, without its trainer, and saves no optimizer state.
encode*       Distinct texts to an .npy file; the size is their number.

The long texts are SQuAD's paragraphs and the paragraphs of novels, and the short ones STS-B's sentences and SQuAD's
questions.
"""

import csv
import json
import random
import shutil
import time
from functools import partial
from pathlib import Path

from side_by_side import Workload, call, command, device, main

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH, RATE = 256, 2e-5
# The peer's fastest sizes, on a CPU and on a GPU, for long texts and for short ones.
PEER_MINI_BATCH = {"cpu": (8, 64), "cuda": (256, 256)}
PEER_ENCODING_BATCH = {"cpu": (16, 128), "cuda": (256, 1024)}


def squad_pairs(data):
    articles = json.loads((data / "squad" / "dev-v1.1.rebuilt.json").read_text())["data"]
    paragraphs = (paragraph for article in articles for paragraph in article["paragraphs"])
    return [
        (asked["question"], paragraph["context"]) for paragraph in paragraphs for asked in paragraph["qas"]
    ]


def batches_without_repeats(pairs, steps):
    """Returns the rows of so many batches. The peer would take a repeated text for a negative."""
    rows, rng = [], random.Random(0)
    for _ in range(steps):
        seen, end = set(), len(rows) + BATCH
        for pair in rng.sample(pairs, len(pairs)):
            texts = {" ".join(text.lower().split()) for text in pair}
            if len(rows) < end and len(texts - seen) == 2:
                seen |= texts
                rows.append({"query": pair[0], "positive": pair[1]})
    return rows


def download():
    from huggingface_hub import snapshot_download

    return snapshot_download(MODEL, allow_patterns=["*.json", "vocab.txt", "model.safetensors"])


def contrastive_sides(folder, options, *, is_short=False, dropout=0.0):
    if is_short:
        with (options.data / "stsb" / "stsb-en-train.csv").open(newline="") as file:
            pairs = [row[:2] for row in csv.reader(file) if float(row[2]) >= 3]
    else:
        pairs = squad_pairs(options.data)
    rows = batches_without_repeats(pairs, options.size)
    (folder / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    model = shutil.copytree(download(), folder / "model")
    config = json.loads((model / "config.json").read_text())
    config |= {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    (model / "config.json").write_text(json.dumps(config))
    settings = {
        "init_from": model,
        "data.kind": "embedding",
        "data.train.files": folder / "pairs.jsonl",
        "data.shuffle": "false",
        "batch.global_size": BATCH,
        **({"batch.micro_size": BATCH} if device() == "cuda" else {}),
        "optimizer.lr": RATE,
        "optimizer.weight_decay": 0,
        "optimizer.clip": 1,
        "schedule.kind": "constant",
        "schedule.warmup": 0,
        "precision.dtype": options.dtype,
        "hardware.devices": 1,
        "log.every": 1,
    }
    words = [f"{key}={value}" for key, value in settings.items()]
    mini_batch = PEER_MINI_BATCH[device()][is_short]
    return {
        "megalith": call(train_by_command, words, folder / "command"),
        "megalith-python": call(train_from_python, words, folder / "python"),
        "sentence-transformers": call(train_in_peer, model, folder, mini_batch, options.dtype),
    }


def train_by_command(words, folder):
    from megalith.cli import main as megalith

    megalith(["train", *words, f"run_dir={folder}", "log.timers=true"], standalone_mode=False)
    return steps_in(folder)


def train_from_python(words, folder):
    from megalith.train import train

    train([*words, f"run_dir={folder}", "log.timers=true"])
    return steps_in(folder)


def steps_in(folder):
    rows = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return {"work_seconds": sum(row["step_seconds"] for row in rows), "last_loss": rows[-1]["loss"]}


def train_in_peer(name, folder, mini_batch, dtype):
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import CachedMultipleNegativesRankingLoss
    from sentence_transformers.util import batch_to_device

    model = SentenceTransformer(name, device=device()).train()
    rows = [json.loads(line) for line in Path(folder, "pairs.jsonl").read_text().splitlines()]
    loss_of = CachedMultipleNegativesRankingLoss(model, mini_batch_size=mini_batch)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0, fused=True)
    began = time.perf_counter()
    for start in range(0, len(rows), BATCH):
        sides = ([row[key] for row in rows[start : start + BATCH]] for key in ("query", "positive"))
        with torch.autocast(device(), torch.bfloat16, dtype == "bf16"):
            loss = loss_of([batch_to_device(model.preprocess(texts), model.device) for texts in sides], None)
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    result = {"last_loss": loss.item(), "work_seconds": time.perf_counter() - began}
    model.save(f"{folder}/peer", create_model_card=False)
    return result


def encoding_sides(folder, options, *, is_short=False):
    if is_short:
        texts = [question for question, _ in squad_pairs(options.data)]
    else:
        books = (options.data / "english" / "books.jsonl").read_text().splitlines()
        texts = [text for book in books for text in json.loads(book)["text"].split("\n\n")]
    texts = list(dict.fromkeys(" ".join(text.split()) for text in texts))
    file, model = folder / "texts.txt", download()
    file.write_text("\n".join(random.Random(0).sample(texts, min(options.size, len(texts)))) + "\n")
    return {
        "megalith": command(
            "predict", model, "--input", file, "--output", folder / "a.npy", "--dtype", options.dtype
        ),
        "megalith-python": call(encode_from_python, model, file, options.dtype),
        "sentence-transformers": call(
            encode_in_peer, model, file, PEER_ENCODING_BATCH[device()][is_short], options.dtype
        ),
    }


def encode_from_python(model, file, dtype):
    from megalith.train import Predictor

    return timed_encoding(Predictor(model, dtype=dtype).predict, file)


def encode_in_peer(name, file, batch_size, dtype):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(name, device=device())
    return timed_encoding(
        partial((model.bfloat16() if dtype == "bf16" else model).encode, batch_size=batch_size), file
    )


def timed_encoding(encode, file):
    import numpy as np

    texts, began = Path(file).read_text().splitlines(), time.perf_counter()
    vectors = np.asarray(encode(texts), np.float32)
    seconds = time.perf_counter() - began
    np.save(Path(file).with_name("b.npy"), vectors)
    return {"encoding_seconds": seconds, "mean_first_number": float(vectors[:, 0].mean())}


if __name__ == "__main__":
    main(
        __doc__,
        {
            "contrastive": Workload(contrastive_sides, size=4, target=2),
            "contrastive-short": Workload(partial(contrastive_sides, is_short=True), size=16, target=2),
            "contrastive-dropout": Workload(partial(contrastive_sides, dropout=0.1), size=4, target=2),
            "encode": Workload(encoding_sides, size=10_000, target=1.2),
            "encode-short": Workload(partial(encoding_sides, is_short=True), size=10_000, target=1.2),
        },
    )
