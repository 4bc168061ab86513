"""SQuAD's exact match and F1."""

import math
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from megalith.eval.errors import EvalError
from megalith.eval.metrics.base import Metric
from megalith.eval.metrics.normalization import CHARACTERS, ENGLISH, NORMALIZERS, Normalizer, is_unspaced

SQUAD_VERSIONS = ("2.0", "1.1")

# Shares of answers in an unspaced script beyond which the language given is probably wrong. Numbers and
# Latin names are common answers in those languages too, so neither is near a half.
_TOO_MANY_FOR_WORDS = 0.2
_TOO_FEW_FOR_CHARACTERS = 0.1
_BY_SCRIPT = "English rules, but characters for scripts without spaces"


class SquadOutcome(NamedTuple):
    """One question's scores, from 0 to 1, and the kind of its answer."""

    exact: bool
    f1: float
    answerable: bool
    unspaced: bool  # The answer has no spaces between its words.


def _overlap(left: list[str], right: list[str]) -> int:
    """Returns the number of tokens that two lists share, counting repeats."""
    distinct = set(left)
    if len(distinct) == len(left):
        return len(distinct.intersection(right))
    return (Counter(left) & Counter(right)).total()


def _means(tally: Mapping[SquadOutcome, int], names: Sequence[str]) -> dict[str, float]:
    """Returns exact match, F1 and the number of examples, under those three names."""
    total = sum(tally.values())
    if not total:
        return {}
    exact = sum(count for outcome, count in tally.items() if outcome.exact)
    f1 = math.fsum(outcome.f1 * count for outcome, count in tally.items())
    return dict(zip(names, (100 * exact / total, 100 * f1 / total, total), strict=True))


class Squad(Metric[SquadOutcome]):
    """Computes exact match and F1 as SQuAD 1.1 or 2.0 does. With no language, a text's script decides its tokens."""

    keys = ("exact_match", "f1")

    def __init__(self, language: str | None, squad_version: str) -> None:
        self._language = language
        self.version = squad_version
        self._normalizer = NORMALIZERS[language] if language else None

    def outcome(self, prediction: str | None, references: Sequence[str]) -> SquadOutcome:
        """Returns the prediction's scores against the best of the references."""
        if not references and self.version == "1.1":
            raise EvalError(
                "there is no answer, which SQuAD 1.1's rules do not allow; set squad_version to 2.0"
            )
        answerable = any(references)
        if prediction is None:
            exact, f1 = False, 0.0
        elif prediction.isascii() and "".join(references).isascii():
            exact, f1 = self._best(self._normalizer or ENGLISH, prediction, references)
        else:
            # An accent may be encoded apart from its letter, and is the same text either way.
            prediction, *references = (
                unicodedata.normalize("NFC", text) for text in (prediction, *references)
            )
            if self._normalizer:
                exact, f1 = self._best(self._normalizer, prediction, references)
            else:
                exact, f1 = self._best_by_script(prediction, references)
        return SquadOutcome(exact, f1, answerable, answerable and is_unspaced(references[0]))

    def _best_by_script(self, prediction: str, references: Sequence[str]) -> tuple[bool, float]:
        """Returns the scores with tokens chosen for each pair of texts, so that no other example matters."""
        if is_unspaced(prediction):
            return self._best(CHARACTERS, prediction, references)
        unspaced = [text for text in references if is_unspaced(text)]
        if not unspaced or not ENGLISH.tokens(prediction):
            return self._best(ENGLISH, prediction, references)
        spaced = [text for text in references if text not in unspaced]
        return max(self._best(CHARACTERS, prediction, unspaced), self._best(ENGLISH, prediction, spaced))

    def _best(self, normalizer: Normalizer, prediction: str, references: Sequence[str]) -> tuple[bool, float]:
        """Returns the exact match and the F1 against the best reference, under one normalizer."""
        tokens = normalizer.tokens
        predicted = tokens(prediction)
        if not predicted:
            if self.version == "1.1":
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
        """Returns the mean scores, from 0 to 100, and under 2.0's rules also those with and without an answer."""
        scores = _means(tally, (*self.keys, "total"))
        if self.version == "2.0":
            for group, answerable in (("HasAns", True), ("NoAns", False)):
                part = {
                    outcome: count for outcome, count in tally.items() if outcome.answerable == answerable
                }
                scores |= _means(part, (f"{group}_exact", f"{group}_f1", f"{group}_total"))
        return scores

    def example_scores(self, outcome: SquadOutcome) -> dict[str, float]:
        """Returns one question's scores, from 0 to 100."""
        return {"exact_match": 100.0 * outcome.exact, "f1": 100 * outcome.f1}

    def error(self, outcome: SquadOutcome) -> float:
        """Returns how far exact match and F1 together are below their best."""
        return 2 - outcome.exact - outcome.f1

    def settings(self, tally: Mapping[SquadOutcome, int]) -> dict[str, str]:
        """Returns SQuAD's version, the language, and how texts are normalised."""
        return {
            "squad_version": self.version,
            "language": self._language or "auto",
            "normalizer": self._normalizer.description if self._normalizer else _BY_SCRIPT,
        }

    def warnings(self, tally: Mapping[SquadOutcome, int]) -> list[str]:
        """Returns a warning if no question has an answer, or if the answers do not look like the given language."""
        answers = sum(count for outcome, count in tally.items() if outcome.answerable)
        if not answers:
            return ["every label is empty, so all questions count as unanswerable."]
        if self._normalizer is None:
            return []
        share = sum(count for outcome, count in tally.items() if outcome.unspaced) / answers
        by_character = self._normalizer.by_character
        if share >= _TOO_FEW_FOR_CHARACTERS if by_character else share <= _TOO_MANY_FOR_WORDS:
            return []
        return [
            f"{share:.0%} of the answers are in a script without spaces, but language {self._language} compares "
            f"{'characters' if by_character else 'whole words'}. Leave out language (--language) to follow "
            "each answer's script."
        ]
