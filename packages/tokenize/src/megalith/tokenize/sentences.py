"""Rule-based sentence splitting, which needs no download."""

import itertools
import re
from collections.abc import Iterator

from megalith.tokenize.errors import TokenizerError

_LANGUAGE_CODE = re.compile(r"([a-z]{2,3})([-_]\w+)*")
_ODD_SPACE = re.compile(r"[^\S \n]")
_BLANK_LINE = re.compile(r"\n +(?=\n)")
_ENCLOSURE = re.compile(r"""["“”„‘«»‹›「」『』()（）\[\]`]|(?<!\w)['’]|['’](?!\w)""")
_CLOSERS = re.compile(r"""["'”’»›」』)）\]]*""")
_LINE_ENDS = re.compile(r"(\s*\n)?")
# sentencex never cuts inside quotes or brackets. Past this many characters, we do.
_LONG_SENTENCE = 400


def split_sentences(text: str, language: str = "en", *, keep_whitespace: bool = False) -> list[str]:
    """The sentences of the text. A blank line ends a sentence; a single line break does not.

    `language` is an ISO 639 code. With `keep_whitespace` the sentences join up to the text exactly:
    line breaks stay with the sentence before them, and spaces go with the one after.
    """
    code = _LANGUAGE_CODE.fullmatch("en" if language == "english" else language.lower())
    if not code:
        raise TokenizerError(f"{language!r} is not a language code. Give one such as en, de or zh.")
    # sentencex crashes on some wide spaces, so it sees a stand-in of the same length.
    plain = _BLANK_LINE.sub(lambda blank: "\n" * len(blank[0]), _ODD_SPACE.sub(" ", text))
    ends = []
    for start, end in _spans(plain, code[1]):
        if end - start > _LONG_SENTENCE:
            inner = list(_spans(_ENCLOSURE.sub(" ", plain[start:end]), code[1]))[:-1]
            ends += [_skip(_CLOSERS, text, start + inner_end) for _, inner_end in inner]
        ends.append(end)
    cuts = [0, *(_skip(_LINE_ENDS, text, end) for end in ends[:-1]), len(text)]
    parts = [text[start:end] for start, end in itertools.pairwise(cuts)]
    return [part if keep_whitespace else part.strip() for part in parts if part.strip()]


def _spans(text: str, language: str) -> Iterator[tuple[int, int]]:
    """Where each sentence starts and ends, white space left out."""
    import sentencex

    end = 0
    for part in sentencex.segment(language, text):
        sentence = part.strip()
        if sentence and (start := text.find(sentence, end)) >= 0:
            end = start + len(sentence)
            yield start, end


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    found = pattern.match(text, position)
    return found.end() if found else position
