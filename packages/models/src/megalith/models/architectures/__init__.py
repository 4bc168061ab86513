"""Published architectures, one file each: how its config and its weight names translate to ours and back.

To add one, write its module and name its class in `_CLASSES`.
"""

from pkgutil import resolve_name
from typing import Any

from .common.base import Architecture

# A model is exported as the first of these that can express it.
_CLASSES = (
    "bert:Bert",
    "megatron_bert:MegatronBert",
    "roformer:RoFormer",
    "roberta:Roberta",
    "roberta:XlmRoberta",
    "distilbert:DistilBert",
    "modernbert:ModernBert",
    "gpt2:Gpt2",
    "llama:Llama",
    "mistral:Mistral",
    "qwen:Qwen2",
    "qwen:Qwen3",
    "mixtral:Mixtral",
    "qwen_moe:Qwen3Moe",
    "qwen_moe:Qwen2Moe",
    "glm4_moe:Glm4Moe",
    "deepseek_v3:DeepseekV3",
    "gemma3:Gemma3",
    "gpt_neox:GptNeoX",
    "nanochat:NanoChat",
    "t5:T5",
    "mt5:Mt5",
)
ARCHITECTURES: list[Architecture[Any]] = [resolve_name(f"{__name__}.{path}")() for path in _CLASSES]
