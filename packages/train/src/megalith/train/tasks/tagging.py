"""Training a head that tags words."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from megalith.models import HeadConfig
from megalith.train.errors import TrainError
from megalith.train.heads.examples import Example, LabelNumbers, refuse_twins
from megalith.train.heads.labelling import listed_counts
from megalith.train.heads.rows import TokenRows
from megalith.train.heads.tags import ENTITY_TAG, Tags
from megalith.train.settings.labelled import TaggingData
from megalith.train.tasks.labelled import LabelledTask

logger = logging.getLogger("megalith.train")

_FEW = 10


class TaggingTask(LabelledTask):
    labelling_class = Tags
    labelling: Tags

    def find_head(self, examples: Sequence[Example], earlier: HeadConfig | None) -> tuple[str, Sequence[str]]:
        data, tags = self.config.data, {tag for example in examples for tag in example.label}
        assert isinstance(data, TaggingData)
        if len(examples) > _FEW and all(len(example.texts) == 1 for example in examples):
            logger.warning(
                f"Each example of {data.train.files[0]} is one word, which the model sees with no context. Give a "
                "sentence in each row, or CoNLL with a blank line after each sentence."
            )
        if data.labels:
            return "tagging", data.labels
        if earlier and earlier.kind == "tagging" and tags <= set(earlier.labels):
            return "tagging", earlier.labels
        files = ", ".join(data.train.files)
        if len(tags) < 2:
            raise TrainError(
                f"{files}: every tag is {min(tags)!r}. Name another column in `data.columns.tags`."
            )
        if all(tag.isdecimal() for tag in tags):
            logger.warning(
                f"The tags of {files} are numbers. To score entities, give their names in `data.labels`."
            )
            return "tagging", sorted(tags, key=int)
        refuse_twins(((example, tag) for example in examples for tag in example.label), "tag")
        # One slip would otherwise turn the score of entities into one of words.
        odd = {tag for tag in tags if not ENTITY_TAG.fullmatch(tag)}
        if odd and "O" in tags and any(tag.startswith("B-") for tag in tags):
            example = next(one for one in examples if odd & set(one.label))
            raise example.refusal(
                f"the tag {min(odd & set(example.label))!r} is not O, B-TYPE or I-TYPE, as the others are. Correct "
                "it, or list all tags in `data.labels`."
            )
        return "tagging", sorted(tags, key=lambda tag: (tag != "O", tag[2:] if not odd else "", tag))

    def training_rows(self, examples: Sequence[Example]) -> TokenRows:
        data, labels = self.config.data, self.labelling.head.labels
        assert isinstance(data, TaggingData)
        edge = -1 if data.edge_tag is None else LabelNumbers(labels).find(data.edge_tag)
        if edge is None:
            raise TrainError(
                f"`data.edge_tag` is {data.edge_tag}, which is no tag; use one of {', '.join(labels)}."
            )
        return self.labelling.encode(examples, data.every_piece, edge)

    def describe_labels(self, examples: Sequence[Example]) -> Iterator[str]:
        labels, numbers = self.labelling.head.labels, LabelNumbers(self.labelling.head.labels)
        counts = Counter(labels[numbers.find(tag) or 0] for example in examples for tag in example.label)
        yield f"{len(labels):,} tags: {listed_counts(dict.fromkeys(labels, 0) | counts)}"
        if not self.labelling.has_entities:
            yield "They are not of the form O, B-TYPE and I-TYPE, so f1 is the macro F1 of words."

    def describe_sample(self, sample: Mapping[str, Any]) -> Iterator[str]:
        tokens = self.labelling.tokenizer.readable_tokens(sample["tokens"][: sample["lengths"]].tolist())
        pairs = zip(tokens, sample["labels"], strict=False)
        yield " ".join(
            token if tag < 0 else f"⟦{token}/{self.labelling.head.labels[tag]}⟧" for token, tag in pairs
        )
