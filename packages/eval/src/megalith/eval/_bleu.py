"""Corpus-level BLEU and chrF, with sacrebleu's default settings.

An outcome holds sacrebleu's counts for one example, so a resample needs no text. Only two underscored methods
give those counts and score their sum; sacrebleu's own significance tests use the same two.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from megalith.eval._errors import library
from megalith.eval._metric import Metric, some_references
from megalith.eval._normalize import is_unspaced


class CountsOutcome(NamedTuple):
    counts: tuple[int, ...]
    references: int
    unspaced: bool


class SacreBleu(Metric[CountsOutcome]):
    def __init__(self, name: str) -> None:
        self.keys = (name,)
        self._is_bleu = name == "bleu"

    @cached_property
    def _corpus(self) -> Any:
        sacrebleu = library("sacrebleu", "sacrebleu")
        return sacrebleu.BLEU() if self._is_bleu else sacrebleu.CHRF()

    @cached_property
    def _sentence(self) -> Any:
        # Without the effective order, a right answer of three words would score 0.
        return type(self._corpus)(effective_order=True) if self._is_bleu else self._corpus

    def outcome(self, prediction: str | None, references: Sequence[str]) -> CountsOutcome:
        streams = [[text] for text in some_references(references)]
        (counts,) = self._corpus._extract_corpus_statistics([prediction or ""], streams)
        return CountsOutcome(tuple(counts), len(references), is_unspaced(references[0]))

    def summarize(self, tally: Mapping[CountsOutcome, int]) -> dict[str, float]:
        import numpy as np

        sums = np.array(list(tally.values())) @ np.array([outcome.counts for outcome in tally])
        return {self.keys[0]: _score(self._corpus, sums.tolist()), "total": sum(tally.values())}

    def example_scores(self, outcome: CountsOutcome) -> dict[str, float]:
        return {self.keys[0]: _score(self._sentence, outcome.counts)}

    def error(self, outcome: CountsOutcome) -> float:
        return round(100 - _score(self._sentence, outcome.counts), 9)

    def settings(self, tally: Mapping[CountsOutcome, int]) -> dict[str, str]:
        numbers = {outcome.references for outcome in tally}
        self._corpus.num_refs = numbers.pop() if len(numbers) == 1 else -1  # It saw one example at a time.
        return {"signature": str(self._corpus.get_signature())}

    def warnings(self, tally: Mapping[CountsOutcome, int]) -> list[str]:
        unspaced = sum(count for outcome, count in tally.items() if outcome.unspaced)
        if not self._is_bleu or not unspaced:
            return []
        return [
            f"{unspaced:,} of {sum(tally.values()):,} references are in a script without spaces, but BLEU "
            "compares whole words. The metric chrf suits them."
        ]


def _score(scorer: Any, counts: Sequence[int]) -> float:
    return min(float(scorer._compute_score_from_stats(list(counts)).score), 100.0)  # Rounding can pass 100.
