"""The tensor-parallel plan of our models, made from the roles that their layers declare."""

from megalith.models import Model, named_parts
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


def tensor_plan(model: Model, sequence: bool) -> dict[str, list[Style]]:
    """Returns the styles of the model's modules by name, with or without sequence parallelism."""
    plan: dict[str, list[Style]] = {"embedding": [VocabularyEmbedding()]}
    if hasattr(model, "token_head"):
        plan[vocabulary_head(model)] = [Column()]
    if hasattr(getattr(model, "head", None), "dropout"):
        plan["head.dropout"] = [SharedDropout()]
    styles = {is_split: _styles(is_split) for is_split in (False, True)}
    for name, part in named_parts(model):
        # A module that gathers the tokens for its children is itself given only this rank's.
        is_split = sequence and (not part.whole_sequences or part.tensor == "all_tokens")
        if part.tensor:
            plan[name] = styles[is_split][part.tensor]
    return {name: chosen for name, chosen in with_adapted_layers(plan, model).items() if chosen}


def _styles(sequence: bool) -> dict[str, list[Style]]:
    """Returns the styles for each role. `sequence` says whether the module's tokens are split among the ranks."""
    return {
        "column": [Column(sequence)],
        "row": [Row(sequence)],
        "shared_input": [SharedInput(sequence)],
        "shared_column": [Split(weight=0, bias=0)],
        "stacked_column": [Split(weight=1, bias=1)],
        "stacked_row": [Split(weight=2)],
        "feeds_shards": [Exchange(before="gather_copy" if sequence else "copy")],
        "sums_shards": [Exchange(after="sum")],
        "per_head": [PartialGradients()],
        "per_token": [PartialGradients()] if sequence else [],
        "all_tokens": [Exchange(before="gather", after="scatter")] if sequence else [],
        # Each rank has its own seed, but a residual stream that all of them hold must stay equal.
        "residual_dropout": [] if sequence else [SharedDropout()],
        "scatter_tokens": [Exchange(after="scatter")] if sequence else [],
        "gather_tokens": [Exchange(after="gather")] if sequence else [],
        "own_heads": [OwnHeads()],
        "head_columns": [Split(weight=1)],
    }


def vocabulary_head(model: Model) -> str:
    """Returns the name of the module that projects onto the vocabulary."""
    return "token_head.vocabulary" if model.config.family == "bert" else "token_head"
