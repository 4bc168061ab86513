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
    """Every token that ends a prediction."""
    return [
        end
        for end in (tokenizer.eos_id, tokenizer.eod_id, *getattr(config, "end_ids", ()))
        if end is not None
    ]


@dataclass(frozen=True)
class PromptFormat:
    before: list[int] = field(default_factory=list)
    """Ids that go before the text's own."""
    after: list[int] = field(default_factory=list)
    max_length: int | None = None
    """Of the whole input, with those ids."""
    cut: Literal["right", "left"] = "right"
    max_new_tokens: int = 128
    allow_special: bool = False
    """Whether a T5 read spellings such as </s> in its pairs as special tokens."""

    def room(self) -> int | None:
        """How many of the text's own ids fit."""
        return self.max_length and self.max_length - len(self.before) - len(self.after)

    def build(self, ids: list[int]) -> list[int]:
        if (room := self.room()) is not None:
            ids = ids[:room] if self.cut == "right" else ids[-room:]
        return [*self.before, *ids, *self.after]

    def save(self, folder: Path) -> None:
        content = asdict(self)
        if not self.allow_special:  # Then the file is as every release writes it.
            del content["allow_special"]
        write_json(folder / _FILE, _FORMAT_VERSION, content)

    @classmethod
    def read(cls, folder: Path) -> "PromptFormat | None":
        return cls(**read_json(folder / _FILE, _FORMAT_VERSION)) if (folder / _FILE).is_file() else None
