"""NeMo's megatron_t5_finetune.yaml, and its variant for GLUE."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megalith.train.dialects import glue
from megalith.train.dialects.nemo import engine, trainer
from megalith.train.dialects.option import (
    Dialect,
    Given,
    Option,
    no_effect,
    pick,
    sets,
    switch,
    under,
)
from megalith.train.errors import TrainError

_TRAIN = "model.data.train_ds"
_SCORED = ("validation", "test")
_PINNED = no_effect("pin_memory", "Batches for a GPU are always pinned.")


def _pretrained_checkpoint(_: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Translates a checkpoint's folder and name into `init_from`, unless `restore_from_path` is set."""
    if "model.restore_from_path" in given:
        return {}
    parts = (given.get(f"model.pretrained_checkpoint.checkpoint_{part}", "") for part in ("dir", "name"))
    return {"init_from": str(Path(*map(str, parts)))}


def _hparams_file(path: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    return {} if "model.restore_from_path" in given else {"init_hparams": path}


def _mixing(value: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Checks the technique by which several training files are mixed. Other keys set its fields."""
    sources = given.get(f"{_TRAIN}.src_file_name")
    if not pick(value, {"temperature": False, "random": True}) or not isinstance(sources, list):
        return {}
    if f"{_TRAIN}.concat_sampling_probabilities" not in given:
        raise TrainError(f"random mixing needs {_TRAIN}.concat_sampling_probabilities, such as [0.7,0.3].")
    return {}


def _probabilities(value: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    if given.get(f"{_TRAIN}.concat_sampling_technique") != "random":
        raise ValueError(f"it is only read with {_TRAIN}.concat_sampling_technique=random")
    return {"data.probabilities": value}


def _files(part: str) -> list[Option]:
    """Returns the options for the source and target files of `part`: train, validation or test."""
    return [
        sets("src_file_name", f"data.{part}.sources"),
        sets("tgt_file_name", f"data.{part}.targets"),
        sets("max_src_seq_length", f"data.{part}.max_source_length"),
        sets("max_tgt_seq_length", f"data.{part}.max_target_length"),
        sets("add_bos_to_input", f"data.{part}.add_bos"),
        sets("add_eos_to_input", f"data.{part}.add_eos"),
        sets("replace_bos_with_pad", f"data.{part}.pad_as_bos"),
    ]


def scored_set(part: str) -> list[Option]:
    """Returns the rows of a validation or test set that NeMo's T5 and GPT fine-tuning files share."""
    section, prefix = f"model.data.{part}_ds", f"data.{part}.predictions_prefix"

    def predictions(_: Any, given: Mapping[str, Any]) -> dict[str, Any]:
        """Translates the prefix of the predictions file, if predictions are to be written."""
        if not given.get(f"{section}.write_predictions_to_file"):
            return {}
        if f"{section}.output_file_path_prefix" not in given:
            raise TrainError(
                f"{section}.write_predictions_to_file needs {section}.output_file_path_prefix too."
            )
        return {prefix: given[f"{section}.output_file_path_prefix"]}

    same_name = ("names", "micro_batch_size", "global_batch_size", "shuffle", "drop_last")
    metric = (
        f"metric.{key}" for key in ("name", "average", "num_classes", "class_labels", "labels_are_strings")
    )
    return [
        *(sets(key, f"data.{part}.{key}") for key in (*same_name, *metric)),
        switch(sets("write_predictions_to_file", prefix, predictions)),
        sets("output_file_path_prefix", prefix, predictions),
        *no_effect("num_workers", "These rows are tokenised once, up front, and need no loader processes."),
        *_PINNED,
    ]


_TRAINING_SET = [
    *_PINNED,
    sets("micro_batch_size", "batch.micro_size"),
    sets("global_batch_size", "batch.global_size"),
    sets("shuffle", "data.shuffle"),
    sets("drop_last", "data.drop_last"),
    sets("num_workers", "data.workers"),
]
_MIXING = [
    sets("concat_sampling_technique", "", _mixing, "temperature, or random with the probabilities."),
    sets("concat_sampling_temperature", "data.temperature"),
    sets("concat_sampling_probabilities", "data.probabilities", _probabilities),
]

_PRETRAINED = [
    sets("checkpoint_dir", "init_from", _pretrained_checkpoint),
    sets("checkpoint_name", "init_from", _pretrained_checkpoint),
    sets("hparams_file", "init_hparams", _hparams_file, "Needed only if the checkpoint lacks its settings."),
]

COMMON = [
    *trainer.OPTIONS,
    *engine.OPTIONS,
    *under("model", engine.DROPOUT),
    *under("model.pretrained_checkpoint", _PRETRAINED),
    *under(_TRAIN, _TRAINING_SET),
]
_SCORING = [row for part in _SCORED for row in under(f"model.data.{part}_ds", scored_set(part))]

T5 = Dialect(
    "NeMo's T5 fine-tuning",
    [
        *COMMON,
        *_SCORING,
        *under(_TRAIN, _MIXING),
        *(row for part in ("train", *_SCORED) for row in under(f"model.data.{part}_ds", _files(part))),
    ],
    {**engine.DEFAULTS, "data.kind": "pairs", "data.train.add_bos": True},
)


def _glue_task(name: Any, given: Given) -> dict[str, Any]:
    """Translates a GLUE task's name into its templates, and refuses another task than the one that is trained."""
    task, trained = pick(name, glue.TASKS), given.get(f"{_TRAIN}.task_name", name)
    if task != glue.TASKS.get(str(trained).lower(), task):
        raise ValueError(f"a run has one task, and it trains on {trained}")
    return task.as_pairs()


def _glue_files(part: str) -> list[Option]:
    """Returns the options for the GLUE file of `part`: train, validation or test."""
    return [
        sets(
            "task_name",
            "data.source_template data.target_template data.target_names",
            _glue_task,
            f"One of {', '.join(glue.TASKS)}.",
        ),
        sets("file_path", f"data.{part}.files"),
        sets("max_seq_length", f"data.{part}.max_source_length"),
        *no_effect(
            "add_bos_to_input add_eos_to_input replace_bos_with_pad", "NeMo's GLUE data does not read it."
        ),
    ]


GLUE = Dialect(
    "NeMo's T5 on GLUE",
    [
        *COMMON,
        *_SCORING,
        *(row for part in ("train", *_SCORED) for row in under(f"model.data.{part}_ds", _glue_files(part))),
    ],
    {**engine.DEFAULTS, "model.family": "t5", "data.kind": "pairs", "data.train.add_eos": False},
)
