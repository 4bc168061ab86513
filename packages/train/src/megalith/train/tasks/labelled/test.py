"""Scores a model that has a task's head."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from megalith.train.config.scoring import MetricConfig
from megalith.train.inference.opening import OpenedModel
from megalith.train.inference.running import Running
from megalith.train.inference.trial import Outcome, Request, Trial
from megalith.train.tasks.labelled.rows import log_notes
from megalith.train.tasks.spans.labelling import abstaining_if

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
        request.allow(f"a {kind} model", allowed, (*labelling.roles, "ignore"))
        self._examples = examples = [row for one in request.sets(files) for row in labelling.read(*one)]
        if (
            kind == "spans" and labelling.reading.learnt is None
        ):  # Only the questions tell what it has learnt.
            labelling = replace(
                labelling, reading=abstaining_if(not all(one.label for one in examples), labelling.reading)
            )
        settings = {name: getattr(request, name) for name in ("average", "positive_class", "language")}
        metric = None
        if request.metric or any(settings.values()):
            usual = "binary_f1" if request.positive_class else _USUAL_METRICS.get(kind, "")
            metric = MetricConfig(name=request.metric or usual, **settings)
        self._labelling, self._judge = labelling, labelling.judge(examples, metric)
        self._rows, self.eval_options = labelling.encode(examples), self._judge.eval_options
        if self._rows.long and labelling.loses_text:
            logger.warning(f"{labelling.describe_long(', '.join(files), self._rows.long, len(examples))}.")
        log_notes(self._rows.notes)

    def run(self, running: Running) -> Outcome:
        outputs, loss = running.head_outputs(self._rows, self._labelling.reduce)
        predictions = self._labelling.predictions(self._examples, self._rows, outputs)
        scores = self._judge.score(predictions) | ({"loss": loss} if self._rows.has_loss else {})
        return Outcome(scores | {"total": len(predictions)}, predictions)
