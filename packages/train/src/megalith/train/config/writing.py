"""Writes a config as YAML that reads back as the same values."""

from collections.abc import Mapping
from typing import Any

import yaml


def dump_yaml(values: Mapping[str, Any]) -> str:
    """Returns nested plain data as the text of a YAML file, with its keys in their order."""
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=110)


class _Dumper(yaml.SafeDumper):
    """Writes lists on one line, and quotes text that our reader would take for a number or a reference."""

    def represent_data(self, data: Any) -> yaml.Node:
        """Returns the YAML node of one value."""
        if isinstance(data, list):
            return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=True)
        if isinstance(data, str) and ("${" in data or data[:1].isdigit()):
            return self.represent_scalar("tag:yaml.org,2002:str", data.replace("${", r"\${"), style="'")
        return super().represent_data(data)
