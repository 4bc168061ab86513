"""Upgrades a checkpoint's record, checkpoint.json.

| Version | Written by | Adds |
|---|---|---|
| 1 | 3083548, and c52f3ea without LoRA | |
| 2 | c52f3ea with LoRA | A folder of frozen weights |
| 3 | This release | The history of the data's blends and mixtures, and checksums of the input files |

Both releases wrote version 1, so the version of the record's config tells them apart.
"""

import itertools
from collections.abc import Mapping
from typing import Any

from megalith.train.migrations.config import upgrade_resolved_config

# The first release translated some NeMo keys and Megatron flags differently, for these fields of `model`.
_RETRANSLATED_MODEL_FIELDS = [
    "moe",
    "activation",
    "gated",
    "norm",
    "num_kv_heads",
    "ffn_dropout",
    "scale_attention",
    "scale_by_layer",
    "positions",
    "max_positions",
    "vocab_size",
]


def upgrade_checkpoint(content: Mapping[str, Any], version: int) -> dict[str, Any]:
    """Returns the content of a checkpoint.json of this version in the current one."""
    record = dict(content)
    if "data" not in record:
        # The first release kept the sizes of the data beside the tokenizer's fingerprint, and had no digests.
        sizes = dict(record["identity"])
        record["identity"] = {"tokenizer": sizes.pop("tokenizer")}
        record["data"] = [{"name": name, "size": size, "digest": None} for name, size in sizes.items()]
    if version < 3:
        record["progress"] = _upgrade_progress(record)
    return record | {"config": upgrade_resolved_config(record["config"])}


def _upgrade_progress(record: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the record's progress with the fields that version 3 added."""
    progress = dict(record["progress"])
    if progress.pop("began_in_first_release", False) or record["config"]["version"] == 1:
        progress["pinned_model_fields"] = _RETRANSLATED_MODEL_FIELDS
    # The position also counts the rows that drop_last skipped, so it can be ahead of the samples.
    progress["data_origin"] = max(0, progress["consumed_samples"] - progress["data_position"])
    data = record["config"]["data"]
    progress["consumed_tokens"] = (
        progress["consumed_samples"] * data["seq_length"] if data["kind"] == "indexed" else 0
    )
    progress["blends"] = _blends(record, progress["data_origin"])
    return progress


def _blends(record: Mapping[str, Any], origin: int) -> list[dict[str, Any]]:
    """Returns the phases of a pretraining run. It had one set of weights, and a new shuffle for each extension."""
    data, files, requests = record["config"]["data"], record["data"], record["progress"]["sample_requests"]
    if data["kind"] != "indexed":
        return []
    if data["weights"]:
        weights = [weight for weight in data["weights"] if weight]
    else:
        weights = [float(recorded_count(file["size"])) for file in files]
    if len(weights) != len(files):
        return []
    starts = itertools.accumulate(requests, initial=origin)
    return [
        {"start": start, "files": files, "weights": weights, "request": request, "seed_number": number}
        for number, (start, request) in enumerate(zip(starts, requests, strict=False))
    ]


def recorded_count(size: str) -> int:
    """Returns the number that starts a recorded size, such as "6,561 tokens", or 0 if none does."""
    number = size.partition(" ")[0].replace(",", "")
    return int(number) if number.isdecimal() else 0
