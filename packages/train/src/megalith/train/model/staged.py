"""Holds one rank's part of a model, and runs its forward and backward passes."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megalith.models import FinalStates, Readout
from megalith.parallel import ParallelModel, Pipeline, Recomputation, World
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError
from megalith.train.interfaces.transform import Site, Transform
from megalith.train.model.blueprint import Blueprint
from megalith.train.model.frozen import frozen_settings, named, own_part, weights_digest
from megalith.train.model.graphs import Graphs
from megalith.train.model.moving import HOST, move_to
from megalith.train.model.outputs import check_outputs
from megalith.train.model.partition import shard_limit, stage_blocks
from megalith.train.model.recordable import has_dropout, uses_graphs
from megalith.train.model.relay import relaying
from megalith.train.model.transforms import in_order
from megalith.train.model.transforms.precision import DTYPES, residual_dtype, weight_dtype
from megalith.train.torch_internals import map_tensors

Inputs = Mapping[str, Any]
BeforeForward = Callable[[int, int], object]
"""A function that is called before each forward pass, with the numbers of its stage and of its micro-batch."""


class Watch(NamedTuple):
    """Asks for a module's output in each forward pass."""

    module: str
    keep: Callable[[Any], object]
    """Is called with the output, on the device. It must copy what it needs."""


class StagedModel:
    """Splits a model over the ranks. Its weights must then be loaded. Every rank must call each method."""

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

        self.graphs = Graphs(world.device) if uses_graphs(config, blueprint, world.device) else None
        self.is_plain = False
        """Whether the transforms' fast kernels are off."""
        self.is_lent = False
        """Whether a callback has been given the module."""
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
            static=self.graphs is not None,
        )
        for transform in self._transforms:
            transform.after_split(site)
        self._is_training: bool | None = None
        self._is_compiled = bool(config.hardware.compile)
        self._drops_out = True
        self.frozen_models = {
            name: _load_frozen(one, config, world) for name, one in blueprint.frozen_models.items()
        }

    @property
    def replays_graphs(self) -> bool:
        """Returns whether batches are rounded for CUDA graphs, so that forward and backward may run no Python."""
        return self.graphs is not None

    @property
    def tolerance(self) -> float:
        """Returns the relative error of the gradient that the transforms allow themselves."""
        return max(transform.tolerance for transform in self._transforms)

    @property
    def has_experts(self) -> bool:
        return any(staged._layout.experts for staged in (self, *self.frozen_models.values()))

    def run(
        self,
        micro_batches: Sequence[Inputs],
        factors: Inputs | None = None,
        fillers: int = 0,
        before_forward: BeforeForward | None = None,
        *,
        replayed: int = 0,
        watch: Watch | None = None,
    ) -> dict[str, Tensor]:
        """Returns this rank's share of each of the model's sums. Tensor-parallel peers have the same share.

        With `factors`, it trains: the loss terms are multiplied by them, and differentiated. The last `fillers`
        micro-batches count for nothing. The first `replayed` ones are rounded, may go through CUDA graphs, and start
        no reduction.
        """
        with self._passes(factors is not None), torch.set_grad_enabled(factors is not None):
            if not (graphs := self._graphs_for(replayed)):
                with self._watching(watch):
                    reduces = replayed < len(micro_batches)  # As on a rank that still has its graphs.
                    return self._run_pipeline(micro_batches, factors, fillers, before_forward, reduces)

            def one_pass(inputs: Inputs, factors: Inputs, reduces: bool = False) -> tuple[Inputs, list[Any]]:
                """Runs one micro-batch, and returns its sums with the outputs of any watched module."""
                seen: list[Any] = []
                with self._watching(watch and Watch(watch.module, seen.append)):
                    return self._run_pipeline([inputs], factors or None, reduces=reduces), seen

            kind, real = (
                (bool(factors), self._is_training, watch and watch.module),
                len(micro_batches) - fillers,
            )
            sums: dict[str, Any] = defaultdict(int)
            for number, inputs in enumerate(micro_batches if watch else micro_batches[:real]):
                if before_forward:
                    before_forward(0, number)
                if number < replayed:
                    found, seen = graphs.run(kind, one_pass, inputs=inputs, factors=factors or {})
                else:
                    found, seen = one_pass(inputs, factors or {}, reduces=number == real - 1)
                for name, value in found.items() if number < real else ():
                    sums[name] = sums[name] + value
                if watch:
                    for output in seen:
                        watch.keep(output)
            return sums

    def outputs(
        self,
        micro_batches: Sequence[Inputs],
        readout: Readout,
        training: bool = False,
        before_forward: BeforeForward | None = None,
        *,
        replays: bool = False,
    ) -> list[dict[str, Tensor]]:
        """Returns what `readout` makes of each micro-batch's final states, on the device of every pipeline rank.

        The model must be one of Megalith's own. It runs without gradients, and with dropout only if `training`.
        With `replays`, the micro-batches are rounded, and CUDA graphs may record the readout.
        """

        def read(batches: Sequence[Inputs], before: BeforeForward | None) -> list[dict[str, Tensor]]:
            """Runs the micro-batches forward through the pipeline, and returns the readouts that this rank made."""
            results: list[dict[str, Tensor]] = []

            def keep(states: FinalStates, task_inputs: Inputs) -> dict[str, Tensor]:
                with torch.no_grad():
                    results.append(readout(states, task_inputs))
                return {}

            self._run_pipeline([{**inputs, "readout": keep} for inputs in batches], None, 0, before)
            return results

        with self._passes(training), torch.no_grad():
            if graphs := self._graphs_for(replays):
                found = []
                for number, inputs in enumerate(micro_batches):
                    if before_forward:
                        before_forward(0, number)
                    (own,) = graphs.run(
                        (readout, training), lambda inputs: read([inputs], None), inputs=inputs
                    )
                    found.append({name: value.clone() for name, value in own.items()})
            else:
                found = read(micro_batches, before_forward)
        if self._world.pipeline.size == 1:
            return found
        return move_to(self._world.device, self._world.pipeline.gather(move_to(HOST, found))[-1])

    def to_device(self, inputs: Inputs) -> Inputs:
        return move_to(self._world.device, inputs)

    def lend(self) -> nn.Module:
        """Returns the module for a callback, and ends the replays, which would miss any hook or change of its."""
        self.is_lent = True
        if self.graphs:
            self.graphs.stop()
        return self.module

    def turn_off_graphs(self) -> None:
        """Frees the graphs, and has batches no longer rounded. All ranks must do so together."""
        if self.graphs:
            self.graphs.stop()
            self.graphs.leave_stream()
        self.graphs = None

    @contextmanager
    def whole(self) -> Iterator[Any]:
        """Yields the module for an evaluation's own calls, which the ranks of one replica must make alike.

        In a pipeline, only the weights outside the blocks are copied to the ranks that lack them.
        """
        self._set_training(False)
        staging, own, ranks = self._staging, self._pipeline.stages, self._world.pipeline
        with (
            relaying(self._layout.blocks, staging, self._stages, own, ranks) if staging else nullcontext(),
            self.parallel.outside_forward(self._outside_blocks),
            self._kernels(),
            self._inside(lambda one: one.inference()),
        ):
            yield self.module

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        """Makes even training passes run without dropout."""
        # A model that has none stays in training mode, so that what is compiled and recorded here serves the run.
        self._drops_out = not has_dropout(self.module)
        try:
            yield
        finally:
            if self.graphs and not self._drops_out:
                self.graphs.clear()
            self._drops_out = True

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Runs the plain operators without graphs. They may save more than fast ones, so each block is recomputed."""
        before, forwards = (
            (self.graphs, self.is_plain),
            {block: block.forward for block in self._layout.blocks},
        )
        self.graphs, self.is_plain = None, True
        for block in forwards:
            Recomputation(block)
        try:
            yield
        finally:
            self.graphs, self.is_plain = before
            for block, forward in forwards.items():
                block.forward = forward
            if (
                self.graphs
            ):  # Garbage that held this pass's autograd graph would tie a recording to the wrong stream.
                gc.collect()

    def _graphs_for(self, wanted: object) -> Graphs | None:
        """Returns the graphs if they are `wanted` and still on, once the weights that they read are ready."""
        if not (wanted and self.graphs and self.graphs.is_on):
            return None
        for staged in (self, *self.frozen_models.values()):
            staged.parallel.prepare_step()
        return self.graphs

    def _watching(self, watch: Watch | None) -> AbstractContextManager[object]:
        """Returns a context in which the watched module's outputs go to `watch`, if this rank has that module."""
        if watch is None or (module := dict(self.module.named_modules()).get(watch.module)) is None:
            return nullcontext()

        def keep(_: object, __: object, output: Any) -> None:
            watch.keep(output)

        return module.register_forward_hook(keep)

    def _run_pipeline(
        self,
        micro_batches: Sequence[Inputs],
        factors: Inputs | None,
        fillers: int = 0,
        before_forward: BeforeForward | None = None,
        reduces: bool = True,
    ) -> dict[str, Tensor]:
        """Does what `run` does, without graphs. With `reduces`, the last backward pass starts the reductions."""
        if self.graphs and reduces and factors is not None:
            self.graphs.leave_stream()
        sums: dict[str, Any] = defaultdict(int)

        def forward(stage: int, number: int, received: Inputs) -> tuple[Inputs, Tensor | None]:
            """Runs a stage on a micro-batch and adds to `sums`. Returns what goes to the next stage, and any loss."""
            if before_forward:
                before_forward(stage, number)
            inputs, sent = self._run_frozen(
                stage, number, {**self.to_device(micro_batches[number]), **received}
            )
            outputs = self._forward(stage, number, inputs)
            if "readout" not in inputs:
                check_outputs(outputs, self._outputs, self._spec, self._staging)
            counts = number < len(micro_batches) - fillers
            for name in outputs.keys() & self._outputs if counts else ():
                sums[name] += outputs[name].detach().double()
            terms = [outputs[name] * factor for name, factor in (factors or {}).items() if name in outputs]
            loss = sum(terms[1:], terms[0]) if terms else None
            return {**received, **outputs, **sent}, loss if counts or loss is None else loss * 0

        def shapes(stage: int, number: int) -> dict[str, tuple[int, ...]]:
            """Returns the shapes that a stage receives for a micro-batch, those of the frozen models included."""
            found = self._received_shapes(stage, micro_batches[number])
            for name, frozen in self.frozen_models.items():
                if own := own_part(name, micro_batches[number]):
                    found |= named(name, frozen._received_shapes(stage, own))
            return found

        def before_backward(is_last: bool) -> None:
            self.parallel.before_backward(is_last and reduces)

        self._pipeline.run(forward, shapes, len(micro_batches), None if factors is None else before_backward)
        return sums

    def _forward(self, stage: int, number: int, inputs: Inputs) -> Any:
        """Runs one pipeline stage of the module on the micro-batch of that number."""
        if self._is_compiled and self._is_training and not torch.is_grad_enabled():
            # The compiler makes other code where there are no gradients, which may draw other dropout masks.
            carried = inputs.keys() & (self._staging.carries if self._staging else ())
            with torch.enable_grad():
                inputs = {**inputs, **{name: inputs[name].detach().requires_grad_() for name in carried}}
                return map_tensors(Tensor.detach, self._forward(stage, number, inputs))
        with self._inside(lambda transform: transform.forward(number)):
            return self.module(**inputs, **({"stage": self._stages[stage]} if self._staging else {}))

    def _run_frozen(self, stage: int, number: int, inputs: Inputs) -> tuple[Inputs, Inputs]:
        """Runs the same stage of each frozen model that has inputs among these.

        It returns the trained model's inputs, which on the last stage include the frozen models' outputs, and the
        activations that their next stages need.
        """
        remaining, sent = dict(inputs), dict[str, Any]()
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

    @contextmanager
    def _passes(self, is_training: bool) -> Iterator[None]:
        """Sets training or evaluation mode, and enters the contexts that forward and backward run in."""
        self._set_training(is_training and self._drops_out)
        with self._kernels(), self._inside(lambda transform: transform.passes()):
            yield

    @contextmanager
    def _kernels(self) -> Iterator[None]:
        """Turns off the fast kernels of this model and its frozen ones, if it `is_plain`."""
        with ExitStack() as stack:
            for staged in (self, *self.frozen_models.values()) if self.is_plain else ():
                stack.enter_context(staged._inside(lambda transform: transform.plain()))
            yield

    def _set_training(self, is_training: bool) -> None:
        if self._is_training != is_training:
            self._is_training = is_training
            self.module.train(is_training)

    @contextmanager
    def _inside(self, context: Callable[[Transform], AbstractContextManager[object]]) -> Iterator[None]:
        """Enters one context of each transform, in their order."""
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
