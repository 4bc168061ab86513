"""Tokenizes a prompt and its answer for a reward model, so that transformers gives the export the same score."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from megalith.tokenize import EncodedChat, RenderedChat
from megalith.train.checkpoint.prompts import classifier_pad_id
from megalith.train.tasks.labelled.special_tokens import TokenTemplate
from megalith.train.tasks.shared.cutting import cut_to, without_middle
from megalith.train.tasks.shared.preferences.encoder import ComparisonEncoder, Tokens
from megalith.train.tasks.shared.preferences.table import Comparison
from megalith.train.tasks.shared.streaming import chunks


class RewardEncoder(ComparisonEncoder):
    """Gives a GPT all that the chat template writes. An encoder gets the prompt and the answer as a pair of texts."""

    reads_margin = True

    def tokenize(self, chats: Sequence[RenderedChat]) -> Iterator[EncodedChat]:
        """Yields the ids of `apply_chat_template`, with no token added."""
        for chunk in chunks(chats, lambda chat: [chat.text]):
            yield from self.chats.chat.encode(chunk)

    def encode_alike(self, rows: Sequence[Comparison]) -> Iterator[list[Tokens]]:
        """Yields the sequence of each answer of each row."""
        if self.model.has_decoder:
            yield from super().encode_alike(rows)
        else:
            yield from (self._wrapped(row, None) for row in rows)

    def fit(self, row: Comparison, sequences: list[Tokens]) -> list[Tokens]:
        """Returns the sequences, each cut by itself, since an answer's score must not depend on the other answer."""
        if self.model.has_decoder:
            fit = super().fit
            return [self._without_padding(*fit(row, [one])) for one in sequences]
        fits = all(len(one.ids) <= self.max_length for one in sequences)
        return sequences if fits else self._wrapped(row, self.max_length)

    def _without_padding(self, sequence: Tokens) -> Tokens:
        """Drops padding tokens from the end. transformers scores the last other token, so it skips an EOS that pads."""
        others = np.flatnonzero(sequence.ids != classifier_pad_id(self.model, self.tokenizer))
        return sequence.select(slice(others.max(initial=0) + 1))

    @cached_property
    def _templates(self) -> dict[int, TokenTemplate]:
        return {count: TokenTemplate(self.tokenizer, self.model, count) for count in (1, 2)}

    def _wrapped(self, row: Comparison, limit: int | None) -> list[Tokens]:
        """Returns an encoder's sequences. With a `limit`, the longer of a prompt and its answer loses tokens first."""
        prompt, *answers = row.texts()
        texts = [prompt + answer for answer in answers] if row.is_plain else [prompt, *answers]
        shortened = [without_middle(text, self.max_length) for text in texts]
        ids = self.tokenizer.encode_batch(shortened, allow_special=bool(self.form.allow_special))
        sequences = []
        for parts in [[one] for one in ids] if row.is_plain else [[ids[0], one] for one in ids[1:]]:
            template = self._templates[len(parts)]
            if limit is not None:
                room, (first, *second) = limit - template.size, parts
                second = [answer[: max(room - len(first), room // 2)] for answer in second]
                parts = [
                    cut_to(
                        first, room - sum(map(len, second)), "left" if self.form.cut == "left" else "right"
                    ),
                    *second,
                ]
            sequences.append(Tokens(*(np.array(values, np.int32) for values in template.wrap(parts))))
        return sequences
