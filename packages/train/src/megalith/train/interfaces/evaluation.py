"""A validation or test set, and what can be asked of the model in it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeVar

import numpy as np

from megalith.train.config.run import RunConfig
from megalith.train.interfaces.data import Samples, digest_of

Part = Literal["validation", "test"]
Direction = Literal["min", "max"]

T = TypeVar("T")


class Runner(Protocol):
    """Shares work out over the ranks. All must make the same calls, and all get the whole result."""

    def outputs(self, evaluation: "Evaluation", function: Callable[[Any, Mapping[str, Any]], T]) -> list[T]:
        """`function(model, inputs)` for each prepared micro-batch, in the samples' order, on the host."""

    def watched(self) -> list[Any]:
        """What the evaluation kept of its `watches` module's output for each micro-batch, in the samples' order."""

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        *,
        eos_id: int | Sequence[int] | None,
        max_new_tokens: int,
        batch_size: int,
    ) -> list[list[int]]:
        """Each prompt's greedy continuation, by one of Megalith's own models."""

    def once(self, function: Callable[[], T]) -> T:
        """Calls it on the first rank only, as the writing of a file needs."""


class Evaluation:
    """Samples whose loss is logged as `val_loss` or `test_loss`. A subclass adds `metrics`, and `score`s them.

    A metric is logged as `<part>_<metric>`: the mean over the part's evaluations. One with a `name` also has
    `<part>_<metric>_<name>`. `indices` and the batch sizes follow the settings, unless they are given.
    """

    metrics: Mapping[str, Direction] = {}
    """What `score` returns, each with the direction that is better: "min" or "max"."""
    indices: np.ndarray
    """The samples to evaluate, each once."""
    watches: str | None = None
    """The name of a module whose outputs are kept from the pass that finds the loss, so that `score` needs no other."""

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
        """Scores under different `digest`s are never ranked against each other."""
        self.source, self.name, self._chosen = source, name, indices
        self.micro_size, self.global_size = micro_size, global_size
        self.digest = digest or digest_of(name, len(source))

    def keep(self, output: Any) -> Any:
        """Returns what `score` needs of the watched module's output for one micro-batch, which is on the host."""
        return output

    def score(self, runner: Runner) -> Mapping[str, float]:
        """Every rank calls it, with dropout and gradients off."""
        return {}

    def settle(self, config: RunConfig, part: Part) -> None:
        """Fills in, from the settings, what was not given."""
        self.micro_size = self.micro_size or config.batch.micro_size
        self.global_size = self.global_size or config.batch.global_size or self.micro_size
        count = config.validation.count(part, len(self.source), self.global_size, config.validation.drop_last)
        self.indices = np.arange(count) if self._chosen is None else self._chosen
