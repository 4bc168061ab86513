"""A tiny run of each task and architecture, for tests that must hold for all of them. A new task needs a line."""

import random

from megalith import models
from tests.train import retrieval
from tests.train.labelled import WORDS, write_lines, write_sets
from tests.train.runs import VOCAB
from tests.train.test_architectures import _MODELS

_RUN = (
    "batch.micro_size=4 batch.global_size=8 duration.steps=2 optimizer.lr=0.01 optimizer.epsilon=1e-3 "
    "precision.dtype=fp32 validation.sanity_batches=0 checkpoint.enabled=false log.every=1 log.tensorboard=false "
    "log.progress=false"
)
_NEW = (
    "model.num_layers=2 model.hidden_size=16 model.num_heads=2 model.init_std=0.2 model.hidden_dropout=0 "
    f"model.attention_dropout=0 tokenizer.type=BertWordPieceLowerCase tokenizer.vocab_file={VOCAB}"
)


def _pretraining(family, more=""):
    prefix = "sentences" if family == "bert" else "documents"
    data = f"data.prefixes={{corpus}}/{prefix} data.split=8,2,0 data.seq_length=24 validation.batches=2"
    return f"{_NEW} model.family={family} {data} {more}"


def _tuning(base, kind, file, more=""):
    start = f"{_NEW} model.family=t5" if base == "t5" else f"init_from={{files}}/{base}"
    return f"{start} data.kind={kind} data.train.files={{files}}/{file} data.validation.files={{files}}/{file} {more}"


def _architecture(name):
    kind, fields = _MODELS[name]
    return _pretraining(
        "bert" if kind == "bert" else "gpt", " ".join(f"model.{one}" for one in fields.split())
    )


_ROWS = "data.max_length=16"
TASKS = {
    "bert": _pretraining("bert"),
    "gpt": _pretraining("gpt", "data.eod_mask_loss=true"),
    "documents": _pretraining("gpt", "data.reset_attention_mask=true data.reset_position_ids=true"),
    "experts": _pretraining("gpt", "model.moe.num_experts=4 model.moe.top_k=2 model.moe.capacity_factor=1"),
    "t5": _pretraining("t5", "tokenizer.extra_ids=10 data.decoder_length=16"),
    **{name: _architecture(name) for name in _MODELS},
    "pairs": _tuning("t5", "pairs", "pairs.jsonl", "model.positions=relative"),
    "classification": _tuning("bert", "classification", "dev.classes.csv", _ROWS),
    "weighted": _tuning("gpt", "classification", "dev.classes.csv", f"{_ROWS} data.class_weights=[1,2,5]"),
    "multi-label": _tuning("bert", "classification", "labels.jsonl"),
    "regression": _tuning("bert", "classification", "numbers.jsonl"),
    "tagging": _tuning("bert", "tagging", "dev.tags.conll", _ROWS),
    "spans": _tuning("bert", "spans", "dev.spans.json", _ROWS),
    "chat": _tuning("gpt", "chat", "chats.jsonl"),
    "packed-chat": _tuning(
        "gpt", "chat", "chats.jsonl", "data.pack=true batch.micro_size=2 batch.global_size=4"
    ),
    "lora": _tuning("gpt", "chat", "chats.jsonl", "lora.rank=2"),
    "teacher": _tuning("gpt", "chat", "chats.jsonl", "teacher.model={files}/teacher"),
    "head-teacher": _tuning(
        "bert", "classification", "dev.classes.csv", f"{_ROWS} teacher.model={{files}}/judge"
    ),
    "embedding": _tuning("bert", "embedding", "queries.jsonl"),
    "gpt-embedding": _tuning("gpt", "embedding", "pairs.csv"),
    "reranking": _tuning("bert", "reranking", "queries.jsonl"),
    "preference": _tuning("gpt", "preference", "preferences.jsonl", "data.cache_dir={files}/cache"),
    "reward": _tuning("gpt", "reward", "preferences.jsonl"),
}


def task_settings(name, files, corpus):
    return [word.format(files=files, corpus=corpus) for word in f"{_RUN} {TASKS[name]}".split()]


def write_files(folder):
    """Writes the data of `TASKS`, and the models that they start from or are taught by."""
    retrieval.write_files(write_sets(folder))
    rng = random.Random(0)

    def rows(name, **columns):
        write_lines(folder / name, [{key: make(row) for key, make in columns.items()} for row in range(19)])

    def text(_):
        return " ".join(rng.choices(WORDS, k=rng.randint(3, 7)))

    rows("pairs.jsonl", source=text, target=text)
    rows("chats.jsonl", prompt=text, response=text)
    rows("preferences.jsonl", prompt=text, chosen=text, rejected=text)
    rows("labels.jsonl", text=text, labels=lambda row: ["a", "b", "c"][row % 3 :])
    rows("numbers.jsonl", text=text, label=lambda _: rng.random())
    head = models.HeadConfig(kind="classification", labels=("bad", "good", "so so"))
    for name, base, changes in (("teacher", "gpt", {}), ("judge", "bert", {"head": head})):
        config = retrieval.CONFIGS[base].model_copy(update={"hidden_size": 8, "max_positions": 48, **changes})
        models.save_model(config, models.initial_weights(config, seed=1), folder / name)
        retrieval.TOKENIZER.save(folder / name)
    return folder
