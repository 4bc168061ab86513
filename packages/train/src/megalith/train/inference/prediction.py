"""Runs `megalith predict`: holds a trained model, and hands its inputs to the task that suits it."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from megalith.train.config.registry import job_classes
from megalith.train.engine.cpu_tuning import tune_cpu
from megalith.train.errors import TrainError
from megalith.train.inference.devices import choose_device, choose_dtype
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.dispatch import (
    choose_job,
    given_task_options,
    refuse_unused,
)
from megalith.train.interfaces.offer import Offer
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.predict_job import Decoding, PredictJob
from megalith.train.tasks.shared.cells import texts_in

_LONE_SURROGATE = re.compile("[\ud800-\udfff]")


class Predictor:
    """A model with its tokenizer: T5 answers an input, GPT continues it, BERT fills its masks, a head labels it.

    `model` is anything that `convert` reads, and `hparams` and `tokenizer` are as there. `dtype` is that of its
    weights, and `owns_process` allows settings that speed up the whole process. The methods' `options` are
    those that the tasks add to `megalith predict`, such as `chat=True` and `no_answer_threshold=1.5`.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        hparams: str | Path | None = None,
        tokenizer: str | Path | None = None,
        device: str | None = None,
        dtype: str = "fp32",
        owns_process: bool = False,
    ) -> None:
        self._opened = OpenedModel(model, hparams, tokenizer)
        self.tokenizer = self._opened.tokenizer
        self._device = choose_device(device)
        self._dtype = choose_dtype(dtype)
        self.model = self._opened.load(self._device)
        for parameter in self.model.parameters():  # Once, since autocast would do it again for every token.
            parameter.data = parameter.data.to(self._dtype)
        if owns_process and self._device.type == "cpu":
            tune_cpu(self.model)

    def read(
        self,
        file: str | Path,
        *,
        columns: Mapping[str, str] | None = None,
        header: bool | None = None,
        **options: Any,
    ) -> Sequence[Any]:
        """Returns the inputs that a table, or a file of lines, has for this model. `columns` are names by role."""
        for job_class in job_classes("predict"):
            options = options | job_class.options_for_file(self._opened, str(file), columns or {})
        job, offer = self._job(options)
        first_role = offer.columns[0] if offer.columns else ""
        columns = {role or first_role: name for role, name in (columns or {}).items()}
        refuse_unused(offer, (), columns)
        return job.read(str(file), columns, header)

    def predict(
        self,
        texts: str | Sequence[Any],
        decoding: Decoding = Decoding(),
        *,
        batch_size: int | None = None,
        progress: Callable[[int, int], object] | None = None,
        **options: Any,
    ) -> list[Any]:
        """Returns only the `pred` of each of the `rows`."""
        job, _ = self._job(options, [] if isinstance(texts, str) else texts)
        rows = self.rows(texts, decoding, batch_size=batch_size, progress=progress, **options)
        return list(map(job.result, rows))

    def rows(
        self,
        texts: str | Sequence[Any],
        decoding: Decoding = Decoding(),
        *,
        batch_size: int | None = None,
        progress: Callable[[int, int], object] | None = None,
        **options: Any,
    ) -> list[dict[str, Any]]:
        """Returns a row for each input, in order, with its `input`, its `pred` and whatever else the task reports.

        A lone string is one input. A head that reads two texts takes a pair, such as a question and its context, and
        a tagger also takes a list of words. A GPT answers a list of messages, or with `chat` a user's message, and an
        answer's `reasoning` is kept apart. A row has `truncated` if the model's positions, or an answer's default
        length, ran out before its text had ended. `progress` is called with the number of rows done, and the total.
        """
        inputs = [texts] if isinstance(texts, str) else texts
        job = self._checked_job(inputs, decoding, options)
        runner = BatchRunner(self.model, self._device, batch_size, self._dtype, progress)
        return job.predict(inputs, runner, decoding) if len(inputs) else []

    def write(
        self,
        inputs: Sequence[Any],
        file: IO[bytes],
        decoding: Decoding = Decoding(),
        *,
        suffix: str = ".jsonl",
        batch_size: int | None = None,
        progress: Callable[[int, int], object] | None = None,
        **options: Any,
    ) -> None:
        """Writes the `rows` to an open file as JSON Lines. Vectors are streamed, and may be ".npy" or ".parquet"."""
        job = self._checked_job(inputs, decoding, options)
        runner = BatchRunner(self.model, self._device, batch_size, self._dtype, progress)
        job.write(inputs, runner, decoding, file, suffix.lower())

    def lines(self, rows: Sequence[dict[str, Any]], **options: Any) -> list[str]:
        """Returns each of the `rows` as the plain text that `megalith predict --text` prints."""
        job, _ = self._job(options)
        return [job.as_text(row) for row in rows]

    def _checked_job(
        self, inputs: Sequence[Any], decoding: Decoding, options: Mapping[str, Any]
    ) -> PredictJob:
        """Returns the job for these inputs. Raises for a broken input, or decoding options that it would ignore."""
        _refuse_broken_characters(inputs)
        job, offer = self._job(options, inputs)
        # To a classifier, --top-k means the likeliest classes.
        if decoding != Decoding(top_k=decoding.top_k * ("top_k" in offer.options)) and not job.writes_text:
            raise TrainError(f"{offer.description} writes no text; remove the decoding options.")
        return job

    def _job(self, options: Mapping[str, Any], inputs: Sequence[Any] = ()) -> tuple[PredictJob, Offer]:
        """Returns the job that suits the model, the options and these inputs, with its offer."""
        for job_class in job_classes("predict"):
            options = {**options, **job_class.options_for_inputs(self._opened, inputs)}
        given = given_task_options("predict", options)
        job_class, offer = choose_job("predict", self._opened, given)
        refuse_unused(offer, given, ())
        return job_class(self._opened, given), offer


def _refuse_broken_characters(inputs: Sequence[Any]) -> None:
    """Raises for a lone surrogate, which is how Python passes on an argument's bytes that are not UTF-8."""
    for number, value in enumerate(inputs, 1):
        texts = texts_in(list(value) if isinstance(value, tuple) else value)
        if any(map(_LONE_SURROGATE.search, texts)):
            raise TrainError(
                f"input {number} has half a character, or bytes that are not UTF-8. Type it again."
            )
