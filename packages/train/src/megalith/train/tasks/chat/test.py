"""Tests a GPT on chats: its loss on the answers and, with a metric, the scores of the answers that it writes."""

from megalith.indexed_data import Column, column_names, table_format
from megalith.train.checkpoint.prompts import end_ids
from megalith.train.errors import TrainError
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.offer import Match, Offer
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.test_job import TestJob, TestRequest, TestResult
from megalith.train.tasks.chat.predict import answer_fields
from megalith.train.tasks.chat.reader import ChatReader
from megalith.train.tasks.chat.settings import is_chat_tuned, max_chat_length
from megalith.train.tasks.shared.chats.columns import is_chat_file
from megalith.train.tasks.shared.generation_scoring import (
    METRIC_OPTIONS,
    TextMetric,
    asks_for_text_metric,
    perplexity,
    predict_greedily,
    score_directions,
)

_COLUMNS = ("messages", "prompt", "response", "context", "ignore")


class ChatTest(TestJob):
    """Reads chats as the model's training did, and scores them."""

    @classmethod
    def offer(cls, model: OpenedModel, request: TestRequest) -> Offer | None:
        """Offers to score a GPT if the first file holds chats."""
        if not (model.is_causal_lm and _holds_chats(model, request)):
            return None
        options = ["metric", "max_length"]
        if _generates(request):
            options += ["predictions", "max_new_tokens", *METRIC_OPTIONS]
        return Offer(Match.COLUMNS, "the loss on chats", options, _COLUMNS)

    def __init__(self, model: OpenedModel, request: TestRequest) -> None:
        length, generates = _max_length(model, request), _generates(request)
        self._sets = []
        for file in request.files:
            reader = ChatReader.like_training(model.tokenizer, model.identity, file, request.columns)
            chats = reader.read(file, length, generates=generates, max_new_tokens=request.max_new_tokens)
            chats.warn_of_cuts(length, "--max-length")
            self._sets.append(chats)
        # The files' readers differ only in their columns, so any of them decodes for all.
        self._template = template = reader.template
        self._end_ids = end_ids(model.config, template.tokenizer)
        if template.end_id is not None:
            self._end_ids.append(template.end_id)
        default_limit = max(chats.default_max_new_tokens(length) for chats in self._sets)
        self._max_new_tokens = request.max_new_tokens or default_limit
        self._metric = TextMetric(request) if generates else None
        self.metrics = {"loss": "min", "perplexity": "min"}
        if self._metric:
            self.eval_options = self._metric.eval_options
            self.metrics = {**score_directions(self._metric.scorer), **self.metrics}
            for chats in self._sets:
                self._metric.scorer.check_labels(
                    [question.reference for question in chats.questions], chats.file
                )

    def run(self, runner: BatchRunner) -> TestResult:
        """Returns the loss on the answers and, if they are generated, their scores and the predictions."""
        scores = self._loss_scores(runner.without_progress() if self._metric else runner)
        if self._metric is None:
            return TestResult(scores)
        questions = [question for chats in self._sets for question in chats.questions]
        prompts = [question.prompt for question in questions]
        predictions = predict_greedily(
            runner,
            prompts,
            lambda ids: answer_fields(self._template.decode(ids)),
            end_ids=self._end_ids,
            max_new_tokens=self._max_new_tokens,
        )
        inputs = [self._template.tokenizer.decode(prompt, skip_special=False) for prompt in prompts]
        return self._metric.result(
            inputs, predictions, [question.reference for question in questions], scores
        )

    def _loss_scores(self, runner: BatchRunner) -> dict[str, float]:
        """Returns the mean loss and the perplexity of the answers' tokens over all files, with the counts."""
        by_file = [runner.token_loss(chats.samples.batch, chats.samples.lengths()) for chats in self._sets]
        tokens = sum(count for _, count in by_file)
        loss = sum(summed for summed, _ in by_file) / tokens
        rows = sum(chats.rows for chats in self._sets)
        return {"loss": loss, "perplexity": perplexity(loss), "total": rows, "tokens": tokens}


def _holds_chats(model: OpenedModel, request: TestRequest) -> bool:
    """Returns whether --column, or else the first file's columns, say that the rows are chats and not plain texts."""
    if request.columns.keys() - {"ignore"}:
        return "text" not in request.columns
    file = request.files[0]
    if not table_format(file) or request.header is False:
        return False
    if is_chat_file(file):
        return True
    # A tuned model may know other names for the columns, so any table without texts is taken for its chats.
    text = Column(["text"], "")
    return is_chat_tuned(model.identity) and not text.find(column_names(file, [text]))


def _generates(request: TestRequest) -> bool:
    return asks_for_text_metric(request) or request.predictions is not None


def _max_length(model: OpenedModel, request: TestRequest) -> int:
    """Returns the most tokens of a chat, and raises if that exceeds the model's or leaves a prompt no room."""
    limit = model.config.max_positions
    length = request.max_length or max_chat_length(model.config, model.identity)
    if length > limit:
        raise TrainError(f"--max-length ({length}) is above the model's {limit} positions; lower it.")
    if (request.max_new_tokens or 0) >= length:
        raise TrainError(
            f"--max-new-tokens ({request.max_new_tokens}) leaves a prompt no room in {length} tokens; lower it."
        )
    return length
