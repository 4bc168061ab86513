"""Finds the tokenizer for ids whose record has no `behaviour`, as no record of the two releases has.

Those releases read some Hugging Face folders by other rules, which `megalith.tokenize` can still apply.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from megalith.indexed_data import IndexedDataset
from megalith.tokenize import Tokenizer

_SAMPLED_SEQUENCES = 1 << 12
_SAMPLED_TOKENS = 1 << 18  # So many take under a second to encode again.


def read_as_stored(
    tokenizer: Tokenizer,
    digests: Iterable[tuple[str | None, str | None]],
    samples: Iterable[Sequence[int]] = (),
) -> Tokenizer:
    """Returns the tokenizer under the rules that made the stored ids of some datasets or of a model.

    `digests` has the fingerprint and the behaviour that each of them recorded, and `samples` are sequences of the data.
    A record without a behaviour decides, so that any data that was made by today's rules is then refused.
    """
    deciding = min(digests, key=lambda record: bool(record[1]), default=None)
    return tokenizer.as_recorded(*deciding, samples) if deciding else tokenizer


def sample_unverified_datasets(datasets: Sequence[IndexedDataset]) -> dict[IndexedDataset, list[list[int]]]:
    """Returns some whole sequences of each dataset whose record has no behaviour, to check a tokenizer against."""
    unverified = [one for one in datasets if one.tokenizer_record and not one.tokenizer_record.behaviour]
    samples = {}
    for dataset in unverified:
        size = min(len(dataset), _SAMPLED_SEQUENCES)
        chosen = np.random.default_rng(0).choice(len(dataset), size, replace=False)
        chosen = chosen[dataset.lengths[chosen] <= _SAMPLED_TOKENS]
        count = np.cumsum(dataset.lengths[chosen]).searchsorted(_SAMPLED_TOKENS // len(unverified)) + 1
        samples[dataset] = [dataset[sequence].tolist() for sequence in chosen[:count]]
    return samples
