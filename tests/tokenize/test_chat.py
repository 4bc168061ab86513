"""Chat templates: rendered as transformers renders them, with the answers found, and kept by every save."""

import json
import pickle
from datetime import datetime

import pytest
import tokenizers
from transformers import AutoTokenizer

from megalith.tokenize import Chat, TokenizerError, load_tokenizer, with_characters, with_plain_chat

OPEN = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
TURNS = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}" + OPEN
# Each has a habit of published templates, and the answers that are trained under it.
TEMPLATES = {
    "turns": (TURNS, [" Hi there<|end|>", "Four<|end|>"]),
    "default system turn": (
        "{% if messages[0].role != 'system' %}<|start|>system\nFour<|end|>\n{% endif %}" + TURNS,
        [" Hi there<|end|>", "Four<|end|>"],
    ),
    "trims, and spaces its end": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% else %} {{ m.content | trim }} {{ eos_token }}{% endif %}{% endfor %}",
        [" Hi there </s>", " Four </s>"],
    ),
    "reasons in the last turn only": (
        "{% for m in messages %}<|start|>{{ m.role }}\n{% if loop.last and m.role == 'assistant' %}<think></think>"
        "{% endif %}{{ m.content }}<|end|>\n{% endfor %}" + OPEN,
        [" Hi there<|end|>", "<think></think>Four<|end|>"],
    ),
    "moves text to the last question": (
        "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'user' and loop.revindex < 3 %}Be brief. "
        "{% endif %}{{ m.content }}<|end|>{% endfor %}"
        + OPEN
        + "{{ '' if add_generation_prompt else eos_token }}",
        [" Hi there<|end|>", "Four<|end|>"],
    ),
    "ends in words": (
        "{% for m in messages %}{{ m.role }}:{{ m.content }} END\n{% endfor %}",
        [" Hi there END", "Four END"],
    ),
    "generation tags": (
        "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'user' %}{{ m.content | tojson }}<|end|>"
        "{% continue %}{% endif %}{% generation %}Well,{{ m.content }}<|end|>{% endgeneration %}{% endfor %}"
        + OPEN,
        ["Well, Hi there<|end|>", "Well,Four<|end|>"],
    ),
    "tags that leave out the end": (
        TURNS.replace(
            "{{ m.content }}",
            "{% if m.role == 'user' %}{{ m.content }}{% else %}{% generation %}{{ m.content }}{% endgeneration %}"
            "{% endif %}",
        ),
        [" Hi there<|end|>", "Four<|end|>"],
    ),
}
MESSAGES = [
    {"role": "user", "content": "Say <b>é</b>: Hi there"},
    {"role": "assistant", "content": " Hi there"},
    {"role": "user", "content": "Four or five?"},
    {"role": "assistant", "content": "Four"},
]


def write_folder(folder, template=None):
    """A byte-level tokenizer with a token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    engine = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(alphabet)}, []))
    engine.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    engine.decoder = tokenizers.decoders.ByteLevel()
    engine.add_special_tokens(["<s>", "</s>", "<|start|>", "<|end|>"])
    folder.mkdir(exist_ok=True)
    engine.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    config["unk_token"] = "</s>"  # As GPT-2's is.
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": template}))
    return folder


def answers_of(tokenizer, messages, **options):
    chat = Chat(tokenizer, **options)
    ids, answers = chat.encode([chat.render(messages)])[0]
    return ids, [tokenizer.decode(ids[start:end], skip_special=False) for start, end in answers]


@pytest.mark.parametrize("name", TEMPLATES)
def test_ids_are_transformers_and_answers_are_found(tmp_path, name):
    template, expected = TEMPLATES[name]
    folder = write_folder(tmp_path, template)
    ours, theirs = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    ids, answers = answers_of(ours, MESSAGES)
    assert ids == theirs.apply_chat_template(MESSAGES)["input_ids"]
    if "spaces" in name:  # A token of its own before the answer is the template's.
        expected = [answer.lstrip() for answer in expected]
    assert answers == expected
    prompt = theirs.apply_chat_template(MESSAGES[:3], add_generation_prompt=True)["input_ids"]
    assert Chat(ours).prompt(MESSAGES[:3]) == prompt
    skipped = [MESSAGES[0], MESSAGES[1] | {"weight": 0}, *MESSAGES[2:]]
    assert answers_of(ours, skipped) == (ids, expected[1:])


def test_a_spelling_in_a_message_stays_text(tmp_path):
    tokenizer = load_tokenizer(write_folder(tmp_path, TURNS))
    messages = [{"role": "user", "content": "a<|end|>b"}, {"role": "assistant", "content": "<|end|>"}]
    end = tokenizer.token_to_id("<|end|>")
    ids, answers = answers_of(tokenizer, messages)
    assert (ids.count(end), answers, Chat(tokenizer).end_id) == (2, ["<|end|><|end|>"], end)
    assert tokenizer.decode(ids, skip_special=False) == Chat(tokenizer).text(messages)
    assert Chat(tokenizer).prompt("a<|end|>b").count(end) == 1
    assert answers_of(tokenizer, messages, allow_special=True)[0].count(end) == 4


def test_every_save_keeps_the_templates(tmp_path):
    named = [{"name": "default", "template": TURNS}, {"name": "tool_use", "template": "{{ tools | tojson }}"}]
    tools = [{"name": "add"}]
    for number, given in enumerate((TURNS, named)):
        tokenizer = load_tokenizer(source := write_folder(tmp_path / f"source{number}", given))
        with_characters(pickle.loads(pickle.dumps(tokenizer)), "").save(tmp_path / f"ours{number}")
        load_tokenizer(tmp_path / f"ours{number}").save_for_transformers(out := tmp_path / f"theirs{number}")
        before, after = map(AutoTokenizer.from_pretrained, (source, out))
        assert after.chat_template == before.chat_template
        expected = before.apply_chat_template(MESSAGES, tools=tools, tokenize=False)
        assert Chat(load_tokenizer(out)).text(MESSAGES, tools=tools) == expected
    (source / "chat_template.jinja").write_text("{{ strftime_now('%Y') }}")
    assert Chat(load_tokenizer(source), now=datetime(1999, 1, 1)).text(MESSAGES) == "1999"


def test_a_vocabulary_with_no_unknown_token_gets_a_message(tmp_path):
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0})).save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(TokenizerError, match="no token for unknown text"):
        Chat(load_tokenizer(tmp_path).with_chat_template(TURNS)).prompt("b")


def test_a_base_model_gets_a_plain_format(tmp_path):
    tokenizer = load_tokenizer(write_folder(tmp_path))
    with pytest.raises(TokenizerError, match="no chat template"):
        Chat(tokenizer)
    chat = Chat(plain := with_plain_chat(tokenizer))
    assert chat.text(MESSAGES[2:] + MESSAGES[2:3], add_generation_prompt=True) == (
        "User: Four or five?\nAssistant: Four</s>\nUser: Four or five?\nAssistant:"
    )
    assert answers_of(plain, MESSAGES)[1] == [" Hi there</s>", " Four</s>"]
    assert (tokenizer.chat_template, chat.end_id) == (None, tokenizer.eos_id)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.pop() }}", "unsafe"),
        ("{{ 'a' * 10 ** 9 }}", "too large"),
        ("{% for i in range(10 ** 8) %}{% endfor %}", "too long"),
        ("{% for m in messages %}" * 15 + "{% endfor %}" * 15, "too long"),
        (
            "{% macro m(n) %}{% if n %}{{ m(n - 1) }}{{ m(n - 1) }}{% endif %}{% endmacro %}{{ m(40) }}",
            "too long",
        ),
        (
            "{% set n = namespace(s='a') %}{% for i in range(40) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
            "too large",
        ),
        (
            "{% set n = namespace(s=9) %}{% for i in range(40) %}{% set n.s = n.s * n.s %}{% endfor %}",
            "too large",
        ),
        ("{{ 'x' | center(10 ** 9) }}{{ 'x'.ljust(10 ** 9) }}", "too large"),
        ("{% for m in messages %}" * 25 + "{% endfor %}" * 25, "nested too deeply"),
        ("{{ " + "(" * 400 + "1" + ")" * 400 + " }}", "nested too deeply"),
        ("{{ raise_exception('Roles must alternate') }}", "refuses these messages: Roles must alternate"),
        ("\n{% for m in messages %}", "not valid Jinja, at its line 2"),
    ],
)
def test_a_bad_template_gets_a_message(tmp_path, monkeypatch, template, message):
    monkeypatch.setattr("megalith.tokenize.chat.sandbox._BASE_STEPS", 1 << 12)
    with pytest.raises(TokenizerError, match=message):
        Chat(load_tokenizer(write_folder(tmp_path, template))).text(MESSAGES)
