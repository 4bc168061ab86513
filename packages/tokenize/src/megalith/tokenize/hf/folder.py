"""Reads a Hugging Face folder: by the rules of its tokenizer.json, or else by those of its transformers class."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, processors

from megalith.tokenize import formats
from megalith.tokenize.base import CHAT_TEMPLATE, ROLE_SPELLINGS, Tokenizer, sentinel
from megalith.tokenize.errors import TokenizerError
from megalith.tokenize.hf import classes
from megalith.tokenize.hf.first_release import read_as_first_release
from megalith.tokenize.hub import Repository
from megalith.tokenize.piece_pipelines import as_transformers_converts, pipeline_of
from megalith.tokenize.pieces import SentencePieceTokenizer
from megalith.tokenize.pipelines import PipelineTokenizer
from megalith.tokenize.saving import FORCED_TIDYING

MAIN_FILES = ("tokenizer.json", "spiece.model", "tokenizer.model", "vocab.txt", "vocab.json")
CONFIG_FILE = "tokenizer_config.json"

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")  # In the order in which missing ones are added.
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_GENERIC_CLASSES = ("", "pretrained", "tokenizersbackend")
_MOST_SENTINELS = 1 << 16


def read_folder(repository: Repository, extra_ids: int, *, download: bool) -> Tokenizer:
    main_file = repository.find(*MAIN_FILES, download=download)
    if main_file is None:
        raise repository.lacks("tokenizer.json, spiece.model, tokenizer.model, vocab.txt or vocab.json")
    if main_file.name == "vocab.json":
        repository.require("merges.txt")
    template_file = repository.find(CHAT_TEMPLATE, download=download)
    model, added, specials, config = (
        formats.read_json(path) if (path := repository.find(name, download=download)) else {}
        for name in ("config.json", "added_tokens.json", "special_tokens_map.json", CONFIG_FILE)
    )
    try:
        folder = _Folder(main_file, model, added, specials, config)
        tokenizer = folder.tokenizer(extra_ids)
        tokenizer._chat_templates = _chat_templates(template_file, config.get("chat_template"))
    except (TypeError, KeyError, AttributeError, ValueError) as error:
        if isinstance(error, TokenizerError):
            raise
        raise TokenizerError(
            f"{repository.name}: {CONFIG_FILE}, special_tokens_map.json or added_tokens.json has a value that cannot "
            f"be used ({error!r}). Mend it, or save the tokenizer again."
        ) from error
    tokenizer._earlier_readings = (
        partial(folder.tokenizer, extra_ids, class_overrides_file=True),  # Release c52f3ea.
        partial(read_as_first_release, main_file, config | specials, extra_ids),
    )
    return tokenizer


def _chat_templates(file: Path | None, configured: Any) -> dict[str, str]:
    """By name. The files win over the config."""
    if file and file.stat().st_size:
        others = sorted(file.parent.glob("additional_chat_templates/*.jinja"))
        texts = {"default": file, **{other.stem: other for other in others}}
        return {name: formats.read_text(path).replace("\r\n", "\n") for name, path in texts.items()}
    if isinstance(configured, list):
        configured = {entry["name"]: entry["template"] for entry in configured}
    named = configured if isinstance(configured, dict) else {"default": configured}
    return {name: text for name, text in named.items() if text and isinstance(text, str)}


def _token(given: str | dict[str, Any], **flags: bool) -> AddedToken:
    spelt = {"content": given} if isinstance(given, str) else given
    return AddedToken(spelt["content"], **{flag: spelt[flag] for flag in _FLAGS if flag in spelt} | flags)


def _plain(name: str | None) -> str:
    return re.sub(r"[-_]|Tokenizer(Fast)?$", "", name or "").lower()


class _Folder:
    def __init__(
        self,
        main_file: Path,
        model: dict[str, Any],
        added: dict[str, Any],
        specials: dict[str, Any],
        config: dict[str, Any],
    ) -> None:
        self._file, self._config = main_file, config
        # The older files count only where the config has no list of added tokens.
        self._is_old = "added_tokens_decoder" not in config
        self._settings, self._added_ids = (config | specials, added) if self._is_old else (config, {})
        self._class_name = config.get("tokenizer_class") or model.get("tokenizer_class")
        model_type = _plain(model.get("model_type"))
        self._is_named = bool(self._class_name or model_type)
        self._name = _plain(self._class_name) or model_type
        if model_type == "mistral" or (model_type == "llama" and not self._class_name):
            self._name = ""  # Their files are taken as they are.
        elif not self._is_named:
            self._name = {"vocab.txt": "bert", "vocab.json": "gpt2", "spiece.model": "t5"}.get(
                main_file.name, ""
            )

    def tokenizer(self, extra_ids: int, *, class_overrides_file: bool = False) -> Tokenizer:
        """With `class_overrides_file`, a class takes only the vocabulary from tokenizer.json, as in transformers 5."""
        settings, kind, is_whole = (
            self._settings,
            classes.CLASSES.get(self._name),
            self._file.name == "tokenizer.json",
        )
        is_generic = self._name in _GENERIC_CLASSES or not self._class_name
        if self._name == "roformer" or not (kind or is_whole or is_generic):
            raise TokenizerError(
                f"{self._file.parent} is for transformers' {self._class_name or 'RoFormerTokenizer'}, whose rules "
                f"Megalith does not have. To use the vocabulary with the usual rules, name {self._file} itself."
            )
        if settings.get("extra_ids", 0) > _MOST_SENTINELS:
            raise ValueError(f"extra_ids may be {_MOST_SENTINELS:,} at most")
        given = {role: settings[f"{role}_token"] for role in ROLE_SPELLINGS if f"{role}_token" in settings}
        spellings = {role: token and _token(token).content for role, token in given.items()}
        if (
            self._file.suffix == ".model"
            and not kind
            and all(token.special for token in self._added(spellings))
        ):
            return self._sentencepiece(spellings, extra_ids)

        engine = self._engine(kind, spellings)
        is_byte_level = isinstance(engine.decoder, decoders.ByteLevel)
        wants_bytes = kind in (classes.GPT2, classes.GPT_NEOX, classes.ROBERTA)
        if kind and not (isinstance(engine.model, kind.model) and is_byte_level == wants_bytes):
            kind = None  # The class does not suit the vocabulary, whose own file knows better.
        defaults = {
            role: token
            for role, token in (kind.specials if kind else {}).items()
            if self._is_named or engine.token_to_id(token) is not None
        }
        roles, own = defaults | spellings, engine.get_added_tokens_decoder()
        added = self._added(roles, own if is_whole else {})
        keeps_rules = is_whole and not class_overrides_file
        if kind and keeps_rules:
            kind.adjust(engine, settings)
        elif kind:
            engine = _without_added_tokens(engine)
            kind.configure(engine, settings, roles)
        engine.add_tokens(added)
        named = [_token(token, special=True) for token in self._named_specials(defaults | given, kind)]
        known = {token.content for token in engine.get_added_tokens_decoder().values()}
        named += [] if is_whole else own.values()  # A SentencePiece model's own symbols.
        engine.add_tokens([token for token in named if token.content not in known])
        if not (keeps_rules and engine.num_special_tokens_to_add(is_pair=False)):
            self._frame(engine, kind, roles)
        # Closing up " ." would corrupt a BPE's text, which keeps its spaces.
        tidy = settings.get("clean_up_tokenization_spaces") and (
            settings.get(FORCED_TIDYING) or not isinstance(engine.model, models.BPE)
        )
        splits = bool(settings.get("split_special_tokens"))
        return PipelineTokenizer(
            engine, roles=roles, tidy=bool(tidy), splits_specials=splits, extra_ids=extra_ids
        )

    def _engine(self, kind: classes.TokenizerClass | None, roles: dict[str, Any]) -> tokenizers.Tokenizer:
        if self._file.name == "tokenizer.json":
            return formats.read_tokenizer_json(self._file)
        if self._file.name == "vocab.json":
            return formats.read_gpt2_files(self._file, self._file.with_name("merges.txt"))
        if self._file.name == "vocab.txt":
            needed = [roles.get(role) or classes.BERT.specials[role] for role in ("unk", "cls", "sep")]
            tokens = formats.read_vocab_txt(self._file, needed)
            if not self._is_named:
                self._settings.setdefault("do_lower_case", formats.is_uncased(tokens))
            engine = tokenizers.Tokenizer(models.WordPiece({token: i for i, token in enumerate(tokens)}))
            classes.BERT.configure(engine, self._settings, {"unk": needed[0]})
            return engine
        pieces = formats.read_sentencepiece(self._file)
        return as_transformers_converts(pieces, self._sentinels(kind)[::-1]) if kind else pipeline_of(pieces)

    def _sentinels(self, kind: classes.TokenizerClass | None) -> list[str]:
        return list(map(sentinel, range(self._settings.get("extra_ids", 100)))) if kind is classes.T5 else []

    def _added(self, roles: dict[str, Any], own: dict[int, AddedToken] | None = None) -> list[AddedToken]:
        """In the order of their ids. `own` are those of tokenizer.json."""
        listed = {int(i): _token(token) for i, token in self._config.get("added_tokens_decoder", {}).items()}
        specials = {*roles.values(), *(_token(token).content for token in _extra_specials(self._config))}
        for content, token_id in self._added_ids.items():
            listed[token_id] = _token(
                content, special=content in specials, normalized=content not in specials
            )
        listed |= (own or {}) if self._is_old else {}
        for token in listed.values():
            token.special = token.special or token.content in roles.values()
        return [listed[token_id] for token_id in sorted(listed)]

    def _named_specials(self, roles: dict[str, Any], kind: classes.TokenizerClass | None) -> Iterable[Any]:
        others = [
            token
            for key, token in self._settings.items()
            if key.endswith("_token")
            and key.removesuffix("_token") not in _ROLES
            and isinstance(token, str | dict)
        ]
        extra = _extra_specials(self._config) or _extra_specials(self._settings)
        return filter(None, [*map(roles.get, _ROLES), *others, *extra, *self._sentinels(kind)])

    def _frame(
        self, engine: tokenizers.Tokenizer, kind: classes.TokenizerClass | None, roles: dict[str, Any]
    ) -> None:
        if kind and kind.frame:
            single, pair = kind.frame
        elif self._file.name != "tokenizer.json":
            before, after = (
                f" {role} " * bool(self._wraps(role) and roles.get(role)) for role in ("bos", "eos")
            )
            single = f"{before}$A{after}"
            pair = " ".join([single, *(f"{part}:1" for part in f"{before}$B{after}".split())])
        else:
            return
        used = [role for role in _ROLES if role in single.split()]
        ends = [
            {"id": role, "ids": [engine.token_to_id(roles[role])], "tokens": [roles[role]]} for role in used
        ]
        template: processors.PostProcessor = processors.TemplateProcessing(
            single.split(), pair.split(), special_tokens=ends
        )
        if kind is classes.ROBERTA and self._settings.get(
            "trim_offsets", True
        ):  # Its offsets leave spaces out.
            trimming = processors.ByteLevel(
                trim_offsets=True, add_prefix_space=bool(self._settings.get("add_prefix_space"))
            )
            template = processors.Sequence([trimming, template])
        engine.post_processor = template

    def _wraps(self, role: str) -> bool:
        """A lone tokenizer.model is taken for a Llama's."""
        is_usual = role == "bos" and self._file.name == "tokenizer.model" and not self._is_named
        return bool(self._settings.get(f"add_{role}_token", is_usual))

    def _sentencepiece(self, roles: dict[str, Any], extra_ids: int) -> Tokenizer:
        named = (_token(token) for token in self._named_specials(roles, None))
        added = [token.content for token in (*self._added(roles), *named)]
        template = list(filter(self._wraps, ("bos", "eos")))
        return SentencePieceTokenizer.read(self._file, extra_ids, added=added, roles=roles, template=template)


def _extra_specials(settings: dict[str, Any]) -> list[Any]:
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    return list(extra.values() if isinstance(extra, dict) else extra)


def _without_added_tokens(engine: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    bare = tokenizers.Tokenizer(engine.model)
    bare.normalizer, bare.post_processor = engine.normalizer, engine.post_processor
    return bare
