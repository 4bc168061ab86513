"""The digests that identify a tokenizer in dataset records, checkpoints and cache keys."""

import hashlib
import json
import re
from typing import TYPE_CHECKING

import tokenizers

if TYPE_CHECKING:
    from megalith.tokenize.base import Tokenizer

# These tokens may be appended to a vocabulary for a model's sake, without changing the ids of any text.
_ADDITION = re.compile(r"<extra_id_\d+>|<(pad|cls|sep|mask|bos|eos)>")
# Stored fingerprints depend on this text, so it must never change.
PROBE = "The Café's 1,234.5 naïve tokens (aren't they?) 我们今天在北京学习中文"
# Stored behaviour digests depend on these texts, so a change needs a new version number. No text begins or ends with
# white space, because SentencePiece and the files that are converted from it disagree there.
_BEHAVIOUR_VERSION = 1
_GAPS = ("", " ", "  ", "    ", "\t", " \t", "\n", "\n\n", " \n ", "\r\n")
_WORDS = (
    *("the", "McCoy", "ÉTÉ", "0", "12", "1234567", "3.14", ".", "?!", "...", "--", "'s", "'LL", "_(/", "$"),
    *("Привет", "中文", "ひらがな", "한국어", "مرحبا", "हिन्दी", "ไทย", "²", "“", "😀"),
)
RULE_PROBES = [" ".join(left + gap + right for right in _WORDS) for left in _WORDS for gap in _GAPS]


def fingerprint(tokenizer: "Tokenizer", size: int) -> str:
    """Returns a digest of the first `size` tokens of the vocabulary, and of the ids of some sample texts."""
    tokens = [tokenizer.id_to_token(i) or "" for i in range(size)]
    while tokens and _ADDITION.fullmatch(tokens[-1]):
        tokens.pop()
    words = re.findall("[A-Za-z]{1,20}", " ".join(tokens[:: len(tokens) // 200 + 1]))
    probes = [PROBE, " ".join(words), " ".join(words).title(), " ".join(map(str.__add__, words, words[1:]))]
    # Few texts would show that Jieba has split the words, so it is named.
    word_splitter = ["jieba"] if tokenizer._kind == "jieba" else []
    content = json.dumps([tokens, tokenizer.encode_batch(probes, allow_special=True), *word_splitter])
    return hashlib.sha256(content.encode()).hexdigest()[:32]


def behaviour(tokenizer: "Tokenizer") -> str:
    """Returns the version of `RULE_PROBES` and a digest of their ids."""
    digest = hashlib.sha256(json.dumps(tokenizer.encode_batch(RULE_PROBES, allow_special=True)).encode())
    return f"{_BEHAVIOUR_VERSION}-{digest.hexdigest()[:32]}"


def definition_digest(tokenizer: "Tokenizer") -> str:
    """Returns a digest of the tokenizer's files, settings and chat templates.

    Unlike the `fingerprint`, it changes with any rule, and also with changes that leave the ids alone.
    """
    rules = tokenizer._settings(), tokenizer._roles, tokenizer._around, tokenizer._chat_templates
    digest = hashlib.sha256(repr((tokenizers.__version__, tokenizer._kind, rules)).encode())
    for _, content in sorted(tokenizer._files().items()):
        digest.update(content)
    return digest.hexdigest()
