"""WordPiece, BPE and SentencePiece tokenizers behind one interface."""

from megalith.tokenize._common.chats import split_reasoning
from megalith.tokenize.base import Tokenizer
from megalith.tokenize.building import TOKENIZER_TYPES, build_tokenizer
from megalith.tokenize.chat.chat import Answer, Chat, EncodedChat, RenderedChat, with_plain_chat
from megalith.tokenize.chat.messages import REASONING_KEYS
from megalith.tokenize.comparing import changed_ids
from megalith.tokenize.digests import definition_digest
from megalith.tokenize.encoding.padding import PaddedBatch
from megalith.tokenize.errors import TokenizerError, TokenizerHubError
from megalith.tokenize.extending import (
    spacing_like,
    with_characters,
    with_special_tokens,
)
from megalith.tokenize.files.destination import check_destination
from megalith.tokenize.hf.exports import save_none_for_transformers
from megalith.tokenize.loading import load_tokenizer
from megalith.tokenize.round_trip import find_changed, find_unspellable
from megalith.tokenize.sentences import split_sentences
from megalith.tokenize.training import train_tokenizer

__all__ = [
    "REASONING_KEYS",
    "TOKENIZER_TYPES",
    "Answer",
    "Chat",
    "EncodedChat",
    "PaddedBatch",
    "RenderedChat",
    "Tokenizer",
    "TokenizerError",
    "TokenizerHubError",
    "build_tokenizer",
    "changed_ids",
    "check_destination",
    "definition_digest",
    "find_changed",
    "find_unspellable",
    "load_tokenizer",
    "save_none_for_transformers",
    "spacing_like",
    "split_reasoning",
    "split_sentences",
    "train_tokenizer",
    "with_characters",
    "with_plain_chat",
    "with_special_tokens",
]
