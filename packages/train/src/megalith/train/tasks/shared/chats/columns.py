"""Finds which of a table's columns hold a conversation, or a prompt and its response."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from megalith.indexed_data import Column, DataError, column_names
from megalith.tokenize import REASONING_KEYS
from megalith.train._common import usual_columns
from megalith.train.errors import TrainError
from megalith.train.tasks.shared.chats.settings import ChatColumns
from megalith.train.tasks.shared.columns import column_setting, find_column
from megalith.train.tasks.shared.unread_columns import ColumnKind

# The usual names of the columns, by their roles. A file needs either the first role or the other two.
_MAIN = {
    "messages": usual_columns.MESSAGES,
    "prompt": usual_columns.PROMPT,
    "response": usual_columns.RESPONSE,
}
BESIDE_EITHER = {"system": ("system", "system_prompt"), "tools": ("tools", "functions"), "mask": ("mask",)}
BESIDE_A_PROMPT = {
    "context": ("input", "context", "passage"),
    "history": ("history",),
    "reasoning": REASONING_KEYS,
}
_REJECTED = ColumnKind(
    "rejected(_response)?",
    "a worse answer, for preference tuning",
    "Keep only the better answers, or train with `data.kind`=preference",
)
_UNREAD_KINDS = [
    ColumnKind(
        "system(_prompt|_message|_instruction)?",
        "a system message",
        "Make it the conversation's first message",
    ),
    ColumnKind(
        r"(\w+_)?history|contexts?|passages?|documents?|article|paragraph|schema",
        "text that the answer depends on",
        "Write it into the messages",
    ),
    ColumnKind(
        r"reasoning(_content)?|thinking|thoughts?|(\w+_)?cot|chain_of_thought",
        "the reasoning",
        "Put it before the answer, between <think> and </think>",
    ),
    ColumnKind("tool_calls|function_call", "tool calls", "Put them in the assistant's message"),
    ColumnKind("chat_template_kwargs", "settings for the template", "Set them in the template itself"),
    _REJECTED,
    ColumnKind("label|kto_tag", "a mark that the answer is bad", "Remove those rows", only_when_false=True),
]


def is_chat_file(file: str, given: ChatColumns | None = None, *, needs_answers: bool = True) -> bool:
    """Returns whether the file is a table with the usual columns of conversations, or with those that are given."""
    with suppress(DataError, TrainError):
        return bool(_find_main_columns(file, given or ChatColumns(), needs_answers))
    return False


def columns_like_training(
    file: str, trained: ChatColumns, options: Mapping[str, str], *, needs_answers: bool = True
) -> ChatColumns:
    """Returns the columns by which `test` and `predict` read a file.

    They are those that --column names in `options`, or else training's, unless the file has only the usual ones.
    """
    named = {role: name for role, name in options.items() if role != "ignore"}
    if "messages" in named and len(named) > 1:
        raise TrainError(
            "give --column messages=NAME, or the columns of a prompt and its response, not both."
        )
    if named:
        chosen = ChatColumns(**named)
    elif is_chat_file(file, trained, needs_answers=needs_answers):
        chosen = trained
    else:
        chosen = ChatColumns() if is_chat_file(file, needs_answers=needs_answers) else trained
    ignored = [*(trained.ignore or ()), *filter(None, options.get("ignore", "").split(","))]
    return chosen.model_copy(update={"ignore": ignored or None})


def find_columns(file: str, given: ChatColumns, needs_answers: bool) -> tuple[dict[str, Column], list[str]]:
    """Returns the column to read for each role, and the names of all the table's columns.

    Raises unless the table has `messages`, or `prompt` and, if it `needs_answers`, `response`.
    """
    names = _find_main_columns(file, given, needs_answers)
    keys = column_names(file, [_main_column(role, given) for role in names], every_row=True)
    columns = {role: Column([name], _setting(role)) for role, name in names.items()}

    optional: dict[str, Sequence[str]] = dict(BESIDE_EITHER)
    if "prompt" in names:
        optional |= BESIDE_A_PROMPT
    elif needs_answers:  # Then a response answers each conversation that ends in a question.
        optional["response"] = _MAIN["response"]
    return columns | optional_columns(optional, keys, names.values(), given.context, given.ignore), keys


def optional_columns(
    optional: Mapping[str, Sequence[str]],
    keys: Sequence[str],
    read: Iterable[str],
    context: str | None,
    ignored: Sequence[str] | None,
) -> dict[str, Column]:
    """Returns those of the optional roles that a table has among its `keys`, apart from the columns that are `read`.

    `context` is the user's own name for that role's column, which the table must then have.
    """
    columns, optional = {}, {**optional, **({"context": [context]} if context else {})}
    taken = {*read, *(find_column([name], keys) for name in ignored or ())}
    for role, usual in optional.items():
        if name := find_column(usual, [key for key in keys if key not in taken]):
            columns[role] = Column([name], _setting(role), optional=True)
            taken.add(name)
        elif role == "context" and context:
            columns[role] = Column(usual, _setting(role))  # Reading it raises, and lists the table's columns.
    return columns


def unread_kinds(has_prompt: bool, is_training: bool, needs_answers: bool = True) -> list[ColumnKind]:
    """Returns the kinds of column that would change a conversation's meaning if they were left unread."""
    more_prompt = ColumnKind(
        "prompt|instruction|question|query|input|context|passage",
        "a part of the prompt",
        f"Add {column_setting('context', '{name}', is_training)} to put it after the prompt",
    )
    kinds = [kind for kind in _UNREAD_KINDS if needs_answers or kind is not _REJECTED]
    return [more_prompt, *kinds] if has_prompt else kinds


def _find_main_columns(file: str, given: ChatColumns, needs_answers: bool) -> dict[str, str]:
    """Returns the table's own names for `messages`, or else for `prompt` and `response`. Raises if it has neither."""
    layouts = []
    if not (given.prompt or given.response or given.context):
        layouts.append(["messages"])
    if not given.messages:
        layouts.append(["prompt", "response"] if needs_answers else ["prompt"])
    keys: list[str] = []
    for roles in layouts:
        columns = {role: _main_column(role, given) for role in roles}
        keys = column_names(file, list(columns.values()))
        usable = [key for key in keys if key not in (given.ignore or ())]
        found = {role: name for role, column in columns.items() if (name := column.find(usable))}
        if len(found) == len(roles):
            return found
    if not keys:
        raise TrainError(f"{file} has no rows. Give a file with examples.")
    needed = [" and ".join(repr(_main_column(role, given).names[0]) for role in roles) for roles in layouts]
    present = ", ".join(repr(key[:40]) for key in keys[:10])
    raise TrainError(
        f"{file} needs the column(s) {', or '.join(needed)}, and has {present}. Name "
        "yours in `data.columns.messages`, or in `data.columns.prompt` and `data.columns.response`."
    )


def _main_column(role: str, given: ChatColumns) -> Column:
    name = getattr(given, role)
    return Column([name] if name else _MAIN[role], _setting(role))


def _setting(role: str) -> str:
    return f"`data.columns.{role}`"
