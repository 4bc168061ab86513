"""Tokenizes questions with windows on their contexts, and turns a span head's logits into answers."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from megalith.train.config.scoring import MetricConfig
from megalith.train.interfaces.predict_job import Prediction
from megalith.train.tasks.labelled.examples import Example, ExampleFile
from megalith.train.tasks.labelled.input_format import InputFormat
from megalith.train.tasks.labelled.processor import HeadMetrics, Processor
from megalith.train.tasks.labelled.special_tokens import TokenTemplate
from megalith.train.tasks.labelled.token_rows import NO_LABEL, LabelLayout, TokenRows, Warnings, add_warning
from megalith.train.tasks.spans.answers import is_at_its_start, locate
from megalith.train.tasks.spans.data import ROLES, open_questions
from megalith.train.tasks.spans.metrics import span_metrics
from megalith.train.tasks.spans.settings import SpanData

UNANSWERED = "unanswered"
"""What a question with no answer counts as among a file's labels."""

_DEFAULT_OVERLAP = 128
_CONTEXTS_AT_ONCE = 16  # The tokenizer pads them to the longest.

_IN_NO_WINDOW = (
    "{count} answer(s) lie whole in no window; the first is in {place}. Raise `data.max_length`, or lower "
    "`data.stride`."
)
_MOVED = (
    "{count} answer(s) are not at their answer_start, so the nearest place that has them is used; the first is in "
    "{place}."
)
_ABSENT = "{count} answer(s) are not in their context; the first is in {place}."


class _Context(NamedTuple):
    """A tokenized context."""

    ids: list[int]
    offsets: np.ndarray
    """[tokens, 2]: the characters at which each token starts and ends."""


class _Window(NamedTuple):
    """The part of a context that one row holds."""

    position: int
    """Where the context's tokens begin in the row."""
    offsets: np.ndarray


class _Span(NamedTuple):
    """A candidate answer: the sum of its start and end logits, and its characters in the context."""

    score: float
    start: int
    end: int


class _WindowRows(TokenRows):
    """Rows that each remember their window."""

    def __init__(self, template: TokenTemplate) -> None:
        super().__init__(template, LabelLayout())
        self.windows: list[_Window] = []


class SpanProcessor(Processor):
    """Gives each question a row for every window on its context. Its labels are the answer's first and last token."""

    head_kinds = ("spans",)
    roles = ROLES
    default_max_length = SpanData.default_max_length
    long_examples_are = "read in several windows"
    needs_table = True

    def open_file(self, file: str, targets: str | None, labelled: bool) -> ExampleFile:
        """Opens SQuAD's JSON, or a table."""
        return open_questions(file, self.form, labelled)

    def labels_of(self, example: Example) -> Iterable[str]:
        """Returns whether the question is "answered" or "unanswered"."""
        return ["answered" if example.label else UNANSWERED]

    def encode(self, examples: Sequence[Example]) -> TokenRows:
        """Returns the rows of all windows. In training, it raises for an answer that is not in its context."""
        for example in examples:
            if len(example.texts) != 2:
                raise example.error("the model reads a question and its context; give both.")
        rows = _WindowRows(self.template(2))
        room = self.max_length - rows.template.size
        contexts = self._tokenize_contexts(examples)
        answers = self._locate_answers(examples, rows.warnings)
        questions = self.tokenizer.encode_batch(example.texts[0].strip() for example in examples)
        question_length = min(self.form.max_question_length, room // 2)
        for example, question, answer in zip(examples, questions, answers, strict=True):
            self._add_windows(rows, example, question[:question_length], contexts[example.texts[1]], answer)
        return rows

    def predictions(
        self, examples: Sequence[Example], rows: TokenRows, outputs: Sequence[np.ndarray]
    ) -> list[Prediction]:
        """Returns each question's best span in any window, or "" if giving no answer scores higher by the threshold."""
        assert isinstance(rows, _WindowRows)
        predictions = []
        for number, example in enumerate(examples):
            own_rows = rows.rows_of(number)
            row = self._answer(example, outputs[own_rows], rows.windows[own_rows])
            if example.id is not None:
                row["id"] = example.id
            if example.label is not None:
                row["label"] = [answer.text for answer in example.label]
            predictions.append(row)
        return predictions

    def metrics(self, examples: Sequence[Example], metric: MetricConfig | None) -> HeadMetrics:
        """Returns SQuAD's exact match and F1."""
        return span_metrics(metric, may_abstain=self.form.no_answer_threshold is not None)

    def _tokenize_contexts(self, examples: Sequence[Example]) -> dict[str, _Context]:
        """Returns each distinct context's tokens, without special ones."""
        texts, contexts = sorted({example.texts[1] for example in examples}, key=len), {}
        for start in range(0, len(texts), _CONTEXTS_AT_ONCE):
            chunk = texts[start : start + _CONTEXTS_AT_ONCE]
            batch = self.tokenizer.encode_padded(chunk)
            for row, text in enumerate(chunk):
                parts = batch["parts"][row]  # These are 0 for the text's own tokens.
                first = parts.index(0) if 0 in parts else 0
                tokens = slice(first, first + parts.count(0))
                offsets = np.array(batch["offsets"][row][tokens], np.int32).reshape(-1, 2)
                contexts[text] = _Context(batch["tokens"][row][tokens], offsets)
        return contexts

    def _locate_answers(self, examples: Sequence[Example], warnings: Warnings) -> list[range | None]:
        """Returns the characters of each question's first answer that its context has."""
        spans = [self._locate_first_answer(example, warnings) for example in examples]
        absent = [
            example for example, span in zip(examples, spans, strict=True) if example.label and not span
        ]
        if absent and self.form.is_training:
            others = f", as in {len(absent) - 1:,} more question(s)" if len(absent) > 1 else ""
            raise absent[0].error(
                f"the answer {absent[0].label[0].text[:60]!r} is not in its context{others}. Copy it from there "
                "letter for letter, or leave the answer empty if there is none."
            )
        if absent:
            add_warning(warnings, _ABSENT, absent[0].place, len(absent))
        return spans

    def _locate_first_answer(self, example: Example, warnings: Warnings) -> range | None:
        """Returns the characters of the first answer that is found in the context, or None if none is."""
        context = example.texts[1]
        for answer in example.label or ():
            if span := locate(answer, context):
                if (
                    self.form.is_training
                    and answer.start is not None
                    and not is_at_its_start(answer, context)
                ):
                    add_warning(warnings, _MOVED, example.place)
                return span
        return None

    def _add_windows(
        self,
        rows: _WindowRows,
        example: Example,
        question: list[int],
        context: _Context,
        answer: range | None,
    ) -> None:
        """Adds one example's rows. `answer` has the characters of its answer, if it has one that was found."""
        size = self.max_length - rows.template.size - len(question)
        step = min(self.form.stride or size - min(_DEFAULT_OVERLAP, size // 2), size)
        position = rows.template.start_of(1, [question, ()])
        answer_tokens = _tokens_of(answer, context.offsets)
        # A window without the answer points at its first token. An answer that was not found cannot count in the loss.
        elsewhere = [NO_LABEL, NO_LABEL] if example.label and not answer_tokens else [0, 0]
        is_in_a_window = False
        for start in range(0, max(len(context.ids) - size, 0) + step, step):
            labels = elsewhere
            if answer_tokens and start <= answer_tokens.start and answer_tokens.stop <= start + size:
                labels = [position + answer_tokens[0] - start, position + answer_tokens[-1] - start]
                is_in_a_window = True
            rows.add_row([question, context.ids[start : start + size]], labels)
            rows.windows.append(_Window(position, context.offsets[start : start + size]))
        rows.end_example(is_long=len(context.ids) > size)
        if answer_tokens and not is_in_a_window and self.form.is_training:
            add_warning(rows.warnings, _IN_NO_WINDOW, example.place)

    def _answer(
        self, example: Example, logits: Sequence[np.ndarray], windows: Sequence[_Window]
    ) -> Prediction:
        """Returns one question's prediction, from each of its windows' logits of the shape [2, tokens]."""
        question, context = example.texts
        best = max(map(self._best_span, logits, windows), key=lambda span: span.score)
        text = context[best.start : best.end].strip()
        row: Prediction = {"input": question, "pred": text, "start": context.index(text, best.start)}
        threshold = self.form.no_answer_threshold
        if threshold is None:
            return row
        margin = min(float(window[:, 0].sum()) for window in logits) - best.score
        if not math.isfinite(margin):  # An empty context has no span, and JSON has no infinity.
            margin = float(np.finfo(np.float32).max)
        row |= {"no_answer_score": margin, "best_span": text}
        return row | {"pred": "", "start": None} if margin > threshold else row

    def _best_span(self, logits: np.ndarray, window: _Window) -> _Span:
        """Returns the window's span whose start and end logits have the highest sum, with its characters."""
        size = len(window.offsets)
        if not size:
            return _Span(-math.inf, 0, 0)
        start_logits, end_logits = logits[:, window.position : window.position + size]
        longest = min(self.form.max_answer_length, size)
        end_logits = np.concatenate([end_logits, np.full(longest - 1, -np.inf, end_logits.dtype)])
        scores = start_logits[:, None] + sliding_window_view(
            end_logits, longest
        )  # [first token, further tokens]
        first, further = divmod(int(scores.argmax()), longest)
        last = min(first + further, size - 1)
        return _Span(
            float(scores[first, further]), int(window.offsets[first, 0]), int(window.offsets[last, 1])
        )


def allowing_no_answer(form: InputFormat) -> InputFormat:
    """Returns the format of a model that may give no answer: with a threshold of 0, unless it has one."""
    return replace(form, no_answer_threshold=0.0) if form.no_answer_threshold is None else form


def _tokens_of(characters: range | None, offsets: np.ndarray) -> range:
    """Returns the tokens that overlap these characters."""
    if characters is None:
        return range(0)
    inside = np.flatnonzero((offsets[:, 1] > characters.start) & (offsets[:, 0] < characters.stop))
    return range(inside[0], inside[-1] + 1) if len(inside) else range(0)
