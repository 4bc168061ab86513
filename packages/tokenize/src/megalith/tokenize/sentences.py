"""Rule-based sentence splitting, which needs no download."""


def split_sentences(text: str, language: str = "en") -> list[str]:
    """The sentences of the text, without the white space between them. `language` is an ISO 639 code."""
    import sentencex

    return [sentence for part in sentencex.segment(language, text) if (sentence := part.strip())]
