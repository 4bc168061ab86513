"""A conversation or a labelled row gives the same example in every format and spelling."""

import json

import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megalith.models import BertConfig
from megalith.tokenize import Chat, load_tokenizer
from megalith.train.tasks.chat.reader import ChatReader
from megalith.train.tasks.chat.settings import ChatFormat
from megalith.train.tasks.classification.processor import ClassificationProcessor
from megalith.train.tasks.labelled.input_format import InputFormat
from megalith.train.tasks.spans.processor import SpanProcessor
from megalith.train.tasks.tagging.processor import TaggingProcessor
from tests.formats import every_format
from tests.tokenize.test_chat import write_folder
from tests.tokenize.test_chat_parts import TEMPLATES, answer, call, tool, user

TEXT = st.text("ab ,;'\"\n\\[{é😀", max_size=6).map(lambda text: f"x{text}y")
WORD = st.text("ab,'\"\\[é😀", min_size=1, max_size=3)
TOOLS = [tool("tide", "When", port={"type": "string"}), tool("moor", "Where", berth={"type": "integer"})]
CALL = st.one_of(
    st.builds(call, st.just("tide"), port=TEXT), st.builds(call, st.just("moor"), berth=st.integers(0, 9))
)
ROUND = st.tuples(TEXT, st.none() | st.tuples(CALL, TEXT), TEXT)
CHAT = st.tuples(st.none() | TEXT, st.lists(ROUND, min_size=1, max_size=2))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("formats")


@pytest.fixture(scope="module")
def tokenizer(folder):
    return load_tokenizer(write_folder(folder / "tokenizer", TEMPLATES["calls"]))


def as_transformers(system, rounds, spell=lambda arguments: arguments):
    messages = [{"role": "system", "content": system}] * bool(system)
    for question, use, reply in rounds:
        messages.append(user(question))
        if use:
            function = use[0]["function"] | {"arguments": spell(use[0]["function"]["arguments"])}
            messages += [
                answer("", tool_calls=[use[0] | {"function": function}]),
                {"role": "tool", "content": use[1]},
            ]
        messages.append(answer(reply))
    return {"messages": messages} | ({"tools": TOOLS} if any(use for _, use, _ in rounds) else {})


def as_openai(system, rounds):
    return as_transformers(system, rounds, json.dumps)


def as_sharegpt(system, rounds):
    turns = []
    for question, use, reply in rounds:
        calls = [("function_call", json.dumps(use[0]["function"])), ("observation", use[1])] if use else []
        turns += [{"from": who, "value": text} for who, text in [("human", question), *calls, ("gpt", reply)]]
    tools = (
        {"tools": json.dumps([one["function"] for one in TOOLS])} if any(use for _, use, _ in rounds) else {}
    )
    return {"conversations": turns} | ({"system": system} if system else {}) | tools


def as_alpaca(system, rounds):
    *history, (question, reply) = ([question, reply] for question, _, reply in rounds)
    optional = {"history": history, "system": system}
    return {"instruction": question, "output": reply} | {
        key: value for key, value in optional.items() if value
    }


@settings(max_examples=8)
@given(chats=st.lists(CHAT, min_size=3, max_size=6))
def test_a_conversation_gives_the_same_tokens(folder, tokenizer, chats):
    reader = ChatReader(tokenizer, ChatFormat())
    without_calls = [
        (system, [(question, None, reply) for question, _, reply in rounds]) for system, rounds in chats
    ]
    for form, own in (
        (as_transformers, chats),
        (as_openai, chats),
        (as_sharegpt, chats),
        (as_alpaca, without_calls),
    ):
        rows = [as_transformers(*chat) for chat in own]
        expected = [Chat(tokenizer).text(row["messages"], tools=row.get("tools")).rstrip() for row in rows]
        files = every_format(folder, [form(*chat) for chat in own])
        if form is as_transformers:  # This is what `datasets` writes once it has had the rows.
            filled = pyarrow.parquet.read_table(files[-1]).to_pylist()
            files.append(folder / "filled.jsonl")
            files[-1].write_text("".join(json.dumps(row) + "\n" for row in filled))
        sets = [reader.read(str(file), 2000) for file in files]
        for one in sets:
            texts = [
                tokenizer.decode(one.samples.example(n).ids, skip_special=False) for n in range(len(rows))
            ]
            assert (texts, one.digest) == (expected, sets[0].digest), one.file


PROCESSORS = {"classification": ClassificationProcessor, "tagging": TaggingProcessor, "spans": SpanProcessor}
LABELLED = {
    "classification": st.fixed_dictionaries(
        {"text": TEXT, "label": st.integers(0, 2)}, optional={"text_pair": TEXT}
    ),
    "tagging": st.lists(st.tuples(WORD, st.sampled_from(["O", "B-X"])), min_size=1, max_size=3).map(
        lambda words: {"tokens": [word for word, _ in words], "tags": [tag for _, tag in words]}
    ),
    "spans": st.builds(
        lambda question, before, text, more: (
            {"question": question, "context": before + text, **more}
            | {"answers": {"text": [text], "answer_start": [len(before)]}}
        ),
        *(TEXT, TEXT, TEXT, st.fixed_dictionaries({}, optional={"is_impossible": st.booleans()})),
    ),
}


@pytest.mark.parametrize("kind", LABELLED)
@settings(max_examples=15)
@given(data=st.data())
def test_a_labelled_row_gives_the_same_example(folder, tokenizer, kind, data):
    rows = data.draw(st.lists(LABELLED[kind], min_size=2, max_size=4))
    is_paired = any("text_pair" in row for row in rows)

    def meant(row):
        if kind == "classification":
            return (row["text"], *[row.get("text_pair", "")] * is_paired), str(row["label"])
        if kind == "tagging":
            return tuple(row["tokens"]), tuple(row["tags"])
        answers = () if row.get("is_impossible") else tuple(zip(*row["answers"].values(), strict=True))
        return (row["question"], row["context"]), answers

    processor = PROCESSORS[kind](
        InputFormat(), tokenizer, BertConfig(num_layers=1, hidden_size=8, num_heads=2)
    )
    for file in every_format(folder, rows):
        assert [(one.texts, one.label) for one in processor.open(str(file)).examples] == [
            *map(meant, rows)
        ], file
