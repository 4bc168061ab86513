"""NeMo's examples that put a head on an encoder: GLUE, text classification, tagging and question answering."""

from pathlib import Path
from typing import Any

from megalith.train.dialects import glue, rules
from megalith.train.dialects.nemo import trainer
from megalith.train.dialects.option import (
    NOTE,
    Dialect,
    Given,
    Option,
    converts,
    no_effect,
    pick,
    refused,
    replacing,
    sets,
    switch,
    under,
    with_switch,
)

_NAME = "model.language_model.pretrained_model_name"
_PARTS = ("train", "validation", "test")


def _tokenizer(name: Any, given: Given) -> dict[str, Any]:
    return {} if name == given.get(_NAME) else {"tokenizer.source": name}


def _archive(path: Any, _: Given) -> dict[str, Any]:
    """Tells the user that the .nemo file is not written."""
    return {NOTE: f"{path} is not written: the model and its head are exported to model/ in the run folder."}


def _archive_unless_it_exists(path: Any, given: Given) -> dict[str, Any]:
    """Translates the path of the .nemo file to write, and refuses one that exists, which NeMo would load."""
    if Path(path).exists():
        raise ValueError("NeMo would go on from that file, whose head cannot be read; set it to null")
    return _archive(path, given)


_COMMON = [
    *trainer.OPTIONS,
    *refused("pretrained_model", f"NGC's models cannot be fetched; name one of the hub's in {_NAME}."),
    *under(
        "model",
        [
            sets("language_model.pretrained_model_name", "init_from"),
            sets("language_model.lm_checkpoint", "init_from"),
            *refused(
                "language_model.config language_model.config.* language_model.config_file",
                "The architecture is that of the pretrained model; remove it.",
            ),
            sets("tokenizer.tokenizer_name", "tokenizer.source", _tokenizer),
            *refused(
                "tokenizer.vocab_file tokenizer.tokenizer_model tokenizer.special_tokens tokenizer.special_tokens.*",
                "Name the whole tokenizer in megalith.tokenizer.source.",
            ),
            sets("nemo_path", "", _archive, "The model is exported to model/ in the run folder instead."),
            sets("tensor_model_parallel_size", "parallel.tensor"),
            sets("dataset.max_seq_length", "data.max_length"),
            sets("dataset.num_workers", "data.workers"),
            sets("dataset.drop_last", "data.drop_last"),
            *no_effect("dataset.use_cache", "The rows are tokenized at each start."),
            *no_effect("dataset.do_lower_case", "The tokenizer decides about case."),
            *no_effect("dataset.pin_memory", "Batches for a GPU are always pinned."),
            *refused(
                "dataset.class_balancing", "All classes weigh the same; repeat the rows of rare ones instead."
            ),
        ],
    ),
]
_NEW_ARCHIVE = sets(
    "model.nemo_path",
    "",
    _archive_unless_it_exists,
    "The model is exported to model/ in the run folder instead.",
)
_DEFAULTS = {
    **trainer.DEFAULTS,
    "model.family": "bert",
    # These jobs use PyTorch's stock optimizers and loss scaler.
    "optimizer.decay_all": True,
    "precision.growth_interval": 2000,
    "precision.hysteresis": 1,
}


def _in_folder(key: str, field: str) -> Option:
    """Returns the row of a key whose files lie in model.dataset.data_dir."""

    def rule(names: Any, given: Given) -> dict[str, Any]:
        folder = Path(given.get("model.dataset.data_dir", ""))
        return {field: [str(folder / name) for name in (names if isinstance(names, list) else [names])]}

    return sets(key, field, rule, "In model.dataset.data_dir, if that is set.")


def _sets(files_key: str, targets_key: str | None = None) -> list[Option]:
    """Returns the rows of the training, validation and test sets, whose files have these keys."""
    rows = []
    for part in _PARTS:
        section = f"model.{part}_ds"
        own = [
            _in_folder(files_key, f"data.{part}.files"),
            *([_in_folder(targets_key, f"data.{part}.targets")] if targets_key else []),
            *refused("num_samples", "Whole files are read; set it to -1, and shorten the file.", (-1,)),
            *no_effect("pin_memory", "Batches for a GPU are always pinned."),
        ]
        if part == "train":
            own += [
                sets("batch_size", "batch.micro_size"),
                sets("shuffle", "data.shuffle"),
                sets("drop_last", "data.drop_last"),
                sets("num_workers", "data.workers"),
            ]
        else:
            own += no_effect("shuffle drop_last num_workers", "Every row is scored once.")
            own += with_switch(
                f"{section}.{files_key}", [sets("batch_size", f"data.{part}.micro_batch_size")]
            )
        rows += under(section, own)
    return rows


def _head(section: str, layers: str, dropout: str) -> list[Option]:
    """Returns the rows of a head's section. `layers` and `dropout` are its keys for those two settings."""

    def pooler(_: Any, given: Given) -> dict[str, Any]:
        dense = given.get(f"{section}.activation", "relu")
        return {"data.head.pooler": pick(given.get(f"{section}.{layers}", 1), {"1": "none", "2": dense})}

    return under(
        section,
        [
            sets(layers, "data.head.pooler", pooler, "1 or 2."),
            sets("activation", "data.head.pooler", pooler),
            sets(dropout, "data.head.dropout", note="It comes before the head's last layer."),
            *refused(
                "use_transformer_init",
                "A new head starts as the model's layers did; set it to true.",
                (True,),
            ),
            *no_effect("log_softmax", "The loss normalises the scores in any case."),
        ],
    )


def _glue_task(name: Any, given: Given) -> dict[str, Any]:
    """Translates a GLUE task's name into its data settings and metric. MNLI gets both validation sets."""
    task = pick(name, glue.TASKS)
    values = task.as_classification()
    if "model.validation_ds.ds_item" in given and task.metric:
        values["data.validation.metric.name"] = task.metric
    if name == "mnli" and "model.validation_ds.ds_item" in given:
        sides = ["matched", "mismatched"]
        values |= _in_folder("", "data.validation.files").values([f"dev_{side}.tsv" for side in sides], given)
        values["data.validation.names"] = sides
    return values


def _glue_predictions(folder: Any, given: Given) -> dict[str, Any]:
    return {"data.validation.predictions_prefix": str(Path(folder, str(given.get("model.task_name"))))}


_FOLDER = sets("model.dataset.data_dir", "", lambda _, __: {}, "The folder of the sets' files.")
GLUE = Dialect(
    "NeMo's GLUE",
    [
        *replacing(_COMMON, _NEW_ARCHIVE),
        _FOLDER,
        *_sets("ds_item"),
        sets("model.task_name", "data.labels data.header", _glue_task, f"One of {', '.join(glue.TASKS)}."),
        sets("model.output_dir", "data.validation.predictions_prefix", _glue_predictions),
        *no_effect("supported_tasks model.supported_tasks", "It only lists the values of model.task_name."),
    ],
    {**_DEFAULTS, "data.kind": "classification", "data.head.pooler": "relu", "data.head.dropout": 0},
)


def _class_names(path: Any, given: Given) -> dict[str, Any]:
    """Reads `data.labels` from a file with a class on each line, and checks their number."""
    try:
        names = [line.strip() for line in Path(path).read_text("utf-8-sig").splitlines() if line.strip()]
    except OSError as error:
        raise ValueError(error.strerror) from error
    if (count := int(given.get("model.dataset.num_classes", len(names)))) != len(names):
        raise ValueError(f"it names {len(names)} classes, and model.dataset.num_classes is {count}")
    return {"data.labels": names}


def _class_numbers(count: Any) -> list[str]:
    """Returns the labels "0", "1" and so on for that many classes."""
    if not 2 <= int(count) <= 10**6:
        raise ValueError("use 2 to 1,000,000")
    return [str(number) for number in range(int(count))]


TEXT = Dialect(
    "NeMo's text classification",
    [
        *_COMMON,
        *_sets("file_path"),
        *_head("model.classifier_head", "num_output_layers", "fc_dropout"),
        converts("model.dataset.num_classes", "data.labels", _class_numbers),
        sets("model.class_labels.class_labels_file", "data.labels", _class_names, "A name on each line."),
        *no_effect("model.infer_samples", "Try the model afterwards with `megalith predict`."),
    ],
    {
        **_DEFAULTS,
        "data.kind": "classification",
        "data.header": False,
        "data.columns.text": "0",
        "data.columns.label": "-1",
    },
)


def _tag_order(_: Any, given: Given) -> dict[str, Any]:
    """Translates `model.label_ids` into the list of tags, in the order of their ids."""
    ids = {
        key.removeprefix("model.label_ids."): given[key]
        for key in given
        if key.startswith("model.label_ids.")
    }
    return {"data.labels": sorted(ids, key=lambda tag: int(ids[tag]))} if ids else {}


def _edge_tag(_: Any, given: Given) -> dict[str, Any]:
    """Translates the tag that NeMo trains on the [CLS] and [SEP] tokens."""
    is_ignored = rules.truth(given.get("model.dataset.ignore_start_end", False))
    return {"data.edge_tag": None if is_ignored else given.get("model.dataset.pad_label", "O")}


TOKENS = Dialect(
    "NeMo's token classification",
    [
        *_COMMON,
        _FOLDER,
        *_sets("text_file", "labels_file"),
        *_head("model.head", "num_fc_layers", "fc_dropout"),
        sets("model.label_ids.*", "data.labels", _tag_order),
        switch(
            converts("model.dataset.ignore_extra_tokens", "data.every_piece", lambda on: not rules.truth(on))
        ),
        switch(sets("model.dataset.ignore_start_end", "data.edge_tag", _edge_tag)),
        sets("model.dataset.pad_label", "data.edge_tag", _edge_tag),
        *no_effect("model.class_labels.class_labels_file", "The tags are kept with the model."),
    ],
    {**_DEFAULTS, "data.kind": "tagging"},
)

ANSWERS = Dialect(
    "NeMo's question answering",
    [
        *replacing(_COMMON, _NEW_ARCHIVE),
        *_sets("file"),
        *_head("model.token_classifier", "num_layers", "dropout"),
        *refused("do_training", "Score a model without training with `megalith test`.", (True,)),
        *refused("model.token_classifier.num_classes", "An answer has a start and an end; use 2.", (2,)),
        *no_effect(
            "model.library model.save_model model.tokens_to_generate",
            "Only models that write their answers read it.",
        ),
        *under(
            "model.dataset",
            [
                sets("doc_stride", "data.stride"),
                sets("max_query_length", "data.max_question_length"),
                sets("max_answer_length", "data.max_answer_length"),
                switch(
                    converts(
                        "version_2_with_negative",
                        "data.no_answer_threshold",
                        lambda on: 0 if rules.truth(on) else None,
                    )
                ),
                *with_switch(
                    "model.dataset.version_2_with_negative",
                    [sets("null_score_diff_threshold", "data.no_answer_threshold")],
                ),
                *refused("keep_doc_spans", "Every window is trained on; use all.", ("all",)),
                *no_effect("n_best_size", "The best of all spans is found."),
                *no_effect("check_if_answer_in_context", "An answer must always be in its context."),
            ],
        ),
    ],
    {**_DEFAULTS, "data.kind": "spans", "seed": 42},
)
