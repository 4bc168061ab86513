"""A validation or test set of a training run, and the ways in which it can run the model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeVar

import numpy as np
from torch import Tensor

from megalith.models import Readout
from megalith.train.config.run import RunConfig
from megalith.train.interfaces.data import Samples, digest_of

Part = Literal["validation", "test"]
Direction = Literal["min", "max"]

T = TypeVar("T")


class Runner(Protocol):
    """Runs the model for an evaluation, on any layout. Every rank must make the same calls, and gets all results."""

    def outputs(self, evaluation: "Evaluation", function: Callable[[Any, Mapping[str, Any]], T]) -> list[T]:
        """Returns `function(model, inputs)` for each prepared micro-batch, in the samples' order, on the host."""

    def read(self, evaluation: "Evaluation", readout: Readout) -> list[dict[str, Tensor]]:
        """Returns `readout(states, inputs)` for each micro-batch, in the samples' order, on the host.

        It takes the arguments of an `Objective`, and the model must be one of Megalith's own.
        """

    def watched(self) -> list[Any]:
        """Returns what the evaluation's `keep` made of each micro-batch, in the samples' order."""

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        *,
        eos_id: int | Sequence[int] | None,
        max_new_tokens: int,
        batch_size: int,
    ) -> list[list[int]]:
        """Returns each prompt's greedy continuation. The model must be one of Megalith's own."""

    def once(self, function: Callable[[], T]) -> T:
        """Calls the function on the first rank only, as writing a file needs, and returns its result on every rank."""


class Evaluation:
    """Samples whose loss is logged as `val_loss` or `test_loss`. A subclass adds `metrics` and `score`.

    A metric is logged as `<part>_<metric>`, which is its mean over the part's evaluations. An evaluation with a `name`
    also logs `<part>_<metric>_<name>`. `indices` and the batch sizes follow the settings, unless they are given.
    `digest` identifies the data and the metric. Scores under different digests are never ranked against each other.
    """

    metrics: Mapping[str, Direction] = {}
    """What `score` returns, each with the direction that is better: "min" or "max"."""
    indices: np.ndarray
    """The samples to evaluate, each once."""
    subsets: Mapping[str, np.ndarray] = {}
    """Samples whose loss is also logged, as `val_loss_<name>`. Each of `indices` must be in exactly one subset, and a
    subset that lies outside them counts only toward its own loss."""
    watches: str | None = None
    """The name of a module whose outputs are kept while the loss is computed, so that `score` needs no second pass."""
    output_rows: str | None = None
    """The model's input that has an entry for each row of what is watched or read. If it is named, those passes may
    replay CUDA graphs, and the filler rows are cut off."""
    scores_losses = False
    """Whether `score` also returns the mean of each of the model's losses, so that they need no pass of their own."""

    def __init__(
        self,
        source: Samples,
        name: str | None = None,
        *,
        indices: np.ndarray | None = None,
        micro_size: int = 0,
        global_size: int = 0,
        digest: str | None = None,
    ) -> None:
        self.source, self.name, self._given_indices = source, name, indices
        self.micro_size, self.global_size = micro_size, global_size
        self.digest = digest or digest_of(name, len(source))

    def keep(self, output: Any) -> Any:
        """Returns what `score` needs of the watched module's output for one micro-batch, which is on the host."""
        return output

    def score(self, runner: Runner) -> Mapping[str, float]:
        """Returns the value of each of `metrics`. Every rank calls it, with dropout and gradients off."""
        return {}

    def settle(self, config: RunConfig, part: Part) -> None:
        """Fills in the batch sizes and `indices` from the settings, where they were not given."""
        self.micro_size = self.micro_size or config.batch.micro_size
        self.global_size = self.global_size or config.batch.global_size or self.micro_size
        count = config.validation.count(part, len(self.source), self.global_size, config.validation.drop_last)
        self.indices = np.arange(count) if self._given_indices is None else self._given_indices
