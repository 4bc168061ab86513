"""The cache of tokenized examples: built once, never stale, and read without being held in memory."""

import os
import pickle
import time

import numpy as np
import pytest

from megalith.indexed_data import DataError, cached_records

ROWS = [[np.arange(3), np.array([], int)], [np.array([-7, 2**31 - 1])], []]


@pytest.fixture
def get(tmp_path, monkeypatch):
    """get() returns the records of a file, and counts in `get.builds` how often they were built."""
    monkeypatch.setattr("megalith.indexed_data.indexed.records._SMALLEST_CACHED", 4)
    (tmp_path / "rows.txt").write_text("some rows")

    def build(writer):
        get.builds += 1
        for rows in ROWS:
            writer.add(*rows)
        return {"text": (tmp_path / "rows.txt").read_text()}

    def get(key="key", folder=tmp_path / "cache"):
        return cached_records(build, [tmp_path / "rows.txt"], lambda: key, folder)

    get.builds = 0
    return get


@pytest.mark.parametrize("text", ["a", "enough for the disk"])
def test_records_come_back_whole_also_after_pickling(get, tmp_path, text):
    (tmp_path / "rows.txt").write_text(text)
    records = pickle.loads(pickle.dumps(get()))
    assert [[row.tolist() for row in record] for record in records] == [
        [row.tolist() for row in r] for r in ROWS
    ]
    assert (records.facts, (tmp_path / "cache").exists()) == ({"text": text}, len(text) > 1)


def test_only_other_content_other_settings_or_damage_build_again(get, tmp_path):
    get(), get()
    assert get.builds == 1
    file = tmp_path / "rows.txt"
    times = file.stat().st_atime_ns, file.stat().st_mtime_ns
    file.write_text("same size")
    os.utime(file, ns=times)
    assert (get().facts, get("other").facts, get.builds) == ({"text": "same size"}, {"text": "same size"}, 3)
    for values in tmp_path.glob("cache/*/values.bin"):
        os.truncate(values, 8)
    assert (get()[1][0].tolist(), get.builds) == ([-7, 2**31 - 1], 4)


def test_unused_entries_go_and_other_files_stay(get, tmp_path):
    held = get()
    (tmp_path / "cache" / "examples-of-mine.txt").write_text("notes")
    for path in (tmp_path / "cache").iterdir():
        os.utime(path, (time.time() - 8 * 24 * 3600,) * 2)
    get("other")
    assert (
        len([*tmp_path.glob("cache/*/values.bin")]) == 1
        and (tmp_path / "cache/examples-of-mine.txt").exists()
    )
    assert held[0][0].tolist() == [0, 1, 2]


def test_a_folder_that_cannot_be_written_is_named(get, tmp_path):
    with pytest.raises(DataError, match=r"cannot be kept in .*rows\.txt/cache.*data\.cache_dir"):
        get(folder=tmp_path / "rows.txt" / "cache")
