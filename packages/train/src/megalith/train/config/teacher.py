"""Settings for distillation."""

from pydantic import Field, PositiveFloat

from megalith.train.config.section import Section


class TeacherConfig(Section):
    """Names a frozen model whose predictions the run learns to match, as well as the labels."""

    model: str
    """The teacher: anything that init_from takes. It needs the run's tokenizer, and any labels that the run has."""
    weight: float = Field(0.5, ge=0, le=1)
    """The share of the training loss that matches the teacher. The labels have the rest."""
    temperature: PositiveFloat = 2
    """Both models' logits are divided by this before they are compared."""
