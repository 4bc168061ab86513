"""Does to a file what Hydra and NeMo's Launcher do before NeMo sees it."""

import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from megalith.train.errors import TrainError

_RESOLVERS: dict[str, Callable[[Any, Any], Any]] = {
    "multiply": operator.mul,
    "sum": operator.add,
    "divide_ceil": lambda left, right: math.ceil(left / right),
    "divide_floor": lambda left, right: math.floor(left / right),
}
# The Launcher puts a file's keys under its stage's name. OUTER has the paths that its own outer file defines.
_STAGE = r"(?:training|fine_tuning|peft)\."
OUTER = {
    "launcher_scripts_path": ".",
    "data_dir": "${launcher_scripts_path}/data",
    "base_results_dir": "${launcher_scripts_path}/results",
}
# If one of NeMo's own base files is missing, these values stand in for it. Its other keys have NeMo's defaults.
_KNOWN_FILES = {
    "megatron_model_base_config": {
        "num_layers": 12,
        "hidden_size": 768,
        "ffn_hidden_size": 3072,
        "num_attention_heads": 12,
        "apply_query_key_layer_scaling": False,
    }
}
_MOST_FILES = 32
_SCRIPTS = re.compile(r"(megatron_(?:gpt|bert|t5))_pretraining\.py")
_INHERITED = {"encoder_seq_length": None, "tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1}
_ALIGNER_FILES = {"train_gpt_dpo.py": "gpt_dpo", "train_reward_model.py": "training_rm"}


def register_resolvers() -> None:
    """Registers the arithmetic resolvers that NeMo's files use, such as ${multiply:2,4}, with OmegaConf."""
    for name, function in _RESOLVERS.items():
        if not OmegaConf.has_resolver(name):
            OmegaConf.register_resolver(name, partial(_arithmetic, function))


def _arithmetic(operation: Callable[[float, float], float], left: Any, right: Any) -> Any:
    """Applies an operation to two numbers. Quoted ones are converted, since texts would be joined or repeated."""
    numbers = [float(left), float(right)]
    return operation(*(int(number) if number.is_integer() else number for number in numbers))


def without_stage(text: str) -> str:
    """Removes the Launcher's stage prefix, such as "training.", from a reference or an override's key."""
    return re.sub(rf"(^[+~]*|\$\{{\s*){_STAGE}(?=(run|trainer|exp_manager|model|name)\b)", r"\1", text)


def as_yaml(value: str) -> str:
    """Rewrites Hydra's {a:1,b:[${c}/d]} as YAML, which needs spaces after the keys and quotes around a reference."""
    if not value.startswith(("{", "[")):
        return value
    tokens = r"""('[^']*'|"[^"]*")|([{,]\s*\w+):(?!\s|//)|([^][{},:\s'"]*\$\{[^{}]*\}(?:\$\{[^{}]*\}|[^][{},\s])*)"""
    has_keys = value.startswith("{")
    return re.sub(
        tokens, lambda m: f"'{m[3]}'" if m[3] else f"{m[2]}: " if m[2] and has_keys else m[0], value
    )


def file_and_overrides(words: Sequence[str]) -> list[str] | None:
    """Returns the file that one of NeMo's scripts would read, and then the overrides; None for any other words."""
    script = Path(words[0]) if words[0].endswith(".py") else None
    rest, chosen = iter(words[bool(script) :]), {}
    overrides = []
    for word in rest:
        flag, equals, value = word.partition("=")
        if part := {"--config-name": "name", "-cn": "name", "--config-path": "path", "-cp": "path"}.get(flag):
            chosen[part] = value if equals else next(rest, "")
        else:
            overrides.append(word)
    found = script and _SCRIPTS.fullmatch(script.name)
    usual = f"{found[1]}_config" if found else script and _ALIGNER_FILES.get(script.name)
    if not (name := chosen.get("name") or usual):
        return None
    folder = (script.parent if script else Path()) / chosen.get("path", "conf" if script else "")
    return [str(folder / _with_suffix(name)), *overrides]


def _with_suffix(name: str) -> str:
    return name if name.endswith((".yaml", ".yml")) else f"{name}.yaml"


def with_inherited_keys(tree: DictConfig) -> DictConfig:
    """Adds the keys that NeMo-Aligner's files refer to, and leave to the pretrained model's settings."""
    keys: Any = OmegaConf.to_container(tree, resolve=False)
    if "pretrained_checkpoint" in keys and isinstance(keys.get("model"), dict):
        for key in _INHERITED.keys() - keys["model"].keys():
            tree.model[key] = _INHERITED[key]
    return tree


def composed(path: Path, parse: Callable[[Path], DictConfig]) -> DictConfig:
    """Returns the file merged with those that its `defaults` list names."""
    budget = iter(range(_MOST_FILES))

    def compose(path: Path) -> Any:
        """Returns a file merged with those that its `defaults` list names, in that list's order."""
        if next(budget, None) is None:
            raise TrainError(
                f"the defaults of {path} pull in over {_MOST_FILES} files; do they name each other?"
            )
        tree = parse(path)
        if "defaults" not in tree:
            return tree
        entries: Any = OmegaConf.to_container(tree, resolve=False)
        del tree["defaults"]
        parts = [
            tree if name == "_self_" else _at(package, load(path, name, is_optional))
            for name, package, is_optional in _entries(path, entries["defaults"])
        ]
        return OmegaConf.merge(*parts)

    def load(path: Path, name: str, is_optional: bool) -> Any:
        """Returns the file that a `defaults` entry names. If it is missing, a built-in copy may stand in."""
        if (other := path.parent / _with_suffix(name)).is_file():
            return compose(other)
        if not is_optional and Path(name).name not in _KNOWN_FILES:
            raise TrainError(
                f"the defaults of {path} name {other}, which is not there; copy it, or paste its keys in."
            )
        return _KNOWN_FILES.get(Path(name).name, {})

    return compose(path)


def _entries(path: Path, listed: Any) -> Iterator[tuple[str, str, bool]]:
    """Yields, for each entry of a `defaults` list, the file's name, its section, and whether it is optional."""
    if not isinstance(listed, list | None):
        raise TrainError(f"the defaults of {path} must be a list.")
    for entry in [*(listed or ()), *["_self_"] * ("_self_" not in (listed or ()))]:
        for key, choice in entry.items() if isinstance(entry, dict) else [(entry, "")]:
            *words, target = str(key).split() or [""]
            group, at, package = target.partition("@")
            if choice is None or "override" in words or "${" in str(choice):
                continue  # These are Hydra's own settings, or choose a communication overlap by the GPU's name.
            folder = group if choice else str(Path(group).parent)
            package = package if at else folder.strip("./").replace("/", ".")
            yield (
                str(Path(group, str(choice))),
                package.replace("_global_", "").replace("_here_", ""),
                "optional" in words,
            )


def _at(package: str, tree: Any) -> Any:
    """Returns the tree nested under a dotted path."""
    for name in reversed([*filter(None, package.split("."))]):
        tree = {name: tree}
    return OmegaConf.create(tree)
