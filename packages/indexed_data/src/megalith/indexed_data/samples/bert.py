"""BERT's masked sentence pairs."""

import numpy as np

from megalith.indexed_data.indexed.dataset import IndexedDataset
from megalith.indexed_data.indexed.token_ids import gather
from megalith.indexed_data.paths import StrPath
from megalith.indexed_data.samples.masking import MaskedSamples
from megalith.indexed_data.samples.source import NO_LABEL, Batch, checked_indices, require_at_least
from megalith.indexed_data.samples.vocabulary import Vocabulary, required_id

_WORDS_CDF = np.cumsum([6 / 11, 3 / 11, 2 / 11])  # A span of n words has a chance proportional to 1 / n.


class BertSamples(MaskedSamples):
    """Makes samples of the form `[CLS] A [SEP] B [SEP]` from consecutive sentences, with whole words masked.

    There are at least `num_samples`, in whole passes over the documents; None means one pass.
    A batch has `tokens`, `token_types` and `labels` [B, seq_length], and `lengths` [B]. With the binary
    head it has `sentence_labels` [B], 1 where A and B were swapped; without, there is no part B.
    `max_predictions` caps the masked tokens of a sample.
    """

    def __init__(
        self,
        dataset: IndexedDataset,
        documents: range,
        *,
        num_samples: int | None,
        seq_length: int,
        vocabulary: Vocabulary,
        masked_lm_prob: float = 0.15,
        short_seq_prob: float = 0.1,
        binary_head: bool = True,
        seed: int,
        cache_dir: StrPath | None = None,
        max_predictions: int | None = None,
    ) -> None:
        self._max_predictions = seq_length if max_predictions is None else max_predictions
        require_at_least(5, seq_length=seq_length)
        require_at_least(1, max_predictions=self._max_predictions)
        self.seq_length, self.pad_id = seq_length, required_id(vocabulary.pad_id, "[PAD]", "BERT")
        self._cls_id = required_id(vocabulary.cls_id, "[CLS]", "BERT")
        self._sep_id = required_id(vocabulary.sep_id, "[SEP]", "BERT")
        self._mask_id = required_id(vocabulary.mask_id, "[MASK]", "BERT")
        self._binary_head = binary_head
        super().__init__(
            dataset,
            documents,
            num_samples=num_samples,
            max_tokens=seq_length - 3,
            min_sentences=2 if binary_head else 1,
            vocabulary=vocabulary,
            masked_lm_prob=masked_lm_prob,
            short_seq_prob=short_seq_prob,
            seed=seed,
            cache_dir=cache_dir,
        )

    def batch(self, indices: np.ndarray) -> Batch:
        """Returns these samples, each masked by its own random numbers."""
        from megalith.indexed_data.kernels.masking import choose_spans, cut_pairs, hide_tokens

        self._dataset.check_unchanged()
        indices = checked_indices(indices, len(self))
        rows, states = self.mapping[indices].astype(np.int64), self._random_states(indices)
        cuts = cut_pairs(states, self._dataset.lengths, rows, self._binary_head)
        parts = self._dataset.starts(rows[:, 0])[:, None] + cuts[:, :4]
        tokens, token_types, lengths = self._lay_out(parts[:, 0::2], parts[:, 1::2])

        real = np.arange(self.seq_length) < lengths[:, None]
        maskable = real & (tokens != self._cls_id) & (tokens != self._sep_id)
        budgets = self._budgets(lengths, rows[:, 2]).clip(max=self._max_predictions)
        no_limit = 2 * self.seq_length
        spans = choose_spans(
            states, maskable, self._word_starts[tokens], budgets, _WORDS_CDF, no_limit, no_limit
        )
        labels = np.where(spans > 0, tokens, NO_LABEL)
        hide_tokens(states, tokens, spans, self._mask_id, self._vocab_size)

        batch = {"tokens": tokens, "token_types": token_types, "lengths": lengths, "labels": labels}
        if self._binary_head:
            batch["sentence_labels"] = cuts[:, 4].copy()
        return batch

    def _lay_out(self, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the tokens, token types and lengths, given [B, 2] bounds of the parts A and B in the dataset."""
        size_a, size_b = (stops - starts).T
        first_sep = size_a[:, None] + 1
        last_sep = first_sep + (size_b + (size_b > 0))[:, None]
        places = np.arange(self.seq_length)
        tokens = np.full((len(starts), self.seq_length), self.pad_id, np.int64)
        is_text = (places > 0) & (places < last_sep) & (places != first_sep)
        tokens[is_text] = gather(self._dataset, starts.ravel(), stops.ravel(), self._vocab_size)
        tokens[:, 0] = self._cls_id
        tokens[(places == first_sep) | (places == last_sep)] = self._sep_id
        token_types = (places > first_sep) & (places <= last_sep)
        return tokens, token_types.astype(np.int64), last_sep[:, 0] + 1
