"""The recipe for datatrove gives `preprocess` the good documents, each once."""

import json
import random
import subprocess
import sys

import pytest

from megalith.indexed_data import IndexedDataset
from megalith.tokenize import build_tokenizer
from tests.support import FIXTURES, ROOT, megalith

VOCAB = FIXTURES / "text" / "wordpiece_vocab.txt"


@pytest.mark.slow
def test_near_duplicates_and_junk_are_gone(tmp_path):
    rng, words = (
        random.Random(0),
        [word for word in VOCAB.read_text().split() if word.isalpha() and len(word) > 2],
    )
    good = [f"the and {' '.join(rng.choices(words, k=400))}" for _ in range(10)]
    texts = [*good, *(f"{text} the" for text in good[:4]), "### 404 ###"]
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw/web.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    subprocess.run(
        [sys.executable, ROOT / "examples/datatrove_clean.py", "raw", "clean"], cwd=tmp_path, check=True
    )
    tokenizer = ["--tokenizer-type", "BertWordPieceCase", "--vocab-file", VOCAB]
    megalith(
        "preprocess",
        "--input",
        tmp_path / "clean/text/*.jsonl.gz",
        *tokenizer,
        "--output-prefix",
        tmp_path / "p",
    )
    expected = build_tokenizer("BertWordPieceCase", vocab_file=VOCAB).encode_batch(good)
    kept = [ids[:50].tolist() for ids in IndexedDataset(tmp_path / "p_text_document")]
    assert sorted(kept) == sorted(ids[:50] for ids in expected)
