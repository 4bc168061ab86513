"""Prepares a batch on the host: checks it, packs its tokens, and computes the indices that the model needs.

The sizes of these indices depend on the data, so computing them on a GPU would make the host wait.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .config import BertConfig, GptConfig, HeadConfig, ModelConfig, T5Config, TransformerConfig
from .errors import ModelError
from .layers.heads import vocab_size
from .ops.sequences import shared_prefix_inputs
from .packing import Packing


class PreparedBatch(NamedTuple):
    """Holds a batch that is ready to run: move `inputs` to the model's device and call `model(**inputs)`."""

    inputs: dict[str, Tensor]
    """The packed tokens, their layout and their labels. Only the model needs to understand them."""
    counts: dict[str, int]
    """How many terms each summed loss has."""


def prepare_batch(config: ModelConfig, batch: Mapping[str, Tensor | np.ndarray]) -> PreparedBatch:
    """Checks a right-padded batch and strips its padding. A negative label means that nothing is predicted.

    Every family takes `tokens` [batch, length], `lengths` [batch] and `labels`.
    BERT: `labels` and `token_types` [batch, length]; optionally `sentence_labels` [batch].
    GPT: `labels` [batch, length], already shifted; optionally `positions` and `documents`, of that shape.
    In place of `documents`, `branches` is 0 in a row's shared prefix and then numbers the continuations after it.
    A token sees the prefix and its own branch, and `positions` must count on from the prefix in each branch.
    T5: `decoder_tokens` and `labels` [batch, target length].
    With a task's head, `labels` are [batch] classes or numbers, [batch, length] tags, or [batch, 2] ends of spans.
    A multi-label head takes [batch, labels] of 0 and 1, and an embedding head needs no labels.
    """
    head = getattr(config, "head", None)
    numbers = {"labels"} if head and head.kind == "regression" else set()
    fields = {key: _as_integers(key, value) for key, value in batch.items() if key not in numbers}
    fields |= {key: fields[key].clamp(min=-1) for key in ("labels", "sentence_labels") if key in fields}
    fields |= {key: torch.as_tensor(batch[key], dtype=torch.float32) for key in numbers & batch.keys()}
    tokens = _field(fields, "tokens")
    lengths = _field(fields, "lengths", tokens.shape[:1])
    _check_range("lengths", lengths, 0, tokens.shape[1] + 1, "the batch's width")
    # A row of branches may be longer than any sequence in it, and its positions are checked instead.
    packing = _trimmed(None if "branches" in fields else config, lengths)
    inputs = {"tokens": _token_ids(config, tokens, packing), "real": packing.real, "slots": packing.slots}
    if head:
        if head.embedding:
            fields.setdefault("labels", torch.zeros_like(lengths))
        more = _task(config, head, fields, packing)
        count = (
            len(tokens) if numbers else int((more["labels"] >= 0).sum()) // more["labels"].shape[1:].numel()
        )
        return PreparedBatch(inputs | more, {"task_loss": count} | _balance_counts(config, more))
    if isinstance(config, BertConfig):
        more, counts = _bert(config, fields, packing)
    elif isinstance(config, GptConfig):
        more, counts = _gpt(config, fields, packing)
    else:
        more, counts = _t5(config, fields)
    names = ["token_loss", *["z_loss"] * bool(config.z_loss)]
    return PreparedBatch(inputs | more, dict.fromkeys(names, int((more["labels"] >= 0).sum())) | counts)


def _task(
    config: ModelConfig, head: HeadConfig, fields: dict[str, Tensor], packing: Packing
) -> dict[str, Tensor]:
    """Returns the labels of a task's head, and the tokens whose final states it reads."""
    shape, lengths = fields["tokens"].shape, packing.real.sum(1)
    per_row = [head.outputs] if head.multi_label or head.kind == "spans" else []
    labels = _field(fields, "labels", shape if head.kind == "tagging" else torch.Size([shape[0], *per_row]))
    if head.labels:
        _check_range("labels", labels, -1, 2 if head.multi_label else len(head.labels), "the model's head")
    is_first = packing.positions() == 0
    pooling = head.pooling or ("first" if config.has_encoder else "last")
    is_predicted = is_first.roll(-1) if pooling == "last" else is_first
    if not isinstance(config, BertConfig):
        return {"predicted": _where(is_predicted), "labels": labels, "labelled": lengths > 0}
    if head.kind == "tagging":
        labels = _pack(labels, packing)
        is_predicted, labels = labels >= 0, labels[labels >= 0]
    elif head.kind == "spans":
        if (labels >= lengths[:, None]).any():
            raise ModelError("the batch has spans that reach into its padding, beyond `lengths`")
        is_predicted = torch.ones_like(is_first)
    is_selected = is_predicted | (is_first & (head.kind == "tagging")) | head.pools_all_tokens
    return _encoder(config, fields, packing, is_selected) | {
        "predicted": _where(is_predicted[is_selected]),
        "labels": labels,
    }


def _encoder(
    config: BertConfig, fields: dict[str, Tensor], packing: Packing, is_selected: Tensor
) -> dict[str, Tensor]:
    """Returns an encoder's token types, and the tokens that its last block must compute, from a [tokens] mask."""
    counts = packing.pad(is_selected).sum(1)
    selected = Packing.from_lengths(counts, int(counts.max()))
    inputs = {
        "selected": _where(is_selected),
        "selected_real": selected.real,
        "selected_slots": selected.slots,
    }
    if config.token_types:
        types = inputs["token_types"] = _pack(_field(fields, "token_types", fields["tokens"].shape), packing)
        _check_range("token_types", types, 0, config.token_types, "the model's token_types")
    return inputs


def _balance_counts(config: ModelConfig, inputs: dict[str, Tensor]) -> dict[str, int]:
    """Returns how many sequences count in the experts' balancing loss, if the model has one."""
    is_balanced = isinstance(config, GptConfig) and config.moe is not None and config.moe.router == "topk"
    return {"balance_loss": int(inputs["labelled"].sum())} if is_balanced else {}


def _bert(config: BertConfig, fields: dict[str, Tensor], packing: Packing) -> PreparedBatch:
    """Returns the further inputs and counts of the masked-token head and the sentence head."""
    shape = fields["tokens"].shape
    labels = _labels(config, _field(fields, "labels", shape), packing)
    is_first = packing.positions() == 0
    is_selected = (labels >= 0) | is_first
    inputs = _encoder(config, fields, packing, is_selected) | _targets(labels[is_selected])
    if not config.sentence_head_layers:
        return PreparedBatch(inputs, {})
    fields.setdefault("sentence_labels", torch.full(shape[:1], -1))
    sentence_labels = _field(fields, "sentence_labels", shape[:1])
    _check_range("sentence_labels", sentence_labels, -1, 2, "the two-way sentence head")
    inputs |= {"firsts": _where(is_first[is_selected]), "sentence_labels": sentence_labels}
    return PreparedBatch(inputs, {"sentence_loss": int((sentence_labels >= 0).sum())})


def _gpt(config: GptConfig, fields: dict[str, Tensor], packing: Packing) -> PreparedBatch:
    """Returns the labels, and any positions and document boundaries, with the counts of the experts' loss."""
    shape = fields["tokens"].shape
    labels = _labels(config, _field(fields, "labels", shape), packing)
    inputs = {"labelled": packing.pad(labels >= 0).any(1), **_targets(labels)}
    if "positions" in fields:
        positions = inputs["positions"] = _pack(_field(fields, "positions", shape), packing)
        _check_range("positions", positions, 0, config.max_positions, "the model's max_positions")
    if "documents" in fields:
        documents = _pack(_field(fields, "documents", shape), packing)
        starts = _where((packing.positions() == 0) | (documents != documents.roll(1)))
        inputs["document_starts"] = torch.cat([starts, torch.tensor([len(documents)])]).int()
    if "branches" in fields:
        if "documents" in fields or "positions" not in fields:
            raise ModelError("a batch with 'branches' needs 'positions', and cannot have 'documents'")
        inputs |= shared_prefix_inputs(_pack(_field(fields, "branches", shape), packing), packing)
    return PreparedBatch(inputs, _balance_counts(config, inputs))


def _t5(config: T5Config, fields: dict[str, Tensor]) -> PreparedBatch:
    """Returns the decoder's packed tokens and labels."""
    tokens = _field(fields, "decoder_tokens")
    labels = _field(fields, "labels", torch.Size([len(fields["tokens"]), *tokens.shape[1:]]))
    # The decoder is causal, so nothing after the last label matters.
    packing = _trimmed(config, ((labels >= 0) * torch.arange(1, labels.shape[1] + 1)).amax(1))
    inputs = {
        "decoder_tokens": _token_ids(config, tokens, packing),
        "decoder_real": packing.real,
        "decoder_slots": packing.slots,
        **_targets(_labels(config, labels, packing)),
    }
    return PreparedBatch(inputs, {})


def _as_integers(key: str, values: Tensor | np.ndarray) -> Tensor:
    """Returns the values as int64, and raises if that would change any."""
    integers = values.long() if isinstance(values, Tensor) else torch.from_numpy(np.array(values, np.int64))
    is_float = (
        values.is_floating_point() if isinstance(values, Tensor) else np.asarray(values).dtype.kind == "f"
    )
    if is_float and (integers != torch.as_tensor(values)).any():
        raise ModelError(f"the batch's {key!r} has fractions, but this model reads only ids and lengths")
    return integers


def _field(fields: dict[str, Tensor], key: str, shape: torch.Size | None = None) -> Tensor:
    """Returns a field of the batch, and raises unless it has `shape`, or is [batch, length] if that is None."""
    if key not in fields:
        raise ModelError(f"the batch has no {key!r}; it has {', '.join(fields)}")
    values = fields[key]
    if not (values.shape == shape if shape else values.dim() == 2 and values.numel()):
        expected = list(shape) if shape else "[batch, length]"
        raise ModelError(f"the batch's {key!r} has shape {list(values.shape)}, but should have {expected}")
    return values


def _trimmed(config: TransformerConfig | None, lengths: Tensor) -> Packing:
    """Returns the packing of these lengths. An empty row keeps one token, since attention needs a key."""
    lengths = lengths.clamp(min=1)
    longest = int(lengths.max())
    if config:
        check_length(config, longest)
    return Packing.from_lengths(lengths, longest)


def _pack(padded: Tensor, packing: Packing) -> Tensor:
    return packing.pack(padded[:, : packing.real.shape[1]])


def _token_ids(config: TransformerConfig, tokens: Tensor, packing: Packing) -> Tensor:
    """Returns the tokens without their padding, after checking that they are in the vocabulary."""
    packed = _pack(tokens, packing)
    check_token_ids(config, packed)
    return packed


def _labels(config: TransformerConfig, labels: Tensor, packing: Packing) -> Tensor:
    """Checks [batch, length] token labels, and returns them packed as [tokens]."""
    _check_range("labels", labels, -1, vocab_size(config), "the model's vocab_size")
    packed = _pack(labels, packing)
    if (packed >= 0).sum() != (labels >= 0).sum():
        raise ModelError("the batch has labels on its padding, beyond `lengths`; set them to -1")
    return packed


def _targets(labels: Tensor) -> dict[str, Tensor]:
    """Returns the indices of the tokens that have a label, and those labels."""
    predicted = _where(labels >= 0)
    return {"predicted": predicted, "labels": labels[predicted]}


def _where(condition: Tensor) -> Tensor:
    return condition.nonzero().squeeze(1)


def _check_range(name: str, values: Tensor, start: int, stop: int, limit: str) -> None:
    """Raises unless all values are in [start, stop). `limit` names the setting that decides the range."""
    for value in map(int, values.aminmax()):
        if not start <= value < stop:
            raise ModelError(f"{name} include {value}, but {limit} allows only {start} to {stop - 1}")


def check_token_ids(config: TransformerConfig, tokens: Tensor) -> None:
    """Raises if an id lies outside the model's vocabulary."""
    limit = "the model's vocab_size (is this the model's tokenizer?)"
    _check_range("token ids", tokens, 0, vocab_size(config), limit)


def check_length(config: TransformerConfig, length: int) -> None:
    """Raises if the model has no position for a sequence this long."""
    if config.position_limit is not None and length > config.position_limit:
        raise ModelError(
            f"a sequence has {length} tokens, but the model's max_positions is {config.position_limit}; "
            "use shorter sequences"
        )
