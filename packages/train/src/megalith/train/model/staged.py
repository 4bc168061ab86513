"""One rank's part of a model, and the passes over it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megalith.models import FinalStates, Readout
from megalith.parallel import ParallelModel, Pipeline, World
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError
from megalith.train.interfaces.spec import Stages
from megalith.train.interfaces.transform import Site, Transform
from megalith.train.model.blueprint import Blueprint
from megalith.train.model.frozen import frozen_settings, named, own_part, weights_digest
from megalith.train.model.graphs import GraphedPasses
from megalith.train.model.moving import HOST, move_to
from megalith.train.model.partition import shard_limit, stage_blocks
from megalith.train.model.transforms import in_order
from megalith.train.model.transforms.precision import DTYPES, residual_dtype, weight_dtype

Inputs = Mapping[str, Any]
BeforeForward = Callable[[int, int], object]
"""A function that is called before each forward pass, with the numbers of its stage and of its micro-batch."""


class StagedModel:
    """Its weights are undefined until they are loaded. Every rank must call each method."""

    def __init__(self, blueprint: Blueprint, config: RunConfig, world: World) -> None:
        self._world, self._spec, self._layout = world, blueprint.spec, blueprint.layout
        self.module = model = blueprint.model
        sizes, layout, spec = config.parallel, blueprint.layout, blueprint.spec
        self._pipeline = Pipeline(world, sizes.virtual_stages, residual_dtype(config.precision))
        self._stages = stage_blocks(layout, sizes)
        self._staging = staging = layout.stages if sizes.pipeline > 1 else None
        sequence_ranks = sizes.tensor if sizes.sequence else 1
        self._sequence_ranks = sequence_ranks * sizes.context
        own = [self._stages[stage] for stage in self._pipeline.stages]
        keep = {name for stage in own for name in staging.holds(stage)} if staging else None
        self._outside_blocks = dict(model.named_parameters()).keys() - blueprint.names_in(layout.blocks)
        self._outputs = dict.fromkeys(spec.losses, torch.Size()) | {
            name: zeros.shape for name, zeros in layout.statistics.items()
        }

        self._transforms = in_order(config, spec, blueprint.transforms)
        site = Site(config, model, layout, world, own, self._pipeline.in_flight())
        for transform in self._transforms:
            transform.before_split(site)
        self.parallel = ParallelModel(
            model,
            world,
            plan=layout.sequence_plan if sizes.sequence else layout.tensor_plan,
            context_plan=layout.context_plan(sequence_ranks) if layout.context_plan else None,
            blocks=layout.blocks,
            keep=keep,
            experts=layout.experts,
            expert_ranks=sizes.expert,
            sharding=sizes.sharding,
            shard_ranks=shard_limit(sizes, world.ranks_per_node),
            weight_dtype=weight_dtype(config.precision),
            constants=blueprint.frozen,
            reduce_dtype=DTYPES[config.precision.reduce_dtype],
            find_unused=not spec.uses_every_parameter,
        )
        for transform in self._transforms:
            transform.after_split(site)
        trained = (parameter for parameter in self.parallel.parameters.values() if parameter.requires_grad)
        records = config.hardware.cuda_graphs and blueprint.trained_count
        self._graphs = GraphedPasses(self._run_pipeline, trained) if records else None
        self._is_training: bool | None = None
        self.frozen_models = {
            name: _load_frozen(one, config, world) for name, one in blueprint.frozen_models.items()
        }

    @property
    def replays_graphs(self) -> bool:
        """Returns whether training replays CUDA graphs, so that no Python code runs inside its passes."""
        return self._graphs is not None

    def run(
        self,
        micro_batches: Sequence[Inputs],
        factors: Inputs | None = None,
        fillers: int = 0,
        before_forward: BeforeForward | None = None,
    ) -> dict[str, Tensor]:
        """This rank's share of each of the model's sums; tensor-parallel peers have the same share.

        With `factors`, it trains: the loss terms are multiplied by them, and differentiated. The last `fillers`
        micro-batches count for nothing.
        """
        self._set_training(factors is not None)
        with torch.set_grad_enabled(factors is not None), self._inside(lambda transform: transform.passes()):
            if self._graphs and factors:
                return self._graphs.run(micro_batches, factors, before_forward)
            return self._run_pipeline(micro_batches, factors, fillers, before_forward)

    def outputs(
        self,
        micro_batches: Sequence[Inputs],
        readout: Readout,
        training: bool = False,
        before_forward: BeforeForward | None = None,
    ) -> list[dict[str, Tensor]]:
        """Returns what `readout` makes of each micro-batch's final states, on the device of every pipeline rank.

        The model must be one of Megalith's own. It runs without gradients, and with dropout only if `training`.
        """
        found: list[dict[str, Tensor]] = []

        def keep(states: FinalStates, task_inputs: Inputs) -> dict[str, Tensor]:
            found.append(readout(states, task_inputs))
            return {}

        self._set_training(training)
        with torch.no_grad(), self._inside(lambda transform: transform.passes()):
            self._run_pipeline(
                [{**inputs, "readout": keep} for inputs in micro_batches], None, 0, before_forward
            )
        if self._world.pipeline.size == 1:
            return found
        return move_to(self._world.device, self._world.pipeline.gather(move_to(HOST, found))[-1])

    def to_device(self, inputs: Inputs) -> Inputs:
        return move_to(self._world.device, inputs)

    def _run_pipeline(
        self,
        micro_batches: Sequence[Inputs],
        factors: Inputs | None,
        fillers: int = 0,
        before_forward: BeforeForward | None = None,
    ) -> dict[str, Tensor]:
        sums: dict[str, Any] = defaultdict(int)

        def forward(stage: int, number: int, received: Inputs) -> tuple[Inputs, Tensor | None]:
            if before_forward:
                before_forward(stage, number)
            inputs, sent = self._run_frozen(
                stage, number, {**self.to_device(micro_batches[number]), **received}
            )
            outputs = self._forward(stage, number, inputs)
            if "readout" not in inputs:
                self._check(outputs)
            counts = number < len(micro_batches) - fillers
            for name in outputs.keys() & self._outputs if counts else ():
                sums[name] += outputs[name].detach().double()
            terms = [outputs[name] * factor for name, factor in (factors or {}).items() if name in outputs]
            loss = sum(terms[1:], terms[0]) if terms else None
            return {**received, **outputs, **sent}, loss if counts or loss is None else loss * 0

        def shapes(stage: int, number: int) -> dict[str, tuple[int, ...]]:
            found = self._received_shapes(stage, micro_batches[number])
            for name, frozen in self.frozen_models.items():
                if own := own_part(name, micro_batches[number]):
                    found |= named(name, frozen._received_shapes(stage, own))
            return found

        before_backward = None if factors is None else self.parallel.before_backward
        self._pipeline.run(forward, shapes, len(micro_batches), before_backward)
        return sums

    def _forward(self, stage: int, number: int, inputs: Inputs) -> Any:
        """Runs one pipeline stage of the module on the micro-batch of that number."""
        with self._inside(lambda transform: transform.forward(number)):
            return self.module(**inputs, **({"stage": self._stages[stage]} if self._staging else {}))

    def _run_frozen(self, stage: int, number: int, inputs: Inputs) -> tuple[Inputs, Inputs]:
        """Runs the same stage of each frozen model that has inputs among these.

        It returns the trained model's inputs, which on the last stage include the frozen models' outputs, and the
        activations that their next stages need.
        """
        remaining, sent = dict(inputs), {}
        for name, frozen in self.frozen_models.items():
            if own := own_part(name, inputs):
                remaining = {key: remaining[key] for key in remaining.keys() - named(name, own).keys()}
                with torch.no_grad():
                    outputs = frozen._forward(stage, number, own)
                if stage == len(self._stages) - 1:
                    remaining[name] = outputs
                else:
                    sent |= named(name, outputs)
        return remaining, sent

    def _received_shapes(self, stage: int, inputs: Inputs) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each activation that this rank is sent for that stage of a micro-batch."""
        staging = self._staging
        assert staging is not None
        return {
            name: (-(-rows // self._sequence_ranks) if name in staging.split_by_sequence else rows, *rest)
            for name, (rows, *rest) in staging.receives(inputs, self._stages[stage]).items()
        }

    def _check(self, outputs: Any) -> None:
        """Every rank must sum the same things, and only a pipeline's stages may each lack some."""
        found = outputs if isinstance(outputs, Mapping) else {"the result": outputs}
        carried, losses = self._staging.carries if self._staging else (), self._spec.losses
        shapes = {name: getattr(value, "shape", None) for name, value in found.items() if name not in carried}
        is_short = not self._staging and any(name not in shapes for name in losses)
        if is_short or any(self._outputs.get(name, False) != shape for name, shape in shapes.items()):
            wanted, given = (
                ", ".join(
                    f"{name} {'(no tensor)' if shape is None else list(shape)}" for name, shape in one.items()
                )
                for one in (self._outputs, shapes)
            )
            raise TrainError(
                f"{self._spec.name} must return a dict of its losses and statistics ({wanted}), but gives {given}."
            )
        if (
            torch.is_grad_enabled()
            and not self._staging
            and not any(found[name].requires_grad for name in losses)
        ):
            raise TrainError(
                f"the loss of {self._spec.name} has no gradient; it must follow from trained parameters."
            )

    @contextmanager
    def whole(self) -> Iterator[Any]:
        """The model, for calls of an evaluation's own, which the ranks of one replica must make alike.

        Each pipeline rank runs its own blocks, and passes through the others' until their stage's result
        arrives. Only the embeddings, the head and the like are copied.
        """
        blocks, pipeline, staging = self._layout.blocks, self._world.pipeline, self._staging
        originals = {block: block.forward for block in blocks}
        for stage, numbers in enumerate(self._stages):
            for number in numbers:
                if staging:
                    own = originals[blocks[number]] if stage in self._pipeline.stages else None
                    ends_run = number == numbers[-1] or number + 1 == staging.encoder_blocks
                    share = partial(pipeline.broadcast, source=stage % pipeline.size) if ends_run else None
                    blocks[number].forward = partial(_relay, staging, own, share)
        self._set_training(False)
        try:
            with (
                self.parallel.outside_forward(self._outside_blocks),
                self._inside(lambda one: one.inference()),
            ):
                yield self.module
        finally:
            for block, forward in originals.items():
                block.forward = forward

    def _set_training(self, is_training: bool) -> None:
        if self._is_training != is_training:
            self._is_training = is_training
            self.module.train(is_training)

    @contextmanager
    def _inside(self, context: Callable[[Transform], AbstractContextManager[object]]) -> Iterator[None]:
        with ExitStack() as stack:
            for transform in self._transforms:
                stack.enter_context(context(transform))
            yield


def _load_frozen(blueprint: Blueprint, config: RunConfig, world: World) -> StagedModel:
    """Splits a frozen model like the trained one, and loads this rank's part of it. Every rank must call this."""
    if world.size > 1 and len(set(world.everyone.gather(weights_digest(blueprint)))) > 1:
        raise TrainError(
            f"the ranks find different weights for {blueprint.spec.name}. The nodes must share its folder; if it is a "
            "run that is still training, name one of its checkpoints."
        )
    weights = blueprint.initial_weights()
    staged = StagedModel(blueprint, frozen_settings(blueprint, config), world)
    staged.parallel.load(weights)
    staged.module.eval()
    return staged


def _relay(
    staging: Stages,
    forward: Callable[..., Any] | None,
    share: Callable[[Tensor], Tensor] | None,
    x: Tensor,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    result = forward(x, *args, **kwargs) if forward else x
    x = result[0] if isinstance(result, tuple) else result
    return staging.block_result(share(x.clone()) if share else x)
