"""The base class of transforms, which change a model or how it runs, as LoRA, mixed precision and compiling do."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor

from megalith.parallel import World
from megalith.train.config.run import RunConfig
from megalith.train.interfaces.spec import Layout


class Site(NamedTuple):
    """Holds the model that a transform is applied to, and its place among the ranks."""

    config: RunConfig
    model: Any
    layout: Layout
    world: World
    stages: Sequence[range]
    """The range of blocks in each of this rank's pipeline stages."""
    in_flight: int
    """How many micro-batches' activations the rank holds at once."""


class Transform:
    """Changes a model or how it runs. Every method is optional, and they are listed in the order of their calls."""

    tolerance = 0.0
    """The relative error of the gradient that the start-up check allows, if this transform computes less exactly."""

    def change(self, model: Any) -> None:
        """Adds, replaces or freezes parameters, before the spec's `layout` is asked for. `check` calls it too."""

    def before_split(self, site: Site) -> None:
        """Wraps or replaces modules before the model is split over ranks. It must keep their parameters."""

    def after_split(self, site: Site) -> None:
        """Changes the model after it is split, when it has only this rank's share of the parameters."""

    def passes(self) -> AbstractContextManager[object]:
        """Returns a context that is entered around all of a batch's forward and backward passes."""
        return nullcontext()

    def forward(self, micro_batch: int) -> AbstractContextManager[object]:
        """Returns a context that is entered around the forward pass of the micro-batch with that number."""
        return nullcontext()

    def inference(self) -> AbstractContextManager[object]:
        """Returns a context that is entered while an evaluation calls the model itself, as it does to generate."""
        return nullcontext()

    def plain(self) -> AbstractContextManager[object]:
        """Returns a context in which the transform's fast kernels are off.

        It is entered around `passes` and `inference`: for the start-up check's reference, and for the whole run if
        that check fails.
        """
        return nullcontext()

    def export(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Turns the trained, unsplit weights into those of model/. The transform may never have seen a model."""
        return weights
