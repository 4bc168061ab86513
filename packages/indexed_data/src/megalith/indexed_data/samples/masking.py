"""What BERT's and T5's samples share: groups of sentences, in which spans of whole words are chosen."""

import numpy as np

from megalith.indexed_data.errors import DataError
from megalith.indexed_data.indexed.dataset import IndexedDataset
from megalith.indexed_data.paths import StrPath
from megalith.indexed_data.samples.hashing import derive_key, scramble
from megalith.indexed_data.samples.mapping import sentence_mapping
from megalith.indexed_data.samples.recutting import short_sequences
from megalith.indexed_data.samples.source import Dataset
from megalith.indexed_data.samples.vocabulary import Vocabulary


class MaskedSamples(Dataset):
    """The base class of BERT's and T5's samples. It groups sentences, and gives each sample its random numbers."""

    def __init__(
        self,
        dataset: IndexedDataset,
        documents: range,
        *,
        num_samples: int | None,
        max_tokens: int,
        min_sentences: int,
        vocabulary: Vocabulary,
        masked_lm_prob: float,
        short_seq_prob: float,
        seed: int,
        cache_dir: StrPath | None,
    ) -> None:
        for name, value in [("masked_lm_prob", masked_lm_prob), ("short_seq_prob", short_seq_prob)]:
            if not 0 <= value <= 1:
                raise DataError(f"{name} is {value}; it must be from 0 to 1.")
        self._dataset = short_sequences(dataset, max_tokens, min_sentences, cache_dir)
        self.is_recut = self._dataset is not dataset
        """Whether `mapping` counts pieces of the dataset's sequences."""
        self._vocab_size, self._masked_lm_prob = vocabulary.size, masked_lm_prob
        self._key = derive_key("masking", seed)
        self._word_starts = np.ones(vocabulary.size, dtype=bool)
        if vocabulary.word_starts is not None:
            self._word_starts[:] = vocabulary.word_starts
        self._cache = sentence_mapping(
            self._dataset,
            documents,
            num_samples=num_samples,
            max_tokens=max_tokens,
            min_sentences=min_sentences,
            short_seq_prob=short_seq_prob,
            vocab_size=vocabulary.size,
            seed=seed,
            cache_dir=cache_dir,
        )

    @property
    def mapping(self) -> np.ndarray:
        """Returns [samples, 3]: each sample's first sentence, one past its last, and its target length."""
        return self._cache["rows"]

    def __len__(self) -> int:
        return len(self.mapping)

    def prefetch(self, indices: np.ndarray) -> None:
        """Starts to fetch these samples' sentences, if they are in object storage."""
        firsts, stops, _ = self.mapping[indices].astype(np.int64).T
        self._dataset.prefetch(self._dataset.starts(firsts), self._dataset.ends(stops - 1))

    def _random_states(self, indices: np.ndarray) -> np.ndarray:
        """Returns the first random state of each sample, as uint64 [B, 1]."""
        return scramble(self._key, indices).reshape(-1, 1)

    def _budgets(self, lengths: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Returns how many tokens may be masked in samples of these real lengths and target lengths."""
        share = self._masked_lm_prob
        return np.minimum(share * targets, np.maximum(1, np.rint(share * lengths))).astype(np.int64)
