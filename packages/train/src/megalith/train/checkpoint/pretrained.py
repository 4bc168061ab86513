"""Opens a model wherever it is: in a run folder, or in Hugging Face's, NeMo's or Megatron-LM's files."""

import logging
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

from megalith import models
from megalith.tokenize import Tokenizer, TokenizerError, TokenizerHubError, changed_ids, load_tokenizer
from megalith.train.checkpoint.adapters import Adapter
from megalith.train.checkpoint.checkpoints import Checkpoint, checkpoint_folders, checksum, find_checkpoint
from megalith.train.checkpoint.exports import EXPORT, ExportRecord, export_step, has_export
from megalith.train.checkpoint.prompts import PromptFormat
from megalith.train.checkpoint.snapshot import Snapshot
from megalith.train.checkpoint.stored_tokenizers import stored_prompts, stored_tokenizer, with_start_id
from megalith.train.config.lora import LoraConfig
from megalith.train.errors import TrainError

if TYPE_CHECKING:
    from megalith.parallel import Peers

logger = logging.getLogger("megalith.train")

SEQUEL = "megalith"
"""The run folder inside a foreign model's, for scripts that load from and save to one place."""

_USUAL_SPARE_ROWS = 1024
_ATTEMPTS = 100
"""To open a live run between two of its clean-ups."""
_VOCABULARY_FILES = ("tokenizer.json", "spiece.model", "tokenizer.model", "vocab.txt", "vocab.json")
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

    A run's files stay readable as they were when it was opened, even if the run goes on and deletes them.
    `hparams` replaces the settings in a NeMo or Megatron-LM checkpoint, and `tokenizer` the model's own.
    """

    def __init__(
        self, source: str | Path, hparams: str | Path | None = None, *, tokenizer: str | Path | None = None
    ) -> None:
        self._source = source
        self._location, self._checkpoint, self._snapshot = _open_run(source)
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
            own, given, learnt = self._own_tokenizer, load_tokenizer(tokenizer), self.identity()
            self._given_tokenizer = (
                given.as_recorded(own.fingerprint, own.behaviour)
                if isinstance(own, Tokenizer)
                else given.as_recorded(learnt.get("tokenizer"), learnt.get("tokenizer_behaviour"))
            )

    @property
    def location(self) -> str:
        """The source or, for a run folder, the export or the checkpoint that stands for it."""
        return self._location

    def agree(self, ranks: "Peers") -> None:
        """Makes all ranks read the same step of a live run. All must call this, before they ask for the weights."""
        for _ in range(_ATTEMPTS):
            if ranks.size == 1 or len(set(ranks.gather(self._version()))) == 1:
                return
            self._location, self._checkpoint, self._snapshot = _open_run(self._source)
            vars(self).pop("stored", None)
        raise TrainError(
            f"the ranks find different weights in {self._source}. The nodes must share that folder; if they do, name "
            "one of its checkpoints."
        )

    def config(self) -> models.ModelConfig:
        """Where the tokenizer is known, a padded vocabulary has its true size, and a T5 its start token."""
        config = self.stored.config
        if self._foreign and (tokenizer := self.find_tokenizer()):
            if self.stored.is_padded_from(tokenizer.vocab_size):
                config = config.model_copy(update={"vocab_size": tokenizer.vocab_size})
            config = with_start_id(config, self.stored, tokenizer)
        return config

    def is_padded(self) -> bool:
        """Whether `config().vocab_size` may still count padding, for want of a tokenizer."""
        return bool(self._foreign and self._foreign.most_padding and not self.find_tokenizer())

    def weights(self, config: models.ModelConfig | None = None) -> models.LazyWeights:
        """Each tensor is read when it is asked for, and none is kept. LoRA's updates are merged in.

        `config` is that of the model that they are for, which decides how much of a padded vocabulary stays.
        """
        with self._reading():
            return self.stored.weights(config or (self.config() if self.stored.most_padding else None))

    def left_out(self, weights: models.LazyWeights) -> str:
        """Lists the source's weights that these, which were made from its `weights`, do not carry on."""
        return ", ".join(self.stored.left_out(weights))

    def adapter(self) -> Adapter | None:
        """What was trained, if this is a LoRA run's checkpoint or export."""
        with self._reading():
            if self._checkpoint is None:
                return Adapter.read(self._folder)
            if not self._checkpoint.config.get("lora"):
                return None
            from megalith.train.checkpoint.tensors import frozen_names, read_checkpoint_weights

            saved = read_checkpoint_weights(self._folder, verify=False)  # `weights` does that.
            return Adapter.of(self._checkpoint.config, saved, frozen_names(self._folder))

    def records_settings(self) -> bool:
        """False for bare weights."""
        return not self._foreign or bool(self._foreign.settings)

    def identity(self) -> dict[str, str | None]:
        """What the run that made it recorded, as `Task.identity` gives it; empty for any other model."""
        record = self._checkpoint or ExportRecord.read(self._folder)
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
        return 0 <= (self.stored.config.vocab_size or 0) - tokenizer.vocab_size <= _USUAL_SPARE_ROWS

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
        with self._reading():
            return PromptFormat.read(self._folder)

    def save_text_handling(self, folder: Path) -> None:
        """Writes the tokenizer and the prompt format, where the model has them."""
        for part in (self.find_tokenizer(), self.prompts()):
            if part is not None:
                part.save(folder)

    @cached_property
    def stored(self) -> models.StoredModel:
        """The model as its files have it. An adapter has a row for each token of its own tokenizer, as in peft."""
        if self._checkpoint and self._snapshot:
            config = TypeAdapter(models.ModelConfig).validate_python(self._checkpoint.config["model"])
            return models.StoredModel.of(
                config, partial(_checkpoint_weights, self._checkpoint, self._snapshot)
            )
        if self._snapshot:
            with self._reading():
                export = models.open_model(self._folder, hparams=self._hparams)
            return models.StoredModel.of(export.config, partial(_export_weights, export, self._snapshot))
        model = models.open_model(self._location, hparams=self._hparams)
        if model.folder and model.folder.base and _has_vocabulary(model):
            with suppress(TokenizerError):  # Whoever needs the tokenizer is told what is wrong with it.
                if (size := load_tokenizer(self._location).vocab_size) > (model.config.vocab_size or 0):
                    return model.with_vocabulary(size)
        return model

    @property
    def _folder(self) -> Path:
        """Where its files are read."""
        return self._snapshot.path if self._snapshot else Path(self._location).expanduser()

    def _reading(self) -> AbstractContextManager[None]:
        return self._snapshot.reading() if self._snapshot else nullcontext()

    def _version(self) -> str | None:
        """Tells the steps of a run apart. An export's record is replaced after its weights, so it cannot."""
        if self._checkpoint:
            return str(self._checkpoint.checksums)
        weights = self._folder / "model.safetensors"
        return checksum(weights) if self._snapshot and weights.exists() else None

    @property
    def _foreign(self) -> models.StoredModel | None:
        """The model, if it is in NeMo's or Megatron-LM's files."""
        return self.stored if not self._snapshot and self.stored.origin else None

    @property
    def _tokenizer(self) -> Tokenizer | TokenizerError:
        return self._given_tokenizer or self._own_tokenizer

    @cached_property
    def _own_tokenizer(self) -> Tokenizer | TokenizerError:
        try:
            if self._foreign:
                return stored_tokenizer(self._foreign, self._folder)
            folder = None if self._snapshot else self.stored.folder
            if folder and folder.base and not _has_vocabulary(self.stored):
                return Pretrained(folder.base)._own_tokenizer
            return load_tokenizer(self._folder if self._snapshot else self._location)
        except TokenizerError as error:
            from huggingface_hub import constants

            if isinstance(error, TokenizerHubError) and not constants.HF_HUB_OFFLINE:
                raise  # The model may well have a tokenizer, so nothing may go on as if it had none.
            # A new error has no traceback, which would keep this object and its files.
            return TokenizerError(self._snapshot.renamed(str(error)) if self._snapshot else str(error))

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


def _open_run(source: str | Path) -> tuple[str, Checkpoint | None, Snapshot | None]:
    """Returns where the model is, its record if that is a checkpoint, and a snapshot if a run has written it."""
    path = Path(source).expanduser()
    for _ in range(_ATTEMPTS):
        with suppress(FileNotFoundError):
            listed = checkpoint_folders(path)
            is_exported, newest = has_export(path), find_checkpoint(path)
            if newest and is_exported and export_step(path) >= newest.progress.step:
                newest = None
            folder = newest.path if newest else path / EXPORT if is_exported else path
            is_ours = newest or is_exported or ExportRecord.read(folder)
            if not newest and not all(one.exists() for one in listed):
                continue  # The checkpoint that stood for the run has given way to a newer one.
            if (
                not (newest and newest.progress.updates)
                and not is_exported
                and (path / "metrics.jsonl").exists()
            ):
                if checkpoint_folders(path) != listed:
                    continue
                raise TrainError(
                    f"the run in {path} has saved no checkpoint or model yet; let it train further."
                )
            return (str(folder), newest, Snapshot(folder)) if is_ours else (str(source), None, None)
    raise TrainError(
        f"the run in {path} is still training, and deletes its checkpoints faster than they can be opened; raise "
        "`checkpoint.keep` or `checkpoint.every`."
    )


def _checkpoint_weights(checkpoint: Checkpoint, snapshot: Snapshot) -> models.LazyWeights:
    from megalith.train.checkpoint.tensors import read_checkpoint_weights

    with snapshot.reading():
        saved, lora = snapshot.holding(read_checkpoint_weights(snapshot.path)), checkpoint.config.get("lora")
    return models.merge_adapters(saved, LoraConfig(**lora).scale) if lora else saved


def _export_weights(export: models.StoredModel, snapshot: Snapshot) -> models.LazyWeights:
    return snapshot.holding(export.weights())


def _has_vocabulary(model: models.StoredModel) -> bool:
    return model.folder is not None and any(map(model.folder.find, _VOCABULARY_FILES))
