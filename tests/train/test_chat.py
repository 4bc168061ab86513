"""Chat tuning: the loss is transformers' on the answers, whatever the file's form, the packing or the layout."""

import csv
import json
import random
from unittest.mock import patch

import pytest
import torch
import transformers

from megalith.eval import Scorer, score_file
from megalith.tokenize import Chat, load_tokenizer
from megalith.train import TrainError, convert, train
from megalith.train.tasks.chat.reader import ChatReader
from megalith.train.tasks.chat.settings import ChatFormat
from megalith.train.tasks.shared.chats.settings import ChatColumns
from megalith.train.tasks.shared.chats.tables import ChatTable
from tests.formats import write_csv
from tests.ranks import on_ranks
from tests.support import hub, megalith, shared
from tests.tokenize.test_chat import TURNS, write_folder
from tests.train.runs import CALM_ADAM, Run, assert_same_run, layout


def user(text):
    return {"role": "user", "content": text}


def answer(text):
    return {"role": "assistant", "content": text}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def some_chats(count):
    rng = random.Random(0)
    turns = ([rng.choice("abc") * rng.randint(1, 6) for _ in range(rng.randint(1, 2))] for _ in range(count))
    return [[one for text in texts for one in (user(text), answer(text[:2].upper()))] for texts in turns]


CHATS = some_chats(10)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny Llama with a chat template, and a file of chats."""
    folder = tmp_path_factory.mktemp("chat")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        **sizes, vocab_size=260, max_position_embeddings=128, initializer_range=0.2, eos_token_id=257
    )
    transformers.LlamaForCausalLM(config).save_pretrained(write_folder(folder / "base", TURNS))
    write_rows(folder / "chats.jsonl", [{"messages": chat} for chat in CHATS])
    return folder


def settings(folder, run_dir, *overrides):
    files = [f"data.{part}.files={folder}/chats.jsonl" for part in ("train", "validation")]
    usual = ["data.kind=chat", "precision.dtype=fp32", "log.every=1", "log.tensorboard=false", CALM_ADAM]
    return [f"init_from={folder}/base", f"run_dir={run_dir}", *files, *usual, "optimizer.lr=0.01", *overrides]


def tune(folder, run_dir, *overrides):
    with patch("megalith.train.preflight.hardware.launch", on_ranks):
        train(settings(folder, run_dir, *overrides))
    return Run(run_dir)


@pytest.fixture(scope="module")
def tuned(folder):
    return tune(folder, folder / "run", "validation.at_start=true", "batch.global_size=4")


@torch.no_grad()
def answer_loss(source, chats, end="<|end|>"):
    """By transformers alone, one chat at a time."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    losses = []
    for chat in chats:
        ids = tokenizer.apply_chat_template(chat)["input_ids"]
        scores = model(torch.tensor([ids])).logits[0].log_softmax(-1)
        for turn in range(1, len(chat), 2):
            start = len(tokenizer.apply_chat_template(chat[:turn], add_generation_prompt=True)["input_ids"])
            stop = ids.index(tokenizer.convert_tokens_to_ids(end), start)
            losses += [-scores[place - 1, ids[place]].item() for place in range(start, stop + 1)]
    return sum(losses) / len(losses)


def test_the_loss_is_transformers_on_the_answers_and_the_export_chats_there(folder, tuned, tmp_path):
    first, last = tuned.column("val_loss")
    assert first == pytest.approx(answer_loss(folder / "base", CHATS), abs=1e-5)
    assert tuned.column("consumed_samples") == [4, 8, 10]
    scores = json.loads(megalith("test", tuned.folder, "--input", folder / "chats.jsonl", "--json").stdout)
    assert (scores["loss"], scores["total"]) == (pytest.approx(last), len(CHATS))
    convert(tuned.folder, tmp_path / "hf", to="hf")
    assert first > last == pytest.approx(answer_loss(tmp_path / "hf", CHATS), abs=1e-5)
    assert json.loads((tmp_path / "hf/config.json").read_text())["eos_token_id"] == [257, 259]
    assert load_tokenizer(tuned.folder / "checkpoints/step=3").chat_template == TURNS


def test_packed_examples_do_not_see_each_other(folder, tmp_path):
    one_step = ("batch.global_size=12", "data.max_length=100", "checkpoint.enabled=false")
    alone, packed = (
        tune(folder, tmp_path / pack, *one_step, f"data.pack={pack}") for pack in ("false", "true")
    )
    assert packed.column("consumed_samples")[0] < alone.column("consumed_samples")[0] == 10
    for name in ("loss", "grad_norm", "val_loss"):
        assert packed.column(name) == pytest.approx(alone.column(name), rel=1e-5)


@pytest.mark.slow
def test_a_split_run_that_pauses_is_the_same_run(folder, tuned, tmp_path):
    split = ["batch.global_size=4", "batch.micro_size=1", *layout("4 tensor=2 sequence=true context=2")]
    tune(folder, tmp_path, *split, "duration.pause_every=2")
    resumed = tune(folder, tmp_path, "batch.global_size=4", "batch.micro_size=2")
    assert_same_run(resumed, tuned, 1e-5)


def test_named_sets_are_decoded_and_scored_and_files_are_mixed(folder, tmp_path):
    other = write_rows(tmp_path / "other.jsonl", [{"prompt": "q", "response": "R"}] * 3)
    both = f"[{folder}/chats.jsonl,{other}]"
    scoring = ["names=[abc,q]", f"files={both}", "metric.name=exact_string_match", "max_new_tokens=4"]
    scoring += [f"predictions_prefix={tmp_path}/out", "micro_batch_size=8", "max_length=30"]
    (tmp_path / "own.jinja").write_text("{% for m in messages %}{{ m.content }}<|end|>{% endfor %}")
    result = tune(
        folder,
        tmp_path / "run",
        *(f"data.train.files={both}", "data.probabilities=[0,1]", f"data.chat_template={tmp_path}/own.jinja"),
        *("duration.steps=25", "optimizer.lr=0.05", "validation.every=25", "checkpoint.enabled=false"),
        *(f"data.validation.{one}" for one in scoring),
    )
    row = result.rows[-1]
    assert row["validation_exact_string_match_q"] == 1 and row["validation_exact_string_match_abc"] == 0
    lines = (tmp_path / "out_validation_q_inputs_preds_labels.jsonl").read_text().splitlines()
    assert [*map(json.loads, lines)] == [{"input": "q<|end|>", "pred": "R", "label": "R"}] * 3


def examples(folder, file, length=100, template=TURNS, **form):
    """Each as its text, with the trained tokens in capitals or as *."""
    tokenizer = load_tokenizer(folder / "base").with_chat_template(template)
    found = ChatReader(tokenizer, ChatFormat(**form)).read(str(file), length).samples

    def spell(token, is_trained):
        text = tokenizer.decode([token], skip_special=False)
        return ("*" if len(text) > 1 else text.upper()) if is_trained else text

    return ["".join(map(spell, *found.example(number))) for number in range(found.example_count)]


@pytest.mark.parametrize(
    ("row", "columns"),
    [
        (
            {"Messages": [user([{"type": "text", "text": "a\n\nb"}]), answer("c"), user("d")], "prompt": "x"},
            {},
        ),
        ({"conversations": [{"from": "human", "value": "a\n\nb"}, {"from": "gpt", "value": "c"}]}, {}),
        (
            {
                "system": "",
                "mask": "Ann",
                "conversations": [
                    {"from": "Ann", "value": "a\n\nb"},
                    {"from": "Bo", "value": "c", "label": None},
                ],
            },
            {},
        ),
        ({"prompt": "a", "response": "c", "context": "b"}, {}),
        ({"prompt": "a\n\nb", "response": "c", "instruction": "a", "input": "b"}, {}),
        (
            {"prompt": "a\n\nb", "response": "c", "context": "x", "choices": [1]},
            {"ignore": ["context", "choices"]},
        ),
        ({"instruction": "a", "question": "b", "answer": "c", "weight": 1.0}, {"context": "question"}),
        ({"prompt": [user("a\n\nb")], "completion": [answer("c")]}, {}),
        ({"instruction": "a", "input": "b", "output": "c"}, {}),
        ({"q": "a\n\nb", "r": "c", "messages": []}, {"prompt": "q", "response": "r"}),
        ({"messages": [user("a\n\nb")], "answer": "c"}, {}),
        ({"talk": [user("a\n\nb"), answer("c")]}, {"messages": "talk"}),
    ],
)
def test_the_usual_forms_of_a_row(folder, tmp_path, row, columns):
    file = write_rows(tmp_path / "rows.jsonl", [row, row | {"system": "s"}])
    expected = "<|start|>user\na\n\nb<|end|>\n<|start|>assistant\nC*"
    assert examples(folder, file, columns=ChatColumns(**columns)) == [
        expected,
        f"<|start|>system\ns<|end|>\n{expected}",
    ]


def test_text_that_looks_like_messages_or_a_column_stays_text(folder, tmp_path):
    answers = [
        '[{"name": "A", "role": "user"}]',
        json.dumps([answer("b")]),
        "[{'role': 'assistant', 'n': [1, 2, ...]}]",
    ]
    rows = [{"prompt": "category", "input": "cat", "response": text} for text in answers]
    for file, kept in (
        (write_rows(tmp_path / "rows.jsonl", rows), answers),
        (write_csv(tmp_path / "rows.csv", rows[::2]), answers[::2]),
    ):
        assert examples(folder, file, template=BARE) == [f"category\n\ncat{text.upper()}*" for text in kept]
    leaking = write_rows(
        tmp_path / "leak.jsonl", [{"instruction": "a", "output": "b", "prompt": "Q: a A: b"}]
    )
    with pytest.raises(
        TrainError, match=r"ends with the answer.* --column prompt=instruction --column ignore=prompt"
    ):
        examples(folder, leaking)


def test_prompts_need_no_answer(tmp_path):
    asked = write_rows(tmp_path / "asked.jsonl", [{"instruction": "a", "input": "b"}])
    answered = write_rows(tmp_path / "answered.jsonl", [{"messages": [user("a\n\nb"), answer("c")]}])
    for file in (asked, answered):
        assert [
            row.messages for row in ChatTable(str(file), ChatColumns(), needs_answers=False).prompts()
        ] == [[user("a\n\nb")]]


def test_messages_in_a_csv_cell_and_special_spellings(folder, tmp_path):
    with (tmp_path / "rows.csv").open("w", encoding="utf-8-sig") as file:
        chat = [user("a"), answer("<s>")]
        csv.writer(file).writerows([["id", "messages"], [1, json.dumps(chat)], [], [2, chat]])
    assert [one[-5:] for one in examples(folder, tmp_path / "rows.csv")] == ["\n<S>*"] * 2
    assert examples(folder, tmp_path / "rows.csv", allow_special=True)[0].endswith("\n**")


BARE = "{% for m in messages %}{{ m.content }}{{ '<|end|>' if m.role == 'assistant' else '' }}{% endfor %}"
NEMO = {"prompt_template": "q:{prompt}\\n{extra} {response}"}


@pytest.mark.parametrize(
    ("length", "form", "expected"),
    [
        (20, {}, "abcdefghUVWXYZ*"),
        (20, {"answers_only": False}, "aBCDEFGHUVWXYZ*"),
        (10, {}, "abcdefghUV"),
        (10, {"cut": "left"}, "fghUVWXYZ*"),
        (8, {}, "abghUVWX"),
        (30, NEMO, "q:abcdefgh\nijkl UVWXYZ*"),
        (
            30,
            NEMO | {"add_bos": True, "add_eos": False, "sep_id": 258},
            "<s>q:abcdefgh\nijkl<|start|> UVWXYZ",
        ),
        (20, NEMO, "q:abcde\nijkl UVWXYZ*"),
        (20, NEMO | {"cut": "left", "cut_columns": ["prompt", "extra"]}, "q:cdefgh\njkl UVWXYZ*"),
        (17, NEMO | {"cut_columns": "extra"}, "q:abcdefgh\n UVWXY"),
    ],
)
def test_formats_and_cuts(folder, tmp_path, length, form, expected):
    file = write_rows(
        tmp_path / "rows.jsonl", [{"prompt": "abcdefgh", "extra": " ijkl ", "response": "uvwxyz"}]
    )
    assert examples(folder, file, length, BARE, **form) == [expected]


def test_check_shows_the_rows_and_what_is_trained(folder, tmp_path):
    file = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "response": "b" * size} for size in (1, 90)])
    arguments = settings(folder, tmp_path / "run", f"data.train.files={file}", "data.max_length=64")
    shown = megalith("check", *arguments).stdout
    assert "columns prompt, response; 2 rows, 1 of them cut to 64 tokens" in shown
    assert r"<|start|>assistant\n⟦b<|end|>⟧" in shown
    assert (
        r"assistant\n⟦b<|end|>⟧"
        in megalith("data", "batch", *arguments, "data.pack=true", "--step", 1).stdout
    )


@pytest.mark.parametrize(
    ("row", "override", "message"),
    [
        ({"messages": [user("a")]}, "", "rows.jsonl, line 2: the chat has no answer to learn. Add"),
        ({"messages": [user("a"), answer(" ")]}, "", "rows.jsonl, line 2: an answer is empty. Fill"),
        ({"messages": [{"role": "boss", "content": "a"}]}, "", "line 2: message 1 has the role 'boss'"),
        ({"messages": "hello"}, "", "line 2: 'hello' is no conversation"),
        ({"text": "a"}, "", "line 2: there is no key 'messages'"),
        ({"messages": [user("<s>" * 10), answer("a")]}, "", "is full of the tokenizer's special tokens"),
        (
            {"messages": CHATS[1], "choices": ["x", "y"]},
            "",
            "line 2: the column 'choices' seems to hold the choices",
        ),
        ({"messages": CHATS[1], "Context": "xyz"}, "", "add data.columns.ignore=[Context]"),
        ({"messages": CHATS[1], "label": False}, "", "a mark that the answer is bad"),
        ({"messages": CHATS[1], "weight": 0.5}, "", "seems to hold the row's weight"),
        ({"messages": [user("a"), answer("b") | {"weight": 0.5}]}, "", "message 2 has the weight 0.5"),
        (
            {"messages": [user("a"), answer("") | {"tool_calls": [{"name": "f"}]}]},
            "",
            "line 2: The chat template leaves out a tool call",
        ),
        (
            {"messages": [user("a"), answer("") | {"tool_calls": "f()"}]},
            "",
            "has a tool call that cannot be read",
        ),
        (
            {"messages": json.loads("[" * 99 + "]" * 99)},
            "",
            "line 2: lists and objects are nested over 64 deep",
        ),
        ({}, "data.columns.prompt=q", "needs the column(s) 'q' and 'response', and has 'messages'"),
        ({}, "data.max_length=129", "data.max_length (129) is above model.max_positions (128)"),
        ({}, "data.prompt_template='{a} {b}.'", "must end with the answer's column"),
        ({}, "data.add_bos=true", "data.add_bos needs data.prompt_template"),
        ({}, "data.chat_template=chatml", "chatml cannot be read"),
    ],
)
def test_bad_input_is_named(folder, tmp_path, row, override, message):
    file = write_rows(tmp_path / "rows.jsonl", [{"messages": CHATS[0]}, row or {"messages": CHATS[1]}])
    result = megalith(
        "train", *settings(folder, tmp_path / "run", f"data.train.files={file}", *filter(None, [override]))
    )
    assert result.exit_code == 2 and message in result.stderr, result.stderr
    assert not (tmp_path / "run").exists()


def test_an_answer_is_scored_whole_and_without_its_reasoning(folder, tmp_path):
    """The template's markers are new to the model, and the answer is longer than a plain text's default."""
    (tmp_path / "own.jinja").write_text(TURNS.replace("<|", "<|im_"))
    reply = "".join(map(chr, range(33, 127))).replace("<", "") + "".join(map(chr, range(0x3B1, 0x3C9)))
    file = write_rows(tmp_path / "rows.jsonl", [{"prompt": "q", "response": f"<think>hm</think>{reply}"}])
    own = [f"data.{part}.files={file}" for part in ("train", "validation")] + [
        f"data.chat_template={tmp_path}/own.jinja"
    ]
    own += ["model.max_positions=256", "duration.steps=60", "optimizer.lr=0.04", "optimizer.epsilon=1e-8"]
    own += [
        "data.validation.metric.name=exact_string_match",
        "validation.every=60",
        "checkpoint.enabled=false",
    ]
    refusal = megalith("train", *settings(folder, tmp_path / "run", *own))
    assert refusal.exit_code == 2 and "writes <|im_end|> in every answer" in refusal.stderr
    as_text = megalith(
        "check", *settings(folder, tmp_path / "run", *own, "data.add_special_tokens=false")
    ).stdout
    assert "<|im_end|></s>⟧" in as_text

    run = tune(folder, tmp_path / "run", *own, "data.add_special_tokens=true")
    assert run.rows[-1]["validation_exact_string_match"] == 1
    assert len(load_tokenizer(run.folder / "model").encode(reply)) > 128
    test = ("test", run.folder, "--input", file, "--metric", "exact_string_match", "--json")
    assert json.loads(megalith(*test).stdout)["exact_string_match"] == 1
    assert "had not ended after 9 tokens" in megalith(*test, "--max-new-tokens", 9).stderr
    megalith("predict", run.folder, "--chat", "--input", file, "--output", tmp_path / "p.jsonl")
    assert json.loads((tmp_path / "p.jsonl").read_text()) == {
        "input": [user("q")],
        "pred": reply,
        "reasoning": "hm",
    }
    assert (
        score_file(tmp_path / "p.jsonl", file, scorer=Scorer("exact_string_match"))["exact_string_match"] == 1
    )


@pytest.mark.filterwarnings("ignore")
def test_an_adapter_keeps_the_token_that_ends_a_turn(folder, tmp_path):
    (tmp_path / "own.jinja").write_text(TURNS.replace("<|", "<|im_"))
    own = (f"data.chat_template={tmp_path}/own.jinja", "data.add_special_tokens=true", "lora.rank=2")
    run = tune(folder, tmp_path / "run", *own, "duration.steps=1", "data.validation=null")
    ends = [257, load_tokenizer(run.folder / "model").token_to_id("<|im_end|>")]
    assert (
        f"eos_token_id={ends}" in megalith("convert", run.folder, tmp_path / "adapter", "--to", "peft").stderr
    )
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "adapter").eos_token_id == ends
    convert(tmp_path / "adapter", tmp_path / "merged", to="hf")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    assert merged.generation_config.eos_token_id == ends


def test_a_large_file_is_tokenized_once_into_the_cache(folder, tuned, tmp_path, monkeypatch):
    monkeypatch.setattr("megalith.indexed_data.indexed.records._SMALLEST_CACHED", 1)
    own = ("validation.at_start=true", "batch.global_size=4", f"data.cache_dir={tmp_path}/cache")
    tune(folder, tmp_path / "run", *own, "duration.pause_every=2")
    assert len([*tmp_path.glob("cache/*/values.bin")]) == 2
    with patch("megalith.tokenize.Chat.examples", side_effect=Chat.examples, autospec=True) as rendered:
        assert_same_run(tune(folder, tmp_path / "run", *own), tuned)
    assert all(call.args[1][0]["content"] == "?" for call in rendered.call_args_list), (
        "only probes are rendered"
    )


@pytest.mark.slow
def test_lora_on_a_published_chat_model(tmp_path):
    name = hub("HuggingFaceTB/SmolLM2-135M-Instruct")
    rows = map(json.loads, shared("data/dolly/dolly_hhrlhf_train_small.jsonl").read_text().splitlines())
    chats = [[user(row["prompt"]), answer(row["response"])] for row in rows if len(str(row)) < 400][:4]
    write_rows(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats])
    options = ("lora.rank=8", "duration.steps=2", "optimizer.lr=1e-3", "optimizer.epsilon=1e-8")
    result = tune(tmp_path, tmp_path / "run", f"init_from={name}", "validation.at_start=true", *options)
    first, *_, last = result.column("val_loss")
    convert(result.folder, tmp_path / "hf", to="hf")
    assert first == pytest.approx(answer_loss(name, chats, "<|im_end|>"), abs=1e-4)
    assert first > last == pytest.approx(answer_loss(tmp_path / "hf", chats, "<|im_end|>"), abs=1e-4)
    reply = transformers.pipeline("text-generation", str(tmp_path / "hf"))(
        [user("What is the capital of France?")], max_new_tokens=12, do_sample=False
    )
    assert "Paris" in reply[0]["generated_text"][-1]["content"]
