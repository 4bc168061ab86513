"""Gives a run's tokenizer the chat template and the special tokens that the settings ask for."""

from collections.abc import Sequence
from pathlib import Path

from megalith.models import ModelConfig
from megalith.tokenize import Chat, Tokenizer, with_special_tokens
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.prompts import end_ids
from megalith.train.errors import TrainError


def prepare_tokenizer(
    tokenizer: Tokenizer,
    resumed: Checkpoint | None,
    *,
    template_file: str | None,
    wanted: bool | Sequence[str] | None,
    uses_template: bool,
) -> Tokenizer:
    """Returns the tokenizer with `data.chat_template` applied, and the `wanted` of `data.add_special_tokens`.

    Raises if the template ends its answers with a marker that is no token, unless the user has said what to do.
    """
    if template_file:
        tokenizer = _with_template(tokenizer, template_file, resumed)
    has_template = tokenizer.chat_template is not None and uses_template
    if wanted is True and not has_template:
        raise TrainError(
            "`data.add_special_tokens`=true adds a chat template's markers, but there is no template. List the "
            "tokens instead."
        )
    if wanted:
        tokenizer = with_special_tokens(
            tokenizer, Chat(tokenizer).missing_markers if wanted is True else wanted
        )
    if has_template and wanted is not False and not resumed:
        _refuse_markers_as_text(tokenizer)
    return tokenizer


def with_turn_end(model: ModelConfig, tokenizer: Tokenizer, turn_end: int | None) -> ModelConfig:
    """Returns the model's config, set to stop generating at the token that ends a turn."""
    if turn_end is None or turn_end in end_ids(model, tokenizer):
        return model
    return model.model_copy(update={"end_ids": (*getattr(model, "end_ids", ()), turn_end)})


def _with_template(tokenizer: Tokenizer, file: str, resumed: Checkpoint | None) -> Tokenizer:
    """Returns the tokenizer with the Jinja chat template in `file`. A resumed run can do without the file."""
    try:
        template = Path(file).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        if resumed and resumed.config["data"].get("chat_template") == file:
            return tokenizer  # It is the checkpoint's, which has the template already.
        reason = getattr(error, "strerror", "it is not UTF-8 text")
        raise TrainError(
            f"`data.chat_template` names a Jinja file, but {file[:200]} cannot be read: {reason}."
        ) from error
    if "messages" not in template:
        raise TrainError(
            f"`data.chat_template` is {file}, which never uses messages. Give a Jinja chat template."
        )
    return tokenizer.with_chat_template(template)


def _refuse_markers_as_text(tokenizer: Tokenizer) -> None:
    """Raises if the template puts markers in the answers that the tokenizer has no tokens for."""
    if markers := Chat(tokenizer).markers_in_answers:
        raise TrainError(
            f"the chat template writes {' and '.join(markers)} in every answer, but the tokenizer has no such "
            "token, so the model would write it out as text. Add `data.add_special_tokens`=true to give the "
            "tokenizer and the model the template's markers, or `data.add_special_tokens`=false if they are meant "
            "as text."
        )
