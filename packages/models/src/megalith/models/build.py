"""From a config to a model whose initial weights depend on nothing but the seed and their names."""

import hashlib
from functools import partial
from typing import overload

import torch
from torch import Tensor

from .bert import Bert
from .config import BertConfig, GptConfig, ModelConfig, T5Config
from .gpt import Gpt
from .lazy import LazyTensor, LazyWeights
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
    """A new fp32 model. The global generator is not touched. On "meta", the weights have shapes only."""
    model = _empty_model(config)
    if torch.device(device).type != "meta":
        weights = {name: weight.to(device) for name, weight in initial_weights(config, seed=seed).items()}
        model.load_state_dict(weights, assign=True)
    return model


def initial_weights(config: ModelConfig, *, seed: int = 0) -> LazyWeights:
    """Those of `build_model`, each drawn on the CPU when it is asked for."""
    shapes = {name: parameter.shape for name, parameter in _empty_model(config).named_parameters()}
    return LazyWeights(
        {
            name: LazyTensor(shape, partial(_initial_weight, config, name, shape, seed))
            for name, shape in shapes.items()
        }
    )


def _empty_model(config: ModelConfig) -> Model:
    with torch.device("meta"):
        if isinstance(config, BertConfig):
            return Bert(config)
        return Gpt(config) if isinstance(config, GptConfig) else T5(config)


def _initial_weight(config: ModelConfig, name: str, shape: torch.Size, seed: int) -> Tensor:
    weight = torch.empty(shape, dtype=torch.float32, device="cpu")
    if name.endswith(".bias") or (".residual_network." in name and name.endswith(".down.weight")):
        return weight.zero_()
    if name.endswith("norm.weight"):
        return weight.fill_(1)
    std = config.init_std
    if config.scaled_init and name.endswith((".output.weight", ".down.weight")):
        in_decoder = name.startswith("decoder.")
        layers = config.decoder_layers if isinstance(config, T5Config) and in_decoder else config.num_layers
        std /= (2 * layers) ** 0.5
    digest = hashlib.blake2b(f"{seed}:{name}".encode(), digest_size=8).digest()
    return weight.normal_(std=std, generator=torch.Generator().manual_seed(int.from_bytes(digest)))
