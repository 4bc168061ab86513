"""Builds the evaluation of one file of chats: its loss and, with a metric, the scores of generated answers."""

from typing import Any

import numpy as np

from megalith.models import ModelConfig
from megalith.train.checkpoint.prompts import end_ids
from megalith.train.errors import TrainError
from megalith.train.interfaces.data import digest_of
from megalith.train.interfaces.evaluation import Evaluation
from megalith.train.migrations.resuming import answer_limit_for_digest
from megalith.train.tasks.chat.reader import ChatReader, Checks
from megalith.train.tasks.chat.settings import ChatData, ScoredChats
from megalith.train.tasks.shared.generation_evaluation import GenerationEvaluation, GenerationSet
from megalith.train.tasks.shared.scored_sets import ScoredSet
from megalith.train.tasks.shared.text import check_length


def chat_evaluation(reader: ChatReader, model: ModelConfig, data: ChatData, scored: ScoredSet) -> Evaluation:
    """Reads one validation or test file, and returns its evaluation."""
    settings: ScoredChats = scored.settings
    scorer = scored.scorer()
    length = settings.max_length or data.sample_shape(model).length
    field = f"data.{scored.part}.max_length" if settings.max_length else "data.max_length"
    if scorer and (settings.max_new_tokens or 0) >= length:
        raise TrainError(
            f"`data.{scored.part}.max_new_tokens` ({settings.max_new_tokens}) leaves a prompt no room in `{field}` "
            f"({length}); lower it."
        )
    check_length(model, length, field)
    checks = Checks(special_tokens=data.allow_special is None, lossy_answers=False)
    chats = reader.read(
        scored.file, length, generates=bool(scorer), max_new_tokens=settings.max_new_tokens, checks=checks
    )
    chats.warn_of_cuts(length, f"`{field}`")

    # A row may have several examples. With a metric a limit counts rows, so each chosen row's last answer is scored.
    chosen = scored.choose_rows(
        len(chats.questions) if scorer else len(chats.samples),
        shuffle=settings.shuffle,
        drop_last=settings.drop_last or scored.config.validation.drop_last,
    )
    metric = scorer and (scorer.name, answer_limit_for_digest(settings.max_new_tokens))
    options: dict[str, Any] = {
        "micro_size": scored.micro_size,
        "global_size": scored.global_size,
        "digest": digest_of(chats.digest, metric),
    }
    if scorer is None:
        return Evaluation(chats.samples, scored.name_if_needed, indices=chosen, **options)

    scorer.check_labels([question.reference for question in chats.questions], scored.file)
    questions = [chats.questions[row] for row in chosen]
    generation = GenerationSet(
        prompts=[question.prompt for question in questions],
        inputs=[reader.tokenizer.decode(question.prompt, skip_special=False) for question in questions],
        references=[question.reference for question in questions],
        scorer=scorer,
        decode=reader.answer_text,
        end_ids=end_ids(model, reader.tokenizer),
        max_new_tokens=settings.max_new_tokens or chats.default_max_new_tokens(length),
        predictions_file=scored.predictions_file(),
    )
    last_examples = [question.example for question in chats.questions]
    row_of_example = np.searchsorted(last_examples, np.arange(len(chats.samples)))
    examples = np.flatnonzero(np.isin(row_of_example, chosen))
    return GenerationEvaluation(chats.samples, scored.name_if_needed, generation, indices=examples, **options)
