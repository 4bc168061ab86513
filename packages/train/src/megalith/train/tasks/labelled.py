"""Training a head, and the model under it, on labelled texts."""

import hashlib
import itertools
import logging
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from typing import ClassVar

import numpy as np

from megalith.models import HeadConfig, task_head
from megalith.train.errors import Problems
from megalith.train.extend.data import Portion, Rows, TrainingData, digest_of
from megalith.train.extend.evaluation import Evaluation, Part
from megalith.train.extend.spec import ModelSpec
from megalith.train.extend.task import Task
from megalith.train.heads.examples import Example, Examples, Reading
from megalith.train.heads.labelling import Labelling
from megalith.train.heads.rows import TokenRows
from megalith.train.model.specs.transformer import TransformerSpec
from megalith.train.settings.labelled import HeadChoice, LabelledData, LabelledFiles, ScoredLabelledFiles
from megalith.train.storage.checkpoints import DataFile
from megalith.train.tasks import text
from megalith.train.tasks.predicted import Predicted
from megalith.train.tasks.prediction_files import predictions_file

logger = logging.getLogger("megalith.train")


class LabelledTask(Task):
    labelling_class: ClassVar[type[Labelling]]
    labelling: Labelling

    @abstractmethod
    def find_head(self, examples: Sequence[Example], earlier: HeadConfig | None) -> tuple[str, Sequence[str]]:
        """The kind and the labels that training needs. `earlier` is the head that the model has."""

    @abstractmethod
    def describe_labels(self, examples: Sequence[Example]) -> Iterator[str]: ...

    def learnt_reading(self, reading: Reading, examples: Sequence[Example]) -> Reading:
        """With whatever the training examples decide."""
        return reading

    def training_rows(self, examples: Sequence[Example]) -> TokenRows:
        return self.labelling.encode(examples)

    def open(self) -> None:
        config, data = self.config, self.config.data
        assert isinstance(data, LabelledData)
        self._data = data
        self.tokenizer = tokenizer = text.open_tokenizer(config, self.resumed)
        model = text.with_vocabulary(config, tokenizer)
        columns = data.columns.model_dump(exclude_none=True)
        settings = data.model_dump(include={one.name for one in fields(Reading)} - {"columns"})
        reading = Reading(columns, **settings, is_training=True)
        labelling = self.labelling_class(reading, tokenizer, model)
        self.sample_length = labelling.max_length

        # The first file decides whether there is a second text, and the others must follow it.
        first, *others = _sets(data.train)
        self._sets = [labelling.read(*first)]
        learnt = replace(reading, columns=self._sets[0].columns, header=reading.has_header)
        labelling = replace(labelling, reading=replace(reading, learnt=learnt))
        self._sets += [labelling.read(*files) for files in others]
        self._examples = examples = [example for one in self._sets for example in one.rows]

        earlier = getattr(model, "head", None)
        kind, labels = self.find_head(examples, earlier)
        head = task_head(model, kind, labels)
        if earlier and earlier.kind == kind:
            head = earlier.model_copy(update={"labels": head.labels})
        head = _as_chosen(head, data.head)
        reading = replace(self.learnt_reading(labelling.reading, examples), max_length=self.sample_length)
        self.labelling = self.labelling_class(reading, tokenizer, model.model_copy(update={"head": head}))
        self._rows = self.training_rows(examples)
        self._long = [self._note_long(", ".join(data.train.files), self._rows)]

    def model(self) -> ModelSpec:
        return TransformerSpec(self.labelling.model)

    def training_data(self) -> TrainingData:
        # These decide how many rows an example has.
        shaping = {"tagging": ["max_length"], "spans": ["max_length", "stride", "max_question_length"]}
        shaped_by = [f"data.{name}" for name in shaping.get(self._data.kind, [])]
        return Rows(self._rows, self.config, [_data_file(one) for one in self._sets], shaped_by=shaped_by)

    def identity(self) -> dict[str, str | None]:
        reading = self.labelling.reading
        kept = replace(reading, columns=self._sets[0].columns, header=reading.has_header)
        return super().identity() | {"reading": kept.stored()}

    def evaluations(self, part: Part) -> list[Evaluation]:
        files: ScoredLabelledFiles | None = getattr(self._data, part)
        if files is None:
            return []
        problems, found = Problems(), list[Evaluation]()
        every_set = (self._data.train, self._data.validation, self._data.test)
        inputs = [path for one in every_set if one for paths in _sets(one) for path in paths]
        for number, paths in enumerate(_sets(files)):
            name = files.names[number] if files.names else f"dataloader{number}"
            metric = files.metrics[number] if files.metrics else files.metric
            with problems.noting():
                examples = self.labelling.read(*paths)
                evaluation = Predicted(
                    self.labelling,
                    examples.rows,
                    name if files.names or len(files.files) > 1 else None,
                    metric,
                    predictions_file(files, part, name, inputs),
                    micro_size=files.micro_batch_size or 0,
                    digest=digest_of(_data_file(examples).digest, self.identity()["reading"], metric),
                )
                self._long.append(self._note_long(examples.file, evaluation.rows))
                found.append(evaluation)
        problems.raise_any()
        return found

    def evaluation_portions(self, part: Part, evaluations: Sequence[Evaluation]) -> list[Portion]:
        portions, files = super().evaluation_portions(part, evaluations), getattr(self._data, part).files
        return [portion._replace(name=file) for portion, file in zip(portions, files, strict=True)]

    def describe(self) -> Iterator[str]:
        for one in self._sets:
            columns = ", ".join(f"{role} from {name!r}" for role, name in one.columns.items())
            yield f"Columns of {one.file}: {one.form or columns}"
        yield from self.describe_labels(self._examples)
        yield from self._long
        yield f"The first example ({self._examples[0].place}), with what is trained between ⟦ and ⟧:"
        sample = {name: values[0] for name, values in self._rows.batch(np.array([0])).items()}
        yield from (f"  {line}" for line in self.describe_sample(sample))

    def _note_long(self, file: str, rows: TokenRows) -> str:
        note = self.labelling.describe_long(file, rows)
        if rows.long and self.labelling.loses_text:
            can_grow = self.sample_length != self.labelling.model.position_limit
            fix = "raise `data.max_length` to keep them whole" if can_grow else "the model reads no more"
            logger.warning(f"{note}; {fix}.")
        return note


def _as_chosen(head: HeadConfig, choice: HeadChoice) -> HeadConfig:
    pooler = {"usual": head.pooler, "none": None}.get(choice.pooler, choice.pooler)
    dropout = head.dropout if choice.dropout is None else choice.dropout
    return head.model_copy(update={"pooler": pooler, "dropout": dropout})


def _sets(files: LabelledFiles) -> list[tuple[str, str | None]]:
    return list(itertools.zip_longest(files.files, files.targets or ()))


def _data_file(examples: Examples) -> DataFile:
    digest = hashlib.sha256()
    for example in examples.rows:
        digest.update(repr((example.texts, example.label)).encode())
    return DataFile(examples.file, f"{len(examples.rows):,} rows", digest.hexdigest()[:32])
