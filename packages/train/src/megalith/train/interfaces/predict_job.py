"""What a task gives `megalith predict`: a job that reads inputs and makes a prediction for each."""

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import IO, Any, ClassVar

from megalith.train.errors import TrainError
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.offer import Offer
from megalith.train.interfaces.opened_model import OpenedModel

Prediction = dict[str, Any]
"""One line of a predictions file: the `input`, its `pred`, and whatever else the job reports."""


@dataclass(frozen=True)
class Decoding:
    """How GPT and T5 choose tokens. The default is greedy."""

    max_new_tokens: int | None = None
    """None is the length of fine-tuning; or else 2,048 for a chat, 512 for a T5, and 128 to continue a text."""
    beams: int = 1
    """Above 1, beam search is used."""
    temperature: float = 0.0
    """Above 0, tokens are sampled."""
    top_k: int = 0
    """Above 0, tokens are sampled from this many of the likeliest."""
    top_p: float = 1.0
    """Tokens are sampled from the likeliest ones that add up to this probability."""
    seed: int = 0
    stop: str | Sequence[str] = ()
    """A text ends before the first of these strings."""
    logprobs: bool = False
    """Whether each row also has its `tokens`, their `logprobs`, and the sum of those as `logprob`."""


class PredictJob(ABC):
    """One way to make predictions with a model."""

    writes_text: ClassVar[bool] = False
    """Whether the job generates tokens. If it does not, the decoding options are refused."""
    result_key: ClassVar[str] = "pred"
    """The key under which a row has the prediction itself."""

    @classmethod
    @abstractmethod
    def offer(cls, model: OpenedModel, options: Mapping[str, Any]) -> Offer | None:
        """Returns an offer if this job suits the model. `options` are the tasks' `predict_options` that are set."""

    @classmethod
    def options_for_file(cls, model: OpenedModel, file: str, columns: Mapping[str, str]) -> dict[str, Any]:
        """Returns the options that go without saying for this file, as --chat does for one of conversations."""
        return {}

    @classmethod
    def options_for_inputs(cls, model: OpenedModel, inputs: Sequence[Any]) -> dict[str, Any]:
        """Returns the options that go without saying for these inputs."""
        return {}

    def __init__(self, model: OpenedModel, options: Mapping[str, Any]) -> None:
        self.model, self.options = model, options

    @abstractmethod
    def read(self, file: str, columns: Mapping[str, str], header: bool | None) -> Sequence[Any]:
        """Returns a file's inputs, in a form that `predict` takes. `columns` are those of --column, by role."""

    @abstractmethod
    def predict(self, inputs: Sequence[Any], runner: BatchRunner, decoding: Decoding) -> list[Prediction]:
        """Returns a row for each input, in order. The inputs come from `read`, from --text, or from Python."""

    def write(
        self, inputs: Sequence[Any], runner: BatchRunner, decoding: Decoding, file: IO[bytes], suffix: str
    ) -> None:
        """Writes the rows as JSON Lines. `suffix` ends the file's name, and may ask for a format that a job adds."""
        if suffix in (".npy", ".parquet"):
            raise TrainError(
                f"only an embedding model's vectors can be written as {suffix}; name a .jsonl file."
            )
        for row in self.predict(inputs, runner, decoding) if len(inputs) else ():
            file.write(json.dumps(row).encode() + b"\n")

    def result(self, row: Prediction) -> Any:
        """Returns the prediction itself from a row."""
        return row[self.result_key]

    def as_text(self, row: Prediction) -> str:
        """Returns the line that `predict --text` prints for a row."""
        return str(self.result(row))
