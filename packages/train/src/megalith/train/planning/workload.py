"""What a run asks of any layout: its parameters, stage by stage, and the length of its samples."""

import functools
import itertools
from collections import Counter
from fnmatch import filter as matching
from typing import NamedTuple

from megalith import models
from megalith.models import BertConfig, GptConfig, ModelConfig, MoeConfig, T5Config
from megalith.train.layout.tensor_plan import tensor_plan


class Parameters(NamedTuple):
    """Numbers of them on one tensor-parallel rank."""

    dense: float
    expert: float


class Workload:
    """`length` is a sample's tokens and `target_length` a T5 decoder's; `predicted` of them reach the head."""

    def __init__(self, model: ModelConfig, length: int, target_length: int, masked_share: float) -> None:
        self.model, self.length, self.target_length = model, length, target_length
        self.predicted = masked_share * length if isinstance(model, BertConfig) else target_length or length
        self._shapes = models.build_model(model, device="meta")
        self._sizes = {name: parameter.numel() for name, parameter in self._shapes.named_parameters()}
        self.parameter_count = sum(self._sizes.values())
        modules = [name for name, _ in self._shapes.named_modules()]
        self._split = {
            f"{module}.{own}"
            for pattern, styles in tensor_plan(self._shapes, sequence=False).items()
            for module in matching(modules, pattern)
            for style in styles
            for own in style.split_dims()
        }
        self._block_names = functools.cache(lambda n: models.stage_parameters(self._shapes, range(n, n + 1)))
        self.parameters = functools.cache(self._parameters)
        self.kinds = functools.cache(self._kinds)

    def _kinds(self, blocks: range) -> list[tuple[int, int]]:
        """One block of each kind among these, and how many are like it."""
        firsts: dict[tuple[bool, bool], int] = {}
        alike = (firsts.setdefault((self.is_cross_attending(n), bool(self.experts(n))), n) for n in blocks)
        return list(Counter(alike).items())

    def _parameters(self, stages: tuple[range, ...], tensor: int, in_blocks: bool) -> Parameters:
        """Those that some stages hold, inside their blocks or outside them."""
        totals = [0.0, 0.0]
        for name in set().union(*map(self._block_names, itertools.chain(*stages))):
            if (".blocks." in name) == in_blocks:
                totals[".experts." in name] += self._sizes[name] / (tensor if name in self._split else 1)
        return Parameters(*totals)

    def is_cross_attending(self, block: int) -> bool:
        return isinstance(self.model, T5Config) and block >= self.model.num_layers

    def tokens(self, block: int) -> int:
        """Of one sample, in that block."""
        return self.target_length if self.is_cross_attending(block) else self.length

    def experts(self, block: int) -> MoeConfig | None:
        moe = self.model.moe if isinstance(self.model, GptConfig) else None
        return moe if moe and (block + 1) % moe.every == 0 else None

    def experts_per_token(self, block: int) -> float:
        moe = self.experts(block)
        return 1 if moe is None else moe.top_k if moe.router == "topk" else moe.capacity_factor or 1

    def received_rows(self, block: int, sequence_ranks: int) -> float:
        """Rows of hidden_size that one sample brings to a stage which begins with that block."""
        if not self.is_cross_attending(block):
            return self.length / sequence_ranks if block else 0
        return self.length + (self.target_length / sequence_ranks if block > self.model.num_layers else 0)
