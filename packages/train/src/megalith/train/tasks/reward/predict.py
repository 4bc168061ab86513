"""Scores answers with a reward model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from megalith.train.errors import TrainError
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.offer import Match, Offer
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.predict_job import Decoding, Prediction, PredictJob
from megalith.train.tasks.reward.encoder import RewardEncoder
from megalith.train.tasks.reward.objective import rows_of, scores_answers
from megalith.train.tasks.reward.settings import CENTER_KEY
from megalith.train.tasks.shared.chats.columns import is_chat_file
from megalith.train.tasks.shared.chats.messages import messages_in
from megalith.train.tasks.shared.chats.settings import ChatColumns
from megalith.train.tasks.shared.chats.tables import ChatTable, Conversation
from megalith.train.tasks.shared.cutting import warn_of_cuts
from megalith.train.tasks.shared.preferences.scoring import COLUMNS, columns_for, like_training
from megalith.train.tasks.shared.preferences.table import Comparison, ComparisonTable, has_pairs
from megalith.train.tasks.shared.text_inputs import read_text_inputs

_CHAT_COLUMNS = ("messages", "prompt", "response", "context")


class RewardPrediction(PredictJob):
    """Gives each conversation the score of its last answer, and each pair a list of its two scores."""

    @classmethod
    def offer(cls, model: OpenedModel, options: Mapping[str, Any]) -> Offer | None:
        """Offers to serve a reward model of ours or, with --chat, any model whose head has one output."""
        if scores_answers(model.config) and (CENTER_KEY in model.identity or options.get("chat")):
            roles = list(dict.fromkeys(("text", *_CHAT_COLUMNS, *COLUMNS)))
            return Offer(Match.UNIQUE, "a reward model", ["chat"], roles)
        return None

    @classmethod
    def options_for_file(cls, model: OpenedModel, file: str, columns: Mapping[str, str]) -> dict[str, Any]:
        """Returns --chat for a table of preferences, if the model has one output and records no task of its own."""
        head = model.head
        if (
            not (head and scores_answers(model.config))
            or head.reranker
            or model.identity.keys() - {"tokenizer"}
        ):
            return {}
        is_pairs = not columns.keys() - set(COLUMNS) and has_pairs(file, columns_for(model, file, columns))
        return {"chat": True} if is_pairs else {}

    @classmethod
    def options_for_inputs(cls, model: OpenedModel, inputs: Sequence[Any]) -> dict[str, Any]:
        """Returns --chat for the pairs that `read` gives."""
        return {"chat": True} if any(isinstance(one, Comparison) for one in inputs) else {}

    def read(self, file: str, columns: Mapping[str, str], header: bool | None) -> Sequence[Any]:
        """Returns a table's pairs or conversations, or else the texts of its `text` column or of a file's lines."""
        if "text" not in columns and header is not False:
            pair_columns = columns_for(self.model, file, columns)
            is_pairs = not columns.keys() - set(COLUMNS) and has_pairs(file, pair_columns)
            if is_pairs or columns.keys() & {"chosen", "rejected"}:
                form = like_training(self.model, RewardEncoder, columns=pair_columns).form
                return list(ComparisonTable(file, form, is_training=False, reads_margin=False))
            named: dict[str, Any] = {role: columns.get(role) for role in _CHAT_COLUMNS}
            chat_columns = ChatColumns(**named, ignore=pair_columns.ignore)
            if any(named.values()) or is_chat_file(file, chat_columns):
                return list(ChatTable(file, chat_columns).conversations())
        return read_text_inputs(file, {role: columns[role] for role in columns.keys() & {"text"}}, header)

    def predict(self, inputs: Sequence[Any], runner: BatchRunner, decoding: Decoding) -> list[Prediction]:
        """Returns the scores of pairs, conversations, lists of messages, (prompt, answer) tuples or whole texts."""
        encoder = like_training(self.model, RewardEncoder)
        is_plain = bool(encoder.form.plain_text)
        rows = [_comparison(given, f"input {number}", is_plain) for number, given in enumerate(inputs, 1)]
        sequences, cut = [], 0
        for row, whole in encoder.encode(rows):
            if not all(len(one.ids) for one in whole):
                raise TrainError(f"{row.where} is empty, so it has no score. Fill it in, or remove it.")
            sequences += encoder.fit(row, whole)
            cut += max(len(one.ids) for one in whole) > encoder.max_length
        warn_of_cuts(
            cut, len(rows), f"inputs are cut to {encoder.max_length:,} tokens", "training's `data.max_length`"
        )

        def scores_of(numbers: np.ndarray) -> list[float]:
            batch = rows_of([sequences[number] for number in numbers], self.model.config)
            return runner.model.predict(runner.prepare(batch)[0])[:, 0].tolist()

        scores = iter(runner.map_rows(scores_of, [len(one.ids) for one in sequences]))
        return [
            {"input": _shown(row), "pred": [next(scores), next(scores)] if row.answers[1:] else next(scores)}
            for row in rows
        ]


def _comparison(given: Any, where: str, is_plain: bool) -> Comparison:
    """Returns any input as a prompt with its answers. With `is_plain`, a question and its answer are joined as text."""
    if isinstance(given, Comparison):
        return given
    if isinstance(given, str):
        return Comparison(where, "", [given])
    if not isinstance(given, Conversation):
        if len(given) == 2 and all(isinstance(part, str) for part in given):
            given = [{"role": "user", "content": given[0]}, {"role": "assistant", "content": given[1]}]
        given = Conversation(where, messages_in(list(given), where), None)
    where, messages, tools = given
    if len(messages) < 2 or messages[-1]["role"] != "assistant":
        raise TrainError(f"{where}: there is no answer to score. End it with the assistant's message.")
    if is_plain and len(messages) == 2 and not tools:
        return Comparison(where, messages[0]["content"], [messages[1]["content"]])
    return Comparison(where, messages[:-1], [messages[-1:]], tools)


def _shown(row: Comparison) -> Any:
    """Returns what stands as a row's `input`: a pair's prompt, or else the prompt with its one answer."""
    return row.prompt if row.answers[1:] else row.prompt + row.answers[0]
