"""Reads NeMo's model config from a model_config.yaml, an hparams.yaml or a training file."""

import re
from typing import Any

import yaml

from ..errors import ModelError
from .byte_ranges import ByteRange

_REFERENCE = re.compile(r"\$\{(\.*)([\w.]+)\}")


class _Loader(yaml.SafeLoader):
    """Reads YAML safely. The Python objects that Lightning tags are read as null."""


_Loader.add_multi_constructor("tag:yaml.org,2002:python/", lambda *_: None)


def read_hparams(region: ByteRange) -> dict[str, Any]:
    """Returns the model's settings in a YAML file, with references resolved."""
    try:
        content = _resolved(yaml.load(region.read(), _Loader), ())
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ModelError(
            f"{region.name} is not valid YAML ({' '.join(str(error).split())}); mend it"
        ) from None
    if not (settings := model_section(content)):
        raise ModelError(
            f"{region.name} holds no settings; it needs keys such as num_layers, or those under cfg"
        )
    return settings


def model_section(tree: Any) -> dict[str, Any]:
    """Returns the model's settings, which may be nested under `cfg`, `model` or both."""
    for key in ("cfg", "model"):
        if isinstance(tree, dict) and isinstance(tree.get(key), dict):
            tree = tree[key]
    return tree if isinstance(tree, dict) else {}


def _resolved(value: Any, parents: tuple[dict[str, Any], ...]) -> Any:
    """Follows references such as ${.seq_length}. OmegaConf would also let a file read the environment."""
    if isinstance(value, dict):
        return {key: _resolved(item, (*parents, value)) for key, item in value.items()}
    if not (isinstance(value, str) and (match := _REFERENCE.fullmatch(value))):
        return value
    dots, path = match.groups()
    *parents_of_target, target = parents[: max(1, len(parents) + 1 - len(dots)) if dots else 1] or (None,)
    for key in path.split("."):
        if not isinstance(target, dict) or key not in target:
            return value  # It matters only if the key is read, and is reported then.
        parents_of_target.append(target)
        target = target[key]
    return _resolved(target, tuple(filter(None, parents_of_target)))
