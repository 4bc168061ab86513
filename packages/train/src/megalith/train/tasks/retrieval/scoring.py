"""Turns rankings and similarities into rows of predictions and their scores, for validation and `test` alike."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from megalith.eval import RETRIEVAL_METRICS, Scorer, write_rows
from megalith.train.errors import TrainError
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.data import Samples, digest_of
from megalith.train.interfaces.evaluation import Direction, Evaluation, Runner
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.predict_job import Prediction
from megalith.train.interfaces.test_job import TestJob, TestRequest, TestResult
from megalith.train.tasks.retrieval.columns import PAIR_ROLES, QUERY_ROLES, ColumnChoice
from megalith.train.tasks.retrieval.examples import Query, ScoredPair, merge_queries, read_examples
from megalith.train.tasks.shared.scored_sets import ScoredSet

_CORRELATIONS = {"spearman": "spearman_corr_coef", "pearson": "pearson_corr_coef"}
TEST_OPTIONS = ("header", "metric", "predictions", "max_length")
TEST_COLUMNS = (*QUERY_ROLES, *PAIR_ROLES, "ignore")


def as_json_number(value: float) -> float | None:
    """Returns the value as a float, or None if a model that has diverged made it infinite or NaN."""
    return float(value) if math.isfinite(value) else None


def ranking_row(query: str, documents: Sequence[str], scores: Iterable[float]) -> Prediction:
    """Returns the prediction for a query, given documents and their scores with the best first."""
    return {"input": query, "pred": list(documents), "scores": list(map(as_json_number, scores))}


def pair_row(texts: Sequence[str], score: float) -> Prediction:
    """Returns the prediction for two texts."""
    return {"input": texts[0], "input_pair": texts[1], "pred": as_json_number(score)}


def score_rows(
    examples: Sequence[Query | ScoredPair], rows: Sequence[Prediction]
) -> tuple[dict[str, float], list[Prediction]]:
    """Returns the scores of a row for each example, and the rows with their `label`."""
    labels: list[Any] = [list(one.positives) if isinstance(one, Query) else one.score for one in examples]
    labelled = [row | {"label": label} for row, label in zip(rows, labels, strict=True)]
    if isinstance(examples[0], Query):
        found = Scorer(RETRIEVAL_METRICS[0]).score([row["pred"] for row in rows], labels)
        return {key: found[key] for key in RETRIEVAL_METRICS}, labelled
    texts = [repr(row["pred"]) for row in rows], list(map(repr, labels))
    return {key: Scorer(name).score(*texts)[name] for key, name in _CORRELATIONS.items()}, labelled


def metrics_of(examples: Sequence[Query | ScoredPair], files: str) -> Mapping[str, Direction]:
    """Returns the scores that `score_rows` gives these examples. Raises if they cannot be scored."""
    if isinstance(examples[0], Query):
        return dict.fromkeys(RETRIEVAL_METRICS, "max")
    if len({one.score for one in examples if isinstance(one, ScoredPair)}) == 1:
        raise TrainError(
            f"every pair in {files} has the same score, so nothing can be correlated. Add other pairs."
        )
    return dict.fromkeys(_CORRELATIONS, "max")


class RetrievalEvaluation(Evaluation):
    """The base of an evaluation during training, which scores the head's outputs from the pass that finds the loss.

    `setting` is whatever besides the examples decides the scores.
    """

    watches, output_rows = "head", "labels"

    def __init__(self, source: Samples, scored: ScoredSet, examples: Sequence[Any], setting: object) -> None:
        digest = digest_of([one[:2] if isinstance(one, ScoredPair) else one for one in examples], setting)
        super().__init__(source, scored.name_if_needed, micro_size=scored.micro_size, digest=digest)
        self.metrics = metrics_of(examples, scored.file)
        self._predictions_file = scored.predictions_file()

    def predictions(self, outputs: Sequence[Any]) -> tuple[Sequence[Any], list[Prediction]]:
        """Returns the examples to score and a row for each, given the head's outputs for each micro-batch."""
        raise NotImplementedError

    def score(self, runner: Runner) -> Mapping[str, float]:
        """Returns the scores, which the first rank computes."""
        outputs = runner.watched()
        return runner.once(lambda: self._score_outputs(outputs))

    def _score_outputs(self, outputs: Sequence[Any]) -> dict[str, float]:
        scores, rows = score_rows(*self.predictions(outputs))
        if self._predictions_file:
            write_rows(self._predictions_file, rows)
        return scores


class RetrievalTest(TestJob):
    """The base of a `test` job on queries with their documents, or on scored pairs. Equal queries are merged."""

    def __init__(self, model: OpenedModel, request: TestRequest) -> None:
        self.choice = ColumnChoice.of_command(model.identity, request.columns, request.header)
        layouts = [self.choice.layout(file) for file in request.files]
        self.is_scored = check_one_kind(request.files, [layout.is_scored for layout in layouts])
        rows = (
            example
            for file, layout in zip(request.files, layouts, strict=True)
            for example in read_examples(file, layout, self.choice)
        )
        self.examples: list[Any] = list(rows) if self.is_scored else merge_queries(rows)
        self.metrics = metrics_of(self.examples, ", ".join(request.files))
        if request.metric:
            chosen = [key for key in self.metrics if request.metric in (key, _CORRELATIONS.get(key))]
            if not chosen:
                raise TrainError(
                    f"--metric is {request.metric}, but these files' scores are {', '.join(self.metrics)}; "
                    "name one of those, or leave it out."
                )
            self.metrics = dict.fromkeys(chosen, "max")
        first = next(iter(self.metrics))
        self.eval_options = f"--metric {_CORRELATIONS.get(first, first)}"

    def predictions(self, runner: BatchRunner) -> list[Prediction]:
        """Returns a row for each example."""
        raise NotImplementedError

    def run(self, runner: BatchRunner) -> TestResult:
        """Returns the scores, and the rows from which `megalith eval` gets the same."""
        scores, rows = score_rows(self.examples, self.predictions(runner))
        return TestResult({key: scores[key] for key in self.metrics} | {"total": len(rows)}, rows)


def check_one_kind(files: Sequence[str], are_scored: Sequence[bool]) -> bool:
    """Returns whether the files have scored pairs, and raises if only some of them have."""
    if len(set(are_scored)) > 1:
        pairs, queries = (files[are_scored.index(kind)] for kind in (True, False))
        raise TrainError(
            f"{pairs} has scored pairs, but {queries} has queries with documents. Give files of one kind."
        )
    return are_scored[0]
