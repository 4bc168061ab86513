"""A trained model with its tokenizer and prompt format, behind one interface for every kind of source."""

import logging
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from megalith import models
from megalith.tokenize import Tokenizer, TokenizerError, TokenizerHubError, changed_ids, load_tokenizer
from megalith.train.checkpoint.adapters import Adapter
from megalith.train.checkpoint.exports import ExportRecord
from megalith.train.checkpoint.pretrained.foreign_tokenizers import (
    stored_prompts,
    stored_tokenizer,
    with_start_id,
)
from megalith.train.checkpoint.pretrained.loading import has_vocabulary, open_adapter, open_stored_model
from megalith.train.checkpoint.pretrained.location import MOST_ATTEMPTS, locate
from megalith.train.checkpoint.prompts import PromptFormat
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError
from megalith.train.migrations.tokenizers import read_as_stored

if TYPE_CHECKING:
    from megalith.parallel import Peers

logger = logging.getLogger("megalith.train")

# A model with more embedding rows than this beyond its tokenizer's size probably has another tokenizer.
_USUAL_SPARE_ROWS = 1024


class Pretrained:
    """Opens a trained model for `init_from`, `convert`, `test` and `predict`.

    A run folder stands for its export or, if the run has gone further, for its newest checkpoint. Those files stay
    readable even if the run goes on and deletes them.

    `hparams` replaces the settings in a NeMo or Megatron-LM checkpoint, and `tokenizer` replaces the model's own.
    """

    def __init__(
        self, source: str | Path, hparams: str | Path | None = None, *, tokenizer: str | Path | None = None
    ) -> None:
        self._source = source
        self._files = locate(source)
        if self._files.checkpoint and hparams:
            raise TrainError(
                f"{source} records its own settings, and has no use for {hparams}; leave that out."
            )
        if plugin := self.identity().get("plugin"):
            raise TrainError(
                f"{source} holds a model of the plug-in {plugin}, which only that code can build. A finished run has "
                "its weights in model/model.safetensors, under the module's own names."
            )
        self._hparams = hparams
        self._given_tokenizer = self._load_in_place_of_own(tokenizer) if tokenizer else None

    @property
    def location(self) -> str:
        """Returns the source or, for a run folder, the path of the export or the checkpoint that stands for it."""
        return self._files.name

    def agree(self, ranks: "Peers") -> None:
        """Makes all ranks read the same step of a run that is still training.

        All ranks must call this, before they ask for the weights.
        """
        for _ in range(MOST_ATTEMPTS):
            if ranks.size == 1 or len(set(ranks.gather(self._files.weights_digest()))) == 1:
                return
            self._files = locate(self._source)
            vars(self).pop("stored", None)
        raise TrainError(
            f"the ranks find different weights in {self._source}. The nodes must share that folder; if they do, name "
            "one of its checkpoints."
        )

    def config(self) -> models.ModelConfig:
        """Returns the model's config.

        If a NeMo or Megatron-LM model's tokenizer is known, the vocabulary has its size without padding, and a T5 has
        its start token.
        """
        config = self.stored.config
        if self._foreign and (tokenizer := self.find_tokenizer()):
            if self.stored.is_padded_from(tokenizer.vocab_size):
                config = config.model_copy(update={"vocab_size": tokenizer.vocab_size})
            config = with_start_id(config, self.stored, tokenizer)
        return config

    def is_padded(self) -> bool:
        """Returns whether `config().vocab_size` may include padding, because no tokenizer tells the true size."""
        return bool(self._foreign and self._foreign.most_padding and not self.find_tokenizer())

    def weights(self, config: models.ModelConfig | None = None) -> models.LazyWeights:
        """Returns the weights, with any LoRA updates merged in. Each is read when it is asked for, and none is kept.

        `config` is that of the model that they are for, which decides how much of a padded vocabulary stays.
        """
        with self._files.reading():
            return self.stored.weights(config or (self.config() if self.stored.most_padding else None))

    def left_out(self, weights: models.LazyWeights) -> str:
        """Lists, for a message, the stored weights that `weights`, a selection from `self.weights()`, leaves out."""
        return ", ".join(self.stored.left_out(weights))

    def refuse_unread_modules(self) -> None:
        """Raises if this is a model of sentence-transformers whose vectors or scores cannot be reproduced."""
        if self._files.snapshot is None and (problem := self.stored.unread_modules):
            raise TrainError(
                f"{problem}. To use the bare transformer, copy the folder and remove its modules.json."
            )

    def adapter(self) -> Adapter | None:
        """Returns the weights that were trained, if this is a LoRA run's checkpoint or export."""
        return open_adapter(self._files)

    def records_settings(self) -> bool:
        """Returns whether the files say what the model's settings are. Bare weights do not."""
        return not self._foreign or bool(self._foreign.settings)

    def identity(self) -> dict[str, str | None]:
        """Returns the `Task.identity` that the model's run recorded. It is empty for a model from elsewhere."""
        record = self._files.checkpoint or ExportRecord.read(self._files.folder)
        return record.identity if record else {}

    def other_ids(self, tokenizer: Tokenizer, *, sentinels_may_move: bool = False) -> str | None:
        """Describes how this tokenizer's ids differ from those that the model has learnt, if they are known to."""
        own = self._own_tokenizer
        # NeMo and Megatron-LM may only name a tokenizer, so one that does not fit the model is not its own.
        if isinstance(own, Tokenizer) and (not self._foreign or self._fits(own)):
            return changed_ids(own, tokenizer, sentinels_may_move=sentinels_may_move)
        learnt = self.identity().get("tokenizer")
        if learnt in (None, tokenizer.fingerprint):
            return None
        return "it is not the one that made the model's shards"

    def _fits(self, tokenizer: Tokenizer) -> bool:
        return 0 <= (self.stored.config.vocab_size or 0) - tokenizer.vocab_size <= _USUAL_SPARE_ROWS

    def tokenizer(self) -> Tokenizer:
        """Returns the model's tokenizer, or raises the reason why it has none."""
        if isinstance(self._tokenizer, TokenizerError):
            raise self._tokenizer
        return self._tokenizer

    def find_tokenizer(self) -> Tokenizer | None:
        """Returns the model's tokenizer, or None if it has none."""
        return None if isinstance(self._tokenizer, TokenizerError) else self._tokenizer

    def check_tokenizer_fits(self) -> None:
        """Raises if the tokenizer has more tokens than the model, and warns if it has far fewer."""
        tokens, rows = self.tokenizer().text_vocab_size, self.config().vocab_size or 0
        sizes = f"tokenizer has {tokens:,} tokens, and the model {rows:,}"
        if tokens > rows:
            raise TrainError(f"the {sizes}; name the model's own with --tokenizer.")
        if tokens + _USUAL_SPARE_ROWS < rows:
            logger.warning(f"The {sizes}. If it is not the model's own, name that with --tokenizer.")

    def prompts(self) -> PromptFormat | None:
        """Returns how the model's inputs were built in training, or None if that is not recorded."""
        if self._foreign:
            return stored_prompts(self._foreign, self.find_tokenizer())
        with self._files.reading():
            return PromptFormat.read(self._files.folder)

    def save_text_handling(self, folder: Path) -> None:
        """Writes the tokenizer and the prompt format, where the model has them."""
        for part in (self.find_tokenizer(), self.prompts()):
            if part is not None:
                part.save(folder)

    @cached_property
    def stored(self) -> models.StoredModel:
        """Returns the model as its files have it."""
        return open_stored_model(self._files, self._hparams)

    def _load_in_place_of_own(self, source: str | Path) -> Tokenizer:
        """Loads a tokenizer that the user names, under the rules that gave the ids that the model has learnt."""
        own, given, learnt = self._own_tokenizer, load_tokenizer(source), self.identity()
        if isinstance(own, Tokenizer):
            return read_as_stored(given, [(own.fingerprint, own.behaviour)])
        return read_as_stored(given, [(learnt.get("tokenizer"), learnt.get("tokenizer_behaviour"))])

    @property
    def _foreign(self) -> models.StoredModel | None:
        """Returns the stored model if it is in NeMo's or Megatron-LM's files, and otherwise None."""
        return self.stored if not self._files.snapshot and self.stored.origin else None

    @property
    def _tokenizer(self) -> Tokenizer | TokenizerError:
        return self._given_tokenizer or self._own_tokenizer

    @cached_property
    def _own_tokenizer(self) -> Tokenizer | TokenizerError:
        """Returns the tokenizer that comes with the model, or the error that says why there is none."""
        try:
            if self._foreign:
                return stored_tokenizer(self._foreign, self._files.folder)
            folder = None if self._files.snapshot else self.stored.folder
            if folder and folder.base and not has_vocabulary(self.stored):
                return Pretrained(folder.base)._own_tokenizer
            if folder and folder.subfolder:
                return load_tokenizer(self._files.folder / folder.subfolder)
            return load_tokenizer(self._files.folder if self._files.snapshot else self._files.name)
        except TokenizerError as error:
            from huggingface_hub import constants

            if isinstance(error, TokenizerHubError) and not constants.HF_HUB_OFFLINE:
                raise  # The model may well have a tokenizer, so nothing may go on as if it had none.
            # A new error has no traceback, which would keep this object and its files.
            return TokenizerError(
                self._files.snapshot.renamed(str(error)) if self._files.snapshot else str(error)
            )

    def statement(self, config: models.ModelConfig, *, with_tokenizer: bool = True) -> str | None:
        """Returns a message that says what a model of this config takes from NeMo's or Megatron-LM's files.

        It returns None for any other source.
        """
        if not (stored := self._foreign):
            return None
        has_tokenizer = with_tokenizer and not self._given_tokenizer and self.find_tokenizer()
        carried = "weights and tokenizer" if has_tokenizer else "weights"
        padding = (stored.config.vocab_size or 0) - (config.vocab_size or 0)
        return (
            f"{self._files.name} is {stored.origin}. Carried over: its {carried}. Not carried over: "
            + (f"{padding:,} rows of vocabulary padding, " if padding > 0 else "")
            + "optimizer state, learning-rate schedule and data position"
            + (f" ({stored.progress})." if stored.progress else ".")
        )


def starting_model(config: RunConfig) -> Pretrained:
    """Opens the model that a run's `init_from` names."""
    assert config.init_from is not None
    return Pretrained(config.init_from, config.init_hparams)
