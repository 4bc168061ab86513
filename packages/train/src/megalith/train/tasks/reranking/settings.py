"""The settings of a reranker's training."""

from typing import ClassVar, Literal

from megalith.models import ModelConfig
from megalith.train.config.task_settings import SampleShape
from megalith.train.tasks.retrieval.settings import DEFAULT_MAX_LENGTH, RetrievalData


class RerankingData(RetrievalData):
    """The `data` section for learning how relevant a document is to a query. A sample is one such pair."""

    families: ClassVar[tuple[str, ...]] = ("bert",)
    example_model: ClassVar[str] = "cross-encoder/ms-marco-MiniLM-L6-v2"

    kind: Literal["reranking"] = "reranking"

    def sample_shape(self, model: ModelConfig) -> SampleShape:
        """Returns the length to which a query and a document are cut together."""
        return SampleShape(self.max_length or min(DEFAULT_MAX_LENGTH, model.max_positions))
