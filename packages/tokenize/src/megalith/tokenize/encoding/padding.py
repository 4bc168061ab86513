"""Makes a padded batch of texts, or of pairs of them, with what the model expects around each."""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict

from megalith.tokenize.errors import TokenizerError

FIRST, SECOND = -1, -2
Frame = Sequence[tuple[int, int]]
"""A template as pairs of an id and its token type. The ids FIRST and SECOND stand for the texts."""


class Located(NamedTuple):
    """Holds a text's ids, and the characters at which each token starts and ends."""

    ids: list[int]
    offsets: list[tuple[int, int]]


class PaddedBatch(TypedDict):
    """Holds a batch as lists that suit `torch.tensor` and `numpy.array`, with a row for each text.

    The rows of all but `lengths` are padded to the same width.
    """

    tokens: list[list[int]]
    lengths: list[int]
    token_types: list[list[int]]
    offsets: list[list[tuple[int, int]]]
    """Where each token starts and ends in its own text, in characters; (0, 0) for special tokens and padding."""
    parts: list[list[int]]
    """0 for a token of the first text, 1 for the second, and -1 for special tokens and padding."""


def padded_batch(
    examples: Sequence[Sequence[Located]],
    frame: Frame,
    pad_id: int,
    max_length: int | None,
    pad_to: int | None,
    cut: str,
) -> PaddedBatch:
    """Puts each example's one or two texts into the template `frame`, truncates them, and pads the rows."""
    if cut not in ("right", "left"):
        raise TokenizerError(f"Long texts cannot be cut on the {cut!r}. Use right or left.")
    around = sum(token >= 0 for token, _ in frame)
    if max_length is not None and max_length < len(frame):
        raise TokenizerError(
            f"max_length is {max_length}; it must be at least {len(frame)}, to leave room for text."
        )
    rows = []
    for texts in examples:
        sizes = [len(text.ids) for text in texts]
        kept = sizes if max_length is None else _kept_lengths(sizes, max_length - around)
        row: list[tuple[int, int, tuple[int, int], int]] = []
        for token, token_type in frame:
            if token >= 0:
                row.append((token, token_type, (0, 0), -1))
                continue
            part = int(token == SECOND)
            places = range(kept[part]) if cut == "right" else range(sizes[part] - kept[part], sizes[part])
            row += [(texts[part].ids[i], token_type, texts[part].offsets[i], part) for i in places]
        rows.append(row)
    lengths = list(map(len, rows))
    width = max(lengths, default=0)
    if pad_to is not None and width > pad_to:
        raise TokenizerError(
            f"A text has {width} tokens, and pad_to is {pad_to}. Give max_length too, to cut it."
        )
    rows = [row + [(pad_id, 0, (0, 0), -1)] * ((pad_to or width) - len(row)) for row in rows]
    return {
        "tokens": [[cell[0] for cell in row] for row in rows],
        "lengths": lengths,
        "token_types": [[cell[1] for cell in row] for row in rows],
        "offsets": [[cell[2] for cell in row] for row in rows],
        "parts": [[cell[3] for cell in row] for row in rows],
    }


def _kept_lengths(sizes: list[int], room: int) -> list[int]:
    """Returns how many tokens each text keeps in `room`. The longer text is cut first, and keeps any odd token."""
    if len(sizes) == 1 or sum(sizes) <= room:
        return [min(size, room) for size in sizes]
    shorter = min(*sizes, room // 2)
    return [room - shorter, shorter] if sizes[0] > sizes[1] else [shorter, room - shorter]
