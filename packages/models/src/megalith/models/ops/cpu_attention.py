"""Attention on a CPU for sequences of mixed lengths. Only a CPU knows the lengths without waiting for them."""

from itertools import groupby

import torch
from torch import Tensor

from ..packing import Packing
from .padded_attention import AttentionRule, attend_in_rows, attend_unpadded
from .sequences import Sequences

# One turn of a loop over the sequences costs as much as this many scores.
_SCORES_PER_TURN = 20_000
# Lengths are grouped by multiples of this, or of an eighth of their next power of two.
_LENGTH_STEP = 16


def attend_on_cpu(
    query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, rule: AttentionRule
) -> Tensor:
    """Attends to packed [tokens, heads, width] tensors, in whichever way wastes the least time on padding."""
    lengths = sequences.query_starts.diff().tolist(), sequences.key_starts.diff().tolist()
    if not _loop_pays(*lengths, query.shape[1], sequences, rule):
        return attend_in_rows(query, key, value, sequences, rule)
    if query.dtype == torch.float32:
        return _attend_one_by_one(query, key, value, *lengths, sequences, rule)
    # In half precision oneDNN builds kernels for each new shape, which takes longer than one sequence's products.
    if rule.dropout and not rule.window and sequences.bias is None and sequences.key_rows is None:
        return _attend_in_groups(query, key, value, *lengths, rule)
    with torch.autocast("cpu", enabled=False):
        return _attend_one_by_one(query.float(), key.float(), value.float(), *lengths, sequences, rule).to(
            query.dtype
        )


def _loop_pays(
    query_lengths: list[int], key_lengths: list[int], heads: int, sequences: Sequences, rule: AttentionRule
) -> bool:
    """Returns whether taking the sequences one by one saves more on padding than its turns cost."""
    padded = sequences.queries.real.numel() * sequences.keys.real.shape[1]
    if rule.window:
        key_lengths = [min(length, 3 * rule.window) for length in key_lengths]
    needed = sum(queries * keys for queries, keys in zip(query_lengths, key_lengths, strict=True))
    return (padded - needed) * heads > _SCORES_PER_TURN * len(key_lengths)


def _attend_one_by_one(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_lengths: list[int],
    key_lengths: list[int],
    sequences: Sequences,
    rule: AttentionRule,
) -> Tensor:
    """Attends within each sequence on its own, without any padding."""
    key, value = sequences.gather_keys(key), sequences.gather_keys(value)
    bias, with_surplus = sequences.bias_table(rule.causal), [*key_lengths, len(key) - sum(key_lengths)]
    runs = zip(query.split(query_lengths), key.split(with_surplus), value.split(with_surplus), strict=False)
    outputs = [
        attend_unpadded(
            one[None].transpose(1, 2), keys[None].transpose(1, 2), values[None].transpose(1, 2), bias, rule
        )
        for one, keys, values in runs
        if len(one)
    ]
    return torch.cat(outputs, dim=1).squeeze(0)


def _attend_in_groups(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_lengths: list[int],
    key_lengths: list[int],
    rule: AttentionRule,
) -> Tensor:
    """Sorts the sequences by length, and pads those of about the same length into one batch."""
    queries, keys, values = query.split(query_lengths), key.split(key_lengths), value.split(key_lengths)
    outputs = dict(enumerate(queries))  # A sequence without queries has an empty output.
    order = sorted((n for n, length in enumerate(query_lengths) if length), key=key_lengths.__getitem__)
    for width, members in groupby(order, lambda n: _rounded(key_lengths[n])):
        group = list(members)
        asked, seen = [query_lengths[n] for n in group], [key_lengths[n] for n in group]
        batch = Sequences.between(
            Packing.from_lengths(torch.tensor(asked), _rounded(max(asked))),
            Packing.from_lengths(torch.tensor(seen), width),
        )
        query, key, value = (torch.cat([part[n] for n in group]) for part in (queries, keys, values))
        outputs.update(zip(group, attend_in_rows(query, key, value, batch, rule).split(asked), strict=True))
    return torch.cat(list(outputs.values()))


def _rounded(length: int) -> int:
    """Returns the padded length of the group that a sequence belongs to."""
    step = max(_LENGTH_STEP, (1 << (length - 1).bit_length()) // 8)
    return max(1, -(-length // step)) * step
