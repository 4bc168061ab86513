"""Training a head, and the model under it, on labelled texts."""

import hashlib
import itertools
import logging
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from megalith.indexed_data import Concatenation, RecordWriter
from megalith.models import HeadConfig, task_head
from megalith.train.checkpoint.data_files import DataFile
from megalith.train.errors import Problems
from megalith.train.interfaces.data import Portion, Rows, TrainingData, digest_of
from megalith.train.interfaces.evaluation import Evaluation, Part
from megalith.train.interfaces.spec import ModelSpec
from megalith.train.interfaces.task import Task
from megalith.train.model.specs.transformer import TransformerSpec
from megalith.train.tasks.labelled.evaluation import Predicted
from megalith.train.tasks.labelled.examples import Example, Reading
from megalith.train.tasks.labelled.labelling import Labelling, describe_unlabelled, no_examples
from megalith.train.tasks.labelled.rows import Notes, StoredRows, TokenRows, add_note, log_notes
from megalith.train.tasks.labelled.settings import (
    HeadChoice,
    LabelledData,
    LabelledFiles,
    ScoredLabelledFiles,
)
from megalith.train.tasks.labelled.survey import SeenLabel, Survey, seen_labels
from megalith.train.tasks.shared import text
from megalith.train.tasks.shared.prediction_files import predictions_file
from megalith.train.tasks.shared.streaming import cached, chunks

logger = logging.getLogger("megalith.train")


class LabelledTask(Task):
    labelling_class: ClassVar[type[Labelling]]
    labelling: Labelling
    surveys: list[Survey]
    """One for each training file."""
    labels: list[SeenLabel]

    @abstractmethod
    def find_head(self, earlier: HeadConfig | None) -> tuple[str, Sequence[str]]:
        """Returns the kind and the labels that training needs. `earlier` is the head that the model has."""

    @abstractmethod
    def describe_labels(self) -> Iterator[str]: ...

    def learnt_reading(self, reading: Reading) -> Reading:
        """Returns the reading with whatever the training examples decide."""
        return reading

    def keeps(self, earlier: HeadConfig | None, kind: str, labels: Sequence[SeenLabel]) -> bool:
        """Returns whether the model's head has all these labels. A resumed run may know them by their numbers."""
        if earlier is None or earlier.kind != kind:
            return False
        known = set(earlier.labels)
        return all(seen.name in known or (self.resumed and seen.first.label in known) for seen in labels)

    def label_counts(self) -> dict[str, int]:
        """Returns how often each of the head's labels occurs in training."""
        labels, numbers = self.labelling.head.labels, self.labelling.label_numbers
        counts = Counter(dict.fromkeys(labels, 0))
        for seen in self.labels:
            if (number := numbers.find(seen.first.label, seen.first.class_names)) is not None:
                counts[labels[number]] += seen.times
        return counts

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
        ignored = columns.pop("ignore", ())
        reading = Reading(columns, ignored, **settings, is_training=True)
        labelling = self.labelling_class(reading, tokenizer, model)
        self.sample_length = labelling.max_length

        # The first file decides whether there is a second text, and the others must follow it.
        first, *others = _sets(data.train)
        self.surveys = [Survey.of(labelling, *first, data.cache_dir)]
        learnt = replace(reading, columns=self.surveys[0].columns, header=reading.has_header)
        labelling = replace(labelling, reading=replace(reading, learnt=learnt))
        self.surveys += [Survey.of(labelling, *files, data.cache_dir) for files in others]
        self.labels = seen_labels(self.surveys)

        earlier = getattr(model, "head", None)
        kind, labels = self.find_head(earlier)
        head = task_head(model, kind, labels)
        if earlier and earlier.kind == kind:
            head = earlier.model_copy(update={"labels": head.labels})
        head = _as_chosen(head, data.head)
        reading = replace(self.learnt_reading(labelling.reading), max_length=self.sample_length)
        self.labelling = self.labelling_class(reading, tokenizer, model.model_copy(update={"head": head}))

        shaping = (
            data.model_dump(include={"every_piece", "edge_tag"}),
            reading,
            head,
            type(model),
            getattr(model, "token_types", 0),
        )
        sets = [
            cached(partial(self._write_rows, survey, paths[1]), paths, data.cache_dir, tokenizer, *shaping)
            for survey, paths in zip(self.surveys, _sets(data.train), strict=True)
        ]
        self._rows = Concatenation([StoredRows(records, kind) for records in sets])
        self._first_place, names = sets[0].facts["first_place"], ", ".join(data.train.files)
        long, count = (sum(records.facts[key] for records in sets) for key in ("long", "examples"))
        self._notes = [self._note_long(names, long, count)]
        if count < (total := sum(survey.rows for survey in self.surveys)):
            self._notes.append(describe_unlabelled(names, total - count, total))
            logger.warning(self._notes[-1])
        for records in sets:
            log_notes(records.facts["notes"])

    def _write_rows(self, survey: Survey, targets: str | None, writer: RecordWriter) -> dict[str, Any]:
        notes: Notes = {}
        count, long, first_place = 0, 0, None
        counts = {label: times for label, (times, _) in survey.labels.items()}
        marks = self.labelling.no_labels(counts, survey.class_names)
        examples = (one for one in self.labelling.open(survey.file, targets).rows if one.label not in marks)
        for chunk in chunks(examples, lambda one: one.texts):
            rows = self.training_rows(chunk)
            for ids, types, labels in map(rows.record, range(len(rows))):
                writer.add(ids, types, labels.view(np.int32))
            for note, (times, place) in rows.notes.items():
                add_note(notes, note, place, times)
            count, long, first_place = count + len(chunk), long + rows.long, first_place or chunk[0].place
        if not count:
            raise no_examples(survey.file, 1)
        return {"examples": count, "long": long, "first_place": first_place, "notes": notes}

    def model(self) -> ModelSpec:
        return TransformerSpec(self.labelling.model)

    def training_data(self) -> TrainingData:
        # These decide how many rows an example has.
        shaping = {"tagging": ["max_length"], "spans": ["max_length", "stride", "max_question_length"]}
        shaped_by = [f"data.{name}" for name in shaping.get(self._data.kind, [])]
        files = [DataFile(one.file, f"{one.rows:,} rows", one.digest) for one in self.surveys]
        return Rows(self._rows, self.config, files, shaped_by=shaped_by)

    def identity(self) -> dict[str, str | None]:
        reading = self.labelling.reading
        kept = replace(reading, columns=self.surveys[0].columns, header=reading.has_header)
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
                    examples,
                    name if files.names or len(files.files) > 1 else None,
                    metric,
                    predictions_file(files, part, name, inputs),
                    micro_size=files.micro_batch_size or 0,
                    digest=digest_of(_digest(examples), self.identity()["reading"], metric),
                )
                self._notes.append(self._note_long(paths[0], evaluation.rows.long, len(examples)))
                log_notes(evaluation.rows.notes)
                found.append(evaluation)
        problems.raise_any()
        return found

    def evaluation_portions(self, part: Part, evaluations: Sequence[Evaluation]) -> list[Portion]:
        portions, files = super().evaluation_portions(part, evaluations), getattr(self._data, part).files
        return [portion._replace(name=file) for portion, file in zip(portions, files, strict=True)]

    def describe(self) -> Iterator[str]:
        for one in self.surveys:
            columns = ", ".join(f"{role} from {name!r}" for role, name in one.columns.items())
            yield f"Columns of {one.file}: {one.form or columns}"
        yield from self.describe_labels()
        yield from self._notes
        yield f"The first example ({self._first_place}), with what is trained between ⟦ and ⟧:"
        sample = {name: values[0] for name, values in self._rows.batch(np.array([0])).items()}
        yield from (f"  {line}" for line in self.describe_sample(sample))

    def _note_long(self, file: str, long: int, total: int) -> str:
        note = self.labelling.describe_long(file, long, total)
        if long and self.labelling.loses_text:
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


def _digest(examples: Sequence[Example]) -> str:
    digest = hashlib.sha256()
    for example in examples:
        digest.update(example.content())
    return digest.hexdigest()[:32]
