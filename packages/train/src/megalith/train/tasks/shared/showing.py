"""Turns token ids back into text for `check` and `data batch`."""

import itertools
import re
from collections.abc import Iterable, Sequence

from megalith.tokenize import Tokenizer

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_LONGEST_RUN = 300


def printable(text: str) -> str:
    """Returns the text on one line, with its control characters escaped so that they cannot act on a terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def marked(tokenizer: Tokenizer, ids: Sequence[int], is_trained: Iterable[bool]) -> str:
    """Returns the text of the ids, with each run of trained tokens between ⟦ and ⟧. A long run loses its middle."""

    def decode(start: int, end: int) -> str:
        return tokenizer.decode(ids[start:end], skip_special=False)

    parts, start = [], 0
    for trained, run in itertools.groupby(is_trained, key=bool):
        end = start + len(list(run))
        text = decode(start, end)
        # Many decoders drop the space before their first word. Decoding from one token earlier reveals it.
        if start and decode(start - 1, end).removeprefix(decode(start - 1, start)) == f" {text}":
            parts.append(" ")
        if len(text) > _LONGEST_RUN:
            text = f"{text[: _LONGEST_RUN // 2]} … {text[-_LONGEST_RUN // 2 :]}"
        parts.append(f"⟦{text}⟧" if trained else text)
        start = end
    return "".join(parts)
