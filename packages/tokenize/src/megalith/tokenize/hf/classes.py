"""Transformers' tokenizer classes, which supply the rules that a folder without a tokenizer.json lacks."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from megalith.tokenize.files.formats import END_OF_TEXT, PIECE_SPACE

Settings = Mapping[str, Any]

_BERT_OPTIONS = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


class TokenizerClass(NamedTuple):
    """Describes one of transformers' tokenizer classes."""

    model: type
    """The type of `tokenizers` model that it expects."""
    specials: Mapping[str, str]
    """Its default special token for each role."""
    configure: Callable[[tokenizers.Tokenizer, Settings, Mapping[str, str | None]], None]
    """Gives an engine the class's own rules, from the settings and the roles."""
    adjust: Callable[[tokenizers.Tokenizer, Settings], None]
    """Applies the options that the settings state to the rules of a tokenizer.json, where those have the option."""
    frame: tuple[str, str] | None = None
    """Its templates for one text and for a pair, in which a role's name stands for its token."""


def _bert(engine: tokenizers.Tokenizer, settings: Settings, roles: Mapping[str, str | None]) -> None:
    """Gives the engine BertTokenizer's WordPiece settings, normalizer, pre-tokenizer and decoder."""
    model = engine.model
    model.unk_token, model.continuing_subword_prefix, model.max_input_chars_per_word = roles["unk"], "##", 100
    engine.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=settings.get("do_lower_case", True),
    )
    engine.pre_tokenizer, engine.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()


def _adjust_bert(engine: tokenizers.Tokenizer, settings: Settings) -> None:
    """Applies the casing and accent options of tokenizer_config.json to a BERT normalizer."""
    if isinstance(engine.normalizer, normalizers.BertNormalizer):
        for key, option in _BERT_OPTIONS.items():
            if settings.get(key) is not None:
                setattr(engine.normalizer, option, settings[key])


def _adjust_gpt2(engine: tokenizers.Tokenizer, settings: Settings) -> None:
    """Applies `add_prefix_space` from tokenizer_config.json to a byte-level pipeline."""
    adds_space = settings.get("add_prefix_space")
    if adds_space is not None and isinstance(engine.pre_tokenizer, pre_tokenizers.ByteLevel):
        engine.pre_tokenizer.add_prefix_space = bool(adds_space)
        if hasattr(engine.post_processor, "add_prefix_space"):  # It decides the first token's offsets.
            engine.post_processor.add_prefix_space = bool(adds_space)


def _adjust_llama(engine: tokenizers.Tokenizer, settings: Settings) -> None:
    """Stops a Metaspace pipeline from adding a leading space, if tokenizer_config.json says so."""
    if settings.get("add_prefix_space") is False and isinstance(
        engine.pre_tokenizer, pre_tokenizers.Metaspace
    ):
        engine.pre_tokenizer.prepend_scheme, engine.decoder = "never", _llama_decoder(adds_space=False)


def _adjust_t5(engine: tokenizers.Tokenizer, settings: Settings) -> None:
    """Drops the space before a sentinel or the text's end, as does the SentencePiece model that T5 learnt from.

    Files that were converted from that model, such as Flan-T5's, would make a token of the space.
    """
    if _character_map(engine) and isinstance(engine.pre_tokenizer, pre_tokenizers.Metaspace):
        engine.pre_tokenizer = pre_tokenizers.Sequence(
            [pre_tokenizers.WhitespaceSplit(), engine.pre_tokenizer]
        )


def _gpt2(engine: tokenizers.Tokenizer, settings: Settings, roles: Mapping[str, str | None]) -> None:
    engine.normalizer, engine.decoder = None, decoders.ByteLevel()
    engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(settings.get("add_prefix_space")))


def _gpt_neox(engine: tokenizers.Tokenizer, settings: Settings, roles: Mapping[str, str | None]) -> None:
    _gpt2(engine, settings, roles)
    engine.normalizer, engine.post_processor = normalizers.NFC(), None


def _llama(engine: tokenizers.Tokenizer, settings: Settings, roles: Mapping[str, str | None]) -> None:
    """Gives the engine LlamaTokenizer's byte fallback, pre-tokenizer and decoder."""
    adds_space = settings.get("add_prefix_space") is not False
    scheme = "never" if not adds_space else "always" if settings.get("legacy") else "first"
    engine.model.byte_fallback, engine.model.unk_token = True, None
    engine.normalizer, engine.pre_tokenizer = (
        None,
        pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False),
    )
    engine.decoder = _llama_decoder(adds_space=adds_space)


def _llama_decoder(*, adds_space: bool) -> decoders.Decoder:
    steps = [decoders.Replace(PIECE_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, *[decoders.Strip(" ", 1, 0)] * adds_space])


def _character_map(engine: tokenizers.Tokenizer) -> normalizers.Precompiled | None:
    """Returns the engine's normaliser that was converted from a SentencePiece model, if it has one."""
    steps: Any = (
        engine.normalizer if isinstance(engine.normalizer, normalizers.Sequence) else [engine.normalizer]
    )
    return next((step for step in steps if isinstance(step, normalizers.Precompiled)), None)


def _t5(engine: tokenizers.Tokenizer, settings: Settings, roles: Mapping[str, str | None]) -> None:
    """Gives the engine T5Tokenizer's normalizer, pre-tokenizer and decoder."""
    engine.normalizer = _character_map(engine)
    engine.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    )
    engine.decoder = decoders.Metaspace()


_GPT2_SPECIALS = dict.fromkeys(("bos", "eos", "unk"), END_OF_TEXT)
_LLAMA_SPECIALS = {"bos": "<s>", "eos": "</s>", "unk": "<unk>"}
BERT = TokenizerClass(
    models.WordPiece,
    {role: f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")},
    _bert,
    _adjust_bert,
    ("cls $A sep", "cls $A sep $B:1 sep:1"),
)
GPT2 = TokenizerClass(models.BPE, _GPT2_SPECIALS, _gpt2, _adjust_gpt2)
GPT_NEOX = TokenizerClass(models.BPE, _GPT2_SPECIALS | {"pad": "<|padding|>"}, _gpt_neox, _adjust_gpt2)
ROBERTA = TokenizerClass(
    models.BPE,
    _LLAMA_SPECIALS | {"sep": "</s>", "pad": "<pad>", "cls": "<s>", "mask": "<mask>"},
    _gpt2,
    _adjust_gpt2,
    ("cls $A sep", "cls $A sep sep $B sep"),
)
LLAMA = TokenizerClass(models.BPE, _LLAMA_SPECIALS, _llama, _adjust_llama)
T5 = TokenizerClass(
    models.Unigram,
    {"eos": "</s>", "unk": "<unk>", "pad": "<pad>"},
    _t5,
    _adjust_t5,
    ("$A eos", "$A eos $B eos"),
)

# A key is a class name without "Tokenizer", or a model type, in lower case and with letters and digits only.
CLASSES = {
    **dict.fromkeys(
        ("bert", "megatronbert", "distilbert", "electra", "mobilebert", "convbert", "squeezebert", "ernie"),
        BERT,
    ),
    **dict.fromkeys(("gpt2", "gptneo", "gptj", "opt", "gptbigcode"), GPT2),
    **dict.fromkeys(("roberta", "bart", "longformer"), ROBERTA),
    **dict.fromkeys(("t5", "mt5"), T5),
    "gptneox": GPT_NEOX,
    "llama": LLAMA,
}
