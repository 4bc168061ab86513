import json

import pytest

from tests.support import FIXTURES, megalith

VOCAB = FIXTURES / "text/wordpiece_vocab.txt"
BERT = ("--tokenizer-type", "BertWordPieceLowerCase", "--vocab-file", VOCAB)


def test_train_then_encode_and_decode(tmp_path):
    corpus = FIXTURES / "text/corpus.jsonl"
    options = ("--tokenizer-type", "GPT2BPETokenizer", "--vocab-size", 300, "--output", tmp_path)
    assert "300 tokens" in megalith("tokenizer", "train", "--input", corpus, corpus, *options).stdout
    text = "The goose\n\n灯塔 [b]\n"
    ids = megalith("tokenizer", "encode", "--tokenizer", tmp_path, stdin=text).stdout
    assert megalith("tokenizer", "decode", "--tokenizer", tmp_path, stdin=ids).stdout == text


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        ([], ["the", "[UNK]", "[UNK]", "[UNK]"]),
        (["--allow-special"], ["the", "[MASK]"]),
        (["--allow-special", "--template"], ["[CLS]", "the", "[MASK]", "[SEP]"]),
    ],
)
def test_encode(options, tokens):
    arguments = ("tokenizer", "encode", *BERT, *options, "The [MASK]")
    assert json.loads(megalith(*arguments, "--tokens").stdout) == tokens
    assert megalith(*arguments).stdout.split() == [str(VOCAB.read_text().split().index(t)) for t in tokens]


def test_decode_shows_special_tokens_on_request():
    assert megalith("tokenizer", "decode", *BERT, "[2, 4]").stdout == "\n"
    assert megalith("tokenizer", "decode", *BERT, "--keep-special", 2, 4).stdout == "[CLS] [MASK]\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["decode", *BERT, 70], "'70' is not a token id from 0 to 69"),
        (["encode", *BERT, "caf\udce9"], "not valid UTF-8"),
        (["encode", "a"], "Name a tokenizer"),
        (["encode", *BERT, "--tokenizer", VOCAB, "a"], "Drop the other"),
        (["encode", "--tokenizer-library", "sentencepiece", "a"], "SentencePieceTokenizer needs"),
    ],
)
def test_mistakes_exit_with_2(arguments, message):
    result = megalith("tokenizer", *arguments)
    assert result.exit_code == 2
    assert message in result.stderr
