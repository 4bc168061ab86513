"""Fine-tuning T5 on source and target files."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from megalith.eval import EvalError, Scorer
from megalith.indexed_data import (
    Mixture,
    PairSamples,
    Sampler,
    SampleSource,
    temperature_probabilities,
)
from megalith.models import T5Config
from megalith.train.config.data import PairData, PairFiles, ScoredFiles
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError
from megalith.train.problems import Problems
from megalith.train.storage.checkpoints import Checkpoint
from megalith.train.storage.outputs import check_output
from megalith.train.storage.prompts import PromptFormat
from megalith.train.tasks import base
from megalith.train.tasks.base import EvalSet, Part, Scoring
from megalith.train.tasks.pair_texts import PairTexts, fit_tokenizer

logger = logging.getLogger("megalith.train")


class PairTask(base.Task):
    counts_target_tokens = True

    def __init__(self, config: RunConfig, data: PairData, resumed: Checkpoint | None) -> None:
        self._config, self._data = config, data
        self.tokenizer = self._tokenizer = tokenizer = base.open_tokenizer(config, resumed)
        if tokenizer.pad_id is None or tokenizer.eos_id is None:
            raise TrainError(
                "fine-tuning needs a tokenizer with padding and end-of-sequence tokens; "
                "name T5's own as `tokenizer.source`."
            )
        self._pad_id, self._eos_id = tokenizer.pad_id, tokenizer.eos_id
        self._start_id = self._start_token(data.train)
        assert isinstance(config.model, T5Config)
        self.model = config.model
        self.prompts = self._prompt_format(data.train)
        # Google's T5s are the ones with relative positions and a tokenizer that has no BOS.
        if config.init_from and config.model.positions == "relative" and tokenizer.bos_id is None:
            _warn_unless_googles_way(data.train)

        problems, texts = Problems(), []
        for source, target in zip(data.train.sources, data.train.targets, strict=True):
            with problems.noting():
                texts.append(PairTexts.read(source, target))
        if len(texts) < len(data.train.sources):  # The review would end here, so look at the other files now.
            for part in ("validation", "test"):
                with problems.noting():
                    self.eval_sets(part)
        problems.raise_any()
        self.tokenizer = self._tokenizer = fit_tokenizer(
            tokenizer, texts, data, is_resumed=resumed is not None
        )
        self.model = base.with_vocabulary(config, self.tokenizer, may_grow=data.add_characters).model_copy(
            update={"decoder_start_id": self._start_id}
        )
        sets = [self._tokenise("train", data.train, file) for file in texts]
        self.sample_length = data.train.max_source_length + data.train.max_target_length
        self.files = [file.as_data_file() for file in texts]
        self._has_blank_pairs = any(len(file.lines) < file.line_count for file in texts)
        shares = data.probabilities or temperature_probabilities(
            [len(rows) for rows in sets], data.temperature
        )
        self._portions = [
            base.Portion(name, len(rows), share / sum(shares))
            for name, rows, share in zip(data.train.sources, sets, shares, strict=True)
        ]
        self._samples: SampleSource = sets[0] if len(sets) == 1 else Mixture(sets, shares, seed=config.seed)

    def order_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        mixing = ["seed", "data.temperature", "data.probabilities"] * (len(self.files) > 1)
        return {
            field: settings[field]
            for field in ["data.shuffle", *["seed"] * settings["data.shuffle"], *mixing]
        }

    def departs_from_first_release(self) -> bool:
        return self._has_blank_pairs

    def epoch_length(self) -> int:
        return len(self._samples)

    def training_portions(self) -> list[base.Portion]:
        return self._portions

    def tokenizer_evidence(self) -> str:
        return "the data is text"

    def training_samples(self, requests: Sequence[int]) -> tuple[SampleSource, base.Order]:
        sampler = Sampler(
            len(self._samples),
            kind="cyclic" if self._data.shuffle else "single",
            seed=self._config.seed,
            drop_last=self._data.drop_last,
        )
        return self._samples, sampler

    def eval_sets(self, part: Part) -> list[EvalSet]:
        files: ScoredFiles | None = getattr(self._data, part)
        if files is None or 0 in base.eval_limits(self._config, part):
            return []
        if self._start_token(files.framed_like(self._data.train)) != self._start_id:
            raise TrainError(
                f"`data.{part}.pad_as_bos` must equal `data.train.pad_as_bos`: a model has one start token."
            )
        try:
            scorer = Scorer(**files.metric.model_dump())
        except EvalError as error:
            raise TrainError(
                f"the {part} metric (`data.{part}.metric.name`) cannot be used: {error}"
            ) from error
        names = files.names or [f"dataloader{number}" for number in range(len(files.sources))]
        problems, sets = Problems(), []
        for entry in zip(names, files.sources, files.targets, strict=True):
            with problems.noting():
                sets.append(self._eval_set(part, files, scorer, *entry))
        problems.raise_any()
        return sets

    def _eval_set(
        self, part: Part, files: ScoredFiles, scorer: Scorer, name: str, source: str, target: str
    ) -> EvalSet:
        texts, framing = PairTexts.read(source, target), files.framed_like(self._data.train)
        scorer.check_labels(texts.targets_by_line(), target)
        samples = self._tokenise(part, framing, texts)
        batch = self._config.batch
        global_size = files.global_batch_size or batch.global_size
        assert global_size is not None
        count = base.eval_count(self._config, part, len(samples), global_size, files.drop_last)
        rows = (
            np.random.default_rng(self._config.seed).permutation(len(samples))
            if files.shuffle
            else np.arange(count)
        )
        prefix = files.predictions_prefix
        output = Path(f"{prefix}_{part}_{name}_inputs_preds_labels.jsonl") if prefix else None
        if output:
            given = [one for one in (self._data.train, self._data.validation, self._data.test) if one]
            inputs = [path for one in given for path in (*one.sources, *one.targets)]
            check_output(output, inputs, _is_predictions, f"the file of `data.{part}.predictions_prefix`")
        scoring = Scoring(scorer, texts.sources, texts.targets, self._prompt_format(framing), output)
        return EvalSet(
            samples,
            np.sort(rows[:count]),
            files.micro_batch_size or batch.micro_size,
            global_size,
            base.digest_of(texts.as_data_file().digest, astuple(scoring.prompts), files.metric.name),
            name,
            scoring,
        )

    def _start_token(self, files: PairFiles) -> int:
        bos_id = self._tokenizer.bos_id
        return self._pad_id if files.pad_as_bos or bos_id is None else bos_id

    def _prompt_format(self, files: PairFiles) -> PromptFormat:
        before, after = [self._start_id] * files.add_bos, [self._eos_id] * files.add_eos
        return PromptFormat(
            before,
            after,
            files.max_source_length,
            files.cut,
            files.max_target_length,
            bool(self._data.allow_special),
        )

    def _tokenise(self, part: str, files: PairFiles, texts: PairTexts) -> PairSamples:
        path, sources = texts.source_file, texts.sources
        for side in ("source", "target"):
            base.check_length(
                self.model, getattr(files, f"max_{side}_length"), f"data.{part}.max_{side}_length"
            )
        samples = PairSamples(
            sources,
            texts.targets,
            encode=partial(self._tokenizer.encode_batch, allow_special=bool(self._data.allow_special)),
            vocab_size=self._tokenizer.vocab_size,
            pad_id=self._pad_id,
            eos_id=self._eos_id,
            start_id=self._start_id,
            source_bos_id=self._start_id if files.add_bos else None,
            source_eos=files.add_eos,
            max_source_length=files.max_source_length,
            max_target_length=files.max_target_length,
            cut=files.cut,
            name=path,
        )
        for side, count in (("source", samples.num_cut_sources), ("target", samples.num_cut_targets)):
            if count:
                logger.warning(
                    f"{count:,} of the {len(sources):,} pairs of {path} have their {side} cut on the {files.cut}; "
                    f"raise `data.{part}.max_{side}_length` to keep them whole."
                )
        return samples


def _is_predictions(head: bytes) -> bool:
    return head.startswith(b'{"input": ')


def _warn_unless_googles_way(files: PairFiles) -> None:
    fixes = [
        f"`data.train.{name}`={wanted}"
        for name, wanted in (("add_eos", True), ("add_bos", False))
        if getattr(files, name) != wanted
    ]
    if fixes:
        logger.warning(
            "Google's T5 was trained on inputs with no BOS and a final EOS, and does worse on others. "
            f"Add {' '.join(fixes)} to the command."
        )
