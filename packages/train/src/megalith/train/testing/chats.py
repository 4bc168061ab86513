"""A GPT's loss on the answers of chats and, with a metric, the scores of the answers that it writes itself."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from megalith.train.errors import TrainError
from megalith.train.inference.opening import OpenedModel
from megalith.train.inference.running import Running
from megalith.train.settings.chat import ChatFormat
from megalith.train.storage.prompts import end_ids
from megalith.train.tasks.chat_encoding import ChatReader, ChatSet
from megalith.train.testing.decoding import SCORING, TextScoring, decode_all
from megalith.train.testing.trial import PERPLEXITIES, Outcome, Request, Trial

logger = logging.getLogger("megalith.train")

CHAT_COLUMNS = ("messages", "prompt", "response")


class ChatTrial(Trial):
    def __init__(self, model: OpenedModel, files: Sequence[str], request: Request) -> None:
        decodes = request.metric not in (None, *PERPLEXITIES) or request.predictions is not None
        decoding = ("predictions", "max_new_tokens", *SCORING) if decodes else ()
        request.allow("the loss on chats", ("metric", "max_length", *decoding), CHAT_COLUMNS)
        identity, limit = model.source.identity(), model.config.max_positions
        length = request.max_length or int(identity.get("max_length") or min(ChatFormat.usual_length, limit))
        if length > limit:
            raise TrainError(f"--max-length ({length}) is above the model's {limit} positions; lower it.")
        self._most = (request.max_new_tokens or min(model.prompts.max_new_tokens, length // 2)) * decodes
        if self._most >= length:
            raise TrainError(
                f"--max-new-tokens ({self._most}) leaves a prompt no room in {length} tokens; lower it."
            )
        reader = ChatReader.like_training(model.tokenizer, identity, request.columns)
        self._sets = [reader.read(file, length, self._most) for file in files]
        self._scoring = TextScoring(request) if decodes else None
        for one in self._sets:
            if self._scoring:
                self._scoring.scorer.check_labels(one.references, one.file)
                self.eval_options = self._scoring.eval_options
            if one.cut_count:
                logger.warning(
                    f"{one.cut_count:,} rows of {one.file} are cut to {length:,} tokens (--max-length)."
                )
        self._tokenizer = reader.tokenizer
        self._end_ids = end_ids(model.config, reader.tokenizer) + (
            [] if reader.end_id is None else [reader.end_id]
        )

    def run(self, running: Running) -> Outcome:
        counting = replace(running, progress=None) if self._scoring else running
        sums = [counting.token_loss(one.examples.batch, _lengths(one)) for one in self._sets]
        total, tokens = sum(loss for loss, _ in sums), sum(count for _, count in sums)
        scores = {
            "loss": total / tokens,
            "perplexity": math.exp(min(total / tokens, 700)),
            "total": sum(one.examples.count for one in self._sets),
            "tokens": tokens,
        }
        if self._scoring is None:
            return Outcome(scores)
        prompts = [prompt for one in self._sets for prompt in one.prompts]
        texts = decode_all(running, prompts, self._tokenizer, self._end_ids, self._most)
        inputs = [self._tokenizer.decode(prompt, skip_special=False) for prompt in prompts]
        return self._scoring.outcome(
            inputs, texts, [text for one in self._sets for text in one.references], scores
        )


def _lengths(chats: ChatSet) -> np.ndarray:
    return np.array([len(chats.examples.example(number).ids) for number in range(len(chats.examples))])
