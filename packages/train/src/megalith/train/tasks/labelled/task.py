"""The base of the tasks that train a head, and the model under it, on labelled texts."""

import json
import logging
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from megalith.indexed_data import Concatenation, Records, RecordWriter
from megalith.models import HeadConfig, ModelConfig, task_head
from megalith.train.checkpoint.data_files import DataFile
from megalith.train.errors import TrainError
from megalith.train.interfaces.data import Portion, Rows, TrainingData, digest_of
from megalith.train.interfaces.evaluation import Evaluation, Part
from megalith.train.interfaces.spec import ModelSpec
from megalith.train.interfaces.task import Task
from megalith.train.model.specs.transformer import TransformerSpec
from megalith.train.tasks.labelled import held_out
from megalith.train.tasks.labelled.evaluation import HeadEvaluation
from megalith.train.tasks.labelled.examples import Example, describe_unlabelled, no_examples_error
from megalith.train.tasks.labelled.input_format import IDENTITY_KEY, InputFormat
from megalith.train.tasks.labelled.objective import WeightedLoss, class_weights
from megalith.train.tasks.labelled.processor import Processor
from megalith.train.tasks.labelled.settings import ClassData, LabelledData, ScoredLabelledFiles
from megalith.train.tasks.labelled.summary import FileSummary, SeenLabel, seen_labels
from megalith.train.tasks.labelled.token_rows import (
    StoredRows,
    TokenRows,
    Warnings,
    add_warning,
    log_warnings,
)
from megalith.train.tasks.shared import text
from megalith.train.tasks.shared.scored_sets import ScoredSet, build_evaluations
from megalith.train.tasks.shared.streaming import cached, chunks

logger = logging.getLogger("megalith.train")


class LabelledTask(Task):
    """Reads the training files twice: once for their labels, which decide the head, and once to tokenize them."""

    processor_class: ClassVar[type[Processor]]
    row_count_fields: ClassVar[Sequence[str]] = ()
    """The settings that decide how many rows an example has. A resumed run must keep them."""
    training_row_fields: ClassVar[set[str]] = set()
    """The fields of `data` that `training_rows` reads, and that the `InputFormat` lacks."""

    processor: Processor
    summaries: list[FileSummary]
    """One for each training file."""
    labels: list[SeenLabel]
    held_out_examples: list[Example]
    """The rows of the training files that are not trained on, and serve for validation."""

    @abstractmethod
    def choose_head(self, existing: HeadConfig | None) -> tuple[str, Sequence[str]]:
        """Returns the kind of head that the training files need, and its labels. `existing` is the model's own."""

    @abstractmethod
    def describe_labels(self) -> Iterator[str]:
        """Yields lines on the training labels, for `check`."""

    def processor_for(self, head: HeadConfig) -> type[Processor]:
        """Returns the class of the processor that serves the chosen head."""
        return self.processor_class

    def choose_held_out(self) -> held_out.HeldOut:
        """Returns which rows of the training files serve for validation. The head has been chosen by then."""
        return held_out.HeldOut()

    def evaluation_of(self, scored: ScoredSet, examples: list[Example]) -> HeadEvaluation:
        """Returns the evaluation that scores one set's examples."""
        return HeadEvaluation(self.processor, scored, examples, self.stored_format())

    def final_format(self, form: InputFormat) -> InputFormat:
        """Returns the format with whatever the training labels decide."""
        return form

    def training_rows(self, examples: Sequence[Example]) -> TokenRows:
        """Returns the rows on which some examples are trained."""
        return self.processor.encode(examples)

    def open(self) -> None:
        """Counts the training labels, chooses the head, and tokenizes the training files."""
        data = self.config.data
        assert isinstance(data, LabelledData)
        self._data = data
        self.tokenizer = tokenizer = text.open_tokenizer(self.config, self.resumed)
        model = text.with_vocabulary(self.config, tokenizer)
        reader = self.processor_class(InputFormat.of(data), tokenizer, model)
        self.sample_length = reader.max_length

        # The first file decides whether there is a second text, and the others must follow it.
        first, *others = data.train.sets()
        self.summaries = [FileSummary.of(reader, *first, data.cache_dir)]
        form = replace(reader.form, trained=self._with_found_columns(reader.form))
        reader = replace(reader, form=form)
        self.summaries += [FileSummary.of(reader, *files, data.cache_dir) for files in others]
        self.labels = seen_labels(self.summaries)

        head = self.head_for(model)
        form = replace(self.final_format(form), max_length=self.sample_length)
        self.processor = self.processor_for(head)(form, tokenizer, model.model_copy(update={"head": head}))
        self._held_out = self.choose_held_out()
        sets = [self._tokenize(summary) for summary in self.summaries]
        self._files = list(map(self._data_file, self.summaries, sets))
        self.held_out_examples = [
            Example(
                place,
                tuple(texts),
                tuple(label) if isinstance(label, list) else label,
                None,
                summary.class_names,
            )
            for summary, records in zip(self.summaries, sets, strict=True)
            for place, texts, label in records.facts["held_out"]
        ]
        self._rows = Concatenation([StoredRows(records, self.processor.label_layout) for records in sets])
        self._first_place = sets[0].facts["first_place"]
        self._reports = self._report(sets)

    def model(self) -> ModelSpec:
        """Returns the model with its head, whose loss has any class weights and label smoothing."""
        data, head = self._data, self.processor.head
        if not (isinstance(data, ClassData) and (data.class_weights is not None or data.label_smoothing)):
            return TransformerSpec(self.processor.model)
        weights, rows = None, len(self._rows) if head.multi_label else None
        if data.class_weights is not None:
            weights = class_weights(data.class_weights, self.label_counts(), rows)
        return TransformerSpec(self.processor.model, WeightedLoss(head, weights, data.label_smoothing))

    def training_data(self) -> TrainingData:
        """Returns the rows of all training files, joined."""
        return Rows(self._rows, self.config, self._files, shaped_by=self.row_count_fields)

    def evaluations(self, part: Part) -> list[Evaluation]:
        """Returns an evaluation for each of the part's files or, if validation has none, for the held-out rows."""
        if part == "validation" and self._data.validation is None and self.held_out_examples:
            name = f"the held-out rows of {', '.join(self._data.train.files)}"
            scored = ScoredSet(self.config, part, ScoredLabelledFiles(files=[name]), 0, name, None)
            return [self._evaluation(scored, self.held_out_examples)]
        return build_evaluations(self.config, part, self._evaluation)

    def evaluation_portions(self, part: Part, evaluations: Sequence[Evaluation]) -> list[Portion]:
        """Returns each evaluation's portion, named after its file."""
        portions, section = super().evaluation_portions(part, evaluations), getattr(self._data, part)
        files = section.files if section else ["held out of training"]
        return [portion._replace(name=file) for portion, file in zip(portions, files, strict=True)]

    def identity(self) -> dict[str, str | None]:
        """Adds the input format, by which `test` and `predict` read files as training did, and any held-out share."""
        share = {held_out.IDENTITY_KEY: repr(self._held_out.share)} if self._held_out.share else {}
        return super().identity() | {IDENTITY_KEY: self.stored_format()} | share

    def describe(self) -> Iterator[str]:
        """Yields each file's columns, the labels, how many examples are long, and the first example."""
        for summary in self.summaries:
            columns = ", ".join(f"{role} from {name!r}" for role, name in summary.columns.items())
            yield f"Columns of {summary.file}: {summary.description or columns}"
        yield from self.describe_labels()
        yield from self._reports
        yield f"The first example ({self._first_place}), with what is trained between ⟦ and ⟧:"
        sample = {name: values[0] for name, values in self._rows.batch(np.array([0])).items()}
        yield from (f"  {line}" for line in self.describe_sample(sample))

    def can_keep(self, head: HeadConfig, kind: str, labels: Sequence[SeenLabel]) -> bool:
        """Returns whether a head is of that kind and has all these labels. A resumed run's may have their numbers."""
        known = set(head.labels)
        return head.kind == kind and all(
            seen.name in known or (self.resumed and seen.first.label in known) for seen in labels
        )

    def label_counts(self) -> dict[str, int]:
        """Returns how often each of the head's labels occurs in the rows that are trained on."""
        labels, index = self.processor.head.labels, self.processor.label_index
        counts = Counter(dict.fromkeys(labels, 0))
        for seen in self.labels:
            if (number := index.find(seen.first.label, seen.first.class_names)) is not None:
                counts[labels[number]] += seen.times
        for example in self.held_out_examples:
            for label in self.processor.labels_of(example):
                if (number := index.find(label, example.class_names)) is not None:
                    counts[labels[number]] -= 1
        return counts

    def _with_found_columns(self, form: InputFormat) -> InputFormat:
        return replace(form, columns=self.summaries[0].columns, header=form.has_header)

    def stored_format(self) -> str:
        """Returns the input format as the model keeps it."""
        return self._with_found_columns(self.processor.form).as_json()

    def head_for(self, model: ModelConfig) -> HeadConfig:
        """Returns the head to train: the model's own if it is of the right kind, changed as `data.head` says."""
        existing = getattr(model, "head", None)
        kind, labels = self.choose_head(existing)
        head = task_head(model, kind, labels)
        if existing and existing.kind == kind:
            head = existing.model_copy(update={"labels": head.labels, "reranker": None})
        settings = self._data.head
        pooler = {"usual": head.pooler, "none": None}.get(settings.pooler, settings.pooler)
        dropout = head.dropout if settings.dropout is None else settings.dropout
        return head.model_copy(update={"pooler": pooler, "dropout": dropout})

    def _data_file(self, summary: FileSummary, records: Records) -> DataFile:
        """Returns what a checkpoint records of a training file. Its digest changes with the rows that are held out."""
        held = [texts for _, texts, _ in records.facts["held_out"]]
        digest = digest_of(summary.digest, json.dumps(held)) if held else summary.digest
        return DataFile(summary.file, f"{summary.rows - len(held):,} rows", digest)

    def _tokenize(self, summary: FileSummary) -> Records:
        """Returns a training file's tokenized rows, from the cache if it has them for these settings."""
        processor, model, head = self.processor, self.processor.model, self.processor.head
        own_settings = self._data.model_dump(include=self.training_row_fields)
        token_template = type(model), getattr(model, "token_types", 0)
        return cached(
            partial(self._write_rows, summary),
            [summary.file, summary.targets],
            cache_dir=self._data.cache_dir,
            tokenizer=processor.tokenizer,
            settings=(
                type(processor),
                processor.form,
                head.kind,
                head.labels,
                token_template,
                own_settings,
                self._held_out,
            ),
        )

    def _write_rows(self, summary: FileSummary, writer: RecordWriter) -> dict[str, Any]:
        """Writes the rows of one training file, chunk by chunk, and returns the facts that `_report` needs."""
        marks = self.processor.unlabelled_marks(summary.label_counts, summary.class_names)
        examples = self.processor.open(summary.file, summary.targets).examples
        held: list[tuple[Any, ...]] = []

        def trained() -> Iterator[Example]:
            """Yields the labelled examples to train on, and puts those that are held out into `held`."""
            for example in (example for example in examples if example.label not in marks):
                if self._held_out.takes(example):
                    held.append((example.place, example.texts, example.label))
                else:
                    yield example

        warnings: Warnings = {}
        count, long, first_place = 0, 0, None
        for chunk in chunks(trained(), lambda example: example.texts):
            rows = self.training_rows(chunk)
            rows.write(writer)
            for warning, (times, place) in rows.warnings.items():
                add_warning(warnings, warning, place, times)
            count += len(chunk)
            long += rows.long_examples
            first_place = first_place or chunk[0].place
        if not count and held:
            raise TrainError(
                f"every row of {summary.file} is held out for validation; lower `data.validation_share`."
            )
        if not count:
            raise no_examples_error(summary.file, has_rows=True)
        return {
            "examples": count,
            "long": long,
            "first_place": first_place,
            "warnings": warnings,
            "held_out": held,
        }

    def _report(self, sets: Sequence[Records]) -> list[str]:
        """Logs the training files' warnings, and returns the lines on long and unlabelled examples for `check`."""
        files = ", ".join(self._data.train.files)
        examples = sum(records.facts["examples"] for records in sets)
        reports = [
            self.processor.report_long(files, sum(records.facts["long"] for records in sets), examples)
        ]
        total, held = sum(summary.rows for summary in self.summaries), len(self.held_out_examples)
        if examples + held < total:
            reports.append(describe_unlabelled(files, total - examples - held, total))
            logger.warning(reports[-1])
        if held:
            reports.append(
                f"{held:,} of the {total:,} rows of {files} are held out for validation, and are not trained on; "
                "data.validation_share=0 trains on all."
            )
            logger.info(reports[-1])
        for records in sets:
            log_warnings(records.facts["warnings"])
        return reports

    def _evaluation(self, scored: ScoredSet, examples: list[Example] | None = None) -> Evaluation:
        """Returns the evaluation of a file, or of the given examples, and reports its warnings and long texts."""
        evaluation = self.evaluation_of(
            scored, examples or self.processor.read_labelled(scored.file, scored.targets)
        )
        rows = evaluation.rows
        self._reports.append(
            self.processor.report_long(scored.file, rows.long_examples, len(evaluation.examples))
        )
        log_warnings(rows.warnings)
        return evaluation
