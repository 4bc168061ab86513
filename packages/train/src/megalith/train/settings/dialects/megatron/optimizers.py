"""Megatron's flags for the choice of optimizer, and for each one's own settings."""

from megalith.train.settings.dialects.megatron.rows import (
    idle,
    unbuilt,
)
from megalith.train.settings.dialects.option import (
    sets,
)

OPTIONS = [
    *unbuilt("optimizer", "Use adam.", "adam"),
    sets("--adam-beta1", "optimizer.beta1"),
    sets("--adam-beta2", "optimizer.beta2"),
    sets("--adam-eps", "optimizer.epsilon"),
    sets("--weight-decay", "optimizer.weight_decay"),
    *idle(
        "sgd-momentum lion-beta1 lion-beta2", "It belongs to an optimizer that is refused when it is chosen."
    ),
    *unbuilt(
        "apply-wd-to-qk-layernorm no-weight-decay-cond-type",
        "All norms are decayed alike; see optimizer.decay_all.",
    ),
]
