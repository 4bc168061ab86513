"""Opens the config and the weights at a model's location."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter

from megalith import models
from megalith.tokenize import TokenizerError, load_tokenizer
from megalith.train.checkpoint.adapters import Adapter
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.pretrained.location import Location
from megalith.train.checkpoint.pretrained.snapshot import Snapshot
from megalith.train.config.lora import LoraConfig

_VOCABULARY_FILES = ("tokenizer.json", "spiece.model", "tokenizer.model", "vocab.txt", "vocab.json")


def open_stored_model(location: Location, hparams: str | Path | None) -> models.StoredModel:
    """Returns the model as its files have it. No weight is read until it is asked for."""
    checkpoint, snapshot = location.checkpoint, location.snapshot
    if checkpoint and snapshot:
        config = TypeAdapter(models.ModelConfig).validate_python(checkpoint.config["model"])
        return models.StoredModel.of(config, partial(_checkpoint_weights, checkpoint, snapshot))
    if snapshot:
        with snapshot.reading():
            export = models.open_model(snapshot.path, hparams=hparams)
        return models.StoredModel.of(export.config, partial(_export_weights, export, snapshot))
    model = models.open_model(location.name, hparams=hparams)
    if model.folder and model.folder.base and has_vocabulary(model):
        # As in peft, an adapter's model has a row for each token of the adapter's own tokenizer.
        with suppress(TokenizerError):  # Whoever needs the tokenizer is told what is wrong with it.
            if (size := load_tokenizer(location.name).text_vocab_size) > (model.config.vocab_size or 0):
                return model.with_vocabulary(size)
    return model


def open_adapter(location: Location) -> Adapter | None:
    """Returns the weights that were trained, if this is a LoRA run's checkpoint or export."""
    with location.reading():
        if location.checkpoint is None:
            return Adapter.read(location.folder)
        if not location.checkpoint.config.get("lora"):
            return None
        from megalith.train.checkpoint.tensors import frozen_names, read_checkpoint_weights

        # The checksums are verified when the merged weights are read.
        saved = read_checkpoint_weights(location.folder, verify=False)
        return Adapter.of(location.checkpoint.config, saved, frozen_names(location.folder))


def has_vocabulary(model: models.StoredModel) -> bool:
    """Returns whether the model's own folder has a tokenizer's files."""
    return model.folder is not None and any(map(model.folder.find, _VOCABULARY_FILES))


def _checkpoint_weights(checkpoint: Checkpoint, snapshot: Snapshot) -> models.LazyWeights:
    """Returns a checkpoint's weights, with any LoRA updates merged in."""
    from megalith.train.checkpoint.tensors import read_checkpoint_weights  # This imports torch.

    with snapshot.reading():
        saved = snapshot.holding(read_checkpoint_weights(snapshot.path))
    lora = checkpoint.config.get("lora")
    return models.merge_adapters(saved, LoraConfig(**lora).scale) if lora else saved


def _export_weights(export: models.StoredModel, snapshot: Snapshot) -> models.LazyWeights:
    return snapshot.holding(export.weights())
