"""A change to a model, or to how it runs."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor

from megalith.parallel import World
from megalith.train.config.run import RunConfig
from megalith.train.interfaces.spec import Layout


class Site(NamedTuple):
    """Where a transform is applied."""

    config: RunConfig
    model: Any
    layout: Layout
    world: World
    stages: Sequence[range]
    """The blocks of this rank's pipeline stages."""
    in_flight: int
    """How many micro-batches the rank holds at once."""


class Transform:
    """Every method is optional. They are listed in the order of their calls."""

    tolerance = 0.0
    """The relative error of the gradient that the start-up check allows, if this transform computes less exactly."""

    def change(self, model: Any) -> None:
        """Adds, replaces or freezes parameters, before the spec's `layout` is asked for. `check` calls it too."""

    def before_split(self, site: Site) -> None:
        """Wraps or swaps modules, and keeps the parameters."""

    def after_split(self, site: Site) -> None:
        """The model is now this rank's part."""

    def passes(self) -> AbstractContextManager[object]:
        """Spans a batch's forward and backward passes."""
        return nullcontext()

    def forward(self, micro_batch: int) -> AbstractContextManager[object]:
        """Spans one forward pass."""
        return nullcontext()

    def inference(self) -> AbstractContextManager[object]:
        """Spans an evaluation's own calls to the model."""
        return nullcontext()

    def plain(self) -> AbstractContextManager[object]:
        """Returns a context in which the transform's fast kernels are off.

        It is entered around `passes` and `inference`: for the start-up check's reference, and for the whole run if
        that check fails.
        """
        return nullcontext()

    def export(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Whole weights as trained, to those of model/. It may be called on a transform that has seen no model."""
        return weights
