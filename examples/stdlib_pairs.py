"""Writes a small real task for T5: restoring the capitals and punctuation of English sentences.

The sentences come from the documentation inside Python's standard library.
Usage: python examples/stdlib_pairs.py FOLDER
"""

import random
import re
import sys
from pathlib import Path

from stdlib_corpus import documents

ROWS = {"dev": 200, "train": 2400}


def sentences() -> list[str]:
    """Short, distinct, and in characters that T5's vocabulary has."""
    found = (sentence for text in documents() for sentence in re.split(r"(?<=\.)\s+", text))
    plain = (sentence for sentence in found if re.fullmatch(r"[A-Z][A-Za-z ,-]{30,90}\.", sentence))
    return list({stripped(sentence): sentence for sentence in plain}.values())


def stripped(sentence: str) -> str:
    return " ".join(re.findall("[a-z]+", sentence.lower()))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    pool = sentences()
    random.Random(0).shuffle(pool)
    for part, count in ROWS.items():
        targets, pool = pool[:count], pool[count:]
        (folder / f"{part}.src").write_text("".join(f"punctuate: {stripped(t)}\n" for t in targets))
        (folder / f"{part}.tgt").write_text("".join(f"{target}\n" for target in targets))
