"""Tokenizes a table's rows by a prompt template such as "Q: {question} A: {answer}", as NeMo's GPT SFT does."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from megalith.indexed_data import Column, read_table
from megalith.tokenize import Answer, EncodedChat, Tokenizer, split_reasoning
from megalith.train.errors import TrainError
from megalith.train.tasks.chat.examples import EncodedRow, EncodingOptions
from megalith.train.tasks.chat.settings import PLACEHOLDER, ChatFormat
from megalith.train.tasks.shared.chats.messages import content_in
from megalith.train.tasks.shared.cutting import cut_to, without_middle
from megalith.train.tasks.shared.streaming import chunks


class _Piece(NamedTuple):
    """A part of the template that is tokenized by itself: literal text, or a column with the spaces before it."""

    text: str
    column: str | None


class PromptTemplate:
    """Fills the template with each row's cells. Its last column is the answer, and all before that is the prompt."""

    end_id = None
    """No token but EOS ends an answer."""

    def __init__(self, tokenizer: Tokenizer, form: ChatFormat) -> None:
        assert form.prompt_template is not None
        for setting, token in (("add_bos", tokenizer.bos_id), ("add_eos", tokenizer.eos_id)):
            if getattr(form, setting) and token is None:
                raise TrainError(
                    f"`data.{setting}` is set, but the tokenizer has no such token; turn it off."
                )
        if (form.sep_id or 0) >= tokenizer.vocab_size:
            raise TrainError(
                f"`data.sep_id` is {form.sep_id}, but the tokenizer has {tokenizer.vocab_size:,} tokens."
            )
        self.tokenizer = tokenizer
        self._form = form
        self._columns = form.template_columns(form.prompt_template)
        self._pieces = _split_template(form.prompt_template, tokenizer)
        self.before_prompt = _if_wanted(tokenizer.bos_id, form.add_bos)
        self.after_prompt = _if_wanted(form.sep_id, True)
        self._after_answer = _if_wanted(tokenizer.eos_id, form.add_eos)

    def decode(self, ids: Sequence[int]) -> Answer:
        """Returns what a model wrote, with its reasoning apart."""
        reasoning, text = split_reasoning(self.tokenizer.decode(ids))
        return Answer(text, reasoning)

    def open(self, file: str, options: EncodingOptions) -> tuple[list[str], Iterator[EncodedRow]]:
        """Returns the names of the columns that are read, and the rows, which are tokenized as they are asked for."""
        return self._columns, self._rows(file, options)

    def _rows(self, file: str, options: EncodingOptions) -> Iterator[EncodedRow]:
        """Yields a row for each of the file's rows. Each piece of the template is tokenized by itself."""
        pieces, tokenizer = self._pieces, self.tokenizer
        literal_ids = [tokenizer.encode(piece.text, allow_special=True) for piece in pieces]
        for chunk in chunks(self._read_cells(file), lambda row: row[1].values()):
            texts = [
                piece.text + without_middle(cells[piece.column], options.max_length)
                for _, cells in chunk
                for piece in pieces
                if piece.column
            ]
            cell_ids = iter(tokenizer.encode_batch(texts, allow_special=bool(self._form.allow_special)))
            for where, cells in chunk:
                parts = [
                    next(cell_ids) if piece.column else ids
                    for piece, ids in zip(pieces, literal_ids, strict=True)
                ]
                yield self._row(where, cells, parts, options)

    def _read_cells(self, file: str) -> Iterator[tuple[str, dict[str, str]]]:
        """Yields the place and the cells of each row that is not blank."""
        names, answer_column = list(dict.fromkeys(self._columns)), self._columns[-1]
        for row in read_table(file, [Column([name], "`data.prompt_template`") for name in names]):
            where = f"{file}, {row.place}"
            cells = {
                name: content_in(value, where).strip(" ")
                for name, value in zip(names, row.values, strict=True)
            }
            if cells[answer_column].strip():
                yield where, cells
            elif any(map(str.strip, cells.values())):
                raise TrainError(
                    f"{where}: the answer, {answer_column!r}, is empty. Fill it in, or remove the row."
                )

    def _row(
        self, where: str, cells: dict[str, str], parts: list[list[int]], options: EncodingOptions
    ) -> EncodedRow:
        """Joins the ids of a row's pieces, shortened so that the answer, or `options.reserved` tokens, would fit."""
        special_tokens = len(self.before_prompt) + len(self.after_prompt) + len(self._after_answer)
        length = special_tokens + sum(map(len, parts[:-1])) + max(len(parts[-1]), options.reserved)
        excess = length - options.max_length
        if excess > 0:
            self._shorten(parts, excess)
        prompt = [*self.before_prompt, *itertools.chain(*parts[:-1]), *self.after_prompt]
        ids = [*prompt, *parts[-1], *self._after_answer]
        answer = cells[self._columns[-1]]
        return EncodedRow(
            where,
            [EncodedChat(ids, [(len(prompt), len(ids))])],
            texts=list(cells.values()),
            answers=[answer],
            reference=answer,
            is_cut=excess > 0,
        )

    def _shorten(self, parts: list[list[int]], excess: int) -> None:
        """Cuts equal shares of `excess` tokens from the `cut_columns`, or else all from the prompt's longest column."""
        cut_columns = self._form.cut_columns or ()
        chosen = [number for number, piece in enumerate(self._pieces) if piece.column in cut_columns]
        in_prompt = [number for number, piece in enumerate(self._pieces[:-1]) if piece.column]
        if in_prompt and not chosen:
            chosen = [max(in_prompt, key=lambda number: len(parts[number]))]
        for turn, number in enumerate(chosen):
            share = excess // len(chosen) + (turn < excess % len(chosen))
            parts[number] = cut_to(parts[number], max(0, len(parts[number]) - share), self._form.cut)


def _split_template(template: str, tokenizer: Tokenizer) -> list[_Piece]:
    """Splits a template into literal texts and placeholders. A placeholder takes the spaces before it."""
    # A SentencePiece tokenizer puts a space before every text, so a piece must not bring its own too.
    adds_space = tokenizer.encode("x y") == tokenizer.encode("x") + tokenizer.encode("y")
    template = template.replace("\\n", "\n").replace("\\t", "\t")
    pieces = []
    for text in filter(None, re.split(r"( *\{[\w. -]+\})", template)):
        text = text.removeprefix(" ") if adds_space else text
        found = PLACEHOLDER.search(text)
        pieces.append(_Piece(text[: found.start()], found[1]) if found else _Piece(text, None))
    return pieces


def _if_wanted(token: int | None, is_wanted: bool) -> list[int]:
    return [token] if is_wanted and token is not None else []
