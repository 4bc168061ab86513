"""What a run asks of any layout: its parameters, stage by stage, and the length of its samples."""

import functools
import itertools
from collections import Counter
from typing import Literal, NamedTuple

from megalith.models import BertConfig, ModelConfig, T5Config, block_cost
from megalith.train.config.run import RunConfig
from megalith.train.interfaces.spec import FrozenModel
from megalith.train.model.blueprint import Blueprint
from megalith.train.model.specs.tensor_plan import tensor_plan
from megalith.train.model.specs.transformer import TransformerSpec
from megalith.train.optim.sizes import state_size

Counted = Literal["weights", "gradients", "state"]


def usual_vocabulary(model: ModelConfig) -> int:
    """Returns the size of the family's original vocabulary, for estimates that are made without a tokenizer."""
    return {"bert": 30522, "gpt": 50257, "t5": 32128}[model.family]


class Parameters(NamedTuple):
    """The numbers of dense and of expert parameters on one tensor-parallel rank."""

    dense: float
    expert: float


class Workload:
    """Describes a model and its samples, whatever the layout.

    `length` is a sample's tokens and `target_length` a T5 decoder's. `predicted` of them reach the head. A frozen
    `teacher` has a workload of its own.
    """

    def __init__(
        self,
        model: ModelConfig,
        length: int,
        target_length: int,
        masked_share: float,
        config: RunConfig,
        teacher: ModelConfig | None = None,
    ) -> None:
        self.model, self.length, self.target_length = (
            model,
            length,
            target_length * isinstance(model, T5Config),
        )
        self.predicted = (
            masked_share * length if isinstance(model, BertConfig) else self.target_length or length
        )
        self.layers = model.layers()
        self.costs = [block_cost(model, layer) for layer in self.layers]
        """What a token costs in each block."""
        spec = TransformerSpec(model)
        self.teacher: Workload | None = None
        if teacher:
            self.teacher = Workload(
                teacher, length, target_length, masked_share, config.model_copy(update={"lora": None})
            )
            spec.frozen_models = {"teacher": FrozenModel(TransformerSpec(teacher))}
        self.blueprint = blueprint = Blueprint(spec, config)
        roles, sizes = blueprint.roles(), {name: shape.numel() for name, shape in blueprint.shapes.items()}
        trained = {name: p.shape for name, p in blueprint.model.named_parameters() if p.requires_grad}
        self._sizes: dict[Counted, dict[str, int]] = {
            "weights": sizes,
            "gradients": {name: sizes[name] for name in trained},
            "state": {
                name: state_size(config.optimizer, roles[name], shape) for name, shape in trained.items()
            },
        }
        layout = blueprint.layout
        self._split = {
            f"{module}.{own}"
            for module, styles in tensor_plan(blueprint.model, sequence=False).items()
            for style in styles
            for own in style.split_dims()
        }
        self._in_blocks, self._in_experts = map(blueprint.names_in, (layout.blocks, layout.experts))
        stages = layout.stages
        assert stages is not None
        self._block_names = functools.cache(lambda n: stages.holds(range(n, n + 1)))
        self.parameters = functools.cache(self._parameters)
        self.kinds = functools.cache(self._kinds)

    def _kinds(self, blocks: range) -> list[tuple[int, int]]:
        """Returns the number of one block of each kind among these, and how many blocks are like it."""
        firsts: dict[object, int] = {}
        return list(Counter(firsts.setdefault(self.layers[n], n) for n in blocks).items())

    def _parameters(
        self, stages: tuple[range, ...], tensor: int, in_blocks: bool, of: Counted = "weights"
    ) -> Parameters:
        """Counts the parameters that one tensor-parallel rank holds of these stages, inside or outside the blocks."""
        totals = [0.0, 0.0]
        for name in set().union(*map(self._block_names, itertools.chain(*stages))):
            if (name in self._in_blocks) == in_blocks:
                totals[name in self._in_experts] += self._sizes[of].get(name, 0) / (
                    tensor if name in self._split else 1
                )
        return Parameters(*totals)

    def is_cross_attending(self, block: int) -> bool:
        """Returns whether the block belongs to a T5's decoder."""
        return self.layers[block].cross_attention

    def tokens(self, block: int) -> int:
        """Returns how many tokens one sample has in that block."""
        return self.target_length if self.is_cross_attending(block) else self.length

    def visible_keys(self, block: int) -> float:
        """Returns the most keys that a query sees in that block's self-attention."""
        return self.layers[block].visible_keys(self.tokens(block))

    def received_rows(self, block: int, sequence_ranks: int) -> float:
        """Returns the rows of hidden_size that one sample sends to a pipeline stage that begins with that block."""
        if not self.is_cross_attending(block):
            return self.length / sequence_ranks if block else 0
        return self.length + (self.target_length / sequence_ranks if block > self.model.num_layers else 0)
