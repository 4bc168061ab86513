"""Opens a model wherever it is: in a run folder, or in Hugging Face's, NeMo's or Megatron-LM's files."""

import logging
from functools import cached_property
from pathlib import Path

from pydantic import TypeAdapter

from megalith import models
from megalith.tokenize import Tokenizer, TokenizerError, changed_ids, load_tokenizer
from megalith.train.errors import TrainError
from megalith.train.settings.lora import LoraConfig
from megalith.train.storage.adapters import Adapter
from megalith.train.storage.checkpoints import checkpoint_folders, find_checkpoint
from megalith.train.storage.exports import EXPORT, ExportRecord, export_step, has_export
from megalith.train.storage.prompts import PromptFormat
from megalith.train.storage.stored_tokenizers import stored_prompts, stored_tokenizer, with_start_id

logger = logging.getLogger("megalith.train")

SEQUEL = "megalith"
"""The run folder inside a foreign model's, for scripts that load from and save to one place."""

_USUAL_SPARE_ROWS = 1024
_FOREIGN_MARKS = (
    "latest_checkpointed_iteration.txt",
    "config.json",
    "adapter_config.json",
    "model_config.yaml",
    "?p_rank_00*",
    "common.pt",
)


def holds_weights_only(path: Path) -> bool:
    """Whether this is a model that a run can start from, but not resume."""
    is_marked = any(any(path.glob(mark)) for mark in _FOREIGN_MARKS)
    is_split_file = path.suffix == ".ckpt" and any(path.parent.glob("?p_rank_00*/*.ckpt"))
    return path.is_file() or is_split_file or (is_marked and not checkpoint_folders(path))


class Pretrained:
    """A run folder stands for its export or, where the run has gone further, for its newest checkpoint.

    `hparams` replaces the settings in a NeMo or Megatron-LM checkpoint, and `tokenizer` the model's own.
    """

    def __init__(
        self, source: str | Path, hparams: str | Path | None = None, *, tokenizer: str | Path | None = None
    ) -> None:
        path = Path(source).expanduser()
        is_exported = has_export(path)
        self._checkpoint, self._location = None, str(path / EXPORT if is_exported else source)
        newest = find_checkpoint(path)
        if newest and (not is_exported or export_step(path) < newest.progress.step):
            self._checkpoint, self._location = newest, str(newest.path)
        is_untrained = self._checkpoint is None or self._checkpoint.progress.updates == 0
        if is_untrained and not is_exported and (path / "metrics.jsonl").exists():
            raise TrainError(f"the run in {path} has saved no checkpoint or model yet; let it train further.")
        if self._checkpoint and hparams:
            raise TrainError(
                f"{source} records its own settings, and has no use for {hparams}; leave that out."
            )
        if plugin := self.identity().get("plugin"):
            raise TrainError(
                f"{source} holds a model of the plug-in {plugin}, which only that code can build. A finished run has "
                "its weights in model/model.safetensors, under the module's own names."
            )
        self._hparams = hparams
        self._given_tokenizer = None
        if tokenizer:
            own = self._own_tokenizer
            learnt = own.fingerprint if isinstance(own, Tokenizer) else self.identity().get("tokenizer")
            self._given_tokenizer = load_tokenizer(tokenizer).as_recorded(learnt)

    def config(self) -> models.ModelConfig:
        """Where the tokenizer is known, a padded vocabulary has its true size, and a T5 its start token."""
        if self._checkpoint:
            return TypeAdapter(models.ModelConfig).validate_python(self._checkpoint.config["model"])
        config = self._stored.config
        if self._foreign and (tokenizer := self.find_tokenizer()):
            if self._stored.is_padded_from(tokenizer.vocab_size):
                config = config.model_copy(update={"vocab_size": tokenizer.vocab_size})
            config = with_start_id(config, self._stored, tokenizer)
        return config

    def is_padded(self) -> bool:
        """Whether `config().vocab_size` may still count padding, for want of a tokenizer."""
        return bool(self._foreign and self._foreign.most_padding and not self.find_tokenizer())

    def weights(self, config: models.ModelConfig | None = None) -> models.LazyWeights:
        """Each tensor is read when it is asked for, and none is kept. LoRA's updates are merged in.

        `config` is that of the model that they are for, which decides how much of a padded vocabulary stays.
        """
        if self._checkpoint:
            from megalith.train.storage.tensors import read_checkpoint_weights

            saved, lora = read_checkpoint_weights(self._checkpoint.path), self._checkpoint.config.get("lora")
            return models.merge_adapters(saved, LoraConfig(**lora).scale) if lora else saved
        return self._stored.weights(config or (self.config() if self._stored.most_padding else None))

    def adapter(self) -> Adapter | None:
        """What was trained, if this is a LoRA run's checkpoint or export."""
        if self._checkpoint is None:
            return Adapter.read(Path(self._location).expanduser())
        if not self._checkpoint.config.get("lora"):
            return None
        from megalith.train.storage.tensors import frozen_names, read_checkpoint_weights

        path = self._checkpoint.path
        return Adapter.of(self._checkpoint.config, read_checkpoint_weights(path), frozen_names(path))

    def records_settings(self) -> bool:
        """False for bare weights."""
        return not self._foreign or bool(self._foreign.settings)

    def identity(self) -> dict[str, str | None]:
        """What the run that made it recorded, as `Task.identity` gives it; empty for any other model."""
        record = self._checkpoint or ExportRecord.read(Path(self._location).expanduser())
        return record.identity if record else {}

    def other_ids(self, tokenizer: Tokenizer, *, sentinels_may_move: bool = False) -> str | None:
        """How this tokenizer is known to depart from the ids that the model learnt."""
        own = self._own_tokenizer
        # A foreign model only names its tokenizer, so one that cannot be its own is a wrong guess.
        if isinstance(own, Tokenizer) and (not self._foreign or self._fits(own)):
            return changed_ids(own, tokenizer, sentinels_may_move=sentinels_may_move)
        learnt = self.identity().get("tokenizer")
        return (
            "it is not the one that made the model's shards"
            if learnt not in (None, tokenizer.fingerprint)
            else None
        )

    def _fits(self, tokenizer: Tokenizer) -> bool:
        return 0 <= (self._stored.config.vocab_size or 0) - tokenizer.vocab_size <= _USUAL_SPARE_ROWS

    def tokenizer(self) -> Tokenizer:
        if isinstance(self._tokenizer, TokenizerError):
            raise self._tokenizer
        return self._tokenizer

    def find_tokenizer(self) -> Tokenizer | None:
        return None if isinstance(self._tokenizer, TokenizerError) else self._tokenizer

    def check_tokenizer_fits(self) -> None:
        tokens, rows = self.tokenizer().vocab_size, self.config().vocab_size or 0
        sizes = f"tokenizer has {tokens:,} tokens, and the model {rows:,}"
        if tokens > rows:
            raise TrainError(f"the {sizes}; name the model's own with --tokenizer.")
        if tokens + _USUAL_SPARE_ROWS < rows:
            logger.warning(f"The {sizes}. If it is not the model's own, name that with --tokenizer.")

    def prompts(self) -> PromptFormat | None:
        """None for a model that does not record how its inputs were built."""
        if self._foreign:
            return stored_prompts(self._foreign, self.find_tokenizer())
        return PromptFormat.read(Path(self._location))

    def save_text_handling(self, folder: Path) -> None:
        """Writes the tokenizer and the prompt format, where the model has them."""
        for part in (self.find_tokenizer(), self.prompts()):
            if part is not None:
                part.save(folder)

    @cached_property
    def _stored(self) -> models.StoredModel:
        return models.open_model(self._location, hparams=self._hparams)

    @property
    def _foreign(self) -> models.StoredModel | None:
        """The model, if it is in NeMo's or Megatron-LM's files."""
        return self._stored if not self._checkpoint and self._stored.origin else None

    @property
    def _tokenizer(self) -> Tokenizer | TokenizerError:
        return self._given_tokenizer or self._own_tokenizer

    @cached_property
    def _own_tokenizer(self) -> Tokenizer | TokenizerError:
        try:
            if self._foreign:
                return stored_tokenizer(self._foreign, Path(self._location).expanduser())
            return load_tokenizer(self._location)
        except TokenizerError as error:
            base = None if self._checkpoint or self._foreign else models.adapter_base(self._location)
            return Pretrained(base)._own_tokenizer if base else error

    def statement(self, config: models.ModelConfig, *, with_tokenizer: bool = True) -> str | None:
        """What a model of this config takes from NeMo's or Megatron-LM's files; None for any others."""
        if not (stored := self._foreign):
            return None
        has_tokenizer = with_tokenizer and not self._given_tokenizer and self.find_tokenizer()
        carried = "weights and tokenizer" if has_tokenizer else "weights"
        padding = (stored.config.vocab_size or 0) - (config.vocab_size or 0)
        return (
            f"{self._location} is {stored.origin}. Carried over: its {carried}. Not carried over: "
            + (f"{padding:,} rows of vocabulary padding, " if padding > 0 else "")
            + "optimizer state, learning-rate schedule and data position"
            + (f" ({stored.progress})." if stored.progress else ".")
        )
