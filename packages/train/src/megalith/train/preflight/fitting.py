"""Refuses the settings that a task or its model would ignore."""

from collections.abc import Iterator

from megalith.train.config.rows import EpochData
from megalith.train.config.run import RunConfig
from megalith.train.interfaces.data import Rows, TrainingData
from megalith.train.interfaces.task import Task
from megalith.train.model.blueprint import Blueprint

_FILLED_BY_TASKS = {"vocab_size", "decoder_start_id", "end_ids", "head"}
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
    spec, layout, memory = blueprint.spec, blueprint.layout, config.memory
    yield from blueprint.faults()
    yield from spec.problems(config)
    if config.model and not spec.config:
        key = "`init_from`" if config.init_from else "the model section"
        yield f"{spec.name} is built by its task, which has no use for {key}; remove it."
    elif config.model and spec.config:
        wanted, built = (model.model_dump(exclude=_FILLED_BY_TASKS) for model in (config.model, spec.config))
        if key := next((f"`model.{name}`" for name in wanted if wanted[name] != built.get(name)), ""):
            yield f"the task builds its model with another {key} than the settings or the checkpoint have."
    outputs = [*spec.losses, *layout.statistics]
    if taken := [name for name in outputs if name in _ROW_KEYS and (name, len(spec.losses)) != ("loss", 1)]:
        yield f"{spec.name} calls an output {taken[0]}, as every logged row does a value of its own; rename it."
    needs = {
        "`memory.recompute`": (memory.recompute == "full" and not layout.blocks, "blocks"),
        "`memory.offload`": (memory.offload and not layout.blocks, "blocks"),
        "`hardware.compile`": (config.hardware.compile and not layout.blocks, "blocks"),
        "selective `memory.recompute`": (
            memory.recompute == "selective" and not layout.attentions,
            "attentions",
        ),
        "`memory.recompute_layers`": (memory.group_size > 1 and not layout.group_blocks, "groups of blocks"),
        "`log.perplexity`": (config.log.perplexity and not spec.perplexity_loss, "loss with a perplexity"),
    }
    for key, (is_missing, part) in needs.items():
        if is_missing:
            yield f"{key} cannot be used: {spec.name} declares no {part}."
    is_wrapped = ranks > 1 or config.precision.half_weights or config.parallel.sharding != "none"
    if is_wrapped and (
        scalar := next((n for n, p in blueprint.model.named_parameters() if not p.dim()), None)
    ):
        yield f"{scalar} of {spec.name} has no dimensions, so ranks cannot share it; give it the shape [1]."


def task_problems(config: RunConfig, task: Task, data: TrainingData) -> Iterator[str]:
    name = type(task).__name__
    if config.tokenizer and task.tokenizer is None:
        yield f"{name} opens no tokenizer, and has no use for the tokenizer section; remove it."
    if isinstance(config.data, EpochData) and not isinstance(data, Rows):
        for field in ("shuffle", "drop_last"):
            if not getattr(config.data, field):
                yield f"{name} orders its samples itself, and has no use for `data.{field}`; remove it."
