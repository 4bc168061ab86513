"""BERT, GPT and T5 built from one transformer block. The configs and `read_config` need no torch."""

from importlib import import_module
from typing import TYPE_CHECKING

from .architectures.common.local_layers import window_pattern
from .config import (
    BertConfig,
    EmbeddingConfig,
    GptConfig,
    HeadConfig,
    LatentAttentionConfig,
    LayerDescription,
    LocalRotary,
    ModelConfig,
    MoeConfig,
    RerankerConfig,
    RotaryScaling,
    T5Config,
    unshaped_settings,
)
from .errors import ModelError
from .formats.hf import hf_class, hf_problem, save_hf_model, task_head
from .formats.megatron_configs import ACTIVATIONS as MEGATRON_ACTIVATIONS
from .formats.megatron_configs import llama3_scaling, scales_by_layer
from .formats.nemo_export import nemo_problem, save_nemo_model
from .formats.opening import open_model, read_config
from .formats.peft import save_peft_adapter
from .formats.safetensors_files import read_safetensors, write_safetensors
from .formats.stored import BY_VOCABULARY, StoredModel
from .formats.writing import write_folder
from .ops.toolchain import find_compiler, missing_tool
from .tensors.adapters import ADAPTER_FACTORS, merge_adapters
from .tensors.dtypes import in_dtype
from .tensors.lazy import LazyTensor, LazyWeights, shapes_of

if TYPE_CHECKING:
    from .batches import PreparedBatch, prepare_batch
    from .families.bert import Bert
    from .families.build import Model, build_model, initial_weights
    from .families.gpt import Gpt
    from .families.loading import check_weights, load_weights
    from .families.t5 import T5
    from .generation.generate import complete, generate
    from .generation.scheduler import cached_tokens
    from .generation.scoring import Likelihood, log_likelihoods
    from .generation.search import Completion
    from .layers.block import block_cost
    from .layers.final_states import FinalStates, Readout, state_positions
    from .layers.parts import Cost, Part, named_parts
    from .ops.biased_attention import BIASED_ATTENTION_MAX_WIDTH
    from .ops.capture import capturing
    from .ops.dropout import Dropout
    from .ops.flash_attention_3 import flash_attention_3, has_flash_attention_3
    from .ops.logits import Teacher
    from .ops.onednn import use_fast_cpu_linear
    from .ops.padded_attention import CAUSAL_BAND
    from .ops.references import use_references
    from .ops.vocabulary_loss import (
        CPU_CHUNK_ROWS,
        GPU_CHUNK_ROWS,
        TokenScores,
        linear_distillation,
        linear_log_probs,
        linear_scores,
    )
    from .rounding import Filler, round_inputs
    from .weights import load_model, read_weights, save_model

__all__ = [
    "ADAPTER_FACTORS",
    "BIASED_ATTENTION_MAX_WIDTH",
    "BY_VOCABULARY",
    "CAUSAL_BAND",
    "CPU_CHUNK_ROWS",
    "GPU_CHUNK_ROWS",
    "MEGATRON_ACTIVATIONS",
    "T5",
    "Bert",
    "BertConfig",
    "Completion",
    "Cost",
    "Dropout",
    "EmbeddingConfig",
    "Filler",
    "FinalStates",
    "Gpt",
    "GptConfig",
    "HeadConfig",
    "LatentAttentionConfig",
    "LayerDescription",
    "LazyTensor",
    "LazyWeights",
    "Likelihood",
    "LocalRotary",
    "Model",
    "ModelConfig",
    "ModelError",
    "MoeConfig",
    "Part",
    "PreparedBatch",
    "Readout",
    "RerankerConfig",
    "RotaryScaling",
    "StoredModel",
    "T5Config",
    "Teacher",
    "TokenScores",
    "block_cost",
    "build_model",
    "cached_tokens",
    "capturing",
    "check_weights",
    "complete",
    "find_compiler",
    "flash_attention_3",
    "generate",
    "has_flash_attention_3",
    "hf_class",
    "hf_problem",
    "in_dtype",
    "initial_weights",
    "linear_distillation",
    "linear_log_probs",
    "linear_scores",
    "llama3_scaling",
    "load_model",
    "load_weights",
    "log_likelihoods",
    "merge_adapters",
    "missing_tool",
    "named_parts",
    "nemo_problem",
    "open_model",
    "prepare_batch",
    "read_config",
    "read_safetensors",
    "read_weights",
    "round_inputs",
    "save_hf_model",
    "save_model",
    "save_nemo_model",
    "save_peft_adapter",
    "scales_by_layer",
    "shapes_of",
    "state_positions",
    "task_head",
    "unshaped_settings",
    "use_fast_cpu_linear",
    "use_references",
    "window_pattern",
    "write_folder",
    "write_safetensors",
]

_NEEDS_TORCH = {
    "batches": ("PreparedBatch", "prepare_batch"),
    "families.bert": ("Bert",),
    "families.build": ("Model", "build_model", "initial_weights"),
    "ops.logits": ("Teacher",),
    "ops.vocabulary_loss": (
        "CPU_CHUNK_ROWS",
        "GPU_CHUNK_ROWS",
        "TokenScores",
        "linear_distillation",
        "linear_log_probs",
        "linear_scores",
    ),
    "layers.block": ("block_cost",),
    "layers.parts": ("Cost", "Part", "named_parts"),
    "ops.capture": ("capturing",),
    "ops.dropout": ("Dropout",),
    "ops.padded_attention": ("CAUSAL_BAND",),
    "ops.biased_attention": ("BIASED_ATTENTION_MAX_WIDTH",),
    "ops.flash_attention_3": ("flash_attention_3", "has_flash_attention_3"),
    "ops.onednn": ("use_fast_cpu_linear",),
    "ops.references": ("use_references",),
    "generation.generate": ("complete", "generate"),
    "generation.scheduler": ("cached_tokens",),
    "generation.scoring": ("Likelihood", "log_likelihoods"),
    "generation.search": ("Completion",),
    "families.gpt": ("Gpt",),
    "layers.final_states": ("FinalStates", "Readout", "state_positions"),
    "families.t5": ("T5",),
    "rounding": ("Filler", "round_inputs"),
    "families.loading": ("check_weights", "load_weights"),
    "weights": ("load_model", "read_weights", "save_model"),
}

if not TYPE_CHECKING:  # Hidden from type checkers, which would otherwise accept any name.

    def __getattr__(name: str) -> object:
        """Imports a name that needs torch when it is first used."""
        for module, names in _NEEDS_TORCH.items():
            if name in names:
                return getattr(import_module(f".{module}", __name__), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
