"""The `model.tokenizer` and `model.data` keys of NeMo's pretraining files."""

import re
from functools import partial
from typing import Any

from megalith.train.dialects import rules
from megalith.train.dialects.option import (
    Given,
    Option,
    converts,
    no_effect,
    pick,
    refused,
    sets,
    switch,
    under,
    when,
    with_switch,
)
from megalith.train.errors import TrainError

_LIBRARIES = ("megatron", "sentencepiece", "huggingface", "tiktoken")
_PARTS = {"train": "", "validation": "validation_", "test": "test_"}


def _library(given: Given) -> str:
    return str(given.get("model.tokenizer.library", "megatron"))


def _has_own_files(given: Given) -> bool:
    """Returns whether the tokenizer is built from a vocabulary file, and not loaded by its name."""
    is_known = "model.tokenizer.merge_file" in given or str(given.get("model.tokenizer.type")).endswith(
        "cased"
    )
    return _library(given) == "megatron" or (
        _library(given) == "huggingface" and is_known and "model.tokenizer.vocab_file" in given
    )


def _type(family: str, given: Given) -> str:
    """Returns the native tokenizer type that NeMo's `library` and `type` stand for."""
    library, name = _library(given), str(given.get("model.tokenizer.type"))
    if library == "sentencepiece":  # NeMo adds special tokens for BERT and T5 only.
        adds = family != "gpt" and given.get("model.tokenizer.sentencepiece_legacy", True)
        return "SentencePieceTokenizer" if adds else "GPTSentencePieceTokenizer"
    if not _has_own_files(given):
        return "TikTokenizer" if library == "tiktoken" else "HuggingFaceTokenizer"
    if name.endswith("cased"):  # Such as megatron-bert-345m-uncased.
        return "BertWordPieceLowerCase" if name.endswith("uncased") else "BertWordPieceCase"
    return "GPT2BPETokenizer" if library == "huggingface" or "gpt" in name.lower() else name


def _tokenizer(family: str, _: Any, given: Given) -> dict[str, Any]:
    """Translates the tokenizer's library and type, and refuses an unknown library."""
    if _library(given) not in _LIBRARIES:
        raise TrainError(
            f"model.tokenizer.library cannot be {_library(given)!r}: use one of {', '.join(_LIBRARIES)}."
        )
    kind = _type(family, given)
    own: dict[str, dict[str, Any]] = {
        "HuggingFaceTokenizer": {"tokenizer.model": given.get("model.tokenizer.type")},
        "TikTokenizer": {"tokenizer.pattern": "v1"},
    }
    return {"tokenizer.type": None if kind == "None" else kind, **own.get(kind, {})}


def tokenizer(family: str) -> list[Option]:
    """Returns the rows of `model.tokenizer` for this model family."""

    def only_for_types(pattern: str, option: Option) -> Option:
        """Marks an option as read only by the tokenizer types that match the pattern."""
        return when(
            lambda given: re.search(pattern, _type(family, given)), "Not every tokenizer reads it.", [option]
        )[0]

    rule = partial(_tokenizer, family)
    legacy = sets("sentencepiece_legacy", "tokenizer.type", rule, "False adds no special tokens.")
    return under(
        "model.tokenizer",
        [
            only_for_types("SentencePiece", sets("model", "tokenizer.model")),
            only_for_types(
                "^(?!.*SentencePiece)",
                sets(
                    "type",
                    "tokenizer.type tokenizer.model",
                    rule,
                    "With the huggingface library, a name or folder.",
                ),
            ),
            sets("library", "tokenizer.type", rule, f"One of {', '.join(_LIBRARIES)}."),
            only_for_types("WordPiece|BPE|Tik", sets("vocab_file", "tokenizer.vocab_file")),
            only_for_types("GPT2BPE", sets("merge_file", "tokenizer.merge_file")),
            *(
                no_effect(legacy.key, "NeMo adds no special tokens to a GPT's model.")
                if family == "gpt"
                else [only_for_types("SentencePiece", switch(legacy))]
            ),
            *([sets("num_sentinel_tokens", "tokenizer.extra_ids")] if family == "t5" else []),
            *refused(
                "add_sentinel_tokens_first add_sentinel_tokens_in_reverse_order",
                "Name the converted model's tokenizer as megalith.tokenizer.source.",
            ),
            *refused(
                "additional_special_tokens special_tokens special_tokens.* chat_template",
                "Save the tokenizer with them through transformers, and use the huggingface library.",
            ),
            *no_effect("delimiter", "Only the tabular library reads it."),
            *no_effect("use_fast", "Training reads ids, and encodes no text."),
            *no_effect("trust_remote_code", "A tokenizer's own code is never run."),
        ],
    )


def _is_mock(given: Given) -> bool:
    return given.get("model.data.data_impl") == "mock" or bool(given.get("model.data.mock_dataset"))


def _part(field_prefix: str, value: Any, given: Given) -> dict[str, Any]:
    """Translates the datasets of one split, whose fields start with `field_prefix`."""
    return {**rules.blend(field_prefix)(value, given), "data.split": "1,0,0"} if value else {}


def _format(value: Any, _: Given) -> dict[str, Any]:
    """Translates the dataset's format, where `mock` asks for mock data."""
    return (
        {"data.mock": True}
        if value == "mock"
        else {"data.format": pick(value, rules.FORMATS | {"mock": None})}
    )


_CORPORA = [
    sets("data_prefix", "data.prefixes data.weights", rules.blend(), "One dataset, or weight, dataset, ..."),
    *(
        sets(
            f"data_prefix.{key}",
            f"data.{field_prefix}prefixes data.{field_prefix}weights",
            partial(_part, field_prefix),
        )
        for key, field_prefix in _PARTS.items()
    ),
]

OPTIONS = under(
    "model.data",
    [
        *when(lambda given: not _is_mock(given), "With mock data, no dataset is read.", _CORPORA),
        *when(
            lambda given: "model.data.data_prefix.train" not in given,
            "It is not read where each part has datasets of its own.",
            [converts("splits_string", "data.split", rules.split)],
        ),
        sets("index_mapping_dir", "data.cache_dir"),
        switch(
            sets(
                "mock_dataset",
                "data.mock",
                lambda value, _: {"data.mock": True} if rules.truth(value) else {},
            )
        ),
        sets("data_impl", "data.format data.mock", _format, f"One of {', '.join(rules.FORMATS)}, mock."),
        sets("mmap_bin_files", "data.mmap"),
        sets("seq_length", "data.seq_length"),
        converts("skip_warmup", "data.warmup", rules.negate),
        sets("num_workers", "data.workers"),
        sets("dataloader_type", "data.order"),
        sets("validation_drop_last", "validation.drop_last"),
        *no_effect(
            "num_dataset_builder_threads exchange_indices_distributed legacy_dataset delay_data_init "
            "delay_data_mmap renormalize_blend_weights data_impl_kwargs.*",
            "Indices are built once, as NeMo 1.16 builds them, and cached.",
        ),
        *no_effect(
            "pad_samples_to_global_batch_size", "A partial batch is counted exactly, with no padding."
        ),
        *refused("no_seqlen_plus_one_input_tokens", "Every position has a label; set it to false."),
        *refused("data_cache_generation_only", "Build the indices with `megalith check --build-indices`."),
        *no_effect("train_ds.* validation_ds.* test_ds.* chat", "Only fine-tuning reads it."),
    ],
)

_DOCUMENTS = "reset_position_ids reset_attention_mask eod_mask_loss"
_MASKING = [
    sets("masked_lm_prob", "data.mask_probability"),
    sets("short_seq_prob", "data.short_probability"),
    *no_effect("add_fim fim.*", "Fill-in-the-middle is for GPT only."),
    *no_effect(_DOCUMENTS, "A BERT's or a T5's sample never spans two documents."),
]
_FIM_FIELDS = {
    **{name: name for name in ("rate", "spm_rate")},
    **{f"extra_tokens.{name}": f"{name}_token" for name in ("prefix", "middle", "suffix", "eod")},
    "split_sample": "split_token",
    "no_prefix": "skip_prefix",
}


def _add_fim(value: Any, given: Given) -> dict[str, Any]:
    return {"data.fim.rate": given.get("model.data.fim.rate", 0.5)} if value else {}


_FIM = [
    switch(sets("add_fim", "data.fim.rate", _add_fim)),
    *with_switch(
        "model.data.add_fim",
        [
            *(sets(f"fim.{key}", f"data.fim.{field}") for key, field in _FIM_FIELDS.items()),
            *with_switch(
                "model.data.fim.split_sample", [sets("fim.fragment_rate", "data.fim.fragment_rate")]
            ),
        ],
    ),
    *no_effect(
        "fim.extra_tokens.pad", "A sample that comes out short is left so, and no padding is trained on."
    ),
]
GPT = under(
    "model.data", [*(sets(key, f"data.{key}") for key in (*_DOCUMENTS.split(), "shuffle_documents")), *_FIM]
)
BERT = under("model.data", _MASKING)
T5 = under(
    "model.data",
    [
        *_MASKING,
        sets("seq_length_dec", "data.decoder_length"),
        sets("whole_word_masking", "data.whole_words"),
        *refused("dataset_type", "The one objective is span corruption; use t5.", ("t5",)),
        *refused("max_ngram_size", "Spans have at most 10 words; use 10.", (10,)),
        *refused(
            "geometric_dist respect_document_boundaries",
            "Spans are geometric, and samples stay in one document; set it to true.",
            (True,),
        ),
        *refused(
            "mean_ngram_size permutation favor_long_ngrams", "Spans are geometric, with p = 0.2; remove it."
        ),
        *no_effect("favor_longer_ngrams", "NeMo's code spells it otherwise, and never reads it."),
    ],
)
