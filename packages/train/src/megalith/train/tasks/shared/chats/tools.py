"""Reads a conversation's tools and tool calls from a table's cells."""

from collections.abc import Sequence
from typing import Any

from megalith.indexed_data import read_cell
from megalith.train.errors import TrainError


def tools_in(cell: Any, where: str) -> list[dict[str, Any]]:
    """Returns the descriptions of the tools that a row offers. `where` is the file and the row, for messages."""
    tools = _objects_in(cell, where)
    if tools is None:
        raise TrainError(f"{where}: 'tools' must be a list of the tools' descriptions.")
    return [_without_nulls(tool) for tool in tools]


def calls_in(cell: Any, where: str) -> list[dict[str, Any]]:
    """Returns a message's tool calls, with arguments that are JSON text turned into objects."""
    calls = _objects_in(cell, where)
    functions = [call.get("function") or call for call in calls or ()]
    if calls is None or not all(map(_has_name, functions)):
        raise TrainError(
            f'{where} has a tool call that cannot be read, {str(cell)[:40]!r}. Give {{"name": ..., "arguments": ...}}.'
        )
    for function in functions:
        if isinstance(arguments := read_cell(function.get("arguments"), where), dict):
            function["arguments"] = arguments
    return [{key: value for key, value in call.items() if value is not None} for call in calls]


def drop_filler_arguments(messages: Sequence[dict[str, Any]], tools: Sequence[dict[str, Any]]) -> None:
    """Removes each null argument that is no parameter of its tool.

    Parquet gives all calls in a file the same arguments, and fills those that a call lacks with nulls.
    """
    for message in messages:
        for call in message.get("tool_calls", ()):
            function = call.get("function", call)
            arguments = function.get("arguments")
            if not isinstance(arguments, dict) or None not in arguments.values():
                continue
            if (parameters := _parameters_of(function["name"], tools)) is not None:
                function["arguments"] = {
                    name: value
                    for name, value in arguments.items()
                    if value is not None or name in parameters
                }


def _parameters_of(name: str, tools: Sequence[dict[str, Any]]) -> Any:
    """Returns the parameters of the last tool with that name, or None if there is no such tool."""
    for tool in reversed(tools):
        function = tool.get("function", tool)
        if isinstance(function, dict) and function.get("name") == name:
            schema = function.get("parameters")
            return schema.get("properties", {}) if isinstance(schema, dict) else {}
    return None


def _has_name(function: Any) -> bool:
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _objects_in(cell: Any, where: str) -> list[dict[str, Any]] | None:
    """Returns a cell's object, or its list of them, any of which may be JSON text. Anything else gives None."""
    value = read_cell(cell, where) or []
    items = [read_cell(item, where) for item in (value if isinstance(value, list) else [value])]
    return items if all(isinstance(item, dict) for item in items) else None


def _without_nulls(value: Any) -> Any:
    """Returns a tool's description without the nulls that a table filled it with. A null default is meant."""
    if isinstance(value, dict):
        return {
            key: _without_nulls(item) for key, item in value.items() if item is not None or key == "default"
        }
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
