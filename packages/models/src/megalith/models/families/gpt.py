"""GPT: a causal decoder, dense or with experts."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..config import GptConfig
from ..layers.attention import Context
from ..layers.embeddings import make_embedding
from ..layers.final_states import FinalStates, Readout, own_losses
from ..layers.heads import VocabularyHead, vocab_size
from ..layers.pooling import make_task_head, states_for_head
from ..layers.stack import Stack, Stats
from ..ops.sequences import Sequences
from ..packing import Packing


class Gpt(nn.Module):
    """A causal decoder, dense or with experts, such as GPT-2, Llama, Gemma or DeepSeek. `build_model` makes it."""

    def __init__(self, config: GptConfig) -> None:
        super().__init__()
        self.config = config
        self.embedding = make_embedding(vocab_size(config), config.hidden_size)
        self.decoder = Stack(config, config.layers())
        self.head = make_task_head(config, config.head, bias=False) if config.head else None
        if self.head is None:
            self.token_head = VocabularyHead(config, bias=False)
        self.readout: Readout = own_losses

    def stacks(self) -> list[Stack]:
        return [self.decoder]

    def blocks(self) -> list[nn.Module]:
        return list(self.decoder.blocks)

    def forward(
        self,
        *,
        tokens: Tensor,
        real: Tensor,
        slots: Tensor,
        predicted: Tensor,
        labels: Tensor,
        labelled: Tensor,
        positions: Tensor | None = None,
        document_starts: Tensor | None = None,
        prefix_owners: Tensor | None = None,
        stage: range | None = None,
        hidden: Tensor | None = None,
        readout: Readout | None = None,
        **task_inputs: Any,
    ) -> dict[str, Tensor]:
        """Returns the summed losses of the inputs that `prepare_batch` made, and the experts' load.

        With `stage`, only those blocks run, on the `hidden` that the stage before them returned.
        `readout` replaces the model's own for this call, and is given the `task_inputs`.
        """
        x, packing = self.embedding(tokens) if hidden is None else hidden, Packing(real, slots)
        context = Context(packing, Sequences.within(packing, document_starts, prefix_owners))
        x, stats = self.decoder(x, context, positions=positions, stage=stage)
        sums = self._expert_sums(stats, labelled)
        if stage and stage.stop < self.config.num_layers:
            return {"hidden": x, **sums}
        head = self.head or self.token_head
        x = states_for_head(self.config.head, x, packing, predicted)
        states = FinalStates(x, labels, packing, predicted, head, self.embedding.weight)
        return (readout or self.readout)(states, task_inputs) | sums

    def predict(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Returns the head's logits, with a row for each label of the inputs that `prepare_batch` made."""
        x, packing = self.embedding(inputs["tokens"]), Packing(inputs["real"], inputs["slots"])
        sequences = Sequences.within(packing, inputs.get("document_starts"), inputs.get("prefix_owners"))
        x = self.decoder(x, Context(packing, sequences), positions=inputs.get("positions"))[0]
        x = states_for_head(self.config.head, x, packing, inputs["predicted"])
        return self.token_head(x, self.embedding.weight) if self.head is None else self.head(x, packing)

    @torch.no_grad()
    def balance_experts(self, load: Tensor) -> None:
        """Moves each router's bias toward an even load, given a step's whole `expert_load`."""
        assert self.config.moe is not None and self.config.moe.bias_rate is not None
        steps = self.config.moe.bias_rate * (load.double().mean(1, keepdim=True) - load).sign()
        for number, step in zip(self.config.expert_layers, steps, strict=True):
            self.decoder.get_buffer(f"blocks.{number}.mlp.router.choice_bias").add_(step)

    def logits(self, tokens: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Returns [batch, length, vocabulary] for right-padded [batch, length] tokens, with zeros at the padding."""
        packing = Packing.of(tokens, lengths)
        return packing.pad(self.token_head(self._states(tokens, packing), self.embedding.weight))

    def hidden_states(self, tokens: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Returns the decoder's output, [batch, length, hidden], for the arguments of `logits`."""
        packing = Packing.of(tokens, lengths)
        return packing.pad(self._states(tokens, packing))

    def _states(self, tokens: Tensor, packing: Packing) -> Tensor:
        return self.decoder(self.embedding(packing.pack(tokens)), Context(packing))[0]

    def _expert_sums(self, stats: Stats, labelled: Tensor) -> dict[str, Tensor]:
        """Returns the experts' load and their balancing loss, without the sequences that have no label."""
        moe = self.config.moe
        if moe is None:
            return {}
        elsewhere = labelled.new_zeros(len(labelled), moe.num_experts, dtype=torch.int64)
        layers = self.config.expert_layers
        loads = torch.stack([stats[number].load if number in stats else elsewhere for number in layers])
        sums = {"expert_load": (loads * labelled[:, None]).sum(1)}
        if imbalances := [layer.imbalance for layer in stats.values() if layer.imbalance is not None]:
            sums["balance_loss"] = moe.balance_weight * (torch.stack(imbalances) * labelled).sum()
        if spreads := [layer.spread for layer in stats.values() if layer.spread is not None]:
            sums["balance_loss"] = (
                sums["balance_loss"] + moe.z_weight * (torch.stack(spreads) * labelled).sum()
            )
        return sums
