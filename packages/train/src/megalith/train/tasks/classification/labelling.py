"""A class or a number for each text, or pair of texts."""

import json
import math
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from megalith.eval import NO_LABELS, Scorer, is_no_label, names_a_class
from megalith.indexed_data import Column, column_names, read_cell, read_lines, read_table, table_format
from megalith.train._common import usual_columns
from megalith.train.config.scoring import MetricConfig
from megalith.train.errors import TrainError
from megalith.train.tasks.labelled.examples import Example, Examples, LabelNumbers, stored_names
from megalith.train.tasks.labelled.labelling import (
    Judge,
    Labelling,
    Prediction,
    probabilities,
)
from megalith.train.tasks.labelled.rows import TokenRows
from megalith.train.tasks.shared.cells import label_name, text_of
from megalith.train.tasks.shared.streaming import chunks, within_reach
from megalith.train.tasks.shared.unread import Meaning, ignore_option

_SECOND_TEXT = (
    r"text_pair|text_?[b12]|sentence_?[12ab]|question_?[12]?|#2_string|premise|hypothesis|context|passage|query|claim"
    r"|evidence|aspect|target"
)
_CLASS_METRICS = ("accuracy", "f1", "binary_f1", "matthews_corr_coef", "average_precision")
_CORRELATIONS = ("pearson_corr_coef", "spearman_corr_coef")
_LISTED_CLASSES = 20  # With more, a prediction gives only the probability of its own class.


class Classes(Labelling):
    roles = ("text", "text_pair", "label")
    long_fate = "cut"
    loses_text = True

    def _read(self, file: str, targets: str | None, labelled: bool) -> Examples:
        reading = self.reading
        if not (labelled or table_format(file) or reading.columns or reading.header is not None):
            return Examples(file, self.examples_of(read_lines(file)), form="lines")
        usual: dict[str, Sequence[str]] = {"text": usual_columns.TEXT, "text_pair": usual_columns.TEXT_PAIR}
        if "text" in reading.columns:
            usual["text_pair"] = usual_columns.TEXT_PAIR[:1]
        elif reading.has_header and _is_qnli(file):
            usual = {"text": ["question"], "text_pair": ["sentence"]}
        if reading.learnt and "text_pair" not in {*reading.learnt.columns, *reading.columns}:
            del usual["text_pair"]
        option = "`data.columns.text_pair`={name}" if reading.is_training else "--column text_pair={name}"
        fix = f"Read it as the second text with {option}, or join it to a text that is read"
        meanings = [Meaning(_SECOND_TEXT, "a text that the label depends on", fix)]
        names, rows = reading.table(
            file, usual | ({"label": usual_columns.LABEL} if labelled else {}), ["text_pair"], meanings
        )
        return Examples(file, self._examples(file, rows, names.get("label")), names)

    def _examples(
        self, file: str, rows: Iterable[tuple[str, dict[str, Any]]], label: str | None
    ) -> Iterator[Example]:
        names, count, has_text = self._class_names(file, label) if label else {}, 0, False
        for count, (place, row) in enumerate(rows, 1):  # noqa: B007 (the count is used after the loop)
            texts = tuple(text_of(row[role], place, role) for role in self.roles[:2] if role in row)
            has_text = has_text or any(map(str.strip, texts))
            yield Example(place, texts, _label(row["label"], place) if "label" in row else None, None, names)
        if label and count and not has_text:
            raise TrainError(
                f"{file}: every text is empty. Give {self.reading.option('columns.text')} another column."
            )

    def _class_names(self, file: str, label: str) -> dict[str, str]:
        """Returns the names of numbered classes: those in a Parquet file's schema, or in a column beside the label."""
        columns = [Column([label], ""), Column(usual_columns.LABEL_NAME, "", optional=True)]
        if (names := stored_names(file, label)) or not self.reading.has_header or label.casefold() != "label":
            return names
        found = columns[1].find(column_names(file, columns[:1], every_row=True))
        for row in read_table(file, columns) if found and found not in self.reading.ignored else ():
            number, name = map(label_name, row.values)
            if not number.lstrip("-").isdecimal():
                return {}
            if names_a_class(number, name) and names.setdefault(number, name) != name:
                option = ignore_option(self.reading.is_training).format(name=found)
                raise TrainError(
                    f"{file}, {row.place}: {found!r} calls the class {number} {name[:60]!r}, but an earlier row calls "
                    f"it {names[number][:60]!r}. Correct one, or add {option}."
                )
        return dict(sorted(names.items(), key=lambda entry: int(entry[0])))

    def labels_of(self, example: Example) -> Iterable[str]:
        return [example.label]

    def no_labels(self, counts: Mapping[str, int], class_names: Mapping[str, str]) -> set[str]:
        classes = len(self.head.labels)
        marks = {
            mark for mark in NO_LABELS if mark in counts and mark not in (*self.head.labels, *class_names)
        }
        return {mark for mark in marks if classes and (class_names or is_no_label(mark, counts, classes))}

    def encode(self, examples: Sequence[Example]) -> TokenRows:
        is_number, learnt = self.head.kind == "regression", self.reading.learnt
        width = 1 + ("text_pair" in learnt.columns) if learnt else len(examples[0].texts)
        if self.reading.columns.get("text_pair"):
            width = 2
        if odd := next((one for one in examples if len(one.texts) != width or width > 2), None):
            raise odd.refusal(
                f"the model reads {'one text' if width == 1 else 'a pair of texts'}; give that."
            )
        rows = TokenRows(self.frame(width), "f" if is_number else "i")
        room, labels = self.max_length - rows.frame.size, iter(self.targets(examples))
        for some in chunks(examples, lambda one: one.texts):
            sides = [
                self.tokenizer.encode_batch(within_reach(one.texts[side], room) for one in some)
                for side in range(width)
            ]
            for texts in map(list, zip(*sides, strict=True)):
                if is_long := sum(map(len, texts)) > room:
                    texts = _cut(texts, room, self.reading.cut)
                rows.add(texts, [next(labels)])
                rows.end_example(is_long)
        return rows

    def targets(self, examples: Sequence[Example]) -> list[float]:
        numbers, found = self.label_numbers, list[float]()
        for example in examples:
            if example.label is None:
                found.append(0)
            elif self.head.kind == "regression":
                if (value := number_in(example.label)) is None:
                    raise example.refusal(f"the label {example.label[:60]!r} is no number. Correct it.")
                found.append(value)
            elif (number := numbers.find(example.label, example.class_names)) is None:
                raise numbers.refusal(example, example.label, self.reading)
            else:
                found.append(number)
        return found

    def reduce(self, logits: np.ndarray) -> np.ndarray:
        """Returns the likeliest class, its probability and, for few classes, all probabilities. A number stays."""
        if not self.head.labels:
            return logits
        shares = probabilities(logits)
        listed = shares if len(self.head.labels) <= _LISTED_CLASSES else shares[:, :0]
        return np.column_stack([shares.argmax(1), shares.max(1), listed])

    def predictions(
        self, examples: Sequence[Example], rows: TokenRows, outputs: Sequence[np.ndarray]
    ) -> list[Prediction]:
        labels, found = self.head.labels, []
        for example, own, target in zip(examples, outputs, self.targets(examples), strict=True):
            row: Prediction = dict(zip(("input", "input_pair"), example.texts, strict=False))
            if labels:
                row |= {"pred": labels[int(own[0])], "score": float(own[1])}
                row |= {"probabilities": own[2:].tolist()} if len(own) > 2 else {}
            else:
                row["pred"] = float(own[0]) if math.isfinite(own[0]) else None
            if example.label is not None:
                row["label"] = labels[int(target)] if labels else target
            found.append(row)
        return found

    def judge(self, examples: Sequence[Example], metric: MetricConfig | None) -> Judge:
        labels = self.head.labels
        known = _CLASS_METRICS if labels else _CORRELATIONS
        if metric and metric.name not in known:
            raise self.refuse_metric(metric, known)
        if metric and (
            metric.class_labels or metric.num_classes or metric.labels_are_strings or metric.language
        ):
            raise TrainError(
                f"the model knows its classes, so its metric {metric.name} takes only an average or a positive_class; "
                "remove the rest."
            )
        if not labels:
            return Judge(_CORRELATIONS, _correlations, f"--metric {metric.name if metric else known[0]}")
        metrics = {name: MetricConfig(name=name) for name in known[:2]} | (
            {metric.name: metric} if metric else {}
        )
        settings = {name: self._settings(one) for name, one in metrics.items()}
        keys = [key for name, own in settings.items() for key in _scorer(name, own, range(len(labels))).keys]
        last = metric or metrics["accuracy"]
        options = ["--metric", last.name]
        for name, value in settings[last.name].items():
            options += [
                f"--{name.replace('_', '-')}",
                labels[int(value)] if name == "positive_class" else value,
            ]
        if last.name == "average_precision":
            options += ["--pred-field", "probabilities", "--class-labels", ",".join(labels)]
        return Judge(list(dict.fromkeys(keys)), partial(_class_scores, labels, settings), shlex.join(options))

    def _settings(self, metric: MetricConfig) -> dict[str, str]:
        """The scorers know classes by their numbers."""
        labels, average = self.head.labels, metric.average or ("macro" if metric.name == "f1" else None)
        settings = {"average": average} if average else {}
        if metric.name == "average_precision" and len(labels) > _LISTED_CLASSES:
            raise TrainError(
                f"average_precision takes {_LISTED_CLASSES} classes at most; choose another metric."
            )
        if metric.positive_class is not None or metric.name == "binary_f1" or average == "binary":
            positive = 1 if len(labels) == 2 else None
            if metric.positive_class is not None:
                positive = LabelNumbers(labels).find(label_name(metric.positive_class))
            if positive is None:
                raise TrainError(f"binary F1 needs a positive_class, which is one of {', '.join(labels)}.")
            settings["positive_class"] = str(positive)
        return settings


def _is_qnli(file: str) -> bool:
    question, sentence = Column(["question"], ""), Column(["sentence"], "")
    keys = column_names(file, [Column(usual_columns.TEXT, "")]) if table_format(file) else []
    return bool(question.find(keys) and sentence.find(keys) and not Column(["text"], "").find(keys))


def _label(value: Any, place: str) -> str:
    value = read_cell(value, place)
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    if isinstance(value, list | dict):
        raise Example(place, ()).refusal(
            f"the label is {str(value)[:40]}, and multi-label classification is not built. Give each row one label."
        )
    if not (name := label_name(value)):
        raise Example(place, ()).refusal("the label is empty. Fill it in, or remove the row.")
    return name


def number_in(name: str) -> float | None:
    """Some spreadsheets write a decimal comma."""
    if not re.fullmatch(r"[-+]?([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", name):
        return None
    return value if abs(value := float(name.replace(",", "."))) < 1e30 else None


def _cut(texts: list[list[int]], room: int, end: str) -> list[list[int]]:
    """The longer text is cut first, and keeps any odd token."""
    sizes = [room]
    if len(texts) == 2:
        shorter = min(*map(len, texts), room // 2)
        sizes = [room - shorter, shorter] if len(texts[0]) > len(texts[1]) else [shorter, room - shorter]
    return [
        ids[:size] if end == "right" else ids[len(ids) - size :]
        for ids, size in zip(texts, sizes, strict=True)
    ]


def _scorer(name: str, settings: Mapping[str, Any], classes: Sequence[int]) -> Scorer:
    return Scorer(name, class_labels=[str(number) for number in classes], **settings)


def _class_scores(
    labels: Sequence[str], metrics: Mapping[str, Mapping[str, str]], rows: Sequence[Prediction]
) -> dict[str, float]:
    numbers = {label: number for number, label in enumerate(labels)}
    predicted, wanted = ([str(numbers[row[key]]) for row in rows] for key in ("pred", "label"))
    # As in scikit-learn, a class that is neither wanted nor predicted stays out of an average.
    seen = sorted(map(int, {*predicted, *wanted}))
    scores = {}
    for name, settings in metrics.items():
        is_ranked = name == "average_precision"
        needs_all = is_ranked or "positive_class" in settings
        if name == "f1" and len(seen) == 1 and not needs_all:
            scores[name] = 1.0
            continue
        scorer = _scorer(name, settings, range(len(labels)) if needs_all or len(seen) == 1 else seen)
        given = [json.dumps(row["probabilities"]) for row in rows] if is_ranked else predicted
        found = scorer.score(given, wanted)
        scores |= {key: found[key] for key in scorer.keys}
    return scores


def _correlations(rows: Sequence[Prediction]) -> dict[str, float]:
    predicted, wanted = ([repr(row[key]) for row in rows] for key in ("pred", "label"))
    return {name: Scorer(name).score(predicted, wanted)[name] for name in _CORRELATIONS}
