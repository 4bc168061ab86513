"""The context-parallel plan of our models, made from the roles that their layers declare."""

from megalith.models import Model, named_parts
from megalith.parallel import AllRows, DealtSum, HeadsForRows, OwnHeads, OwnRows, Plan, RowsForHeads, Style
from megalith.train.model.specs.tensor_plan import vocabulary_head


def context_plan(model: Model, multiple: int) -> Plan:
    """Returns the style of each module by name. Sequence parallelism splits a rank's tokens `multiple` ways again."""
    styles = {
        "own_rows": OwnRows(multiple),
        "all_rows": AllRows(),
        "own_heads": OwnHeads(),
        "to_heads": RowsForHeads(),
        "to_rows": HeadsForRows(multiple),
    }
    plan: dict[str, Style] = {name: styles[part.context] for name, part in named_parts(model) if part.context}
    if hasattr(model, "token_head"):
        head = vocabulary_head(model)
        plan |= {head: DealtSum((0, 2)), f"{head}.own_rows": OwnRows(), f"{head}.all_rows": AllRows()}
    return plan
