"""Writes the English documentation inside Python's standard library as JSON Lines: about 2 MB of real text.

Usage: python examples/stdlib_corpus.py OUTPUT.jsonl
"""

import ast
import json
import random
import re
import sys
import sysconfig
import tokenize
import warnings
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

SKIPPED_FOLDERS = {"site-packages", "dist-packages", "test", "tests", "idle_test", "lib2to3", "encodings"}
DOCUMENT_CHARACTERS = 2000


def docstrings() -> Iterator[list[str]]:
    """Those of each module. The files are parsed, never imported."""
    root = Path(sysconfig.get_path("stdlib"))
    for path in sorted(root.rglob("*.py")):
        if SKIPPED_FOLDERS.isdisjoint(path.relative_to(root).parts):
            with tokenize.open(path) as file, warnings.catch_warnings(action="ignore"):
                tree = ast.parse(file.read())
            holders = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
            yield [ast.get_docstring(node) or "" for node in ast.walk(tree) if isinstance(node, holders)]


def prose(text: str) -> Iterator[str]:
    """The paragraphs that are sentences, and not code, tables or headings."""
    for paragraph in re.split(r"\n\s*\n", text):
        line = " ".join(paragraph.split())
        letters = sum(character.isalpha() or character == " " for character in line)
        if line.count(" ") >= 3 and letters > 0.85 * len(line) and ">>>" not in line:
            yield line


def documents() -> Iterator[str]:
    seen: set[str] = set()  # A repeated paragraph would leak from training into validation.
    for texts in (*([text] for text in topics.values()), *docstrings()):
        document = ""
        for paragraph in prose("\n\n".join(texts)):
            if paragraph not in seen:
                seen.add(paragraph)
                document += paragraph + "\n\n"
            if len(document) > DOCUMENT_CHARACTERS:
                yield document.strip()
                document = ""
        if document:
            yield document.strip()


if __name__ == "__main__":
    corpus = list(documents())
    random.Random(0).shuffle(corpus)  # Validation takes the end of the file.
    Path(sys.argv[1]).write_text("".join(json.dumps({"text": text}) + "\n" for text in corpus))
