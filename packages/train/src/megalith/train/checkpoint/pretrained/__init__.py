"""Opens a trained model wherever it is: in a run folder, or in Hugging Face's, NeMo's or Megatron-LM's files."""

from megalith.train.checkpoint.pretrained.model import Pretrained, starting_model

__all__ = ["Pretrained", "starting_model"]
