"""Wraps one text, or a pair, in the special tokens that the model expects, as in [CLS] A [SEP] B [SEP]."""

from collections.abc import Sequence
from typing import NamedTuple

from megalith.models import ModelConfig
from megalith.tokenize import Tokenizer

_SPECIAL = -1


class _Slot(NamedTuple):
    """A special token, or the place of a whole text."""

    token: int
    token_type: int
    text: int
    """The number of the text that goes here, or -1 for a special token."""


class TokenTemplate:
    """The special tokens and token types around so many texts."""

    def __init__(self, tokenizer: Tokenizer, model: ModelConfig, text_count: int) -> None:
        probe = tokenizer.encode_padded(*["a"] * text_count)
        slots = list(map(_Slot, probe["tokens"][0], probe["token_types"][0], probe["parts"][0]))
        cls, sep = tokenizer.cls_id, tokenizer.sep_id
        if model.has_encoder and cls is not None and sep is not None and slots[0].token != cls:
            # An encoder is pretrained with these tokens, even if its tokenizer does not add them.
            slots = [_Slot(cls, 0, _SPECIAL)]
            for text in range(text_count):
                slots += [_Slot(0, text, text), _Slot(sep, text, _SPECIAL)]
        # A model without token types ignores them, but its teacher may need them.
        highest_type = (getattr(model, "token_types", 0) or 2) - 1
        self._slots: list[_Slot] = []
        for slot in slots:
            continues_text = slot.text >= 0 and self._slots and self._slots[-1].text == slot.text
            if not continues_text:  # The probe's text may have several tokens, and needs only one slot.
                self._slots.append(slot._replace(token_type=min(slot.token_type, highest_type)))
        self.size = sum(slot.text < 0 for slot in self._slots)
        """The number of special tokens."""

    def start_of(self, text: int, texts: Sequence[Sequence[int]]) -> int:
        """Returns the position at which the text of that number begins, in the row of these texts' ids."""
        contents = [slot.text for slot in self._slots]
        return sum(1 if earlier < 0 else len(texts[earlier]) for earlier in contents[: contents.index(text)])

    def wrap(self, texts: Sequence[Sequence[int]]) -> tuple[list[int], list[int]]:
        """Returns the ids of the row for these texts, and their token types."""
        tokens: list[int] = []
        types: list[int] = []
        for token, token_type, text in self._slots:
            ids = [token] if text < 0 else texts[text]
            tokens += ids
            types += [token_type] * len(ids)
        return tokens, types
