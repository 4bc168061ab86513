"""Gives a task on text its tokenizer, and a model config that fits that tokenizer."""

from collections.abc import Iterable, Sequence

from megalith.indexed_data import TokenizerRecord
from megalith.models import ModelConfig
from megalith.tokenize import Tokenizer, TokenizerError, build_tokenizer, changed_ids, load_tokenizer
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.pretrained import starting_model
from megalith.train.config.data import TokenizerConfig
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError
from megalith.train.migrations.tokenizers import read_as_stored


def named_model(config: RunConfig) -> ModelConfig:
    """Returns the config's model section, which the settings of a built-in task always have."""
    assert config.model is not None
    return config.model


def open_tokenizer(
    config: RunConfig,
    resumed: Checkpoint | None = None,
    records: Iterable[TokenizerRecord | None] = (),
    samples: Iterable[Sequence[int]] = (),
) -> Tokenizer:
    """Returns the tokenizer that the settings name, or that the resumed checkpoint or `init_from` has.

    It raises if there is none. For data that is already tokenized, `records` are its tokenizer records and `samples`
    are sequences of it.
    """
    if tokenizer := find_tokenizer(config, resumed, records, samples):
        return tokenizer
    if config.init_from is None:
        raise TrainError("there is no tokenizer: set `tokenizer.type` or `tokenizer.source`.")
    return starting_model(config).tokenizer()  # This raises the reason why that model has none.


def find_tokenizer(
    config: RunConfig,
    resumed: Checkpoint | None,
    records: Iterable[TokenizerRecord | None] = (),
    samples: Iterable[Sequence[int]] = (),
) -> Tokenizer | None:
    """Returns what `open_tokenizer` does, or None if there is no tokenizer.

    The checkpoint's comes first, unless the settings name one with other ids. The pretrained model's comes last.
    """
    saved = _saved_tokenizer(resumed) if resumed else None

    def for_stored_ids(tokenizer: Tokenizer) -> Tokenizer:
        makers = [saved] if saved else [record for record in records if record]
        return read_as_stored(tokenizer, [(maker.fingerprint, maker.behaviour) for maker in makers], samples)

    if config.tokenizer is None:
        if resumed or not config.init_from:
            return saved
        own = starting_model(config).find_tokenizer()
        return own and for_stored_ids(own)
    try:
        named = for_stored_ids(_named_tokenizer(config.tokenizer))
    except TokenizerError:
        # The files that the run began with may be gone.
        began_with = resumed and resumed.config["tokenizer"]
        if saved and began_with and TokenizerConfig(**began_with) == config.tokenizer:
            return saved
        raise
    if saved and saved.vocab_size >= named.vocab_size and not changed_ids(named, saved):
        return saved
    return named


def _saved_tokenizer(checkpoint: Checkpoint) -> Tokenizer | None:
    try:
        return load_tokenizer(checkpoint.path)
    except TokenizerError:
        return None


def _named_tokenizer(chosen: TokenizerConfig) -> Tokenizer:
    if chosen.source is not None:
        return load_tokenizer(chosen.source)
    return build_tokenizer(str(chosen.type), **chosen.model_dump(exclude={"source", "type"}))


def evidence(records: Sequence[TokenizerRecord | None]) -> str:
    """Says, for `check`, how far the data is known to suit the tokenizer, once these records have been checked."""
    if all(records):
        return "it made the data"
    return f"the sampled ids fit it, but {'some of ' * any(records)}the data does not record its own"


def with_vocabulary(config: RunConfig, tokenizer: Tokenizer, *, may_grow: bool = False) -> ModelConfig:
    """Returns the model's config with an embedding row for each token.

    A `model.vocab_size` that is too small is refused, unless the model is pretrained or `may_grow` is set.
    """
    model = named_model(config)
    if model.vocab_size == tokenizer.text_vocab_size:
        return model
    is_fixed = not (may_grow or config.init_from)
    if is_fixed and model.vocab_size and model.vocab_size < tokenizer.vocab_size:
        raise TrainError(
            f"the tokenizer has {tokenizer.vocab_size:,} tokens, but `model.vocab_size` is {model.vocab_size:,}; "
            "raise that, or leave it out."
        )
    return model.model_copy(update={"vocab_size": max(model.vocab_size or 0, tokenizer.vocab_size)})


def check_length(model: ModelConfig, length: int, field: str) -> None:
    """Raises if the model has fewer positions than `length`, which is the value of the setting `field`."""
    if model.position_limit is not None and length > model.position_limit:
        raise TrainError(
            f"`{field}` ({length}) is above `model.max_positions` ({model.position_limit}); "
            "lower the first or raise the second."
        )
