"""Opens `validation.suites`: for each, the job that `megalith test` would run, with its files read and checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from megalith.models import ModelConfig
from megalith.tokenize import Tokenizer
from megalith.train.checkpoint.data_files import bounded_checksum
from megalith.train.checkpoint.prompts import PromptFormat
from megalith.train.config.registry import input_files, task_options
from megalith.train.config.run import RunConfig, SuiteConfig
from megalith.train.errors import Problems, TrainError, did_you_mean, is_user_error
from megalith.train.interfaces.data import digest_of
from megalith.train.interfaces.dispatch import given_task_options, make_test_job, with_files_found
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.spec import ModelSpec
from megalith.train.interfaces.task import Task
from megalith.train.interfaces.test_job import TestJob, TestRequest
from megalith.train.preflight.metrics import Metric

_CHECKED_BYTES = 1 << 24
# A run decides where and how its model runs, and writes no predictions for a suite.
_NOT_OPTIONS = ("files", "options", "predictions")


@dataclass(frozen=True)
class Suite:
    """One entry of `validation.suites`, ready to be scored."""

    name: str
    job: TestJob
    batch_size: int | None
    digest: str
    """It changes with the files and the options."""

    def logged_name(self, score: str) -> str:
        """Returns the name under which one of the job's scores is logged."""
        return f"validation_{self.name}_{score}"


class _ModelInTraining(OpenedModel):
    """Shows a job the run's model as its export will be."""

    def __init__(self, model: ModelConfig, task: Task) -> None:
        super().__init__("the run's model")
        self._model, self._task = model, task

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model, self._task)

    @cached_property
    def config(self) -> ModelConfig:
        return self._model.model_copy(update={"z_loss": 0.0})

    @cached_property
    def identity(self) -> dict[str, str | None]:
        return self._task.identity()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self._task.tokenizer is None:
            raise TrainError("the run has no tokenizer to read it with; set `tokenizer.source`.")
        return self._task.tokenizer

    def recorded_prompts(self) -> PromptFormat | None:
        return self._task.prompts


def open_suites(config: RunConfig, task: Task, spec: ModelSpec, problems: Problems) -> list[Suite]:
    """Returns the suites that can be scored, and notes why any other cannot."""
    suites = []
    for entry in config.validation.suites:
        with problems.noting():
            try:
                if spec.config is None:
                    raise TrainError(f"{spec.name} is none of Megalith's own models, so it cannot be tested.")
                suites.append(_open_suite(entry, _ModelInTraining(spec.config, task)))
            except Exception as error:
                if not is_user_error(error):
                    raise
                raise TrainError(f"the suite {entry.name} in `validation.suites`: {error}") from error
    return suites


def with_suite_metrics(
    metrics: Mapping[str, Metric], suites: Sequence[Suite], first: int
) -> dict[str, Metric]:
    """Returns validation's metrics, followed by those of the suites, whose results are numbered from `first` on."""
    named = dict(metrics)
    for number, suite in enumerate(suites, first):
        for score, direction in suite.job.metrics.items():
            if (name := suite.logged_name(score)) in named:
                raise TrainError(
                    f"two scores would be logged as {name}; rename that suite in `validation.suites`."
                )
            named[name] = Metric(score, direction, [number])
    return named


def _open_suite(entry: SuiteConfig, model: OpenedModel) -> Suite:
    """Builds one suite's test job, with a digest of its files and options."""
    values = _checked_options(
        {key.replace("-", "_"): value for key, value in (entry.model_extra or {}).items()}
    )
    batch_size = values.pop("batch_size", None)
    common = {field.name: values.pop(field.name) for field in fields(TestRequest) if field.name in values}
    request = TestRequest(entry.files or [], **common, options=given_task_options("test", values))
    request = with_files_found(request)
    job = make_test_job(model, request)
    if not job.metrics:
        raise TrainError(f"{type(job).__name__} names no score to log.")
    files = [Path(name).expanduser() for name in (*request.files, *input_files("test", request.options))]
    checksums = [bounded_checksum(file, _CHECKED_BYTES) if file.is_file() else file.name for file in files]
    return Suite(entry.name, job, batch_size, digest_of(checksums, common, request.options))


def _checked_options(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a suite's options as the types that `evaluate` takes. Raises for one that `test` does not have."""
    types: dict[str, Any] = {
        field.name: field.type for field in fields(TestRequest) if field.name not in _NOT_OPTIONS
    }
    types |= {one.name: Sequence[one.type] if one.multiple else one.type for one in task_options("test")}  # type: ignore[name-defined]
    types["batch_size"] = int
    lists = {"references", *(one.name for one in task_options("test") if one.multiple)}
    checked = {}
    for name, value in given.items():
        if name not in types:
            raise TrainError(f"a suite has no option {name}.{did_you_mean(name, ['files', *types])}")
        if value is None:
            continue
        if name in lists and not isinstance(value, list):
            value = [value]
        elif types[name] is str and isinstance(value, bool):
            value = str(value)
        try:
            adapter = TypeAdapter(types[name], config=ConfigDict(coerce_numbers_to_str=True))
            checked[name] = adapter.validate_python(value)
        except ValidationError as error:
            raise TrainError(f"{name} cannot be {value!r}: {error.errors()[0]['msg'].lower()}.") from None
        if name in ("max_length", "max_new_tokens", "stride", "batch_size") and checked[name] < 1:
            raise TrainError(f"{name} is {value}; give 1 or more.")
    return checked
