import numpy as np

from megalith.indexed_data import read_lines
from megalith.train.interfaces.offer import Match, Offer
from megalith.train.interfaces.test_job import TestJob, TestResult
from tests.train.word_count.data import Lines


class WordCountTest(TestJob):
    @classmethod
    def offer(cls, model, request):
        """Classification offers to score any regression head too, so this match must be the closer one."""
        return (
            Offer(Match.UNIQUE, "a word counter", ["also", "predictions"])
            if "counts" in model.identity
            else None
        )

    def __init__(self, model, request):
        files = [*request.files, *request.options.get("also", ())]
        self._lines = Lines([line for file in files for line in read_lines(file)], model.tokenizer)

    def run(self, runner):
        errors = self._lines.guesses(runner) - self._lines.counts
        return TestResult({"squared_error": float(np.mean(errors**2)), "total": len(errors)})
