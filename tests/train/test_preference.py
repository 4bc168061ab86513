"""Preference tuning follows the plain formulas on transformers' model, on any layout, and keeps its reference."""

import copy
import json
import math
import shutil
from unittest.mock import patch

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional as F

from megalith.train import TrainError, convert, evaluate, load_settings, train
from megalith.train.preflight.job import prepare_job
from megalith.train.tasks.preference.reference import Reference
from tests.support import megalith
from tests.train.labelled import write_lines
from tests.train.preferences import HELD_OUT, PAIRS, answer_log_probs, settings, some_pairs, tune, write_base
from tests.train.runs import Run, assert_same_run, layout

SCORES = ("val_loss", "validation_accuracy", "validation_margin")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_base(tmp_path_factory.mktemp("preference"))


@pytest.fixture(scope="module")
def tuned(folder):
    return tune(folder, folder / "run")


def follow(folder, loss_of):
    """The losses of three steps of torch's AdamW on transformers' model, and then each held-out pair's values."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "base")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base").eval()
    reference = copy.deepcopy(model).requires_grad_(False)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, weight_decay=0), []

    def values(pairs):
        own, first = (
            torch.stack([answer_log_probs(one, tokenizer, pair) for pair in pairs])
            for one in (model, reference)
        )
        return own[..., 0], first[..., 0], own[..., 1]

    for start in (0, 4, 8):
        loss = loss_of(*values(PAIRS[start : start + 4])).mean()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    with torch.no_grad():
        return losses, values(HELD_OUT)


def lead(values):
    return values[:, 0] - values[:, 1]


def dpo(own, first, _):
    return -F.logsigmoid(0.1 * lead(own - first))


def test_dpo_starts_at_ln_2_and_follows_the_formula_without_dropout(folder, tuned):
    losses, (own, first, tokens) = follow(folder, dpo)
    assert tuned.column("loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert tuned.column("loss") == pytest.approx(losses, abs=1e-5) and losses[2] < 0.68
    margins = 0.1 * lead(own - first)
    expected = dpo(own, first, tokens).mean(), (margins > 0).float().mean(), margins.mean()
    assert [tuned.column(name)[0] for name in SCORES] == pytest.approx([*map(float, expected)], abs=1e-5)
    last = tuned.rows[2]
    assert last["margin"] == pytest.approx(last["chosen_reward"] - last["rejected_reward"], abs=1e-6)
    assert tuned.column("accuracy")[::2] == [0, 1]


def test_what_two_sequences_start_with_is_computed_once(folder, tmp_path):
    job = prepare_job(load_settings(settings(folder, tmp_path / "run")).config)
    batch = job.samples.batch(np.array([1]))
    chosen, rejected = (one.ids.tolist() for one in batch["pairs"][0])
    common = next(place for place, token in enumerate(chosen) if token != rejected[place])
    assert job.spec.prepare(batch).inputs["tokens"].tolist() == chosen[:-1] + rejected[common - 1 : -1]


def test_dpo_starts_at_ln_2_in_half_precision_on_shuffled_files(folder, tmp_path):
    files = f"data.train.files=[{folder}/train.jsonl,{folder}/dev.jsonl]", "data.shuffle=true"
    run = tune(
        folder, tmp_path / "run", *files, "precision.dtype=bf16", "lora.rank=2", "checkpoint.enabled=false"
    )
    assert run.rows[0]["chosen_reward"] == run.rows[0]["rejected_reward"] == 0
    assert run.column("loss")[0] == pytest.approx(math.log(2), abs=1e-6)


FORMULAS = {
    "data.loss=ipo data.beta=0.5": lambda own, first, n: (lead((own - first) / n) - 1) ** 2,
    "data.loss=ipo data.per_token=false": lambda own, first, n: (lead(own - first) - 5) ** 2,
    "data.loss=simpo data.gamma=1": lambda own, first, n: -F.logsigmoid(2 * lead(own / n) - 1),
    "data.sft_weight=0.5": lambda own, first, n: dpo(own, first, n) - 0.5 * (own / n)[:, 0],
    "data.sft_weight=2 data.sft_per_token=false": lambda own, first, n: dpo(own, first, n) - 2 * own[:, 0],
}


@pytest.mark.parametrize("overrides", FORMULAS)
def test_the_other_losses_follow_their_formulas_in_training_and_in_test(folder, tmp_path, overrides):
    run = tune(folder, tmp_path / "run", *overrides.split(), "checkpoint.enabled=false")
    losses, held_out = follow(folder, FORMULAS[overrides])
    assert run.column("loss") == pytest.approx(losses, rel=1e-4)
    expected = pytest.approx(FORMULAS[overrides](*held_out).mean().item(), rel=1e-4)
    assert run.column("val_loss")[-1] == expected
    assert evaluate(run.folder, folder / "dev.jsonl")["loss"] == expected


@pytest.mark.parametrize(
    "text",
    [
        "4 tensor=2 sharding=full",
        pytest.param("4 tensor=2 sequence=true context=2", marks=pytest.mark.slow),
        pytest.param("4 context=2 pipeline=2 memory.recompute=full", marks=pytest.mark.slow),
    ],
)
def test_a_layout_gives_the_run_of_one_process(folder, tuned, tmp_path, text):
    assert_same_run(tune(folder, tmp_path / "run", *layout(text)), tuned, 1e-5, SCORES)


def test_a_carried_checkpoint_resumes_on_a_pipeline_with_the_first_reference(folder, tuned, tmp_path):
    own = shutil.copytree(folder, tmp_path / "own", ignore=shutil.ignore_patterns("run*"))
    paused = tune(own, tmp_path / "first", *layout("2 pipeline=2"), "duration.pause_every=1")
    carried = shutil.move(paused.folder / "checkpoints/step=1", tmp_path / "carried")
    for gone in (own / "base", tmp_path / "first", tmp_path / "first-cache"):
        shutil.rmtree(gone)
    resumed = tune(own, tmp_path / "second", *layout("2 pipeline=2"), f"checkpoint.resume_from={carried}")
    assert resumed.column("loss")[-2:] == pytest.approx(tuned.column("loss")[1:], abs=1e-5)
    torch.testing.assert_close(resumed.weights, tuned.weights, rtol=0, atol=1e-5)


def test_new_pairs_after_a_resume_are_measured_from_the_initial_model(folder, tuned, tmp_path):
    own = shutil.copytree(folder, tmp_path / "own", ignore=shutil.ignore_patterns("run*"))
    other = write_lines(tmp_path / "other.jsonl", some_pairs(3, seed=2))
    tune(own, tmp_path / "run", f"data.validation.files={other}", "duration.pause_every=1")
    shutil.move(own / "base", tmp_path / "kept")
    with pytest.raises(
        TrainError, match=r"dev.jsonl has pairs that the checkpoint .* cannot be read any more"
    ):
        tune(own, tmp_path / "run")
    write_base(own, seed=1)
    with pytest.raises(TrainError, match="has other weights now"):
        tune(own, tmp_path / "run")
    shutil.copytree(tmp_path / "kept", own / "base", dirs_exist_ok=True)
    assert_same_run(tune(own, tmp_path / "run"), tuned, 1e-6, SCORES)


def test_the_cache_serves_another_run_unless_the_weights_differ_or_it_is_damaged(folder, tuned, tmp_path):
    own, cache = shutil.copytree(folder, tmp_path / "own"), f"data.cache_dir={tmp_path}/own/run-cache"

    def passes(name, *overrides):
        with patch.object(Reference, "_compute", autospec=True, side_effect=Reference._compute) as compute:
            run = tune(
                own, tmp_path / name, cache, "checkpoint.enabled=false", "duration.steps=1", *overrides
            )
        assert run.column("loss")[0] == pytest.approx(math.log(2), abs=1e-6)
        return compute.call_count

    assert passes("other beta", "data.beta=0.3") == 0
    entry = next((own / "run-cache").glob("reference-*"))
    entry.write_bytes(entry.read_bytes()[:-4] + bytes(4))
    assert passes("damaged") == 1
    write_base(own, seed=1)
    assert passes("other weights") == 2


def test_a_short_run_finds_the_reference_of_only_the_pairs_that_it_meets(folder, tmp_path, capsys):
    many = write_lines(tmp_path / "many.jsonl", some_pairs(300))
    short = f"data.train.files={many}", "data.shuffle=true", "validation.batches=0"
    tune(folder, tmp_path / "run", *short, "duration.steps=2")
    assert "log-probabilities of 8 pairs" in capsys.readouterr().err
    extended = tune(folder, tmp_path / "run", *short, "duration.steps=3")
    assert "log-probabilities of 4 pairs" in capsys.readouterr().err
    unbroken = tune(folder, tmp_path / "unbroken", *short, "duration.steps=3")
    assert_same_run(extended, unbroken, 1e-5, scores=())


def test_lora_trains_from_the_same_reference_and_its_export_has_the_scores_of_validation(folder, tmp_path):
    run = tune(folder, tmp_path / "run", "lora.rank=2")
    assert run.column("loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    convert(run.folder, tmp_path / "hf", to="hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    own, first = (
        torch.stack([answer_log_probs(model, tokenizer, pair)[:, 0] for pair in HELD_OUT])
        for model in map(
            transformers.AutoModelForCausalLM.from_pretrained, (tmp_path / "hf", folder / "base")
        )
    )
    margin = pytest.approx(0.1 * lead(own - first).mean().item(), abs=1e-5)
    assert 0.01 < run.column("validation_margin")[0] == margin
    assert evaluate(run.folder, folder / "dev.jsonl")["margin"] == margin
    assert 259 in json.loads((tmp_path / "hf/config.json").read_text())["eos_token_id"]


def test_test_measures_from_the_recorded_reference_or_says_that_it_cannot(folder, tuned, tmp_path):
    dev, predictions = folder / "dev.jsonl", tmp_path / "predictions.jsonl"
    scores = json.loads(
        megalith("test", tuned.folder, "--input", dev, "--predictions", predictions, "--json").stdout
    )
    logged = dict(
        zip(("loss", "accuracy", "margin"), (tuned.column(name)[0] for name in SCORES), strict=True)
    )
    assert scores == pytest.approx(logged | {"total": 5}, abs=1e-5)
    again = json.loads(megalith("eval", predictions, "--metric", "accuracy", "--json").stdout)
    assert again["accuracy"] == pytest.approx(scores["accuracy"])
    assert json.loads(predictions.read_text().splitlines()[1])["input"] == f"{dev}, line 2"

    convert(tuned.folder, tmp_path / "hf", to="hf")
    assert evaluate(tmp_path / "hf", dev, reference_model=folder / "base") == pytest.approx(scores, abs=1e-5)
    result = megalith("test", folder / "base", "--input", dev, "--json")
    _, (_, first, tokens) = follow(folder, dpo)
    leads = lead(first / tokens)
    expected = {"accuracy": (leads > 0).float().mean().item(), "margin": leads.mean().item(), "total": 5}
    assert json.loads(result.stdout) == pytest.approx(expected, abs=1e-5)
    assert "records no reference" in result.stderr

    own = shutil.copytree(folder, tmp_path / "own", ignore=shutil.ignore_patterns("run*"))
    run = tune(own, tmp_path / "run", "duration.steps=1", "checkpoint.enabled=false")
    write_base(own, seed=1)
    with pytest.raises(TrainError, match=r"has other weights now.*--reference-model"):
        evaluate(run.folder, dev)


@pytest.mark.parametrize(
    "model",
    [
        "model.max_positions=36",
        "model.positions=alibi",
        "model.window=5",
        "model.moe.num_experts=2 model.moe.capacity_factor=1",
    ],
)
def test_an_answers_reward_does_not_depend_on_the_other_answer(folder, tmp_path, model):
    """These models would tell if the answers met in their row. The first has fewer positions than that row."""
    sizes = (
        "model.family=gpt model.num_layers=2 model.hidden_size=16 model.num_heads=2 model.max_positions=80"
    )
    words = [word for word in settings(folder, tmp_path / "run") if not word.startswith("init_from")]
    train([*words, *sizes.split(), "model.init_std=0.3", *model.split(), f"tokenizer.source={folder}/base"])
    assert Run(tmp_path / "run").column("preference_loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    swapped = [pair | {"chosen": pair["rejected"], "rejected": pair["chosen"]} for pair in HELD_OUT]
    margin = evaluate(tmp_path / "run", write_lines(tmp_path / "swapped.jsonl", swapped))["margin"]
    assert -margin == pytest.approx(Run(tmp_path / "run").column("validation_margin")[0], abs=1e-5)
    assert abs(margin) > 0.01


def test_a_model_that_learnt_the_chosen_answers_as_chats_is_tested_on_those(folder, tmp_path):
    as_chats = "data.kind=chat", "data.columns.response=chosen", "data.columns.ignore=[rejected]"
    run, dev = tune(folder, tmp_path / "run", *as_chats, "duration.steps=1"), folder / "dev.jsonl"
    assert evaluate(run.folder, dev)["loss"] == pytest.approx(run.column("val_loss")[0])
    assert "margin" in evaluate(run.folder, dev, columns={"rejected": "rejected"})
    assert "margin" in evaluate(run.folder, dev, reference_model=folder / "base")


def test_plan_counts_both_sequences_of_a_pair(folder, tmp_path):
    assert megalith("plan", *settings(folder, tmp_path / "run"), "--gpus", "1").exit_code == 0
    config = load_settings(settings(folder, tmp_path / "run", "data.max_length=50")).config
    assert config.data.sample_shape(config.model).length == 100


def test_dropout_is_off_unless_it_is_asked_for_and_lora_has_a_low_rate(folder, tmp_path):
    short = [f"init_from={folder}/base", "data.kind=preference", f"data.train.files={folder}/train.jsonl"]
    configs = [
        load_settings([*short, *more]).config for more in ([], ["model.attention_dropout=0.2", "lora.rank=2"])
    ]
    assert [(one.model.attention_dropout, one.optimizer.lr) for one in configs] == [(0, 1e-6), (0.2, 5e-5)]


def test_validating_on_the_training_file_leaves_the_reference_of_training_as_it_is(folder, tmp_path):
    compute = Reference._compute

    def shifted(self, *arguments):
        """Stands for the other rounding of validation's batches."""
        return compute(self, *arguments) + np.float32([calls.call_count - 1, 0])

    with patch.object(Reference, "_compute", autospec=True, side_effect=shifted) as calls:
        same = f"data.validation.files={folder}/train.jsonl"
        run = tune(folder, tmp_path / "run", same, "data.shuffle=true", "duration.steps=1")
    assert calls.call_count == 2 and run.column("loss")[0] == pytest.approx(math.log(2), abs=1e-5)


def test_a_file_of_pairs_serves_predict_and_its_predictions_serve_eval(folder, tuned, tmp_path):
    dev, predictions = folder / "dev.jsonl", tmp_path / "predictions.jsonl"
    answers = megalith("predict", tuned.folder, "--input", dev, "--chat", "--max-new-tokens", 1)
    assert len(answers.stdout.splitlines()) == len(HELD_OUT)
    hint = megalith("test", folder / "base", "--input", dev, "--predictions", predictions).stderr
    again = megalith(*hint.rpartition("again: megalith ")[2].splitlines()[0].split())
    assert '"pred": "rejected"' in predictions.read_text()
    assert again.exit_code == 0 and "Warning" not in again.stderr
