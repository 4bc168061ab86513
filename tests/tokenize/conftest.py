import functools
import io
import json

import pytest
import sentencepiece

from megalith.tokenize import train_tokenizer
from tests.support import FIXTURES

CLASSIC_FILES = {
    "BertWordPieceLowerCase": {"vocab_file": "vocab.txt"},
    "BertWordPieceCase": {"vocab_file": "vocab.txt"},
    "GPT2BPETokenizer": {"vocab_file": "vocab.json", "merge_file": "merges.txt"},
    "JiebaBPETokenizer": {"vocab_file": "tokenizer.json"},
    "SentencePieceTokenizer": {"model": "tokenizer.model"},
    "Llama2Tokenizer": {"model": "tokenizer.model"},
}
TRAINABLE_SIZES = {
    "BertWordPieceLowerCase": 150,
    "BertWordPieceCase": 150,
    "GPT2BPETokenizer": 350,
    "JiebaBPETokenizer": 350,
    "SentencePieceTokenizer": 70,
    "Llama2Tokenizer": 400,
}


def corpus():
    return [json.loads(line)["text"] for line in (FIXTURES / "text/corpus.jsonl").read_text().splitlines()]


def pieces(**options):
    """The bytes of a SentencePiece model."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus()), model_writer=model, minloglevel=2, **options
    )
    return model.getvalue()


@functools.cache
def trained(type):
    return train_tokenizer(type, corpus(), TRAINABLE_SIZES[type])


@pytest.fixture(params=TRAINABLE_SIZES)
def type(request):
    return request.param
