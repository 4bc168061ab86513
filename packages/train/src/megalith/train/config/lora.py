"""Settings for low-rank adaptation."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat, PositiveInt

from megalith.train.config.section import Section

Target = Literal["attention", "attention_qkv", "attention_output", "mlp", "mlp_in", "mlp_out"]
_Targets = Annotated[
    list[Target],
    Field(min_length=1),
    BeforeValidator(lambda value: [value] if isinstance(value, str) else value),
    AfterValidator(lambda targets: sorted(set(targets))),
]


class LoraConfig(Section):
    """Freezes the model, and trains a low-rank update to some of its matrices. A task's head is trained in full."""

    rank: PositiveInt = 8
    """The rank of each update."""
    alpha: PositiveFloat = 16
    """An update is multiplied by alpha / rank."""
    dropout: float = Field(0, ge=0, lt=1)
    """The dropout rate within an update."""
    dropout_on: Literal["input", "output"] = "input"
    """Where lora.dropout applies: on the update's input, as in peft, or on its output, as in NeMo."""
    init: Literal["uniform", "xavier", "normal"] = "uniform"
    """How the first factor starts: uniform, as in peft; Xavier's normal; or normal with a deviation of 0.2."""
    targets: _Targets = Field(["attention", "mlp"])
    """The matrices to adapt: attention is attention_qkv and attention_output, and mlp is mlp_in and mlp_out."""
    embeddings: bool | None = None
    """Train the embeddings and the output head in full; null does so if the run has tokens that init_from lacks."""

    @property
    def scale(self) -> float:
        """Returns the factor by which an update is multiplied."""
        return self.alpha / self.rank
