"""Reads the inputs of `predict` from a file, as the model's job has them."""

from collections.abc import Mapping, Sequence
from typing import Any

from megalith.indexed_data import Column, read_inputs, read_lines, read_texts, table_format
from megalith.train.errors import TrainError
from megalith.train.inference.opening import OpenedModel

_USUAL = ("source", "src", "input", "prompt", "text")


def inputs_in(
    file: str, model: OpenedModel, columns: Mapping[str, str], header: bool | None, chat: bool
) -> Sequence[Any]:
    """`columns` are names by role. The role "" stands for the model's first."""
    if model.head:
        roles = model.labelling().roles
        named = {role or roles[0]: name for role, name in columns.items()}
        return model.labelling(columns=named, header=header).read(file, labelled=False)
    if chat:
        return _chats(file, model, {role or "prompt": name for role, name in columns.items()})
    if unknown := sorted(columns.keys() - {"", *_USUAL}):
        raise TrainError(
            f"this model reads no column {unknown[0]}; give --column only the name of its inputs."
        )
    if columns or header is not None:
        column = Column(list(columns.values())[-1:] or (_USUAL if header else ["0"]), "--column")
        return read_texts(file, [column], header=not column.is_numbered if header is None else header)[0]
    if stored := model.source.identity().get("pair_reading"):
        from megalith.train.tasks.pairs.reading import PairReading

        reading = PairReading.for_file(stored, file)
        if reading.source_template or (reading.source and reading.has_sources(file)):
            return [source for (source,) in reading.table(file, ["source"])]
    return read_inputs(file, Column(_USUAL, "--column"))


def _chats(file: str, model: OpenedModel, columns: Mapping[str, str]) -> Sequence[Any]:
    from megalith.train.tasks.chat.settings import ChatFormat
    from megalith.train.tasks.chat.tables import ChatTable, columns_like_training

    if unknown := sorted(columns.keys() - {"messages", "prompt", "context", "ignore"}):
        raise TrainError(
            f"--chat reads no column {unknown[0]}; --column takes messages, prompt, context or ignore."
        )
    if not (table_format(file) or columns):
        return read_lines(file)
    given = columns_like_training(
        file, ChatFormat.of(model.source.identity()).columns, columns, needs_answers=False
    )
    return list(ChatTable(file, given, needs_answers=False).prompts())
