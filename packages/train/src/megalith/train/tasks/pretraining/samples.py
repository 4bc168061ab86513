"""Cuts a part of a dataset into the samples that the run's model family trains on."""

from functools import cached_property
from typing import Any

from megalith.indexed_data import (
    BertSamples,
    GptSamples,
    IndexedDataset,
    SampleSource,
    SpanCorruptionSamples,
    Vocabulary,
)
from megalith.models import BertConfig, GptConfig, T5Config
from megalith.train.checkpoint.prompts import PromptFormat
from megalith.train.errors import TrainError
from megalith.train.tasks.pretraining.corpora import Corpora
from megalith.train.tasks.pretraining.fim import fill_in_the_middle
from megalith.train.tasks.shared import text


class SampleBuilder:
    """Builds GPT's, BERT's or T5's samples from the datasets of a run."""

    def __init__(self, corpora: Corpora) -> None:
        self._corpora, model, tokenizer = corpora, corpora.model, corpora.tokenizer
        if isinstance(model, T5Config):
            text.check_length(model, corpora.data.decoder_length, "data.decoder_length")
            candidates = (model.decoder_start_id, tokenizer.bos_id, tokenizer.pad_id)
            start = next((token for token in candidates if token is not None), None)
            model = model.model_copy(update={"decoder_start_id": start})
        self.model = model
        """The model to train. A T5 has the token filled in that its targets start with."""
        self._fim = fill_in_the_middle(tokenizer, corpora.data.fim) if corpora.data.fim else None

    def prompt_format(self) -> PromptFormat | None:
        """Returns how `predict` must build inputs that are like these samples. BERT has no such format."""
        data = self._corpora.data
        if isinstance(self.model, T5Config):
            return PromptFormat(max_length=data.seq_length, max_new_tokens=data.decoder_length)
        return (
            PromptFormat(max_length=data.seq_length, cut="left")
            if isinstance(self.model, GptConfig)
            else None
        )

    def build(
        self,
        dataset: IndexedDataset,
        documents: range,
        part: str,
        request: int | None = None,
        seed: int | None = None,
    ) -> SampleSource:
        """Returns at least `request` samples of these documents of a part, or by default those of one pass."""
        corpora, model = self._corpora, self.model
        data = corpora.data
        options: dict[str, Any] = {
            "num_samples": request,
            "seq_length": data.seq_length,
            "seed": corpora.config.seed if seed is None else seed,
            "cache_dir": data.cache_dir,
        }
        if isinstance(model, GptConfig):
            return GptSamples(
                dataset,
                documents,
                vocab_size=corpora.tokenizer.vocab_size,
                eod_id=corpora.tokenizer.eod_id,
                eod_mask_loss=data.eod_mask_loss,
                reset_position_ids=data.reset_position_ids,
                reset_attention_mask=data.reset_attention_mask,
                shuffle_documents=data.shuffle_documents,
                fim=self._fim,
                drop_last=part == "training" or corpora.config.validation.drop_last,
                **options,
            )
        options |= {
            "vocabulary": self._vocabulary,
            "masked_lm_prob": self.mask_probability(part),
            "short_seq_prob": data.short_probability,
        }
        if isinstance(model, BertConfig):
            return BertSamples(dataset, documents, binary_head=model.sentence_head_layers > 0, **options)
        assert model.decoder_start_id is not None
        return SpanCorruptionSamples(
            dataset, documents, decoder_length=data.decoder_length, start_id=model.decoder_start_id, **options
        )

    def training_count(self, dataset: IndexedDataset, documents: range) -> int:
        """Returns the number of samples in one pass over a dataset's training documents."""
        corpora = self._corpora
        if not isinstance(self.model, GptConfig):
            return len(self.build(dataset, documents, "training"))
        # GPT's samples can be counted without building their indices.
        return GptSamples.count(
            dataset,
            documents,
            seq_length=corpora.data.seq_length,
            vocab_size=corpora.tokenizer.vocab_size,
        )

    def mask_probability(self, part: str) -> float:
        """Returns the share of the tokens that BERT or T5 predicts in this part."""
        data = self._corpora.data
        if part == "training" or data.validation_mask_probability is None:
            return data.mask_probability
        return data.validation_mask_probability

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        """Returns the special ids that masking needs. Raises if the tokenizer lacks one."""
        tokenizer, model = self._corpora.tokenizer, self.model
        if tokenizer.pad_id is None or (isinstance(model, T5Config) and not tokenizer.sentinel_ids):
            need = (
                "sentinels: set `tokenizer.extra_ids` to 100"
                if model.family == "t5"
                else "a padding token: name another as `tokenizer.source`"
            )
            raise TrainError(f"{model.family} pretraining needs a tokenizer with {need}.")
        specials = {
            name: getattr(tokenizer, name) for name in ("cls_id", "sep_id", "mask_id", "bos_id", "eos_id")
        }
        return Vocabulary(
            tokenizer.vocab_size,
            tokenizer.pad_id,
            sentinel_ids=tokenizer.sentinel_ids,
            word_starts=tokenizer.word_starts() if self._corpora.data.whole_words else None,
            **specials,
        )
