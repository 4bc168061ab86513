"""Renders a chat template as transformers does. It comes with a model, so it runs in jinja2's sandbox."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from megalith.tokenize.errors import TokenizerError

Span = tuple[int, int]

# Unicode keeps these two characters for a program's own use.
_TAG = "\ufdd0\ufdd1\ufdd0"
_MOST_ITEMS = 1 << 24


def render(template: str, variables: Mapping[str, Any], now: datetime) -> tuple[str, list[Span]]:
    """The text, and the parts of it that stand inside {% generation %} tags."""
    try:
        parts = compiled(template).render(variables, strftime_now=now.strftime, range=_ranges()).split(_TAG)
    except TokenizerError:
        raise
    except Exception as error:  # A template can trip over anything.
        raise TokenizerError(f"The chat template fails: {str(error).rstrip('.')}.") from error
    spans, end = [], 0
    for number, part in enumerate(parts):
        spans += [(end, end + len(part))] * (number % 2)
        end += len(part)
    return "".join(parts), spans


@lru_cache(maxsize=16)
def compiled(template: str) -> jinja2.Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
    sandbox.filters["tojson"] = _to_json
    sandbox.globals["raise_exception"] = _refuse
    try:
        return sandbox.from_string(template)
    except jinja2.TemplateSyntaxError as error:
        raise TokenizerError(
            f"The chat template is not valid Jinja, at its line {error.lineno}: {error.message}"
        ) from error


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**"))

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        sizes = [len(side) if isinstance(side, Sequence) else side for side in (left, right)]
        is_repeat = isinstance(left, Sequence) or isinstance(right, Sequence)
        if (abs(right) > 64) if operator == "**" else (is_repeat and sizes[0] * sizes[1] > _MOST_ITEMS):
            raise OverflowError("it builds a value that is too large")
        return super().call_binop(context, operator, left, right)


class _Generation(Extension):
    tags = {"generation"}  # noqa: RUF012  As jinja2 declares it.

    def parse(self, parser: Any) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.CallBlock(self.call_method("_tagged"), [], [], body).set_lineno(line)

    def _tagged(self, caller: Callable[[], str]) -> str:
        return f"{_TAG}{caller()}{_TAG}"


def _ranges() -> Callable[..., range]:
    """The sandbox limits each range, and loops within loops would still run for hours."""
    left = _MOST_ITEMS

    def limited(*limits: int) -> range:
        nonlocal left
        left -= len(numbers := range(*limits))
        if left < 0:
            raise OverflowError("its loops are too long")
        return numbers

    return limited


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML, and sorts."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: object) -> NoReturn:
    raise TokenizerError(f"The chat template refuses these messages: {str(message).rstrip('.')}.")
