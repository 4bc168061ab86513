"""Writes the same rows in each format that users bring, as the usual tools write them."""

import csv
import json

import numpy as np
import pyarrow
import pyarrow.parquet


def write_csv(path, rows, spell=json.dumps, delimiter=","):
    """`spell` makes a text of each list or dict."""
    names = list(dict.fromkeys(key for row in rows for key in row))
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, names, delimiter=delimiter)
        writer.writeheader()
        writer.writerows(
            {k: spell(v) if isinstance(v, list | dict) else v for k, v in row.items()} for row in rows
        )
    return path


def write_parquet(path, rows, features=None):
    """`features` are as Hugging Face's `datasets` stores them."""
    names = dict.fromkeys(key for row in rows for key in row)
    table = pyarrow.table({name: [row.get(name) for row in rows] for name in names})
    metadata = features and {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(table.replace_schema_metadata(metadata), path)
    return path


def as_numpy_prints(value):
    """As pandas saves a cell that it has read from Parquet, where every list is an array."""

    def arrays(item):
        if isinstance(item, list):
            array = np.empty(len(item), object)
            for place, inner in enumerate(item):
                array[place] = arrays(inner)
            return array
        return {key: arrays(inner) for key, inner in item.items()} if isinstance(item, dict) else item

    return str(arrays(value))


def every_format(folder, rows):
    """Returns a file of these rows for each format."""
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (folder / "rows.json").write_text(json.dumps(rows, indent=1))
    return [
        folder / "rows.jsonl",
        folder / "rows.json",
        write_csv(folder / "json.csv", rows),
        write_csv(folder / "python.tsv", rows, repr, "\t"),
        write_csv(folder / "numpy.csv", rows, as_numpy_prints, ";"),
        write_parquet(folder / "rows.parquet", rows),
    ]
