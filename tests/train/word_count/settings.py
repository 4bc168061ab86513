from typing import ClassVar, Literal

from megalith.train.config.task_settings import EpochData


class WordCountData(EpochData):
    families: ClassVar[tuple[str, ...]] = ("bert",)

    kind: Literal["word_count"] = "word_count"
    lines: str
    """A text file, whose lines' words are counted."""

    @classmethod
    def defaults(cls, values):
        return {"batch.micro_size": 4, "duration.epochs": 2, "optimizer.lr": 0.01}
