"""Every part of a conversation is printed and each answer is trained once, or the conversation is refused."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from megalith.tokenize import Chat, TokenizerError, load_tokenizer, with_plain_chat, with_special_tokens
from megalith.tokenize.chat import sandbox
from tests.tokenize.test_chat import OPEN, TURNS, write_folder

TOOL_LIST = "{% for tool in tools or [] %}{{ tool | tojson }}\n{% endfor %}"
CALLS = (
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }} {{ c.function.arguments | tojson }}</call>"
)
CALLS += "{% endfor %}"
WITH_CALLS = TOOL_LIST + TURNS.replace("{{ m.content }}", "{{ m.content }}" + CALLS)
# Each has a habit of a published template.
TEMPLATES = {
    "calls": WITH_CALLS,
    "arguments as text, and no content beside a call": WITH_CALLS.replace(
        "c.function.arguments | tojson", "'' + c.function.arguments"
    )
    .replace("{{ m.content }}", "{% if m.content is not none %}{{ m.content }}{% else %}")
    .replace("<|end|>", "{% endif %}<|end|>"),
    "arguments printed as they come": WITH_CALLS.replace("arguments | tojson", "arguments"),
    "reasoning in the last answer only": WITH_CALLS.replace(
        "{{ m.content }}",
        "{% if loop.last and m.role == 'assistant' %}<think>{{ m.thinking or m.content.rpartition('</think>')[0]"
        ".removeprefix('<think>') }}</think>{% endif %}{{ m.content.split('</think>')[-1] }}",
    ),
    "reasoning cut from every answer": WITH_CALLS.replace(
        "m.content", "m.content.split('</think>')[-1]"
    ).replace("assistant\n{% endif", "assistant\n<think>\n{% endif"),
    "known roles only": WITH_CALLS.replace(
        "in messages", "in messages if m.role in ['system', 'user', 'assistant', 'tool']"
    ),
    "system and tools beside a last question only": (
        "{% for m in messages if m.role != 'system' %}{% if m.role != 'assistant' %}[INST]{% if loop.last %}"
        + TOOL_LIST
        + "{{ messages[0].content if messages[0].role == 'system' }}{% endif %} {{ m.content }}[/INST]"
        "{% else %}{{ m.content }}" + CALLS + "</s>{% endif %}{% endfor %}"
    ),
    "ours": None,
}
REASONERS = ["reasoning in the last answer only", "reasoning cut from every answer", "ours"]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return load_tokenizer(write_folder(tmp_path_factory.mktemp("bytes")))


@pytest.fixture(scope="module")
def chats(tokenizer):
    return {
        name: Chat(tokenizer.with_chat_template(template) if template else with_plain_chat(tokenizer))
        for name, template in TEMPLATES.items()
    }


def user(text):
    return {"role": "user", "content": text}


def answer(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, description="", **properties):
    parameters = {"type": "object", "properties": properties}
    return {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": parameters},
    }


def conversation(kinds, first_role):
    """Each word is unique. Those that the model reads start with r, and those that it writes with w."""
    messages = [{"role": first_role, "content": "r_rules"}] * bool(first_role)
    for n, kind in enumerate(kinds):
        messages.append(user(f" r_question{n}\n"))
        if kind == "call":
            messages.append(answer(None, tool_calls=[call(f"w_name{n}", **{f"w_key{n}": f'w_value{n} "é"'})]))
            messages.append({"role": "tool", "content": f"r_result{n}"})
        inline = f"<think>w_why{n}</think>" * (kind == "inline")
        messages.append(
            answer(f"{inline}w_answer{n}", **({"reasoning": f"w_why{n}"} if kind == "field" else {}))
        )
    return messages, [tool("r_name", "r_purpose", r_parameter={"type": "string"})] * ("call" in kinds)


@pytest.mark.parametrize("name", TEMPLATES)
@given(data=st.data(), first_role=st.sampled_from([None, "system", "developer"]))
def test_every_part_is_read_and_every_answer_is_written_once(chats, name, data, first_role):
    kinds = ["plain", "call", "inline", *["field"] * (name in REASONERS)]
    messages, tools = conversation(
        data.draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=3)), first_role
    )
    examples = chats[name].examples(messages, tools=tools)
    written = [text[start:end] for text, answers, _ in examples for start, end in answers]
    assert sorted(re.findall(r"\b[rw]_\w+", " ".join(written))) == sorted(
        re.findall(r"\bw_\w+", json.dumps(messages))
    )
    assert all('"w_value' not in text or '\\"é\\""}' in text for text in written), "the arguments are no JSON"
    for text, answers, _ in examples:
        for start, end in answers:  # Each has the rules, the tools and its own question before it.
            number = re.search(r"w_\D+(\d)", text[start:end])[1]
            needed = re.findall(r"r_(?:rules|name|purpose|parameter)", json.dumps([messages, tools]))
            assert all(word in text[:start] for word in [*needed, f"r_question{number}"])
    assert examples[-1].text[slice(*examples[-1].answers[-1])].endswith(messages[-1]["content"][-9:])


@pytest.mark.parametrize(
    "name", ["reasoning in the last answer only", "system and tools beside a last question only"]
)
def test_an_answer_with_a_text_of_its_own_follows_transformers_prompt(tmp_path, name):
    theirs = AutoTokenizer.from_pretrained(folder := write_folder(tmp_path, TEMPLATES[name]))
    chat, (messages, _) = Chat(load_tokenizer(folder)), conversation(["inline", "inline"], "system")
    with pytest.raises(TokenizerError, match="Call `examples`"):
        chat.render(messages)
    for turn, (ids, [(start, end)]) in zip((2, 4), chat.encode(chat.examples(messages)), strict=True):
        assert (
            ids[:start]
            == theirs.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"]
        )
        assert theirs.decode(ids[start:end], skip_special_tokens=True) == messages[turn]["content"]
        assert chat.decode(ids[start : end - 1]) == (f"w_answer{turn // 2 - 1}", f"w_why{turn // 2 - 1}")


@pytest.mark.parametrize(
    ("template", "messages", "tools", "lost"),
    [
        (
            TURNS,
            [user("a"), answer("", tool_calls=[call("f")])],
            None,
            r"a tool call of message 2 \(assistant\)",
        ),
        (
            TURNS,
            [user("a") | {"name": "Ann"}, user("b") | {"name": "Bo"}, answer("c")],
            None,
            "the speaker's name",
        ),
        (TURNS, [user("a"), answer("b")], [tool("f")], "the list of tools"),
        (TURNS, [user("a"), answer("b", reasoning_content="c")], None, "the reasoning of message 2"),
        (
            TURNS.replace("in messages", "in messages[1:]"),
            [{"role": "system", "content": "a"}, user("a"), answer("b")],
            None,
            "the text of message 1",
        ),
        (
            TURNS.replace("m.content", "m.content[:3]"),
            [user("a b c d"), answer("b")],
            None,
            "the text of message [12]",
        ),
        (
            WITH_CALLS.replace("or [] %}<call>", "or [] if not c.function.name.startswith('g') %}<call>"),
            [user("a"), answer("", tool_calls=[call("f"), call("g")])],
            None,
            "a tool call",
        ),
        (
            WITH_CALLS.replace("{{ c.function.arguments | tojson }}", ""),
            [user("a"), answer("", tool_calls=[call("f", n=1)])],
            None,
            "a tool call",
        ),
        (
            WITH_CALLS.replace("tool | tojson", "tool.function.name"),
            [user("a"), answer("b")],
            [tool("f", n={})],
            "the list of tools",
        ),
        (
            TEMPLATES["arguments as text, and no content beside a call"],
            [user("a"), answer("b", tool_calls=[call("f")])],
            None,
            "a tool call",
        ),
    ],
)
def test_what_a_template_leaves_out_is_named(tokenizer, template, messages, tools, lost):
    chat = Chat(tokenizer.with_chat_template(template))
    with pytest.raises(TokenizerError, match=f"leaves out {lost}"):
        chat.examples(messages, tools=tools)
    with pytest.raises(TokenizerError, match=f"leaves out {lost}"):
        chat.prompt([*messages, user("and?")], tools=tools)


def long_chat(kind, size):
    """Its text has no spaces to count. An agent's has one question, and then only tool calls."""
    messages = [{"role": "system", "content": "rules"}, user("go")]
    for n in range(size):
        text = "<think>why</think>" * (kind != "plain") + f"答案{n}"
        if kind == "agent":
            messages += [answer(text, tool_calls=[call("f")]), {"role": "tool", "content": f"结果{n}"}]
        else:
            messages += [answer(text), user(f"问题{n}")]
    return [*messages, answer("end")]


@pytest.mark.parametrize("kind", ["plain", "reasoning", "agent"])
def test_the_work_grows_with_the_turns_and_not_with_their_square(chats, monkeypatch, kind):
    chat, render, rendered = chats["reasoning in the last answer only"], sandbox.render, []
    monkeypatch.setattr(
        sandbox, "render", lambda *given: rendered.append(len(given[1]["messages"])) or render(*given)
    )
    work = []
    for size in (25, 100):
        rendered.clear()
        examples = chat.examples(long_chat(kind, size), max_length=30)
        work.append(sum(rendered))
    assert work[1] < 5.5 * work[0]
    ends = [
        [(ids[:30], ids[-30:]) for ids, _ in chat.encode(one)]
        for one in (examples, chat.examples(long_chat(kind, 100)))
    ]
    assert ends[0] == ends[1]


def test_calls_get_the_short_ids_that_a_template_demands(tokenizer):
    ids = "{% for id in (m.tool_calls or []) | map(attribute='id') | list + [m.tool_call_id] * (m.role == 'tool') %}"
    ids += "{{ id if id | length == 9 else raise_exception('no') }} {% endfor %}"
    chat = Chat(tokenizer.with_chat_template(WITH_CALLS.replace("{{ m.content }}", ids + "{{ m.content }}")))
    calls = [call("f") | {"id": "call_long_id_1"}, {"name": "g", "args": {"n": 1}}]
    results = [
        {"role": "tool", "content": "G"},
        {"role": "tool", "content": "F", "tool_call_id": "call_long_id_1"},
    ]
    text = chat.render([user("a"), answer("", tool_calls=calls), *results, answer("b")]).text
    assert re.findall(r"call0+(\d) ([FG]?)", text) == [("1", ""), ("2", ""), ("2", "G"), ("1", "F")]
    assert 'g {"n": 1}' in text
    with pytest.raises(TokenizerError, match="A tool call has 'kwargs'"):
        chat.render([user("a"), answer("", tool_calls=[{"name": "g", "kwargs": {"n": 1}}])])


def test_markers_that_are_no_tokens_are_found_and_added(tokenizer):
    chatml = tokenizer.with_chat_template((TURNS.removesuffix(OPEN) + OPEN).replace("<|", "<|im_"))
    assert (Chat(chatml).missing_markers, Chat(chatml).markers_in_answers) == (
        ["<|im_start|>", "<|im_end|>"],
        ["<|im_end|>"],
    )
    grown = with_special_tokens(chatml, Chat(chatml).missing_markers)
    assert (grown.vocab_size, Chat(grown).end_id, Chat(grown).missing_markers) == (262, 261, [])
    assert grown.encode("a<s>", allow_special=True) == tokenizer.encode("a<s>", allow_special=True)
    # Llama 2 and Zephyr mean the markers of a question as text.
    assert not Chat(
        tokenizer.with_chat_template(TEMPLATES["system and tools beside a last question only"])
    ).markers_in_answers


@pytest.mark.parametrize(
    ("turn", "written", "expected"),
    [
        ("Well, {{ m.content }} END", "Well, yes END", ("yes", "")),
        ("{{ m.content }}<|end|>", "<think>why</think> yes<s>", ("yes", "why")),
        ("{{ m.content }}<|end|>", "<think>it goes on and on", ("", "it goes on and on")),
        ("{{ m.thought }}<s>so {{ m.content }}<|end|>", "why<s>so yes", ("yes", "why")),
    ],
)
def test_an_answer_is_read_without_scaffolding_or_reasoning(tokenizer, turn, written, expected):
    chat = Chat(tokenizer.with_chat_template(TURNS.replace("{{ m.content }}<|end|>", turn)))
    assert chat.decode(tokenizer.encode(written, allow_special=True)) == expected
