"""Ends generated text at the first of some strings, wherever the tokens' borders fall."""

from collections.abc import Iterable, Sequence

from megalith.tokenize import Tokenizer
from megalith.train.errors import TrainError

# Enough tokens for one character in bytes, and for the decoder to know whether a word has a space before it.
_MARGIN = 4


class StopStrings:
    """Finds stop strings in a growing text. One that spells a special token is that token, and is in `end_ids`."""

    def __init__(self, tokenizer: Tokenizer, strings: Iterable[str]) -> None:
        self._tokenizer, self._strings = tokenizer, list(strings)
        if "" in self._strings:
            raise TrainError("a stop string is empty, and would end every text at once; leave it out.")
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

    def cut(self, text: str, *, is_stripped: bool = False) -> str:
        """Returns the text up to its first stop string. One that `is_stripped` may lack that string's white space."""
        starts = [text.index(stop) for stop in self._strings if stop in text]
        if is_stripped and not starts:
            starts = [len(text) - len(stop.strip()) for stop in self._strings if text.endswith(stop.strip())]
        return text[: min(starts, default=len(text))]

    def tokens_before(self, prompt: Sequence[int], tokens: list[int]) -> list[int]:
        """Returns the tokens without those at the end that add nothing to the text before the stop string."""
        lead, count = prompt[-_MARGIN:], len(tokens)
        kept = self.cut(self._tokenizer.decode_after(lead, tokens))
        while count and self._tokenizer.decode_after(lead, tokens[: count - 1]).startswith(kept):
            count -= 1
        return tokens[:count]
