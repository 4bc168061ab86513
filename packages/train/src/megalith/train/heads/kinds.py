"""The labelling of each kind of head."""

from megalith.train.heads.classes import Classes
from megalith.train.heads.labelling import Labelling
from megalith.train.heads.spans import Spans
from megalith.train.heads.tags import Tags

LABELLINGS: dict[str, type[Labelling]] = {
    "classification": Classes,
    "regression": Classes,
    "tagging": Tags,
    "spans": Spans,
}
