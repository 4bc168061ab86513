"""Source and target texts, for fine-tuning an encoder-decoder."""

import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from megalith.indexed_data.errors import DataError
from megalith.indexed_data.indexed.token_ids import first_invalid_id, invalid_id_error
from megalith.indexed_data.samples.source import (
    NO_LABEL,
    Batch,
    Dataset,
    checked_indices,
    pad_rows,
    require_at_least,
)
from megalith.indexed_data.samples.vocabulary import check_special_ids

Encode = Callable[[list[str]], Sequence[Sequence[int]]]

_TEXTS_AT_ONCE = 4096


@dataclass(frozen=True)
class _Rows:
    """Rows of unequal length in one flat array."""

    ids: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    num_cut: int

    def __getitem__(self, index: int) -> np.ndarray:
        return self.ids[self.starts[index] : self.starts[index] + self.lengths[index]]


class PairSamples(Dataset):
    """Pairs of texts, stripped and tokenised once. `encode` must add no special tokens.

    A source is `source_bos_id` if given, its ids, and EOS if `source_eos`. The labels are the target's
    ids and EOS, and the decoder reads them shifted behind `start_id`. A side over its maximum loses ids
    from the end named by `cut`, and keeps its special tokens. `name` is what errors call these pairs.

    A batch has `tokens` [B, longest source], `lengths` [B], and `decoder_tokens` and `labels`
    [B, longest target]. A source with no ids at all is a lone EOS.
    """

    def __init__(
        self,
        sources: Sequence[str],
        targets: Sequence[str],
        *,
        encode: Encode,
        vocab_size: int,
        pad_id: int,
        eos_id: int,
        start_id: int,
        source_bos_id: int | None,
        source_eos: bool,
        max_source_length: int,
        max_target_length: int,
        cut: Literal["right", "left"] = "right",
        name: str = "The pairs",
    ) -> None:
        if len(sources) != len(targets):
            raise DataError(f"{name}: {len(sources):,} sources and {len(targets):,} targets do not pair up.")
        if cut not in ("right", "left"):
            raise DataError(f"Long texts cannot be cut on the {cut!r}. Use right or left.")
        check_special_ids(vocab_size, pad_id, eos_id, start_id, source_bos_id)
        before, after = [] if source_bos_id is None else [source_bos_id], [eos_id] if source_eos else []
        require_at_least(len(before) + len(after) + 1, max_source_length=max_source_length)
        require_at_least(2, max_target_length=max_target_length)

        def tokenise(side: str, texts: Sequence[str], head: list[int], tail: list[int], limit: int) -> _Rows:
            """Encodes the sources or the targets, each between `head` and `tail` and cut to `limit` tokens."""
            room = limit - len(head) - len(tail)
            flat, sizes, num_cut = array.array("i"), [], 0
            for first in range(0, len(texts), _TEXTS_AT_ONCE):
                for ids in encode([text.strip() for text in texts[first : first + _TEXTS_AT_ONCE]]):
                    num_cut += len(ids) > room
                    row = [*head, *(ids[:room] if cut == "right" else ids[-room:]), *tail] or [eos_id]
                    flat.extend(row)
                    sizes.append(len(row))
            lengths = np.array(sizes, dtype=np.int64)
            rows = _Rows(np.asarray(flat), np.cumsum(lengths) - lengths, lengths, num_cut)
            if (found := first_invalid_id(rows.ids, vocab_size)) is not None:
                line = np.searchsorted(rows.starts, found, side="right")
                raise invalid_id_error(f"{name}: {side} line {line}", rows.ids[found], vocab_size)
            return rows

        self._sources = tokenise("source", sources, before, after, max_source_length)
        self._targets = tokenise("target", targets, [], [eos_id], max_target_length)
        self.pad_id, self._start_id = pad_id, start_id
        self.source_lengths = self._sources.lengths
        self.num_cut_sources, self.num_cut_targets = self._sources.num_cut, self._targets.num_cut

    def __len__(self) -> int:
        return len(self.source_lengths)

    def ids(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns a pair's source and labels, without padding."""
        return self._sources[index], self._targets[index]

    def batch(self, indices: np.ndarray) -> Batch:
        """Returns these pairs, padded to the longest source and the longest target among them."""
        pairs = [self.ids(index) for index in checked_indices(indices, len(self))]
        return pair_batch(pairs, pad_id=self.pad_id, start_id=self._start_id)


def pair_batch(pairs: Sequence[Sequence[np.ndarray]], *, pad_id: int, start_id: int) -> Batch:
    """Returns the batch of `PairSamples` for some of its `ids`."""

    def padded(side: int, fill: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the sources (side 0) or the targets (side 1) as a padded array, with their lengths."""
        lengths = np.array([len(pair[side]) for pair in pairs], np.int64)
        flat = np.concatenate([np.empty(0, np.int64), *(pair[side] for pair in pairs)])
        return pad_rows(flat, lengths, int(lengths.max(initial=1)), fill), lengths

    (tokens, lengths), (labels, _) = padded(0, pad_id), padded(1, NO_LABEL)
    decoder_tokens = np.where(labels == NO_LABEL, pad_id, np.roll(labels, 1, axis=1))
    decoder_tokens[:, 0] = start_id
    return {"tokens": tokens, "lengths": lengths, "decoder_tokens": decoder_tokens, "labels": labels}
