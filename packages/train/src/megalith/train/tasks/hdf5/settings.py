"""The settings of pretraining BERT on HDF5 shards."""

import logging
from typing import ClassVar, Literal

from pydantic import PositiveInt

from megalith.indexed_data import DataError, Hdf5Samples
from megalith.models import ModelConfig
from megalith.train.config.task_settings import EpochData, SampleShape

logger = logging.getLogger("megalith.train")

_USUAL_MASKED_SHARE = 0.15


class Hdf5Data(EpochData):
    """The `data` section for pretraining BERT on shards that are already tokenized and masked."""

    families: ClassVar[tuple[str, ...]] = ("bert",)
    implied_by: ClassVar[str | None] = "path"
    predicts_tokens: ClassVar[bool] = True
    takes_teacher: ClassVar[bool] = True
    is_tokenized: ClassVar[bool] = True

    kind: Literal["hdf5"] = "hdf5"
    path: str
    """One shard, or a folder of them."""
    max_predictions: PositiveInt | None = None
    """The most masked tokens to predict in a row; null takes the file's width."""
    max_rows: PositiveInt | None = None
    """Use only the first so many rows."""

    def sample_shape(self, model: ModelConfig) -> SampleShape:
        """Returns the size of the shards' rows. If they cannot be read, it warns and assumes the model's limit."""
        try:
            length = Hdf5Samples(self.path, vocab_size=None).seq_length
        except DataError:
            length = model.max_positions
            logger.warning(f"`data.path` could not be read, so rows of {length:,} tokens are assumed.")
        share = self.max_predictions / length if self.max_predictions else _USUAL_MASKED_SHARE
        return SampleShape(length, masked_share=share)
