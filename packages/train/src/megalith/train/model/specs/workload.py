"""What a run asks of any layout: its parameters, stage by stage, and the length of its samples."""

import functools
import itertools
from collections import Counter
from fnmatch import filter as matching
from typing import Literal, NamedTuple

from megalith.models import BertConfig, GptConfig, ModelConfig, MoeConfig, T5Config
from megalith.train.config.run import RunConfig
from megalith.train.model.blueprint import Blueprint
from megalith.train.model.specs.tensor_plan import tensor_plan
from megalith.train.model.specs.transformer import TransformerSpec
from megalith.train.optim.sizes import state_size

Counted = Literal["weights", "gradients", "state"]


def usual_vocabulary(model: ModelConfig) -> int:
    return {"bert": 30522, "gpt": 50257, "t5": 32128}[model.family]


class Parameters(NamedTuple):
    """Numbers of them on one tensor-parallel rank."""

    dense: float
    expert: float


class Workload:
    """`length` is a sample's tokens and `target_length` a T5 decoder's; `predicted` of them reach the head."""

    def __init__(
        self, model: ModelConfig, length: int, target_length: int, masked_share: float, config: RunConfig
    ) -> None:
        self.model, self.length, self.target_length = (
            model,
            length,
            target_length * isinstance(model, T5Config),
        )
        self.predicted = (
            masked_share * length if isinstance(model, BertConfig) else self.target_length or length
        )
        self.reach = min(length, getattr(model, "window", None) or length)
        """How many keys a query meets at most."""
        self.is_causal = isinstance(model, GptConfig)
        self.blueprint = blueprint = Blueprint(TransformerSpec(model), config)
        roles, sizes = blueprint.roles(), {name: shape.numel() for name, shape in blueprint.shapes.items()}
        trained = {name: p.shape for name, p in blueprint.model.named_parameters() if p.requires_grad}
        self._sizes: dict[Counted, dict[str, int]] = {
            "weights": sizes,
            "gradients": {name: sizes[name] for name in trained},
            "state": {
                name: state_size(config.optimizer, roles[name], shape) for name, shape in trained.items()
            },
        }
        layout, modules = blueprint.layout, [name for name, _ in blueprint.model.named_modules()]
        self._split = {
            f"{module}.{own}"
            for pattern, styles in tensor_plan(blueprint.model, sequence=False).items()
            for module in matching(modules, pattern)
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
        """One block of each kind among these, and how many are like it."""
        firsts: dict[tuple[bool, bool], int] = {}
        alike = (firsts.setdefault((self.is_cross_attending(n), bool(self.experts(n))), n) for n in blocks)
        return list(Counter(alike).items())

    def _parameters(
        self, stages: tuple[range, ...], tensor: int, in_blocks: bool, of: Counted = "weights"
    ) -> Parameters:
        """Those that some stages hold, inside their blocks or outside them."""
        totals = [0.0, 0.0]
        for name in set().union(*map(self._block_names, itertools.chain(*stages))):
            if (name in self._in_blocks) == in_blocks:
                totals[name in self._in_experts] += self._sizes[of].get(name, 0) / (
                    tensor if name in self._split else 1
                )
        return Parameters(*totals)

    def is_cross_attending(self, block: int) -> bool:
        return isinstance(self.model, T5Config) and block >= self.model.num_layers

    def tokens(self, block: int) -> int:
        """Of one sample, in that block."""
        return self.target_length if self.is_cross_attending(block) else self.length

    def experts(self, block: int) -> MoeConfig | None:
        model = self.model
        return model.moe if isinstance(model, GptConfig) and block in model.expert_layers else None

    def experts_per_token(self, block: int) -> float:
        moe = self.experts(block)
        return 1 if moe is None else moe.top_k if moe.router == "topk" else moe.capacity_factor or 1

    def inner_width(self, block: int) -> float:
        """Of all the MLPs that one token passes there."""
        moe, width = self.experts(block), self.model.ffn_width
        return (
            self.experts_per_token(block) * (moe.ffn_size or width) + (moe.shared_size or 0) if moe else width
        )

    def received_rows(self, block: int, sequence_ranks: int) -> float:
        """Rows of hidden_size that one sample brings to a stage which begins with that block."""
        if not self.is_cross_attending(block):
            return self.length / sequence_ranks if block else 0
        return self.length + (self.target_length / sequence_ranks if block > self.model.num_layers else 0)
