"""Loops that cut and mask samples. Each sample has its own random state, a uint64 array of one."""

import numpy as np

from . import kernel


@kernel
def _uniform(state: np.ndarray) -> float:
    """Returns the next number in [0, 1) from SplitMix64, and advances the state."""
    u = np.uint64
    state[0] += u(0x9E3779B97F4A7C15)
    x = state[0]
    x = (x ^ (x >> u(30))) * u(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> u(27))) * u(0x94D049BB133111EB)
    return ((x ^ (x >> u(31))) >> u(11)) * 2.0**-53


@kernel
def cut_pairs(states: np.ndarray, lengths: np.ndarray, rows: np.ndarray, paired: bool) -> np.ndarray:
    """Divides each row of the mapping into parts A and B, and shortens them to its target.

    Returns [B, 5]: A's start and stop, B's start and stop, and whether the two were swapped.
    Positions count from the row's first token.
    """
    cuts = np.empty((len(rows), 5), np.int64)
    for i in range(len(rows)):
        state = states[i]
        first, stop, target = rows[i, 0], rows[i, 1], rows[i, 2]
        boundary = first + 1 + int(_uniform(state) * (stop - first - 1)) if paired else stop
        middle = end = 0
        for sentence in range(first, stop):
            end += lengths[sentence]
            if sentence < boundary:
                middle = end
        swapped = paired and _uniform(state) < 0.5
        cut = cuts[i]
        cut[0], cut[1], cut[2], cut[3] = (middle, end, 0, middle) if swapped else (0, middle, middle, end)
        cut[4] = swapped
        for _ in range(end - target):
            longer = 0 if cut[1] - cut[0] > cut[3] - cut[2] else 2
            if _uniform(state) < 0.5:
                cut[longer] += 1
            else:
                cut[longer + 1] -= 1
    return cuts


@kernel
def choose_spans(
    states: np.ndarray,
    maskable: np.ndarray,
    begins_word: np.ndarray,
    budgets: np.ndarray,
    words_cdf: np.ndarray,
    max_spans: int,
    room: int,
) -> np.ndarray:
    """Picks spans of whole words in each row, up to its budget of tokens.

    `maskable` and `begins_word` are bool [B, S]. `words_cdf[n - 1]` is the chance of at most n words.
    A row gets at most `max_spans` spans, and its spans and their tokens number at most `room` together.
    Returns [B, S]: 0 outside the spans, and within each its own number above 0.
    """
    count, width = maskable.shape
    spans = np.zeros((count, width), np.int64)
    places = np.empty(width, np.int64)  # Word w is at places[bounds[w] : bounds[w + 1]].
    bounds = np.empty(width + 1, np.int64)
    unvisited = np.empty(width, np.int64)
    for row in range(count):
        state = states[row]
        num_places = num_words = 0
        for place in range(width):
            if maskable[row, place]:
                if begins_word[row, place] or num_words == 0:
                    bounds[num_words], unvisited[num_words] = num_places, num_words
                    num_words += 1
                places[num_places] = place
                num_places += 1
        bounds[num_words] = num_places

        masked = num_spans = 0
        for left in range(num_words, 0, -1):
            allowance = min(budgets[row] - masked, room - masked - num_spans - 1)
            if allowance <= 0 or num_spans == max_spans:
                break
            pick = int(_uniform(state) * left)
            word = unvisited[pick]
            unvisited[pick] = unvisited[left - 1]

            chance, n = _uniform(state), 1
            while n < len(words_cdf) and chance >= words_cdf[n - 1]:
                n += 1
            start, step = bounds[word], 2  # NeMo's first retry is two words shorter, not one.
            while n > 0 and bounds[min(word + n, num_words)] - start > allowance:
                n, step = n - step, 1
            if n <= 0:
                continue
            stop = bounds[min(word + n, num_words)]
            free = True
            for i in range(start, stop):
                free &= spans[row, places[i]] == 0
            if free:
                num_spans += 1
                masked += stop - start
                for i in range(start, stop):
                    spans[row, places[i]] = num_spans
    return spans


@kernel
def hide_tokens(
    states: np.ndarray, tokens: np.ndarray, chosen: np.ndarray, mask_id: int, vocab_size: int
) -> None:
    """Masks 80% of the chosen tokens, keeps 10% and replaces 10% at random, in place."""
    for row in range(tokens.shape[0]):
        state = states[row]
        for place in range(tokens.shape[1]):
            if chosen[row, place]:
                chance = _uniform(state)
                if chance < 0.8:
                    tokens[row, place] = mask_id
                elif chance >= 0.9:
                    tokens[row, place] = int(_uniform(state) * vocab_size)
