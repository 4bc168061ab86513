"""Reads a chat file into examples that fit a length, through the cache."""

import hashlib
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np

from megalith.indexed_data import Records, RecordWriter
from megalith.tokenize import Tokenizer, split_reasoning
from megalith.train.errors import TrainError
from megalith.train.tasks.chat.chat_template import ChatTemplate
from megalith.train.tasks.chat.examples import EncodedRow, EncodingOptions, Example
from megalith.train.tasks.chat.prompt_template import PromptTemplate
from megalith.train.tasks.chat.samples import ChatSamples
from megalith.train.tasks.chat.settings import ChatFormat
from megalith.train.tasks.shared.chats.columns import columns_like_training
from megalith.train.tasks.shared.chats.encoder import writes_date
from megalith.train.tasks.shared.cutting import both_ends, warn_of_cuts
from megalith.train.tasks.shared.streaming import Reservoir, cached
from megalith.train.tasks.shared.tokenizer_checks import refuse_lossy_targets, refuse_special_tokens

# The tokenizer is checked on a sample of this size.
_SAMPLE_ROWS = 1024
_SAMPLE_CHARACTERS = 1 << 22


class Question(NamedTuple):
    """A row's last answer, as it is generated and scored."""

    example: int
    """The number of the example that trains it."""
    prompt: list[int]
    reference: str
    answer_length: int
    """The tokens of the file's own answer, with its reasoning."""


class Checks(NamedTuple):
    """Says which faults in a file a run refuses."""

    special_tokens: bool
    """Texts that are full of special tokens' spellings."""
    lossy_answers: bool
    """Answers that the tokenizer cannot reproduce."""


@dataclass(frozen=True)
class ChatSet:
    """The examples of one file, and what `check` reports of them."""

    file: str
    samples: ChatSamples
    questions: list[Question]
    """One for each row if the answers are to be generated, and otherwise none."""
    columns: list[str]
    digest: str
    rows: int
    cut_rows: int
    tokens: int
    trained_tokens: int

    @classmethod
    def of(cls, file: str, records: Records) -> Self:
        """Returns the set that `ChatReader` wrote as these records."""
        facts = dict(records.facts)
        questions = [Question(*question) for question in facts.pop("questions")]
        return cls(file, ChatSamples(records), questions, **facts)

    def default_max_new_tokens(self, max_length: int) -> int:
        """Returns the default limit on a generated answer, which none of the file's own answers exceeds."""
        return max([max_length, *(question.answer_length for question in self.questions)])

    def warn_of_cuts(self, max_length: int, setting: str) -> None:
        """Warns if any rows were cut. `setting` is the one that gave the length."""
        warn_of_cuts(
            self.cut_rows, self.rows, f"rows of {self.file} are cut to {max_length:,} tokens", setting
        )


class ChatReader:
    """Reads files by the format's prompt template or, if it has none, by the tokenizer's chat template."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        form: ChatFormat,
        *,
        now: datetime | None = None,
        cache_dir: str | None = None,
    ) -> None:
        now = now or datetime.now()
        self.template: ChatTemplate | PromptTemplate = (
            ChatTemplate(tokenizer, form, now)
            if form.prompt_template is None
            else PromptTemplate(tokenizer, form)
        )
        self.tokenizer = self.template.tokenizer
        self._form = form
        self._cache_dir = cache_dir
        self._date = now.date() if writes_date(self.tokenizer) else None

    @classmethod
    def like_training(
        cls, tokenizer: Tokenizer, identity: Mapping[str, str | None], file: str, columns: Mapping[str, str]
    ) -> Self:
        """Returns the reader of a file for a model with that `Task.identity`. `columns` are those of --column."""
        form = ChatFormat.of(identity)
        if form.prompt_template is not None and not columns.keys() - {"ignore"}:
            return cls(tokenizer, form)
        kept = form.model_dump(include={"cut", "allow_special", "answers_only"})
        return cls(tokenizer, ChatFormat(columns=columns_like_training(file, form.columns, columns), **kept))

    def read(
        self,
        file: str,
        max_length: int,
        *,
        generates: bool = False,
        max_new_tokens: int | None = None,
        checks: Checks | None = None,
    ) -> ChatSet:
        """Returns the file's examples, and with `generates` its questions too. A run gives `checks`, and `test` none.

        Each question's prompt leaves room for `max_new_tokens`, or by default for the file's own answer.
        """
        reserved = (max_new_tokens or 0) if generates else 0
        options = EncodingOptions(max_length, generates, reserved, is_training=checks is not None)
        form = self._form.model_dump(include=set(ChatFormat.model_fields))
        records = cached(
            partial(self._build, file, options, checks or Checks(False, False)),
            [file],
            cache_dir=self._cache_dir,
            tokenizer=self.tokenizer,
            settings=("chat", self._date, form, options, checks),
        )
        return ChatSet.of(file, records)

    def answer_text(self, ids: Sequence[int]) -> str:
        """Returns the answer that a model wrote, without its reasoning."""
        return self.template.decode(ids).text

    def _build(
        self, file: str, options: EncodingOptions, checks: Checks, writer: RecordWriter
    ) -> dict[str, Any]:
        """Writes the file's examples, and returns the other fields of its `ChatSet`.

        The first rows are checked at once, so that a large file fails fast, and a sample of all answers at the end.
        """
        columns, rows = self.template.open(file, options)
        first_rows = _take_sample(rows)
        if not first_rows:
            raise TrainError(f"{file} has no rows. Give a file with examples.")
        if checks.special_tokens:
            texts = [text for row in first_rows for text in row.texts]
            remark = "The template adds its own, so they can usually be removed. "
            refuse_special_tokens(self.tokenizer, texts, file, remark)
        if checks.lossy_answers:
            self._check_answers(file, [answer for row in first_rows for answer in row.answers])

        answers = Reservoir[str](_SAMPLE_ROWS)
        examples = _ExampleWriter(self.template, self._form, options, writer)
        for row in itertools.chain(first_rows, rows):
            examples.add(row)
            for answer in row.answers:
                answers.add(answer)
        if checks.lossy_answers and examples.counts["rows"] > len(first_rows):
            self._check_answers(file, answers.items)
        return {**examples.facts(), "columns": columns}

    def _check_answers(self, file: str, answers: Iterable[str]) -> None:
        """Raises if the tokenizer cannot reproduce too many of these answers, judged by their starts."""
        starts = [answer[: _SAMPLE_CHARACTERS // _SAMPLE_ROWS].strip() for answer in answers]
        allow_special = bool(self._form.allow_special)
        refuse_lossy_targets(self.tokenizer, starts, file, noun="answers", allow_special=allow_special)


def _take_sample(rows: Iterator[EncodedRow]) -> list[EncodedRow]:
    """Takes the first rows from the iterator, up to a limit on rows and on characters."""
    sample, characters = [], 0
    for row in rows:
        sample.append(row)
        characters += sum(map(len, row.texts))
        if len(sample) >= _SAMPLE_ROWS or characters >= _SAMPLE_CHARACTERS:
            break
    return sample


class _ExampleWriter:
    """Cuts each row's examples to length and writes them, while it counts them and collects their questions."""

    def __init__(
        self,
        template: ChatTemplate | PromptTemplate,
        form: ChatFormat,
        options: EncodingOptions,
        writer: RecordWriter,
    ) -> None:
        self._template, self._form, self._options, self._writer = template, form, options, writer
        self._digest = hashlib.sha256()
        self._questions: list[Question] = []
        self.counts = Counter(rows=0, cut_rows=0, tokens=0, trained_tokens=0)

    def add(self, row: EncodedRow) -> None:
        """Writes one row."""
        is_cut = row.is_cut
        for ids, answers in row.examples:
            is_cut |= self._add_example(row.where, ids, answers)
        if self._options.generates:
            is_cut |= self._add_question(row)
        self.counts["rows"] += 1
        self.counts["cut_rows"] += is_cut

    def facts(self) -> dict[str, Any]:
        """Returns the counts, the digest and the questions of the rows so far."""
        return {**self.counts, "digest": self._digest.hexdigest()[:32], "questions": self._questions}

    def _add_example(self, where: str, ids: Sequence[int], answers: Sequence[tuple[int, int]]) -> bool:
        """Writes one example, and returns whether it had to be cut."""
        whole = Example.of(ids, answers if self._form.answers_only else [(0, end) for _, end in answers])
        if not len(whole.ids):
            raise TrainError(f"{where}: no token of an answer is left to learn. Correct or remove the row.")
        example = whole.cut_to(self._options.max_length, self._form.cut)
        self._digest.update(example.ids.tobytes() + example.is_trained.tobytes())
        self._writer.add(example.as_record())
        self.counts["tokens"] += len(example.ids)
        self.counts["trained_tokens"] += int(np.count_nonzero(example.is_trained[1:]))
        return len(whole.ids) > self._options.max_length

    def _add_question(self, row: EncodedRow) -> bool:
        """Keeps the prompt and the reference of the row's last answer, and returns whether the prompt was cut."""
        ids, answers = row.examples[-1]
        start, end = answers[-1]
        prompt = ids[: max(1, start)]
        # A template's prompt may go on beyond the header of a past answer, as when it opens the reasoning.
        if row.prompt and self._template.tokenizer.decode(row.prompt[start:], skip_special=False).strip():
            prompt = row.prompt
        max_length = self._options.max_length
        room = max_length - (self._options.reserved or min(end - start, max_length // 2))
        if (
            row.reference is None
        ):  # A tool call has no text of its own, so it is compared as the template writes it.
            reference = self._template.decode(ids[start:end]).text
        else:
            _, reference = split_reasoning(row.reference)
        kept = np.array(prompt)[both_ends(len(prompt), room)].tolist()
        self._questions.append(Question(self._writer.count - 1, kept, reference, end - start))
        return len(prompt) > room
