"""Rebuilds the tokenizer that a NeMo or Megatron-LM checkpoint packs or names, and the format of its prompts."""

import json
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megalith.models import ModelConfig, StoredModel, T5Config
from megalith.tokenize import Tokenizer, TokenizerError, TokenizerHubError, build_tokenizer, load_tokenizer
from megalith.train.checkpoint.prompts import PromptFormat

Settings = Mapping[str, Any]

_PACKED = "nemo:"
_OWN_MANIFEST = "megalith_tokenizer.json"
_FILE_KEYS = ("vocab_file", "merge_file", "model", "tokenizer_model")


def stored_tokenizer(model: StoredModel, source: Path) -> Tokenizer:
    """Returns the model's tokenizer, with the ids that NeMo or Megatron-LM gave it. Raises if it has none."""
    with _unpacked(model) as folder:
        if (folder / _OWN_MANIFEST).is_file():
            return load_tokenizer(folder)
        is_megatron = "tokenizer_type" in model.settings
        try:
            section = dict(model.settings if is_megatron else model.settings.get("tokenizer") or {})
            section |= {key: _locate(section[key], folder, source) for key in _FILE_KEYS if section.get(key)}
            tokenizer = (_megatron_tokenizer if is_megatron else _nemo_tokenizer)(model, section, folder)
        except (ValueError, OSError, TypeError, AttributeError) as error:
            cause = str(error).replace(f"{folder}/", _PACKED)
            kind = TokenizerHubError if isinstance(error, TokenizerHubError) else TokenizerError
            raise kind(f"The tokenizer that {source} names cannot be had: {cause}") from error
    if tokenizer is None:
        raise TokenizerError(f"{source} has no tokenizer, and names none that can be built.")
    return tokenizer


def stored_prompts(model: StoredModel, tokenizer: Tokenizer | None) -> PromptFormat | None:
    """Returns the prompt format of an archive that Megalith wrote, or of a T5 that NeMo fine-tuned; otherwise None."""
    with _unpacked(model) as folder:
        if prompts := PromptFormat.read(folder):
            return prompts
    pairs = _fine_tuning_settings(model)
    if not pairs or tokenizer is None:
        return None
    ends = ((_start_id(model, tokenizer), "add_bos_to_input"), (tokenizer.eos_id, "add_eos_to_input"))
    before, after = ([token] if token is not None and pairs.get(key, True) else [] for token, key in ends)
    lengths = [pairs.get(f"max_{side}_seq_length") for side in ("src", "tgt")]
    source, target = (length if isinstance(length, int) and length > 2 else None for length in lengths)
    return PromptFormat(before, after, source, max_new_tokens=target or PromptFormat.max_new_tokens)


def with_start_id(config: ModelConfig, model: StoredModel, tokenizer: Tokenizer) -> ModelConfig:
    """Returns the config with its decoder's start token filled in, if it is a T5's that lacks one."""
    is_unset = isinstance(config, T5Config) and config.decoder_start_id is None
    return config.model_copy(update={"decoder_start_id": _start_id(model, tokenizer)}) if is_unset else config


def _start_id(model: StoredModel, tokenizer: Tokenizer) -> int | None:
    """Returns the token that a T5's decoder was trained to start from."""
    uses_pad = tokenizer.bos_id is None or _fine_tuning_settings(model).get("replace_bos_with_pad")
    return tokenizer.pad_id if uses_pad else tokenizer.bos_id


def _fine_tuning_settings(model: StoredModel) -> Settings:
    """Returns the `train_ds` section of a T5 that NeMo fine-tuned, and an empty one for any other model."""
    match model.settings:
        case {"data": {"train_ds": dict(pairs)}} if model.config.family == "t5":
            return pairs
    return {}


def _nemo_tokenizer(model: StoredModel, section: Settings, folder: Path) -> Tokenizer | None:
    """Builds the tokenizer that NeMo's `tokenizer` section describes, or returns None if that cannot be done."""
    name, vocabulary, merges = (section.get(key) for key in ("type", "vocab_file", "merge_file"))
    if encoder := model.settings.get("language_model"):  # BERTLMModel.
        published = None if encoder.get("config") else encoder.get("pretrained_model_name")
        source = vocabulary or section.get("tokenizer_model") or section.get("tokenizer_name") or published
        return load_tokenizer(source) if source else None
    extra_ids = int(section.get("num_sentinel_tokens") or 0) if model.config.family == "t5" else 0
    library = section.get("library", "megatron")
    if library == "sentencepiece":
        if model.config.family == "gpt":  # NeMo adds special tokens for BERT and T5 only.
            return build_tokenizer("HuggingFaceTokenizer", model=section.get("model"))
        if section.get("add_sentinel_tokens_first") or section.get("add_sentinel_tokens_in_reverse_order"):
            return _reordered_sentencepiece(model, section, extra_ids, folder)
        return build_tokenizer("SentencePieceTokenizer", model=section.get("model"), extra_ids=extra_ids)
    if not name or library not in ("megatron", "huggingface"):
        return None
    if library == "huggingface" and not merges:
        return load_tokenizer(vocabulary or name, extra_ids=extra_ids)
    if merges or "gpt" in name.lower():
        name = "GPT2BPETokenizer"
    elif name.endswith("cased"):  # Such as megatron-bert-345m-uncased.
        name = "BertWordPieceLowerCase" if name.endswith("uncased") else "BertWordPieceCase"
    return build_tokenizer(name, vocab_file=vocabulary, merge_file=merges, extra_ids=extra_ids)


def _reordered_sentencepiece(
    model: StoredModel, section: Settings, extra_ids: int, folder: Path
) -> Tokenizer:
    """Builds the tokenizer of NeMo's copies of Google's T5, whose sentinels count down before NeMo's own tokens."""
    is_googles = bool(section.get("add_sentinel_tokens_first"))
    own = load_tokenizer(section.get("model") or "")
    lacks = {
        "pad": own.pad_id is None if is_googles else not own.pad_id,
        "bos": not own.bos_id,
        "eos": not own.eos_id,
    }
    roles = ["cls", "sep", "mask", *(role for role in lacks if lacks[role])]
    specials = [f"<{role}>" for role in roles]
    step = -1 if section.get("add_sentinel_tokens_in_reverse_order") else 1
    sentinels = [f"<extra_id_{number}>" for number in range(extra_ids)][::step]
    added = sentinels + specials if is_googles else specials + sentinels
    settings: dict[str, Any] = {
        "added_tokens_decoder": {
            own.vocab_size + i: {"content": token, "special": True} for i, token in enumerate(added)
        },
        **{f"{role}_token": f"<{role}>" for role in roles},
        "add_bos_token": False,
        "add_eos_token": is_googles,
    }
    if is_googles and not _fine_tuning_settings(model):
        settings["bos_token"] = None  # Its row has never been trained.
    return _load_with(settings, "tokenizer.model", Path(section["model"]).read_bytes(), folder)


def _megatron_tokenizer(model: StoredModel, arguments: Settings, folder: Path) -> Tokenizer | None:
    """Builds the tokenizer that Megatron-LM's arguments describe, or returns None if that cannot be done."""
    kind, vocabulary = arguments["tokenizer_type"], arguments.get("vocab_file")
    if kind in ("HuggingFaceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer"):
        return build_tokenizer("HuggingFaceTokenizer", model=arguments.get("tokenizer_model"))
    if kind == "GPT2BPETokenizer":
        return build_tokenizer(kind, vocab_file=vocabulary, merge_file=arguments.get("merge_file"))
    if not kind.startswith(("BertWordPiece", "JiebaBPE")):
        return None
    tokenizer = build_tokenizer(kind, vocab_file=vocabulary)
    if model.config.family != "t5":
        return tokenizer
    # Megatron-LM's T5 has [BOS] and [EOS] between the vocabulary and the sentinels.
    tokens = [*(tokenizer.id_to_token(i) or "" for i in range(tokenizer.vocab_size)), "[BOS]", "[EOS]"]
    settings = {"bos_token": "[BOS]", "eos_token": "[EOS]", "do_lower_case": kind.endswith("LowerCase")}
    extra_ids = int(arguments.get("vocab_extra_ids", 0))
    return _load_with(settings, "vocab.txt", "\n".join(tokens).encode(), folder, extra_ids)


def _load_with(settings: Settings, name: str, content: bytes, parent: Path, extra_ids: int = 0) -> Tokenizer:
    """Loads a vocabulary file as a Hugging Face folder, whose `settings` can name added tokens and their roles."""
    folder = Path(tempfile.mkdtemp(dir=parent))
    (folder / name).write_bytes(content)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return load_tokenizer(folder, extra_ids=extra_ids)


@contextmanager
def _unpacked(model: StoredModel) -> Iterator[Path]:
    """Yields a temporary folder with the archive's files other than weights, under their original names."""
    with tempfile.TemporaryDirectory() as folder:
        for name, read in model.files.items():
            (Path(folder) / _original_name(name)).write_bytes(read())
        yield Path(folder)


def _original_name(member: str) -> str:
    """Returns the name of an archive's member without the hash that NeMo puts before it."""
    return re.sub(r"^[0-9a-f]{32}_(?=.*[^.])", "", Path(member).name)


def _locate(name: str, packed: Path, source: Path) -> str:
    """Finds a file that the settings name by its path on another machine, in the archive or near the checkpoint."""
    filename = _original_name(name.removeprefix(_PACKED))
    if (packed / filename).is_file():
        return str(packed / filename)
    places = (Path(name), *(folder / filename for folder in (source, *source.absolute().parents[:3])))
    return str(next(filter(_is_readable_file, places), name))


def _is_readable_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # The path may lie in somebody else's home folder.
        return False
