"""A digest of all that decides a tokenizer's ids, for the keys of caches."""

import hashlib

import tokenizers

from megalith.tokenize.base import Tokenizer


def definition_digest(tokenizer: Tokenizer) -> str:
    """Returns a digest of the tokenizer's files, settings and chat templates.

    Unlike the `fingerprint`, it changes with any rule, and also with changes that leave the ids alone.
    """
    rules = tokenizer._settings(), tokenizer._roles, tokenizer._around, tokenizer._chat_templates
    digest = hashlib.sha256(repr((tokenizers.__version__, tokenizer._kind, rules)).encode())
    for _, content in sorted(tokenizer._files().items()):
        digest.update(content)
    return digest.hexdigest()
