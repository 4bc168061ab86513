"""T5's pretraining samples."""

import math

import numpy as np

from megalith.indexed_data.errors import DataError
from megalith.indexed_data.indexed.dataset import IndexedDataset
from megalith.indexed_data.indexed.token_ids import gather
from megalith.indexed_data.paths import StrPath
from megalith.indexed_data.samples.masking import MaskedSamples
from megalith.indexed_data.samples.source import NO_LABEL, Batch, checked_indices, pad_rows, require_at_least
from megalith.indexed_data.samples.vocabulary import Vocabulary, check_special_ids, required_id

_WORDS_CDF = 1 - 0.8 ** np.arange(1, 11)  # Geometric with p = 0.2; whatever is left goes to 10 words.
_TOKENS_PER_SPAN = 3  # A little under the mean, for judging whether a usual sample fits.


class SpanCorruptionSamples(MaskedSamples):
    """Makes T5's samples: sentinels replace spans of whole words, and the labels spell the spans out.

    A batch has `tokens` [B, seq_length], `lengths` [B], and `decoder_tokens` and `labels`
    [B, decoder_length]. Settings with too little room or too few sentinels for a usual sample are
    refused. The rare sample that would still overflow gets fewer spans.
    """

    def __init__(
        self,
        dataset: IndexedDataset,
        documents: range,
        *,
        num_samples: int | None,
        seq_length: int,
        decoder_length: int,
        vocabulary: Vocabulary,
        start_id: int,
        masked_lm_prob: float = 0.15,
        short_seq_prob: float = 0.0,
        seed: int,
        cache_dir: StrPath | None = None,
    ) -> None:
        require_at_least(4, seq_length=seq_length)
        check_special_ids(vocabulary.size, start_id)
        _check_room(seq_length, masked_lm_prob, decoder_length, len(vocabulary.sentinel_ids))
        self.seq_length, self.decoder_length = seq_length, decoder_length
        self.pad_id = required_id(vocabulary.pad_id, "padding", "T5")
        self._start_id, self._eos_id = start_id, required_id(vocabulary.eos_id, "end-of-sequence", "T5")
        self._sentinels = np.array(vocabulary.sentinel_ids, dtype=np.int64)
        super().__init__(
            dataset,
            documents,
            max_tokens=seq_length - 2,
            min_sentences=1,
            num_samples=num_samples,
            vocabulary=vocabulary,
            masked_lm_prob=masked_lm_prob,
            short_seq_prob=short_seq_prob,
            seed=seed,
            cache_dir=cache_dir,
        )

    def batch(self, indices: np.ndarray) -> Batch:
        """Returns these samples, each with the spans that its own random numbers choose."""
        from megalith.indexed_data.kernels.masking import choose_spans

        self._dataset.check_unchanged()
        indices = checked_indices(indices, len(self))
        firsts, stops, targets = self.mapping[indices].astype(np.int64).T
        starts = self._dataset.starts(firsts)
        sizes = np.minimum(self._dataset.ends(stops - 1) - starts, targets)
        ids = gather(self._dataset, starts, starts + sizes, self._vocab_size)
        text = pad_rows(ids, sizes, self.seq_length, self.pad_id)
        real = np.arange(self.seq_length) < sizes[:, None]
        spans = choose_spans(
            self._random_states(indices),
            real,
            self._word_starts[text],
            self._budgets(sizes, targets),
            _WORDS_CDF,
            len(self._sentinels),
            self.decoder_length - 1,  # The labels end with EOS.
        )

        hidden = spans > 0
        opens = hidden & (np.diff(spans, prepend=0) != 0)
        sentinels = self._sentinels[np.cumsum(opens, axis=1) - 1]
        shown = opens | (real & ~hidden)
        lengths = shown.sum(axis=1)
        tokens = pad_rows(np.where(opens, sentinels, text)[shown], lengths, self.seq_length, self.pad_id)

        # Each position offers its sentinel and then its token; a span's first position gives both.
        spelt = np.stack([sentinels, text], axis=2)[np.stack([opens, hidden], axis=2)]
        counts = opens.sum(axis=1) + hidden.sum(axis=1)
        labels = pad_rows(spelt, counts, self.decoder_length, NO_LABEL)
        labels[np.arange(len(indices)), counts] = self._eos_id
        decoder_tokens = np.roll(pad_rows(spelt, counts, self.decoder_length, self.pad_id), 1, axis=1)
        decoder_tokens[:, 0] = self._start_id
        # Empty sentences can leave a row with no text; attention needs one position to look at.
        lengths = np.maximum(lengths, 1)
        return {"tokens": tokens, "lengths": lengths, "decoder_tokens": decoder_tokens, "labels": labels}


def _check_room(seq_length: int, masked_lm_prob: float, decoder_length: int, num_sentinels: int) -> None:
    """Raises if a usual sample needs more sentinels or a longer decoder than there are."""
    masked = int(masked_lm_prob * (seq_length - 2))
    spans = max(1, math.ceil(masked / _TOKENS_PER_SPAN))
    need = f"Masking {masked_lm_prob:.0%} of {seq_length} tokens needs"
    if num_sentinels < spans:
        raise DataError(
            f"{need} about {spans} sentinel tokens (<extra_id_0>, ...), and the tokenizer has "
            f"{num_sentinels}. Raise its `extra_ids`, or lower `masked_lm_prob`."
        )
    if decoder_length < masked + spans + 1:
        raise DataError(
            f"{need} a decoder length of at least {masked + spans + 1}, not {decoder_length}. "
            "Raise `decoder_length`, or lower `masked_lm_prob`."
        )
