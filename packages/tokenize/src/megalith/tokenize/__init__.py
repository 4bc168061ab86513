"""WordPiece, BPE and SentencePiece tokenizers behind one interface."""

from megalith.tokenize.base import Tokenizer
from megalith.tokenize.building import TOKENIZER_TYPES, build_tokenizer
from megalith.tokenize.errors import TokenizerError
from megalith.tokenize.loading import load_tokenizer
from megalith.tokenize.sentences import split_sentences
from megalith.tokenize.training import train_tokenizer

__all__ = [
    "TOKENIZER_TYPES",
    "Tokenizer",
    "TokenizerError",
    "build_tokenizer",
    "load_tokenizer",
    "split_sentences",
    "train_tokenizer",
]
