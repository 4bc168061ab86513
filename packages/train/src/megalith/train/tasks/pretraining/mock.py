"""Made-up documents, for trying settings and speed without data."""

import os
from pathlib import Path

import numpy as np

from megalith.indexed_data import IndexedDatasetWriter
from megalith.tokenize import Tokenizer

_DOCUMENTS = {"training": 2000, "validation": 200, "test": 200}
_SENTENCES, _LONGEST_SENTENCE = 16, 256


def mock_dataset(part: str, tokenizer: Tokenizer, cache_dir: str | None) -> str:
    """Returns the prefix of a dataset whose documents count upward from 1. It is written on first use."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    size, end = tokenizer.vocab_size, [tokenizer.eod_id] if tokenizer.eod_id is not None else []
    prefix = Path(cache_dir or home / "megalith" / "mock") / "-".join(map(str, ["mock", part, size, *end]))
    if not Path(f"{prefix}.idx").exists():
        prefix.parent.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng([*_DOCUMENTS].index(part))
        with IndexedDatasetWriter(prefix, vocab_size=size) as writer:
            for lengths in rng.integers(1, _LONGEST_SENTENCE, (_DOCUMENTS[part], _SENTENCES)):
                ids = np.append(np.arange(1, lengths.sum() + 1) % size, np.array(end, dtype=int))
                writer.add_document(np.split(ids, lengths.cumsum()[:-1]))
    return str(prefix)
