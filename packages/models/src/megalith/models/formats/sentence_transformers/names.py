"""What sentence-transformers calls its files, poolings and activations."""

from typing import Any

MODULES_FILE = "modules.json"
MODEL_FILE = "config_sentence_transformers.json"
TRANSFORMER_FILES = tuple(
    f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "xlm-roberta")
)

# Each pooling's name in new files, and its flag in old ones.
POOLINGS = {
    "first": ("cls", "pooling_mode_cls_token"),
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "max": ("max", "pooling_mode_max_tokens"),
    "last": ("lasttoken", "pooling_mode_lasttoken"),
}
IDENTITY, SIGMOID = "torch.nn.modules.linear.Identity", "torch.nn.modules.activation.Sigmoid"
ACTIVATIONS: dict[Any, str] = {
    None: IDENTITY,
    **{name.lower(): f"torch.nn.modules.activation.{name}" for name in ("Tanh", "ReLU", "GELU", "SiLU")},
}
OLD_ACTIVATION_KEY = "sbert_ce_default_activation_function"
DENSE = "head.dense."
"""How our names for the weights of its Dense modules start."""
