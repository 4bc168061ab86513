"""Builds examples from a table's columns by a prompt template, as NeMo's GPT SFT does."""

import itertools
import re
from collections.abc import Iterator

from megalith.indexed_data import Column, read_table
from megalith.tokenize import EncodedChat, Tokenizer
from megalith.train.errors import TrainError
from megalith.train.tasks.chat.examples import EncodedRow
from megalith.train.tasks.chat.messages import content_in
from megalith.train.tasks.chat.settings import PLACEHOLDER, ChatFormat
from megalith.train.tasks.shared.streaming import chunks, within_reach


class PromptTemplate:
    """As in NeMo, each column is tokenized by itself, with the spaces before it, and so is the text between."""

    def __init__(self, tokenizer: Tokenizer, form: ChatFormat) -> None:
        for name, token in (("add_bos", tokenizer.bos_id), ("add_eos", tokenizer.eos_id)):
            if getattr(form, name) and token is None:
                raise TrainError(f"`data.{name}` is set, but the tokenizer has no such token; turn it off.")
        if (form.sep_id or 0) >= tokenizer.vocab_size:
            raise TrainError(
                f"`data.sep_id` is {form.sep_id}, but the tokenizer has {tokenizer.vocab_size:,} tokens."
            )
        self._tokenizer, self._form = tokenizer, form
        self.columns: list[str] = PLACEHOLDER.findall(str(form.prompt_template))

    def rows(self, file: str, max_length: int, reserved: int) -> Iterator[EncodedRow]:
        """Yields the file's rows, cut so that an answer of `reserved` tokens would fit too."""
        form, tokenizer, pieces = self._form, self._tokenizer, self._pieces()
        literals = [tokenizer.encode(text, allow_special=True) for text, _ in pieces]
        first = [tokenizer.bos_id] * form.add_bos
        between, last = [form.sep_id] * (form.sep_id is not None), [tokenizer.eos_id] * form.add_eos
        for chunk in chunks(self._cells(file), lambda row: row[1].values()):
            texts = [
                text + within_reach(cells[name], max_length)
                for _, cells in chunk
                for text, name in pieces
                if name
            ]
            encoded = iter(tokenizer.encode_batch(texts, allow_special=bool(form.allow_special)))
            for where, cells in chunk:
                parts = [
                    next(encoded) if name else ids for (_, name), ids in zip(pieces, literals, strict=True)
                ]
                length = (
                    len([*first, *between, *last]) + sum(map(len, parts)) + max(0, reserved - len(parts[-1]))
                )
                self._shorten(parts, [name for _, name in pieces], length - max_length)
                prompt = [*first, *itertools.chain(*parts[:-1]), *between]
                ids = [int(token or 0) for token in (*prompt, *parts[-1], *last)]
                example, answer = EncodedChat(ids, [(len(prompt), len(ids))]), cells[self.columns[-1]]
                yield EncodedRow(
                    where, [example], list(cells.values()), [answer], answer, length > max_length
                )

    def _cells(self, file: str) -> Iterator[tuple[str, dict[str, str]]]:
        names = list(dict.fromkeys(self.columns))
        for row in read_table(file, [Column([name], "`data.prompt_template`") for name in names]):
            where = f"{file}, {row.place}"
            cells = {
                name: content_in(value, where).strip(" ")
                for name, value in zip(names, row.values, strict=True)
            }
            if cells[self.columns[-1]].strip():
                yield where, cells
            elif any(map(str.strip, cells.values())):
                raise TrainError(
                    f"{where}: the answer, {self.columns[-1]!r}, is empty. Fill it in, or remove the row."
                )

    def _pieces(self) -> list[tuple[str, str | None]]:
        """Returns each literal text with None, and the spaces before each column with its name."""
        encode = self._tokenizer.encode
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
