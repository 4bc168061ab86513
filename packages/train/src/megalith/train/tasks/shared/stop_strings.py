"""Ends generated text at the first of some strings, wherever the tokens' borders fall."""

from collections.abc import Iterable, Sequence

from megalith.tokenize import Tokenizer

# Enough tokens for one character in bytes, and for the decoder to know whether a word has a space before it.
_MARGIN = 4


class StopStrings:
    """Finds stop strings in a growing text. One that spells a special token is that token, and is in `end_ids`."""

    def __init__(self, tokenizer: Tokenizer, strings: Iterable[str]) -> None:
        self._tokenizer, self._strings = tokenizer, list(strings)
        special = map(tokenizer.token_to_id, set(self._strings) & set(tokenizer.special_spellings))
        self.end_ids = sorted(token for token in special if token is not None)
        self._reach = max((len(text.encode()) for text in self._strings), default=0) + _MARGIN

    def is_met(self, prompt: Sequence[int], tokens: Sequence[int]) -> bool:
        """Returns whether the text that these tokens add to the prompt has a stop string near its end."""
        if not self._strings:
            return False
        before = [*prompt[-_MARGIN:], *tokens[-self._reach - _MARGIN : -self._reach]]
        tail = self._tokenizer.decode_after(before, tokens[-self._reach :])
        return any(text in tail for text in self._strings)

    def cut(self, text: str) -> str:
        """Returns the text up to its first stop string."""
        return text[: min((text.index(stop) for stop in self._strings if stop in text), default=len(text))]
