"""Tiny files of queries and of scored pairs, and tiny models to train on them."""

import random
from unittest.mock import patch

import torch
from torch.nn import functional as F

from megalith import models
from megalith.tokenize import build_tokenizer
from megalith.train import train
from tests.ranks import on_ranks
from tests.train.labelled import SHORT, WORDS, write_lines, write_table
from tests.train.runs import VOCAB, Run

TOKENIZER = build_tokenizer("BertWordPieceLowerCase", vocab_file=str(VOCAB))
_SHAPE = {
    "num_layers": 2,
    "hidden_size": 16,
    "num_heads": 4,
    "max_positions": 32,
    "init_std": 0.2,
    "vocab_size": TOKENIZER.vocab_size,
    "hidden_dropout": 0,
    "attention_dropout": 0,
}
CONFIGS = {"bert": models.BertConfig(**_SHAPE, norm_position="post"), "gpt": models.GptConfig(**_SHAPE)}


def _texts(seed, count):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(2, 12))) for _ in range(count)]


def _queries():
    """The first eight rows have each kind of repeated text."""
    texts = iter(_texts(0, 200))
    rows = [
        {"query": next(texts), "positive": next(texts), "negatives": [next(texts) for _ in range(number % 3)]}
        for number in range(21)
    ]
    rows[3]["positive"] = rows[0]["positive"]
    rows[5]["query"] = rows[1]["query"]
    rows[2]["negatives"][0] = rows[4]["positive"]
    rows[7]["negatives"][0] = rows[6]["query"]
    return rows


QUERIES = _queries()
PAIRS = list(zip(_texts(1, 19), _texts(2, 19), [number * 7 % 11 / 2 for number in range(19)], strict=True))


def write_files(folder):
    """queries.jsonl, pairs.csv, and a pretrained model in `bert` and in `gpt`."""
    write_lines(folder / "queries.jsonl", QUERIES)
    write_table(folder / "pairs.csv", ("sentence1", "sentence2", "score"), *PAIRS)
    for name, config in CONFIGS.items():
        models.save_model(config, models.initial_weights(config), folder / name)
        TOKENIZER.save(folder / name)
    return folder


def settings(files, *overrides, kind="embedding", file="queries.jsonl"):
    data = [f"data.{part}.files={files / file}" for part in ("train", "validation")]
    return [f"init_from={files / 'bert'}", *SHORT, f"data.kind={kind}", *data, *overrides]


def tune(folder, files, *overrides, **options):
    with patch("megalith.train.preflight.hardware.launch", on_ranks):
        train([*settings(files, *overrides, **options), f"run_dir={folder}"])
    return Run(folder)


def plain_vector(model, text, pooling="mean"):
    """One text's normalised vector, from the model's hidden states alone."""
    states = model.hidden_states(torch.tensor([TOKENIZER.template(TOKENIZER.encode(text))]))[0]
    pooled = {"mean": states.mean(0), "max": states.amax(0), "first": states[0], "last": states[-1]}
    return F.normalize(pooled[pooling], dim=0)
