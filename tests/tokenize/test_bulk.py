import itertools
import json
import pickle
import random
import sys
from unittest import mock

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from megalith.tokenize import load_tokenizer
from tests.tokenize.conftest import corpus, trained

NEW_LETTER = "\u088f"  # Of Unicode 17, which only one of the libraries may know.
AWKWARD = [
    "<|endoftext|>",
    "<extra_id_1>",
    "'s",
    "'LL",
    " ",
    "  ",
    "\r\n",
    "\x1c",
    "\x85",
    "\xa0",
    "\0",
    "the",
]
AWKWARD += ["\u2028", "\ufeff", "e\u0301", "²", "👩‍🔬", NEW_LETTER]
TEXTS = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=4), max_size=12).map("".join)


def as_lists(batch):
    return [list(ids) for ids in batch]


def edited(folder, change):
    trained("GPT2BPETokenizer").save(folder)
    description = json.loads((folder / "tokenizer.json").read_text())
    change(description)
    (folder / "tokenizer.json").write_text(json.dumps(description))
    return load_tokenizer(folder / "tokenizer.json", extra_ids=2)


def merge_across_the_new_letter(description):
    """Makes the ids show whether "a" and the letter's first byte fell into one word."""
    model = description["model"]
    for pair in ("aà", "ĠĠ", "ĊĊ", "ĊĠ", "ĠĊ", ">Ĝ", "ĠÂ"):  # And where white space was cut.
        model["vocab"].setdefault(pair, len(model["vocab"]))
        model["merges"].append(list(pair))


def split_digits_first(description):
    merge_across_the_new_letter(description)
    steps = [{"type": "Digits", "individual_digits": True}, description["pre_tokenizer"]]
    description["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}


def shuffle_ids(description):
    vocab = description["model"]["vocab"]
    tokens = [token for token in vocab if token != "<|endoftext|>"]
    ids = random.Random(0).sample([vocab[token] for token in tokens], len(tokens))
    vocab.update(zip(tokens, ids, strict=True))


@pytest.fixture(
    scope="module",
    params=itertools.product(["gigatoken", "BPE", "digits", "WordPiece"], [False, True]),
    ids=str,
)
def pair(request, tmp_path_factory):
    kind, allow_special = request.param
    change = split_digits_first if kind == "digits" else merge_across_the_new_letter
    tokenizer = edited(tmp_path_factory.mktemp("bpe"), change)
    if kind == "WordPiece":
        tokenizer = trained("BertWordPieceLowerCase")
    with mock.patch.dict(sys.modules, {} if kind == "gigatoken" else {"gigatoken": None}):
        return tokenizer, tokenizer.bulk_encoder(allow_special=allow_special), allow_special


@settings(max_examples=150)
@given(text=TEXTS)
@example(text=f"a{NEW_LETTER}")
@example(text="a  <|endoftext|>\x1c  \n b\x85c\x0bd [MASK]\n\n1  23\n\n")
def test_odd_text_gets_the_same_ids(pair, text):
    tokenizer, encode, allow_special = pair
    assert as_lists(encode([text])) == [tokenizer.encode(text, allow_special=allow_special)]


@pytest.mark.parametrize(
    "change",
    [
        shuffle_ids,
        lambda description: random.Random(0).shuffle(description["model"]["merges"]),
        lambda description: description["model"].update(merges=description["model"]["merges"][::2]),
        lambda description: description["model"]["merges"].extend(description["model"]["merges"][:9]),
        lambda description: description["pre_tokenizer"].update(add_prefix_space=True),
        lambda description: description.update(normalizer={"type": "Lowercase"}),
    ],
)
def test_unusual_vocabularies_get_the_same_ids(change, tmp_path):
    tokenizer = edited(tmp_path, change)
    assert as_lists(tokenizer.bulk_encoder()(corpus())) == tokenizer.encode_batch(corpus())


def test_a_used_encoder_can_go_to_a_worker(type):
    encode, texts = trained(type).bulk_encoder(), [*corpus(), "", "[MASK] </s> <|endoftext|>"]
    encode(texts)
    assert as_lists(pickle.loads(pickle.dumps(encode))(texts)) == trained(type).encode_batch(texts)


def test_gigatoken_is_used_when_it_is_installed(monkeypatch):
    pytest.importorskip("gigatoken")
    tokenizer = trained("GPT2BPETokenizer")
    [fast] = tokenizer.bulk_encoder()(["the café"])
    monkeypatch.setitem(sys.modules, "gigatoken", None)
    assert as_lists(tokenizer.bulk_encoder()(["the café"])) == [fast.tolist()]


def test_remembered_words_are_forgotten_when_there_are_too_many(monkeypatch):
    monkeypatch.setattr("megalith.tokenize.encoding.fast_bulk._MOST_CACHED_WORDS", 20)
    tokenizer = trained("BertWordPieceCase")
    encode, texts = tokenizer.bulk_encoder(), [*corpus(), "x" * 150, "the end"]
    assert [list(encode([text])[0]) for text in texts] == tokenizer.encode_batch(texts)
    assert len(encode._known) < 25


def test_an_added_token_with_a_space_in_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gigatoken", None)
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    tokenizer = edited(
        tmp_path, lambda d: d["added_tokens"].append({"id": 350, "content": "of the", **flags})
    )
    assert as_lists(tokenizer.bulk_encoder()(["of the"])) == [[350]]
