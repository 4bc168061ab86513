"""The defaults of a short command that earlier releases did not apply to every run."""

from collections.abc import Collection, Mapping
from typing import Any

from megalith.train.config.fields import native_fields


def defaults_begun_without(resumed: Mapping[str, Any], given: Collection[str]) -> set[str]:
    """Returns the fields whose defaults a resumed run must not get, since it began without them.

    `resumed` has the dotted fields of the run's checkpoint, and is empty for a new run. `given` are the fields that
    the command sets.
    """
    fields = []
    if resumed.get("data.kind") in ("indexed", "pairs"):
        fields += ["schedule.kind", "schedule.warmup_fraction"]
    if resumed and "batch.accumulation" in given:
        fields.append("batch.shared")
    return {field for field in fields if resumed.get(field) in (None, native_fields()[field].default)}
