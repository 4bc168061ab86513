"""Fill-in-the-middle: moves a piece of a document to its end, so that a GPT learns to write between two texts."""

import itertools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

_Ids = list[int]
_NEIGHBOURS = 4  # The tokens on each side of a cut that are encoded again.


@dataclass(frozen=True)
class FillInTheMiddle:
    """Rearranges the documents of GPT's samples in Megatron's two formats. `encode` and `decode` are a tokenizer's.

    With the probability `rate`, a document is cut at two random characters into a prefix, a middle and a suffix.
    It becomes <prefix> prefix <suffix> suffix <middle> middle or, with the probability `spm_rate`,
    <prefix> <suffix> suffix <middle> prefix middle.
    """

    encode: Callable[[str], Sequence[int]]
    decode: Callable[[_Ids], str]
    prefix_id: int
    middle_id: int
    suffix_id: int
    eod_id: int | None
    rate: float = 0.5
    spm_rate: float = 0.5
    split_id: int | None = None
    """A token that separates the fragments of a document, such as the files of a repository."""
    fragment_rate: float = 0.5
    """The probability of rearranging each fragment of a document that was chosen."""
    skip_prefix: str | None = None
    """Documents and fragments that start with this text are left as they are."""

    def rearrange(
        self, ids: np.ndarray, sizes: np.ndarray, seeds: np.ndarray, most_tokens: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Takes and returns the ids of some samples in one flat array, and their sizes. Each sample has a seed."""
        samples = []
        for sample, seed in zip(np.split(ids, np.cumsum(sizes)[:-1]), seeds.tolist(), strict=True):
            change = partial(self._document, random.Random(seed))
            samples.append(_between(sample.tolist(), self.eod_id, change)[:most_tokens])
        return np.fromiter(itertools.chain(*samples), np.int64), np.array([*map(len, samples)], np.int64)

    def _document(self, generator: random.Random, ids: _Ids) -> _Ids:
        """Returns a document, which is rearranged if it is chosen: as a whole, or fragment by fragment."""
        if generator.random() >= self.rate:
            return ids
        rate = self.fragment_rate if self.split_id in ids else 1
        return _between(ids, self.split_id, partial(self._fragment, generator, rate))

    def _fragment(self, generator: random.Random, rate: float, ids: _Ids) -> _Ids:
        """Returns a text that is rearranged with the probability `rate`."""
        if generator.random() >= rate or (self.skip_prefix and self.decode(ids).startswith(self.skip_prefix)):
            return ids
        first, second = sorted(generator.random() * len(ids) for _ in range(2))
        head, suffix = self._cut(ids, second)
        prefix, middle = self._cut(head, first)
        if generator.random() < self.spm_rate:
            return [self.prefix_id, self.suffix_id, *suffix, self.middle_id, *prefix, *middle]
        return [self.prefix_id, *prefix, self.suffix_id, *suffix, self.middle_id, *middle]

    def _cut(self, ids: _Ids, place: float) -> tuple[_Ids, _Ids]:
        """Returns the ids before and after a place, whose fraction chooses a character within a token.

        Where that would change the text, as within a special token, the cut comes before the token.
        """
        token = int(place)
        start, stop = max(0, token - _NEIGHBOURS), token + 1 + _NEIGHBOURS
        text = self.decode(ids[start:stop])
        before, through = (len(self.decode(ids[start:end])) for end in (token, token + 1))
        character = before + int((place - token) * (through - before))
        if character > before and list(self.encode(text)) == ids[start:stop]:
            left, right = list(self.encode(text[:character])), list(self.encode(text[character:]))
            if self.decode(left + right) == text:
                return ids[:start] + left, right + ids[stop:]
        return ids[:token], ids[token:]


def _between(ids: _Ids, separator: int | None, change: Callable[[_Ids], _Ids]) -> _Ids:
    """Applies `change` to each run of ids between the separators, and keeps those."""
    runs = itertools.groupby(ids, lambda token: token == separator)
    return [token for is_separator, run in runs for token in (run if is_separator else change(list(run)))]
