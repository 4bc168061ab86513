"""What `predict` adds to plain decoding: system messages, whole conversations, stop strings and log-probabilities."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megalith import models
from megalith.tokenize import Chat, train_tokenizer
from megalith.train import Decoding, Predictor, TrainError
from tests.models import tiny
from tests.support import megalith
from tests.train.labelled import WORDS, write_lines

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
CHAT = [
    {"role": "user", "content": "one"},
    {"role": "assistant", "content": "two"},
    {"role": "user", "content": "three"},
]
SHORT = Decoding(max_new_tokens=12)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A random GPT with a byte-level tokenizer and a chat template."""
    folder = tmp_path_factory.mktemp("chatty")
    tokenizer = train_tokenizer("GPT2BPETokenizer", [" ".join(WORDS)] * 2, vocab_size=330).with_chat_template(
        TEMPLATE
    )
    model = tiny.model("llama", vocab_size=tokenizer.vocab_size)
    models.save_model(model.config, model.state_dict(), folder)
    tokenizer.save(folder)
    return folder


@pytest.fixture(scope="module")
def predictor(folder):
    return Predictor(folder)


def predicted(folder, *words):
    result = megalith("predict", folder, "--max-new-tokens", 12, *words)
    assert result.exit_code == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_a_system_message_and_a_whole_conversation_make_the_templates_prompt(folder, predictor, tmp_path):
    chat, system = Chat(predictor.tokenizer), {"role": "system", "content": "be brief"}

    def answer(messages):
        (ids,) = models.generate(
            predictor.model, [chat.prompt(messages)], eos_id=chat.end_id, max_new_tokens=12
        )
        return chat.decode(ids).text

    file = write_lines(tmp_path / "a.jsonl", [{"messages": CHAT}, {"messages": [system, *CHAT[:2]]}])
    assert [row["pred"] for row in predicted(folder, "--input", file)] == [
        answer(CHAT),
        answer([system, CHAT[0]]),
    ]
    first, second = predicted(folder, "--input", file, "--system", "be brief")
    assert (first["input"], first["pred"]) == (CHAT, answer([system, *CHAT])) != (CHAT, answer(CHAT))
    assert second["pred"] == answer([system, CHAT[0]])
    assert predictor.predict([CHAT], SHORT) == [answer(CHAT)]
    assert predictor.predict("one", SHORT, system="be brief") == [answer([system, CHAT[0]])]


@given(st.integers(0, 3), st.integers(0, 30), st.integers(1, 6))
@settings(max_examples=20, deadline=None, derandomize=True)
def test_a_text_ends_before_its_first_stop_string_wherever_the_tokens_end(predictor, word, start, length):
    (whole,) = predictor.predict(WORDS[word], SHORT)
    stop = whole[start % len(whole) :][:length]
    if "\ufffd" not in stop:  # That also stands for a character that is not complete yet.
        decoding = Decoding(max_new_tokens=12, stop=["never written", stop], logprobs=True)
        (row,) = predictor.rows(WORDS[word], decoding)
        assert row["pred"] == whole[: whole.index(stop)]
        assert len(row["tokens"]) == len(row["logprobs"]) <= len(row["pred"].encode())


def test_log_probabilities_are_the_models_own_at_any_temperature(folder, predictor):
    (row,) = predicted(folder, "--text", "one", "--logprobs", "--temperature", 3, "--top-k", 1)
    prompt = predictor.tokenizer.encode("one")
    (ids,) = models.generate(predictor.model, [prompt], eos_id=predictor.tokenizer.eod_id, max_new_tokens=12)
    log_probs = predictor.model.logits(torch.tensor([prompt + ids]))[0, len(prompt) - 1 :].log_softmax(-1)
    assert row["logprobs"] == pytest.approx(log_probs[range(len(ids)), ids].tolist(), abs=1e-4)
    assert row["logprob"] == pytest.approx(sum(row["logprobs"]))
    assert row["tokens"] == [predictor.tokenizer.decode([token]) for token in ids]
    (half,) = predicted(folder, "--text", "one", "--logprobs", "--dtype", "bf16")
    assert 0 < abs(half["logprobs"][0] - row["logprobs"][0]) < 0.1


def test_stop_strings_in_the_command_and_where_they_mean_nothing(folder, predictor, baseline):
    (whole,) = predictor.predict("one", SHORT, chat=True)
    stop = next(letter for letter in whole[2:] if letter.isascii() and letter.isalpha())
    (row,) = predicted(folder, "--text", "one", "--chat", "--stop", stop, "--stop", "never", "--logprobs")
    assert row["pred"] == whole[: whole.index(stop)]
    with pytest.raises(TrainError, match="a stop string is empty"):
        predictor.predict("one", Decoding(stop=[""]))
    for words in (["--stop", "x"], ["--logprobs"], ["--system", "x"]):
        assert megalith("predict", baseline("bert").folder, "--text", "a [MASK]", *words).exit_code == 2
