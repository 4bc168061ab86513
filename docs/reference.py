"""Prints docs/reference.md: the exported names that the manual shows, and the types that their calls need."""

import ast
import importlib
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGES = ("train", "tokenize", "indexed_data", "models", "parallel", "eval")
HEAD = """\
# Python reference

The names meant for users, with the types and errors that their calls need. Import them from `megalith.<package>`; only
aliases and some results' types are not there. Other exports serve the packages themselves, and may change.
A user's mistake raises its package's error, which has a true
`is_user_error`. `python docs/reference.py` prints this page from the docstrings.
"""
_SHOWN_DUNDERS = ("__len__", "__getitem__", "__call__", "__iter__")


def definitions(package: str) -> tuple[dict[str, ast.stmt], set[str]]:
    """The source of each export, type alias and result of an exported function; and the exported names."""
    module = importlib.import_module(f"megalith.{package}")
    files = sorted(Path(module.__path__[0]).rglob("*.py"))
    nodes = [node for path in files for node in ast.parse(path.read_bytes()).body]
    found: dict[str, ast.stmt] = {
        name: node
        for node in nodes
        if isinstance(node, ast.Assign)
        and re.fullmatch(r"_?[A-Z][a-z]\w+", name := ast.unparse(node.targets[0]))
    }
    for name in module.__all__:
        value = getattr(module, name)
        if (inspect.isclass(value) or inspect.isfunction(value)) and value.__module__.startswith("megalith."):
            found[name] = ast.parse(inspect.getsource(value)).body[0]
    results = " ".join(
        ast.unparse(node.returns) for node in found.values() if isinstance(node, ast.FunctionDef)
    )
    classes = {node.name: node for node in nodes if isinstance(node, ast.ClassDef)}
    unexported = {name: classes[name] for name in re.findall(r"\w+", results) if name in classes}
    return unexported | found, found.keys() & set(module.__all__)


def outline(node: ast.stmt, known: dict[str, ast.stmt]) -> Iterator[str]:
    """A definition without its bodies and its private parts."""
    if isinstance(node, ast.FunctionDef):
        shown = (
            "property",
            "cached_property",
            "classmethod",
            "staticmethod",
            "abstractmethod",
            "contextmanager",
        )
        yield from (f"@{name}" for name in map(ast.unparse, node.decorator_list) if name in shown)
        result = f" -> {ast.unparse(node.returns)}" if node.returns and node.name != "__init__" else ""
        head = f"def {node.name}({ast.unparse(node.args)}){result}"
        yield from textwrap.wrap(head, 116, subsequent_indent=" " * 8, break_long_words=False)
        yield from _comment(ast.get_docstring(node))
    elif isinstance(node, ast.ClassDef):
        bases = [
            name for name in map(ast.unparse, node.bases) if name in known or "Error" in name or "nn." in name
        ]
        yield f"class {node.name}" + (f"({', '.join(bases)})" if bases else "")
        yield from _comment(ast.get_docstring(node))
        if node.name.endswith("Config"):
            yield from _comment("Its fields are in options.md.")
        else:
            yield from (f"    {line}" for line in _members(node, known))
    else:
        yield ast.unparse(node)


def _members(node: ast.ClassDef, known: dict[str, ast.stmt]) -> Iterator[str]:
    for member, following in itertools.zip_longest(node.body, node.body[1:]):
        if isinstance(member, ast.FunctionDef | ast.ClassDef):
            if member.name in ("__init__", *_SHOWN_DUNDERS) or not member.name.startswith("_"):
                yield from outline(member, known)
        elif isinstance(member, ast.Assign | ast.AnnAssign):
            text = ast.unparse(member)
            if not text.startswith(("_", "model_config")):
                yield re.sub(
                    r" = field\((default_factory=(\w+))?.*", lambda m: f" = {m[2]}()" if m[2] else "", text
                )
                if isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant):
                    yield from _comment(str(following.value.value))


def _comment(docstring: str | None) -> Iterator[str]:
    return (f"    # {line}" for line in (docstring or "").splitlines() if line.strip())


def shown_names(package: str, known: dict[str, ast.stmt], exports: set[str]) -> list[str]:
    manual = (page for page in ROOT.glob("docs/*.md") if page.stem not in ("options", "reference"))
    text = "\n".join(page.read_text("utf-8") for page in (*manual, ROOT / "packages" / package / "README.md"))
    code = " ".join(re.findall(r"```python.*?```|`[^`\n]+`", text, re.DOTALL))
    names = {
        name for name in exports if name.endswith(("Error", "Samples")) or re.search(rf"\b{name}\b", code)
    }
    while needed := _types_in(names, known) - names:
        names |= needed
    # `sweep` and `Sweep` would tie, and a set gives them in any order.
    return sorted(names, key=lambda name: (name.lower(), name))


def _types_in(names: set[str], known: dict[str, ast.stmt]) -> set[str]:
    lines = (line for name in names for line in outline(known[name], known))
    signatures = " ".join(line for line in lines if not line.lstrip().startswith("#"))
    return set(re.findall(r"\b_?[A-Z]\w+", signatures)) & known.keys()


def page() -> str:
    parts = [HEAD]
    for package in PACKAGES:
        known, exports = definitions(package)
        entries = ("\n".join(outline(known[name], known)) for name in shown_names(package, known, exports))
        parts.append(f"## megalith.{package}\n\n```text\n" + "\n\n".join(entries) + "\n```\n")
    return "\n".join(parts)


if __name__ == "__main__":
    print(page(), end="")
