"""SQuAD exact match and F1, and plain string match."""

import math
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from megalith.eval._errors import EvalError
from megalith.eval._metric import Metric
from megalith.eval._normalize import NORMALIZERS, has_unspaced_script

SQUAD_VERSIONS = ("2.0", "1.1")

# Shares of Chinese or Japanese answers beyond which a normaliser is probably the wrong one. Numbers and
# Latin names are common answers in those languages too, so neither is near a half.
_TOO_MANY_FOR_WORDS = 0.2
_TOO_FEW_FOR_CHARACTERS = 0.1


class SquadOutcome(NamedTuple):
    exact: bool
    f1: float
    answerable: bool
    unspaced: bool  # The answer is Chinese or Japanese.
    lost_to_composition: bool  # It would score more if both sides encoded their accents alike.


def _overlap(left: list[str], right: list[str]) -> int:
    """The size of the multiset intersection."""
    distinct = set(left)
    if len(distinct) == len(left):
        return len(distinct.intersection(right))
    return (Counter(left) & Counter(right)).total()


def _means(tally: Mapping[SquadOutcome, int], names: Sequence[str]) -> dict[str, float]:
    """Exact match, F1 and the number of examples, under those three names."""
    total = sum(tally.values())
    if not total:
        return {}
    exact = sum(count for outcome, count in tally.items() if outcome.exact)
    f1 = math.fsum(outcome.f1 * count for outcome, count in tally.items())
    return dict(zip(names, (100 * exact / total, 100 * f1 / total, total), strict=True))


class Squad(Metric[SquadOutcome]):
    keys = ("exact_match", "f1")

    def __init__(self, language: str, squad_version: str) -> None:
        self._language = language
        self._version = squad_version
        self._normalizer = NORMALIZERS[language]

    def outcome(self, prediction: str | None, references: Sequence[str]) -> SquadOutcome:
        if not references and self._version == "1.1":
            raise EvalError("there is no answer, which SQuAD 1.1's rules do not allow; score it by 2.0's")
        exact, f1 = (False, 0.0) if prediction is None else self._best(prediction, references)
        answerable = any(references)
        lost = False
        if prediction and not exact and not prediction.isascii():
            composed, *answers = (unicodedata.normalize("NFC", text) for text in (prediction, *references))
            changed = composed != prediction or answers != list(references)
            lost = changed and self._best(composed, answers)[1] > f1
        return SquadOutcome(exact, f1, answerable, answerable and has_unspaced_script(references[0]), lost)

    def _best(self, prediction: str, references: Sequence[str]) -> tuple[bool, float]:
        tokens = self._normalizer.tokens
        predicted = tokens(prediction)
        if not predicted:
            if self._version == "1.1":
                return not all(map(tokens, references)), 0.0
            # Version 2.0 drops answers that normalise to nothing, and expects nothing if none is left.
            right = not any(map(tokens, references))
            return right, float(right)
        if prediction in references:
            return True, 1.0
        best = 0.0
        for answer in map(tokens, set(references)):
            if answer == predicted:
                return True, 1.0
            best = max(best, 2 * _overlap(predicted, answer) / (len(predicted) + len(answer)))
        return False, best

    def summarize(self, tally: Mapping[SquadOutcome, int]) -> dict[str, float]:
        scores = _means(tally, (*self.keys, "total"))
        if self._version == "2.0":
            for group, answerable in (("HasAns", True), ("NoAns", False)):
                part = {
                    outcome: count for outcome, count in tally.items() if outcome.answerable == answerable
                }
                scores |= _means(part, (f"{group}_exact", f"{group}_f1", f"{group}_total"))
        return scores

    def example_scores(self, outcome: SquadOutcome) -> dict[str, float]:
        return {"exact_match": 100.0 * outcome.exact, "f1": 100 * outcome.f1}

    def error(self, outcome: SquadOutcome) -> float:
        return 2 - outcome.exact - outcome.f1

    def settings(self) -> dict[str, str]:
        return {
            "squad_version": self._version,
            "language": self._language,
            "normalizer": self._normalizer.description,
        }

    def warnings(self, tally: Mapping[SquadOutcome, int]) -> list[str]:
        answers = sum(count for outcome, count in tally.items() if outcome.answerable)
        if not answers:
            return ["every label is empty, so all questions count as unanswerable."]
        found = []
        share = sum(count for outcome, count in tally.items() if outcome.unspaced) / answers
        script = f"{share:.0%} of the answers are Chinese or Japanese, but language {self._language} compares"
        if self._normalizer.by_character and share < _TOO_FEW_FOR_CHARACTERS:
            found.append(f"{script} by character and keeps articles. For English, set the language to en.")
        if not self._normalizer.by_character and share > _TOO_MANY_FOR_WORDS:
            found.append(f"{script} whole words, so F1 comes out too low. Set the language to zh or ja.")
        if affected := sum(count for outcome, count in tally.items() if outcome.lost_to_composition):
            found.append(
                f"{affected:,} predictions lose points because their accents are encoded differently from "
                "the answer's. Convert both to Unicode NFC."
            )
        return found


class StringMatch(Metric[bool]):
    keys = ("exact_string_match",)

    def outcome(self, prediction: str | None, references: Sequence[str]) -> bool:
        return prediction in (references or ("",))

    def summarize(self, tally: Mapping[bool, int]) -> dict[str, float]:
        total = sum(tally.values())
        return {"exact_string_match": tally.get(True, 0) / total, "total": total}

    def example_scores(self, outcome: bool) -> dict[str, float]:
        return {"exact_string_match": float(outcome)}

    def error(self, outcome: bool) -> float:
        return 1 - outcome
