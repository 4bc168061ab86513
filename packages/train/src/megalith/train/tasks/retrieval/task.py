"""The base of the tasks that train an embedding model or a reranker."""

import hashlib
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from megalith.indexed_data import Records, RecordWriter
from megalith.models import ModelConfig
from megalith.train.checkpoint.data_files import DataFile
from megalith.train.errors import TrainError
from megalith.train.interfaces.data import Portion
from megalith.train.interfaces.evaluation import Evaluation, Part
from megalith.train.interfaces.task import Task
from megalith.train.tasks.retrieval.columns import IDENTITY_KEY, ColumnChoice, Layout
from megalith.train.tasks.retrieval.examples import Query, read_examples
from megalith.train.tasks.retrieval.scoring import check_one_kind
from megalith.train.tasks.retrieval.settings import DEFAULT_MAX_LENGTH, RetrievalData
from megalith.train.tasks.shared import text
from megalith.train.tasks.shared.cutting import warn_of_cuts
from megalith.train.tasks.shared.scored_sets import ScoredSet, build_evaluations
from megalith.train.tasks.shared.streaming import cached, chunks


class RetrievalTask(Task):
    """Tokenizes files of queries with their documents, or of scored pairs, into records."""

    model_config: ModelConfig
    """The model with its head."""
    is_scored: bool
    """Whether the training files have scored pairs."""
    records: list[Records]
    """Those of each training file. Their facts are the totals of what `write_examples` returned."""

    @abstractmethod
    def with_head(self, model: ModelConfig) -> ModelConfig:
        """Returns the model with the head to train, and sets `sample_length`."""

    @abstractmethod
    def write_examples(self, examples: Sequence[Any], writer: RecordWriter) -> tuple[int, int]:
        """Writes the records of some examples. Returns how many inputs they have, and how many of those were cut."""

    @abstractmethod
    def evaluation(self, scored: ScoredSet, examples: list[Any]) -> Evaluation:
        """Returns the evaluation of one file's examples."""

    @property
    def data(self) -> Any:
        """Returns the run's `data` section."""
        assert isinstance(self.config.data, RetrievalData)
        return self.config.data

    def open(self) -> None:
        """Finds the training files' columns, chooses the head, and tokenizes the files."""
        self.choice, files = ColumnChoice.of_run(self.data), self.data.train.files
        self._layouts = [self.choice.layout(file) for file in files]
        self.is_scored = check_one_kind(files, [layout.is_scored for layout in self._layouts])
        self.tokenizer = text.open_tokenizer(self.config, self.resumed)
        self.model_config = self.with_head(text.with_vocabulary(self.config, self.tokenizer))
        self.records = [
            cached(
                partial(self._write_file, file, layout),
                [file],
                cache_dir=self.data.cache_dir,
                tokenizer=self.tokenizer,
                settings=(self.data.kind, layout, self.model_config, self.data.hard_negatives),
            )
            for file, layout in zip(files, self._layouts, strict=True)
        ]
        if self.data.hard_negatives is not None and self.is_scored:
            raise TrainError(
                f"{files[0]} has scored pairs, which have no negatives; remove `data.hard_negatives`."
            )
        warn_of_cuts(self.total("cut"), self.total("inputs"), "training inputs are cut", "`data.max_length`")

    def max_length(self, model: ModelConfig, recorded: Any) -> int:
        """Returns the most tokens of an input. `recorded` is the model's own embedding or reranker section, if any."""
        if self.data.max_length:
            text.check_length(model, self.data.max_length, "data.max_length")
            return self.data.max_length
        own = recorded.max_length or model.max_positions if recorded else DEFAULT_MAX_LENGTH
        return min(own, model.max_positions)

    def total(self, fact: str) -> int:
        """Returns how many `rows`, `negatives`, `inputs` or `cut` inputs the training files have."""
        return sum(records.facts[fact] for records in self.records)

    def score_range(self) -> tuple[float, float]:
        """Returns the lowest and the highest score of the training files' pairs."""
        ends = [end for records in self.records for end, _ in records.facts["score_range"]]
        return min(ends), max(ends)

    def data_files(self) -> list[DataFile]:
        """Returns what a checkpoint records of each training file."""
        return [
            DataFile(file, f"{records.facts['rows']:,} rows", records.facts["digest"])
            for file, records in zip(self.data.train.files, self.records, strict=True)
        ]

    def evaluations(self, part: Part) -> list[Evaluation]:
        """Returns an evaluation for each of the part's files."""

        def read(scored: ScoredSet) -> Evaluation:
            examples = list(read_examples(scored.file, self.choice.layout(scored.file), self.choice))
            return self.evaluation(scored, examples)

        return build_evaluations(self.config, part, read)

    def evaluation_portions(self, part: Part, evaluations: Sequence[Evaluation]) -> list[Portion]:
        """Returns each evaluation's portion, named after its file."""
        portions, files = super().evaluation_portions(part, evaluations), getattr(self.data, part).files
        return [portion._replace(name=file) for portion, file in zip(portions, files, strict=True)]

    def identity(self) -> dict[str, str | None]:
        """Adds the first training file's columns, which `test` and `predict` look for before the usual ones."""
        return super().identity() | {IDENTITY_KEY: self._layouts[0].as_json()}

    def describe(self) -> Iterator[str]:
        """Yields each file's columns, what the rows hold, and how many inputs are cut."""
        for file, layout in zip(self.data.train.files, self._layouts, strict=True):
            yield f"Columns of {file}: {layout.describe()}"
        if self.is_scored:
            yield "{:,} pairs, with scores from {:g} to {:g}".format(self.total("rows"), *self.score_range())
        else:
            yield f"{self.total('rows'):,} queries, with {self.total('negatives'):,} hard negatives"
        yield f"{self.total('cut'):,} of the {self.total('inputs'):,} inputs are cut to {self.sample_length:,} tokens"

    def _write_file(self, file: str, layout: Layout, writer: RecordWriter) -> dict[str, Any]:
        """Writes one training file's records, and returns its facts."""
        facts, digest = dict.fromkeys(("rows", "negatives", "inputs", "cut"), 0), hashlib.sha256()
        score_range: list[tuple[float, str]] = []
        for chunk in chunks(read_examples(file, layout, self.choice), lambda example: example.texts):
            digest.update(repr([one if isinstance(one, Query) else one[:2] for one in chunk]).encode())
            if self.is_scored:
                scores = [*score_range, *((pair.score, pair.place) for pair in chunk)]
                score_range = [
                    min(scores, key=lambda entry: entry[0]),
                    max(scores, key=lambda entry: entry[0]),
                ]
            else:
                chunk = [
                    query._replace(negatives=query.negatives[: self.data.hard_negatives]) for query in chunk
                ]
                facts["negatives"] += sum(len(query.negatives) for query in chunk)
            inputs, cut = self.write_examples(chunk, writer)
            for fact, count in (("rows", len(chunk)), ("inputs", inputs), ("cut", cut)):
                facts[fact] += count
        return {**facts, "digest": digest.hexdigest()[:32], "score_range": score_range}
