import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import BertWordPieceTokenizer
from torch.utils.data import DataLoader

from megalith.indexed_data import DataError, PairSamples, read_lines, read_pairs
from tests.indexed_data.samples import VOCAB_FILE, as_lists, everything
from tests.support import FIXTURES, golden

line_strategy = st.text(st.sampled_from("a é中;\t\v\f\x1c\x85\u2028\u2029"), max_size=4)


def pairs(sources, targets, **options):
    defaults = {
        "encode": lambda texts: [[ord(letter) for letter in text] for text in texts],
        "vocab_size": 128,
        "pad_id": 0,
        "eos_id": 3,
        "start_id": 2,
        "source_bos_id": 1,
        "source_eos": True,
        "max_source_length": 4,
        "max_target_length": 3,
    }
    return PairSamples(sources, targets, **defaults | options)


@given(
    lines=st.lists(line_strategy, max_size=5),
    ending=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    last_ending=st.booleans(),
)
def test_lines_survive_any_way_of_saving(lines, ending, encoding, last_ending, tmp_path_factory):
    text = "".join(line + ending for line in lines)
    if not last_ending and lines and lines[-1]:
        text = text.removesuffix(ending)
    path = tmp_path_factory.mktemp("lines") / "file"
    path.write_bytes(text.encode(encoding))
    assert read_lines(path) == lines


def test_a_pair_of_blank_lines_keeps_its_place(tmp_path):
    (tmp_path / "src").write_text("\nb\n \n")
    (tmp_path / "tgt").write_text("a\n\n\n")
    assert read_pairs(tmp_path / "src", tmp_path / "tgt") == (["", "b", " "], ["a", "", ""])


def test_carriage_returns_end_the_lines_of_a_file_without_line_feeds(tmp_path):
    (tmp_path / "src").write_bytes(b"a\r\rb\r")
    assert read_lines(tmp_path / "src") == ["a", "", "b"]


def test_a_dash_is_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"a\rb\n\nc")))
    assert read_lines("-") == ["a\rb", "", "c"]


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        (b"a\nb\nc\n", b"a\n", r"src has 3 lines and \S*tgt has 1, so \S*src has no partner from line 2"),
        (b"a\n", b"a\n\n", "tgt has no partner from line 2. Remove the blank lines"),
        (b"a\nb\n", b"\xef\xbb\xbfa\ncaf\xe9\n", "tgt, line 2: the byte 0xe9"),
        (b"abc\0\n", b"a\n", "src, line 1: a zero byte"),
        (b"", b"", "are empty"),
        (b"a\n", None, "tgt cannot be read"),
    ],
)
def test_bad_files_are_named(source, target, message, tmp_path):
    (tmp_path / "src").write_bytes(source)
    if target is not None:
        (tmp_path / "tgt").write_bytes(target)
    with pytest.raises(DataError, match=message):
        read_pairs(tmp_path / "src", tmp_path / "tgt")


# The last case has long rows, which NeMo cuts from the left; we keep their start.
@pytest.mark.parametrize("case", golden("seq2seq.json")["cases"][:3])
def test_batches_are_nemos(case):
    tokenizer = BertWordPieceTokenizer(str(VOCAB_FILE))
    start_id = 0 if case["replace_bos_with_pad"] else 2
    samples = pairs(
        *read_pairs(FIXTURES / "text" / "pairs.src", FIXTURES / "text" / "pairs.tgt"),
        encode=lambda texts: [row.ids for row in tokenizer.encode_batch(texts, add_special_tokens=False)],
        start_id=start_id,
        source_bos_id=start_id if case["add_bos_to_input"] else None,
        source_eos=case["add_eos_to_input"],
        max_source_length=case["max_src_seq_length"],
        max_target_length=case["max_tgt_seq_length"],
    )
    expected = case["batch"]
    assert as_lists(everything(samples)) == {
        "tokens": expected["text_enc"],
        "lengths": [len(np.trim_zeros(row, "b")) for row in expected["text_enc"]],
        "decoder_tokens": expected["text_dec"],
        "labels": np.where(expected["loss_mask"], expected["labels"], -1).tolist(),
    }


@pytest.mark.parametrize(("cut", "kept"), [("right", [97, 98]), ("left", [99, 100])])
def test_long_texts_keep_their_special_tokens(cut, kept):
    samples = pairs(["abcd", " ab ", "abc"], ["abcd", "ab", ""], cut=cut)
    assert (samples.num_cut_sources, samples.num_cut_targets) == (2, 1)
    assert as_lists(samples.batch(np.array([0]))) == {
        "tokens": [[1, *kept, 3]],
        "lengths": [4],
        "decoder_tokens": [[2, *kept]],
        "labels": [[*kept, 3]],
    }


def test_a_loaders_worker_pads_rows_of_unequal_length():
    samples = pairs(["a", "abc"], ["ab", ""])
    (batch,) = DataLoader(samples, batch_size=2, num_workers=1)
    assert as_lists(batch) == as_lists(everything(samples))


def test_empty_texts_still_give_a_row_no_wider_than_needed():
    samples = pairs(["", "abc"], ["", "a"], source_bos_id=None, source_eos=False)
    assert samples.source_lengths.tolist() == [1, 3]
    expected = {"tokens": [[3]], "lengths": [1], "decoder_tokens": [[2]], "labels": [[3]]}
    assert as_lists(samples.batch(np.array([0]))) == expected


@pytest.mark.parametrize(
    ("targets", "options", "message"),
    [
        (["a", "é"], {"name": "dev"}, "dev: target line 2 has the token id 233"),
        (["a"], {}, "do not pair up"),
        (["a", "b"], {"max_source_length": 2}, "`max_source_length` is 2; it must be at least 3"),
        (["a", "b"], {"cut": "middle"}, "right or left"),
        (["a", "b"], {"start_id": 128}, "special token id 128"),
    ],
)
def test_bad_pairs_are_refused(targets, options, message):
    with pytest.raises(DataError, match=message):
        pairs(["a", "b"], targets, **options)
