"""Corpus-level BLEU and chrF, with sacrebleu's default settings. BLEU splits scripts without spaces by character.

An outcome holds sacrebleu's counts for one example, so a resample needs no text. Only two underscored methods
give those counts and score their sum; sacrebleu's own significance tests use the same two.
"""

import copy
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from megalith.eval.errors import import_library
from megalith.eval.metrics.base import Metric, require_references
from megalith.eval.metrics.normalization import is_unspaced

_BY_WORD = "13a"
_HAN, _KANA = re.compile("[\u3400-\u9fff]"), re.compile("[\u3040-\u30ff]")


class CountsOutcome(NamedTuple):
    """Holds sacrebleu's n-gram counts for one example, and the number of its references."""

    counts: tuple[int, ...]
    references: int


class SacreBleu(Metric[CountsOutcome]):
    """Computes BLEU or chrF over all examples, from 0 to 100."""

    def __init__(self, name: str) -> None:
        self.keys = (name,)
        self._is_bleu = self.needs_all_labels = name == "bleu"
        self._tokenizer, self._scorers = _BY_WORD, dict[tuple[str, bool], Any]()

    def for_labels(self, labels: Iterable[str]) -> Self:
        """Returns the metric with the tokenizer that most references need, since published scores use one for all."""
        chosen, needs = copy.copy(self), Counter(map(_tokenizer_for, labels))
        if self._is_bleu and needs.pop(_BY_WORD, 0) < needs.total():
            chosen._tokenizer = needs.most_common(1)[0][0]
        return chosen

    def outcome(self, prediction: str | None, references: Sequence[str]) -> CountsOutcome:
        """Returns one example's n-gram counts. A missing prediction is an empty text."""
        streams = [[unicodedata.normalize("NFC", text)] for text in require_references(references)]
        # In a file that is mostly split into words, a row in Chinese still gets its own tokenizer.
        is_chosen_by_row = self._is_bleu and self._tokenizer == _BY_WORD
        scorer = self._scorer(_tokenizer_for(references[0]) if is_chosen_by_row else self._tokenizer)
        (counts,) = scorer._extract_corpus_statistics(
            [unicodedata.normalize("NFC", prediction or "")], streams
        )
        return CountsOutcome(tuple(counts), len(references))

    def summarize(self, tally: Mapping[CountsOutcome, int]) -> dict[str, float]:
        """Returns the score of the summed counts, and the number of examples."""
        import numpy as np

        sums = np.array(list(tally.values())) @ np.array([outcome.counts for outcome in tally])
        return {self.keys[0]: _score(self._scorer(), sums.tolist()), "total": sum(tally.values())}

    def example_scores(self, outcome: CountsOutcome) -> dict[str, float]:
        """Returns the sentence-level score."""
        # Without the effective order, a right answer of three words would score 0.
        return {self.keys[0]: _score(self._scorer(effective_order=True), outcome.counts)}

    def error(self, outcome: CountsOutcome) -> float:
        """Returns how far the sentence-level score is below 100."""
        return round(100 - self.example_scores(outcome)[self.keys[0]], 9)

    def settings(self, tally: Mapping[CountsOutcome, int]) -> dict[str, str]:
        """Returns sacrebleu's signature, which people publish with their scores."""
        scorer, numbers = (
            copy.copy(self._scorer(self._tokenizer)),
            {one.references for one in tally},
        )
        scorer.num_refs = numbers.pop() if len(numbers) == 1 else -1  # It saw one example at a time.
        return {"signature": str(scorer.get_signature())}

    def _scorer(self, tokenizer: str = _BY_WORD, effective_order: bool = False) -> Any:
        """Returns sacrebleu's metric with these settings, which is made only once."""
        if (key := (tokenizer, effective_order)) not in self._scorers:
            sacrebleu = import_library("sacrebleu", "sacrebleu")
            bleu = {"tokenize": tokenizer, "effective_order": effective_order}
            self._scorers[key] = sacrebleu.BLEU(**bleu) if self._is_bleu else sacrebleu.CHRF()
        return self._scorers[key]


def _tokenizer_for(text: str) -> str:
    """Returns sacrebleu's name for the tokenizer that suits a reference."""
    if not is_unspaced(text):
        return _BY_WORD
    return "zh" if _HAN.search(text) and not _KANA.search(text) else "char"


def _score(scorer: Any, counts: Sequence[int]) -> float:
    return min(float(scorer._compute_score_from_stats(list(counts)).score), 100.0)  # Rounding can pass 100.
