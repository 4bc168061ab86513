"""Megatron's document, sample and shuffle indices for GPT."""

import numpy as np

from megalith.indexed_data.kernels.indices import fill_sample_starts, swap_down

_DRAWS_AT_ONCE = 1 << 18


def _index_dtype(largest: int) -> type[np.integer]:
    return np.int32 if largest < 2**31 else np.int64


def build_gpt_indices(
    lengths: np.ndarray,
    sequences: range,
    *,
    num_samples: int | None,
    seq_length: int,
    seed: int,
    shuffle_documents: bool,
    drop_last: bool,
) -> list[np.ndarray]:
    """Returns the order of the sequences, where each sample starts in that stream, and the order of the samples."""
    epoch_tokens = int(lengths[sequences.start : sequences.stop].sum(dtype=np.int64))
    request = num_samples or 0
    epochs = -(-(request * seq_length + 1) // epoch_tokens)
    last_token = epochs * epoch_tokens - 1
    count = last_token // seq_length if drop_last else -(-last_token // seq_length)

    # A last epoch that is only partly needed is shuffled on its own, so that the others are seen in full.
    earlier = (last_token - epoch_tokens) // seq_length
    separate = epochs > 1 and request - earlier < int(0.8 * ((epoch_tokens - 1) // seq_length))
    generator = np.random.RandomState(seed)

    def shuffle(values: np.ndarray, boundary: int) -> None:
        for part in np.split(values, [boundary] if separate else []):
            _shuffle(part, generator)

    order = np.tile(np.arange(sequences.start, sequences.stop, dtype=_index_dtype(sequences.stop)), epochs)
    if shuffle_documents:
        shuffle(order, (epochs - 1) * len(sequences))
    samples = np.arange(count, dtype=_index_dtype(count))
    shuffle(samples, earlier)
    starts = np.empty((count + 1, 2), _index_dtype(len(order)))
    fill_sample_starts(lengths, order, seq_length, starts)
    return [order, starts, samples]


def _shuffle(values: np.ndarray, generator: np.random.RandomState) -> None:
    """Does what `generator.shuffle(values)` does, but faster, since drawing in blocks overlaps the cache misses."""
    place = len(values) - 1
    if place >= 2**32:  # NumPy draws 64 bits at a time here.
        generator.shuffle(values)
        return
    while place > 0:
        place = swap_down(
            values, place, generator.randint(0, 2**32, min(place, _DRAWS_AT_ONCE), dtype=np.uint32)
        )
