"""Megatron's flags for the choice of optimizer, and for each one's own settings."""

from typing import Any

from megalith.train.dialects.megatron import model
from megalith.train.dialects.megatron.rows import (
    idle,
    on,
    only_with,
    unbuilt,
)
from megalith.train.dialects.option import (
    Given,
    chooses,
    pick,
    sets,
    when,
)

_MUON = {
    "optimizer.kind": "muon",
    "optimizer.momentum": 0.9,
    "optimizer.nesterov": False,
    "optimizer.scale": "spectral",
    "optimizer.coefficients": "quintic",
}
_OPTIMIZERS = {"adam": {}, "muon": _MUON, "dist_muon": _MUON | {"parallel.sharding": "optimizer"}}
_SCALES = {"spectral": "spectral", "shape_scaling": "shape", "unit_rms_norm": "unit_rms"}


def _decoupled(_: Any, given: Given) -> dict[str, Any]:
    """Translates the separate rate of the embeddings and the output head."""
    if model.position_kind(given) == "learned_absolute":
        raise ValueError(
            "here the table of learned positions would take that rate too; if it may, set "
            "megalith.optimizer.roles.embedding.lr"
        )
    own = {"lr": given["--decoupled-lr"], "min_lr": given.get("--decoupled-min-lr", given.get("--min-lr", 0))}
    return {f"optimizer.roles.{role}.{name}": own[name] for role in ("embedding", "head") for name in own}


OPTIONS = [
    sets(
        "--optimizer",
        "optimizer.kind",
        lambda name, _: pick(name, _OPTIMIZERS),
        f"One of {', '.join(_OPTIMIZERS)}.",
    ),
    sets("--adam-beta1", "optimizer.beta1"),
    sets("--adam-beta2", "optimizer.beta2"),
    sets("--adam-eps", "optimizer.epsilon"),
    sets("--weight-decay", "optimizer.weight_decay"),
    sets("--decoupled-lr", "optimizer.roles.embedding.lr optimizer.roles.head.lr", _decoupled),
    *only_with(
        "decoupled-lr",
        [
            sets(
                "--decoupled-min-lr",
                "optimizer.roles.embedding.min_lr optimizer.roles.head.min_lr",
                _decoupled,
            )
        ],
    ),
    *when(
        lambda given: "muon" in str(given.get("--optimizer")),
        "It is read only with --optimizer muon.",
        [
            sets("--muon-momentum", "optimizer.momentum"),
            *(on(flag, {"optimizer.nesterov": True}) for flag in ("--muon-nesterov", "--muon-use-nesterov")),
            on("--muon-no-split-qkv", {"optimizer.split_qkv": False}),
            chooses("--muon-scale-mode", "optimizer.scale", _SCALES),
            sets("--muon-extra-scale-factor", "optimizer.scale_factor"),
            sets("--muon-num-ns-steps", "optimizer.iterations"),
            chooses(
                "--muon-coefficient-type",
                "optimizer.coefficients",
                {"simple": "simple", "quintic": "quintic"},
            ),
            *unbuilt(
                "muon-tp-mode",
                "Whole matrices are orthogonalised, so that no layout changes the result; remove it.",
                "duplicated",
                "distributed",
            ),
            *unbuilt("muon-scalar-optimizer", "The other parameters take AdamW; use adam.", "adam"),
        ],
    ),
    *idle(
        "muon-fp32-matmul-prec muon-use-syrk",
        "The iteration is in the run's own precision; see optimizer.iteration_dtype.",
    ),
    *idle(
        "sgd-momentum lion-beta1 lion-beta2", "It belongs to an optimizer that is refused when it is chosen."
    ),
    *unbuilt(
        "apply-wd-to-qk-layernorm no-weight-decay-cond-type",
        "All norms are decayed alike; see optimizer.roles.norm.weight_decay.",
    ),
]
