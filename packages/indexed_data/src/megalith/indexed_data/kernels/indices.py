"""Loops that build indices, in exactly Megatron's order."""

import numpy as np

from . import kernel


@kernel
def fill_blend(
    weights: np.ndarray,
    candidates: np.ndarray,
    taken: np.ndarray,
    first: int,
    sources: np.ndarray,
    items: np.ndarray,
) -> None:
    """Gives each position of a blend, from `first` on, to the candidate that is furthest behind its share.

    It fills `sources` with that source's number, and `items` with how many earlier positions that source has.
    `taken` has each source's positions so far, and is kept up to date.
    """
    for slot in range(len(sources)):
        due = float(max(first + slot, 1))
        best, largest = candidates[0], -np.inf
        for source in candidates:
            deficit = weights[source] * due - taken[source]
            if deficit > largest:
                best, largest = source, deficit
        sources[slot] = best
        items[slot] = taken[best]
        taken[best] += 1


@kernel
def group_sentences(
    lengths: np.ndarray,
    firsts: np.ndarray,
    stops: np.ndarray,
    min_sentences: int,
    targets: np.ndarray,
    rows: np.ndarray,
) -> tuple[int, int]:
    """Groups the sentences [firsts[d], stops[d]) of each document d into samples, in one pass.

    Fills `rows` with (first sentence, stop, target length). Returns how many rows were made and how
    many `targets` were used up: one for each document and one for each row.
    """
    made = used = 0
    for document in range(len(firsts)):
        first, tokens = firsts[document], 0
        for sentence in range(firsts[document], stops[document]):
            tokens += lengths[sentence]
            remaining = stops[document] - sentence - 1
            full = tokens >= targets[used] and sentence + 1 - first >= min_sentences
            if remaining == 0 or (full and remaining > 1):
                rows[made, 0], rows[made, 1], rows[made, 2] = first, sentence + 1, targets[used]
                made, used = made + 1, used + 1
                first, tokens = sentence + 1, 0
        used += 1
    return made, used


@kernel
def shuffle_rows(rows: np.ndarray, seed: int) -> None:
    """Shuffles rows in place, by Fisher-Yates with the 64-bit Mersenne Twister, which NumPy does not have."""
    u = np.uint64
    state = np.empty(312, np.uint64)
    state[0] = seed
    for i in range(1, 312):
        state[i] = u(6364136223846793005) * (state[i - 1] ^ (state[i - 1] >> u(62))) + u(i)
    i = 0
    for row in range(len(rows) - 1, 0, -1):
        joined = (state[i] & u(0xFFFFFFFF80000000)) | (state[(i + 1) % 312] & u(0x7FFFFFFF))
        x = state[(i + 156) % 312] ^ (joined >> u(1)) ^ ((joined & u(1)) * u(0xB5026F5AA96619E9))
        state[i] = x
        i = (i + 1) % 312
        x ^= (x >> u(29)) & u(0x5555555555555555)
        x ^= (x << u(17)) & u(0x71D67FFFEDA60000)
        x ^= (x << u(37)) & u(0xFFF7EEE000000000)
        x ^= x >> u(43)
        other = x % u(row + 1)
        for column in range(rows.shape[1]):
            rows[row, column], rows[other, column] = rows[other, column], rows[row, column]


@kernel
def swap_down(values: np.ndarray, place: int, draws: np.ndarray) -> int:
    """Carries a Fisher-Yates shuffle down from `place` with at most `place` 32-bit draws.

    Returns the place to go on from. Like NumPy, it masks each draw and rejects those that are too large.
    """
    accepted, mask = 0, 2**32 - 1
    for draw in draws:
        while mask >> 1 >= place - accepted:
            mask >>= 1
        draws[accepted] = draw & mask
        accepted += draw & mask <= place - accepted
    for i in range(accepted):
        values[place - i], values[draws[i]] = values[draws[i]], values[place - i]
    return place - accepted


@kernel
def fill_sample_starts(lengths: np.ndarray, order: np.ndarray, seq_length: int, starts: np.ndarray) -> None:
    """Fills `starts` with where each sample begins: its position in `order`, and its offset in that sequence."""
    sizes = np.empty(4096, np.int64)
    sample = offset = 0
    for first in range(0, len(order), len(sizes)):
        count = min(len(sizes), len(order) - first)
        for i in range(count):  # With no branch between them, these cache misses overlap.
            sizes[i] = lengths[order[first + i]]
        for i in range(count):
            while offset < sizes[i]:
                starts[sample, 0], starts[sample, 1] = first + i, offset
                sample, offset = sample + 1, offset + seq_length
            offset -= sizes[i]
    if sample < len(starts):  # A short last sample ends with the stream.
        starts[sample, 0], starts[sample, 1] = len(order) - 1, lengths[order[-1]] - 1
