"""The models and files of heads.py: the real ones, or random ones of the same sizes for a host that lacks those."""

import csv
import json
import random
import sys
from pathlib import Path
from typing import NamedTuple

_WORDS = [f"w{number}" for number in range(28_000)]


class Workload(NamedTuple):
    model: str
    files: tuple[str, ...]
    score: str
    target: float


WORKLOADS = {
    "banking77": Workload(
        "sentence-transformers/all-MiniLM-L6-v2",
        ("banking77/train.csv", "banking77/test.csv"),
        "accuracy",
        1.8,
    ),
    "test-classifier": Workload(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", ("banking77/test.csv",), "accuracy", 1.5
    ),
    "test-qa": Workload(
        "distilbert/distilbert-base-cased-distilled-squad", ("xquad/xquad.en.json",), "f1", 1.5
    ),
}


class Inputs(NamedTuple):
    model: str
    files: list[Path]
    is_real: bool


def write_inputs(name: str, folder: Path, data: Path, *, large: bool) -> Inputs:
    """A GPU is `large`: it tests on many copies of the rows, or it would time only the imports."""
    files = [data / file for file in WORKLOADS[name].files]
    model = _downloaded(WORKLOADS[name].model) if all(file.exists() for file in files) else None
    is_real = model is not None
    if model is None:
        print(f"{name}: the model or {files[0]} cannot be had, so both are random.", file=sys.stderr)
        model, files = _random_model(name, folder / "model"), _random_files(name, folder)
    if name == "test-classifier":  # The labels only show that both sides predict alike.
        with files[0].open(newline="", encoding="utf-8") as table:
            texts = [row["text"] for row in csv.DictReader(table)] * (60 if large else 1)
        files = [_write_table(folder / "labelled.csv", "label", [(text, "NEGATIVE") for text in texts])]
    elif name == "test-qa":
        paragraphs = [
            one for article in json.loads(files[0].read_bytes())["data"] for one in article["paragraphs"]
        ]
        files = [folder / "questions.json"]
        files[0].write_text(
            json.dumps({"data": [{"paragraphs": paragraphs * 20 if large else paragraphs[::3]}]})
        )
    return Inputs(model, files, is_real)


def _downloaded(name: str) -> str | None:
    """A folder, so that neither side waits for the hub."""
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(
            name, allow_patterns=["config.json", "tokenizer*.json", "vocab.txt", "model.safetensors"]
        )
    except Exception:
        return None


def _random_model(name: str, folder: Path) -> str:
    import transformers

    if name == "banking77":
        sizes = {
            "hidden_size": 384,
            "num_hidden_layers": 6,
            "num_attention_heads": 12,
            "intermediate_size": 1536,
        }
        model = transformers.BertModel(transformers.BertConfig(**sizes))
    elif name == "test-classifier":
        config = transformers.DistilBertConfig(id2label={0: "NEGATIVE", 1: "POSITIVE"})
        model = transformers.DistilBertForSequenceClassification(config)
    else:
        model = transformers.DistilBertForQuestionAnswering(transformers.DistilBertConfig())
    model.save_pretrained(folder)
    (folder / "vocab.txt").write_text(
        "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_WORDS]) + "\n"
    )
    tokenizer = "BertTokenizer" if name == "banking77" else "DistilBertTokenizer"
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer}))
    return str(folder)


def _random_files(name: str, folder: Path) -> list[Path]:
    rng = random.Random(0)

    def text(median_logarithm: float, spread: float) -> str:
        return " ".join(rng.choices(_WORDS, k=1 + int(rng.lognormvariate(median_logarithm, spread))))

    if name == "test-qa":
        contexts = [text(5.0, 0.4) for _ in range(240)]
        paragraphs = [
            {
                "context": one,
                "qas": [
                    {"question": text(2.4, 0.3), "answers": [{"text": one.split()[0]}]} for _ in range(5)
                ],
            }
            for one in contexts
        ]
        (folder / "all.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
        return [folder / "all.json"]
    counts = {"train": 10_003, "test": 3_080} if name == "banking77" else {"test": 3_080}
    return [
        _write_table(
            folder / f"{part}.csv", "category", [(text(2.45, 0.55), f"c{n % 77}") for n in range(count)]
        )
        for part, count in counts.items()
    ]


def _write_table(path: Path, label: str, rows: list[tuple[str, str]]) -> Path:
    with path.open("w", newline="", encoding="utf-8") as table:
        csv.writer(table).writerows([("text", label), *rows])
    return path
