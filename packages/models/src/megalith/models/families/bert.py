"""BERT, in Megatron's form (pre-norm) and in Google's and Hugging Face's (post-norm)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..config import BertConfig
from ..errors import ModelError
from ..layers.attention import Context
from ..layers.embeddings import make_embedding
from ..layers.final_states import FinalStates, Readout, own_losses
from ..layers.heads import VocabularyCall, VocabularyHead, vocab_size
from ..layers.norms import make_norm
from ..layers.pooling import make_task_head, states_for_head
from ..layers.stack import Stack
from ..ops.activations import ACTIVATIONS
from ..packing import Packing, Selection


class TokenHead(nn.Module):
    """Predicts masked tokens: a dense layer, an activation and a norm; any further layers; then the vocabulary."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        width = config.hidden_size
        self.activation = config.token_head_activation
        layers = (nn.Linear(width, width, config.head_bias) for _ in range(config.token_head_layers))
        self.layers = nn.ModuleList(layers)
        self.norm = make_norm(config)
        self.vocabulary = VocabularyHead(config, bias=config.output_bias)

    def forward(
        self,
        hidden: Tensor,
        embedding: Tensor,
        labels: Tensor | None = None,
        call: VocabularyCall | None = None,
    ) -> Tensor:
        """Returns what `VocabularyHead` does, for the transformed [tokens, hidden]."""
        activation = ACTIVATIONS[self.activation]
        first, *others = self.layers
        hidden = self.norm(activation(first(hidden)).to(hidden.dtype))
        for layer in others:
            hidden = activation(layer(hidden))
        return self.vocabulary(hidden, embedding, labels, call)


class SentenceHead(nn.Module):
    """Computes two logits from the state of a sequence's first token."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        widths = [config.hidden_size] * (config.sentence_head_layers - 1) + [2]
        self.layers = nn.ModuleList(nn.Linear(config.hidden_size, width) for width in widths)

    def forward(self, hidden: Tensor) -> Tensor:
        *poolers, last = self.layers
        for layer in poolers:
            hidden = layer(hidden).tanh()
        return last(hidden)


class Bert(nn.Module):
    """An encoder with a masked-token head and, optionally, a sentence head. Made by `build_model`."""

    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = make_embedding(vocab_size(config), config.hidden_size)
        self.type_embedding = (
            make_embedding(config.token_types, config.hidden_size) if config.token_types else None
        )
        self.encoder = Stack(config, config.layers())
        self.head = make_task_head(config, config.head, bias=True) if config.head else None
        if self.head is None and config.token_head_layers:
            self.token_head = TokenHead(config)
        self.sentence_head = SentenceHead(config) if config.sentence_head_layers and not self.head else None
        if config.pooler_name == "pooler":  # No loss reaches it. It is here so that an export still has it.
            self.pooler = nn.Linear(config.hidden_size, config.hidden_size).requires_grad_(False)
        self.readout: Readout = own_losses

    def stacks(self) -> list[Stack]:
        return [self.encoder]

    def blocks(self) -> list[nn.Module]:
        return list(self.encoder.blocks)

    def forward(
        self,
        *,
        tokens: Tensor,
        real: Tensor,
        slots: Tensor,
        selected: Tensor,
        selected_real: Tensor,
        selected_slots: Tensor,
        predicted: Tensor,
        labels: Tensor,
        token_types: Tensor | None = None,
        firsts: Tensor | None = None,
        sentence_labels: Tensor | None = None,
        stage: range | None = None,
        hidden: Tensor | None = None,
        readout: Readout | None = None,
        **task_inputs: Any,
    ) -> dict[str, Tensor]:
        """Returns the summed losses of the inputs that `prepare_batch` made.

        With `stage`, only those blocks run, on the `hidden` that the stage before them returned.
        `readout` replaces the model's own for this call, and is given the `task_inputs`.
        """
        selection = Selection(selected, Packing(selected_real, selected_slots))
        packing = Packing(real, slots)
        x = self._embed(tokens, token_types) if hidden is None else hidden
        x, _ = self.encoder(x, Context(packing), selection=selection, stage=stage)
        if stage and stage.stop < self.config.num_layers:
            return {"hidden": x}
        head, rows = self.head or getattr(self, "token_head", None), selected.index_select(0, predicted)
        read = states_for_head(self.config.head, x, selection.packing, predicted)
        states = FinalStates(read, labels, packing, rows, head, self.embedding.weight)
        sums = {**(readout or self.readout)(states, task_inputs)}
        if self.sentence_head is not None:
            assert firsts is not None and sentence_labels is not None
            logits = self.sentence_head(x.index_select(0, firsts)).float()
            sums["sentence_loss"] = F.cross_entropy(logits, sentence_labels, ignore_index=-1, reduction="sum")
        return sums

    def predict(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Returns the head's logits, with a row for each label of the inputs that `prepare_batch` made."""
        selection = Selection(inputs["selected"], Packing(inputs["selected_real"], inputs["selected_slots"]))
        x, packing = (
            self._embed(inputs["tokens"], inputs.get("token_types")),
            Packing(inputs["real"], inputs["slots"]),
        )
        x = self.encoder(x, Context(packing), selection=selection)[0]
        x = states_for_head(self.config.head, x, selection.packing, inputs["predicted"])
        return self.token_head(x, self.embedding.weight) if self.head is None else self.head(x, packing)

    def logits(
        self, tokens: Tensor, lengths: Tensor | None = None, token_types: Tensor | None = None
    ) -> Tensor:
        """Returns [batch, length, vocabulary] for right-padded [batch, length] tokens, with zeros at the padding."""
        if not hasattr(self, "token_head"):
            raise ModelError(
                "this encoder has no masked-token head; use `hidden_states`, or `predict` for a task's head"
            )
        packing = Packing.of(tokens, lengths)
        return packing.pad(self.token_head(self._states(tokens, token_types, packing), self.embedding.weight))

    def hidden_states(
        self, tokens: Tensor, lengths: Tensor | None = None, token_types: Tensor | None = None
    ) -> Tensor:
        """Returns the encoder's output, [batch, length, hidden], for the arguments of `logits`."""
        packing = Packing.of(tokens, lengths)
        return packing.pad(self._states(tokens, token_types, packing))

    def _states(self, tokens: Tensor, token_types: Tensor | None, packing: Packing) -> Tensor:
        types = packing.pack(torch.zeros_like(tokens) if token_types is None else token_types)
        return self.encoder(self._embed(packing.pack(tokens), types), Context(packing))[0]

    def _embed(self, tokens: Tensor, token_types: Tensor | None) -> Tensor:
        x = self.embedding(tokens)
        return x if self.type_embedding is None else x + self.type_embedding(token_types)
