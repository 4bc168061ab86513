"""Builds a model from its config. Each initial weight depends only on the seed and its name."""

import hashlib
from functools import partial
from typing import overload

import torch
from torch import Tensor, nn

from ..config import BertConfig, GptConfig, ModelConfig, T5Config
from ..layers.attention import Attention
from ..layers.experts import ResidualBlock
from ..layers.mlp import Mlp
from ..layers.norms import ZeroCentredRmsNorm
from ..tensors.lazy import LazyTensor, LazyWeights
from .bert import Bert
from .gpt import Gpt
from .t5 import T5

Model = Bert | Gpt | T5
Device = torch.device | str


@overload
def build_model(config: BertConfig, *, seed: int = 0, device: Device = "cpu") -> Bert: ...
@overload
def build_model(config: GptConfig, *, seed: int = 0, device: Device = "cpu") -> Gpt: ...
@overload
def build_model(config: T5Config, *, seed: int = 0, device: Device = "cpu") -> T5: ...
def build_model(config: ModelConfig, *, seed: int = 0, device: Device = "cpu") -> Model:
    """Returns a new fp32 model, without using the global generator. On "meta", the weights have shapes only."""
    model = _empty_model(config)
    if torch.device(device).type != "meta":
        weights = {name: weight.to(device) for name, weight in initial_weights(config, seed=seed).items()}
        model.load_state_dict(weights, assign=True)
    return model


def initial_weights(config: ModelConfig, *, seed: int = 0) -> LazyWeights:
    """Returns the weights that `build_model` starts with. Each is drawn on the CPU when it is asked for."""
    model = _empty_model(config)
    starts = _starts(model)
    return LazyWeights(
        {
            name: LazyTensor(p.shape, partial(_initial_weight, name, p.shape, *starts[p], seed))
            for name, p in model.state_dict(keep_vars=True).items()
        }
    )


def _empty_model(config: ModelConfig) -> Model:
    """Builds the config's model on the meta device, so that it takes no memory."""
    with torch.device("meta"):
        if isinstance(config, BertConfig):
            return Bert(config)
        return Gpt(config) if isinstance(config, GptConfig) else T5(config)


def _starts(model: Model) -> dict[Tensor, tuple[float, float]]:
    """Returns the mean and the standard deviation of each parameter's initial values."""
    config = model.config
    starts: dict[Tensor, tuple[float, float]] = dict.fromkeys(model.parameters(), (0.0, config.init_std))
    starts |= dict.fromkeys(model.buffers(), (0, 0))
    for name, table in model.named_parameters():
        if name.endswith("embedding.weight"):
            starts[table] = 0, config.embedding_init_std or config.init_std
    for stack in model.stacks() if config.scaled_init or config.zero_init else ():
        scaled = 0.0, 0.0 if config.zero_init else config.init_std / (2 * len(stack.blocks)) ** 0.5
        for module in stack.modules():
            if isinstance(module, Mlp | Attention):
                starts[
                    module.get_parameter("down.weight" if isinstance(module, Mlp) else "output.weight")
                ] = scaled
    for module in model.modules():
        if isinstance(module, nn.LayerNorm | nn.RMSNorm) and module.weight is not None:
            starts[module.weight] = (0 if isinstance(module, ZeroCentredRmsNorm) else 1), 0
        elif isinstance(module, ResidualBlock):
            starts[module.down.weight] = 0, 0
        if isinstance(bias := getattr(module, "bias", None), Tensor):
            starts[bias] = 0, 0
    return starts


def _initial_weight(name: str, shape: torch.Size, mean: float, std: float, seed: int) -> Tensor:
    """Returns a constant tensor, or normal values from a generator that the seed and the name determine."""
    weight = torch.empty(shape, dtype=torch.float32, device="cpu")
    if not std:
        return weight.fill_(mean)
    digest = hashlib.blake2b(f"{seed}:{name}".encode(), digest_size=8).digest()
    return weight.normal_(std=std, generator=torch.Generator().manual_seed(int.from_bytes(digest)))
