"""Predictions of a trained model of any family, with any head."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from megalith import models
from megalith.tokenize import Answer, Chat, TokenizerError
from megalith.train.checkpoint.prompts import PromptFormat, end_ids
from megalith.train.errors import TrainError
from megalith.train.inference.inputs import inputs_in
from megalith.train.inference.opening import OpenedModel, choose_device
from megalith.train.inference.running import Running
from megalith.train.tasks.chat.settings import ChatFormat
from megalith.train.tasks.labelled.examples import Example
from megalith.train.tasks.labelled.labelling import Labelling
from megalith.train.tasks.shared.cells import texts_in

logger = logging.getLogger("megalith.train")

_BATCH_SIZE = 32
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class Decoding:
    """How GPT and T5 choose tokens. The default is greedy."""

    max_new_tokens: int | None = None
    """None is the length of fine-tuning; or else 2,048 for a chat, 512 for a T5, and 128 to continue a text."""
    beams: int = 1
    temperature: float = 0.0
    """Above 0, tokens are sampled."""
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0


class Predictor:
    """A model with its tokenizer: T5 answers an input, GPT continues it, BERT fills its masks, a head labels it.

    `model` is anything that `convert` reads, and `hparams` and `tokenizer` are as there.
    """

    def __init__(
        self,
        model: str | Path,
        *,
        hparams: str | Path | None = None,
        tokenizer: str | Path | None = None,
        device: str | None = None,
    ) -> None:
        self._opened = opened = OpenedModel(model, hparams, tokenizer)
        self.tokenizer, self._device = opened.tokenizer, choose_device(device)
        self.model = opened.load(self._device)

    def read(
        self,
        file: str | Path,
        *,
        columns: Mapping[str, str] | None = None,
        header: bool | None = None,
        chat: bool = False,
    ) -> Sequence[Any]:
        """The inputs that a table, or a file of lines, has for this model. `columns` are names by role."""
        return inputs_in(str(file), self._opened, columns or {}, header, chat)

    def predict(
        self, texts: str | Sequence[Any], decoding: Decoding = Decoding(), **options: Any
    ) -> list[Any]:
        """The `pred` of each of the `rows`."""
        return [row["pred"] for row in self.rows(texts, decoding, **options)]

    def rows(
        self,
        texts: str | Sequence[Any],
        decoding: Decoding = Decoding(),
        *,
        chat: bool = False,
        no_answer_threshold: float | None = None,
        batch_size: int | None = None,
        progress: Callable[[int, int], object] = lambda done, total: None,
    ) -> list[dict[str, Any]]:
        """Each input's `input` and `pred`, in order, and what else its job gives. A lone string is one input.

        A head that reads two texts takes a pair, such as a question and its context; a tagger also takes a list of
        words. With `chat`, an input is a user's message or a list of messages. An answer's `reasoning` is kept apart.
        A text has `truncated` if the model's positions, or an answer's default length, ran out before it had ended.
        `progress` is told how many are done, and the total.
        """
        texts = [texts] if isinstance(texts, str) else texts
        for number, text in enumerate(texts, 1):
            if any(map(_HALF_CHARACTER.search, texts_in(list(text) if isinstance(text, tuple) else text))):
                raise TrainError(
                    f"input {number} has half a character, or bytes that are not UTF-8. Type it again."
                )
        head, is_bert = self._opened.head, isinstance(self.model, models.Bert)
        if no_answer_threshold is not None and not (head and head.kind == "spans"):
            raise TrainError(
                "--no-answer-threshold is for a model that finds answers in a context; leave it out."
            )
        if chat and (head or not isinstance(self.model, models.Gpt)):
            raise TrainError("--chat is for a GPT that writes text; leave it out.")
        if head:
            if decoding != Decoding():
                raise TrainError(f"a {head.kind} model writes no text; remove the decoding options.")
            running = Running(self.model, self._device, batch_size, progress=progress)
            return _by_head(self._opened.labelling(no_answer_threshold=no_answer_threshold), running, texts)
        if is_bert and decoding != Decoding():
            raise TrainError("BERT fills each mask with its likeliest token; remove the decoding options.")
        if chat:
            template = self._chat()
            prompts = self._encode_chats(template, texts)
            texts = [getattr(text, "messages", text) for text in texts]
        elif all(isinstance(text, str) for text in texts):
            prompts, template = self._encode(texts, is_bert), None
        else:
            raise TrainError(
                "this model reads one text at a time; give no pairs, and messages only with --chat."
            )
        batch_size = batch_size or _BATCH_SIZE
        by_length = sorted(range(len(texts)), key=lambda row: -len(prompts[row]))
        generator = torch.Generator().manual_seed(decoding.seed)
        results: list[dict[str, Any]] = [{"input": text} for text in texts]
        for start in range(0, len(texts), batch_size):
            rows = by_length[start : start + batch_size]
            batch = [prompts[row] for row in rows]
            outputs = (
                self._fill([texts[row] for row in rows], batch)
                if is_bert
                else self._generate(batch, decoding, generator, template)
            )
            for row, output in zip(rows, outputs, strict=True):
                results[row] |= output
            progress(start + len(rows), len(texts))
        if cut := [number for number, result in enumerate(results, 1) if "truncated" in result]:
            logger.warning(
                f"{len(cut):,} prediction(s) are truncated, at the model's last position or at the default of "
                f"--max-new-tokens; the first is number {cut[0]}. Raise that option, or shorten the input."
            )
        return results

    @property
    def _prompts(self) -> PromptFormat:
        return self._opened.prompts

    def _chat(self) -> Chat:
        if self.tokenizer.chat_template is None:
            raise TrainError(
                "the model's tokenizer has no chat template, so it has not learnt to chat. Leave out --chat, or tune "
                "it with data.kind=chat."
            )
        return Chat(
            self.tokenizer, allow_special=bool(ChatFormat.of(self._opened.source.identity()).allow_special)
        )

    def _encode_chats(self, chat: Chat, inputs: Sequence[Any]) -> list[list[int]]:
        limit, prompts = self.model.config.position_limit, []
        for number, one in enumerate(inputs, 1):
            place = getattr(one, "where", f"input {number}")
            try:
                prompts.append(chat.prompt(getattr(one, "messages", one), tools=getattr(one, "tools", None)))
            except TokenizerError as error:
                raise TrainError(f"{place}: {error}") from error
            if limit and len(prompts[-1]) >= limit:
                raise TrainError(
                    f"{place} has {len(prompts[-1]):,} tokens, and the model reads {limit:,}; shorten it."
                )
        return prompts

    def _encode(self, texts: Sequence[str], is_bert: bool) -> list[list[int]]:
        tokenizer, prompts, config = self.tokenizer, self._prompts, self.model.config
        if (
            isinstance(config, models.GptConfig)
            and config.position_limit
            and prompts.max_length == config.position_limit
        ):
            # Room for one new token at least.
            prompts = replace(prompts, max_length=config.position_limit - 1)
        # These are prompts, not a corpus, so [MASK] or a chat template's markers mean what they say.
        is_t5 = isinstance(config, models.T5Config)
        encoded = tokenizer.encode_batch(
            [text.strip() if is_t5 else text for text in texts],
            allow_special=prompts.allow_special or not is_t5,
        )
        room = prompts.room()
        if long := [row for row, ids in enumerate(encoded, 1) if room is not None and len(ids) > room]:
            if is_bert:
                raise TrainError(
                    f"input {long[0]} is longer than the model's {prompts.max_length} tokens; split it."
                )
            logger.warning(
                f"{len(long):,} inputs are cut on the {prompts.cut} to {prompts.max_length} tokens; "
                f"the first is number {long[0]}."
            )
        if is_bert and encoded and not any(tokenizer.mask_id in ids for ids in encoded):
            raise TrainError(
                f"BERT fills masks, and the input has none; put {self._mask()} where a word should go."
            )
        return [prompts.build(ids) or [tokenizer.eod_id or 0] for ids in encoded]

    def _generate(
        self,
        prompts: list[list[int]],
        decoding: Decoding,
        generator: torch.Generator,
        chat: Chat | None,
    ) -> list[dict[str, Any]]:
        config, is_t5 = self.model.config, isinstance(self.model, models.T5)
        is_tuned = chat is not None or "chat_format" in self._opened.source.identity()
        usual = self._opened.chat_length if is_tuned else self._prompts.max_new_tokens
        wanted = decoding.max_new_tokens or usual
        turn_ends = [chat.end_id] if chat and chat.end_id is not None else []
        outputs = models.generate(
            self.model,
            prompts,
            eos_id=end_ids(config, self.tokenizer) + turn_ends,
            max_new_tokens=wanted,
            beams=decoding.beams,
            temperature=decoding.temperature,
            top_k=decoding.top_k,
            top_p=decoding.top_p,
            generator=generator,
        )
        rows = []
        for prompt, ids in zip(prompts, outputs, strict=True):
            if chat:
                row = answer_fields(chat.decode(ids))
            else:
                row = {
                    "pred": self.tokenizer.decode(ids).strip()
                    if is_t5
                    else self.tokenizer.decode_after(prompt, ids)
                }
            # A plain continuation has no end to wait for, and a limit that the user gave is no surprise.
            should_end = (is_tuned or is_t5) and decoding.max_new_tokens is None
            if len(ids) == models.token_budget(config, len(prompt), wanted) and (
                should_end or len(ids) < wanted
            ):
                row["truncated"] = True
            rows.append(row)
        return rows

    @torch.no_grad()
    def _fill(self, texts: list[str], prompts: list[list[int]]) -> list[dict[str, Any]]:
        assert isinstance(self.model, models.Bert)
        tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids in prompts], batch_first=True)
        lengths = torch.tensor([len(ids) for ids in prompts])
        logits = self.model.logits(tokens.to(self._device), lengths.to(self._device))
        guesses = logits[..., : self.tokenizer.vocab_size].argmax(-1).tolist()
        filled = []
        for text, ids, row in zip(texts, prompts, guesses, strict=True):
            words = [
                self.tokenizer.decode([row[i]], skip_special=False).strip()
                for i, t in enumerate(ids)
                if t == self.tokenizer.mask_id
            ]
            first, *rest = text.split(self._mask())
            filled.append(
                first
                + "".join(word.removeprefix("##") + after for word, after in zip(words, rest, strict=True))
            )
        return [{"pred": text} for text in filled]

    def _mask(self) -> str:
        assert self.tokenizer.mask_id is not None
        return str(self.tokenizer.id_to_token(self.tokenizer.mask_id))


def answer_fields(answer: Answer) -> dict[str, Any]:
    """Returns a chat's answer as it stands in a row of predictions."""
    return {"pred": answer.text} | ({"reasoning": answer.reasoning} if answer.reasoning else {})


def _by_head(labelling: Labelling, running: Running, inputs: Sequence[Any]) -> list[dict[str, Any]]:
    if not inputs:
        return []
    examples = inputs if isinstance(inputs[0], Example) else labelling.examples_of(inputs)
    rows = labelling.encode(examples)
    if rows.long and labelling.loses_text:
        logger.warning(f"{labelling.describe_long('the input', rows.long, len(examples))}.")
    return labelling.predictions(examples, rows, running.head_outputs(rows, labelling.reduce)[0])
