"""Checks whether a model that has learnt one tokenizer's ids can read another tokenizer's."""

import re

from megalith.tokenize.base import Tokenizer
from megalith.tokenize.digests import PROBE

_PLACEHOLDER = re.compile(r"\[unused\d+\]")  # BERT's vocabularies leave these for users' own words.
_SAME = ({"[BOS]", "<bos>"}, {"[EOS]", "<eos>"})  # Megatron's spelling of what its T5 adds, and ours.


def changed_ids(original: Tokenizer, other: Tokenizer, *, sentinels_may_move: bool = False) -> str | None:
    """Describes one token or text to which `other` gives other ids than `original`.

    It returns None if `other` only adds tokens, or lacks the last ones. `sentinels_may_move` accepts sentinels with
    other ids, as happens when words are added to the vocabulary file before them.
    """
    kept, movable = {}, original.sentinel_ids[: len(other.sentinel_ids)] if sentinels_may_move else ()
    for token_id in range(min(original.vocab_size, other.vocab_size)):
        before, now = original.id_to_token(token_id) or "", other.id_to_token(token_id)
        if before == now or {before, now} in _SAME:
            kept[token_id] = before
        elif before and token_id not in movable and not _PLACEHOLDER.fullmatch(before):
            return f"id {token_id} is {now!r}, not {before!r}"

    # Equal vocabularies may still differ in casing and splitting rules.
    words = re.findall("[A-Za-z]{1,20}", " ".join(list(kept.values())[:: len(kept) // 200 + 1]))
    texts = [*PROBE.split(), *words, *map(str.title, words), *map(str.__add__, words, words[1:])]
    for text, old, new in zip(texts, original.encode_batch(texts), other.encode_batch(texts), strict=True):
        if old != new and all(token_id in kept for token_id in (*old, *new)):
            return f"{text!r} becomes {new}, not {old}"
    return None
