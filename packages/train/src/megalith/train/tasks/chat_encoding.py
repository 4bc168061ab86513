"""Turns a file's rows into examples, by the tokenizer's chat template or by a prompt template."""

import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple, TypeVar

import numpy as np

from megalith.indexed_data import Column, MarkerTally, read_table
from megalith.tokenize import Chat, Tokenizer, TokenizerError, with_plain_chat
from megalith.train.errors import TrainError
from megalith.train.settings.chat import PLACEHOLDER, ChatColumns, ChatFormat
from megalith.train.tasks.chat_examples import Example, Examples, both_ends
from megalith.train.tasks.chat_files import find_columns, read_conversations, text_of

_ROWS_AT_ONCE = 1024

T = TypeVar("T")


class _Row(NamedTuple):
    where: str
    ids: list[int]
    answers: list[tuple[int, int]]
    texts: list[str]
    """The user's own. The last is the last answer."""
    is_cut: bool = False


@dataclass
class ChatSet:
    """One file."""

    file: str
    columns: list[str]
    examples: Examples
    cut_count: int
    digest: str
    markers: MarkerTally | None
    """Where the file is full of special tokens' spellings."""
    prompts: list[list[int]] = field(default_factory=list)
    references: list[str] = field(default_factory=list)
    """These two are for decoding each row's last answer."""


class ChatReader:
    def __init__(self, tokenizer: Tokenizer, form: ChatFormat, now: datetime | None = None) -> None:
        """A tokenizer with no chat template gets the plain one, unless the format has a prompt template."""
        self._form, self._allow_special = form, bool(form.allow_special)
        self._chat: Chat | None = None
        if form.prompt_template is None:
            tokenizer = tokenizer if tokenizer.chat_template else with_plain_chat(tokenizer)
            self._chat = Chat(tokenizer, allow_special=self._allow_special, now=now)
        self.tokenizer = tokenizer
        self.end_id = self._chat.end_id if self._chat else None
        """The token that ends a turn, where the template has one."""
        for name, token in (("add_bos", tokenizer.bos_id), ("add_eos", tokenizer.eos_id)):
            if not self._chat and getattr(form, name) and token is None:
                raise TrainError(f"`data.{name}` is set, but the tokenizer has no such token; turn it off.")
        if (form.sep_id or 0) >= tokenizer.vocab_size:
            raise TrainError(
                f"`data.sep_id` is {form.sep_id}, but the tokenizer has {tokenizer.vocab_size:,} tokens."
            )

    @classmethod
    def like_training(
        cls, tokenizer: Tokenizer, identity: Mapping[str, str | None], columns: Mapping[str, str] = {}
    ) -> "ChatReader":
        """For a model with that `Task.identity`, which need not come from a chat run. It scores the answers."""
        form = ChatFormat.model_validate_json(identity.get("chat_format") or "{}")
        if columns:
            form = ChatFormat(
                columns=ChatColumns(**columns), **form.model_dump(include={"cut", "allow_special"})
            )
        return cls(tokenizer, form)

    def read(self, file: str, max_length: int, max_new_tokens: int = 0) -> ChatSet:
        """With `max_new_tokens`, the set has prompts too, which leave room for so many."""
        form, digest, spellings = self._form, hashlib.sha256(), self.tokenizer.special_spellings
        if self._chat:
            found = find_columns(file, form.columns)
            columns, rows = list(found.values()), self._conversations(file, found, self._chat)
        else:
            columns = PLACEHOLDER.findall(str(form.prompt_template))
            rows = self._filled_templates(file, columns, max_length, max_new_tokens)
        examples: list[Example] = []
        prompts, references, cut_count, markers = [], [], 0, None
        for chunk in _chunks(rows):
            if not examples:  # A sample tells.
                markers = MarkerTally.of([text for row in chunk for text in row.texts], spellings)
            for row in chunk:
                spans = row.answers if form.answers_only else [(0, end) for _, end in row.answers]
                if not (example := Example.of(row.ids, spans)).is_trained.any():
                    raise TrainError(
                        f"{row.where}: no token of an answer is left to learn. Mend or remove the row."
                    )
                cut_count += row.is_cut or len(example.ids) > max_length
                examples.append(example := example.fitted(max_length, form.cut))
                digest.update(example.ids.tobytes() + example.is_trained.tobytes())
                if max_new_tokens:
                    prompt = np.array(row.ids[: max(1, row.answers[-1][0])])
                    prompts.append(prompt[both_ends(len(prompt), max_length - max_new_tokens)].tolist())
                    references.append(row.texts[-1].strip())
        if not examples:
            raise TrainError(f"{file} has no rows. Give a file with examples.")
        full = markers if markers and markers.is_full else None
        return ChatSet(
            file, columns, Examples(examples), cut_count, digest.hexdigest()[:32], full, prompts, references
        )

    def _conversations(self, file: str, columns: dict[str, str], chat: Chat) -> Iterator[_Row]:
        eos_id = self.tokenizer.eos_id
        for chunk in _chunks(read_conversations(file, columns)):
            rendered = []
            for where, messages, tools in chunk:
                try:
                    rendered.append(chat.render(messages, tools=tools))
                except TokenizerError as error:
                    raise TrainError(f"{where}: {error} Mend or remove the row.") from error
            for (where, messages, _), (ids, answers) in zip(chunk, chat.encode(rendered), strict=True):
                if answers and self.end_id is None and eos_id is not None:  # Or the model would never stop.
                    start, end = answers[-1]
                    ids, answers = [*ids[:end], eos_id], [*answers[:-1], (start, end + 1)]
                last = max(
                    n for n, one in enumerate(messages) if one["role"] == "assistant" and one.get("weight", 1)
                )
                yield _Row(where, ids, answers, [message["content"] for message in messages[: last + 1]])

    def _filled_templates(
        self, file: str, names: list[str], max_length: int, reserved: int
    ) -> Iterator[_Row]:
        """As in NeMo, each column is tokenized by itself, with the spaces before it, and so is the text between."""
        form, tokenizer = self._form, self.tokenizer
        pieces = self._template_pieces()
        literals = [tokenizer.encode(text, allow_special=True) for text, _ in pieces]
        first = [tokenizer.bos_id] * form.add_bos
        between, last = [form.sep_id] * (form.sep_id is not None), [tokenizer.eos_id] * form.add_eos
        names = list(dict.fromkeys(names))
        for chunk in _chunks(read_table(file, [Column([name], "`data.prompt_template`") for name in names])):
            rows = [
                (
                    where,
                    {
                        name: text_of(value, where).strip(" ")
                        for name, value in zip(names, values, strict=True)
                    },
                )
                for where, values in ((f"{file}, {row.place}", row.values) for row in chunk)
            ]
            rows = [(where, cells) for where, cells in rows if any(map(str.strip, cells.values()))]
            texts = [text + cells[name] for _, cells in rows for text, name in pieces if name]
            encoded = iter(tokenizer.encode_batch(texts, allow_special=self._allow_special))
            for where, cells in rows:
                if not (answer := cells[str(pieces[-1][1])]).strip():
                    raise TrainError(
                        f"{where}: the answer, {pieces[-1][1]!r}, is empty. Fill it in, or remove the row."
                    )
                parts = [
                    next(encoded) if name else ids for (_, name), ids in zip(pieces, literals, strict=True)
                ]
                length = (
                    len([*first, *between, *last]) + sum(map(len, parts)) + max(0, reserved - len(parts[-1]))
                )
                self._shorten(parts, [name for _, name in pieces], length - max_length)
                prompt = [*first, *itertools.chain(*parts[:-1]), *between]
                ids = [int(token or 0) for token in (*prompt, *parts[-1], *last)]
                yield _Row(
                    where, ids, [(len(prompt), len(ids))], [*cells.values(), answer], length > max_length
                )

    def _template_pieces(self) -> list[tuple[str, str | None]]:
        """Each literal text with None, and the spaces before each column with its name."""
        encode = self.tokenizer.encode
        adds_space = encode("x y") == encode("x") + encode("y")
        template = str(self._form.prompt_template).replace("\\n", "\n").replace("\\t", "\t")
        pieces: list[tuple[str, str | None]] = []
        for piece in filter(None, re.split(r"( *\{[\w. -]+\})", template)):
            piece = piece.removeprefix(" ") if adds_space else piece
            found = PLACEHOLDER.search(piece)
            pieces.append((piece[: found.start()], found[1]) if found else (piece, None))
        return pieces

    def _shorten(self, parts: list[list[int]], names: list[str | None], excess: int) -> None:
        """The chosen columns lose equal shares, as far as they can."""
        chosen = [place for place, name in enumerate(names) if name in (self._form.cut_columns or ())]
        asked = [place for place, name in enumerate(names[:-1]) if name]
        chosen = chosen or sorted(asked, key=lambda place: -len(parts[place]))[:1]
        for turn, place in enumerate(chosen if excess > 0 else ()):
            share = excess // len(chosen) + (turn < excess % len(chosen))
            ids, kept = parts[place], max(0, len(parts[place]) - share)
            parts[place] = ids[:kept] if self._form.cut == "right" else ids[len(ids) - kept :]


def _chunks(items: Iterable[T]) -> Iterator[list[T]]:
    remaining = iter(items)
    while chunk := list(itertools.islice(remaining, _ROWS_AT_ONCE)):
        yield chunk
