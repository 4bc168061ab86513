"""For each question, the stretch of its context that answers it. A long context is read in windows."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from megalith.eval import Scorer
from megalith.indexed_data import column_names, read_squad
from megalith.train._common import usual_columns
from megalith.train.config.scoring import MetricConfig
from megalith.train.errors import TrainError
from megalith.train.tasks.labelled.examples import Example, Examples, Reading
from megalith.train.tasks.labelled.labelling import Judge, Labelling, Prediction
from megalith.train.tasks.labelled.rows import Frame, TokenRows, add_note
from megalith.train.tasks.labelled.settings import SpanData
from megalith.train.tasks.shared.cells import is_false, label_name, text_of
from megalith.train.tasks.spans.answers import answers_in, place_of

_USUAL = {"question": ["question"], "context": ["context"], "id": ["id"]}
_ANSWERS: dict[str, Sequence[str]] = {
    "answers": usual_columns.ANSWERS,
    "start": ["answer_start"],
    "impossible": ["is_impossible"],
}
ANSWERED, UNANSWERED = "answered", "unanswered"
_OVERLAP = 128
_CONTEXTS_AT_ONCE = 16  # They are padded to the longest.

_LOST = (
    "{count} answer(s) lie whole in no window; the first is in {place}. Raise `data.max_length`, or lower "
    "`data.stride`."
)
_MOVED = (
    "{count} answer(s) are not at their answer_start, so the nearest place that has them is used; the first is in "
    "{place}."
)
_ABSENT = "{count} answer(s) are not in their context; the first is in {place}."


class _Window(NamedTuple):
    place: int
    """Where the context's tokens begin in the row."""
    offsets: np.ndarray
    """[tokens, 2]: where each begins and ends in the context."""


class _Windows(TokenRows):
    def __init__(self, frame: Frame) -> None:
        super().__init__(frame)
        self.windows: list[_Window] = []


class Spans(Labelling):
    roles = ("question", "context", "answers")
    long_fate = "read in several windows"
    needs_table = True
    usual_length = SpanData.usual_length

    def _read(self, file: str, targets: str | None, labelled: bool) -> Examples:
        reading, names = self.reading, dict[str, str]()
        expected = [reading.column(role, _USUAL[role]) for role in self.roles[:2]]
        rows: Iterator[tuple[str, dict[str, Any]]]
        if is_squad := reading.has_header and "paragraphs" in column_names(file, expected):
            roles = ("question", "context", "answers", "id")
            rows = (
                (f"{file}, {row.place}", dict(zip(roles, row.values, strict=True)))
                for row in read_squad(file)
            )
        else:
            names, rows = reading.table(
                file, (_USUAL | _ANSWERS if labelled else _USUAL), ["id", "start", "impossible"]
            )
        columns = {role: name for role, name in names.items() if role in self.roles}
        return Examples(file, self._examples(rows, labelled, is_squad), columns, "SQuAD's JSON" * is_squad)

    def labels_of(self, example: Example) -> Iterable[str]:
        return [ANSWERED if example.label else UNANSWERED]

    def _examples(
        self, rows: Iterable[tuple[str, dict[str, Any]]], labelled: bool, is_squad: bool
    ) -> Iterator[Example]:
        for place, row in rows:
            example = Example(
                place, tuple(text_of(row[role], place, role) for role in self.roles[:2]), id=row.get("id")
            )
            if labelled:
                if is_squad and row["answers"] is None:
                    raise example.refusal(
                        "it has no answers. Add them, as an empty list if the context has none."
                    )
                if empty := [
                    role for role, text in zip(self.roles, example.texts, strict=False) if not text.strip()
                ]:
                    raise example.refusal(f"the {empty[0]} is empty. Fill it in, or remove the row.")
                is_impossible = label_name(row.get("impossible")) and not is_false(row["impossible"])
                answers = () if is_impossible else answers_in(row["answers"], row.get("start"), example)
                example = example._replace(label=answers)
            yield example

    def encode(self, examples: Sequence[Example]) -> TokenRows:
        if odd := next((one for one in examples if len(one.texts) != 2), None):
            raise odd.refusal("the model reads a question and its context; give both.")
        rows, reading = _Windows(self.frame(2)), self.reading
        room = self.max_length - rows.frame.size
        contexts, answers = self._contexts(examples), self._answer_places(examples, rows)
        questions = self.tokenizer.encode_batch(one.texts[0].strip() for one in examples)
        for example, question, answer in zip(examples, questions, answers, strict=True):
            question = question[: min(reading.max_question_length, room // 2)]
            (ids, offsets), size = contexts[example.texts[1]], room - len(question)
            step = min(reading.stride or size - min(_OVERLAP, size // 2), size)
            place, wanted = rows.frame.start_of(1, [question, ()]), _tokens_of(answer, offsets)
            is_seen = not wanted
            for start in range(0, max(len(ids) - size, 0) + step, step):
                # A window that lacks the answer points at its first token. -1 leaves a row out of the loss.
                label = [-1, -1] if example.label and not wanted else [0, 0]
                if wanted and start <= wanted.start and wanted.stop <= start + size:
                    label, is_seen = [wanted[0] - start + place, wanted[-1] - start + place], True
                rows.add([question, ids[start : start + size]], label)
                rows.windows.append(_Window(place, offsets[start : start + size]))
            rows.end_example(len(ids) > size)
            if not is_seen and reading.is_training:
                add_note(rows.notes, _LOST, example.place)
        return rows

    def _contexts(self, examples: Sequence[Example]) -> dict[str, tuple[list[int], np.ndarray]]:
        texts, found = sorted({one.texts[1] for one in examples}, key=len), {}
        for start in range(0, len(texts), _CONTEXTS_AT_ONCE):
            some = texts[start : start + _CONTEXTS_AT_ONCE]
            batch = self.tokenizer.encode_padded(some)
            for text, ids, offsets, parts in zip(
                some, batch["tokens"], batch["offsets"], batch["parts"], strict=True
            ):
                first = parts.index(0) if 0 in parts else 0
                own = slice(first, first + parts.count(0))
                found[text] = ids[own], np.array(offsets[own], np.int32).reshape(-1, 2)
        return found

    def _answer_places(self, examples: Sequence[Example], rows: TokenRows) -> list[range | None]:
        """The characters of each question's first answer that its context has."""
        places, absent = [], []
        for example in examples:
            context = example.texts[1]
            found = (
                (answer, place) for answer in example.label or () if (place := place_of(answer, context))
            )
            answer, place = next(found, (None, None))
            is_moved = (
                answer and answer.start is not None and not context.startswith(answer.text, answer.start)
            )
            if is_moved and self.reading.is_training:
                add_note(rows.notes, _MOVED, example.place)
            absent += [example] * bool(example.label and not answer)
            places.append(place)
        if absent and self.reading.is_training:
            others = f", as in {len(absent) - 1:,} more question(s)" * (len(absent) > 1)
            raise absent[0].refusal(
                f"the answer {absent[0].label[0].text[:60]!r} is not in its context{others}. Copy it from there "
                "letter for letter, or leave the answer empty if there is none."
            )
        if absent:
            add_note(rows.notes, _ABSENT, absent[0].place, len(absent))
        return places

    def predictions(
        self, examples: Sequence[Example], rows: TokenRows, outputs: Sequence[np.ndarray]
    ) -> list[Prediction]:
        assert isinstance(rows, _Windows)
        threshold, found = self.reading.no_answer_threshold, []
        for example, first, stop in zip(examples, rows.first_rows, rows.first_rows[1:], strict=False):
            question, context = example.texts
            spans = (self._best_span(outputs[row], rows.windows[row]) for row in range(first, stop))
            score, start, end = max(spans, key=lambda span: span[0])
            text = context[start:end].strip()
            row: Prediction = {"input": question, "pred": text, "start": context.index(text, start)}
            if threshold is not None:
                margin = min(float(own[:, 0].sum()) for own in outputs[first:stop]) - score
                margin = margin if math.isfinite(margin) else float(np.finfo(np.float32).max)
                row |= {"no_answer_score": margin, "best_span": text}
                row |= {"pred": "", "start": None} if margin > threshold else {}
            if example.id is not None:
                row["id"] = example.id
            if example.label is not None:
                row["label"] = [answer.text for answer in example.label]
            found.append(row)
        return found

    def _best_span(self, logits: np.ndarray, window: _Window) -> tuple[float, int, int]:
        """The summed logits of its two ends, and its characters."""
        if not (size := len(window.offsets)):
            return -math.inf, 0, 0
        starts, ends = logits[:, window.place : window.place + size]
        longest = min(self.reading.max_answer_length, size)
        ends = np.concatenate([ends, np.full(longest - 1, -np.inf, ends.dtype)])
        scores = starts[:, None] + sliding_window_view(ends, longest)
        first, more = divmod(int(scores.argmax()), longest)
        last = min(first + more, size - 1)
        return float(scores[first, more]), int(window.offsets[first, 0]), int(window.offsets[last, 1])

    def judge(self, examples: Sequence[Example], metric: MetricConfig | None) -> Judge:
        if metric and metric != MetricConfig(name=metric.name, language=metric.language):
            raise TrainError("the metric of a spans head takes only a language; remove the rest.")
        # The default name comes with a `metric` that gives only the language.
        if (
            metric
            and metric.name not in ("squad", "exact_match", "f1")
            and not (metric.language and "name" not in metric.model_fields_set)
        ):
            raise self.refuse_metric(metric, ["squad"])
        language, abstains = metric.language if metric else None, self.reading.no_answer_threshold is not None
        scorer = Scorer("squad", language=language, best_threshold=abstains)
        return Judge(
            scorer.keys,
            partial(_scores, scorer),
            "--metric squad" + f" --language {language}" * bool(language),
        )


def abstaining_if(is_needed: bool, reading: Reading) -> Reading:
    """Returns the reading for a model that may give no answer, if some questions have none."""
    return (
        replace(reading, no_answer_threshold=0.0)
        if is_needed and reading.no_answer_threshold is None
        else reading
    )


def _tokens_of(characters: range | None, offsets: np.ndarray) -> range:
    if characters is None:
        return range(0)
    inside = np.flatnonzero((offsets[:, 1] > characters.start) & (offsets[:, 0] < characters.stop))
    return range(inside[0], inside[-1] + 1) if len(inside) else range(0)


def _scores(scorer: Scorer, rows: Sequence[Prediction]) -> dict[str, float]:
    given = {"no_answer_scores": "no_answer_score", "best_spans": "best_span"}
    more = {name: [row[key] for row in rows] for name, key in given.items() if key in rows[0]}
    found = scorer.score([row["pred"] for row in rows], [row["label"] for row in rows], **more)
    is_split = "NoAns_total" in found
    return {key: value for key, value in found.items() if is_split or not key.startswith("HasAns")}
