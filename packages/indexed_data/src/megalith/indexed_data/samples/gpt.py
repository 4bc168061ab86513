"""GPT's samples: windows on a stream of shuffled documents."""

from typing import Any

import numpy as np

from megalith.indexed_data.errors import DataError
from megalith.indexed_data.indexed.dataset import IndexedDataset
from megalith.indexed_data.indexed.token_ids import check_ids, gather
from megalith.indexed_data.paths import StrPath
from megalith.indexed_data.samples.fim import FillInTheMiddle
from megalith.indexed_data.samples.hashing import derive_key, scramble
from megalith.indexed_data.samples.source import (
    NO_LABEL,
    Batch,
    Dataset,
    checked_indices,
    pad_rows,
    require_at_least,
)
from megalith.indexed_data.samples.splits import check_split
from megalith.indexed_data.samples.vocabulary import check_special_ids, required_id


class GptSamples(Dataset):
    """Cuts a dataset into Megatron's GPT samples, in Megatron's order.

    There are at least `num_samples`, in whole epochs; None means one epoch. A batch has `tokens` and
    `labels` [B, seq_length], and `lengths` [B], which is below seq_length only for the last sample
    without `drop_last`. `reset_position_ids` adds `positions`, and `reset_attention_mask` adds
    `documents`, the number of each token's document within its sample; both are [B, seq_length].
    `fim` rearranges some documents, which can also leave a sample short.
    """

    def __init__(
        self,
        dataset: IndexedDataset,
        sequences: range,
        *,
        num_samples: int | None,
        seq_length: int,
        vocab_size: int,
        seed: int,
        eod_id: int | None = None,
        eod_mask_loss: bool = False,
        reset_position_ids: bool = False,
        reset_attention_mask: bool = False,
        shuffle_documents: bool = True,
        drop_last: bool = True,
        fim: FillInTheMiddle | None = None,
        cache_dir: StrPath | None = None,
    ) -> None:
        check_special_ids(vocab_size, eod_id)
        if eod_mask_loss or reset_position_ids or reset_attention_mask:
            required_id(eod_id, "end-of-document", "eod_mask_loss or a reset_ option")
        count = self.count(dataset, sequences, seq_length=seq_length, vocab_size=vocab_size)
        if drop_last and not (num_samples or count):
            raise _too_few_tokens(dataset, sequences, seq_length + 1)
        self.seq_length, self._dataset, self._vocab_size = seq_length, dataset, vocab_size
        self._fim, self._fim_key = fim, derive_key("fim", seed, dataset.fingerprint) if fim else np.uint64(0)
        self._eod_id, self._eod_mask_loss = eod_id, eod_mask_loss
        self._reset_position_ids, self._reset_attention_mask = reset_position_ids, reset_attention_mask

        settings: dict[str, Any] = {
            "sequences": sequences,
            "num_samples": num_samples,
            "seq_length": seq_length,
            "seed": int(seed) % 2**32,
            "shuffle_documents": shuffle_documents,
            "drop_last": drop_last,
        }

        def build() -> list[np.ndarray]:
            from megalith.indexed_data.samples.gpt_indices import build_gpt_indices

            return build_gpt_indices(dataset.lengths, **settings)

        self._cache = dataset.cached(
            build, ["doc_idx", "sample_idx", "shuffle_idx"], "gpt", settings, cache_dir
        )

    @staticmethod
    def count(dataset: IndexedDataset, sequences: range, *, seq_length: int, vocab_size: int) -> int:
        """Returns the number of whole samples in one epoch. It checks the data, but builds no index."""
        require_at_least(1, seq_length=seq_length)
        check_split(dataset, sequences, len(dataset), "sequences")
        tokens = dataset.count_tokens(sequences)
        if tokens < 2:
            raise _too_few_tokens(dataset, sequences, 2)
        check_ids(dataset, dataset.token_range(sequences), vocab_size, dataset.checked_tokens)
        return (tokens - 1) // seq_length

    @property
    def indices(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the arrays that Megatron calls doc_idx, sample_idx and shuffle_idx."""
        return self._cache["doc_idx"], self._cache["sample_idx"], self._cache["shuffle_idx"]

    def __len__(self) -> int:
        return len(self._cache["shuffle_idx"])

    def batch(self, indices: np.ndarray) -> Batch:
        """Returns these samples. Each label is the token that follows its position."""
        self._dataset.check_unchanged()
        indices = checked_indices(indices, len(self))
        starts, stops, sizes = self._pieces(indices)
        ids = gather(self._dataset, starts, stops, self._vocab_size)
        if self._fim:
            ids, sizes = self._fim.rearrange(
                ids, sizes, scramble(self._fim_key, indices), self.seq_length + 1
            )
        text = pad_rows(ids, sizes, self.seq_length + 1, 0)
        places = np.arange(self.seq_length)
        tokens = text[:, :-1].copy()
        labels = np.where(places + 1 < sizes[:, None], text[:, 1:], NO_LABEL)
        batch = {"tokens": tokens, "labels": labels, "lengths": np.minimum(sizes, self.seq_length)}
        if self._eod_id is None:
            return batch

        is_eod = (tokens == self._eod_id) & (places < sizes[:, None])
        follows_eod = np.roll(is_eod, 1, axis=1) & (places > 0)
        if self._eod_mask_loss:
            labels[is_eod] = NO_LABEL
        if self._reset_position_ids:
            batch["positions"] = places - np.maximum.accumulate(follows_eod * places, axis=1)
        if self._reset_attention_mask:
            batch["documents"] = np.cumsum(follows_eod, axis=1)
        return batch

    def prefetch(self, indices: np.ndarray) -> None:
        """Starts to fetch these samples' tokens, if they are in object storage."""
        if self._dataset.folder is None:
            self._dataset.prefetch(*self._pieces(indices)[:2])

    def _pieces(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the starts and stops of the samples' ranges of tokens, and how many tokens each sample has.

        Neighbouring samples share a token.
        """
        order, sample_starts, shuffle = self.indices
        samples = shuffle[indices]
        first, first_offset = sample_starts[samples].astype(np.int64).T
        last, last_offset = sample_starts[samples + 1].astype(np.int64).T
        # A sample is one piece from each of the sequences order[first : last + 1].
        pieces = last - first + 1
        heads = np.cumsum(pieces) - pieces
        tails = heads + pieces - 1
        sequences = order[np.repeat(first - heads, pieces) + np.arange(pieces.sum())]
        starts, stops = self._dataset.starts(sequences), self._dataset.ends(sequences)
        stops[tails] = starts[tails] + last_offset + 1
        starts[heads] += first_offset
        sizes = np.diff(np.cumsum(stops - starts)[tails], prepend=0)
        return starts, stops, sizes


def _too_few_tokens(dataset: IndexedDataset, sequences: range, needed: int) -> DataError:
    return DataError(
        f"{dataset.prefix}: this split has {dataset.count_tokens(sequences)} tokens, and a sample needs "
        f"{needed}. Give it a larger weight in `split`, add data, or lower `seq_length`."
    )
