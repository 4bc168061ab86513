"""Reads a Hugging Face folder: by the rules of its tokenizer.json, or else by those of its transformers class."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, decoders, models, processors

from megalith.tokenize.backends.pipeline import PipelineTokenizer
from megalith.tokenize.backends.sentencepiece_conversion import as_transformers_converts, pipeline_of
from megalith.tokenize.backends.sentencepiece_model import SentencePieceTokenizer
from megalith.tokenize.base import CHAT_TEMPLATE, ROLE_SPELLINGS, Tokenizer, sentinel
from megalith.tokenize.errors import TokenizerError
from megalith.tokenize.files import formats
from megalith.tokenize.files.hub import Repository
from megalith.tokenize.files.writing import FORCED_TIDYING
from megalith.tokenize.hf import classes

MAIN_FILES = ("tokenizer.json", "spiece.model", "tokenizer.model", "vocab.txt", "vocab.json")
CONFIG_FILE = "tokenizer_config.json"

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")  # In the order in which missing ones are added.
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_GENERIC_CLASSES = ("", "pretrained", "tokenizersbackend")
_MOST_SENTINELS = 1 << 16


class FolderFiles(NamedTuple):
    """Holds the files of a Hugging Face tokenizer folder. A JSON file that is absent is an empty dict."""

    name: str
    """The folder or hub name, for messages."""
    main_file: Path
    """The first of `MAIN_FILES` that the folder has."""
    template_file: Path | None
    model_config: dict[str, Any]
    added_tokens: dict[str, Any]
    special_tokens_map: dict[str, Any]
    tokenizer_config: dict[str, Any]


def find_files(repository: Repository, *, download: bool) -> FolderFiles:
    """Finds a folder's vocabulary, and parses its JSON files. Raises if it has no vocabulary."""
    main_file = repository.find(*MAIN_FILES, download=download)
    if main_file is None:
        raise repository.lacks("tokenizer.json, spiece.model, tokenizer.model, vocab.txt or vocab.json")
    if main_file.name == "vocab.json":
        repository.require("merges.txt")
    template_file = repository.find(CHAT_TEMPLATE, download=download)
    contents = (
        formats.read_json(path) if (path := repository.find(name, download=download)) else {}
        for name in ("config.json", "added_tokens.json", "special_tokens_map.json", CONFIG_FILE)
    )
    return FolderFiles(repository.name, main_file, template_file, *contents)


def read_folder(files: FolderFiles, extra_ids: int) -> Tokenizer:
    """Builds the folder's tokenizer, with its chat templates."""
    try:
        tokenizer = FolderReader(files).tokenizer(extra_ids)
        configured = files.tokenizer_config.get("chat_template")
        tokenizer._chat_templates = _chat_templates(files.template_file, configured)
    except (TypeError, KeyError, AttributeError, ValueError) as error:
        if isinstance(error, TokenizerError):
            raise
        raise TokenizerError(
            f"{files.name}: {CONFIG_FILE}, special_tokens_map.json or added_tokens.json has a value that cannot "
            f"be used ({error!r}). Correct it, or save the tokenizer again."
        ) from error
    return tokenizer


def _chat_templates(file: Path | None, configured: Any) -> dict[str, str]:
    """Returns the chat templates by name. Template files take precedence over those in the config."""
    if file and file.stat().st_size:
        others = sorted(file.parent.glob("additional_chat_templates/*.jinja"))
        texts = {"default": file, **{other.stem: other for other in others}}
        return {name: formats.read_text(path).replace("\r\n", "\n") for name, path in texts.items()}
    if isinstance(configured, list):
        configured = {entry["name"]: entry["template"] for entry in configured}
    named = configured if isinstance(configured, dict) else {"default": configured}
    return {name: text for name, text in named.items() if text and isinstance(text, str)}


def _token(given: str | dict[str, Any], **flags: bool) -> AddedToken:
    """Returns the added token that a config gives as a string or as a dict. `flags` override its own."""
    spelt = {"content": given} if isinstance(given, str) else given
    return AddedToken(spelt["content"], **{flag: spelt[flag] for flag in _FLAGS if flag in spelt} | flags)


def _normalised_name(name: str | None) -> str:
    """Returns a class name or a model type as the keys of `classes.CLASSES` spell it."""
    return re.sub(r"[-_]|Tokenizer(Fast)?$", "", name or "").lower()


class FolderReader:
    """Builds a tokenizer from a folder's files and from the rules of the transformers class that they name."""

    def __init__(self, files: FolderFiles) -> None:
        main_file, model, config = files.main_file, files.model_config, files.tokenizer_config
        self._file, self._config = main_file, config
        # As in transformers, the two other JSON files count only if the config has no list of added tokens.
        self._uses_legacy_files = "added_tokens_decoder" not in config
        self._settings = config | files.special_tokens_map if self._uses_legacy_files else config
        self._added_ids = files.added_tokens if self._uses_legacy_files else {}
        self._class_name = config.get("tokenizer_class") or model.get("tokenizer_class")
        model_type = _normalised_name(model.get("model_type"))
        self._is_named = bool(self._class_name or model_type)
        self._name = _normalised_name(self._class_name) or model_type
        if model_type == "mistral" or (model_type == "llama" and not self._class_name):
            self._name = ""  # Their files are taken as they are.
        elif not self._is_named:
            self._name = {"vocab.txt": "bert", "vocab.json": "gpt2", "spiece.model": "t5"}.get(
                main_file.name, ""
            )

    def tokenizer(self, extra_ids: int) -> Tokenizer:
        """Returns the tokenizer, with `extra_ids` sentinels added."""
        settings, kind = self._settings, classes.CLASSES.get(self._name)
        has_json = self._file.name == "tokenizer.json"
        is_generic = self._name in _GENERIC_CLASSES or not self._class_name
        if self._name == "roformer" or not (kind or has_json or is_generic):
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
            kind = None  # The class does not suit the vocabulary, so the file's own rules apply.
        defaults = {
            role: token
            for role, token in (kind.specials if kind else {}).items()
            if self._is_named or engine.token_to_id(token) is not None
        }
        roles, own = defaults | spellings, engine.get_added_tokens_decoder()
        added = self._added(roles, own if has_json else {})
        keeps_rules = self._keeps_file_rules()
        if kind and keeps_rules:
            kind.adjust(engine, settings)
        elif kind:
            engine = _without_added_tokens(engine)
            kind.configure(engine, settings, roles)
        engine.add_tokens(added)
        named = [_token(token, special=True) for token in self._named_specials(defaults | given, kind)]
        known = {token.content for token in engine.get_added_tokens_decoder().values()}
        named += [] if has_json else own.values()  # A SentencePiece model's own symbols.
        engine.add_tokens([token for token in named if token.content not in known])
        if not (keeps_rules and engine.num_special_tokens_to_add(is_pair=False)):
            self._set_template(engine, kind, roles)
        # Removing the space in " ." would corrupt a BPE's text, which keeps its spaces.
        tidy = settings.get("clean_up_tokenization_spaces") and (
            settings.get(FORCED_TIDYING) or not isinstance(engine.model, models.BPE)
        )
        splits = bool(settings.get("split_special_tokens"))
        return PipelineTokenizer(
            engine, roles=roles, tidy=bool(tidy), splits_specials=splits, extra_ids=extra_ids
        )

    def _keeps_file_rules(self) -> bool:
        """Returns whether the main file's own rules apply, and not those of the class."""
        return self._file.name == "tokenizer.json"

    def _engine(self, kind: classes.TokenizerClass | None, roles: dict[str, Any]) -> tokenizers.Tokenizer:
        """Reads the main file's vocabulary, without the tokens that the JSON files add."""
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
        """Returns the added tokens in the order of their ids. `own` are those of tokenizer.json."""
        listed = {int(i): _token(token) for i, token in self._config.get("added_tokens_decoder", {}).items()}
        specials = {*roles.values(), *(_token(token).content for token in _extra_specials(self._config))}
        for content, token_id in self._added_ids.items():
            listed[token_id] = _token(
                content, special=content in specials, normalized=content not in specials
            )
        listed |= (own or {}) if self._uses_legacy_files else {}
        for token in listed.values():
            token.special = token.special or token.content in roles.values()
        return [listed[token_id] for token_id in sorted(listed)]

    def _named_specials(self, roles: dict[str, Any], kind: classes.TokenizerClass | None) -> Iterable[Any]:
        """Returns every special token that the settings name, in the order in which transformers adds them."""
        others = [
            token
            for key, token in self._settings.items()
            if key.endswith("_token")
            and key.removesuffix("_token") not in _ROLES
            and isinstance(token, str | dict)
        ]
        extra = _extra_specials(self._config) or _extra_specials(self._settings)
        return filter(None, [*map(roles.get, _ROLES), *others, *extra, *self._sentinels(kind)])

    def _set_template(
        self, engine: tokenizers.Tokenizer, kind: classes.TokenizerClass | None, roles: dict[str, Any]
    ) -> None:
        """Gives the engine the post-processor that puts special tokens around a text and a pair."""
        if kind and kind.frame:
            single, pair = kind.frame
        elif self._file.name != "tokenizer.json":
            before, after = (
                f" {role} " * bool(self._adds_token(role) and roles.get(role)) for role in ("bos", "eos")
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
        # RoBERTa's offsets leave out the space before a word.
        if kind is classes.ROBERTA and self._settings.get("trim_offsets", True):
            trimming = processors.ByteLevel(
                trim_offsets=True, add_prefix_space=bool(self._settings.get("add_prefix_space"))
            )
            template = processors.Sequence([trimming, template])
        engine.post_processor = template

    def _adds_token(self, role: str) -> bool:
        """Returns whether each text gets the token of this role. A tokenizer.model with no class is Llama's."""
        is_usual = role == "bos" and self._file.name == "tokenizer.model" and not self._is_named
        return bool(self._settings.get(f"add_{role}_token", is_usual))

    def _sentencepiece(self, roles: dict[str, Any], extra_ids: int) -> Tokenizer:
        """Builds a tokenizer that runs the SentencePiece model itself, with the folder's added tokens."""
        named = (_token(token) for token in self._named_specials(roles, None))
        added = [token.content for token in (*self._added(roles), *named)]
        template = list(filter(self._adds_token, ("bos", "eos")))
        return SentencePieceTokenizer.read(self._file, extra_ids, added=added, roles=roles, template=template)


def _extra_specials(settings: dict[str, Any]) -> list[Any]:
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    return list(extra.values() if isinstance(extra, dict) else extra)


def _without_added_tokens(engine: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    bare = tokenizers.Tokenizer(engine.model)
    bare.normalizer, bare.post_processor = engine.normalizer, engine.post_processor
    return bare
