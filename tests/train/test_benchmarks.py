"""Multiple choice and --lm-eval in `megalith test`, beside a plain formula and lm-evaluation-harness itself."""

import json
import random
from unittest.mock import patch

import pytest
import torch
import yaml

from megalith.train import Predictor, TrainError, evaluate
from megalith.train.tasks.benchmarks import continuations, harness
from megalith.train.tasks.benchmarks.questions import read_questions
from tests.support import hub, megalith, shared
from tests.train.labelled import WORDS, read_lines, write_lines, write_table

GPT2 = "openai-community/gpt2"


def questions(count, seed=0):
    rng = random.Random(seed)

    def text(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    return [
        {"question": text(6), "choices": [text(3) for _ in range(2 + number % 3)], "answer": number % 2}
        for number in range(count)
    ]


@torch.no_grad()
def plain_log_likelihood(predictor, context, choice, max_length):
    whole, size = predictor.tokenizer.encode(f"{context} {choice}"), len(predictor.tokenizer.encode(choice))
    whole = whole[-max_length - 1 :]
    log_probs = predictor.model.logits(torch.tensor([whole[:-1]]))[0, -size:].log_softmax(-1)
    return log_probs[range(size), whole[-size:]].sum().item()


@pytest.mark.parametrize(("shots", "max_length"), [(0, 32), (2, 32), (2, 9)])
def test_each_choice_gets_its_log_likelihood_and_eval_gives_the_same_scores(
    baseline, tmp_path, shots, max_length
):
    folder, rows, output = baseline("gpt").folder, questions(12), tmp_path / "predictions.jsonl"
    file, predictor = write_lines(tmp_path / "a.jsonl", rows), Predictor(folder)
    words = ["--input", file, "--shots", shots, "--examples", file, "--max-length", max_length]
    result = megalith("test", folder, *words, "--predictions", output, "--json")
    assert ("cut on the left" in result.stderr) == (max_length == 9)

    right = {"accuracy": 0, "accuracy_norm": 0}
    for row, written in zip(rows, read_lines(output), strict=True):
        examples = [other for other in rows if other is not row][:shots]
        context = "".join(f"{one['question']} {one['choices'][one['answer']]}\n\n" for one in examples)
        scores = [
            plain_log_likelihood(predictor, context + row["question"], choice, max_length)
            for choice in row["choices"]
        ]
        assert written["log_likelihoods"] == pytest.approx(scores, abs=1e-4)
        normed = [score / len(choice) for score, choice in zip(scores, row["choices"], strict=True)]
        right["accuracy"] += scores.index(max(scores)) == row["answer"]
        right["accuracy_norm"] += normed.index(max(normed)) == row["answer"]
    assert json.loads(result.stdout) == {**{name: count / 12 for name, count in right.items()}, "total": 12}
    for name, field in {"accuracy": "pred", "accuracy_norm": "pred_norm"}.items():
        again = megalith("eval", output, "--metric", "accuracy", "--pred-field", field, "--json")
        assert json.loads(again.stdout)["accuracy"] == pytest.approx(right[name] / 12)


@pytest.mark.parametrize("kind", ["moe", "t5"])
def test_batches_change_nothing(baseline, tmp_path, kind):
    file, results = write_lines(tmp_path / "a.jsonl", questions(5)), []
    for size, pairs in ((None, None), (1, 3)):
        with patch.object(continuations, "log_likelihoods", wraps=continuations.log_likelihoods) as scoring:
            scores = evaluate(
                baseline(kind).folder, file, metric="accuracy", batch_size=size, predictions=tmp_path / "out"
            )
        assert list(scores) == ["accuracy", "total"] and scoring.call_args.kwargs["batch_size"] == pairs
        results.append([value for row in read_lines(tmp_path / "out") for value in row["log_likelihoods"]])
    assert results[0] == pytest.approx(results[1], abs=1e-4)


@pytest.mark.parametrize(
    ("choices", "answer", "number"),
    [
        (["x", "y", "z"], 2.0, 2),
        (["x", "y", "z"], "1", 1),
        (["x", "y", "z"], "C", 2),
        (["x", "y", "z"], "b", 1),
        (["x", "y", "z"], " y", 1),
        ([1, 2, 3], 1, 1),
        (["1", "2", "3"], "1", 0),
        (["False", "True"], True, 1),
        ({"text": ["x", "y"], "label": ["1", "2"]}, "1", 0),
        ([{"text": "x", "label": "B"}, {"text": "y", "label": "A"}], "A", 1),
        ({"A": "x", "B": "y"}, "B", 1),
        ({"1": "x", "2": "y"}, 2, 1),
    ],
)
def test_an_answer_is_a_number_a_letter_or_a_text(tmp_path, choices, answer, number):
    file = write_lines(tmp_path / "a.jsonl", [{"Question": "q", "choices": choices, "answer": answer}])
    assert [one.answer for one in read_questions(str(file), {}, None)] == [number]


def test_where_choices_are_numbers_the_other_rows_show_what_an_answer_means(tmp_path):
    header, unclear = ["question", "choices", "answer"], ["q", "['1', '2', '3']", "1"]
    for clear, number in (("0", 1), ("x", 0)):
        file = write_table(tmp_path / "a.csv", header, unclear, ["q", '["x", "y"]', clear], delimiter=";")
        assert [one.answer for one in read_questions(str(file), {}, None)] == [number, 0]
    with pytest.raises(
        TrainError, match="line 2: the answer could be a choice's text or label, or its number"
    ):
        read_questions(str(write_table(tmp_path / "a.csv", header, unclear)), {}, None)


@pytest.mark.parametrize(
    ("change", "words", "message"),
    [
        ({"answer": 3}, [], "a.jsonl, line 2: the answer is 3, which is none of its 3 choices"),
        ({"answer": -1}, [], "line 2: the answer is -1"),
        ({"answer": "D"}, [], "line 2: the answer is 'D'"),
        ({"answer": None}, [], "line 2: the answer is missing"),
        ({"choices": "x, y"}, [], "line 2: the choices are 'x, y'; give a list"),
        ({"question": ""}, [], "line 2: the question is empty"),
        ({"choices": ["x", " "]}, [], "line 2: a choice is empty"),
        ({"choices": ["x", "the " * 40]}, [], "line 2: a choice has 40 tokens"),
        ({}, ["--shots", 1], "--shots needs --examples"),
        ({}, ["--examples", "a.jsonl"], "--examples needs --shots"),
        ({}, ["--shots", 2, "--examples", "a.jsonl"], "has only 1 example"),
        ({}, ["--limit", 1], "--limit means nothing to multiple choice"),
        ({}, ["--lm-eval", "piqa"], "leave out --input"),
    ],
)
def test_bad_input_is_refused(baseline, tmp_path, monkeypatch, change, words, message):
    folder, (first, second) = baseline("gpt").folder, questions(2)
    monkeypatch.chdir(tmp_path)
    result = megalith(
        "test", folder, "--input", write_lines(tmp_path / "a.jsonl", [first, second | change]), *words
    )
    assert result.exit_code == 2 and message in " ".join(result.stderr.split())


def test_a_missing_harness_or_input_is_named(baseline):
    with (
        patch.object(harness, "find_spec", lambda _: None),
        pytest.raises(TrainError, match="pip install lm-eval"),
    ):
        evaluate(baseline("gpt").folder, lm_eval="piqa")
    with pytest.raises(TrainError, match="give --input a file"):
        evaluate(baseline("gpt").folder)


def write_task(folder, name, rows, **settings):
    """Writes a task for the harness, with its rows in a local file, and returns its YAML file."""
    data = {
        "data_files": {"test": str(write_lines(folder / f"{name}.jsonl", rows))},
        "cache_dir": str(folder),
    }
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test", **settings}
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(task))
    return str(folder / f"{name}.yaml")


def choice_task(folder, name, rows, sampler="first_n", **settings):
    columns = {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "answer"}
    shots = {"fewshot_split": "test", "fewshot_config": {"sampler": sampler}}
    return write_task(folder, name, rows, output_type="multiple_choice", **columns, **shots, **settings)


def run_peer(model, tasks, **options):
    """Returns the harness's own report for a model that it loads with transformers."""
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    peer = HFLM(str(model), device="cpu", dtype="float32", batch_size=8)
    return simple_evaluate(
        peer, tasks=tasks, task_manager=TaskManager(include_defaults=False), bootstrap_iters=0, **options
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "ending", "shots"),
    [("arc-easy/arc_easy", "\nAnswer:", 0), ("piqa/piqa", "Answer:", 0), ("piqa/piqa", "", 1)],
)
def test_gpt2_scores_as_in_the_harness(tmp_path, source, ending, shots):
    rows = [
        {"question": row["query"] + ending, "choices": row["choices"], "answer": row["gold"]}
        for row in read_lines(shared(f"data/{source}.jsonl"))[: 8 if shots else 40]
    ]
    report = run_peer(hub(GPT2), [choice_task(tmp_path, "own", rows)], num_fewshot=shots)
    file, output = tmp_path / "own.jsonl", tmp_path / "predictions.jsonl"
    scores, expected = (
        evaluate(GPT2, file, shots=shots, examples=file, predictions=output),
        report["results"]["own"],
    )
    assert (scores["accuracy"], scores["accuracy_norm"]) == (expected["acc,none"], expected["acc_norm,none"])
    for ours, theirs in zip(read_lines(output), report["samples"]["own"], strict=True):
        assert ours["log_likelihoods"] == pytest.approx(
            [value for value, _ in theirs["filtered_resps"]], abs=2e-3
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "chat"), [("HuggingFaceTB/SmolLM2-135M-Instruct", True), ("distilbert/distilgpt2", False)]
)
def test_the_three_kinds_of_task_score_as_with_transformers(tmp_path, model, chat):
    texts = ["The capital of France is Paris.", "One, two, three, four, five, six.", "She opened the door."]
    rows = [{"text": text, "start": text.rsplit(" ", 1)[0], "end": text.split()[-1]} for text in texts]
    parts = {"doc_to_text": "start", "doc_to_target": "end"}
    until = {"until": [",", "\n\n"], "max_gen_toks": 8}
    tasks = [
        choice_task(tmp_path, "choose", questions(3), sampler="default", num_fewshot=1),
        write_task(tmp_path, "last", rows, output_type="loglikelihood", **parts),
        write_task(
            tmp_path, "roll", rows, output_type="loglikelihood_rolling", doc_to_text="", doc_to_target="text"
        ),
        write_task(tmp_path, "write", rows, output_type="generate_until", generation_kwargs=until, **parts),
    ]
    report, output = run_peer(hub(model), tasks, apply_chat_template=chat), tmp_path / "predictions.jsonl"
    scores = evaluate(model, lm_eval=tasks, chat=chat, predictions=output)
    expected = {
        f"{task}_{key.removesuffix(',none')}": value
        for task, results in report["results"].items()
        for key, value in results.items()
        if key.endswith(",none") and "stderr" not in key
    }
    assert len(expected) == 8 and scores == pytest.approx(expected | {"total": 12}, rel=1e-3)
    contexts = [row["input"] for row in read_lines(output) if row["task"] == "choose"]
    assert contexts == [sample["arguments"][0][0] for sample in report["samples"]["choose"]]
    written = [row["pred"] for row in read_lines(output) if row["task"] == "write"]
    assert written == [sample["filtered_resps"] for sample in report["samples"]["write"]]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt", "t5"])
def test_the_harness_runs_a_checkpoint_as_it_is(baseline, tmp_path, kind):
    folder, file = baseline(kind).folder, tmp_path / "own.jsonl"
    choice_task(tmp_path, "own", questions(6))
    own = evaluate(folder, file, shots=1, examples=file, predictions=tmp_path / "a")
    checkpoint = max((folder / "checkpoints").glob("step*"))
    words = ["--lm-eval", "own", "--include-path", tmp_path, "--shots", 1, "--predictions", tmp_path / "b"]
    scores = json.loads(megalith("test", checkpoint, *words, "--json").stdout)
    assert scores == {"own_acc": own["accuracy"], "own_acc_norm": own["accuracy_norm"], "total": 6}
    for ours, theirs in zip(read_lines(tmp_path / "a"), read_lines(tmp_path / "b"), strict=True):
        assert ours["log_likelihoods"] == pytest.approx([value for value, _ in theirs["pred"]], abs=1e-4)
    assert evaluate(folder, lm_eval=tmp_path / "own.yaml", limit=2)["total"] == 2
    if kind == "gpt":
        assert evaluate(folder, lm_eval=tmp_path / "own.yaml", shots=1, devices=2) == scores
    file.unlink()
    with pytest.raises(TrainError, match=r"cannot run .*own.yaml: FileNotFoundError"):
        evaluate(folder, lm_eval=tmp_path / "own.yaml")
