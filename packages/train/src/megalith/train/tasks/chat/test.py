"""A GPT's loss on the answers of chats and, with a metric, the scores of the answers that it writes itself."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

from megalith.train.checkpoint.prompts import end_ids
from megalith.train.errors import TrainError
from megalith.train.inference.opening import OpenedModel
from megalith.train.inference.prediction import answer_fields
from megalith.train.inference.running import Running
from megalith.train.inference.trial import PERPLEXITIES, Outcome, Request, Trial
from megalith.train.tasks.chat.encoding import ChatReader
from megalith.train.tasks.shared.decoding import SCORING, TextScoring, decode_all

logger = logging.getLogger("megalith.train")

CHAT_COLUMNS = ("messages", "prompt", "response", "context", "ignore")


class ChatTrial(Trial):
    def __init__(self, model: OpenedModel, files: Sequence[str], request: Request) -> None:
        decodes = request.metric not in (None, *PERPLEXITIES) or request.predictions is not None
        decoding = ("predictions", "max_new_tokens", *SCORING) if decodes else ()
        request.allow("the loss on chats", ("metric", "max_length", *decoding), CHAT_COLUMNS)
        limit, length = model.config.max_positions, request.max_length or model.chat_length
        if length > limit:
            raise TrainError(f"--max-length ({length}) is above the model's {limit} positions; lower it.")
        if (request.max_new_tokens or 0) >= length:
            raise TrainError(
                f"--max-new-tokens ({request.max_new_tokens}) leaves a prompt no room in {length} tokens; lower it."
            )
        readers = [
            ChatReader.like_training(model.tokenizer, model.source.identity(), file, request.columns)
            for file in files
        ]
        self._sets = [
            reader.read(file, length, decodes=decodes, max_new_tokens=request.max_new_tokens)
            for reader, file in zip(readers, files, strict=True)
        ]
        self._reader = reader = readers[0]
        self._most = request.max_new_tokens or max(one.answer_length(length) for one in self._sets)
        self._scoring = TextScoring(request) if decodes else None
        for one in self._sets:
            if self._scoring:
                self._scoring.scorer.check_labels(
                    [question.reference for question in one.questions], one.file
                )
                self.eval_options = self._scoring.eval_options
            if one.cut_rows:
                logger.warning(
                    f"{one.cut_rows:,} rows of {one.file} are cut to {length:,} tokens (--max-length)."
                )
        self._end_ids = end_ids(model.config, reader.tokenizer) + (
            [] if reader.end_id is None else [reader.end_id]
        )

    def run(self, running: Running) -> Outcome:
        counting = replace(running, progress=None) if self._scoring else running
        sums = [counting.token_loss(one.examples.batch, one.examples.lengths()) for one in self._sets]
        total, tokens = sum(loss for loss, _ in sums), sum(count for _, count in sums)
        scores = {
            "loss": total / tokens,
            "perplexity": math.exp(min(total / tokens, 700)),
            "total": sum(one.rows for one in self._sets),
            "tokens": tokens,
        }
        if self._scoring is None:
            return Outcome(scores)
        questions = [question for one in self._sets for question in one.questions]
        prompts = [question.prompt for question in questions]
        predictions = decode_all(
            running, prompts, self._end_ids, self._most, lambda ids: answer_fields(self._reader.decode(ids))
        )
        inputs = [self._reader.tokenizer.decode(prompt, skip_special=False) for prompt in prompts]
        return self._scoring.outcome(
            inputs, predictions, [question.reference for question in questions], scores
        )
