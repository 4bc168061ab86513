"""Writes four small real tasks from the documentation inside Python's standard library.

topics     Which of five areas of the library a sentence describes. CSV, with `text` and `label`.
subjects   Which of those areas one or two sentences describe. CSV, with `text` and `labels` such as files|numbers.
names      Which words of a lower-cased sentence are names, such as Unicode or HTTP. CoNLL.
questions  Which of a module's functions does something. SQuAD's JSON.

Usage: python examples/stdlib_labelled.py FOLDER
"""

import ast
import csv
import json
import random
import re
import sys
import sysconfig
import tokenize
import warnings
from collections.abc import Iterator
from pathlib import Path

from stdlib_corpus import SKIPPED_FOLDERS, prose

AREAS = {
    "concurrency": "asyncio concurrent multiprocessing queue sched selectors subprocess threading",
    "files": "bz2 filecmp fileinput glob gzip lzma os pathlib posixpath shutil tarfile tempfile zipfile",
    "internet": "email ftplib http imaplib ipaddress mailbox poplib smtplib socket ssl urllib xmlrpc",
    "numbers": "_pydecimal calendar datetime fractions numbers random statistics",
    "windows": "curses idlelib tkinter turtle",
}
ROWS_OF_AN_AREA = 600


def modules() -> Iterator[tuple[str, dict[str, str]]]:
    """Each one's package, and the docstrings of its classes and functions by name."""
    root = Path(sysconfig.get_path("stdlib"))
    wanted = " ".join(AREAS.values()).split()
    for path in sorted(
        path for name in wanted for path in (*root.glob(f"{name}.py"), *root.glob(f"{name}/**/*.py"))
    ):
        if SKIPPED_FOLDERS.isdisjoint(parts := path.relative_to(root).with_suffix("").parts):
            with tokenize.open(path) as file, warnings.catch_warnings(action="ignore"):
                nodes = ast.walk(ast.parse(file.read()))
            named = (node for node in nodes if isinstance(node, ast.ClassDef | ast.FunctionDef))
            yield parts[0], {node.name: text for node in named if (text := ast.get_docstring(node))}


def sentences(text: str) -> list[str]:
    found = (one for paragraph in prose(text) for one in re.split(r"(?<=\.)\s+", paragraph))
    return [one for one in found if 30 < len(one) < 200]


def parts(rows: list) -> Iterator[tuple[str, list]]:
    random.Random(0).shuffle(rows)
    tenth = len(rows) // 10
    return zip(
        ("dev", "test", "train"), (rows[:tenth], rows[tenth : 2 * tenth], rows[2 * tenth :]), strict=True
    )


def joined(rows: list[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Yields every three rows as two: one as it is, and one with the other two texts and their areas."""
    for alone, (first, area), (second, other) in zip(rows[::3], rows[1::3], rows[2::3], strict=False):
        yield alone
        yield f"{first} {second}", "|".join(sorted({area, other}))


def tagged(sentence: str) -> str:
    lines, before = [], "O"
    for place, word in enumerate(re.findall(r"\w+|\S", sentence)):
        is_name = word[place == 0 :] != word[place == 0 :].lower()
        before = "O" if not is_name else "B-NAME" if before == "O" else "I-NAME"
        lines.append(f"{word.lower()} {before}\n")
    return "".join(lines)


def paragraphs(docstrings: dict[str, str]) -> Iterator[dict]:
    summaries = [(name, found[0]) for name, text in docstrings.items() if (found := sentences(text))]
    for start in range(0, len(summaries) - 3, 4):
        some = summaries[start : start + 4]
        name, summary = random.Random(start).choice(some)
        context = " ".join(f"{one}: {text}" for one, text in some)
        answer = {"text": name, "answer_start": context.index(f"{name}: {summary}")}
        yield {"context": context, "qas": [{"question": f"What is for this? {summary}", "answers": [answer]}]}


if __name__ == "__main__":
    folder, found = Path(sys.argv[1]), list(modules())
    folder.mkdir(parents=True, exist_ok=True)
    areas = {package: area for area, packages in AREAS.items() for package in packages.split()}
    topics = {
        one: areas[package] for package, texts in found for text in texts.values() for one in sentences(text)
    }
    shuffled = random.Random(0).sample(list(topics.items()), len(topics))
    even = [row for area in AREAS for row in [row for row in shuffled if row[1] == area][:ROWS_OF_AN_AREA]]
    for part, rows in parts(even):
        with (folder / f"topics.{part}.csv").open("w", newline="", encoding="utf-8") as table:
            csv.writer(table).writerows([("text", "label"), *rows])
        with (folder / f"subjects.{part}.csv").open("w", newline="", encoding="utf-8") as table:
            csv.writer(table).writerows([("text", "labels"), *joined(rows)])
        (folder / f"names.{part}.conll").write_text(
            "\n".join(tagged(text) for text, _ in rows), encoding="utf-8"
        )
    for part, rows in parts([paragraph for _, texts in found for paragraph in paragraphs(texts)]):
        (folder / f"questions.{part}.json").write_text(json.dumps({"data": [{"paragraphs": rows}]}))
