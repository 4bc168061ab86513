"""A workload's data and settings. The text is random words, so that no download is needed."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import TypeAdapter
from workloads import Workload

from megalith.indexed_data import IndexedDatasetWriter
from megalith.models import ModelConfig, initial_weights, save_model
from megalith.train import load_settings
from megalith.train.preflight.job import prepare_job

_SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
# For each `data.kind`, its text columns, with the mean and the deviation of the logarithm of their lengths in tokens.
COLUMNS = {
    "classification": {"text": (2.5, 0.5)},  # banking77
    "chat": {"prompt": (4.2, 0.6), "response": (4.3, 0.8)},  # dolly
    "embedding": {"query": (2.5, 0.3), "positive": (5.0, 0.36)},  # SQuAD's questions and paragraphs
    "preference": {"prompt": (4.2, 0.6), "chosen": (4.3, 0.8), "rejected": (4.3, 0.8)},
}
CLASSES = 77


def write_inputs(workload: Workload, folder: Path, squad: Path | None) -> dict[str, Any]:
    """Writes the data, and returns native settings. With `squad`, a T5 gets its questions and t5-small's tokenizer."""
    size, rng = workload.model["vocab_size"], np.random.default_rng(0)
    samples = workload.global_size * (workload.warmup + workload.steps)
    vocabulary = folder / "vocab.txt"
    vocabulary.write_text("\n".join([*_SPECIALS, *(f"w{number}" for number in range(len(_SPECIALS), size))]))
    tokenizer = {"type": "BertWordPieceLowerCase", "vocab_file": str(vocabulary)}

    def words(count: float) -> np.ndarray:
        return rng.integers(len(_SPECIALS), size, max(1, int(count)))

    def text(count: float) -> str:
        return " ".join(f"w{number}" for number in words(count))

    start: dict[str, Any] = {"model": workload.model}
    if columns := COLUMNS.get(workload.data):
        longest = workload.seq_length // len(columns) - 4
        rows = [
            {name: text(min(rng.lognormal(*spread), longest)) for name, spread in columns.items()}
            | ({"label": f"c{number % CLASSES}"} if workload.data == "classification" else {})
            for number in range(samples)
        ]
        (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        data: dict[str, Any] = {"kind": workload.data, "train": {"files": str(folder / "rows.jsonl")}}
        data |= {"shuffle": False} | ({"validation_share": 0} if workload.data == "classification" else {})
        start = {"init_from": str(folder / "model")}
    elif workload.data == "pairs":
        # In T5's tokens, SQuAD's prompts and answers have about these log-normal lengths.
        lengths = zip(rng.lognormal(5.2, 0.36, samples), rng.lognormal(1.3, 0.7, samples), strict=True)
        pairs = [[text(count) for count in pair] for pair in lengths]
        if squad:
            pairs, tokenizer = _squad_pairs(squad), {"source": "google-t5/t5-small"}
        for side, name in enumerate(("sources", "targets")):
            (folder / name).write_text("".join(" ".join(pair[side].split()) + "\n" for pair in pairs))
        data = {"train": {name: str(folder / name) for name in ("sources", "targets")}}
    else:
        prefix = str(folder / "corpus")
        with IndexedDatasetWriter(prefix, vocab_size=size) as writer:
            while writer.num_tokens < min(samples * workload.seq_length * 1.5, 5e6):
                sentences = [words(count) for count in rng.integers(8, 40, rng.integers(20, 200))]
                writer.add_document(
                    [np.concatenate(sentences)] if workload.data == "documents" else sentences
                )
        data = {"prefixes": prefix, "split": "1,0,0", "seq_length": workload.seq_length}
    return {
        **start,
        "tokenizer": tokenizer,
        "data": data,
        "batch": {"micro_size": workload.micro_size, "global_size": workload.global_size},
        "duration": {"steps": workload.warmup + workload.steps},
        "optimizer": {"lr": 1e-4},
        "checkpoint": {"enabled": False},
        "log": {"every": 1, "timers": True},
    }


def model_config(workload: Workload) -> ModelConfig:
    return TypeAdapter(ModelConfig).validate_python(workload.model)


def write_settings(workload: Workload, folder: Path, squad: Path | None = None) -> Path:
    """Writes all that a run of ours needs into a folder, and returns the path of its settings."""
    folder.mkdir(exist_ok=True)
    settings = write_inputs(workload, folder, squad)
    if "init_from" in settings:
        save_model(model_config(workload), initial_weights(model_config(workload)), settings["init_from"])
    (folder / "settings.yaml").write_text(json.dumps(settings))
    return folder / "settings.yaml"


def trainers_batches(workload: Workload, settings: Path) -> list[list[dict[str, torch.Tensor]]]:
    """Returns the padded micro-batches that our trainer takes in each step, for a peer to train on."""
    job = prepare_job(load_settings([settings, f"run_dir={settings.parent / 'unused'}"]).config)
    steps, position = [], 0
    for _ in range(workload.warmup + workload.steps):
        indices, position = job.order.take(position, workload.global_size)
        batches = (job.samples.batch(piece) for piece in indices.reshape(-1, workload.micro_size))
        steps.append(
            [{key: torch.from_numpy(ids.astype(np.int64)) for key, ids in each.items()} for each in batches]
        )
    return steps


def _squad_pairs(path: Path) -> list[list[str]]:
    return [
        [f"question: {question['question']} context: {paragraph['context']}", question["answers"][0]["text"]]
        for article in json.loads(path.read_bytes())["data"]
        for paragraph in article["paragraphs"]
        for question in paragraph["qas"]
        if question["answers"]
    ]
