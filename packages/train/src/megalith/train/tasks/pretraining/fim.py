"""Gives a pretraining run the tokens and the transformation of fill-in-the-middle."""

from functools import partial

from megalith.indexed_data import FillInTheMiddle
from megalith.tokenize import Tokenizer, with_special_tokens
from megalith.train.errors import TrainError
from megalith.train.tasks.pretraining.settings import FimConfig


def with_markers(tokenizer: Tokenizer, fim: FimConfig) -> Tokenizer:
    """Returns the tokenizer with any of the three marker tokens that it lacks added at its end."""
    markers = (fim.prefix_token, fim.middle_token, fim.suffix_token)
    return with_special_tokens(
        tokenizer, [token for token in markers if tokenizer.token_to_id(token) is None]
    )


def fill_in_the_middle(tokenizer: Tokenizer, fim: FimConfig) -> FillInTheMiddle:
    """Returns the transformation that the settings describe. Raises if they name a token that does not exist."""

    def id_of(field: str) -> int:
        if (found := tokenizer.token_to_id(token := getattr(fim, field))) is None:
            raise TrainError(
                f"`data.fim.{field}` is {token}, which is no token of the tokenizer; name one that is."
            )
        return found

    return FillInTheMiddle(
        encode=tokenizer.encode,
        decode=partial(tokenizer.decode, skip_special=False),
        prefix_id=id_of("prefix_token"),
        middle_id=id_of("middle_token"),
        suffix_id=id_of("suffix_token"),
        eod_id=id_of("eod_token") if fim.eod_token else tokenizer.eod_id,
        rate=fim.rate,
        spm_rate=fim.spm_rate,
        split_id=id_of("split_token") if fim.split_token else None,
        fragment_rate=fim.fragment_rate,
        skip_prefix=fim.skip_prefix,
    )
