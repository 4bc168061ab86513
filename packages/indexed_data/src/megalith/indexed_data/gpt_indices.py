"""Megatron's document, sample and shuffle indices for GPT."""

import numpy as np

_CHUNK = 1 << 18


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
    """The order of the sequences, where each sample starts in that stream, and the order of the samples."""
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
            generator.shuffle(part)

    order = np.tile(np.arange(sequences.start, sequences.stop, dtype=_index_dtype(sequences.stop)), epochs)
    if shuffle_documents:
        shuffle(order, (epochs - 1) * len(sequences))
    samples = np.arange(count, dtype=_index_dtype(count))
    shuffle(samples, earlier)
    return [order, _sample_starts(lengths, order, seq_length, count), samples]


def _sample_starts(lengths: np.ndarray, order: np.ndarray, seq_length: int, count: int) -> np.ndarray:
    """[count + 1, 2]: the place in `order` and the offset in that sequence of every seq_length-th token."""
    starts = np.empty((count + 1, 2), _index_dtype(len(order)))
    tokens = filled = 0
    for first in range(0, len(order), _CHUNK):
        sizes = lengths[order[first : first + _CHUNK]]
        ends = tokens + np.cumsum(sizes, dtype=np.int64)
        samples_begun = (ends + seq_length - 1) // seq_length
        holders = np.repeat(np.arange(len(sizes)), np.diff(samples_begun, prepend=filled))
        stop = filled + len(holders)
        starts[filled:stop, 0] = first + holders
        starts[filled:stop, 1] = np.arange(filled, stop) * seq_length - (ends - sizes)[holders]
        tokens, filled = ends[-1], stop
    if filled == count:  # A short last sample ends at the stream's last token.
        starts[count] = len(order) - 1, lengths[order[-1]] - 1
    return starts
