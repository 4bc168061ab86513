"""A tag for each word, which its first token learns."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from megalith.eval import Scorer, find_entities, is_entity_tag
from megalith.indexed_data import (
    Column,
    column_names,
    is_conll,
    read_cell,
    read_conll,
    read_lines,
    stream_pairs,
    table_format,
)
from megalith.train._common import usual_columns
from megalith.train.config.scoring import MetricConfig
from megalith.train.errors import TrainError
from megalith.train.tasks.labelled.examples import Example, Examples, stored_names
from megalith.train.tasks.labelled.labelling import Judge, Labelling, Prediction, listed_counts
from megalith.train.tasks.labelled.rows import TokenRows
from megalith.train.tasks.shared.cells import label_name

logger = logging.getLogger("megalith.train")

_USUAL = {"tokens": usual_columns.TOKENS, "tags": usual_columns.TAGS}
_UNSPACED = r"\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"
_PUNCTUATION = r"!-/:-@\[-`{-~\xa1\xab\xbb\xbf\u2010-\u2027\u3001-\u3011\uff01-\uff0f\uff1a-\uff1f"
# A sign, or a character of a script without spaces, stands alone.
_WORD = re.compile(rf"[^\s{_PUNCTUATION}{_UNSPACED}]+|\S")


class Tags(Labelling):
    roles = ("tokens", "tags")
    long_fate = "tagged in several rows"

    def _read(self, file: str, targets: str | None, labelled: bool) -> Examples:
        roles, columns, form = self.roles[: 1 + labelled], dict[str, str](), ""
        rows: Iterator[tuple[str, Sequence[Any]]]
        names = dict[str, str]()
        if targets:
            lines = enumerate(stream_pairs(file, targets), 1)
            rows = ((f"{file}, line {n}", [side.split() for side in pair]) for n, pair in lines)
            form = f"a sentence on each line, with its tags in {targets}"
        elif self._is_table(file, roles):
            columns, table = self.reading.table(file, {role: _USUAL[role] for role in roles})
            if not labelled:  # A text that is not cut into words yet keeps its spelling.
                cells = ((read_cell(row["tokens"], place), row["tokens"]) for place, row in table)
                inputs = [
                    [*map(str, value)] if isinstance(value, list) else str(cell or "")
                    for value, cell in cells
                ]
                return Examples(file, self.examples_of(inputs), columns)
            rows = ((place, [_listed(cell, place) for cell in row.values()]) for place, row in table)
            names = stored_names(file, columns.get("tags"))
        elif labelled or table_format(file) or self.reading.columns or is_conll(file, self._is_tag):
            numbers = [self._conll_column(role, file) for role in roles]
            rows, form = ((f"{file}, {row.place}", row.values) for row in read_conll(file, numbers)), "CoNLL"
            columns = dict(self.reading.columns)
        else:
            return Examples(file, self.examples_of(read_lines(file)), form="lines")
        examples = (_example(place, *cells)._replace(class_names=names) for place, cells in rows)
        return Examples(file, (one for one in examples if one.texts or not labelled), columns, form)

    def labels_of(self, example: Example) -> Iterable[str]:
        return example.label

    def _is_tag(self, text: str) -> bool:
        return is_entity_tag(text) or text in self.head.labels

    def _is_table(self, file: str, roles: Sequence[str]) -> bool:
        if table_format(file) != "tsv":
            return table_format(file) is not None
        columns = [self.reading.column(role, _USUAL[role]) for role in roles]
        if self.reading.header is not None or any(column.is_numbered for column in columns):
            return bool(self.reading.header)
        return all(column.find(column_names(file, columns)) for column in columns)

    def _conll_column(self, role: str, file: str) -> int | None:
        name = self.reading.columns.get(role)
        if name is None and self.reading.learnt:
            known = self.reading.learnt.columns.get(role, "")
            return int(known) if Column([known], "").is_numbered else None
        if name is not None and not Column([name], "").is_numbered:
            raise TrainError(
                f"{file} is read as CoNLL, whose columns have no names. Give {self.reading.option(f'columns.{role}')} "
                "a number, from 0."
            )
        return None if name is None else int(name)

    def examples_of(self, inputs: Sequence[str | Sequence[str]]) -> list[Example]:
        """A text is cut at spaces and around punctuation, and stays at hand as the `id`."""
        return [
            Example(f"input {n}", tuple(_WORD.findall(one)), id=one)
            if isinstance(one, str)
            else Example(f"input {n}", tuple(one))
            for n, one in enumerate(inputs, 1)
        ]

    def encode(self, examples: Sequence[Example], every_piece: bool = False, edge: int = -1) -> TokenRows:
        """The last two label further tokens, so such rows are only for training. `edge` is the frame's tag."""
        rows = TokenRows(self.frame(1), label_per_token=True)
        room, before = self.max_length - rows.frame.size, rows.frame.start_of(0, [()])
        pieces, numbers, unknown = self._pieces(examples), self.label_numbers, Counter[str]()

        def add(ids: list[int], labels: list[int]) -> None:
            rows.add([ids], [edge] * before + labels + [edge] * (rows.frame.size - before))

        for example in examples:
            ids, labels, first = list[int](), list[int](), len(rows)
            for place, word in enumerate(example.texts):
                number = numbers.find(example.label[place], example.class_names) if example.label else 0
                if number is None:
                    if self.reading.is_training:
                        raise numbers.refusal(example, example.label[place], self.reading, "tag")
                    unknown[numbers.name_of(example.label[place], example.class_names)] += 1
                own = pieces[word][:room]
                if len(ids) + len(own) > room:
                    add(ids, labels)
                    ids, labels = [], []
                ids += own
                labels += [number or 0] + [(number or 0) if every_piece else -1] * (len(own) - 1)
            add(ids, labels)
            rows.end_example(len(rows) > first + 1)
        if unknown:
            rows.has_loss = False
            logger.warning(
                f"The model lacks these tags, so their words count as wrong: {listed_counts(unknown)}. Its own are "
                f"{', '.join(self.head.labels)}."
            )
        return rows

    def _pieces(self, examples: Sequence[Example]) -> dict[str, list[int]]:
        """Each word's ids, as they are after a space. A word that has none is an unknown token."""
        tokenizer, words = self.tokenizer, list({word: None for one in examples for word in one.texts})
        space = "" if tokenizer.encode("a a") == tokenizer.encode("a") * 2 else " "
        encoded = tokenizer.encode_batch(space + word for word in words)
        return {word: ids or [tokenizer.unk_id or 0] for word, ids in zip(words, encoded, strict=True)}

    def reduce(self, logits: np.ndarray) -> np.ndarray:
        return logits.argmax(1)

    def predictions(
        self, examples: Sequence[Example], rows: TokenRows, outputs: Sequence[np.ndarray]
    ) -> list[Prediction]:
        labels, numbers, found = self.head.labels, self.label_numbers, []
        for example, first, stop in zip(examples, rows.first_rows, rows.first_rows[1:], strict=False):
            tags = [labels[number] for own in outputs[first:stop] for number in own]
            text = " ".join(example.texts) if example.id is None else example.id
            row: Prediction = {"input": text, "pred": tags, "tokens": list(example.texts)}
            if example.label is not None:
                named = (numbers.name_of(tag, example.class_names) for tag in example.label)
                row["label"] = [tag if (n := numbers.find(tag)) is None else labels[n] for tag in named]
            elif self.has_entities:
                row["entities"] = _entities(text, example.texts, tags)
            found.append(row)
        return found

    @property
    def has_entities(self) -> bool:
        return all(map(is_entity_tag, self.head.labels))

    def judge(self, examples: Sequence[Example], metric: MetricConfig | None) -> Judge:
        known = ["accuracy", "f1", *["entity_f1"] * self.has_entities]
        if metric and (metric.name not in known or metric != MetricConfig(name=metric.name)):
            raise self.refuse_metric(metric, known)
        if not self.has_entities:
            return Judge(["accuracy", "f1"], _word_scores, "--metric f1 --average macro --labels-are-strings")
        numbers = self.label_numbers
        for example in examples:
            named = (numbers.name_of(tag, example.class_names) for tag in example.label)
            if odd := [tag for tag in named if numbers.find(tag) is None and not is_entity_tag(tag)]:
                raise numbers.refusal(example, odd[0], self.reading, "tag")
        return Judge(["f1", "precision", "recall", "accuracy"], _entity_scores, "--metric entity_f1")


def _listed(cell: Any, place: str) -> list[Any]:
    """Reads a list, a text that spells one, or a text with spaces between its entries."""
    value = read_cell(cell, place)
    if isinstance(value, list) and (
        value is cell or not any(isinstance(entry, list | dict) for entry in value)
    ):
        return value
    return [] if cell is None else str(cell).split()


def _example(place: str, words: Sequence[Any], tags: Sequence[Any] | None = None) -> Example:
    example = Example(place, tuple("" if word is None else str(word) for word in words))
    if tags is None:
        return example
    if len(words) != len(tags):
        raise example.refusal(
            f"there are {len(words):,} words and {len(tags):,} tags. Give each word one tag."
        )
    names = tuple(map(label_name, tags))
    if "" in names:
        raise example.refusal(f"the tag of the word {example.texts[names.index('')]!r} is empty. Fill it in.")
    return example._replace(label=names)


def _entities(text: str, words: Sequence[str], tags: Sequence[str]) -> list[dict[str, Any]]:
    starts, end = [], 0
    for word in words:
        starts.append(text.index(word, end))
        end = starts[-1] + len(word)
    spans = (
        (kind, starts[first], starts[last] + len(words[last])) for kind, first, last in find_entities(tags)
    )
    return [{"text": text[start:end], "type": kind, "start": start, "end": end} for kind, start, end in spans]


def _accuracy(rows: Sequence[Prediction]) -> float:
    hits = [one == other for row in rows for one, other in zip(row["pred"], row["label"], strict=True)]
    return sum(hits) / len(hits)


def _entity_scores(rows: Sequence[Prediction]) -> dict[str, float]:
    found = Scorer("entity_f1").score([row["pred"] for row in rows], [row["label"] for row in rows])
    scores = {"f1": found["entity_f1"], "precision": found["precision"], "recall": found["recall"]}
    return scores | {"accuracy": _accuracy(rows), "entities": found["entities"]}


def _word_scores(rows: Sequence[Prediction]) -> dict[str, float]:
    predicted, wanted = ([tag for row in rows for tag in row[key]] for key in ("pred", "label"))
    numbers = {tag: str(number) for number, tag in enumerate(sorted({*predicted, *wanted}))}
    if len(numbers) == 1:
        return {"accuracy": 1.0, "f1": 1.0}
    scorer = Scorer("f1", average="macro", num_classes=len(numbers))
    found = scorer.score([numbers[tag] for tag in predicted], [numbers[tag] for tag in wanted])
    return {"accuracy": _accuracy(rows), "f1": found["f1"]}
