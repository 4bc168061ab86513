"""Opens a trained model wherever it is: in a run folder, or in Hugging Face's, NeMo's or Megatron-LM's files."""

from megalith.train.checkpoint.pretrained.model import Pretrained

__all__ = ["Pretrained"]
