import json
import math
from collections import Counter

import pytest

from megalith.indexed_data import Hdf5Samples, IndexedDataset
from tests.indexed_data.samples import DOCUMENTS, SENTENCES, VOCAB_FILE, as_lists, everything, write
from tests.support import FIXTURES, golden, megalith

SHARDS = FIXTURES / "hdf5"
EXPECTED = golden("indexed/expected.json")
ROWS = [row for shard in golden("hdf5_expected.json")["shards"].values() for row in shard]
TOKENIZER = ["--tokenizer-type", "BertWordPieceLowerCase", "--vocab-file", VOCAB_FILE]


def inspect(*arguments):
    return json.loads(megalith("data", "inspect", *arguments, "--json").stdout)


def entropy(ids):
    return -sum(count / len(ids) * math.log(count / len(ids)) for count in Counter(ids).values())


def test_inspect_describes_an_indexed_dataset():
    sequences = EXPECTED["wordpiece_text_sentence"]["sequences"]
    ids = [token for sequence in sequences for token in sequence]
    facts = inspect(SENTENCES, "--samples", 2)
    assert facts["unigram_entropy"] == pytest.approx(entropy(ids))
    assert (facts["documents"], facts["sequences"], facts["tokens"]) == (24, 118, len(ids))
    assert (facts["level"], facts["largest_id"], facts["samples"]) == ("sentence", max(ids), sequences[:2])
    assert inspect(DOCUMENTS)["level"] == "document"


def test_inspect_describes_the_text_behind_hdf5_shards():
    ids = [token for row in ROWS for token in row["output_ids"] if token not in (0, 101, 102)]
    facts = inspect(SHARDS, "--samples", 1)
    assert facts["unigram_entropy"] == pytest.approx(entropy(ids))
    assert (facts["shards"], facts["rows"], facts["seq_length"]) == (2, 11, 48)
    assert facts["samples"] == [[token for token in ROWS[0]["input_ids"] if token]]


def test_inspect_prints_a_table_and_decoded_samples():
    output = megalith("data", "inspect", SENTENCES, "--tokenizer", VOCAB_FILE).stdout
    assert "sequences             118\n" in output
    assert "[0] our neighbour misplaced a" in output
    assert "token id 5122" in megalith("data", "inspect", DOCUMENTS, "--tokenizer", VOCAB_FILE).stderr


def test_inspect_copes_with_an_empty_dataset(tmp_path):
    write(tmp_path / "empty", [])
    assert "tokens                0\n" in megalith("data", "inspect", tmp_path / "empty").stdout


@pytest.mark.parametrize(
    ("path", "largest"), [(DOCUMENTS, 50256), (SHARDS, max(max(r["output_ids"]) for r in ROWS))]
)
def test_verify_checks_ids_against_the_vocabulary(path, largest):
    assert "add --vocab-size" in megalith("data", "verify", path).stdout
    assert "is sound" in megalith("data", "verify", path, "--vocab-size", largest + 1).stdout
    result = megalith("data", "verify", path, "--vocab-size", largest)
    assert result.exit_code == 2
    assert f"has the token id {largest}" in result.stderr
    assert "only 70 tokens" in megalith("data", "verify", path, "--tokenizer", VOCAB_FILE).stderr
    assert "not both" in megalith("data", "verify", path, "--tokenizer", VOCAB_FILE, "--vocab-size", 5).stderr


def test_verify_reads_all_of_a_large_file(tmp_path):
    write(tmp_path / "large", [[bytearray(5_000_000)], [[0, 9]]], dtype="uint8")
    assert (
        "sequence 1, position 1" in megalith("data", "verify", tmp_path / "large", "--vocab-size", 9).stderr
    )


def test_merge_joins_both_formats_and_never_overwrites_an_input(tmp_path):
    names = ["lazy_text_sentence", "empty_entries"]
    megalith("data", "merge", *(FIXTURES / "indexed" / n for n in names), "--output-prefix", tmp_path / "all")
    merged = IndexedDataset(tmp_path / "all")
    assert [sequence.tolist() for sequence in merged] == [s for n in names for s in EXPECTED[n]["sequences"]]
    assert merged.document_index.tolist() == EXPECTED[names[0]]["doc_idx"] + [19, 19, 21, 26]
    result = megalith("data", "merge", tmp_path / "all", SENTENCES, "--output-prefix", tmp_path / "all")
    assert "one of the datasets to merge" in result.stderr


def test_each_option_of_to_hdf5_shapes_the_shards(tmp_path):
    def convert(*options):
        folder = tmp_path / "-".join(["shards", *map(str, options)])
        arguments = [SENTENCES, "--output", folder, *TOKENIZER, "--seq-length", 64, "--short-seq-prob", 0]
        assert megalith("data", "to-hdf5", *arguments, *options).exit_code == 0
        return Hdf5Samples(folder, vocab_size=70)

    def most_masks(samples):
        return (everything(samples)["labels"] >= 0).sum(axis=1).max()

    plain = convert()
    assert (plain.seq_length, most_masks(plain)) == (64, 9)
    assert most_masks(convert("--max-predictions", 3)) == 3
    assert most_masks(convert("--masked-lm-prob", 0.5)) == 30
    assert len(convert("--short-seq-prob", 1)) > len(plain)
    assert convert("--rows-per-shard", 20).shard_sizes == [20, len(plain) - 20]
    assert as_lists(everything(convert("--seed", 1))) != as_lists(everything(plain))
    assert len({tuple(row) for row in everything(convert("--passes", 2))["tokens"]}) == 2 * len(plain)
