"""Trains a head that tags words."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from megalith.eval import is_entity_tag
from megalith.models import HeadConfig
from megalith.train.errors import TrainError
from megalith.train.tasks.labelled.examples import Example
from megalith.train.tasks.labelled.label_index import list_counts, refuse_similar_labels
from megalith.train.tasks.labelled.summary import stored_labels
from megalith.train.tasks.labelled.task import LabelledTask
from megalith.train.tasks.labelled.token_rows import NO_LABEL, TokenRows
from megalith.train.tasks.tagging.processor import TaggingProcessor
from megalith.train.tasks.tagging.settings import TaggingData

logger = logging.getLogger("megalith.train")

# With no more sentences than this, it may be chance that each is one word.
_FEW_SENTENCES = 10


class TaggingTask(LabelledTask):
    """Trains token classification. The loss is the cross-entropy of each token that has a tag."""

    processor_class = TaggingProcessor
    row_count_fields = ("data.max_length",)
    training_row_fields: ClassVar[set[str]] = {"every_piece", "edge_tag"}
    processor: TaggingProcessor

    def choose_head(self, existing: HeadConfig | None) -> tuple[str, Sequence[str]]:
        """Returns the tags that the settings list; or the model's own, if it has all; or else those of the files."""
        self._warn_of_lone_words()
        if self._settings.labels:
            return "tagging", self._settings.labels
        if existing and self.can_keep(existing, "tagging", self.labels):
            return "tagging", existing.labels
        return "tagging", self._find_tags()

    def training_rows(self, examples: Sequence[Example]) -> TokenRows:
        """Returns the rows, with the further tags that `data.every_piece` and `data.edge_tag` ask for."""
        data = self._settings
        edge_tag = NO_LABEL if data.edge_tag is None else self.processor.label_index.find(data.edge_tag)
        if edge_tag is None:
            tags = ", ".join(self.processor.head.labels)
            raise TrainError(f"`data.edge_tag` is {data.edge_tag}, which is no tag; use one of {tags}.")
        return self.processor.encode(examples, every_piece=data.every_piece, edge_tag=edge_tag)

    def describe_labels(self) -> Iterator[str]:
        """Yields the count of each tag, and what f1 means if the tags mark no entities."""
        yield f"{len(self.processor.head.labels):,} tags: {list_counts(self.label_counts())}"
        if not self.processor.has_entities:
            yield "They are not of the form O, B-TYPE and I-TYPE, so f1 is the macro F1 of words."

    def describe_sample(self, sample: Mapping[str, Any]) -> Iterator[str]:
        """Yields the row's tokens, with the tag of each that is trained."""
        tokens = self.processor.tokenizer.readable_tokens(sample["tokens"][: sample["lengths"]].tolist())
        tags = self.processor.head.labels
        yield " ".join(
            token if tag == NO_LABEL else f"⟦{token}/{tags[tag]}⟧"
            for token, tag in zip(tokens, sample["labels"], strict=False)
        )

    @property
    def _settings(self) -> TaggingData:
        assert isinstance(self.config.data, TaggingData)
        return self.config.data

    def _warn_of_lone_words(self) -> None:
        """Warns if every example is a single word, which suggests that the sentences were split wrongly."""
        sentences = sum(summary.rows for summary in self.summaries)
        if sentences > _FEW_SENTENCES and all(summary.most_texts == 1 for summary in self.summaries):
            logger.warning(
                f"Each example of {self._settings.train.files[0]} is one word, which the model sees with no context. "
                "Give a sentence in each row, or CoNLL with a blank line after each sentence."
            )

    def _find_tags(self) -> list[str]:
        """Returns the training files' tags in order: O first, and then those of each entity type together."""
        tags, files = {seen.name for seen in self.labels}, ", ".join(self._settings.train.files)
        if untagged := [seen for seen in self.labels if seen.name in ("-1", "-100")]:
            raise untagged[0].first.error(
                f"the tag {untagged[0].name} usually says that a word has none. Give it one, such as O; or, if it is a "
                "tag, list all tags in `data.labels`."
            )
        if (stored := stored_labels(self.summaries)) and tags <= set(stored):
            return stored
        if len(tags) < 2:
            raise TrainError(
                f"{files}: every tag is {min(tags)!r}. Name another column in `data.columns.tags`."
            )
        if all(tag.isdecimal() for tag in tags):
            logger.warning(
                f"The tags of {files} are numbers. To score entities, give their names in `data.labels`."
            )
            return sorted(tags, key=int)
        refuse_similar_labels((seen.first._replace(label=seen.name) for seen in self.labels), "tag")
        not_entities = [seen for seen in self.labels if not is_entity_tag(seen.name)]
        if not not_entities:
            return sorted(tags, key=lambda tag: (tag != "O", tag[2:], tag))
        # One typing error would otherwise turn the score of entities into one of words.
        if "O" in tags and any(tag.startswith(("B-", "B_")) for tag in tags):
            raise not_entities[0].first.error(
                f"the tag {not_entities[0].name!r} is not O, B-TYPE or I-TYPE, as the others are. Correct "
                "it, or list all tags in `data.labels`."
            )
        return sorted(tags, key=lambda tag: (tag != "O", tag))
