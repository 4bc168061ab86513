"""The interface that every tokenizer has, and the parts that do not depend on its engine."""

import copy
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import tokenizers
from tokenizers.processors import BertProcessing, TemplateProcessing

from megalith.tokenize import digests
from megalith.tokenize.encoding.bulk import PlainEncoder
from megalith.tokenize.encoding.padding import FIRST, SECOND, Frame, Located, PaddedBatch, padded_batch
from megalith.tokenize.errors import TokenizerError
from megalith.tokenize.files.writing import FORCED_TIDYING, as_json, write_files
from megalith.tokenize.hf.exports import add_space_before_words, holds_classifier, write_for_transformers

MANIFEST = "megalith_tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"
FORMAT_VERSION = 1
SENTINEL = re.compile(r"<extra_id_\d+>")

# The special token of each role, such as "pad". None means that there is none, whatever the vocabulary suggests.
Roles = Mapping[str, str | None]

# The usual spellings of each role, best first.
ROLE_SPELLINGS = {
    "pad": ("[PAD]", "<pad>", "<|pad|>"),
    "unk": ("[UNK]", "<unk>"),
    "bos": ("[CLS]", "<s>", "<bos>", "<|begin_of_text|>", "<|startoftext|>", "<|endoftext|>"),
    "eos": ("[SEP]", "</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>"),
    "eod": ("<|endoftext|>", "<|end_of_text|>", "<eod>"),
    "cls": ("[CLS]", "<cls>"),
    "sep": ("[SEP]", "<sep>"),
    "mask": ("[MASK]", "<mask>"),
}

# A letter or digit continues a word, except in scripts that put no spaces between words.
_CONTINUES_WORD = re.compile(r"(?![\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff])[^\W_]|<0x[89AB].>")


class Tokenizer(ABC):
    """Turns text into token ids and back. Picklable.

    Get one from `build_tokenizer`, `load_tokenizer` or `train_tokenizer`. Each of `pad_id`, `unk_id`,
    `bos_id`, `eos_id`, `eod_id`, `cls_id`, `sep_id` and `mask_id` is None where there is no such token.
    `sentinel_ids` holds the ids of `<extra_id_0>`, `<extra_id_1>` and so on.
    """

    _kind: ClassVar[str]
    _match_record: "Callable[[Tokenizer, str, str | None, Iterable[Sequence[int]]], Tokenizer] | None" = None
    """The implementation of `as_recorded`. Only a tokenizer from a Hugging Face folder has one."""
    _chat_templates: Mapping[str, str] = {}
    """The chat templates by name. The one that is used without tools is called "default"."""

    def __init__(self, vocab_size: int, roles: Roles, around: tuple[list[int], list[int]]) -> None:
        self.vocab_size = vocab_size
        self._roles = dict(roles)
        self._around = around
        ids = {role: self.token_to_id(token) for role, token in roles.items() if token is not None}
        self.pad_id = ids.get("pad")
        self.unk_id = ids.get("unk")
        self.bos_id = ids.get("bos")
        self.eos_id = ids.get("eos")
        self.eod_id = ids.get("eod", self.eos_id)
        self.cls_id = ids.get("cls")
        self.sep_id = ids.get("sep")
        self.mask_id = ids.get("mask")
        sentinels: list[int] = []
        while (found := self.token_to_id(sentinel(len(sentinels)))) is not None:
            sentinels.append(found)
        self.sentinel_ids = tuple(sentinels)

    def encode(self, text: str, *, allow_special: bool = False) -> list[int]:
        """Returns the ids of the text, with no special tokens added around them.

        A spelling such as `[MASK]` is ordinary text unless `allow_special` is set. Sentinels are always recognised.
        """
        return self.encode_batch([text], allow_special=allow_special)[0]

    def encode_batch(self, texts: Iterable[str], *, allow_special: bool = False) -> list[list[int]]:
        """Returns what `encode` would for each text, but faster. A single string counts as one text."""
        return self._encode([texts] if isinstance(texts, str) else list(texts), allow_special)

    def encode_padded(
        self,
        texts: Iterable[str],
        pairs: Iterable[str] | None = None,
        *,
        max_length: int | None = None,
        pad_to: int | None = None,
        cut: Literal["right", "left"] = "right",
        allow_special: bool = False,
    ) -> PaddedBatch:
        """Returns a padded batch for a model: each text, with its partner in `pairs`, inside the tokenizer's template.

        A row that is longer than `max_length` is truncated: its longer text loses tokens from the end that `cut` names.
        Rows are padded on the right, to `pad_to` or to the longest row. Without a padding token, EOS or else 0 is used.
        """
        sides = [
            [side] if isinstance(side, str) else list(side) for side in (texts, pairs) if side is not None
        ]
        if len(sides[0]) != len(sides[-1]):
            raise TokenizerError(
                f"There are {len(sides[0]):,} texts and {len(sides[-1]):,} partners. Give one each."
            )
        examples = list(zip(*(self._locate(side, allow_special) for side in sides), strict=True))
        pad_id = next(token for token in (self.pad_id, self.eos_id, 0) if token is not None)
        return padded_batch(examples, self._frame(pairs is not None), pad_id, max_length, pad_to, cut)

    @property
    def text_vocab_size(self) -> int:
        """Returns `vocab_size` less Gemma 3's last token, which stands for images and has no row in its text models."""
        return self.vocab_size - (self.id_to_token(self.vocab_size - 1) == "<image_soft_token>")

    @property
    def chat_template(self) -> str | None:
        """Returns the Jinja template that turns a conversation into one text, if there is one. `Chat` applies it."""
        return self._chat_templates.get("default")

    def with_chat_template(self, template: str) -> Self:
        """Returns a copy of the tokenizer that has this chat template in place of any others."""
        copied = copy.copy(self)
        copied._chat_templates = {"default": template}
        return copied

    @property
    def special_spellings(self) -> list[str]:
        """Returns the special tokens that are recognised in a text only with `allow_special`."""
        return sorted(token for token in self._specials() if not SENTINEL.fullmatch(token))

    def bulk_encoder(self, *, allow_special: bool = False) -> Callable[[list[str]], Sequence[Sequence[int]]]:
        """Returns the fastest way to encode a corpus: a picklable function with the ids of `encode_batch`.

        The function returns each text's ids as a list or an array.
        """
        return PlainEncoder(self._encode, self._locate, allow_special)

    @property
    @abstractmethod
    def algorithm(self) -> str:
        """Returns the name of the algorithm, such as WordPiece."""

    @cached_property
    def fingerprint(self) -> str:
        """Returns a digest of the vocabulary and of the ids of sample texts, which show casing and splitting rules.

        It is the same however the vocabulary was loaded, and whichever sentinels or NeMo special tokens follow it.
        """
        return digests.fingerprint(self, self.vocab_size)

    def extends(self, fingerprint: str, vocab_size: int) -> bool:
        """Returns whether this is the tokenizer of that fingerprint and size, with special tokens added at its end."""
        specials = self._specials()
        added = range(vocab_size, self.vocab_size)
        are_special = bool(added) and all(self.id_to_token(token) in specials for token in added)
        return are_special and digests.fingerprint(self, vocab_size) == fingerprint

    @cached_property
    def behaviour(self) -> str:
        """Returns a digest of the ids of words, digits, punctuation and scripts, with each kind of white space.

        It tells apart tokenizers that have the same `fingerprint`, but split some texts differently.
        """
        return digests.behaviour(self)

    def as_recorded(
        self, fingerprint: str | None, behaviour: str | None = None, samples: Iterable[Sequence[int]] = ()
    ) -> "Tokenizer":
        """Returns the tokenizer to use with a dataset or a model that recorded this fingerprint and behaviour.

        That is this tokenizer, unless the record was made by reading the same Hugging Face folder under other rules.
        `samples` are whole sequences of the dataset, which help to choose the rules if the record has no behaviour.
        """
        if self._match_record is None or fingerprint is None:
            return self
        return self._match_record(self, fingerprint, behaviour, samples)

    def could_give(self, sequences: Iterable[Sequence[int]]) -> bool:
        """Returns False if one of the sequences is known not to be the encoding of any text.

        Only a tokenizer that gives every text back unchanged can tell. Any other returns True.
        """
        return True

    def template(self, ids: Iterable[int]) -> list[int]:
        """Returns the ids with the special tokens that the model expects around them, such as [CLS] and [SEP]."""
        before, after = self._around
        return [*before, *ids, *after]

    def decode(self, ids: Iterable[int], *, skip_special: bool = True) -> str:
        """Returns the text of the ids. Ids beyond the vocabulary, which a padded model can produce, give no text."""
        known = [int(i) for i in ids if i < self.vocab_size]
        if known and min(known) < 0:
            raise TokenizerError(f"Cannot decode {min(known)}: token ids are never negative.")
        return self._decode(known, skip_special)

    def decode_after(self, prompt: Sequence[int], ids: Iterable[int]) -> str:
        """Returns the text that the ids add to the prompt, with any leading space, which `decode` alone may drop."""
        before, whole = self.decode(prompt), self.decode([*prompt, *ids])
        return whole[len(os.path.commonprefix([before, whole])) :]  # noqa: RUF071 (these are no paths)

    @abstractmethod
    def token_to_id(self, token: str) -> int | None:
        """Returns the id of a vocabulary entry, or None if there is no such entry."""

    @abstractmethod
    def id_to_token(self, token_id: int) -> str | None:
        """Returns the vocabulary entry that has this id, or None if there is none."""

    def readable_tokens(self, ids: Iterable[int]) -> list[str]:
        """Returns the vocabulary entries of the ids, with the non-ASCII bytes of byte-level BPE shown as text."""
        return [self._readable(self.id_to_token(i) or "") for i in ids]

    def word_starts(self) -> list[bool]:
        """Returns, for each id, whether its token begins a word. Punctuation and special tokens do."""
        return [self._starts_word(self.id_to_token(i) or "") for i in range(self.vocab_size)]

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Writes what `load_tokenizer` reads, with the files that NeMo and Megatron settings point at."""
        manifest = {"version": FORMAT_VERSION, "kind": self._kind, "roles": self._roles, **self._settings()}
        files = self._files()
        if self.chat_template is not None:
            files[CHAT_TEMPLATE] = self.chat_template.encode()
            manifest["other_chat_templates"] = {
                k: v for k, v in self._chat_templates.items() if k != "default"
            }
        write_files(Path(folder), {**files, MANIFEST: as_json(manifest)})

    def save_for_transformers(
        self,
        folder: str | os.PathLike[str],
        *,
        max_length: int | None = None,
        encoder: bool = False,
        token_types: bool = False,
        around: tuple[list[int], list[int]] | None = None,
        by_word: bool = False,
    ) -> None:
        """Writes the files that `AutoTokenizer` loads. Raises if that could not give the same ids.

        With `encoder`, texts and pairs get BERT's special tokens, unless the tokenizer has such a template of its own,
        as RoBERTa's has. `token_types` implies `encoder`, and makes it return `token_type_ids` too. Otherwise `around`
        gives the ids to put before and after a text, in place of those of `template`. `by_word` is for texts that come
        as lists of words: a byte-level vocabulary then encodes each word as if it followed a space.

        Write the model to the folder first: some model types need more files, and a classifier pads with EOS if the
        tokenizer has no padding token.
        """
        pipeline, roles = self._pipeline(), dict(self._roles)
        if self.pad_id is None and holds_classifier(Path(folder)):
            roles["pad"] = roles.get("eos")
        if by_word:
            add_space_before_words(pipeline)
        if (encoder or token_types) and self.cls_id is not None and self.sep_id is not None:
            if pipeline.post_processor is None or self._around[0][:1] != [self.cls_id]:
                sep, cls = ((self.id_to_token(i) or "", i) for i in (self.sep_id, self.cls_id))
                pipeline.post_processor = BertProcessing(sep, cls)
        elif around not in (None, self._around) or pipeline.post_processor is None:
            pipeline.post_processor = self._wrapper(*around or self._around)
        settings = {
            "model_input_names": ["input_ids", *["token_type_ids"] * token_types, "attention_mask"],
            **({"model_max_length": max_length} if max_length else {}),
            "clean_up_tokenization_spaces": (tidy := self._settings().get("tidy", False)),
            **({FORCED_TIDYING: True} if tidy and self.algorithm == "BPE" else {}),
            **({"split_special_tokens": True} if self._settings().get("splits_specials") else {}),
            **{
                f"{role}_token": token if token and self.token_to_id(token) is not None else None
                for role, token in roles.items()
                if role != "eod"
            },
        }
        files, templates = {}, self._chat_templates
        if templates.keys() == {"default"}:
            files[CHAT_TEMPLATE] = templates["default"].encode()
        elif templates:
            settings["chat_template"] = [{"name": name, "template": templates[name]} for name in templates]
        write_for_transformers(Path(folder), pipeline, settings, files)

    def transformers_problem(self) -> str | None:
        """Returns the reason why `save_for_transformers` would raise, or None if it would not."""
        try:
            self._pipeline()
        except TokenizerError as error:
            return str(error)
        return None

    def __repr__(self) -> str:
        return f"<Tokenizer {self._kind}, {self.vocab_size} tokens>"

    def _wrapper(self, before: list[int], after: list[int]) -> TemplateProcessing:
        """Returns a post-processor that puts these ids before and after each text."""
        # llama.cpp's converter takes the entries' names for tokens. So each has its own spelling, unless the
        # template's syntax would misread that.
        tokens = {i: self.id_to_token(i) or "" for i in (*before, *after)}
        names = {
            i: token if re.fullmatch(r"[^\s:$]+", token) else f"token-{i}" for i, token in tokens.items()
        }
        first, second = ([*map(names.get, before), text, *map(names.get, after)] for text in ("$A", "$B"))
        entries = [{"id": names[i], "ids": [i], "tokens": [token]} for i, token in tokens.items()]
        return TemplateProcessing(first, first + second, special_tokens=entries)

    def _frame(self, is_pair: bool) -> Frame:
        """Returns the template for one text, or for a pair of texts."""
        texts = (FIRST, SECOND) if is_pair else (FIRST,)
        return [(token, part) for part, text in enumerate(texts) for token in self.template([text])]

    def _readable(self, token: str) -> str:
        return token

    def _starts_word(self, token: str) -> bool:
        return not _CONTINUES_WORD.match(token)

    @abstractmethod
    def _specials(self) -> Collection[str]:
        """Returns the special tokens."""

    @abstractmethod
    def _encode(self, texts: list[str], allow_special: bool) -> list[list[int]]:
        """Returns the ids of each text."""

    @abstractmethod
    def _locate(self, texts: list[str], allow_special: bool) -> list[Located]:
        """Returns the ids of each text, with each token's character offsets."""

    @abstractmethod
    def _decode(self, ids: list[int], skip_special: bool) -> str:
        """Returns the text of ids that all lie within the vocabulary."""

    @abstractmethod
    def _files(self) -> dict[str, bytes]:
        """Returns the content of each vocabulary file, by file name."""

    @abstractmethod
    def _pipeline(self) -> tokenizers.Tokenizer:
        """Returns a new `tokenizers.Tokenizer` that gives the same ids. Raises if there can be none."""

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """Returns the constructor's keyword arguments that the vocabulary files do not record."""


def sentinel(number: int) -> str:
    """Returns the spelling of T5's sentinel token with this number."""
    return f"<extra_id_{number}>"


def guess_roles(is_known: Callable[[str], bool]) -> dict[str, str | None]:
    """Gives each role the first of its usual spellings that a vocabulary has."""
    return {role: next(filter(is_known, spellings), None) for role, spellings in ROLE_SPELLINGS.items()}


def literal_splitter(tokens: Collection[str]) -> re.Pattern[str]:
    """Returns a pattern whose `split` gives the text between the tokens at even indices, and the tokens at odd ones."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first))})" if tokens else r"\A(?!)")
