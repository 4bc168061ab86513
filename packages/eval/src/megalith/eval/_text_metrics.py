"""SQuAD exact match and F1, and plain string match."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from megalith.eval._errors import EvalError
from megalith.eval._metric import Metric
from megalith.eval._normalize import NORMALIZERS, has_unspaced_script

SQUAD_VERSIONS = ("2.0", "1.1")

# Shares of Chinese or Japanese answers beyond which a normaliser is probably the wrong one. Numbers and
# Latin names are common answers in those languages too, so neither is near a half.
_TOO_MANY_FOR_WORDS = 0.2
_TOO_FEW_FOR_CHARACTERS = 0.1

# (exact match, F1, has an answer, that answer is Chinese or Japanese)
SquadOutcome = tuple[bool, float, bool, bool]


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
    exact, f1 = (math.fsum(outcome[i] * count for outcome, count in tally.items()) for i in (0, 1))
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
        return exact, f1, answerable, answerable and has_unspaced_script(references[0])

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
                part = {outcome: count for outcome, count in tally.items() if outcome[2] == answerable}
                scores |= _means(part, (f"{group}_exact", f"{group}_f1", f"{group}_total"))
        return scores

    def example_scores(self, outcome: SquadOutcome) -> dict[str, float]:
        return {"exact_match": 100.0 * outcome[0], "f1": 100 * outcome[1]}

    def error(self, outcome: SquadOutcome) -> float:
        return 2 - outcome[0] - outcome[1]

    def settings(self) -> dict[str, str]:
        return {
            "squad_version": self._version,
            "language": self._language,
            "normalizer": self._normalizer.description,
        }

    def warnings(self, tally: Mapping[SquadOutcome, int]) -> list[str]:
        answers = sum(count for outcome, count in tally.items() if outcome[2])
        if not answers:
            return []
        share = sum(count for outcome, count in tally.items() if outcome[3]) / answers
        found = f"{share:.0%} of the answers are Chinese or Japanese, but language {self._language} compares"
        if self._normalizer.by_character and share < _TOO_FEW_FOR_CHARACTERS:
            return [
                f"{found} such text by character and keeps articles. For English, set the language to en."
            ]
        if not self._normalizer.by_character and share > _TOO_MANY_FOR_WORDS:
            return [f"{found} space-separated words, so F1 comes out too low. Set the language to zh or ja."]
        return []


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
