"""The base of the `predict` jobs that generate text."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from megalith.train.checkpoint.prompts import end_ids
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.predict_job import Decoding, Prediction, PredictJob
from megalith.train.tasks.shared.generation import generate_all
from megalith.train.tasks.shared.stop_strings import StopStrings
from megalith.train.tasks.shared.text_inputs import build_prompts, check_plain_texts, read_text_inputs

logger = logging.getLogger("megalith.train")


class GenerationJob(PredictJob):
    """Generates a text for each input. As it stands it suits a GPT on plain text, and a subclass adds the `offer`."""

    writes_text = True
    expects_end: ClassVar[bool] = True
    """Whether the model should end its text by itself, so that meeting the default limit counts as truncation."""

    def read(self, file: str, columns: Mapping[str, str], header: bool | None) -> Sequence[Any]:
        """Returns the file's lines, or a table's column of inputs."""
        return read_text_inputs(file, columns, header)

    def encode(self, inputs: Sequence[Any]) -> list[list[int]]:
        """Returns each input's prompt."""
        check_plain_texts(inputs)
        tokenizer, form, limit = self.model.tokenizer, self.model.prompts, self.model.config.position_limit
        if limit and form.max_length == limit:
            form = replace(form, max_length=limit - 1)  # This leaves room for one new token at least.
        # These are prompts and not a corpus, so a special token's spelling means that token.
        return build_prompts(tokenizer.encode_batch(inputs, allow_special=True), form, tokenizer)

    def row(self, given: Any, prompt: list[int], ids: list[int]) -> Prediction:
        """Returns the row for one input, from its prompt and the ids that the model wrote."""
        return {"input": given, "pred": self.model.tokenizer.decode_after(prompt, ids)}

    def end_ids(self) -> list[int]:
        """Returns the tokens that end a text."""
        return end_ids(self.model.config, self.model.tokenizer)

    def default_max_new_tokens(self) -> int:
        """Returns the limit on a text when the user gives none."""
        return self.model.prompts.max_new_tokens

    def predict(self, inputs: Sequence[Any], runner: BatchRunner, decoding: Decoding) -> list[Prediction]:
        """Returns a row for each input. One that a limit cut short has `truncated`, unless the user set that limit."""
        prompts = self.encode(inputs)
        limit = decoding.max_new_tokens or self.default_max_new_tokens()
        stops = StopStrings(
            self.model.tokenizer, [decoding.stop] if isinstance(decoding.stop, str) else decoding.stop
        )
        # What a T5 writes does not continue its prompt's text.
        leads = [()] * len(prompts) if self.model.config.has_encoder else prompts
        outputs = generate_all(
            runner,
            prompts,
            end_ids=[*self.end_ids(), *stops.end_ids],
            max_new_tokens=limit,
            decoding=decoding,
            stop=lambda number, tokens: stops.is_met(leads[number], tokens),
        )
        should_have_ended = self.expects_end and decoding.max_new_tokens is None
        rows = []
        for given, prompt, lead, (ids, log_probs, ending) in zip(
            inputs, prompts, leads, outputs, strict=True
        ):
            is_at_limit = ending == "limit"
            rows.append(row := self.row(given, prompt, ids))
            if ending == "stop":
                row |= {
                    key: stops.cut(row[key], is_stripped=True) for key in ("pred", "reasoning") if key in row
                }
                ids = stops.tokens_before(lead, ids)
            if decoding.logprobs:
                kept = log_probs[: len(ids)]
                row |= {"tokens": self._pieces(lead, ids), "logprobs": kept, "logprob": sum(kept)}
            ran_out_of_positions = is_at_limit and len(ids) < limit
            if ran_out_of_positions or (is_at_limit and should_have_ended):
                row["truncated"] = True
        if truncated := [number for number, row in enumerate(rows, 1) if "truncated" in row]:
            logger.warning(
                f"{len(truncated):,} prediction(s) are truncated, at the model's last position or at the default of "
                f"--max-new-tokens; the first is number {truncated[0]}. Raise that option, or shorten the input."
            )
        return rows

    def _pieces(self, lead: Sequence[int], ids: list[int]) -> list[str]:
        """Returns the text that each token adds to the one before it. A part of a character is shown as U+FFFD."""
        tokenizer, previous = self.model.tokenizer, [lead[-1:], *([token] for token in ids)]
        return [
            tokenizer.decode_after(before, [token]) or tokenizer.decode([token], skip_special=False)
            for before, token in zip(previous, ids, strict=False)
        ]
