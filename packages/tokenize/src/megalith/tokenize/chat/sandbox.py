"""Renders a chat template as transformers does. It comes with a model, so it runs in jinja2's sandbox."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from megalith.tokenize.errors import TokenizerError

Span = tuple[int, int]

# Unicode keeps these characters for a program's own use.
INVISIBLE = "\ufdd5"
"""The template sees this character, and its output loses it."""
_GENERATION_TAG = "\ufdd0\ufdd1\ufdd0"

_BASE_STEPS = 1 << 20
_ITEMS_PER_STEP = 256
_MOST_SECONDS_PER_STEP = 1e-5
_PADDINGS = ("center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice")
_BUDGET = "step budget"  # No template can spell this name.


def render(template: str, variables: Mapping[str, Any], now: datetime) -> tuple[str, list[Span]]:
    """Returns the text, and the parts of it that stand inside {% generation %} tags."""
    given = {**variables, "strftime_now": now.strftime, _BUDGET: _Budget(variables["messages"])}
    try:
        parts = compiled(template).render(given).replace(INVISIBLE, "").split(_GENERATION_TAG)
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
    """Compiles a template in the sandbox, with transformers' filters and a limit on its work."""
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
    sandbox.filters |= {
        "tojson": _to_json,
        "charged": _charged,
        "charged_items": _charged_items,
        "charged_width": _charged_width,
    }
    sandbox.globals |= {"raise_exception": _refuse, "range": range}
    try:
        return sandbox.from_string(_Metering().visit(sandbox.parse(template)).set_environment(sandbox))
    except jinja2.TemplateSyntaxError as error:
        raise TokenizerError(
            f"The chat template is not valid Jinja, at its line {error.lineno}: {error.message}"
        ) from error
    except (SyntaxError, RecursionError, MemoryError) as error:  # These are the limits of Python's compiler.
        raise TokenizerError("The chat template is nested too deeply. Simplify it.") from error


class _Budget:
    """Counts the work of one rendering. A loop's turn is a step, and so is each value that is built or printed.

    A long value costs more. Published templates loop over the messages within a loop over the messages, and copy
    the text so far for each message, so the limit allows for both.
    """

    def __init__(self, messages: Sequence[Mapping[str, Any]]) -> None:
        characters = sum(len(message.get("content") or "") for message in messages)
        self._left = _BASE_STEPS + 16 * len(messages) * (len(messages) + characters // _ITEMS_PER_STEP)
        self._deadline, self._charges = time.thread_time() + self._left * _MOST_SECONDS_PER_STEP, 0

    def charge(self, items: int) -> None:
        """Counts one step on a value of so many items. Raises once the budget or the time is used up."""
        self._left -= 1 + items // _ITEMS_PER_STEP
        self._charges += 1
        # The clock catches steps that are slow by themselves, such as searches in a long list.
        if self._left < 0 or (self._charges % 64 == 0 and time.thread_time() > self._deadline):
            raise OverflowError("its loops are too long, or it builds a value that is too large")


@jinja2.pass_context
def _charged(context: Context, value: Any) -> Any:
    """Counts the size of a value that the template built or prints against its budget, and returns the value."""
    if isinstance(value, range):  # It takes no memory until a filter makes a list of it.
        context.parent[_BUDGET].charge(len(value) * _ITEMS_PER_STEP)
    else:
        context.parent[_BUDGET].charge(len(value) if isinstance(value, str | list | tuple) else 0)
    return value


@jinja2.pass_context
def _charged_width(context: Context, width: Any) -> Any:
    """Counts the width of a padding against the template's budget before it is built."""
    context.parent[_BUDGET].charge(abs(width) if isinstance(width, int) else 0)
    return width


@jinja2.pass_context
def _charged_items(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    """Yields the items of a loop, and charges a step for each."""
    budget = context.parent[_BUDGET]
    for item in items:
        budget.charge(0)
        yield item


class _Metering(NodeTransformer):
    """Rewrites a template so that its loops, calls, operators and output are charged to the budget."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        """Returns the node with its charges added."""
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _filtered(node.iter, "charged_items")
        elif isinstance(node, nodes.Output):
            node.nodes = [child if _is_cheap(child) else _filtered(child, "charged") for child in node.nodes]
        elif isinstance(node, nodes.CallBlock):  # Jinja needs a bare call there.
            node.call = node.call.node  # type: ignore[assignment]
        elif isinstance(node, nodes.Call | nodes.Filter | nodes.Concat | nodes.Add | nodes.Mod | nodes.Mul):
            if isinstance(node, nodes.Call | nodes.Filter) and _name_of(node) in _PADDINGS:
                node.args = [_filtered(argument, "charged_width") for argument in node.args]
                for keyword in node.kwargs:
                    keyword.value = _filtered(keyword.value, "charged_width")
            return _filtered(node, "charged")
        return node


def _name_of(node: nodes.Call | nodes.Filter) -> str | None:
    return node.name if isinstance(node, nodes.Filter) else getattr(node.node, "attr", None)


def _is_cheap(node: nodes.Node) -> bool:
    """Returns whether printing the node needs no charge, since it is a short text or has been charged already."""
    is_short = isinstance(node, nodes.TemplateData) and len(node.data) < _ITEMS_PER_STEP
    return is_short or (isinstance(node, nodes.Filter) and node.name == "charged")


def _filtered(node: nodes.Node, name: str) -> nodes.Filter:
    return nodes.Filter(node, name, [], [], None, None, lineno=node.lineno)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Charges a repetition or a power before it is computed, since one alone can fill the memory."""

    intercepted_binops = frozenset(("*", "**"))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Charges for the size of the result, and then computes it."""
        if isinstance(left, Sequence) or isinstance(right, Sequence):
            first, second = (len(side) if isinstance(side, Sequence) else side for side in (left, right))
            context.parent[_BUDGET].charge(max(0, first * second))
        elif isinstance(left, int) and isinstance(right, int):
            bits = (
                left.bit_length() * abs(right) if operator == "**" else left.bit_length() + right.bit_length()
            )
            context.parent[_BUDGET].charge(bits * _ITEMS_PER_STEP)
        return super().call_binop(context, operator, left, right)


class _Generation(Extension):
    """Implements transformers' {% generation %} tag, which marks the text that the assistant writes."""

    tags = {"generation"}  # noqa: RUF012  As jinja2 declares it.

    def parse(self, parser: Any) -> nodes.Node:
        """Parses the tag's body into a call that puts a mark before and after it."""
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_tagged"), [], [], body).set_lineno(line)

    def _tagged(self, caller: Callable[[], str]) -> str:
        return f"{_GENERATION_TAG}{caller()}{_GENERATION_TAG}"


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Implements transformers' `tojson` filter. Jinja's own would escape HTML and sort the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: object) -> NoReturn:
    raise TokenizerError(f"The chat template refuses these messages: {str(message).rstrip('.')}.")
