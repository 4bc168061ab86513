"""What every task on text needs: its tokenizer, and a model that fits it."""

from collections.abc import Iterable, Sequence

from megalith.indexed_data import TokenizerRecord
from megalith.models import ModelConfig
from megalith.tokenize import Tokenizer, TokenizerError, build_tokenizer, changed_ids, load_tokenizer
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.pretrained import Pretrained
from megalith.train.config.data import TokenizerConfig
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError


def named_model(config: RunConfig) -> ModelConfig:
    """For a built-in task, whose settings always have one."""
    assert config.model is not None
    return config.model


def pretrained(config: RunConfig) -> Pretrained:
    assert config.init_from is not None
    return Pretrained(config.init_from, config.init_hparams)


def open_tokenizer(
    config: RunConfig,
    resumed: Checkpoint | None = None,
    records: Iterable[TokenizerRecord | None] = (),
    samples: Iterable[Sequence[int]] = (),
) -> Tokenizer:
    """The one that the settings name, or that the resumed checkpoint or `init_from` has."""
    if tokenizer := find_tokenizer(config, resumed, records, samples):
        return tokenizer
    if config.init_from is None:
        raise TrainError("there is no tokenizer: set `tokenizer.type` or `tokenizer.source`.")
    return pretrained(config).tokenizer()  # Which says why it has none.


def find_tokenizer(
    config: RunConfig,
    resumed: Checkpoint | None,
    records: Iterable[TokenizerRecord | None] = (),
    samples: Iterable[Sequence[int]] = (),
) -> Tokenizer | None:
    """The checkpoint's, unless the settings name one with other ids; else theirs; else the pretrained model's.

    `records` are those of the data, and `samples` are sequences of it, as for `Tokenizer.as_recorded`.
    """
    saved = _saved_tokenizer(resumed) if resumed else None

    def as_recorded(tokenizer: Tokenizer) -> Tokenizer:
        # An earlier release's record goes first, so that any data which was made otherwise is refused.
        made = saved or min(filter(None, records), key=lambda record: bool(record.behaviour), default=None)
        return tokenizer.as_recorded(made.fingerprint, made.behaviour, samples) if made else tokenizer

    if config.tokenizer is None:
        if resumed or not config.init_from:
            return saved
        own = pretrained(config).find_tokenizer()
        return own and as_recorded(own)
    try:
        named = as_recorded(_named_tokenizer(config.tokenizer))
    except TokenizerError:
        if (
            saved
            and resumed
            and resumed.config["tokenizer"]
            and TokenizerConfig(**resumed.config["tokenizer"]) == config.tokenizer
        ):
            return saved
        raise
    return (
        saved if saved and saved.vocab_size >= named.vocab_size and not changed_ids(named, saved) else named
    )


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
    """For data whose records, where it has any, have been compared with the tokenizer."""
    if all(records):
        return "it made the data"
    return f"the sampled ids fit it, but {'some of ' * any(records)}the data does not record its own"


def with_vocabulary(config: RunConfig, tokenizer: Tokenizer, *, may_grow: bool = False) -> ModelConfig:
    """The model, with a row for each token. A pretrained one grows to that size."""
    model = named_model(config)
    is_fixed = not (may_grow or config.init_from)
    if is_fixed and model.vocab_size and model.vocab_size < tokenizer.vocab_size:
        raise TrainError(
            f"the tokenizer has {tokenizer.vocab_size:,} tokens, but `model.vocab_size` is {model.vocab_size:,}; "
            "raise that, or leave it out."
        )
    return model.model_copy(update={"vocab_size": max(model.vocab_size or 0, tokenizer.vocab_size)})


def check_length(model: ModelConfig, length: int, field: str) -> None:
    if model.position_limit is not None and length > model.position_limit:
        raise TrainError(
            f"`{field}` ({length}) is above `model.max_positions` ({model.position_limit}); "
            "lower the first or raise the second."
        )
