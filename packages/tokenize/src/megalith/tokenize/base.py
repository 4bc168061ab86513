"""The interface that every tokenizer has, and the parts that do not depend on its engine."""

import copy
import hashlib
import json
import logging
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import tokenizers
from tokenizers.processors import BertProcessing, TemplateProcessing

from megalith.tokenize.encoders import PlainEncoder
from megalith.tokenize.errors import TokenizerError
from megalith.tokenize.framing import FIRST, SECOND, Frame, Located, PaddedBatch, padded_batch
from megalith.tokenize.hf.exports import add_space_before_words, holds_classifier, write_for_transformers
from megalith.tokenize.saving import FORCED_TIDYING, as_json, write_files

logger = logging.getLogger(__name__)

MANIFEST = "megalith_tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"
FORMAT_VERSION = 1
SENTINEL = re.compile(r"<extra_id_\d+>")

# Role -> token. None says that the tokenizer has no such token, whatever its vocabulary suggests.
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

# What may be appended to a vocabulary for a model's sake, without changing the ids of any text.
_ADDITION = re.compile(rf"{SENTINEL.pattern}|<(pad|cls|sep|mask|bos|eos)>")
# Stored fingerprints depend on this text, so it must never change.
PROBE = "The Café's 1,234.5 naïve tokens (aren't they?) 我们今天在北京学习中文"
# Likewise for stored behaviour digests: other texts need another version. None begins or ends with white space, where
# SentencePiece and the files that are converted from it disagree.
_BEHAVIOUR_VERSION = 1
_GAPS = ("", " ", "  ", "    ", "\t", " \t", "\n", "\n\n", " \n ", "\r\n")
_WORDS = (
    *("the", "McCoy", "ÉTÉ", "0", "12", "1234567", "3.14", ".", "?!", "...", "--", "'s", "'LL", "_(/", "$"),
    *("Привет", "中文", "ひらがな", "한국어", "مرحبا", "हिन्दी", "ไทย", "²", "“", "😀"),
)
RULE_PROBES = [" ".join(left + gap + right for right in _WORDS) for left in _WORDS for gap in _GAPS]


class Tokenizer(ABC):
    """Turns text into token ids and back. Picklable.

    Get one from `build_tokenizer`, `load_tokenizer` or `train_tokenizer`. Each of `pad_id`, `unk_id`,
    `bos_id`, `eos_id`, `eod_id`, `cls_id`, `sep_id` and `mask_id` is None where there is no such token.
    `sentinel_ids` holds the ids of `<extra_id_0>`, `<extra_id_1>` and so on.
    """

    _kind: ClassVar[str]
    _earlier_readings: Sequence[Callable[[], "Tokenizer"]] = ()
    """Each reads this tokenizer's folder as an earlier release did."""
    _chat_templates: Mapping[str, str] = {}
    """By name. The one that is used without tools is "default"."""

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
        """The ids of the text, with nothing added around them.

        A spelling such as `[MASK]` is ordinary text unless `allow_special`. Sentinels are always found.
        """
        return self.encode_batch([text], allow_special=allow_special)[0]

    def encode_batch(self, texts: Iterable[str], *, allow_special: bool = False) -> list[list[int]]:
        """`encode` for each text, but faster. A lone string is one text."""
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
        """A batch for a model: each text, with its partner in `pairs`, inside the tokenizer's template.

        Over `max_length`, the longer text loses tokens from the end named by `cut`. Rows are padded on the right,
        to `pad_to` or the longest; with EOS, or else 0, where there is no padding token.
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
    def chat_template(self) -> str | None:
        """The Jinja text that makes a conversation one text. `Chat` applies it."""
        return self._chat_templates.get("default")

    def with_chat_template(self, template: str) -> Self:
        """The same ids, with this template in place of any other."""
        twin = copy.copy(self)
        twin._chat_templates = {"default": template}
        return twin

    @property
    def special_spellings(self) -> list[str]:
        """The tokens that are found in a text only with `allow_special`."""
        return sorted(token for token in self._specials() if not SENTINEL.fullmatch(token))

    def bulk_encoder(self, *, allow_special: bool = False) -> Callable[[list[str]], Sequence[Sequence[int]]]:
        """A picklable function with the ids of `encode_batch`, as lists or arrays: the fastest for a corpus."""
        return PlainEncoder(self._encode, self._locate, allow_special)

    @property
    @abstractmethod
    def algorithm(self) -> str:
        """A name for people, such as WordPiece."""

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the vocabulary and of the ids of sample texts, which show casing and splitting rules.

        It is the same however the vocabulary was loaded, and whatever sentinels or NeMo's specials follow it.
        """
        tokens = [self.id_to_token(i) or "" for i in range(self.vocab_size)]
        while tokens and _ADDITION.fullmatch(tokens[-1]):
            tokens.pop()
        words = re.findall("[A-Za-z]{1,20}", " ".join(tokens[:: len(tokens) // 200 + 1]))
        probes = [
            PROBE,
            " ".join(words),
            " ".join(words).title(),
            " ".join(map(str.__add__, words, words[1:])),
        ]
        cuts = [self._kind] if self._kind == "jieba" else []  # Few texts would show them.
        content = json.dumps([tokens, self.encode_batch(probes, allow_special=True), *cuts])
        return hashlib.sha256(content.encode()).hexdigest()[:32]

    @cached_property
    def behaviour(self) -> str:
        """A digest of the ids of words, digits, punctuation and scripts, with each kind of white space between them.

        It tells apart tokenizers that have the same `fingerprint`, but split some texts otherwise.
        """
        digest = hashlib.sha256(json.dumps(self.encode_batch(RULE_PROBES, allow_special=True)).encode())
        return f"{_BEHAVIOUR_VERSION}-{digest.hexdigest()[:32]}"

    def as_recorded(
        self, fingerprint: str | None, behaviour: str | None = None, samples: Iterable[Sequence[int]] = ()
    ) -> "Tokenizer":
        """The tokenizer to use with data or a model that recorded this fingerprint and behaviour.

        That is this one, unless an earlier release read the same Hugging Face folder otherwise, and made the record.
        Those releases recorded no behaviour. Without one, it is the latest of their readings that could have given
        `samples`, which are whole sequences of the data.
        """
        if not self._earlier_readings or fingerprint is None:
            return self
        if fingerprint == self.fingerprint and behaviour == self.behaviour:
            return self
        readings = []
        for read in (*self._earlier_readings, lambda: self):
            with suppress(TokenizerError, TypeError):  # Then that release made nothing from it.
                if (one := read()).fingerprint == fingerprint and behaviour in (None, one.behaviour):
                    readings.append(one)
        if len({one.behaviour for one in readings}) > 1:
            samples = list(samples)
            readings = [one for one in readings if one.could_give(samples)] or readings
        if not readings or (fingerprint, readings[0].behaviour) == (self.fingerprint, self.behaviour):
            return self
        logger.info("The tokenizer is read as an earlier release read it, since its ids are stored.")
        readings[0]._chat_templates = self._chat_templates
        return readings[0]

    def could_give(self, sequences: Iterable[Sequence[int]]) -> bool:
        """False if one of these is known to be the ids of no text. Only a tokenizer that loses nothing can tell."""
        return True

    def template(self, ids: Iterable[int]) -> list[int]:
        """One sequence with what its model expects around it, such as BERT's [CLS] and [SEP]."""
        before, after = self._around
        return [*before, *ids, *after]

    def decode(self, ids: Iterable[int], *, skip_special: bool = True) -> str:
        """The text of the ids. Ids past the vocabulary, which a padded model can produce, give no text."""
        known = [int(i) for i in ids if i < self.vocab_size]
        if known and min(known) < 0:
            raise TokenizerError(f"Cannot decode {min(known)}: token ids are never negative.")
        return self._decode(known, skip_special)

    def decode_after(self, prompt: Sequence[int], ids: Iterable[int]) -> str:
        """The text that the ids add to the prompt's, with any space between, which `decode` alone may drop."""
        before, whole = self.decode(prompt), self.decode([*prompt, *ids])
        return whole[len(os.path.commonprefix([before, whole])) :]  # noqa: RUF071 (these are no paths)

    @abstractmethod
    def token_to_id(self, token: str) -> int | None:
        """The id of a vocabulary entry, or None."""

    @abstractmethod
    def id_to_token(self, token_id: int) -> str | None:
        """The vocabulary entry with that id, or None."""

    def readable_tokens(self, ids: Iterable[int]) -> list[str]:
        """The vocabulary entries, with those of a byte-level vocabulary spelt as text where they go beyond ASCII."""
        return [self._readable(self.id_to_token(i) or "") for i in ids]

    def word_starts(self) -> list[bool]:
        """For each id, whether its token begins a word. Punctuation and special tokens do."""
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
        """Writes what `AutoTokenizer` loads. It raises if that could not give the same ids.

        For an `encoder`, it frames texts and pairs as BERT does, unless it has such a frame of its own, as RoBERTa's
        has. `token_types` implies that, and returns `token_type_ids` too. Otherwise `around` are the ids that it puts
        before and after a text, in place of those of `template`. `by_word` is for texts that come as lists of words,
        each of which a byte-level vocabulary then reads after a space.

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
        """Why `save_for_transformers` would raise, or None."""
        try:
            self._pipeline()
        except TokenizerError as error:
            return str(error)
        return None

    def __repr__(self) -> str:
        return f"<Tokenizer {self._kind}, {self.vocab_size} tokens>"

    def _wrapper(self, before: list[int], after: list[int]) -> TemplateProcessing:
        # The template's syntax could misread a token's own spelling, so the two ends get plain names.
        ends = [
            {"id": name, "ids": ids, "tokens": [self.id_to_token(i) or "" for i in ids]}
            for name, ids in (("before", before), ("after", after))
        ]
        return TemplateProcessing("before $A after", "before $A after before $B after", special_tokens=ends)

    def _frame(self, is_pair: bool) -> Frame:
        texts = (FIRST, SECOND) if is_pair else (FIRST,)
        return [(token, part) for part, text in enumerate(texts) for token in self.template([text])]

    def _readable(self, token: str) -> str:
        return token

    def _starts_word(self, token: str) -> bool:
        return not _CONTINUES_WORD.match(token)

    @abstractmethod
    def _specials(self) -> Collection[str]: ...

    @abstractmethod
    def _encode(self, texts: list[str], allow_special: bool) -> list[list[int]]: ...

    @abstractmethod
    def _locate(self, texts: list[str], allow_special: bool) -> list[Located]:
        """`_encode`, with each token's place."""

    @abstractmethod
    def _decode(self, ids: list[int], skip_special: bool) -> str: ...

    @abstractmethod
    def _files(self) -> dict[str, bytes]:
        """The content of each vocabulary file, by name."""

    @abstractmethod
    def _pipeline(self) -> tokenizers.Tokenizer:
        """A new pipeline that gives the same ids."""

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """The constructor's keyword arguments that those files do not record."""


def sentinel(number: int) -> str:
    return f"<extra_id_{number}>"


def guess_roles(is_known: Callable[[str], bool]) -> dict[str, str | None]:
    """Gives each role the first of its usual spellings that a vocabulary has."""
    return {role: next(filter(is_known, spellings), None) for role, spellings in ROLE_SPELLINGS.items()}


def literal_splitter(tokens: Collection[str]) -> re.Pattern[str]:
    """A pattern whose `split` gives stretches of text at even positions and the tokens at odd ones."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first))})" if tokens else r"\A(?!)")
