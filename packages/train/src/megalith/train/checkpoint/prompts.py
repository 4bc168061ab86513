"""How a model's inputs were built in training, so that prediction builds them the same way."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from megalith.models import ModelConfig
from megalith.tokenize import Tokenizer
from megalith.train.checkpoint.files import read_json, write_json

_FILE = "prompts.json"
_FORMAT_VERSION = 1


def end_ids(config: ModelConfig, tokenizer: Tokenizer) -> list[int]:
    """Returns the id of every token that ends a prediction."""
    return [
        end
        for end in (tokenizer.eos_id, tokenizer.eod_id, *getattr(config, "end_ids", ()))
        if end is not None
    ]


def classifier_pad_id(config: ModelConfig, tokenizer: Tokenizer | None) -> int | None:
    """Returns the padding token that a GPT classifier gets in transformers, which reads the last other token.

    It is None if the tokenizer ends each text with that token.
    """
    own = (getattr(tokenizer, f"{role}_id", None) for role in ("pad", "eos", "eod"))
    pad = next((choice for choice in (*own, *getattr(config, "end_ids", ())) if choice is not None), None)
    return None if tokenizer and tokenizer.template([-1])[-1] == pad else pad


@dataclass(frozen=True)
class PromptFormat:
    """Describes how a text becomes a model's input. It is stored as prompts.json."""

    before: list[int] = field(default_factory=list)
    """The ids that go before the text's own."""
    after: list[int] = field(default_factory=list)
    """The ids that go after the text's own."""
    max_length: int | None = None
    """The most tokens of the whole input, with those ids."""
    cut: Literal["right", "left"] = "right"
    max_new_tokens: int = 128
    allow_special: bool = False
    """Whether a T5 read spellings such as </s> in its pairs as special tokens."""

    def room(self) -> int | None:
        """Returns how many of the text's own ids fit, or None if there is no limit."""
        return self.max_length and self.max_length - len(self.before) - len(self.after)

    def build(self, ids: list[int]) -> list[int]:
        """Returns the model's input for a text's ids, which are truncated if they do not fit."""
        if (room := self.room()) is not None:
            ids = ids[:room] if self.cut == "right" else ids[-room:]
        return [*self.before, *ids, *self.after]

    def save(self, folder: Path) -> None:
        """Writes prompts.json into a model's or a checkpoint's folder."""
        write_json(folder / _FILE, _FORMAT_VERSION, asdict(self))

    @classmethod
    def read(cls, folder: Path) -> "PromptFormat | None":
        """Returns the format that a folder records, or None if it records none."""
        return cls(**read_json(folder / _FILE, _FORMAT_VERSION)) if (folder / _FILE).is_file() else None
