"""What the trainer needs from any workload."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from megalith.tokenize import Tokenizer
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.prompts import PromptFormat
from megalith.train.config.run import RunConfig
from megalith.train.interfaces.data import Portion, TrainingData
from megalith.train.interfaces.evaluation import Evaluation, Part
from megalith.train.interfaces.plugin import Plugin
from megalith.train.interfaces.spec import ModelSpec


class Task(Plugin, ABC):
    """A model, the data that trains it, and how it is evaluated. `data.kind` names one.

    Its methods are called once, in this order, in every process, with the global generators seeded by `seed`.
    """

    config: RunConfig
    """The run's settings; there from `open` on."""
    resumed: Checkpoint | None
    """The checkpoint that the run goes on from."""
    tokenizer: Tokenizer | None = None
    """Saved with each checkpoint and the export."""
    prompts: PromptFormat | None = None
    sample_length: int = 1
    """The most tokens of one sample, for `tokens_per_second`."""

    def open(self) -> None:
        """Opens and checks the files."""

    @abstractmethod
    def model(self) -> ModelSpec: ...

    @abstractmethod
    def training_data(self) -> TrainingData: ...

    def evaluations(self, part: Part) -> Sequence[Evaluation]:
        """`part` is "validation" or "test". It is not asked for if the settings turn it off."""
        return []

    def tokens(self, work: Mapping[str, float]) -> tuple[float, float]:
        """A step's tokens, with padding and without, from its `samples` and the spec's `work`."""
        padded = work.get("padded", work["samples"] * self.sample_length)
        return padded, work.get("real", padded)

    def identity(self) -> dict[str, str | None]:
        """What a model that is trained here takes its ids and its labels to mean. It is kept with the model."""
        return {"tokenizer": self.tokenizer.fingerprint if self.tokenizer else None}

    def evaluation_portions(self, part: Part, evaluations: Sequence[Evaluation]) -> list[Portion]:
        """For `check`."""
        drawn = sum(len(one.indices) for one in evaluations)
        return [
            Portion(one.name or "the dataset", len(one.source), len(one.indices) / drawn)
            for one in evaluations
        ]

    def describe(self) -> Iterable[str]:
        """For `check`: lines on what the files hold, such as their columns and one example."""
        return ()

    def describe_sample(self, sample: Mapping[str, Any]) -> Iterable[str]:
        """For `data batch`: one row of a batch as lines. With none, the model's spec spells it."""
        return ()

    def tokenizer_evidence(self) -> str:
        """For `check`: how far the data is known to suit the tokenizer."""
        return "the data is text"
