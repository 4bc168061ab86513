"""Makes a run's tokenizer able to write the training targets as they are spelt, or refuses the run."""

from collections.abc import Sequence

from megalith.tokenize import Tokenizer, spacing_like, with_characters
from megalith.train.errors import TrainError
from megalith.train.tasks.pairs.settings import PairData
from megalith.train.tasks.pairs.texts import PairSummary
from megalith.train.tasks.shared.tokenizer_checks import (
    MAX_LOSSY_SHARE,
    refuse_lossy_targets,
    refuse_special_tokens,
)

_CHARACTERS_SHOWN = 20


def fit_tokenizer(
    tokenizer: Tokenizer, summaries: Sequence[PairSummary], data: PairData, *, is_resumed: bool
) -> Tokenizer:
    """Returns the tokenizer with any characters that are to be added, and decoding spaces as the targets have them.

    A resumed run keeps its ids, and its files are not checked again unless `data.restart` may have changed them.
    """
    unchecked = summaries if data.restart or not is_resumed else []
    for summary in unchecked:
        if data.allow_special is None:
            refuse_special_tokens(tokenizer, summary.sample_sources, summary.source_file)
            refuse_special_tokens(tokenizer, summary.sample_targets, summary.file_of_targets)
        if summary.unspellable and data.add_characters and not is_resumed:
            tokenizer = with_characters(tokenizer, summary.unspellable)
        elif not data.allow_lossy_targets:
            _refuse_unspellable(summary, is_resumed)
    tokenizer = spacing_like(
        tokenizer, [target for summary in summaries for target in summary.sample_targets]
    )
    if not data.allow_lossy_targets:
        for summary in unchecked:
            refuse_lossy_targets(
                tokenizer,
                summary.sample_targets,
                summary.file_of_targets,
                noun="targets",
                allow_special=bool(data.allow_special),
            )
    return tokenizer


def _refuse_unspellable(summary: PairSummary, is_resumed: bool) -> None:
    """Raises if too many targets have characters that the tokenizer cannot produce."""
    if summary.unspellable_targets <= MAX_LOSSY_SHARE * summary.pairs:
        return
    characters = " ".join(summary.unspellable[:_CHARACTERS_SHOWN])
    if (more := len(summary.unspellable) - _CHARACTERS_SHOWN) > 0:
        characters += f" and {more:,} more"
    where = ", in a new `run_dir` with this run as `init_from`" if is_resumed else ""
    raise TrainError(
        f"{summary.unspellable_targets:,} of the {summary.pairs:,} targets in {summary.file_of_targets} can never be "
        f"learnt, since the tokenizer cannot spell {characters} in them. Add `data.add_characters`=true to give it and "
        f"the model those characters{where}."
    )
