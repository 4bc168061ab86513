"""Tokenizes a prompt with each of its answers, and cuts the sequences to length."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from megalith.models import ModelConfig
from megalith.tokenize import EncodedChat, RenderedChat, Tokenizer
from megalith.train.errors import TrainError
from megalith.train.tasks.shared.chats.encoder import ChatEncoder
from megalith.train.tasks.shared.chats.tables import Conversation
from megalith.train.tasks.shared.cutting import both_ends, without_middle
from megalith.train.tasks.shared.preferences.settings import ComparisonFormat
from megalith.train.tasks.shared.preferences.table import Comparison
from megalith.train.tasks.shared.streaming import chunks


class Tokens(NamedTuple):
    """A prompt with one answer, as a model reads it."""

    ids: np.ndarray
    marks: np.ndarray
    """1 at the answer's tokens, and 0 elsewhere. For an encoder, these are the token types."""

    def select(self, positions: slice | np.ndarray) -> "Tokens":
        """Returns the tokens at these positions."""
        return Tokens(self.ids[positions], self.marks[positions])


class ComparisonEncoder:
    """Tokenizes comparisons for a GPT. An answer's tokens are those that chat tuning would train.

    `now` is the time for templates that write the date. A subclass decides what its model reads of each sequence.
    """

    reads_margin: ClassVar[bool] = False

    def __init__(
        self, tokenizer: Tokenizer, model: ModelConfig, form: ComparisonFormat, now: datetime
    ) -> None:
        self.tokenizer, self.model, self.form, self.now = tokenizer, model, form, now
        self.max_length = form.length_for(model)

    @cached_property
    def chats(self) -> ChatEncoder:
        """Returns the encoder of messages, whose tokenizer always has a chat template."""
        return ChatEncoder(self.tokenizer, bool(self.form.allow_special), self.now)

    def encode(self, rows: Iterable[Comparison]) -> Iterator[tuple[Comparison, list[Tokens]]]:
        """Yields each row with the whole sequence of each of its answers."""
        for chunk in chunks(rows, Comparison.texts):
            for _, alike in itertools.groupby(chunk, lambda row: row.is_plain):
                yield from zip(group := list(alike), self.encode_alike(group), strict=True)

    def encode_alike(self, rows: Sequence[Comparison]) -> Iterator[list[Tokens]]:
        """Yields the sequences of rows that are all plain texts, or all messages."""
        if rows[0].is_plain:
            yield from self._encode_texts(rows)
            return
        encoded = self.tokenize([self._render(row, answer) for row in rows for answer in row.answers])
        for row in rows:
            yield [_marked(*chat) for chat in itertools.islice(encoded, len(row.answers))]

    def tokenize(self, chats: Sequence[RenderedChat]) -> Iterator[EncodedChat]:
        """Yields the ids of rendered conversations, with the ranges of their answers."""
        return self.chats.tokenize(chats)

    def fit(self, row: Comparison, sequences: list[Tokens]) -> list[Tokens]:
        """Returns a row's sequences with at most `max_length` tokens each, and with their prompts cut alike.

        As in chat tuning, a prompt that would leave its answers no room loses its middle.
        """
        limit, longest = self.max_length, max(len(one.ids) for one in sequences)
        if longest <= limit:
            return sequences
        prompt = min(int(one.marks.argmax()) for one in sequences)
        room = max(limit - (longest - prompt), limit - limit // 2)
        if self.form.cut == "left":
            kept = np.arange(max(0, prompt - room), prompt)
        else:
            kept = both_ends(prompt, room if prompt >= limit else prompt)
        return [one.select(np.r_[kept, prompt : len(one.ids)][:limit]) for one in sequences]

    def _render(self, row: Comparison, answer: list[dict[str, object]]) -> RenderedChat:
        """Renders the prompt with one answer by the chat template, so that only that answer is trained."""
        prompt = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in row.prompt]
        texts = self.chats.render(Conversation(row.where, prompt + answer, row.tools), self.max_length)
        if len(texts) != 1:
            raise TrainError(
                f"{row.where}: the chat template cannot show all of an answer's turns in one text, or none of them is "
                "to be trained. Keep one turn in each answer, or remove the row."
            )
        return texts[0]

    def _encode_texts(self, rows: Sequence[Comparison]) -> Iterator[list[Tokens]]:
        """Tokenizes each prompt joined to each answer. If tokens merge at the join, the merged one is the answer's."""
        form, tokenizer = self.form, self.tokenizer
        wrapped = tokenizer.template([-1])
        before = wrapped[: wrapped.index(-1)] if form.add_bos else []
        after = [tokenizer.eos_id] if form.add_eos and tokenizer.eos_id is not None else []
        texts = (row.prompt + answer for row in rows for answer in ("", *row.answers))
        shortened = [without_middle(text, self.max_length) for text in texts]
        encoded = iter(tokenizer.encode_batch(shortened, allow_special=bool(form.allow_special)))
        for row in rows:
            # A text may spell these two tokens itself.
            prompt, *wholes = (
                ids if ids[: len(before)] == before else before + ids
                for ids in itertools.islice(encoded, 1 + len(row.answers))
            )
            start = len(os.path.commonprefix([prompt, *wholes]))  # noqa: RUF071 (these are no paths)
            wholes = [ids if ids[start:][-1:] == after else ids + after for ids in wholes]
            yield [_marked(ids, [(start, len(ids))]) for ids in wholes]


def _marked(ids: Sequence[int], answers: Iterable[tuple[int, int]]) -> Tokens:
    """Returns the ids with a mark of 1 on each token in the answers' ranges."""
    marks = np.zeros(len(ids), np.int32)
    for start, end in answers:
        marks[start:end] = 1
    return Tokens(np.array(ids, np.int32), marks)
