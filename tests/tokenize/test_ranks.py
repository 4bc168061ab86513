"""Megatron's other tokenizer types."""

import base64
import json
from itertools import pairwise

import pytest
import regex

from megalith.tokenize import build_tokenizer
from tests.tokenize.conftest import corpus, pieces

TOKENS = [
    *(bytes([byte]) for byte in range(256)),
    b"he",
    b" t",
    b"th",
    b" the",
    b"in",
    b"12",
    b"oa",
    b"oat",
    b" b",
]
LLAMA_3 = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SPELT = [base64.b64encode(token).decode() for token in TOKENS]


def by_rank(word):
    """Tiktoken's rule: join the neighbours that make the lowest rank."""
    parts = [word] if word in TOKENS else [bytes([byte]) for byte in word]
    while joins := [(TOKENS.index(a + b), n) for n, (a, b) in enumerate(pairwise(parts)) if a + b in TOKENS]:
        place = min(joins)[1]
        parts[place : place + 2] = [parts[place] + parts[place + 1]]
    return list(map(TOKENS.index, parts))


def test_ranked_vocabularies(tmp_path):
    (tmp_path / "ranks").write_text("".join(f"{token} {rank}\n" for rank, token in enumerate(SPELT)))
    (tmp_path / "ranks.json").write_text(json.dumps([{"token_bytes": token} for token in SPELT]))
    llama = build_tokenizer("Llama3Tokenizer", model=tmp_path / "ranks")
    for text in (*corpus()[:5], "the 12123  boat é\n"):
        expected = [rank for word in regex.findall(LLAMA_3, text) for rank in by_rank(word.encode())]
        assert llama.encode(text) == expected and llama.decode(expected) == text
    assert (llama.vocab_size, llama.eod_id) == (len(TOKENS) + 256, len(TOKENS) + 1)
    for pattern in ("v1", "v2"):
        tik = build_tokenizer("TikTokenizer", model=tmp_path / "ranks.json", pattern=pattern, reserved_ids=5)
        assert tik.encode("in the 12") == [
            5 + rank for word in (b"in", b" the", b" ", b"1", b"2") for rank in by_rank(word)
        ]
        assert tik.eod_id == 2


def test_bare_ids():
    null = build_tokenizer("NullTokenizer", vocab_size=10)
    assert (null.encode("3 0 9"), null.eod_id, null.vocab_size) == ([3, 0, 9], 10, 11)


@pytest.mark.parametrize("type", ["GPTSentencePieceTokenizer", "Llama2Tokenizer"])
def test_these_add_no_rows_to_a_sentencepiece_model(type, tmp_path):
    (tmp_path / "model").write_bytes(pieces(vocab_size=60))
    tokenizer = build_tokenizer(type, model=tmp_path / "model")
    assert (tokenizer.vocab_size, tokenizer.eod_id) == (60, 2)
