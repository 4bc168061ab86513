"""Answers the three kinds of request that lm-evaluation-harness makes of a model. Importing this needs the library."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from megalith.tokenize import Chat
from megalith.train.errors import TrainError
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.predict_job import Decoding
from megalith.train.tasks.benchmarks.continuations import ContinuationEncoder, TextRow, score_rows
from megalith.train.tasks.shared.generation import generate_all
from megalith.train.tasks.shared.stop_strings import StopStrings

# The harness's own limit, for a task that sets none.
_DEFAULT_MAX_NEW_TOKENS = 256


class HarnessModel(LM):
    """A model of ours, as the harness sees it. It tokenizes and cuts texts as the harness does for transformers."""

    def __init__(self, runner: BatchRunner, encoder: ContinuationEncoder, end_ids: Sequence[int]) -> None:
        super().__init__()
        self._runner, self._encoder, self._end_ids = runner, encoder, end_ids

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        """Returns each continuation's log-probability after its context, and whether it is the greedy one."""
        rows: list[TextRow] = []
        continuations: list[str] = []
        for request in requests:
            context, continuation = request.args
            if not rows or rows[-1].context != context:
                continuations = []
                rows.append(
                    TextRow(f"{request.task_name}, document {request.doc_id}", context, continuations)
                )
            continuations.append(continuation)
        results = score_rows(self._runner, self._encoder.encode(rows))
        return [(result.log_prob, result.is_greedy) for row in results for result in row]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        """Returns each whole text's log-probability, in windows that predict every token once."""
        encoder, rows = self._encoder, []
        for request in requests:
            (ids,) = encoder.contexts(request.args)
            windows = get_rolling_token_windows(ids, encoder.start_id, encoder.max_length, context_len=1)
            rows.append(
                [(np.array(given, np.int32), scored) for given, scored in map(make_disjoint_window, windows)]
            )
        return [sum(result.log_prob for result in row) for row in score_rows(self._runner, rows)]

    def generate_until(self, requests: list[Any]) -> list[str]:
        """Returns what the model writes after each context, up to the first of the task's stop strings."""
        groups = defaultdict(list)
        for number, request in enumerate(requests):
            groups[request.task_name, repr(request.args[1])].append(number)
        texts: dict[int, str] = {}
        for (task, _), numbers in groups.items():
            contexts = [requests[number].args[0] for number in numbers]
            texts.update(
                zip(numbers, self._generate(task, contexts, requests[numbers[0]].args[1]), strict=True)
            )
        return [texts[number] for number in range(len(requests))]

    @property
    def tokenizer_name(self) -> str:
        """Returns what tells this chat template from others in the harness's caches."""
        return self._encoder.tokenizer.fingerprint

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Returns the conversation as one text. Without the generation prompt, its last message is left open."""
        text = self._chat.text(chat_history, add_generation_prompt=add_generation_prompt)
        if add_generation_prompt:
            return text
        start = chat_history[-1]["content"].strip()
        return text[: text.rindex(start) + len(start)]

    @cached_property
    def _chat(self) -> Chat:
        return Chat(self._encoder.tokenizer)

    def _generate(self, task: str, contexts: list[str], given: dict[str, Any]) -> list[str]:
        """Generates a text for each context with the harness's decoding options, and refuses those that we lack."""
        encoder, options = self._encoder, dict(normalize_gen_kwargs(given, _DEFAULT_MAX_NEW_TOKENS))
        stops, limit = (
            StopStrings(encoder.tokenizer, filter(None, options.pop("until"))),
            options.pop("max_gen_toks"),
        )
        sampling = {name: options.pop(name) for name in ("temperature", "top_k", "top_p") if name in options}
        if options.pop("do_sample"):
            decoding = replace(Decoding(temperature=1.0), **sampling)
        else:
            decoding = Decoding(beams=options.pop("num_beams", 1))
        if options.pop("repetition_penalty", 1) != 1 or options:
            raise TrainError(
                f"{task} decodes with {', '.join(options) or 'repetition_penalty'}, which Megalith does not have; "
                "remove it from a copy of the task's YAML file."
            )
        room = encoder.max_length if encoder.has_encoder else encoder.max_length - limit
        if room < 1:
            raise TrainError(
                f"{task} asks for {limit:,} new tokens, which leave its prompt no room in {encoder.max_length:,}; "
                "lower max_gen_toks in a copy of the task's YAML file."
            )
        prompts = [ids[-room:] or [encoder.start_id] for ids in encoder.contexts(contexts)]
        outputs = generate_all(
            self._runner,
            prompts,
            end_ids=[*self._end_ids, *stops.end_ids],
            max_new_tokens=limit,
            decoding=decoding,
            stop=lambda _, tokens: stops.is_met((), tokens),
        )
        return [stops.cut(encoder.tokenizer.decode(output.tokens)) for output in outputs]
