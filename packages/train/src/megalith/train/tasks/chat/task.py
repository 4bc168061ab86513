"""Chat and instruction tuning of a GPT."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from megalith.eval import EvalError, Scorer
from megalith.indexed_data import Concatenation, Mixture
from megalith.tokenize import Chat, Tokenizer, with_special_tokens
from megalith.train.checkpoint.data_files import DataFile
from megalith.train.checkpoint.prompts import PromptFormat, end_ids
from megalith.train.config.run import RunConfig
from megalith.train.config.scoring import MetricConfig
from megalith.train.errors import Problems, TrainError
from megalith.train.interfaces.data import Portion, Rows, TrainingData, digest_of
from megalith.train.interfaces.evaluation import Evaluation, Part
from megalith.train.interfaces.spec import ModelSpec
from megalith.train.interfaces.task import Task
from megalith.train.model.specs.transformer import TransformerSpec
from megalith.train.tasks.chat.encoding import ChatReader, ChatSet, Checks
from megalith.train.tasks.chat.settings import ChatData, ChatFormat, ScoredChats
from megalith.train.tasks.shared import text
from megalith.train.tasks.shared.decoded import Decoded, Scoring
from megalith.train.tasks.shared.prediction_files import predictions_file
from megalith.train.tasks.shared.showing import marked

logger = logging.getLogger("megalith.train")

_FIRST_LIMIT = 128  # Stored validation digests have this for the default of max_new_tokens.


class _Chats(Rows):
    def __init__(self, sets: list[ChatSet], config: RunConfig, data: ChatData) -> None:
        sources: Any = [one.examples for one in sets]
        shares = data.probabilities or [len(source) for source in sources]
        source = Mixture(sources, shares, seed=config.seed) if data.probabilities else Concatenation(sources)
        files = [DataFile(one.file, f"{one.rows:,} rows", one.digest) for one in sets]
        shaped_by = ["data.pack", "data.probabilities", *["data.max_length"] * data.pack]
        super().__init__(source, config, files, shaped_by=shaped_by + ["seed"] * bool(data.probabilities))
        self._portions = [
            Portion(one.file, len(one.examples), share / sum(shares), tokens=one.tokens)
            for one, share in zip(sets, shares, strict=True)
        ]

    def portions(self) -> list[Portion]:
        return self._portions


class ChatTask(Task):
    def open(self) -> None:
        config, data = self.config, self.config.data
        assert isinstance(data, ChatData)
        self._data = data
        tokenizer = text.open_tokenizer(config, self.resumed)
        tokenizer = self._with_template(tokenizer, data.chat_template) if data.chat_template else tokenizer
        self._is_plain = tokenizer.chat_template is None and data.prompt_template is None
        # Some templates write the date, which a resumed run must not see change.
        began = self.resumed and self.resumed.identity.get("chat_time")
        self._time = datetime.fromisoformat(began) if began else datetime.now()
        self._reader = ChatReader(self._with_special_tokens(tokenizer), data, self._time, data.cache_dir)
        self.tokenizer = self._tokenizer = self._reader.tokenizer
        self._model = model = text.with_vocabulary(
            config, self._tokenizer, may_grow=bool(data.add_special_tokens)
        )
        if (end := self._reader.end_id) is not None and end not in end_ids(model, self._tokenizer):
            self._model = model.model_copy(update={"end_ids": (*getattr(model, "end_ids", ()), end)})
        self.sample_length = data.max_length or min(data.usual_length, model.max_positions)
        if data.prompt_template is not None:
            before = [tokenizer.bos_id] if data.add_bos and tokenizer.bos_id is not None else []
            self.prompts = PromptFormat(before, [] if data.sep_id is None else [data.sep_id])

        # A run that has begun keeps its targets.
        checks = Checks(
            data.allow_special is None, not data.allow_lossy_targets and (data.restart or not self.resumed)
        )
        problems, self._sets = Problems(), []
        for file in data.train.files:
            with problems.noting():
                self._sets.append(self._read(file, self.sample_length, "data.max_length", checks))
        if len(self._sets) < len(data.train.files):
            # The review would end here, so look at the other files now.
            for part in ("validation", "test"):
                with problems.noting():
                    self.evaluations(part)
        problems.raise_any()
        for one in self._sets if data.pack else ():
            one.examples.pack(self.sample_length)

    def model(self) -> ModelSpec:
        return TransformerSpec(self._model)

    def training_data(self) -> TrainingData:
        return _Chats(self._sets, self.config, self._data)

    def identity(self) -> dict[str, str | None]:
        form = self._data.model_dump_json(include=set(ChatFormat.model_fields), exclude_defaults=True)
        is_dated = "strftime_now" in (self._tokenizer.chat_template or "")
        return (
            super().identity()
            | {"chat_format": form, "max_length": str(self.sample_length)}
            | ({"chat_time": self._time.isoformat()} if is_dated else {})
        )

    def evaluations(self, part: Part) -> list[Evaluation]:
        files: ScoredChats | None = getattr(self._data, part)
        if files is None or 0 in self.config.validation.limits(part):
            return []
        names = files.names or [f"dataloader{number}" for number in range(len(files.files))]
        metrics: Sequence[MetricConfig | None] = files.metrics or (files.metric,) * len(names)
        problems, sets = Problems(), []
        for name, file, metric in zip(names, files.files, metrics, strict=True):
            with problems.noting():
                sets.append(self._evaluation(part, files, _scorer(metric, part), name, file))
        problems.raise_any()
        return sets

    def describe(self) -> Iterator[str]:
        data = self._data
        if data.prompt_template is not None:
            yield f"Format: {data.prompt_template}"
        elif self._is_plain:
            yield 'Format: "User: ..." and "Assistant: ...", since the tokenizer has no chat template'
        else:
            yield f"Format: {data.chat_template or 'the chat template of the tokenizer'}"
        for one in self._sets:
            examples = one.examples
            yield (
                f"{one.file}: columns {', '.join(one.columns)}; {one.rows:,} rows, {one.cut_rows:,} of them cut "
                f"to {self.sample_length:,} tokens; {one.trained_tokens:,} of {one.tokens:,} tokens trained"
                + f"; {examples.count:,} examples, since the template shows some parts only for the last answer"
                * (examples.count > one.rows)
                + f"; packed into {len(examples):,} samples" * data.pack
            )
        ids, is_trained = self._sets[0].examples.example(0)
        yield f"First row, trained tokens in ⟦⟧: {marked(self._tokenizer, ids.tolist(), is_trained)}"

    def describe_sample(self, sample: Mapping[str, Any]) -> Iterator[str]:
        documents = sample["documents"][: sample["lengths"]]
        for places in np.split(np.arange(len(documents)), np.flatnonzero(np.diff(documents)) + 1):
            tokens, labels = sample["tokens"][places], sample["labels"][places]
            yield marked(self._tokenizer, [*tokens.tolist(), int(labels[-1])], [False, *(labels >= 0)])

    def _with_template(self, tokenizer: Tokenizer, file: str) -> Tokenizer:
        try:
            template = Path(file).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            if self.resumed and self.resumed.config["data"].get("chat_template") == file:
                return tokenizer  # The checkpoint's has it.
            reason = getattr(error, "strerror", "it is not UTF-8 text")
            raise TrainError(
                f"`data.chat_template` names a Jinja file, but {file[:200]} cannot be read: {reason}."
            ) from error
        if "messages" not in template:
            raise TrainError(
                f"`data.chat_template` is {file}, which never uses messages. Give a Jinja chat template."
            )
        return tokenizer.with_chat_template(template)

    def _with_special_tokens(self, tokenizer: Tokenizer) -> Tokenizer:
        """Adds the tokens that the settings ask for, and refuses a marker that would come out as text."""
        wanted = self._data.add_special_tokens
        has_template = tokenizer.chat_template is not None and self._data.prompt_template is None
        if wanted is True and not has_template:
            raise TrainError(
                "`data.add_special_tokens`=true adds a chat template's markers, but there is no template. List the "
                "tokens instead."
            )
        if wanted:
            tokenizer = with_special_tokens(
                tokenizer, Chat(tokenizer).missing_markers if wanted is True else wanted
            )
        if (
            wanted is not False
            and has_template
            and not self.resumed
            and (lacking := Chat(tokenizer).markers_in_answers)
        ):
            raise TrainError(
                f"the chat template writes {' and '.join(lacking)} in every answer, but the tokenizer has no such "
                "token, so the model would write it out as text. Add `data.add_special_tokens`=true to give the "
                "tokenizer and the model the template's markers, or `data.add_special_tokens`=false if they are meant "
                "as text."
            )
        return tokenizer

    def _read(self, file: str, length: int, field: str, checks: Checks, **decoding: Any) -> ChatSet:
        if length > self._model.max_positions:
            raise TrainError(
                f"`{field}` ({length}) is above `model.max_positions` ({self._model.max_positions}); lower the first "
                "or raise the second."
            )
        chats = self._reader.read(file, length, checks=checks, **decoding)
        if chats.cut_rows:
            logger.warning(
                f"{chats.cut_rows:,} of the {chats.rows:,} rows of {file} are cut to {length:,} tokens; "
                f"raise `{field}` to keep them whole."
            )
        return chats

    def _evaluation(
        self, part: Part, files: ScoredChats, scorer: Scorer | None, name: str, file: str
    ) -> Evaluation:
        config, length = self.config, files.max_length or self.sample_length
        field = f"data.{part}.max_length" if files.max_length else "data.max_length"
        if scorer and (files.max_new_tokens or 0) >= length:
            raise TrainError(
                f"`data.{part}.max_new_tokens` ({files.max_new_tokens}) leaves a prompt no room in `{field}` "
                f"({length}); lower it."
            )
        checks = Checks(markers=self._data.allow_special is None, lossy_answers=False)
        chats = self._read(
            file, length, field, checks, decodes=bool(scorer), max_new_tokens=files.max_new_tokens
        )
        global_size = files.global_batch_size or config.batch.global_size
        assert global_size is not None
        # With a metric the limit counts rows, so that each row that is chosen has its last answer decoded.
        total = len(chats.questions) if scorer else len(chats.examples)
        count = config.validation.count(
            part, total, global_size, files.drop_last or config.validation.drop_last
        )
        order = np.random.default_rng(config.seed).permutation(total) if files.shuffle else np.arange(total)
        chosen = np.sort(order[:count])
        choice: dict[str, Any] = {
            "micro_size": files.micro_batch_size or config.batch.micro_size,
            "global_size": global_size,
            "digest": digest_of(chats.digest, scorer and (scorer.name, files.max_new_tokens or _FIRST_LIMIT)),
        }
        label = name if files.names or len(files.files) > 1 else None
        if scorer is None:
            return Evaluation(chats.examples, label, indices=chosen, **choice)
        scorer.check_labels([question.reference for question in chats.questions], file)
        questions = [chats.questions[row] for row in chosen]
        scoring = Scoring(
            scorer,
            [question.prompt for question in questions],
            [self._tokenizer.decode(question.prompt, skip_special=False) for question in questions],
            [question.reference for question in questions],
            self._reader.answer_text,
            end_ids(self._model, self._tokenizer),
            files.max_new_tokens or chats.answer_length(length),
            predictions_file(files, part, name, [*self._data.train.files, *files.files]),
        )
        row_of_example = np.searchsorted(
            [one.example for one in chats.questions], np.arange(len(chats.examples))
        )
        return Decoded(
            chats.examples, label, scoring, indices=np.flatnonzero(np.isin(row_of_example, chosen)), **choice
        )


def _scorer(metric: MetricConfig | None, part: Part) -> Scorer | None:
    try:
        return Scorer(**metric.model_dump()) if metric else None
    except EvalError as error:
        raise TrainError(f"the {part} metric (`data.{part}.metric.name`) cannot be used: {error}") from error
