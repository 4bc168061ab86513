"""Writes texts' vectors as JSON Lines, as a NumPy array or as Parquet, a chunk at a time."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

import numpy as np

from megalith.train.tasks.retrieval.scoring import as_json_number

KEY = "embedding"


def write_vectors(
    file: IO[bytes], suffix: str, texts: Sequence[str], chunks: Iterable[np.ndarray], width: int
) -> None:
    """Writes the format that the file name's suffix stands for. `chunks` gives [some texts, width] in float32."""
    if suffix == ".npy":
        header = {"descr": "<f4", "fortran_order": False, "shape": (len(texts), width)}
        np.lib.format.write_array_header_1_0(file, header)
        for vectors in chunks:
            file.write(vectors.astype("<f4", copy=False).tobytes())
    elif suffix == ".parquet":
        _write_parquet(file, _with_texts(texts, chunks), width)
    else:
        for own, vectors in _with_texts(texts, chunks):
            for text, vector in zip(own, vectors, strict=True):
                file.write(f'{{"input": {json.dumps(text)}, "{KEY}": {as_json(vector)}}}\n'.encode())


def as_json(vector: np.ndarray) -> str:
    """Returns a vector as a JSON list. Nine digits give every float32 back, and take a third of the time of all."""
    if not np.isfinite(vector).all():
        return json.dumps(list(map(as_json_number, vector)))
    return "[" + ("%.9g, " * len(vector) % tuple(vector.tolist()))[:-2] + "]"


def _with_texts(
    texts: Sequence[str], chunks: Iterable[np.ndarray]
) -> Iterator[tuple[Sequence[str], np.ndarray]]:
    """Yields each chunk of vectors with the texts that it belongs to."""
    start = 0
    for vectors in chunks:
        yield texts[start : (start := start + len(vectors))], vectors


def _write_parquet(file: IO[bytes], chunks: Iterable[tuple[Sequence[str], np.ndarray]], width: int) -> None:
    """Writes a Parquet table of each text and its fp32 vector, a chunk at a time."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema([("input", pa.large_string()), (KEY, pa.list_(pa.float32(), width))])
    with pq.ParquetWriter(file, schema, use_dictionary=False) as writer:
        for texts, vectors in chunks:
            columns = [
                pa.array(texts, pa.large_string()),
                pa.FixedSizeListArray.from_arrays(vectors.ravel(), width),
            ]
            writer.write_table(pa.table(columns, schema=schema))
