"""Finds the settings that a task or its model would ignore, so that the run can be refused."""

from collections.abc import Iterator

from megalith.train.config.run import RunConfig
from megalith.train.config.task_settings import EpochData
from megalith.train.interfaces.data import Rows, TrainingData
from megalith.train.interfaces.spec import ModelSpec
from megalith.train.interfaces.task import Task
from megalith.train.model.blueprint import Blueprint
from megalith.train.model.transforms.fp8 import fp8_problems

# The fields of `model` that a task may fill in or change.
_FILLED_BY_TASKS = {"vocab_size", "decoder_start_id", "end_ids", "head"}
# The keys that the trainer itself writes in a row of metrics.jsonl.
_ROW_KEYS = {
    "step",
    "loss",
    "lr",
    "grad_norm",
    "consumed_samples",
    "skipped",
    "epoch",
    "loss_scale",
    "batch_size",
}


def model_problems(config: RunConfig, blueprint: Blueprint, ranks: int) -> Iterator[str]:
    """Yields each reason why the task's model cannot be trained with these settings, on so many ranks."""
    yield from blueprint.faults()
    yield from blueprint.spec.problems(config)
    for frozen in blueprint.frozen_models.values():
        yield from (f"for {frozen.spec.name}, {problem}" for problem in frozen.spec.problems(config))
    yield from _ignored_model_settings(config, blueprint.spec)
    yield from _reserved_output_names(blueprint)
    yield from _settings_without_parts(config, blueprint)
    yield from fp8_problems(config, blueprint.model, blueprint.layout)
    if (
        ranks > 1
        and config.parallel.sharding != "none"
        and (scalars := [name for name, value in blueprint.model.named_parameters() if not value.dim()])
    ):
        name = blueprint.spec.name
        yield f"{scalars[0]} of {name} has no dimensions, so ranks cannot shard it; give it the shape [1]."


def task_problems(config: RunConfig, task: Task, data: TrainingData) -> Iterator[str]:
    """Yields a problem for each setting that the task would ignore."""
    name = type(task).__name__
    if config.tokenizer and task.tokenizer is None:
        yield f"{name} opens no tokenizer, and has no use for the tokenizer section; remove it."
    if isinstance(config.data, EpochData) and not isinstance(data, Rows):
        for field in ("shuffle", "drop_last"):
            if not getattr(config.data, field):
                yield f"{name} orders its samples itself, and has no use for `data.{field}`; remove it."


def _ignored_model_settings(config: RunConfig, spec: ModelSpec) -> Iterator[str]:
    """Yields a message if the task builds another model than the settings describe."""
    if config.model and not spec.config:
        setting = "`init_from`" if config.init_from else "the model section"
        yield f"{spec.name} is built by its task, which has no use for {setting}; remove it."
    elif config.model and spec.config:
        wanted = config.model.model_dump(exclude=_FILLED_BY_TASKS)
        built = spec.config.model_dump(exclude=_FILLED_BY_TASKS)
        if changed := [field for field in wanted if wanted[field] != built.get(field)]:
            field = f"`model.{changed[0]}`"
            yield f"the task builds its model with another {field} than the settings or the checkpoint have."


def _reserved_output_names(blueprint: Blueprint) -> Iterator[str]:
    """Yields a problem if a model's output has a name that the logged rows already use."""
    spec = blueprint.spec
    # A model's only loss is the logged `loss`, so it may have that name.
    reserved = _ROW_KEYS - {"loss"} if len(spec.losses) == 1 else _ROW_KEYS
    if taken := [name for name in (*spec.losses, *blueprint.layout.statistics) if name in reserved]:
        yield f"{spec.name} calls an output {taken[0]}, as every logged row does a value of its own; rename it."


def _settings_without_parts(config: RunConfig, blueprint: Blueprint) -> Iterator[str]:
    """Yields a message for each setting that needs a part which the model does not declare."""
    spec, layout, memory = blueprint.spec, blueprint.layout, config.memory
    # Each entry is a setting, whether it is in use, the part of the model that it needs, and that part.
    needs = [
        ("`memory.recompute`", memory.recompute == "full", "blocks", layout.blocks),
        ("`memory.offload`", memory.offload, "blocks", layout.blocks),
        ("`hardware.compile`", config.hardware.compile, "blocks", layout.blocks),
        ("selective `memory.recompute`", memory.recompute == "selective", "attentions", layout.attentions),
        ("`memory.recompute_layers`", memory.group_size > 1, "groups of blocks", layout.group_blocks),
        ("`log.perplexity`", config.log.perplexity, "loss with a perplexity", spec.perplexity_loss),
    ]
    for setting, is_used, part_name, part in needs:
        if is_used and not part:
            yield f"{setting} cannot be used: {spec.name} declares no {part_name}."
