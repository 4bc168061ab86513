"""Splits text into sentences by rules, which needs no download."""

import itertools
import re
from collections.abc import Iterator

from megalith.tokenize.errors import TokenizerError

_LANGUAGE_CODE = re.compile(r"([a-z]{2,3})([-_]\w+)*")
# The names of NLTK's Punkt models, which Megatron's --lang takes.
_PUNKT_LANGUAGES = {
    "czech": "cs",
    "danish": "da",
    "dutch": "nl",
    "english": "en",
    "estonian": "et",
    "finnish": "fi",
    "french": "fr",
    "german": "de",
    "greek": "el",
    "italian": "it",
    "malayalam": "ml",
    "norwegian": "no",
    "polish": "pl",
    "portuguese": "pt",
    "russian": "ru",
    "slovene": "sl",
    "spanish": "es",
    "swedish": "sv",
    "turkish": "tr",
}
_ODD_SPACE = re.compile(r"[^\S \n]")
_BLANK_LINE = re.compile(r"\n +(?=\n)")
_ENCLOSURE = re.compile(r"""["“”„‘«»‹›「」『』()（）\[\]`]|(?<!\w)['’]|['’](?!\w)""")
_CLOSERS = re.compile(r"""["'”’»›」』)）\]]*""")
_SPACES = re.compile(r"\s*")
_LINE_ENDS = re.compile(r"(\s*\n)?")
# sentencex never cuts inside quotes or brackets. Past this many characters, we do.
_LONG_SENTENCE = 400
# Its time grows with the square of a paragraph's length, so it sees only this many characters at once.
_WINDOW = 4096


def split_sentences(text: str, language: str = "en", *, keep_whitespace: bool = False) -> list[str]:
    """Returns the sentences of the text. A blank line ends a sentence; a single line break does not.

    `language` is an ISO 639 code or the name of one of Punkt's languages. With `keep_whitespace` the joined sentences
    equal the text: line breaks stay with the sentence before them, and spaces go with the one after.
    """
    code = _LANGUAGE_CODE.fullmatch(_PUNKT_LANGUAGES.get(language.lower(), language.lower()))
    if not code:
        raise TokenizerError(
            f"{language!r} is not a language code. Give one such as en, de or zh, or one of Punkt's names: "
            f"{', '.join(_PUNKT_LANGUAGES)}."
        )
    # sentencex crashes on some wide spaces, so it sees a stand-in of the same length.
    plain = _BLANK_LINE.sub(lambda blank: "\n" * len(blank[0]), _ODD_SPACE.sub(" ", text))
    ends = []
    for before, end in itertools.pairwise([0, *_ends(plain, code[1])]):
        start = _skip(_SPACES, plain, before)
        if end - start > _LONG_SENTENCE:
            inner = list(_ends(_ENCLOSURE.sub(" ", plain[start:end]), code[1]))[:-1]
            ends += [_skip(_CLOSERS, text, start + inner_end) for inner_end in inner]
        ends.append(end)
    cuts = [0, *(_skip(_LINE_ENDS, text, end) for end in ends[:-1]), len(text)]
    parts = [text[start:end] for start, end in itertools.pairwise(cuts)]
    return [part if keep_whitespace else part.strip() for part in parts if part.strip()]


def _ends(text: str, language: str) -> Iterator[int]:
    """Yields the offset at which each sentence ends, before any white space. Long texts are read in windows."""
    at = 0
    while len(text) - at > _WINDOW:
        window = text[at : at + _WINDOW]
        if (gap := window.rfind("\n\n")) > 0:
            ends, step = list(_ends_within(window[:gap], language)), gap
        else:  # A quotation that starts late may close beyond the window.
            if window.count('"') % 2 and (opening := window.rfind('"')) > _WINDOW * 3 // 4:
                window = window[:opening]
            ends = [end for end in list(_ends_within(window, language))[:-1] if end <= _WINDOW * 3 // 4]
            step = ends[-1] if ends else _WINDOW // 2
        yield from (at + end for end in ends)
        at += step
    yield from (at + end for end in _ends_within(text[at:], language))


def _ends_within(text: str, language: str) -> Iterator[int]:
    """Yields the offset at which each sentence of a short text ends."""
    import sentencex

    end = 0
    for part in sentencex.segment(language, text):
        sentence = part.strip()
        if sentence and (start := text.find(sentence, end)) >= 0:
            end = start + len(sentence)
            yield end


def _skip(pattern: re.Pattern[str], text: str, position: int) -> int:
    """Returns the position after the pattern's match there, or the same position if it does not match."""
    found = pattern.match(text, position)
    return found.end() if found else position
