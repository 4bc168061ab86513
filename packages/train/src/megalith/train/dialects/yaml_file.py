"""Reads a YAML file and Hydra-style overrides into flat, resolved keys."""

import io
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import (
    InterpolationKeyError,
    InterpolationToMissingValueError,
    MissingMandatoryValue,
    OmegaConfBaseException,
)

from megalith.train.config.fields import flatten
from megalith.train.dialects import hydra
from megalith.train.dialects.option import UNSET
from megalith.train.dialects.yaml_limits import MOST_BYTES, MOST_NODES, check_depth, check_references
from megalith.train.errors import TrainError, raise_all

# A tagged value that does not suit its tag raises whatever its constructor does.
_SYNTAX_ERRORS = (
    yaml.YAMLError,
    OmegaConfBaseException,
    RecursionError,
    ValueError,
    TypeError,
    LookupError,
    ZeroDivisionError,
    AttributeError,
)
# This loader reads every scalar as text, and builds no objects.
_TextLoader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NO_BREAK = "Replace the no-break spaces there, which come with copied text, with plain ones."
_SUSPECTS = {"```": "Remove the code fence.", "\xa0": _NO_BREAK, "\t": "Indent with spaces, not tabs."}


# A key of a NeMo file outside these is only there for others to refer to.
_SECTIONS = ("trainer", "exp_manager", "model", "restore_from_path", "pretrained_model", "megalith")

IsText = Callable[[str], bool]


def read_yaml(path: Path, overrides: Sequence[str], is_text: IsText) -> dict[str, Any]:
    """Returns a file's dotted keys and values, with overrides applied and then references resolved. `???` stays.

    Keys that `is_text` keep their spelling, where YAML would read 1.10 as a number or `no` as false.
    """
    try:
        tree = hydra.composed(path, lambda each: _parse(each, is_text, is_whole=each == path))
    except OmegaConfBaseException as error:
        raise TrainError(
            f"{path} does not fit the files that its defaults name: {_one_line(error)}"
        ) from error
    return _resolve(hydra.with_inherited_keys(_override(tree, overrides, is_text)))


def read_unresolved(path: Path) -> dict[str, Any]:
    """Returns a file's dotted keys for display. References, which could name environment variables, stay unresolved."""
    raw: Any = OmegaConf.to_container(_parse(path, lambda _: False), resolve=False)
    return flatten(raw)


def _parse(path: Path, is_text: IsText, is_whole: bool = True) -> DictConfig:
    """Parses one YAML file. A file that `is_whole`, and not part of another's `defaults`, must have a section."""
    try:
        with path.open("rb") as stream:  # As bytes, so that the parser sees any byte-order mark.
            content = stream.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise TrainError(
                f"{path} is larger than the {MOST_BYTES >> 20} MiB that settings may be; is it the right file?"
            )
        check_depth(content, str(path))
        tree = OmegaConf.load(io.BytesIO(content), max_yaml_expanded_nodes=MOST_NODES)
        _keep_spelling(tree, yaml.load(content, _TextLoader), is_text)
    except TrainError:
        raise
    except OSError as error:
        raise TrainError(f"cannot read the settings in {path}: {error.strerror or error}.") from error
    except _SYNTAX_ERRORS as error:
        raise TrainError(f"{path} is not valid YAML: {_one_line(error)}{_suspect(content, error)}") from error
    if not isinstance(tree, DictConfig) or not (
        not is_whole or "defaults" in tree or any(OmegaConf.is_dict(node) for _, node in tree.items_ex(False))
    ):
        raise TrainError(f"{path} holds no settings; it needs sections such as model: and data:.")
    return tree


def read_overrides(overrides: Sequence[str], is_text: IsText) -> dict[str, Any]:
    """Returns the dotted keys and values of overrides that follow no file."""
    return _resolve(_override(OmegaConf.create(), overrides, is_text))


def _override(tree: DictConfig, overrides: Sequence[str], is_text: IsText) -> DictConfig:
    """Applies key=value overrides to the tree. As in Hydra, a key that starts with a tilde is removed."""
    for override in map(hydra.without_stage, overrides):
        # The table of options catches a misspelt key, so "+" for a new one is allowed but not needed.
        text = f"{override[1:].partition('=')[0]}=null" if override.startswith("~") else override.lstrip("+")
        if "=" not in text or text.startswith(("-", "=")):
            raise TrainError(
                f"cannot read {override!r}: after a YAML file, write each override as key=value."
            )
        try:
            key, _, value = text.partition("=")
            # These values are text, although YAML would read their punctuation as its own.
            is_literal = (key.endswith("_template") and value.startswith("{")) or (
                key.endswith("_separator") and value[:1] not in "'\"" and value != "null"
            )
            value = "'{}'".format(value.replace("'", "''")) if is_literal else hydra.as_yaml(value)
            check_depth(value, "its value")
            if value.startswith("{") and not _is_section(tree, key):
                tree.merge_with_dotlist([f"{key}=null"])  # A mapping cannot be merged into a list.
            tree.merge_with_dotlist([f"{key}={value}"])
            _keep_spelling(tree, {key: yaml.load(value, _TextLoader)}, is_text)
        except _SYNTAX_ERRORS as error:
            raise TrainError(f"cannot read the override {override[:200]!r}: {_one_line(error)}") from error
    return tree


def _is_section(tree: DictConfig, key: str) -> bool:
    return OmegaConf.is_dict(OmegaConf.select(tree, key, throw_on_resolution_failure=False))


def _keep_spelling(tree: Any, spellings: Any, is_text: IsText) -> None:
    """Restores the text of the keys that `is_text`, where YAML has read a number.

    `spellings` has all values as text.
    """

    def as_spelt(value: Any, spelling: Any) -> Any:
        """Replaces each number in a value by the text that it was written as."""
        if isinstance(value, list) and isinstance(spelling, list):
            return list(map(as_spelt, value, spelling))
        return spelling if isinstance(value, int | float) else value

    given = flatten(spellings) if isinstance(spellings, dict) else {}
    # Whoever writes `log.file: false` means no file of that name.
    texts = {
        key: text
        for key, text in given.items()
        if is_text(key) and str(text).lower() not in ("true", "false")
    }
    raw: Any = OmegaConf.to_container(tree, resolve=False) if texts else {}
    for key, value in flatten(raw).items():
        if key in texts and (text := as_spelt(value, texts[key])) != value:
            OmegaConf.update(tree, key, text, merge=False)


def _resolve(tree: DictConfig) -> dict[str, Any]:
    """Returns the tree's dotted keys with their references resolved. Raises for each that cannot be."""
    hydra.register_resolvers()
    raw: Any = OmegaConf.to_container(tree, resolve=False)
    values = flatten(raw)
    for key, value in values.items():
        if "${" in str(value) and (own := _references_from_root(value)) != value:
            OmegaConf.update(tree, key, own, merge=False)
            values[key] = own
    if "trainer" in raw:
        tree.merge_with({key: value for key, value in hydra.OUTER.items() if key not in raw})
    raise_all([f"the key {key!r} cannot be read. {_NO_BREAK}" for key in values if "\xa0" in key])
    check_references(values)
    if "data" not in raw and any(key.startswith("model.data.") for key in values):
        tree.data = "${model.data}"  # NeMo's T5 file refers to this subtree as if it were at the root.
    problems, lacking = [], dict[str, Any]()
    for key, value in values.items():
        if key.startswith("hydra.") or "${" not in str(value):
            continue
        try:
            node = OmegaConf.select(tree, key, throw_on_missing=True)
            values[key] = OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
        except (MissingMandatoryValue, InterpolationToMissingValueError):
            values[key] = UNSET
        except InterpolationKeyError as error:
            name = re.search(r"key '([\w.]+)' not found", str(error))
            if not name or name[1].partition(".")[0] in {"", *raw}:
                problems.append(f"{key} is {value}, which cannot be resolved: {str(error).splitlines()[0]}.")
            else:
                lacking.setdefault(name[1], key)
        except _SYNTAX_ERRORS as error:
            problems.append(f"{key} is {value}, which cannot be resolved: {str(error).splitlines()[0]}.")
    if lacking:
        problems.append(
            f"{', '.join(lacking.values())} cannot be resolved without keys that the file lacks; add "
            f"{' '.join(f'+{name}=VALUE' for name in lacking)} to the command."
        )
    raise_all(problems)
    referred = set(re.findall(r"\$\{\s*([\w.]+)", str(raw)))
    is_helper = (
        {key for key in referred if key.partition(".")[0] not in _SECTIONS} if "trainer" in raw else set()
    )
    return {key: value for key, value in flatten(values).items() if key not in is_helper}


def _references_from_root(value: Any) -> Any:
    """Removes the Launcher's stage prefix from the references in a value."""
    if isinstance(value, list):
        return [*map(_references_from_root, value)]
    return hydra.without_stage(value) if isinstance(value, str) and "${" in value else value


def _suspect(content: bytes, error: BaseException) -> str:
    """Names the usual causes that cannot be seen in an editor, or that the parser does not name."""
    mark = getattr(error, "problem_mark", None)
    near = b"".join(content.splitlines()[max(0, mark.line - 1) : mark.line + 1]) if mark else b""
    return next((f" {advice}" for sign, advice in _SUSPECTS.items() if sign.encode() in near), "")


def _one_line(error: BaseException) -> str:
    """Returns a YAML or OmegaConf error as one line for the user."""
    if "max_yaml_expanded_nodes" in str(error):  # OmegaConf's own advice is for programmers.
        return f"{str(error).partition('. ')[0]}. Shorten the settings, or use fewer aliases (*name)."
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return f"line {error.problem_mark.line + 1}, column {error.problem_mark.column + 1}: {error.problem}."
    if isinstance(error, yaml.reader.ReaderError):
        return f"byte {error.position + 1} is not text; save the file as UTF-8."
    return (str(error) or repr(error)).splitlines()[0].removesuffix(".") + "."
