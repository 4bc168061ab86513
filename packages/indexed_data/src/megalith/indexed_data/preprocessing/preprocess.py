"""Turns text files into indexed datasets, on several processes and machines."""

import contextlib
import logging
import uuid
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megalith.indexed_data.duplicates.repeats import Repeats
from megalith.indexed_data.errors import DataError
from megalith.indexed_data.indexed.tokenizer_record import TokenizerRecord
from megalith.indexed_data.indexed.writer import IndexedDatasetWriter, output_path
from megalith.indexed_data.paths import StrPath
from megalith.indexed_data.preprocessing.encoding import EncodeBatch, Encoder
from megalith.indexed_data.preprocessing.markers import MarkerCheck
from megalith.indexed_data.preprocessing.parts import (
    Parts,
    clear_drafts,
    clear_parts,
    make_groups,
    read_arrays,
    read_notes,
)
from megalith.indexed_data.preprocessing.ranks import Ranks
from megalith.indexed_data.preprocessing.share import Share
from megalith.indexed_data.reading.corpus import Progress, key_list
from megalith.indexed_data.reading.input_files import find_inputs

logger = logging.getLogger(__name__)


class WrittenDataset(NamedTuple):
    """The prefix of a dataset that `preprocess` wrote, and how many documents, sequences and tokens it has."""

    prefix: Path
    documents: int
    sequences: int
    tokens: int


def preprocess(
    inputs: StrPath | Iterable[StrPath],
    output_prefix: StrPath,
    encode_batch: EncodeBatch,
    *,
    vocab_size: int,
    json_keys: Sequence[str] = ("text",),
    input_format: str = "auto",
    eod_id: int | None = None,
    split_sentences: Callable[[str], list[str]] | None = None,
    tokenizer_record: TokenizerRecord | None = None,
    markers: Collection[str] = (),
    dedup: bool = False,
    workers: int = 1,
    rank: int = 0,
    ranks: int = 1,
    resume_key: str | None = None,
    progress: Progress | None = None,
) -> list[WrittenDataset]:
    """Writes `<output_prefix>_<key>_document` for each key, or `..._sentence` with `split_sentences`.

    Inputs are read as by `read_documents`, but a list of sentences gives a sequence for each, as it is. `eod_id` ends
    each document. Sentences and documents that give no tokens are dropped. The bytes do not depend on `workers`; with
    more than one, the callables must be picklable and the calling script needs an `if __name__ == "__main__"` guard.

    If `encode_batch` has an `encode_parts` method, as a tokenizer's `bulk_encoder` does, a split document keeps the
    white space between its sentences, and the sentences of a list get a space between them.

    `markers` are spellings of special tokens, given when the user has not said whether the text means those tokens.
    A file that is full of them is refused. `dedup` keeps only the first of documents whose texts are equal.

    Several processes, each with its own `rank` among `ranks`, can share the work if they share the output's folder. All
    of them must call this, and they write the bytes that one would.

    The finished parts are kept in `<output_prefix>.parts` until the end. `resume_key` is any text that identifies the
    two callables. With it, a later call goes on from the parts that a failed or killed one has left.
    """
    if workers < 1:
        raise DataError(f"The number of workers is {workers}; it must be at least 1.")
    keys, files = key_list(json_keys), find_inputs(inputs)
    level = "sentence" if split_sentences else "document"
    prefixes = [output_path(f"{output_prefix}_{key}_{level}") for key in keys]
    has_pipe = any(file.version is None for file in files)
    if has_pipe and ranks > 1:
        raise DataError("Several ranks cannot share a pipe. Name files as the input, or add --alone.")
    can_resume = resume_key is not None and not has_pipe
    settings = repr((resume_key, keys, input_format, eod_id, level, tokenizer_record, sorted(markers), dedup))
    folder = Path(f"{output_prefix}.parts").expanduser().absolute()
    team = Ranks(folder / "ranks", rank, ranks)
    encoder = Encoder(encode_batch, split_sentences, eod_id, list(markers), with_hashes=dedup)

    def join_parts() -> list[tuple[int, int, int]]:
        """Joins all ranks' parts into the datasets, and returns each one's documents, sequences and tokens."""
        clear_drafts(folder)  # One may be as large as the dataset.
        parts = Parts(folder)
        if not all(found := [parts.of(group) for group in groups]):
            raise DataError(f"{folder} lacks a part that was finished. Run the same command again.")
        paths = [path for own in found for path in own or ()]
        writers = [
            IndexedDatasetWriter(p, vocab_size=vocab_size, tokenizer_record=tokenizer_record, drafts=folder)
            for p in prefixes
        ]
        _write_datasets(paths, dict(zip(keys, writers, strict=True)), dedup)
        return [(writer.num_documents, writer.num_sequences, writer.num_tokens) for writer in writers]

    with (
        _cleared(folder, can_resume) if rank == 0 else contextlib.nullcontext(),
        team.joined(f"{settings} {files}"),
    ):
        # Parts of another call must not be taken for this one's, unless it is known to be the same work.
        groups = make_groups(
            files, settings + ("" if can_resume else team.together(lambda: uuid.uuid4().hex)[0])
        )
        share = Share(groups, Parts(folder), rank, ranks)
        team.together(lambda: share.encode(encoder, keys, input_format, workers, progress))
        sizes = team.together(join_parts if rank == 0 else list)[0]
    return [WrittenDataset(prefix, *size) for prefix, size in zip(prefixes, sizes, strict=True)]


@contextlib.contextmanager
def _cleared(folder: Path, can_resume: bool) -> Iterator[None]:
    """Deletes the parts after the block, unless it has failed and a later call can go on from them."""
    is_done = False
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
        is_done = True
    finally:
        if is_done or not can_resume:
            clear_parts(folder)
        with contextlib.suppress(OSError):
            folder.rmdir()


def _write_datasets(parts: Sequence[Path], writers: dict[str, IndexedDatasetWriter], dedup: bool) -> None:
    """Joins the parts into a dataset for each key. Either all of them appear, or none."""
    dropped, check = Counter[int](), MarkerCheck()
    for column, file, count, markers in read_notes(parts):
        dropped[column] += count
        check.add(file, column, markers)
    with contextlib.ExitStack() as stack:
        for column, (key, writer) in enumerate(writers.items()):
            stack.enter_context(writer)
            repeats = _find_repeats(parts, column) if dedup else None
            documents = 0
            for tokens, lengths, counts in read_arrays(
                parts, column, "tokens", "lengths", "sequences_per_document"
            ):
                documents += len(counts)
                if repeats:
                    is_repeat = repeats.among(documents - len(counts), documents)
                    tokens, lengths, counts = _without(is_repeat, tokens, lengths, counts)
                writer.add_documents(tokens, lengths, counts)
            if not documents:
                raise DataError(
                    f"No document of the input has any {key!r} to encode, so nothing was written."
                )
            if dropped[column]:
                logger.warning("Left out %d document(s) whose %r gives no tokens.", dropped[column], key)
            if repeats:
                logger.info(
                    f"Left out {repeats.total:,} duplicates among the {documents:,} documents of {key!r} "
                    f"({repeats.total / documents:.1%})."
                )


def _without(
    is_dropped: np.ndarray, tokens: np.ndarray, lengths: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the writer's three arrays without some documents. Copying runs of tokens is faster than masking them."""
    is_kept = np.repeat(~is_dropped, counts)
    edges = np.flatnonzero(np.diff(is_kept, prepend=False, append=False))
    runs = np.append(0, np.cumsum(lengths, dtype=np.int64))[edges].reshape(-1, 2).tolist()
    kept = np.concatenate([tokens[:0], *(tokens[start:stop] for start, stop in runs)])
    return kept, lengths[is_kept], counts[~is_dropped]


def _find_repeats(parts: Sequence[Path], column: int) -> Repeats:
    """Finds the documents of a column whose text an earlier one has."""
    count = sum(len(counts) for (counts,) in read_arrays(parts, column, "sequences_per_document"))
    return Repeats((hashes for (hashes,) in read_arrays(parts, column, "hashes")), count, parts[0].parent)
