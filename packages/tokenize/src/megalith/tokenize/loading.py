"""Loads a tokenizer from a saved folder, a Hugging Face folder or name, or a single file."""

import os
from pathlib import Path

from megalith.tokenize.backends.pipeline import JiebaTokenizer, PipelineTokenizer
from megalith.tokenize.backends.sentencepiece_model import SentencePieceTokenizer
from megalith.tokenize.base import CHAT_TEMPLATE, FORMAT_VERSION, MANIFEST, Tokenizer
from megalith.tokenize.errors import TokenizerError
from megalith.tokenize.files import formats
from megalith.tokenize.files.hub import Repository
from megalith.tokenize.hf.folder import CONFIG_FILE, MAIN_FILES, find_files, read_folder
from megalith.tokenize.migrations import attach_record_matcher


def load_tokenizer(source: str | os.PathLike[str], *, extra_ids: int = 0) -> Tokenizer:
    """Reads a folder that `Tokenizer.save` wrote, a Hugging Face folder or hub name, or one file.

    A hub name may end in @REVISION: a branch, a tag or a commit.

    The file may be a tokenizer.json, a SentencePiece model, a vocab.txt, or a vocab.json with its
    merges.txt beside it. `extra_ids` is as for `build_tokenizer`; nothing else is added.
    """
    path = Path(source).expanduser()
    if path.is_file():
        return _from_file(path, extra_ids)
    repository = Repository(os.fspath(source))
    # The config is fetched last, so a cache that has it has all that the hub had.
    is_cached = repository.find(*MAIN_FILES, download=False) and repository.is_cached(CONFIG_FILE)
    if manifest := repository.find(MANIFEST, download=not is_cached):
        tokenizer = _from_manifest(repository, manifest, extra_ids)
        if isinstance(others := formats.read_json(manifest).get("other_chat_templates"), dict):
            tokenizer._chat_templates = {
                "default": formats.read_text(repository.require(CHAT_TEMPLATE)),
                **others,
            }
        return tokenizer
    files = find_files(repository, download=not is_cached)
    tokenizer = read_folder(files, extra_ids)
    attach_record_matcher(tokenizer, files, extra_ids)
    return tokenizer


def _from_file(path: Path, extra_ids: int) -> Tokenizer:
    """Loads a single file, whose format is recognised by its content."""
    if formats.is_sentencepiece(formats.read_bytes(path)):
        return SentencePieceTokenizer.read(path, extra_ids)
    if path.suffix != ".json" and not formats.read_text(path).lstrip().startswith("{"):
        tokens = formats.read_vocab_txt(path)
        engine = formats.wordpiece_engine(tokens, lowercase=formats.is_uncased(tokens))
    elif isinstance(formats.read_json(path).get("model"), dict):
        engine = formats.read_tokenizer_json(path)
    else:
        merges = path.with_name(path.stem.replace("vocab", "merges") + ".txt")
        if not merges.is_file():
            raise TokenizerError(
                f"{path} is not a tokenizer.json. If it is a BPE vocabulary, put its merges in {merges}, "
                "or give both files with the type GPT2BPETokenizer."
            )
        engine = formats.read_gpt2_files(path, merges)
    return PipelineTokenizer(engine, extra_ids=extra_ids)


def _from_manifest(repository: Repository, path: Path, extra_ids: int) -> Tokenizer:
    """Loads a folder that `Tokenizer.save` wrote, whose manifest is at `path`."""
    match manifest := formats.read_json(path):
        case {"version": int(version)} if version > FORMAT_VERSION:
            raise TokenizerError(
                f"{path} has format version {version}, and this Megalith reads up to {FORMAT_VERSION}. "
                "Upgrade Megalith."
            )
        case {
            "kind": "sentencepiece",
            "roles": dict(roles),
            "added": list(added),
            "template": list(template),
        }:
            model = repository.require("tokenizer.model")
            return SentencePieceTokenizer.read(model, extra_ids, added=added, roles=roles, template=template)
        case {"kind": "pipeline" | "jieba" as kind, "roles": dict(roles), "tidy": bool(tidy)}:
            engine = formats.read_tokenizer_json(repository.require("tokenizer.json"))
            build = JiebaTokenizer if kind == "jieba" else PipelineTokenizer
            return build(
                engine,
                roles=roles,
                tidy=tidy,
                splits_specials=bool(manifest.get("splits_specials")),
                extra_ids=extra_ids,
            )
    raise TokenizerError(f"{path} is damaged. Save the tokenizer again, or load one of its files directly.")
