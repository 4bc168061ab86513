"""The table of what each named module of our models does under context parallelism."""

from fnmatch import filter as matching

from megalith.models import Model
from megalith.parallel import AllRows, DealtSum, HeadsForRows, OwnHeads, OwnRows, Plan, RowsForHeads
from megalith.train.model.specs.tensor_plan import vocabulary_head


def context_plan(model: Model, multiple: int) -> Plan:
    """`multiple` is the ranks that sequence parallelism splits each run of tokens among."""
    plan: Plan = {
        "*coder.enter": OwnRows(multiple),
        "*coder.leave": AllRows(),
        "*coder.bias_heads": OwnHeads(),
        "*attention.to_heads": RowsForHeads(),
        "*attention.to_rows": HeadsForRows(multiple),
        "*attention.own_heads": OwnHeads(),
        "*.mlp.all_rows": AllRows(),
        "*.mlp.own_rows": OwnRows(multiple),
        vocabulary_head(model): DealtSum((0, 2)),
        f"{vocabulary_head(model)}.own_rows": OwnRows(),
        f"{vocabulary_head(model)}.all_rows": AllRows(),
    }
    names = [name for name, _ in model.named_modules()]
    return {pattern: style for pattern, style in plan.items() if matching(names, pattern)}
