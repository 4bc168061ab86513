"""Cuts over-long texts to a length, and tells the user how many were cut."""

import logging
from collections.abc import Sequence

import numpy as np

logger = logging.getLogger("megalith.train")

_MAX_CHARACTERS_PER_TOKEN = 64
_MIN_KEPT_CHARACTERS = 1 << 18


def cut_to(ids: list[int], length: int, side: str) -> list[int]:
    """Returns at most `length` of the ids. `side` is the end that is lost, "right" or "left"."""
    return ids[:length] if side == "right" else ids[max(0, len(ids) - length) :]


def both_ends(length: int, room: int) -> np.ndarray:
    """Returns at most `room` positions of a prompt: its start, with the instruction, and its end, which asks."""
    if length <= room:
        return np.arange(length)
    head = room // 2
    return np.concatenate([np.arange(head), np.arange(length - (room - head), length)])


def cut_longest_first(texts: Sequence[list[int]], room: int, side: str) -> list[list[int]]:
    """Returns one text or two in `room` tokens, as transformers cuts them: the longer first, keeping any odd token."""
    lengths = [room]
    if len(texts) == 2:
        shorter = min(*map(len, texts), room // 2)
        lengths = [room - shorter, shorter] if len(texts[0]) > len(texts[1]) else [shorter, room - shorter]
    return [cut_to(ids, length, side) for ids, length in zip(texts, lengths, strict=True)]


def without_middle(text: str, max_length: int) -> str:
    """Returns a very long text without its middle, which no cut to `max_length` tokens would keep.

    That bounds the memory which tokenizing it takes. Any other text is returned as it is.
    """
    kept = max(_MIN_KEPT_CHARACTERS, _MAX_CHARACTERS_PER_TOKEN * max_length)
    return text if len(text) <= 2 * kept else text[:kept] + text[-kept:]


def warn_of_cuts(count: int, total: int, what: str, setting: str) -> None:
    """Warns if any rows were cut. `what` completes "3 of the 10 ...", and `setting` is the limit to raise."""
    if count:
        logger.warning(f"{count:,} of the {total:,} {what}; raise {setting} to keep them whole.")
