"""The interface of the encoders that preprocessing uses, for whole documents or documents cut into sentences."""

import itertools
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from megalith.tokenize.encoding.padding import Located


class BulkEncoder(ABC):
    """Encodes texts as lists or arrays of ids. It is a picklable function."""

    @abstractmethod
    def __call__(self, texts: list[str]) -> Sequence[Sequence[int]]: ...

    def encode_parts(self, documents: list[list[str]]) -> Sequence[Sequence[int]]:
        """Returns the ids of every part of every document. Together, a document's ids give back its whole text.

        Many tokenizers add or drop a space at the start of a text, so each document is encoded whole, and its ids are
        then cut. A token belongs to the part in which it starts.
        """
        if self.encodes_words_alone():  # Then the faster way gives the same text.
            return self(list(itertools.chain.from_iterable(documents)))
        encoded: list[Sequence[int]] = []
        for parts, (ids, offsets) in zip(documents, self.locate(list(map("".join, documents))), strict=True):
            starts, cuts = [start for start, _ in offsets], [0]
            for end in itertools.accumulate(map(len, parts)):
                cuts.append(bisect_left(starts, end, cuts[-1]))
            cuts[-1] = len(ids)
            encoded += [ids[start:stop] for start, stop in itertools.pairwise(cuts)]
        return encoded

    def encodes_words_alone(self) -> bool:
        """Returns whether a word, with the white space before it, has the same ids wherever it stands."""
        return False

    @abstractmethod
    def locate(self, texts: list[str]) -> list[Located]:
        """Returns the ids of each text, with each token's character offsets."""


@dataclass(frozen=True)
class PlainEncoder(BulkEncoder):
    """Calls a tokenizer's own methods, for tokenizers that have no faster way."""

    encode_texts: Callable[[list[str], bool], list[list[int]]]
    locate_texts: Callable[[list[str], bool], list[Located]]
    allow_special: bool

    def __call__(self, texts: list[str]) -> list[list[int]]:
        return self.encode_texts(list(texts), self.allow_special)

    def locate(self, texts: list[str]) -> list[Located]:
        """Returns the ids of each text, with each token's character offsets."""
        return self.locate_texts(texts, self.allow_special)
