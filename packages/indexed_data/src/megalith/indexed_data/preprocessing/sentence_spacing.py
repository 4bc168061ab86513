"""Puts white space back between sentences, so that together they decode to their document."""

import unicodedata


def with_white_space(text: str, sentences: list[str]) -> list[str] | None:
    """Gives each sentence the white space that the splitter dropped before it, and the last one that after it.

    Returns None if the splitter changed or dropped anything else.
    """
    parts, end = [], 0
    for sentence in sentences:
        start = text.find(sentence, end)
        if start < 0 or text[end:start].strip():
            return None
        parts.append(text[end : start + len(sentence)])
        end = start + len(sentence)
    if text[end:].strip():
        return None
    return [*parts[:-1], "".join([*parts[-1:], text[end:]])]


def with_spaces(sentences: list[str]) -> list[str]:
    """Returns the sentences of a list with a space before each that needs one. Chinese and Japanese need none."""
    parts: list[str] = []
    for sentence in filter(None, sentences):
        ending = parts[-1][-1] if parts else " "
        is_parted = ending.isspace() or sentence[0].isspace() or unicodedata.east_asian_width(ending) in "WF"
        parts.append(sentence if is_parted else f" {sentence}")
    return parts
