"""Megatron's flags for experts, and Rapidformer's."""

import ast
import operator
from collections.abc import Callable
from typing import Any

from megalith.train.dialects import rules
from megalith.train.dialects.megatron.rows import (
    idle,
    integer,
    many,
    on,
    only_with,
    unbuilt,
)
from megalith.train.dialects.option import (
    Given,
    chooses,
    converts,
    pick,
    sets,
    when,
    with_switch,
)

# Beside one of these, the defaults are Rapidformer's, which are also ours.
_RAPIDFORMER = """
    --router-type --moe-linear-layer-type --use-expert-residual-network --pretrained-model-name-or-path --logging-path
    --moe-topk --expert-interval --moe-loss-coeff
""".split()
_MOST_LAYERS = 4096


def _experts(value: Any, given: Given) -> dict[str, Any]:
    """Translates the number of experts, with Megatron's defaults for them unless Rapidformer's flags are given."""
    is_rapidformer = any(flag in given for flag in _RAPIDFORMER)
    return (
        ({} if is_rapidformer else rules.MEGATRON_EXPERTS) | {"model.moe.num_experts": value}
        if integer(value)
        else {}
    )


def layer_pattern(value: Any, given: Given, is_set: Callable[[int, int], bool]) -> list[Any]:
    """Returns a truth value for each layer, from a list expression such as [0]*1+[1]*11 or from a frequency.

    `is_set(layer, frequency)` says what a frequency means for a layer, counting from 0.
    """
    total = min(integer(given.get("--num-layers", 0)), _MOST_LAYERS)
    try:
        pattern = _evaluate(ast.parse(str(value).strip(), mode="eval").body)
    except SyntaxError:
        raise ValueError("give a number, or a pattern such as [0]*1+[1]*11") from None
    if isinstance(pattern, int):
        pattern = [is_set(number, max(pattern, 1)) for number in range(total)]
    if len(pattern) != total:
        raise ValueError(f"it has {len(pattern)} entries, for {total} layers")
    return pattern


def _layers(value: Any, given: Given) -> dict[str, Any]:
    """Translates a frequency or a pattern of layers into the blocks that have experts."""
    pattern = layer_pattern(value, given, lambda number, frequency: number % frequency == 0)
    layers = [number for number, has_experts in enumerate(pattern) if has_experts]
    return {"model.moe.every": 1} if all(pattern) else {"model.moe.every": 2, "model.moe.layers": layers}


def _evaluate(node: ast.expr) -> Any:
    """Evaluates a small expression of integers, lists, + and *. Anything else raises SyntaxError."""
    match node:
        case ast.Constant(int(number)) if number <= _MOST_LAYERS:
            return number
        case ast.List(entries):
            return [*map(_evaluate, entries)]
        case ast.BinOp(left, ast.Add() | ast.Mult() as sign, right):
            result = (operator.add if isinstance(sign, ast.Add) else operator.mul)(
                _evaluate(left), _evaluate(right)
            )
            if (result if isinstance(result, int) else len(result)) <= _MOST_LAYERS:
                return result
    raise SyntaxError


def _balancing(kinds: Any, _: Given) -> dict[str, Any]:
    found = [pick(kind, rules.BALANCING) for kind in kinds]
    return found[0] if all(found) else {}


OPTIONS = [
    sets(
        "--num-experts",
        "model.moe.num_experts",
        _experts,
        "Every layer, top-2 and no balancing loss, unless Rapidformer's flags are given.",
    ),
    *with_switch(
        "--num-experts",
        [
            sets("--router-type", "model.moe.router"),
            *(sets(flag, "model.moe.top_k") for flag in ("--moe-router-topk", "--moe-topk")),
            sets("--expert-interval", "model.moe.every"),
            sets(
                "--moe-layer-freq",
                "model.moe.layers",
                _layers,
                "N is layers 0, N, 2N and so on; or a pattern of 0 and 1.",
            ),
            many(
                converts(
                    "--moe-aux-loss-coeff",
                    "model.moe.balance_weight",
                    lambda weights: sum(map(float, weights)),
                )
            ),
            sets("--moe-loss-coeff", "model.moe.balance_weight"),
            many(
                sets(
                    "--moe-router-load-balancing-type",
                    "model.moe.balance_weight",
                    _balancing,
                    "Each kind of aux_loss is taken within a sequence; or none.",
                )
            ),
            sets("--moe-z-loss-coeff", "model.moe.z_weight"),
            converts(
                "--moe-expert-capacity-factor",
                "model.moe.capacity_factor",
                lambda value: value if float(value) >= 0 else None,
            ),
            sets("--moe-ffn-hidden-size", "model.moe.ffn_size"),
            sets("--moe-shared-expert-intermediate-size", "model.moe.shared_size"),
            *only_with(
                "moe-shared-expert-intermediate-size",
                [on("--moe-shared-expert-gate", {"model.moe.shared_gate": True})],
            ),
            chooses(
                "--moe-router-score-function",
                "model.moe.scores",
                {"softmax": "softmax", "sigmoid": "sigmoid"},
            ),
            *when(
                lambda given: given.get("--moe-router-score-function") != "sigmoid",
                "It is read only with softmax scores.",
                [on("--moe-router-pre-softmax", {"model.moe.renormalise": False})],
            ),
            sets("--moe-router-topk-scaling-factor", "model.moe.gate_scale"),
            on("--moe-router-enable-expert-bias", {"model.moe.bias_rate": 1e-3}),
            *only_with(
                "moe-router-enable-expert-bias",
                [sets("--moe-router-bias-update-rate", "model.moe.bias_rate")],
            ),
            on("--use-expert-residual-network", {"model.moe.residual_network": True}),
            on("--moe-layer-recompute", {"memory.recompute": "full"}, "Attention is recomputed too."),
            sets("--moe-router-group-topk", "model.moe.top_groups"),
            *only_with("moe-router-group-topk", [sets("--moe-router-num-groups", "model.moe.groups")]),
            *unbuilt(
                "moe-input-jitter-eps moe-router-force-load-balancing moe-router-force-biased",
                "Routing draws no random numbers; remove it.",
            ),
            *unbuilt(
                "moe-apply-probs-on-input moe-latent-size moe-use-upcycling moe-token-dropping "
                "moe-expert-rank-capacity-factor moe-enable-routing-replay",
                "Experts have no such option; remove it.",
            ),
        ],
    ),
    *unbuilt("moe-linear-layer-type", "The router is always a plain linear gate; use standard.", "standard"),
    *idle("moe-token-drop-policy", "A full expert drops its lowest gates, and of equals the latest."),
    *idle("moe-router-dtype", "The router works in fp32."),
    *idle(
        "moe-upcycling-granularity moe-router-quantile-balancing-ema",
        "It configures what is refused when it is switched on.",
    ),
    *idle(
        "moe-per-layer-logging moe-routing-trace-* save-tokens-per-expert-interval",
        "Each layer's load is always logged.",
    ),
    *idle(
        """
        moe-grouped-gemm moe-use-legacy-grouped-gemm moe-token-dispatcher-type moe-pad-expert-input-to-capacity
        moe-shared-expert-overlap moe-enable-deepep moe-deepep-num-sms moe-permute-fusion* moe-router-fusion
        moe-router-padding-for-* moe-pad-experts-for-cuda-graph-inference moe-extended-tp moe-use-grouped-tensor
        moe-single-grouped-* moe-flex-dispatcher-* moe-hybridep-* moe-ncclep-zero-copy moe-paged-stash*
        moe-mlp-glu-interleave-size moe-shared-expert-glu-interleave-size use-grouped-gemm-for-*
        expert-tensor-parallel-* overlap-moe-expert-parallel-comm overlap-dispatch-backward-with-experts-wgrad
        ep-overlap-early-attn-memory-release high-priority-a2a-comm-stream
    """,
        "Experts always run as grouped matrix products, after one all-to-all.",
    ),
    *idle("moe-dispatch-fwd-dtype moe-combine-bwd-dtype", rules.ONLY_MEMORY),
]
