"""Scores a model that has a task's head."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from megalith.train.heads.spans import abstaining_if_needed
from megalith.train.inference.opening import OpenedModel
from megalith.train.inference.running import Running
from megalith.train.settings.scoring import MetricConfig
from megalith.train.testing.trial import Outcome, Request, Trial

logger = logging.getLogger("megalith.train")

_OPTIONS = {
    "classification": ("average", "positive_class"),
    "regression": (),
    "tagging": ("references",),
    "spans": ("language", "stride", "no_answer_threshold"),
}
_USUAL_METRICS = {"classification": "f1", "spans": "squad"}


class HeadTrial(Trial):
    def __init__(self, model: OpenedModel, files: Sequence[str], request: Request) -> None:
        names = ("columns", "header", "max_length", "stride", "no_answer_threshold")
        labelling = model.labelling(**{name: getattr(request, name) for name in names})
        kind = labelling.head.kind
        allowed = ("header", "metric", "predictions", "max_length", *_OPTIONS[kind])
        request.allow(f"a {kind} model", allowed, labelling.roles)
        self._examples = examples = [row for one in request.sets(files) for row in labelling.read(*one).rows]
        if (
            kind == "spans" and labelling.reading.learnt is None
        ):  # Only the questions tell what it has learnt.
            labelling = replace(labelling, reading=abstaining_if_needed(labelling.reading, examples))
        settings = {name: getattr(request, name) for name in ("average", "positive_class", "language")}
        metric = None
        if request.metric or any(settings.values()):
            usual = "binary_f1" if request.positive_class else _USUAL_METRICS.get(kind, "")
            metric = MetricConfig(name=request.metric or usual, **settings)
        self._labelling, self._judge = labelling, labelling.judge(examples, metric)
        self._rows, self.eval_options = labelling.encode(examples), self._judge.eval_options
        if self._rows.long and labelling.loses_text:
            logger.warning(f"{labelling.describe_long(', '.join(files), self._rows)}.")

    def run(self, running: Running) -> Outcome:
        logits, loss = running.head_logits(self._rows)
        predictions = self._labelling.predictions(self._examples, self._rows, logits)
        scores = self._judge.score(predictions) | ({"loss": loss} if self._rows.has_loss else {})
        return Outcome(scores | {"total": len(predictions)}, predictions)
