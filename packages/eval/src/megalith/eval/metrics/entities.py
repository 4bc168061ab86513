"""Precision, recall and F1 of the entities in tag sequences, by the rules of seqeval's default mode."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from megalith.eval.errors import EvalError, UnusablePrediction, quote
from megalith.eval.metrics.answer_lists import answers_in
from megalith.eval.metrics.base import ClassCounts, Metric

_TAG = re.compile(r"O|[BIMESLUW]([-_].+)?")
_TAG_FIX = "write O, or B, I, M, E or S and the type, such as B-PER"


class EntityOutcome(NamedTuple):
    """The types of a sentence's right, predicted and wanted entities, and whether its prediction is missing."""

    hits: tuple[str, ...]
    predicted: tuple[str, ...]
    wanted: tuple[str, ...]
    unknown: bool


def split_tags(text: str) -> Sequence[str]:
    """Returns the tags of a text, which separates them by spaces or spells a list."""
    listed = answers_in(text)
    return list(map(str, listed)) if isinstance(listed, list) else text.split()


def join_tags(tags: Iterable[object]) -> str:
    """Returns a text from which `split_tags` gives these tags back."""
    texts = list(map(str, tags))
    joined = " ".join(texts)
    return joined if joined.split() == texts else json.dumps(texts)


def is_entity_tag(tag: str) -> bool:
    """Returns whether a tag is O, or says where a word stands in an entity, as B-PER and M_ORG do."""
    return _TAG.fullmatch(tag) is not None


def find_entities(tags: Sequence[str]) -> list[tuple[str, int, int]]:
    """Returns the type, the first position and the last position of each entity in a sequence of tags.

    The prefix M counts as I, L as E, and U and W as S.
    """
    found: list[tuple[str, int, int]] = []
    open_type = None
    for position, tag in enumerate(tags):
        prefix, kind = tag[:1], tag[2:]
        if prefix in "IMEL" and kind == open_type:
            found[-1] = (kind, found[-1][1], position)
        elif prefix != "O":
            found.append((kind, position, position))
        open_type = kind if prefix in "BIM" else None
    return found


def _types(entities: Iterable[tuple[str, int, int]]) -> tuple[str, ...]:
    return tuple(sorted(kind for kind, _, _ in entities))


def _first_invalid_tag(tags: Sequence[str]) -> str | None:
    return next((tag for tag in tags if not is_entity_tag(tag)), None)


class EntityF1(Metric[EntityOutcome]):
    """Scores entities. One is right if its words and its type are."""

    keys = ("precision", "recall", "entity_f1")
    reads_text = False
    reads_tags = True

    def outcome(self, prediction: str | None, references: Sequence[str]) -> EntityOutcome:
        """Counts one sentence's entities, and raises for an invalid tag or a wrong number of tags."""
        labels = list(map(str, references))
        if (invalid := _first_invalid_tag(labels)) is not None:
            raise EvalError(f"the label has {quote(invalid)}, which is no tag; {_TAG_FIX}")
        wanted = set(find_entities(labels))
        if prediction is None:
            return EntityOutcome((), (), _types(wanted), unknown=True)
        tags = split_tags(prediction)
        if len(tags) != len(labels):
            raise UnusablePrediction(
                f"the prediction has {len(tags):,} tags but the label has {len(labels):,}; "
                "give both one tag for each word"
            )
        if (invalid := _first_invalid_tag(tags)) is not None:
            raise UnusablePrediction(f"the prediction has {quote(invalid)}, which is no tag; {_TAG_FIX}")
        predicted = set(find_entities(tags))
        return EntityOutcome(_types(predicted & wanted), _types(predicted), _types(wanted), unknown=False)

    def summarize(self, tally: Mapping[EntityOutcome, int]) -> dict[str, float]:
        """Returns precision, recall and F1 over all entities, and the counts behind them."""
        counts = self.class_counts(tally)
        return dict(zip(self.keys, counts.micro(), strict=True)) | {
            "total": sum(tally.values()),
            "entities": counts.wanted.total(),
            "unknown_predictions": sum(times for outcome, times in tally.items() if outcome.unknown),
        }

    def class_counts(self, tally: Mapping[EntityOutcome, int]) -> ClassCounts:
        """Counts the entities of each type."""
        counts = ClassCounts()
        for outcome, times in tally.items():
            counts.add(outcome.hits, outcome.predicted, outcome.wanted, times)
        return counts

    def example_scores(self, outcome: EntityOutcome) -> dict[str, float]:
        """Returns how many entities were found, missed and made up."""
        return {
            "found": float(len(outcome.hits)),
            "missed": float(len(outcome.wanted) - len(outcome.hits)),
            "spurious": float(len(outcome.predicted) - len(outcome.hits)),
        }

    def error(self, outcome: EntityOutcome) -> float:
        """Returns the number of entities that were missed or made up."""
        return len(outcome.predicted) + len(outcome.wanted) - 2 * len(outcome.hits)

    def warnings(self, tally: Mapping[EntityOutcome, int]) -> list[str]:
        """Returns a warning if the labels have no entity."""
        if any(outcome.wanted for outcome in tally):
            return []
        return ["the labels have no entity, so F1 is 0 for any predictions."]
