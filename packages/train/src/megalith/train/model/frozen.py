"""Gives a frozen model what it needs beside the trained one: its settings, its inputs, and a digest."""

import hashlib
from collections.abc import Mapping
from typing import Any, TypeVar

from megalith.train.config.layout import MemoryConfig, ParallelConfig
from megalith.train.config.run import RunConfig
from megalith.train.interfaces.spec import Layout, ModelSpec
from megalith.train.model.blueprint import Blueprint

IDENTITY_PREFIX = "frozen_model."
"""With a frozen model's name, this is the key of its digest in a checkpoint's identity."""

# Of a larger model, only the last block and what lies outside the blocks are read for its digest.
_MOST_READ_PARAMETERS = 1 << 28
_SAMPLED_VALUES = 4096

T = TypeVar("T")


def frozen_layout(parts: Layout, layout: ParallelConfig) -> ParallelConfig:
    """Returns the run's layout as it applies to a frozen model, which has no gradients or optimizer state to shard."""
    sharding = "full" if layout.sharding == "full" else "none"
    return layout.model_copy(update={"sharding": sharding, "expert": layout.expert if parts.experts else 1})


def frozen_settings(blueprint: Blueprint, config: RunConfig) -> RunConfig:
    """Returns the run's settings without FP8, and without those that concern only a backward pass."""
    parallel = frozen_layout(blueprint.layout, config.parallel)
    precision = config.precision.model_copy(update={"fp8": False})
    return config.model_copy(
        update={"parallel": parallel, "precision": precision, "memory": MemoryConfig(), "lora": None}
    )


def named(name: str, values: Mapping[str, T]) -> dict[str, T]:
    """Returns a frozen model's inputs or activations under keys that can stand beside the trained model's."""
    return {f"{name}.{key}": value for key, value in values.items()}


def own_part(name: str, values: Mapping[str, T]) -> dict[str, T]:
    """Returns those of the values that `named` has made for that frozen model, under their own keys."""
    prefix = f"{name}."
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}


def frozen_inputs(spec: ModelSpec, batch: Any, is_training: bool, round_to: int | None) -> dict[str, Any]:
    """Returns a micro-batch's inputs for the spec's frozen models. `round_to` is as in `ModelSpec.rounded`."""
    found: dict[str, Any] = {}
    for name, frozen in spec.frozen_models.items():
        if is_training or not frozen.trains_only:
            inputs = frozen.spec.prepare(batch).inputs
            found |= named(name, frozen.spec.rounded(inputs, round_to) if round_to else inputs)
    return found


def weights_digest(blueprint: Blueprint) -> str:
    """Returns a digest of evenly spread values of the model's initial weights, whatever their file format is."""
    weights, names = blueprint.initial_weights(), blueprint.names_in([blueprint.model])
    if blueprint.parameter_count > _MOST_READ_PARAMETERS:
        names -= blueprint.names_in(blueprint.layout.blocks[:-1])
    digest = hashlib.sha256()
    for name in sorted(names):
        values = weights[name].flatten()
        digest.update(values[:: len(values) // _SAMPLED_VALUES | 1].float().contiguous().numpy().tobytes())
    return digest.hexdigest()[:32]
