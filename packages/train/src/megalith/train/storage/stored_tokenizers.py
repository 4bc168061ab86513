"""Builds the tokenizer that a NeMo or Megatron-LM checkpoint packs or names."""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megalith.models import NamedTokenizer, StoredModel
from megalith.tokenize import Tokenizer, TokenizerError, build_tokenizer, load_tokenizer

_PACKED = "nemo:"
_OWN_MANIFEST = "megalith_tokenizer.json"


@contextmanager
def unpacked(model: StoredModel) -> Iterator[Path]:
    """A temporary folder with an archive's other files, under their original names."""
    with tempfile.TemporaryDirectory() as folder:
        for name, read in model.files.items():
            (Path(folder) / _original_name(name)).write_bytes(read())
        yield Path(folder)


def stored_tokenizer(model: StoredModel, source: Path) -> Tokenizer:
    named = model.tokenizer
    with unpacked(model) as folder:
        if (folder / _OWN_MANIFEST).is_file():
            return load_tokenizer(folder)
        if named is None:
            raise TokenizerError(f"{source} has no tokenizer, and names none that can be built.")
        files = {
            key: _locate(name, folder, source)
            for key in ("vocab_file", "merge_file", "model")
            if (name := getattr(named, key))
        }
        try:
            if named.adds_bos_and_eos and files:
                return _with_bos_and_eos(named, Path(files["vocab_file"]), folder)
            return build_tokenizer(named.type, extra_ids=named.extra_ids, **files)
        except (TokenizerError, OSError) as error:
            cause = str(error).replace(f"{folder}/", _PACKED)
            raise TokenizerError(f"The tokenizer that {source} names cannot be had: {cause}") from error


def _original_name(member: str) -> str:
    return re.sub(r"^[0-9a-f]{32}_(?=.*[^.])", "", Path(member).name)


def _locate(name: str, packed: Path, source: Path) -> str:
    """A path from another machine stands for the file of that name in the archive, or beside the checkpoint."""
    filename = _original_name(name.removeprefix(_PACKED))
    if name.startswith(_PACKED) or (packed / filename).is_file():
        return str(packed / filename)
    places = (Path(name), *(folder / filename for folder in (source, *source.absolute().parents[:2])))
    return str(next(filter(_is_readable_file, places), name))


def _is_readable_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # Such as in somebody else's home.
        return False


def _with_bos_and_eos(named: NamedTokenizer, vocabulary: Path, folder: Path) -> Tokenizer:
    (folder / "vocab.txt").write_bytes(vocabulary.read_bytes().rstrip(b"\r\n") + b"\n[BOS]\n[EOS]\n")
    settings = {"bos_token": "[BOS]", "eos_token": "[EOS]", "do_lower_case": named.type.endswith("LowerCase")}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return load_tokenizer(folder, extra_ids=named.extra_ids)
