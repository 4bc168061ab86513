"""Files of preferences, in TRL's forms and Aligner's, give the same tokens; and bad pairs are counted or refused."""

import logging
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megalith.models import GptConfig
from megalith.tokenize import load_tokenizer
from megalith.train import TrainError
from megalith.train.tasks.preference.objective import AnswerEncoder
from megalith.train.tasks.shared.preferences.pairs import read_pairs
from megalith.train.tasks.shared.preferences.settings import ComparisonFormat
from megalith.train.tasks.shared.preferences.table import Comparison
from megalith.train.tasks.shared.showing import marked
from tests.formats import every_format
from tests.support import megalith
from tests.train.labelled import write_lines
from tests.train.preferences import PAIRS, answer, settings, user, write_base

MODEL = GptConfig(num_layers=1, hidden_size=8, num_heads=2, max_positions=200, vocab_size=260)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_base(tmp_path_factory.mktemp("pairs"))


@pytest.fixture(scope="module")
def tokenizer(folder):
    return load_tokenizer(folder / "base")


@pytest.fixture
def read(tokenizer, tmp_path):
    """Returns each pair of some rows, or of a file, as two texts with their answers marked."""

    def texts(rows, **form):
        file = write_lines(tmp_path / "pairs.jsonl", rows) if isinstance(rows, list) else rows
        encoder = AnswerEncoder(tokenizer, MODEL, ComparisonFormat(**form), datetime.now())
        pairs = read_pairs(str(file), encoder, is_training=True)
        return [
            [marked(tokenizer, ids.tolist(), marks) for ids, marks in pairs[n]] for n in range(len(pairs))
        ]

    return texts


ASKED = "<|start|>user\nQ\n\nC<|end|>\n<|start|>assistant\n"
QUESTION = user("Q\n\nC")
CHATS = {
    "texts": {"prompt": "Q\n\nC", "chosen": "A", "rejected": "B"},
    "alpaca": {"instruction": "Q", "input": "C", "output": "A", "chosen": "A", "rejected": "B"},
    "messages": {"prompt": [QUESTION], "chosen": [answer("A")], "rejected": [answer("B")]},
    "implicit": {"chosen": [QUESTION, answer("A")], "rejected": [QUESTION, answer("B")]},
    "repeated": {"prompt": "Q\n\nC", "chosen": [QUESTION, answer("A")], "rejected": [QUESTION, answer("B")]},
    "aligner": {"prompt": [QUESTION], "chosen_response": answer("A"), "rejected_response": answer("B")},
    "sharegpt": {
        "conversations": [{"from": "human", "value": "Q\n\nC"}],
        "chosen": {"from": "gpt", "value": "A"},
        "rejected": {"from": "gpt", "value": "B"},
    },
}


@pytest.mark.parametrize("name", CHATS)
def test_each_form_of_a_chat_in_each_format_gives_the_same_tokens(read, tmp_path, name):
    for file in every_format(tmp_path, [CHATS[name]] * 2):
        assert read(file) == [[f"{ASKED}⟦A<|end|>⟧", f"{ASKED}⟦B<|end|>⟧"]] * 2, file


def test_earlier_answers_and_the_system_message_belong_to_the_prompt(read):
    earlier = [user("hi"), answer("ho"), QUESTION]
    row = {"system": "S", "chosen": [*earlier, answer("A")], "rejected": [*earlier, answer("B")]}
    start = "<|start|>system\nS<|end|>\n<|start|>user\nhi<|end|>\n<|start|>assistant\nho<|end|>\n"
    assert read([row])[0][1] == f"{start}{ASKED}⟦B<|end|>⟧"


def test_plain_texts_are_joined_as_they_are(read):
    expected = [["It is⟦ blue</s>⟧", "It is⟦ green</s>⟧"]]
    explicit = {"prompt": "It is", "chosen": " blue", "rejected": " green"}
    assert read([explicit], plain_text=True) == expected
    assert read([{"chosen": "It is blue", "rejected": "It is green"}]) == expected
    assert read([{"text": "It is blue"}, {"text": "It is green"}]) == expected
    assert read([explicit | {"chosen": " blue</s>"}], plain_text=True, allow_special=True) == expected
    assert read([explicit], plain_text=True, add_eos=False) == [["It is⟦ blue⟧", "It is⟦ green⟧"]]
    named = {"q": "It is", "good": " blue", "bad": " green"}
    assert (
        read([named], plain_text=True, columns={"prompt": "q", "chosen": "good", "rejected": "bad"})
        == expected
    )


def test_dpo_refuses_an_answer_whose_first_token_nothing_comes_before(read):
    with pytest.raises(TrainError, match=r"line 1: no prompt comes before the answers\. Add one"):
        read([{"chosen": "yes", "rejected": "no"}], plain_text=True)


def test_cutting_keeps_one_prompt_for_both_answers(read):
    rows = [
        {"prompt": "abcdefgh", "chosen": "1234", "rejected": "5"},
        {"prompt": "a", "chosen": "1", "rejected": "5"},
    ]
    plain = {"plain_text": True, "add_eos": False}
    assert read(rows, **plain, max_length=10)[0] == ["abcdefgh⟦12⟧", "abcdefgh⟦5⟧"]
    assert read(rows, **plain, max_length=8)[0] == ["abgh⟦1234⟧", "abgh⟦5⟧"]
    assert read(rows, **plain, max_length=10, cut="left")[0] == ["cdefgh⟦1234⟧", "cdefgh⟦5⟧"]
    assert read(rows, **plain, max_length=10, cut="drop") == [["a⟦1⟧", "a⟦5⟧"]]


TEXTS = st.text("ab", min_size=1, max_size=12)


@given(TEXTS, TEXTS, TEXTS, st.integers(4, 16), st.sampled_from(["right", "left"]))
def test_any_cut_leaves_a_common_prompt_and_the_start_of_each_answer(
    tokenizer, prompt, one, other, length, side
):
    encoder = AnswerEncoder(tokenizer, MODEL, ComparisonFormat(max_length=length, cut=side), datetime.now())
    ((row, whole),) = encoder.encode([Comparison("here", prompt, [one, other])])
    cut = encoder.fit(row, whole)
    assert cut[0].ids[cut[0].marks == 0].tolist() == cut[1].ids[cut[1].marks == 0].tolist() != []
    for before, after in zip(whole, cut, strict=True):
        kept = after.ids[after.marks == 1].tolist()
        assert (
            len(after.ids) <= length and kept and kept == before.ids[before.marks == 1].tolist()[: len(kept)]
        )


def test_pairs_that_teach_nothing_are_counted_with_their_rows(read, caplog):
    good = {"prompt": "Q", "chosen": "A", "rejected": "B"}
    late = good | {"chosen": "x" * 40 + "A", "rejected": "x" * 40 + "B"}
    with caplog.at_level(logging.WARNING):
        assert (
            len(read([good, good | {"rejected": "A"}, late, good | {"rejected": " "}, good], max_length=30))
            == 2
        )
    for reason, line in (
        ("the same tokens", 2),
        ("30 tokens makes the two answers equal", 3),
        ("is empty", 4),
    ):
        assert any(
            f"{reason}: " in text and text.endswith(f"pairs.jsonl, line {line}.") for text in caplog.messages
        )
    with pytest.raises(TrainError, match=r"2 of the 3 pairs .*line 1, line 3\. Raise `data.max_length`"):
        read([late, good, late], max_length=30)


BAD_ROWS = {
    "needs the column\\(s\\) 'rejected'": [{"prompt": "Q", "chosen": "A"}],
    "line 2: 'rejected' is missing": [CHATS["texts"], CHATS["texts"] | {"rejected": None}],
    "line 1: the prompt is empty": [CHATS["texts"] | {"prompt": ""}],
    "line 1: no prompt comes .*columns.prompt": [{"post": "Q", "chosen": "yes", "rejected": "no"}],
    "line 1: no question comes before": [{"chosen": [answer("A")], "rejected": [answer("B")]}],
    "line 1: the two answers follow different": [CHATS["implicit"] | {"rejected": [user("R"), answer("B")]}],
    "line 1: an answer does not end with": [CHATS["implicit"] | {"rejected": [QUESTION]}],
    "line 1: .* seems to be formatted": [CHATS["texts"] | {"prompt": "<extra_id_0>System\n"}],
    "line 1: .*'system' would not reach": [{"system": "S", "chosen": "a b", "rejected": "a c"}],
    "line 3: the next row does not start": [{"text": "a b"}, {"text": "a c"}, {"text": "a d"}],
    "line 1: the column 'image'": [CHATS["texts"] | {"image": "cat.png"}],
}


@pytest.mark.parametrize("message", BAD_ROWS)
def test_a_bad_row_is_refused_by_its_place(read, message):
    with pytest.raises(TrainError, match=message):
        read(BAD_ROWS[message])


def test_check_counts_the_pairs_and_data_batch_shows_them(folder, tmp_path):
    file = write_lines(tmp_path / "pairs.jsonl", [*PAIRS, PAIRS[0] | {"rejected": PAIRS[0]["chosen"]}])
    words = settings(folder, tmp_path / "run", f"data.train.files={file}")
    checked = megalith("check", *words)
    assert "11 pairs, of which 1 are left out" in checked.stdout and "line 11" in checked.stderr
    assert "⟦so no" in megalith("data", "batch", *words, "--step", "1").stdout
    for ignored in ("data.gamma=1", "data.add_eos=false", "model.z_loss=0.1", "data.validation.metrics=[f1]"):
        refused = megalith("check", *words, ignored)
        assert refused.exit_code == 2 and ignored.partition("=")[0] in refused.stderr
