"""A workload's data and settings. The text is random words, so that no download is needed."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from workloads import Workload

from megalith.cli import main
from megalith.indexed_data import IndexedDatasetWriter

_SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def write_inputs(workload: Workload, folder: Path, squad: Path | None) -> dict[str, Any]:
    """Returns native settings. With `squad`, a T5 gets its questions and t5-small's tokenizer."""
    size, rng = workload.model["vocab_size"], np.random.default_rng(0)
    samples = workload.global_size * (workload.warmup + workload.steps)
    vocabulary = folder / "vocab.txt"
    vocabulary.write_text("\n".join([*_SPECIALS, *(f"w{number}" for number in range(len(_SPECIALS), size))]))
    tokenizer = {"type": "BertWordPieceLowerCase", "vocab_file": str(vocabulary)}

    def words(count: float) -> np.ndarray:
        return rng.integers(len(_SPECIALS), size, max(1, int(count)))

    if workload.data == "pairs":
        # In T5's tokens, SQuAD's prompts and answers have about these log-normal lengths.
        lengths = zip(rng.lognormal(5.2, 0.36, samples), rng.lognormal(1.3, 0.7, samples), strict=True)
        pairs = [[" ".join(f"w{number}" for number in words(count)) for count in pair] for pair in lengths]
        if squad:
            pairs, tokenizer = _squad_pairs(squad), {"source": "google-t5/t5-small"}
        for side, name in enumerate(("sources", "targets")):
            (folder / name).write_text("".join(" ".join(pair[side].split()) + "\n" for pair in pairs))
        data: dict[str, Any] = {"train": {name: str(folder / name) for name in ("sources", "targets")}}
    else:
        prefix = str(folder / "corpus")
        with IndexedDatasetWriter(prefix, vocab_size=size) as writer:
            while writer.num_tokens < min(samples * workload.seq_length * 1.5, 5e6):
                sentences = [words(count) for count in rng.integers(8, 40, rng.integers(20, 200))]
                writer.add_document(
                    [np.concatenate(sentences)] if workload.data == "documents" else sentences
                )
        data = {"prefixes": prefix, "split": "1,0,0", "seq_length": workload.seq_length}
        if workload.data == "hdf5":
            flags = ["--tokenizer-type", tokenizer["type"], "--vocab-file", str(vocabulary)]
            main(["data", "to-hdf5", prefix, "--output", f"{prefix}-hdf5", *flags], standalone_mode=False)
            data = {"path": f"{prefix}-hdf5"}
    return {
        "model": workload.model,
        "tokenizer": tokenizer,
        "data": data,
        "batch": {"micro_size": workload.micro_size, "global_size": workload.global_size},
        "duration": {"steps": workload.warmup + workload.steps},
        "optimizer": {"lr": 1e-4},
        "checkpoint": {"enabled": False},
        "log": {"every": 1, "timers": True},
    }


def _squad_pairs(path: Path) -> list[list[str]]:
    return [
        [f"question: {question['question']} context: {paragraph['context']}", question["answers"][0]["text"]]
        for article in json.loads(path.read_bytes())["data"]
        for paragraph in article["paragraphs"]
        for question in paragraph["qas"]
        if question["answers"]
    ]
