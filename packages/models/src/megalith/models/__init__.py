"""BERT, GPT and T5 built from one transformer block. The configs and `read_config` need no torch."""

from importlib import import_module
from typing import TYPE_CHECKING

from .config import BertConfig, GptConfig, ModelConfig, MoeConfig, T5Config
from .errors import ModelError
from .formats.hf_export import hf_problem, save_hf_model
from .formats.nemo_export import nemo_problem, save_nemo_model
from .formats.stored import BY_VOCABULARY, StoredModel
from .lazy import LazyTensor, LazyWeights
from .sources import open_model, read_config

if TYPE_CHECKING:
    from .batches import PreparedBatch, prepare_batch
    from .bert import Bert
    from .build import Model, build_model, initial_weights
    from .generation import generate, token_budget
    from .gpt import Gpt
    from .stages import stage_inputs, stage_parameters
    from .t5 import T5
    from .weights import check_weights, load_model, load_weights, read_weights, save_model

__all__ = [
    "BY_VOCABULARY",
    "T5",
    "Bert",
    "BertConfig",
    "Gpt",
    "GptConfig",
    "LazyTensor",
    "LazyWeights",
    "Model",
    "ModelConfig",
    "ModelError",
    "MoeConfig",
    "PreparedBatch",
    "StoredModel",
    "T5Config",
    "build_model",
    "check_weights",
    "generate",
    "hf_problem",
    "initial_weights",
    "load_model",
    "load_weights",
    "nemo_problem",
    "open_model",
    "prepare_batch",
    "read_config",
    "read_weights",
    "save_hf_model",
    "save_model",
    "save_nemo_model",
    "stage_inputs",
    "stage_parameters",
    "token_budget",
]

_NEEDS_TORCH = {
    "batches": ("PreparedBatch", "prepare_batch"),
    "bert": ("Bert",),
    "build": ("Model", "build_model", "initial_weights"),
    "stages": ("stage_inputs", "stage_parameters"),
    "generation": ("generate", "token_budget"),
    "gpt": ("Gpt",),
    "t5": ("T5",),
    "weights": ("check_weights", "load_model", "load_weights", "read_weights", "save_model"),
}

if not TYPE_CHECKING:  # Hidden from type checkers, which would otherwise accept any name.

    def __getattr__(name: str) -> object:
        for module, names in _NEEDS_TORCH.items():
            if name in names:
                return getattr(import_module(f".{module}", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
