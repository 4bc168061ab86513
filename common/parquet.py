"""What a Parquet file means beyond its plain values."""

import json
from typing import Any


def without_filler(value: Any) -> Any:
    """Returns a cell as it was before it was saved.

    A column of objects has every key that any row has, and nulls where a row had none. A map is a list of tuples.
    """
    if isinstance(value, list) and value and isinstance(value[0], tuple):
        value = dict(value)
    if isinstance(value, dict):
        return {key: without_filler(item) for key, item in value.items() if item is not None}
    return [without_filler(item) for item in value] if isinstance(value, list) else value


def stored_class_names(schema: Any, column: str) -> list[str]:
    """Returns the names that Hugging Face's `datasets` stored for a column of class numbers, or lists of them."""
    try:
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][column]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return [str(name) for name in feature["names"]]
    except (TypeError, LookupError, ValueError, AttributeError, RecursionError):
        return []
