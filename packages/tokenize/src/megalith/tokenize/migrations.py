"""Everything that this package knows about earlier releases.

Two releases read some Hugging Face folders by other rules than today's. The datasets and models that they made hold
the ids of those rules, so such a folder must be read in the same way when it is used with them.
"""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import tokenizers
from tokenizers import pre_tokenizers

from megalith.tokenize.backends.pipeline import PipelineTokenizer
from megalith.tokenize.backends.sentencepiece_model import SentencePieceTokenizer
from megalith.tokenize.base import ROLE_SPELLINGS, Tokenizer, sentinel
from megalith.tokenize.errors import TokenizerError
from megalith.tokenize.files import formats
from megalith.tokenize.hf.folder import FolderFiles, FolderReader

logger = logging.getLogger(__name__)


def attach_record_matcher(tokenizer: Tokenizer, files: FolderFiles, extra_ids: int) -> None:
    """Lets `as_recorded` of a folder's tokenizer fall back on the ways in which earlier releases read that folder."""
    tokenizer._match_record = _RecordMatcher(files, extra_ids)


@dataclass(frozen=True)
class _RecordMatcher:
    """Finds the reading of a folder that made a record. It is a class so that a tokenizer stays picklable."""

    files: FolderFiles
    extra_ids: int

    def __call__(
        self, current: Tokenizer, fingerprint: str, behaviour: str | None, samples: Iterable[Sequence[int]]
    ) -> Tokenizer:
        """Returns the reading that has these digests, or `current` if none has.

        Neither release recorded a behaviour. Without one, this takes the later release's reading, unless only another
        could have given `samples`.
        """
        if (fingerprint, behaviour) == (current.fingerprint, current.behaviour):
            return current
        readings = []
        for read in (_read_as_c52f3ea, _read_as_3083548, lambda *_: current):
            with suppress(
                TokenizerError, TypeError
            ):  # A release that could not read it made nothing from it.
                reading = read(self.files, self.extra_ids)
                if reading.fingerprint == fingerprint and behaviour in (None, reading.behaviour):
                    readings.append(reading)
        if len({reading.behaviour for reading in readings}) > 1:
            samples = list(samples)
            readings = [reading for reading in readings if reading.could_give(samples)] or readings
        if not readings or (fingerprint, readings[0].behaviour) == (current.fingerprint, current.behaviour):
            return current
        logger.info("The tokenizer is read as an earlier release read it, since its ids are stored.")
        readings[0]._chat_templates = current._chat_templates
        return readings[0]


class _ClassRulesReader(FolderReader):
    """Takes only the vocabulary from tokenizer.json, and the rules from the class, as transformers 5 does."""

    def _keeps_file_rules(self) -> bool:
        return False


def _read_as_c52f3ea(files: FolderFiles, extra_ids: int) -> Tokenizer:
    """Reads a folder as release c52f3ea did, which let its class override its tokenizer.json."""
    return _ClassRulesReader(files).tokenizer(extra_ids)


def _read_as_3083548(files: FolderFiles, extra_ids: int) -> Tokenizer:
    """Reads a folder as release 3083548 did, which knew no class but T5's and ignored added_tokens.json."""
    main_file, config = files.main_file, files.tokenizer_config | files.special_tokens_map
    named = {role: config[f"{role}_token"] for role in ROLE_SPELLINGS if f"{role}_token" in config}
    roles = {role: token["content"] if isinstance(token, dict) else token for role, token in named.items()}
    added = [
        token for _, token in sorted(config.get("added_tokens_decoder", {}).items(), key=lambda e: int(e[0]))
    ]
    family = config.get("tokenizer_class") or ""
    is_t5 = family.startswith("T5") or (not family and main_file.name == "spiece.model")
    if main_file.suffix == ".model":
        sentinels = reversed(range(config.get("extra_ids", 100 if is_t5 else 0)))
        spellings = [token["content"] for token in added] + [sentinel(number) for number in sentinels]
        wraps = {"bos": config.get("add_bos_token", not is_t5), "eos": config.get("add_eos_token", is_t5)}
        template = [role for role, wanted in wraps.items() if wanted]
        return SentencePieceTokenizer.read(
            main_file, extra_ids, added=spellings, roles=roles, template=template
        )
    if main_file.name == "tokenizer.json":
        engine = formats.read_tokenizer_json(main_file)
        if is_t5:
            engine.pre_tokenizer = pre_tokenizers.Sequence(
                [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
            )
    else:
        if main_file.name == "vocab.txt":
            tokens = formats.read_vocab_txt(main_file)
            lowercase = config.get("do_lower_case", formats.is_uncased(tokens))
            engine = formats.wordpiece_engine(tokens, lowercase=lowercase, longest_word=100)
        else:
            engine = formats.read_gpt2_files(main_file, main_file.with_name("merges.txt"))
        engine.add_tokens([tokenizers.AddedToken(**token) for token in added])
    tidy = bool(config.get("clean_up_tokenization_spaces"))
    return PipelineTokenizer(engine, roles=roles, tidy=tidy, extra_ids=extra_ids)
