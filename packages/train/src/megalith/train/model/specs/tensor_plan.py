"""The split table: how each named module of our models behaves under tensor parallelism."""

from fnmatch import filter as matching

from megalith.models import Model
from megalith.parallel import (
    Column,
    Exchange,
    OwnHeads,
    PartialGradients,
    Row,
    SharedDropout,
    SharedInput,
    Split,
    Style,
    VocabularyEmbedding,
)
from megalith.train.model.transforms.lora import with_adapted_layers

_Plan = dict[str, list[Style]]


def tensor_plan(model: Model, sequence: bool) -> _Plan:
    """Fused projections are laid out head by head, so splitting their rows splits the heads."""
    config, names = model.config, [name for name, _ in model.named_modules()]
    plan: _Plan = {
        "embedding": [VocabularyEmbedding()],
        "*attention.qkv": [Column(sequence)],
        "*attention.output": [Row(sequence)],
        vocabulary_head(model): [Column()],
    }
    if config.positions == "relative":
        plan["*.relative_bias"] = [Split(weight=1)]
    # The heads share these norms, and each rank sees only its own heads.
    plan |= {
        "*coder.slopes": [OwnHeads()],
        "*.query_norm": [PartialGradients()],
        "*.key_norm": [PartialGradients()],
    }
    plan["head.dropout"] = [SharedDropout()]
    if config.family == "t5":
        # Every rank has all of the encoder's output.
        plan |= {"*attention.query": [Column(sequence)], "*attention.key_value": [Column()]}
    moe, inward = getattr(config, "moe", None), ["up", *["gate"] * config.gated]
    plan |= {f"*.{mlp}.{name}": [Split(weight=0, bias=0)] for mlp in ("mlp", "shared") for name in inward}
    plan |= {"*.mlp.down": [Row(sequence)], "*.shared.project": [SharedInput()], "*.shared.down": [Row()]}
    if moe:
        # A router needs whole sequences, so every rank routes all the tokens, and the experts are split inside.
        plan["*.experts"] = [Exchange(before="copy")]
        plan |= {f"*.experts.{name}": [Split(weight=1, bias=1)] for name in inward}
        plan |= {"*.experts.down": [Split(weight=2)], "*.experts.down.product": [Exchange(after="sum")]}
    if moe and moe.residual_network:
        plan |= {"*.residual_network.?.up": [Column()], "*.residual_network.?.down": [Row()]}
    for mlp in matching(names, "*.mlp"):
        if not hasattr(model.get_submodule(mlp), "router"):
            plan[f"{mlp}.project"] = [SharedInput(sequence)]
        elif sequence:
            plan[mlp] = [Exchange(before="gather", after="scatter")]
    if sequence:
        plan |= {
            "*coder.enter": [Exchange(after="scatter")],
            "*coder.leave": [Exchange(after="gather")],
            "*.select": [Exchange(before="gather", after="scatter")],
            "*coder.norm": [PartialGradients()],
            "*_norm": [PartialGradients()],
        }
    else:
        # Each rank has its own seed, but here all hold the whole residual stream, which must stay equal.
        owners = {*model.stacks(), *model.blocks()}
        plan |= {
            f"{name}.dropout": [SharedDropout()] for name, part in model.named_modules() if part in owners
        }
        plan["*coder.final_dropout"] = [SharedDropout()]
    used = {pattern: styles for pattern, styles in plan.items() if matching(names, pattern)}
    return with_adapted_layers(used, model)


def vocabulary_head(model: Model) -> str:
    return "token_head.vocabulary" if model.config.family == "bert" else "token_head"
