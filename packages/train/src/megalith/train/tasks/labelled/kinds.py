"""The labelling of each kind of head."""

from megalith.train.tasks.classification.labelling import Classes
from megalith.train.tasks.labelled.labelling import Labelling
from megalith.train.tasks.spans.labelling import Spans
from megalith.train.tasks.tagging.labelling import Tags

LABELLINGS: dict[str, type[Labelling]] = {
    "classification": Classes,
    "regression": Classes,
    "tagging": Tags,
    "spans": Spans,
}
