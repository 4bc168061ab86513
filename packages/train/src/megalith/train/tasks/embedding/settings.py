"""The settings of an embedding model's training."""

from typing import ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from megalith.models import ModelConfig
from megalith.train.config.task_settings import SampleShape
from megalith.train.tasks.retrieval.settings import DEFAULT_MAX_LENGTH, RetrievalData


class EmbeddingData(RetrievalData):
    """The `data` section for learning a vector for each text."""

    families: ClassVar[tuple[str, ...]] = ("bert", "gpt")

    kind: Literal["embedding"] = "embedding"
    pooling: Literal["mean", "first", "last", "max"] | None = None
    """How the tokens' states become one; null is the model's own way, or else an encoder's mean and a GPT's last."""
    normalize: bool | None = None
    """Scale the model's vectors to a length of 1; null does so unless the model records that it does not."""
    query_prompt: str | None = None
    """The text that goes before each query, such as "query: "; null is the model's own."""
    document_prompt: str | None = None
    """The text that goes before each document; null is the model's own."""
    loss: Literal["contrastive", "cosent", "mse"] | None = None
    """embedding: contrastive for queries, and cosent or mse for scored pairs; null is the first that suits."""
    temperature: PositiveFloat = 0.05
    """The contrastive and CoSENT losses divide each cosine by this."""
    share_negatives: bool = True
    """A row's hard negatives count against every query of the batch, and not only against its own."""
    matryoshka: list[PositiveInt] | None = Field(None, min_length=1)
    """Widths to which the vectors may be cut. The loss at each of them is added to that at the full width."""

    def check_model(self, model: ModelConfig) -> None:
        """Makes the base class's checks, and raises for a GPT that is to pool its first token."""
        super().check_model(model)
        if self.pooling == "first" and not model.has_encoder:
            raise ValueError(
                "`data.pooling` is first, but a GPT's first token sees no other; use last or mean"
            )

    def sample_shape(self, model: ModelConfig) -> SampleShape:
        """Returns the tokens of a row whose query and documents all have the greatest length."""
        length = self.max_length or min(DEFAULT_MAX_LENGTH, model.max_positions)
        return SampleShape(length * (2 + (self.hard_negatives or 0)))

    @model_validator(mode="after")
    def _check_temperature(self) -> Self:
        if self.loss == "mse":
            self.refuse_changed("data", ("temperature",), "has no effect on the mse loss; remove it")
        return self
