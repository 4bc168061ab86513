"""Tests a language model on multiple-choice questions, by the log-likelihood that it gives each choice."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from megalith.indexed_data import DataError, column_names, table_format
from megalith.train.errors import TrainError
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.offer import Match, Offer
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.test_job import TestJob, TestRequest, TestResult
from megalith.train.tasks.benchmarks.continuations import ContinuationEncoder, TextRow, score_rows
from megalith.train.tasks.benchmarks.questions import USUAL_NAMES, Question, columns_of, read_questions

_PREDICTION_FIELDS = {"accuracy": "pred", "accuracy_norm": "pred_norm"}
_OPTIONS = ("metric", "header", "predictions", "max_length", "shots", "examples")


class MultipleChoiceTest(TestJob):
    """Scores the share of questions whose likeliest choice is right, as lm-evaluation-harness does.

    `accuracy` compares the choices' summed log-probabilities, and `accuracy_norm` divides each by its characters.
    """

    @classmethod
    def offer(cls, model: OpenedModel, request: TestRequest) -> Offer | None:
        """Offers to score a GPT or a T5 if an option asks for it, or if the first file has a column of choices."""
        if not model.writes_text or request.metric not in (None, *_PREDICTION_FIELDS):
            return None
        is_asked = request.metric == "accuracy_norm" or "choices" in request.columns
        if is_asked or request.options.keys() & {"shots", "examples"}:
            match = Match.OPTION
        elif _holds_questions(model, request):
            match = Match.UNIQUE
        else:
            return None
        return Offer(match, "multiple choice", _OPTIONS, tuple(USUAL_NAMES))

    def __init__(self, model: OpenedModel, request: TestRequest) -> None:
        names = [request.metric] if request.metric else list(_PREDICTION_FIELDS)
        self.metrics = dict.fromkeys(names, "max")
        self.eval_options = "--metric accuracy" + " --pred-field pred_norm" * (names[0] == "accuracy_norm")
        self._questions = [
            question
            for file in request.files
            for question in read_questions(file, request.columns, request.header)
        ]
        encoder = ContinuationEncoder(model, request, allow_special=False)
        self._rows = encoder.encode(_with_shots(self._questions, request))

    def run(self, runner: BatchRunner) -> TestResult:
        """Returns the accuracies, and for each question its choices' log-likelihoods and the likeliest one's number."""
        rows = []
        for question, results in zip(self._questions, score_rows(runner, self._rows), strict=True):
            log_likelihoods = [result.log_prob for result in results]
            per_character = np.divide(log_likelihoods, [len(choice) for choice in question.choices])
            rows.append(
                {
                    "input": question.text,
                    "pred": int(np.argmax(log_likelihoods)),
                    "pred_norm": int(np.argmax(per_character)),
                    "label": question.answer,
                    "choices": question.choices,
                    "log_likelihoods": log_likelihoods,
                }
            )
        scores = {
            name: sum(row[_PREDICTION_FIELDS[name]] == row["label"] for row in rows) / len(rows)
            for name in self.metrics
        }
        return TestResult({**scores, "total": len(rows)}, rows)


def _holds_questions(model: OpenedModel, request: TestRequest) -> bool:
    """Returns whether the first file has choices with a question or an answer, and nothing speaks for another job."""
    file, columns = request.files[0], columns_of(request.columns)
    if not table_format(file) or request.columns.keys() - columns.keys():
        return False
    try:
        keys = column_names(file, list(columns.values()))
    except DataError:  # The job that is chosen reports it.
        return False
    question, choices, answer = (column.find(keys) for column in columns.values())
    if not (choices and (question or answer)):
        return False
    # A T5 that was tuned to write answers, from a template with the choices in it, is tested as it was trained.
    return not (model.config.has_encoder and any(choices in (fact or "") for fact in model.identity.values()))


def _with_shots(questions: Sequence[Question], request: TestRequest) -> Iterator[TextRow]:
    """Yields each question after the first --shots rows of --examples. A question is never its own example."""
    shots, file = request.options.get("shots"), request.options.get("examples")
    if shots is None and file:
        raise TrainError("--examples needs --shots, to say how many of them come before each question.")
    if shots and not file:
        raise TrainError("--shots needs --examples, a file of solved questions such as the training set.")
    examples = read_questions(file, request.columns, request.header) if file else []
    for question in questions:
        others = (one for one in examples if (one.text, one.choices) != (question.text, question.choices))
        solved = [f"{one.text} {one.choices[one.answer]}\n\n" for one in islice(others, shots or 0)]
        if len(solved) < (shots or 0):
            raise TrainError(
                f"--shots is {shots}, but {file} has only {len(solved)} example(s) for {question.where}. Lower it."
            )
        yield TextRow(
            question.where, "".join(solved) + question.text, [f" {one}" for one in question.choices]
        )
