"""The settings that embedding models and rerankers share."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from megalith.train.config.scoring import ScoredSets
from megalith.train.config.task_settings import FileList, FileWithTargets, IgnoredColumns, Strings, TableData

DEFAULT_MAX_LENGTH = 512


class RetrievalFiles(FileList):
    """Files of queries with their documents, or of pairs of texts with a score."""

    files: Strings
    """CSV, TSV, JSON, JSON Lines or Parquet tables, or SQuAD's JSON."""

    def sets(self) -> list[FileWithTargets]:
        """Returns each file. None has a separate file of targets."""
        return [(file, None) for file in self.files]


class ScoredRetrievalFiles(RetrievalFiles, ScoredSets):
    """The files of validation or the test. Their columns decide the scores."""


class RetrievalColumns(IgnoredColumns):
    """The columns of a table: a query with its documents, or two texts with a score."""

    query: str | None = None
    """The column of queries, by its name or its number from 0; null is `query`, `anchor` or `question`."""
    positive: str | None = None
    """The column of each query's relevant document, or a list of them; null is `positive` or the like."""
    negatives: Strings | None = None
    """The columns of irrelevant documents, each a text or a list; null is `negatives`, `negative_1` and the like."""
    text: str | None = None
    """The column of the first texts of scored pairs."""
    text_pair: str | None = None
    """The column of their second texts."""
    label: str | None = None
    """The column of their scores."""


class RetrievalData(TableData):
    """The base of the `data` section of an embedding model and of a reranker."""

    example_model: ClassVar[str] = "sentence-transformers/all-MiniLM-L6-v2"

    kind: str
    train: RetrievalFiles
    validation: ScoredRetrievalFiles | None = None
    test: ScoredRetrievalFiles | None = None
    columns: RetrievalColumns = RetrievalColumns()
    header: bool | None = None
    """Whether CSV and TSV files name their columns; null is yes, unless data.columns gives only numbers."""
    max_length: PositiveInt | None = None
    """The most tokens of an input; null is what the model records, or else 512 or its limit, if that is lower."""
    hard_negatives: NonNegativeInt | None = None
    """Train on only the first so many of each row's negatives; null is all of them."""
    drop_last: bool = False
    """Skip the rows that do not fill an epoch's last batch."""

    @classmethod
    def defaults(cls, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns the usual recipe for fine-tuning an encoder for search."""
        return {
            "batch.micro_size": 32,
            "duration.epochs": 1,
            "optimizer.lr": 2e-5,
            "schedule.kind": "linear",
            "schedule.warmup_fraction": 0.1,
        }

    @model_validator(mode="after")
    def _check_file_lists(self) -> Self:
        """Refuses a choice of metrics, and lists that do not have one entry for each file."""
        for part, files in self.file_lists():
            if isinstance(files, ScoredRetrievalFiles):
                reason = "cannot be chosen, since the file's columns decide the scores; remove it"
                files.refuse_changed(f"data.{part}", ("metrics",), reason)
                files.check_sets(part, "files", has_metric=False)
        return self
