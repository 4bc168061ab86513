"""Describes BERT, GPT and T5 to the trainer, through the interface that any model has."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from megalith import models
from megalith.models import Model, ModelConfig, MoeConfig
from megalith.train.config.layout import ParallelConfig
from megalith.train.config.run import RunConfig
from megalith.train.config.task_settings import TableData
from megalith.train.interfaces.objective import Objective
from megalith.train.interfaces.spec import Layout, ModelSpec, Prepared
from megalith.train.interfaces.transform import Transform
from megalith.train.model.specs.context_plan import context_plan
from megalith.train.model.specs.flops import WORK, layer_costs, step_flops, token_counts
from megalith.train.model.specs.kernels import Kernels
from megalith.train.model.specs.stages import TransformerStages
from megalith.train.model.specs.tensor_plan import tensor_plan, vocabulary_head
from megalith.train.model.transforms.lora import Lora, is_adapted


class TransformerSpec(ModelSpec):
    """One of Megalith's own models, on every layout. It takes the batches of `megalith.models.prepare_batch`.

    An `objective` replaces the loss of its head. A subclass may freeze or add parameters in `build`. An added head
    belongs to the last pipeline stage.
    """

    config: ModelConfig
    regularisers: Sequence[str] = ("balance_loss", "z_loss")
    work = WORK
    needs_autocast = False
    uses_every_parameter = True
    recordable = True

    def __init__(self, config: ModelConfig, objective: Objective | None = None) -> None:
        self.config, self.objective = config, objective
        self._moe: MoeConfig | None = getattr(config, "moe", None)
        self._has_task = getattr(config, "head", None) is not None
        self._is_adapted = False
        self.has_after_step = bool(self._moe and self._moe.bias_rate)
        head_losses = ["task_loss"] if self._has_task else ["token_loss", *["z_loss"] * bool(config.z_loss)]
        self.losses = [
            *(objective.losses if objective else head_losses),
            *["sentence_loss"] * bool(getattr(config, "sentence_head_layers", 0) and not self._has_task),
            *["balance_loss"] * bool(self._moe and self._moe.router == "topk"),
        ]
        self.perplexity_loss = "token_loss" if "token_loss" in self.losses else None

    @property
    def name(self) -> str:
        return self.config.family.upper()

    def build(self) -> nn.Module:
        model = models.build_model(self.config, device="meta")
        if self.objective:
            model.readout = (
                partial(_in_training_only, self.objective) if self.objective.trains_only else self.objective
            )
        return model

    def initial_weights(self, seed: int) -> Mapping[str, Tensor]:
        return models.initial_weights(self.config, seed=seed)

    def prepare(self, batch: Mapping[str, Any]) -> Prepared:
        """Returns the model's prepared inputs and counts, with those of the objective if there is one."""
        inputs, counts = self._prepare_for_model(batch)
        if self.objective:
            own_inputs, own_counts = self.objective.prepare(batch, models.state_positions(inputs))
            inputs = dict(**inputs, **own_inputs)  # This raises if a name is taken.
            counts = {name: count for name, count in counts.items() if name in self.losses} | dict(own_counts)
        return Prepared(inputs, counts, token_counts(batch))

    def prepare_evaluation(self, batch: Mapping[str, Any]) -> Prepared:
        """Leaves out an objective that is only for training."""
        if not (self.objective and self.objective.trains_only):
            return self.prepare(batch)
        inputs, counts = self._prepare_for_model(batch)
        return Prepared(inputs, dict.fromkeys(self.losses, 0) | counts, token_counts(batch))

    def _prepare_for_model(self, batch: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns the model's inputs and loss counts, from the batch without the objective's own fields."""
        own_fields = self.objective.fields if self.objective else ()
        return models.prepare_batch(
            self.config, {name: batch[name] for name in batch if name not in own_fields}
        )

    def rounded(self, inputs: Mapping[str, Any], sample_length: int) -> Mapping[str, Any]:
        """Returns the inputs with filler sequences, for which an objective's own inputs grow as it declares."""
        fillers = self.objective.fillers if self.objective else {}
        return models.round_inputs(self.config, inputs, whole_length=sample_length, fillers=fillers)

    def layout(self, model: Any) -> Layout:
        """Returns the model's blocks, experts and attention modules, and its plans for each kind of parallelism."""
        blocks, moe, self._is_adapted = model.blocks(), self._moe, is_adapted(model)
        experts = [block.mlp.experts for block in blocks if block.has_experts]
        attentions = [one for b in blocks for one in (b.attention, b.cross_attention) if one is not None]
        config, names = self.config, [name for name, _ in model.named_parameters()]
        last_layer = f"sentence_head.layers.{getattr(config, 'sentence_head_layers', 0) - 1}"
        heads = [f"{module}.weight" for module in (vocabulary_head(model), "head.output", last_layer)]
        statistics = {"expert_load": torch.zeros(len(experts), moe.num_experts).long()} if moe else {}
        return Layout(
            blocks=blocks,
            roles={name: "head" for name in names if name in heads},
            fused_rows={
                f"{name}.weight": part.fused_rows
                for name, part in models.named_parts(model)
                if part.fused_rows
            },
            statistics={**statistics, **(self.objective.statistics if self.objective else {})},
            tensor_plan=tensor_plan(model, sequence=False),
            sequence_plan=tensor_plan(model, sequence=True),
            context_plan=partial(context_plan, model),
            stages=TransformerStages(model),
            experts=experts,
            attentions=[attention.dot_product for attention in attentions],
            group_blocks=partial(_group_blocks, model),
        )

    def transforms(self, config: RunConfig) -> Sequence[Transform]:
        is_fine_tuning = isinstance(config.data, TableData) or self._has_task
        has_whole_rows = self.config.family == "gpt" and not is_fine_tuning
        kernels = Kernels(config.hardware, lengths_vary=not has_whole_rows)
        return [Lora(config.lora, config.seed), kernels] if config.lora else [kernels]

    def after_step(self, model: Any, statistics: Mapping[str, Tensor]) -> None:
        if self._moe and self._moe.bias_rate and not self._is_adapted:
            model.balance_experts(statistics["expert_load"])

    def flops(self, work: Mapping[str, float]) -> float:
        total = step_flops(self.config, work)
        if self._is_adapted:  # A frozen matrix has two products, not three.
            return total - step_flops(self.config, {**work, "pairs": 0, "target_pairs": 0}) / 3
        return total

    def layout_problems(self, parallel: ParallelConfig) -> Iterator[str]:
        """Yields a message for each of the model's sizes that this layout cannot split."""
        model, moe = self.config, self._moe
        sizes = {field: size for _, cost, _ in layer_costs(model) for field, size in cost.split_sizes.items()}
        for field, size in sizes.items():
            if size % parallel.tensor:
                yield f"`parallel.tensor` ({parallel.tensor}) does not divide `model.{field}` ({size})"
        if moe and moe.num_experts % parallel.expert:
            yield f"`parallel.expert` ({parallel.expert}) does not divide `model.moe.num_experts` ({moe.num_experts})"
        if moe and (width := moe.ffn_size or model.ffn_width) % (8 * parallel.tensor):
            field = "moe.ffn_size" if moe.ffn_size else "ffn_size"
            yield f"experts need `model.{field}` ({width}) to be a multiple of 8 x `parallel.tensor`"
        heads, groups = (max(1, count // parallel.tensor) for count in (model.num_heads, model.kv_heads))
        if heads % parallel.context or (groups % parallel.context and parallel.context % groups):
            yield (
                f"`parallel.context` ({parallel.context}) trades tokens for heads, so it must divide a tensor rank's "
                f"{heads} heads, and divide its {groups} key-value heads or be a multiple of them"
            )
        if parallel.context > 1 and moe and moe.router != "topk":
            yield "`parallel.context` cannot be used with experts that choose their tokens from the whole sequence"

    def problems(self, config: RunConfig) -> Iterator[str]:
        """Yields a message for each of the run's other settings that does not suit the model."""
        if getattr(config.optimizer, "centred_norms", False) and self.config.norm == "rmsnorm1p":
            yield "`optimizer.centred_norms` decays weights toward 1, but rmsnorm1p's are centred on 0; turn it off."

    def describe(self, sample: Mapping[str, np.ndarray], spell: Callable[[np.ndarray], str]) -> Iterator[str]:
        """Yields one row of a batch as lines of text. `spell` turns token ids into text."""
        labels = sample["labels"]
        yield f"input:  {spell(sample['tokens'][: sample['lengths']])}"
        if self.config.family == "t5":
            yield f"target: {spell(labels[labels >= 0])}"
        elif self.config.family == "bert":
            places = np.flatnonzero(labels >= 0)
            spans = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
            yield "masked: " + " | ".join(f"{span[0]}: {spell(labels[span])}" for span in spans if len(span))
            if "sentence_labels" in sample:
                yield f"second part: {'does not follow' if sample['sentence_labels'] else 'follows'} the first"


def _in_training_only(
    objective: Objective, states: models.FinalStates, inputs: Mapping[str, Any]
) -> dict[str, Tensor]:
    """Returns the objective's losses or, for an evaluation's batch, which lacks its inputs, the head's own."""
    if inputs:
        return objective(states, inputs)
    return dict.fromkeys(objective.losses, states.hidden.new_zeros(())) | states.model_losses()


def _group_blocks(model: Model, size: int) -> list[nn.Module]:
    """Makes each stack run its blocks in groups of that size, and returns the modules that run the groups."""
    for stack in model.stacks():
        stack.group_size = size
    return [stack.group for stack in model.stacks()]
