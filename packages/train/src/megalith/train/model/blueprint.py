"""Builds a spec's model before it is split, so that the checks and the engine can inspect it."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import filter as matching
from typing import Any, get_args

import torch
from torch import Tensor, nn

from megalith import models
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError
from megalith.train.interfaces.randomness import keeping_random_state, seed_all
from megalith.train.interfaces.spec import Layout, ModelSpec, Role
from megalith.train.interfaces.transform import Transform
from megalith.train.model.transforms.lora import Lora, stays_frozen

_NORMS = (nn.LayerNorm, nn.RMSNorm)


class Blueprint:
    """Holds the whole model, usually on the meta device. Without a `config`, the spec's transforms are left out."""

    def __init__(self, spec: ModelSpec, config: RunConfig | None = None, *, is_frozen: bool = False) -> None:
        self.spec, self._seed, self._is_frozen = spec, config.seed if config else 0, is_frozen
        self.transforms: Sequence[Transform] = spec.transforms(config) if config else []
        with keeping_random_state():
            seed_all(self._seed)
            self.model: Any = spec.build()
            if not isinstance(self.model, nn.Module):
                raise TrainError(f"{spec.name} must be an nn.Module, but is a {type(self.model).__name__}.")
            for transform in self.transforms:
                transform.change(self.model)
        if is_frozen:
            self.model.requires_grad_(False)
        if any(nn.parameter.is_lazy(parameter) for parameter in self.model.parameters()):
            raise TrainError(
                f"{spec.name} has lazy layers; run it once where it is built, so that they have sizes."
            )
        if any(parameter.dtype in (torch.float16, torch.bfloat16) for parameter in self.model.parameters()):
            self.model.float()  # Small updates would be rounded away.
        for module in self.model.modules():
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                module.sparse = False  # The same gradient, in the form that is reduced, clipped and sharded.
        for parameter in self.model.parameters():
            parameter.data = parameter.data.contiguous()  # FSDP2 takes no other, such as channels last.
        self.layout: Layout = spec.layout(self.model)
        parameters = dict(self.model.named_parameters())
        self.parameter_count = sum(parameter.numel() for parameter in parameters.values())
        self.trained_count = sum(p.numel() for p in parameters.values() if p.requires_grad)
        self.is_adapted = any(isinstance(transform, Lora) for transform in self.transforms)
        kept = self.model.state_dict(keep_vars=True)
        tensors = parameters | {name: buffer for name, buffer in self.model.named_buffers() if name in kept}
        self.shapes = {name: tensor.shape for name, tensor in tensors.items()}
        """Of what a checkpoint holds of it: the parameters, and the persistent buffers."""
        trained = {name for name, parameter in parameters.items() if parameter.requires_grad}
        self.frozen = frozenset(filter(stays_frozen, tensors.keys() - trained) if self.is_adapted else ())
        """Those of them that LoRA leaves as they are. A plug-in may change what it freezes, so that is not here."""
        self._own_values = {name: p.detach() for name, p in parameters.items() if not p.is_meta}
        without_lora = config and config.model_copy(update={"lora": None})
        self.frozen_models: dict[str, Blueprint] = {
            name: Blueprint(frozen.spec, without_lora, is_frozen=True)
            for name, frozen in spec.frozen_models.items()
        }

    def roles(self) -> dict[str, Role]:
        """Returns each parameter's role, such as matrix or bias, which decides its weight decay and optimizer."""
        roles: dict[str, Role] = {}
        for name, parameter in self.model.named_parameters():
            path, _, own_name = name.rpartition(".")
            owner = self.model.get_submodule(path)
            if own_name == "bias":
                roles[name] = "bias"
            elif parameter.dim() < 2 or isinstance(owner, _NORMS):
                roles[name] = "norm"
            else:
                roles[name] = "embedding" if isinstance(owner, nn.Embedding | nn.EmbeddingBag) else "matrix"
        return roles | dict(self.layout.roles)

    def names_in(self, modules: Iterable[nn.Module]) -> set[str]:
        """Returns the names of the parameters inside these modules."""
        inside = {parameter for module in modules for parameter in module.parameters()}
        return {name for name, parameter in self.model.named_parameters() if parameter in inside}

    def initial_weights(self, known: Mapping[str, Tensor] = {}) -> Mapping[str, Tensor]:
        """Returns the starting weights: those in `known`, else the spec's, else those of the built model."""
        sources: Any = known, self.spec.initial_weights(self._seed), self._own_values
        return ChainMap(*sources)

    def faults(self) -> Iterator[str]:
        """Yields a message for each mistake in the spec that no setting could mend."""
        name, model, layout = self.spec.name, self.model, self.layout
        parameters, modules = dict(model.named_parameters()), dict(model.named_modules())
        for frozen in self.frozen_models.values():
            yield from frozen.faults()
        if not (self._is_frozen or any(parameter.requires_grad for parameter in parameters.values())):
            yield f"{name} has no parameter to train."
        weights = self.initial_weights()
        empty = [key for key in parameters if key not in weights]
        if empty := empty + [key for key, buffer in model.named_buffers() if buffer.is_meta]:
            yield f"{empty[0]} of {name} is on the meta device, and gets no initial value; build it on the CPU."
        if not {*layout.blocks, *layout.experts, *layout.attentions} <= set(modules.values()) - {model}:
            yield f"the blocks of {name} must be modules inside it."
        for key, role in layout.roles.items():
            if key not in parameters or role not in get_args(Role):
                yield f"{name} gives {key} the role {role}; a parameter may be one of {', '.join(get_args(Role))}."
        for pattern in {*(layout.tensor_plan or ()), *(layout.sequence_plan or ())}:
            if pattern not in modules and not matching(modules, pattern):
                yield f"the tensor plan of {name} names {pattern}, but it has no such module."
        if layout.stages and (lost := self.shapes.keys() - layout.stages.holds(range(len(layout.blocks)))):
            yield f"no pipeline stage of {name} holds {min(lost)}."


def is_built_in(spec: ModelSpec, shapes: Mapping[str, Sequence[int]]) -> bool:
    """Returns whether these shapes make one of Megalith's own models, which open without a user's code."""
    own = models.initial_weights(spec.config).tensors if spec.config else None
    return own is not None and {k: tuple(t.shape) for k, t in own.items()} == {
        k: tuple(s) for k, s in shapes.items() if not k.endswith(models.ADAPTER_FACTORS)
    }
