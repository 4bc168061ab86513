"""Opens a model of any format, without importing torch."""

import os

from ..config import ModelConfig
from ..errors import ModelError
from .checkpoints import open_checkpoint
from .folders import ModelFolder, expanded
from .stored import StoredModel
from .writing import CONFIG_FILE, Source


def open_model(source: Source, *, hparams: Source | None = None) -> StoredModel:
    """Opens one of our folders, a Hugging Face folder or name, or NeMo's or Megatron-LM's files.

    A LoRA adapter of peft's is merged into its base, as each tensor is read.
    A Hugging Face name may end in @REVISION: a branch, a tag or a commit.
    `hparams` is a YAML file with NeMo's keys, to use in place of the settings that a checkpoint holds.
    """
    if hparams is not None and not expanded(hparams).is_file():
        raise ModelError(f"the hparams file {hparams} does not exist")
    if os.fspath(source) and (
        model := open_checkpoint(expanded(source), expanded(hparams) if hparams else None)
    ):
        return model
    folder = ModelFolder(source)
    if hparams is not None:
        raise ModelError(
            f"{source} has its settings in {CONFIG_FILE}, and no use for {hparams}; leave that out"
        )
    return folder.open()


def read_config(source: Source) -> ModelConfig:
    """Returns the config of anything that `open_model` opens."""
    return open_model(source).config
