"""NeMo's exact string match."""

from collections.abc import Mapping, Sequence

from megalith.eval.metrics.base import Metric


class StringMatch(Metric[bool]):
    """The share of predictions that equal one of their references."""

    keys = ("exact_string_match",)

    def outcome(self, prediction: str | None, references: Sequence[str]) -> bool:
        """Returns whether the prediction is a reference. With no references, it must be empty."""
        return prediction in (references or ("",))

    def summarize(self, tally: Mapping[bool, int]) -> dict[str, float]:
        """Returns the share of matches, and the number of examples."""
        total = sum(tally.values())
        return {"exact_string_match": tally.get(True, 0) / total, "total": total}

    def example_scores(self, outcome: bool) -> dict[str, float]:
        """Returns 1 for a match, and otherwise 0."""
        return {"exact_string_match": float(outcome)}

    def error(self, outcome: bool) -> float:
        """Returns 0 for a match, and otherwise 1."""
        return 1 - outcome
