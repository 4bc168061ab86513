"""Tokenizes sentences for a tagging head, and turns its logits into a tag for each word."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from megalith.eval import find_entities, is_entity_tag
from megalith.train.config.scoring import MetricConfig
from megalith.train.errors import TrainError
from megalith.train.interfaces.predict_job import Prediction
from megalith.train.tasks.labelled.examples import Example, ExampleFile
from megalith.train.tasks.labelled.label_index import list_counts
from megalith.train.tasks.labelled.processor import HeadMetrics, Processor
from megalith.train.tasks.labelled.token_rows import NO_LABEL, LabelLayout, TokenRows
from megalith.train.tasks.tagging.data import open_tagged_file, untagged_examples
from megalith.train.tasks.tagging.metrics import tagging_metrics

logger = logging.getLogger("megalith.train")


class TaggingProcessor(Processor):
    """Puts each word's tag on its first token. A long sentence takes several rows, and is split between words."""

    head_kinds = ("tagging",)
    roles = ("tokens", "tags")
    long_examples_are = "tagged in several rows"

    @property
    def label_layout(self) -> LabelLayout:
        """Returns a tag's number for each token."""
        return LabelLayout(is_per_token=True)

    @property
    def has_entities(self) -> bool:
        """Returns whether the head's tags mark entities, as O, B-PER and I-PER do."""
        return all(map(is_entity_tag, self.head.labels))

    def open_file(self, file: str, targets: str | None, labelled: bool) -> ExampleFile:
        """Opens a CoNLL file, a table, two parallel files or, if no tags are needed, a file of lines."""
        return open_tagged_file(file, targets, self.form, labelled=labelled, is_tag=self._is_tag)

    def examples_of(self, inputs: Sequence[str | Sequence[str]]) -> list[Example]:
        """Returns an example for each list of words, or each text, which is split at spaces and around punctuation."""
        return untagged_examples(inputs)

    def labels_of(self, example: Example) -> Iterable[str]:
        """Returns the tags of the example's words."""
        return example.label

    def encode(
        self, examples: Sequence[Example], *, every_piece: bool = False, edge_tag: int = NO_LABEL
    ) -> TokenRows:
        """Returns the examples' rows.

        With `every_piece` all of a word's tokens have its tag, and with `edge_tag` the special tokens have that one.
        Such rows are only for training, since `predictions` expects one labelled token for each word.
        """
        rows = TokenRows(self.template(1), self.label_layout)
        room = self.max_length - rows.template.size
        before = [edge_tag] * rows.template.start_of(0, [()])
        after = [edge_tag] * (rows.template.size - len(before))
        ids_by_word, unknown_tags = self._tokenize_words(examples), Counter[str]()
        for example in examples:
            first_row = len(rows)
            ids: list[int] = []
            labels: list[int] = []
            for word, tag in zip(example.texts, self._tag_numbers(example, unknown_tags), strict=True):
                pieces = ids_by_word[word][:room]
                if len(ids) + len(pieces) > room:
                    rows.add_row([ids], before + labels + after)
                    ids, labels = [], []
                ids += pieces
                labels += [tag] + [tag if every_piece else NO_LABEL] * (len(pieces) - 1)
            rows.add_row([ids], before + labels + after)
            rows.end_example(is_long=len(rows) > first_row + 1)
        if unknown_tags:
            rows.has_loss = False
            logger.warning(
                f"The model lacks these tags, so their words count as wrong: {list_counts(unknown_tags)}. Its own are "
                f"{', '.join(self.head.labels)}."
            )
        return rows

    def reduce(self, logits: np.ndarray) -> np.ndarray:
        """Returns the likeliest tag of each labelled token."""
        return logits.argmax(1)

    def predictions(
        self, examples: Sequence[Example], rows: TokenRows, outputs: Sequence[np.ndarray]
    ) -> list[Prediction]:
        """Returns each sentence's words and tags, with its true tags, or else with the entities that were found."""
        labels, has_entities, predictions = self.head.labels, self.has_entities, []
        for number, example in enumerate(examples):
            tags = [labels[tag] for output in outputs[rows.rows_of(number)] for tag in output]
            text = " ".join(example.texts) if example.id is None else example.id
            row: Prediction = {"input": text, "pred": tags, "tokens": list(example.texts)}
            if example.label is not None:
                row["label"] = self._true_tags(example)
            elif has_entities:
                row["entities"] = _entities(text, example.texts, tags)
            predictions.append(row)
        return predictions

    def metrics(self, examples: Sequence[Example], metric: MetricConfig | None) -> HeadMetrics:
        """Returns the scores of entities or of words. For entities, it raises for a true tag that cannot mark one."""
        metrics = tagging_metrics(self.has_entities, metric)
        if self.has_entities:
            for example in examples:
                if odd := [tag for tag in self._true_tags(example) if not is_entity_tag(tag)]:
                    raise self._unknown_tag_error(example, odd[0])
        return metrics

    def _is_tag(self, text: str) -> bool:
        return is_entity_tag(text) or text in self.head.labels

    def _tokenize_words(self, examples: Sequence[Example]) -> dict[str, list[int]]:
        """Returns each word's ids, as they are after a space. A word that gives none is the unknown token."""
        tokenizer = self.tokenizer
        words = list(dict.fromkeys(word for example in examples for word in example.texts))
        ignores_spaces = tokenizer.encode("a a") == tokenizer.encode("a") * 2
        encoded = tokenizer.encode_batch(word if ignores_spaces else f" {word}" for word in words)
        return {word: ids or [tokenizer.unk_id or 0] for word, ids in zip(words, encoded, strict=True)}

    def _tag_numbers(self, example: Example, unknown_tags: Counter[str]) -> list[int]:
        """Returns the number of each word's tag. Outside training, a tag that the head lacks is counted and gets 0."""
        if not example.label:
            return [0] * len(example.texts)
        index, numbers = self.label_index, []
        for tag in example.label:
            number = index.find(tag, example.class_names)
            if number is None and self.form.is_training:
                raise self._unknown_tag_error(example, tag)
            if number is None:
                unknown_tags[index.name_of(tag, example.class_names)] += 1
            numbers.append(number or 0)
        return numbers

    def _true_tags(self, example: Example) -> list[str]:
        """Returns the example's tags as the head spells them. One that the head lacks keeps the file's spelling."""
        index, labels = self.label_index, self.head.labels
        names = (index.name_of(tag, example.class_names) for tag in example.label)
        return [name if (number := index.find(name)) is None else labels[number] for name in names]

    def _unknown_tag_error(self, example: Example, tag: str) -> TrainError:
        return self.label_index.unknown_label_error(
            example, tag, noun="tag", is_training=self.form.is_training
        )


def _entities(text: str, words: Sequence[str], tags: Sequence[str]) -> list[dict[str, Any]]:
    """Returns each entity that the tags mark, with its type and its characters in the text."""
    starts, ends = [], [0]
    for word in words:
        starts.append(text.index(word, ends[-1]))
        ends.append(starts[-1] + len(word))
    spans = [(kind, starts[first], ends[last + 1]) for kind, first, last in find_entities(tags)]
    return [{"text": text[start:end], "type": kind, "start": start, "end": end} for kind, start, end in spans]
