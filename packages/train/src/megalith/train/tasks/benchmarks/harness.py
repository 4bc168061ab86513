"""Runs tasks of lm-evaluation-harness on a model of ours. The library is an optional dependency."""

import json
import logging
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.util import find_spec
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from megalith.train.checkpoint.prompts import end_ids
from megalith.train.errors import TrainError, did_you_mean
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.evaluation import Direction
from megalith.train.interfaces.offer import Match, Offer
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.randomness import keeping_random_state
from megalith.train.interfaces.test_job import TestJob, TestRequest, TestResult
from megalith.train.tasks.benchmarks.continuations import ContinuationEncoder

logger = logging.getLogger("megalith.train")

_OPTIONS = ("lm_eval", "include_path", "shots", "limit", "chat", "max_length", "predictions")
_NO_FILTER = "none"
_SEED = 1234


class HarnessTest(TestJob):
    """Gives the harness's scores as <task>_<metric>, followed by the name of any filter."""

    reads_files = False

    @classmethod
    def offer(cls, model: OpenedModel, request: TestRequest) -> Offer | None:
        """Offers to score any model if --lm-eval is given."""
        return Offer(Match.OPTION, "--lm-eval", _OPTIONS) if "lm_eval" in request.options else None

    def __init__(self, model: OpenedModel, request: TestRequest) -> None:
        if request.files:
            raise TrainError(
                "--lm-eval's tasks name their own data; leave out --input, or test it in another command."
            )
        if not model.writes_text:
            raise TrainError(f"--lm-eval needs a GPT or a T5 that predicts tokens, and {model.name} is none.")
        if find_spec("lm_eval") is None:
            raise TrainError(
                "--lm-eval needs lm-evaluation-harness, which is not installed. Install Megalith's `lm-eval` extra, "
                "or run `pip install lm-eval`."
            )
        options = self._options = request.options
        if options.get("chat") and model.tokenizer.chat_template is None:
            raise TrainError("the model's tokenizer has no chat template; leave out --chat.")
        self._names = [_with_home(name) for entry in options["lm_eval"] for name in entry.split(",") if name]
        self._keeps_rows = request.predictions is not None
        self._encoder = ContinuationEncoder(model, request, allow_special=True)
        self._end_ids = end_ids(model.config, model.tokenizer)
        with _running_harness(self._names):
            self._loaded: Any = self._load()
        self.metrics = dict(_directions(self._loaded["tasks"]))

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the loaded tasks out, so that each rank loads its own."""
        return vars(self) | {"_loaded": None}

    def run(self, runner: BatchRunner) -> TestResult:
        """Returns the scores of every task and group. Each rank makes all the requests, and they share the work."""
        from lm_eval import evaluate

        from megalith.train.tasks.benchmarks.harness_model import HarnessModel

        with _running_harness(self._names):
            self._loaded = self._loaded or self._load()
            for task in self._loaded["tasks"].values():
                task.set_fewshot_seed(_SEED)
            report = evaluate(
                HarnessModel(runner, self._encoder, self._end_ids),
                self._loaded,
                limit=self._options.get("limit"),
                apply_chat_template=bool(self._options.get("chat")),
                fewshot_as_multiturn=True,
                log_samples=self._keeps_rows,
                bootstrap_iters=0,
            )
        scores: dict[str, float] = {}
        for task, results in report["results"].items():
            for key, value in results.items():
                metric, has_filter, filter_name = key.partition(",")
                if has_filter and isinstance(value, Real):
                    scores[_score_name(task, metric, filter_name)] = float(value)
        scores["total"] = sum(counts["effective"] for counts in report["n-samples"].values())
        rows = [
            _row(task, sample) for task, samples in report.get("samples", {}).items() for sample in samples
        ]
        return TestResult(scores, rows)

    def _load(self) -> Any:
        """Returns the harness's tasks and groups, with their data and their number of shots."""
        loaded, shots = self._task_manager().load(self._names), self._options.get("shots")
        for name, task in loaded["tasks"].items():
            own = task.get_config("num_fewshot")
            if own == 0 and shots:
                logger.warning(f"The task {name} takes no shots, so --shots does not apply to it.")
            else:
                task.set_config("num_fewshot", (own or 0) if shots is None else shots)
        return loaded

    def _task_manager(self) -> Any:
        """Returns the index of tasks. The library's own take seconds to list, so they are left out if unneeded."""
        from lm_eval.tasks import TaskManager

        folders = [_with_home(folder) for folder in self._options.get("include_path", ())]
        if absent := [folder for folder in folders if not Path(folder).is_dir()]:
            raise TrainError(f"--include-path {absent[0]} is no folder; correct it.")
        files = [Path(name) for name in self._names if Path(name).is_file()]
        manager = TaskManager(include_path=folders, include_defaults=False)
        is_local = all(name in manager.all_subtasks or Path(name) in files for name in self._names)
        # A group's file may name the tasks beside it.
        beside = [file.parent for file in files if b"group:" in file.read_bytes()]
        if beside or not is_local:
            manager = TaskManager(include_path=[*beside, *folders])
        for name in self._names:
            if name not in manager.all_tasks and Path(name) not in files:
                raise TrainError(
                    f"lm-evaluation-harness has no task {name}.{did_you_mean(name, manager.all_tasks)} Give a "
                    "task's name or its YAML file; --include-path adds a folder of tasks."
                )
        return manager


def _with_home(name: str) -> str:
    return str(Path(name).expanduser()) if name.startswith("~") else name


@contextmanager
def _running_harness(names: list[str]) -> Iterator[None]:
    """Seeds the global generators for a while as the harness's own command does, and sends its prints to stderr.

    A task's failure, such as a data set that cannot be had, is reported as the user's to fix.
    """
    from datasets.exceptions import DatasetsError
    from jinja2 import TemplateError
    from yaml import YAMLError

    mistakes = (
        OSError,
        DatasetsError,
        ImportError,
        KeyError,
        ValueError,
        AssertionError,
        TemplateError,
        YAMLError,
    )
    try:
        with keeping_random_state(), redirect_stdout(sys.stderr):
            random.seed(0)
            np.random.seed(_SEED)
            yield
    except mistakes as error:
        if getattr(error, "is_user_error", False):
            raise
        raise TrainError(
            f"lm-evaluation-harness cannot run {', '.join(names)}: {type(error).__name__}: {error}"
        ) from error


def _directions(tasks: dict[str, Any]) -> Iterator[tuple[str, Direction]]:
    """Yields the name of each score that the tasks will give, and whether less or more is better."""
    for name, task in tasks.items():
        filters = [entry["name"] for entry in task.config.filter_list or [{"name": _NO_FILTER}]]
        for metric, is_higher in task.higher_is_better().items():
            for filter_name in filters:
                yield _score_name(name, metric, filter_name), "max" if is_higher else "min"


def _score_name(task: str, metric: str, filter_name: str) -> str:
    return f"{task}_{metric}" if filter_name == _NO_FILTER else f"{task}_{metric}_{filter_name}"


def _row(task: str, sample: dict[str, Any]) -> dict[str, Any]:
    """Returns the line of --predictions for one of the harness's samples."""
    row = {
        "input": sample["arguments"][0][0],
        "pred": sample["filtered_resps"],
        "label": sample["target"],
        "task": task,
        "filter": sample["filter"],
        **{metric: sample[metric] for metric in sample["metrics"]},
    }
    return json.loads(
        json.dumps(row, default=lambda value: value.tolist() if hasattr(value, "tolist") else str(value))
    )
