"""Spells examples out for people."""

import itertools
import re
from collections.abc import Iterable, Sequence

from megalith.tokenize import Tokenizer

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_LONGEST_RUN = 300


def printable(text: str) -> str:
    """On one line, and harmless to a terminal."""
    return _CONTROL.sub(lambda found: repr(found[0])[1:-1], text)


def marked(tokenizer: Tokenizer, ids: Sequence[int], is_trained: Iterable[bool]) -> str:
    """The text of the ids, with each run of trained tokens between ⟦ and ⟧. A long run loses its middle."""
    parts, start = [], 0
    for trained, run in itertools.groupby(zip(ids, is_trained, strict=True), key=lambda pair: bool(pair[1])):
        end = start + len(list(run))
        text = tokenizer.decode(ids[start:end], skip_special=False)
        # Many decoders drop the space before their first word.
        before, joint = (
            tokenizer.decode(ids[start - 1 : stop], skip_special=False) if start else ""
            for stop in (start, end)
        )
        parts.append(" " * (joint.removeprefix(before) == f" {text}"))
        start = end
        if len(text) > _LONGEST_RUN:
            text = f"{text[: _LONGEST_RUN // 2]} … {text[-_LONGEST_RUN // 2 :]}"
        parts.append(f"⟦{text}⟧" if trained else text)
    return "".join(parts)
