"""Time and peak memory of the commands on a usual job, and on ten times the corpus, steps or predictions.

Each command is a process of its own, so its figures include starting Python and importing.
"""

import csv
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import numpy as np
import yaml

WORDS = [f"w{number}" for number in range(995)]
SETTINGS = {
    "model": {"family": "gpt", "num_layers": 1, "hidden_size": 16, "num_heads": 2, "max_positions": 32},
    "tokenizer": {"source": "vocab.txt"},
    "data": {"prefixes": "corpus_text_document", "seq_length": 32},
    "batch": {"micro_size": 4},
    "duration": {"epochs": 1},
    "optimizer": {"lr": 1e-3},
    "precision": {"dtype": "fp32"},
    "hardware": {"accelerator": "cpu"},
    "validation": {"every": 100, "batches": 2, "test_batches": 0},
    "log": {"every": 1},
}
# name -> (what grows, its usual size, the command)
JOBS = {
    "preprocess": (
        "MB",
        4,
        "preprocess --input corpus.jsonl --output-prefix corpus --tokenizer vocab.txt --append-eod --workers 1",
    ),
    **{
        f"preprocess {name}": (
            "MB",
            4,
            f"preprocess --input {given} --output-prefix other --tokenizer vocab.txt --workers 1",
        )
        for name, given in {
            **{kind: f"corpus.{kind}" for kind in ("csv", "tsv", "json", "parquet", "txt", "txt.gz")},
            "one document": "long.txt --split-sentences",
        }.items()
    },
    "check, pairs": ("MB", 4, "check pairs.yaml"),
    "check, chats": ("MB", 4, "check chats.yaml"),
    "check, classes": ("MB", 4, "check classes.yaml"),
    "data verify": ("MB", 4, "data verify corpus_text_document --vocab-size 1000"),
    "check --build-indices": ("MB", 4, "check settings.yaml --build-indices"),
    "train": ("steps", 200, "train settings.yaml duration.steps={size}"),
    "report": ("rows", 30_000, "report logged"),
    "eval": ("rows", 50_000, "eval predictions.jsonl"),
    **{f"eval {kind}": ("rows", 50_000, f"eval predictions.{kind}") for kind in ("csv", "json", "parquet")},
}


def write_inputs(folder: Path, scale: int) -> None:
    """Line by line, since a child's peak memory is never below that of this process."""
    generator = np.random.default_rng(0)

    def text(words: int) -> str:
        return " ".join(WORDS[n] for n in generator.integers(len(WORDS), size=words).tolist())

    def write(name: str, rows: Iterable[object]) -> None:
        with (folder / name).open("w") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)

    (folder / "logged").mkdir(parents=True)
    (folder / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]))
    (folder / "settings.yaml").write_text(yaml.safe_dump(SETTINGS))
    write("corpus.jsonl", ({"text": text(202)} for _ in range(1000 * scale * JOBS["preprocess"][1])))
    pairs = (text(6).rsplit(" ", 3) for _ in range(scale * JOBS["eval"][1]))
    write(
        "predictions.jsonl", ({"input": a, "pred": f"{b} {c}", "label": f"{c} {d}"} for a, b, c, d in pairs)
    )
    names = ("loss", "lr", "grad_norm", "tokens_per_second")
    steps = range(1, scale * JOBS["report"][1] + 1)
    write("logged/metrics.jsonl", ({"step": step, **dict.fromkeys(names, 1 + step**-0.5)} for step in steps))


def write_other_kinds(folder: Path) -> None:
    """The same rows as tables and as text. It runs in a process of its own."""
    import pyarrow.json
    import pyarrow.parquet

    for name in ("predictions", "corpus"):
        table = pyarrow.json.read_json(folder / f"{name}.jsonl")
        pyarrow.parquet.write_table(table, folder / f"{name}.parquet")
        (folder / f"{name}.json").write_text(json.dumps(rows := table.to_pylist(), indent=1))
        for kind, separator in (("csv", ","), ("tsv", "\t")):
            with (folder / f"{name}.{kind}").open("w", newline="") as file:
                numbered = ([number, *row.values()] for number, row in enumerate(rows))
                csv.writer(file, delimiter=separator).writerows([["", *rows[0]], *numbered])
    text = "".join(row["text"] + "\n" for row in rows)
    (folder / "corpus.txt").write_text(text)
    (folder / "corpus.txt.gz").write_bytes(gzip.compress(text.encode(), 1))
    (folder / "long.txt").write_text(text.replace("\n", ". W"))
    pairs = {"train": {"files": "corpus.csv"}, "columns": {"source": "text", "target": "text"}}
    settings = SETTINGS | {"model": SETTINGS["model"] | {"family": "t5", "max_positions": 512}, "data": pairs}
    (folder / "pairs.yaml").write_text(yaml.safe_dump(settings))
    labelled = ({"prompt": row["text"], "response": row["text"].split()[0]} for row in rows)
    (folder / "labelled.jsonl").write_text("".join(json.dumps(row) + "\n" for row in labelled))
    for name, family, data in (
        ("chats", "gpt", {"kind": "chat"}),
        ("classes", "bert", {"kind": "classification", "columns": {"text": "prompt", "label": "response"}}),
    ):
        own = {
            "model": settings["model"] | {"family": family},
            "data": data | {"train": {"files": "labelled.jsonl"}},
        }
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(SETTINGS | own))


def measure(folder: Path, command: str) -> tuple[float, float, float]:
    """Seconds, CPU seconds, and peak MiB."""
    start = time.perf_counter()
    with (folder / "output").open("w") as output:
        words = [sys.executable, "-m", "megalith", *command.split()]
        process = subprocess.Popen(words, cwd=folder, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit((folder / "output").read_text())
    peak = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak


@click.command(help=__doc__)
def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch  # So that every file is tokenized anew.
        folders = {scale: Path(scratch, str(scale)) for scale in (1, 10)}
        for scale, folder in folders.items():
            write_inputs(folder, scale)
            with ProcessPoolExecutor(1) as pool:
                pool.submit(write_other_kinds, folder).result()
        print(f"{'':<24}{'size':>16}{'seconds':>10}{'CPU':>8}{'MiB':>8}")
        for name, (unit, usual, command) in JOBS.items():
            for scale, folder in folders.items():
                wall, cpu, peak = measure(folder, command.format(size=usual * scale))
                print(
                    f"{name:<24}{f'{usual * scale:,} {unit}':>16}{wall:10.1f}{cpu:8.1f}{peak:8.0f}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
