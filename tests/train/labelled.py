"""Tiny labelled files, and a tiny encoder to train on them."""

import csv
import json
import random
from unittest.mock import patch

from megalith.train import train
from tests.ranks import on_ranks
from tests.train.runs import VOCAB, Run

WORDS = [word for word in VOCAB.read_text().split() if word.isalpha() and word.isascii() and len(word) > 2][
    :30
]
FILES = {"classification": "classes.csv", "tagging": "tags.conll", "spans": "spans.json"}
TINY = [
    *("model.family=bert", "model.num_layers=2", "model.hidden_size=16", "model.num_heads=4"),
    *("model.max_positions=32", "model.init_std=0.2", "model.norm_position=post"),
    *("model.hidden_dropout=0", "model.attention_dropout=0"),
    *("tokenizer.type=BertWordPieceLowerCase", f"tokenizer.vocab_file={VOCAB}"),
]
SHORT = [
    *(
        "batch.micro_size=4",
        "batch.global_size=8",
        "duration.steps=3",
        "optimizer.lr=0.01",
        "optimizer.epsilon=1e-3",
    ),
    *("precision.dtype=fp32", "hardware.accelerator=cpu", "log.every=1", "log.tensorboard=false"),
]


def write_table(path, *rows, delimiter=","):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)
    return path


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def write_sets(folder):
    """For each kind a `train.` and a `dev.` file. Some examples need several rows of 16 tokens."""
    rng = random.Random(0)

    def words(least, most):
        return [rng.choice(WORDS) + rng.choice(["", "", "s"]) for _ in range(rng.randint(least, most))]

    for part, count in (("train", 30), ("dev", 11)):
        labels = [["good", "bad", "so so"][row % 3] for row in range(count)]
        rows = [(" ".join(words(1, 14)), " ".join(words(1, 9)), label) for label in labels]
        write_table(folder / f"{part}.classes.csv", ("text", "text_pair", "label"), *rows)
        sentences = [words(1, 20) for _ in range(count)]
        tags = ["O", "B-PER", "I-PER", "B-LOC"]
        lines = ["".join(f"{word} NN {tags[len(word) % 4]}\n" for word in one) for one in sentences]
        (folder / f"{part}.tags.conll").write_text("-DOCSTART- -X- O\n\n" + "\n".join(lines))
        paragraphs = []
        for number in range(count):
            context = words(3, 25)
            place = rng.randrange(len(context))
            answer = {
                "text": " ".join(context[place : place + 2]),
                "answer_start": sum(len(w) + 1 for w in context[:place]),
            }
            asked = {
                "id": f"q{number}",
                "question": " ".join(words(1, 2)),
                "answers": [answer] * bool(number % 4),
            }
            paragraphs.append({"context": " ".join(context), "qas": [asked]})
        (folder / f"{part}.spans.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    return folder


def settings(sets, kind, *overrides):
    files = [
        f"data.{part}.files={sets}/{name}.{FILES[kind]}"
        for part, name in (("train", "train"), ("validation", "dev"))
    ]
    start = [] if any(one.startswith("init_from=") for one in overrides) else TINY
    return [*start, *SHORT, f"data.kind={kind}", "data.max_length=16", *files, *overrides]


def tune(folder, sets, kind, *overrides):
    with patch("megalith.train.preflight.hardware.launch", on_ranks):
        train([*settings(sets, kind, *overrides), f"run_dir={folder}"])
    return Run(folder)
