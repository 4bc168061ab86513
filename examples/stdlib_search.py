"""Writes a small search task from the docstrings of Python's standard library.

A query is the first paragraph of a function's docstring, and its document is the rest.

queries.{train,dev,test}.jsonl  `query`, `positive`, and as `negatives` other documents of the same module.
pairs.{train,dev,test}.csv      Two texts, and a `score`: 2 for one function, 1 for one module, and 0 otherwise.
corpus.txt                      The training documents, one a line.

Usage: python examples/stdlib_search.py FOLDER
"""

import ast
import csv
import json
import random
import sys
import sysconfig
import warnings
from pathlib import Path

NEGATIVES, MOST_WORDS = 2, 48


def documented_functions(path: Path) -> list[tuple[str, str]]:
    """Returns the summary and the rest of each docstring in a module that has both."""
    with warnings.catch_warnings(action="ignore"):
        nodes = ast.walk(ast.parse(path.read_bytes()))
    texts = (ast.get_docstring(node) or "" for node in nodes if isinstance(node, ast.FunctionDef))
    parts = ([part.split()[:MOST_WORDS] for part in text.partition("\n\n")[::2]] for text in texts)
    return list({" ".join(rest): " ".join(summary) for summary, rest in parts if len(rest) >= 12}.items())


def main(folder: Path) -> None:
    """Writes the files. All functions of a module are in the same part."""
    rng, parts = random.Random(0), {"train": [], "dev": [], "test": []}
    modules = map(documented_functions, sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")))
    for number, functions in enumerate(found for found in modules if len(found) > NEGATIVES):
        for document, query in functions:
            others = rng.sample([other for other, _ in functions if other != document], NEGATIVES)
            part = {0: "dev", 1: "test"}.get(number % 8, "train")
            parts[part].append({"query": query, "positive": document, "negatives": others})
    folder.mkdir(parents=True, exist_ok=True)
    for part, rows in parts.items():
        lines = "".join(json.dumps(row) + "\n" for row in rows)
        (folder / f"queries.{part}.jsonl").write_text(lines, encoding="utf-8")
        with (folder / f"pairs.{part}.csv").open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(["text", "text_pair", "score"])
            for number, row in enumerate(rows):
                choices = [rng.choice(rows)["positive"], row["negatives"][0], row["positive"]]
                writer.writerow([row["query"], choices[number % 3], number % 3])
    (folder / "corpus.txt").write_text(
        "".join(row["positive"] + "\n" for row in parts["train"]), encoding="utf-8"
    )
    print(", ".join(f"{len(rows):,} {part} queries" for part, rows in parts.items()))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
