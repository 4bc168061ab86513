"""How each of smoke_cases.py is judged. Pytest collects this file only by name, as `make gpu-check` gives it."""

import faulthandler
import json
import os
import re
import signal
import sys
from dataclasses import replace
from functools import partial

import pytest
import yaml

from megalith.parallel import PeerError
from megalith.train import Decoding, Predictor, doctor, evaluate, train
from tests.gpu import test_kernels
from tests.gpu.ranks import must_share, on_hosts, train_as_a_task, train_on, with_one_visible_gpu
from tests.gpu.smoke_cases import BF16, CASES, FP8, FP16, NO_GRAPHS, ON_CPU
from tests.nodes import on_two_nodes
from tests.train.conftest import WORDS, configs, corpus  # noqa: F401
from tests.train.labelled import write_lines
from tests.train.runs import CALM_ADAM, Run

# Shows where a case was when its time ran out. The copy of the descriptor is not captured with a run's output.
faulthandler.register(signal.SIGUSR1, os.dup(sys.__stderr__.fileno()), chain=True)

# With smaller weights, attention is so even that a wrong scale of its scores goes unnoticed.
COMMON = (
    f"{CALM_ADAM} optimizer.lr=1e-3 optimizer.weight_decay=0 model.hidden_size=64 model.head_size=32 "
    "model.init_std=0.15 hardware.compile=false validation.test_batches=0 log.progress=false"
)
# Enough tokens for several tiles of a kernel. The other kinds have too few rows.
BATCHES = dict.fromkeys(("bert", "gpt", "moe", "t5"), "batch.micro_size=32 batch.global_size=64")
# Relative errors of the losses, the gradient norm, and the change in each weight tensor.
EXACT, HALF, EIGHT_BITS = (1e-3, 1e-2, 0.03), (0.01, 0.08, 0.3), (0.02, 0.15, 0.6)

# Each task's model, and its row for a source, a target and another word.
TASKS = {
    "chat": ("gpt", lambda source, target, _: {"prompt": source, "response": target}),
    "classification": ("bert", lambda source, *_: {"text": source, "label": source.split()[0]}),
    "embedding": (
        "bert",
        lambda source, target, word: {"query": f"{word} {target}", "positive": f"{source} {word}"},
    ),
    "reranking": (
        "bert",
        lambda source, target, word: {"query": f"{word} {target}", "positive": source, "negatives": [word]},
    ),
    "preference": (
        "gpt",
        lambda source, target, word: {"prompt": source, "chosen": target, "rejected": word},
    ),
    "reward": ("gpt", lambda source, target, word: {"prompt": source, "chosen": target, "rejected": word}),
}


class Trial:
    """Runs a case, and the runs that it is compared with."""

    def __init__(self, case, configs, folder, messages):  # noqa: F811
        self._messages = messages
        self.case, self._configs, self._folder = case, configs, folder
        self.is_half = any(word in case.fast for word in (BF16, FP16, "tf32"))

    def on_cpu(self, name="reference", more="", kind=None):
        train(self.settings(name, more, kind))
        return Run(self._folder / name)

    def on_device(self, name="device", more=""):
        train_on(self.case.ranks, self.settings(name, f"{self.device_settings()} {more}"))
        # A run whose fast paths fail goes on without them, and would then pass every comparison.
        fallbacks = re.findall(r".*(?:the fast paths|graph could not be recorded).*", self._messages())
        assert not fallbacks, fallbacks[0]
        return Run(self._folder / name)

    def settings(self, name, more, kind=None):
        kind = kind or self.case.kind
        settings = f"{COMMON} {BATCHES.get(kind, '')} {self.case.shared} {more}"
        return [self._configs[kind], f"run_dir={self._folder / name}", *settings.split()]

    def device_settings(self):
        device = f"hardware.accelerator={'cpu' if ON_CPU else 'gpu'}"
        scale = "precision.initial_scale=256" if "initial_scale" not in self.case.fast else ""
        return f"{device} {scale} {self.case.fast}"

    def assert_close(self, actual, expected):
        loss, norm, change = EIGHT_BITS if FP8 in self.case.fast else HALF if self.is_half else EXACT
        assert len(expected.column("loss")) == 4
        for name, tolerance in (("loss", loss), ("val_loss", loss), ("grad_norm", norm)):
            got, wanted = actual.column(name), expected.column(name)
            assert got == pytest.approx(wanted, rel=tolerance), f"{name} is {got}, not {wanted}"
        # An untrained model's loss hardly notices a wrong mask or a lost gradient, but its updates do.
        start = self.on_cpu("start", "optimizer.lr=1e-12 duration.steps=1 validation.batches=0").weights
        got, wanted = actual.weights, expected.weights
        errors = {
            name: float((got[name] - wanted[name]).norm() / ((wanted[name] - start[name]).norm() + 1e-4))
            for name in wanted
        }
        wrong = {name: round(error, 3) for name, error in errors.items() if not error < change}
        assert not wrong, f"these updates are off by more than {change:.0%}: {wrong}"


def pytest_generate_tests(metafunc):
    test = metafunc.function.__name__.removeprefix("test_")
    metafunc.parametrize("name", [name for name, case in CASES.items() if case.test == test])


@pytest.fixture
def task_configs(configs, corpus):  # noqa: F811
    """A config for each fine-tuning task, with rows made from the pairs. A chat's validation writes answers."""
    paths = {}
    for kind, (family, make_row) in TASKS.items():
        config, data = yaml.safe_load(configs[family].read_text()), {"kind": kind}
        for part, name in (("train", "train"), ("validation", "dev")):
            sides = ((corpus / f"{name}.{side}").read_text().splitlines() for side in ("src", "tgt"))
            rows = [
                make_row(source, target, WORDS[5 + n % 16])
                for n, (source, target) in enumerate(zip(*sides, strict=True))
            ]
            data[part] = {"files": str(write_lines(corpus / f"{kind}.{name}.jsonl", rows))}
        if kind == "chat":
            data["validation"] |= {"metric": {"name": "exact_string_match"}, "max_new_tokens": 6}
        config["model"]["max_positions"] = 128
        paths[kind] = corpus / f"{kind}.yaml"
        paths[kind].write_text(yaml.safe_dump(config | {"data": data}))
    return paths


@pytest.fixture
def trial(name, configs, task_configs, tmp_path, capfd, caplog):  # noqa: F811
    return Trial(CASES[name], configs | task_configs, tmp_path, lambda: capfd.readouterr().err + caplog.text)


def test_trains_like_the_cpu(trial):
    trial.assert_close(trial.on_device(), trial.on_cpu())


def test_distils_like_the_cpu(trial):
    teacher = trial.on_cpu("teacher", "seed=7 model.num_layers=3 validation.batches=0").folder
    trial.case = replace(trial.case, shared=f"{trial.case.shared} teacher.model={teacher}")
    trial.assert_close(trial.on_device(), trial.on_cpu())


def test_adapts_like_the_cpu(trial):
    base = trial.on_cpu("base", "validation.batches=0").folder
    trial.case = replace(trial.case, shared=f"{trial.case.shared} init_from={base} lora.rank=16")
    trial.assert_close(trial.on_device(), trial.on_cpu())


def test_replays_like_a_run_without_graphs(trial):
    trial.assert_close(trial.on_device(), trial.on_device("eager", NO_GRAPHS))


def test_resumes(trial):
    """Another device draws other dropout masks, so with dropout the reference is an unbroken run on this one."""
    assert trial.on_device(more="duration.pause_every=2").steps_with("loss") == [1, 2]
    resumed, plain = trial.on_device(more="duration.pause_every=2"), trial.on_cpu()
    assert resumed.column("loss") == pytest.approx(plain.column("loss"), rel=0.05)
    trial.assert_close(resumed, trial.on_device("unbroken") if "dropout" in trial.case.shared else plain)


def test_saves_memory_with_the_same_dropout(trial):
    plain = trial.on_device()
    assert plain.column("loss") == pytest.approx(trial.on_cpu().column("loss"), rel=0.05)
    for name, settings in {
        "full": "memory.recompute=full",
        "selective": "memory.recompute=selective",
        "offload": "memory.offload=true memory.offload_weights=true",
    }.items():
        trial.assert_close(trial.on_device(name, settings), plain)


def test_decodes_like_the_cpu(trial):
    # A tied, untrained model would only repeat its start token.
    settings = "model.tie_embeddings=false data.validation.predictions_prefix=${run_dir}/decoded"
    trial.case = replace(trial.case, shared=f"{trial.case.shared} {settings}")
    runs = trial.on_device(), trial.on_cpu()
    trial.assert_close(*runs)
    files = (next(run.folder.glob("decoded_validation*")) for run in runs)
    got, wanted = ([json.loads(line)["pred"] for line in file.read_text().splitlines()] for file in files)
    # Rounding can swap two tokens that are nearly as likely.
    assert_mostly_equal(got, wanted, 0.5 if trial.is_half else 0.9)


def test_predicts_like_the_cpu(trial):
    texts = [" ".join(WORDS[start : start + 2 + start % 5]) for start in range(12)]
    searches = [Decoding(6), Decoding(6, beams=3), Decoding(6, temperature=0.8, top_k=20, top_p=0.9)]
    for kind in ("bert", "gpt", "moe", "pairs"):
        folder = trial.on_cpu(kind, "model.tie_embeddings=false validation.batches=0", kind).folder
        predictors = [Predictor(folder, device=device) for device in ("cpu" if ON_CPU else "cuda", "cpu")]
        inputs = [f"{text} [MASK]" for text in texts] if kind == "bert" else texts
        for decoding in [Decoding()] if kind == "bert" else searches:
            assert_mostly_equal(*(predictor.predict(inputs, decoding) for predictor in predictors), 0.9)


def test_scores_like_the_cpu(trial, corpus):  # noqa: F811
    """What `megalith test` does: the loss, and decoding."""
    folder, ranks = trial.on_cpu(more="model.tie_embeddings=false").folder, trial.case.ranks
    score = partial(
        evaluate, folder, [corpus / "chat.train.jsonl"], metric="chrf", max_new_tokens=6, batch_size=8
    )
    on_device = partial(score, device="cpu" if ON_CPU else "cuda", devices=ranks)
    got, wanted = on_hosts(on_device, ranks)[0] if must_share(ranks) else on_device(), score(device="cpu")
    assert got["loss"] == pytest.approx(wanted["loss"], rel=EXACT[0])
    assert wanted["chrf"] > 0 and got["chrf"] == pytest.approx(wanted["chrf"], rel=0.1)


def test_attends_like_the_formula(name, monkeypatch):
    for case in test_kernels.TRITON_CASES if "triton" in name else test_kernels.FLASH_CASES:
        test_kernels.test_attention(case, monkeypatch)


def test_sums_experts_gradients(name):
    for has_main_grad in (False, True):
        test_kernels.test_experts_gradients(has_main_grad)


def test_profiles(trial):
    run = trial.on_device(more="log.profile_steps=[2,3] log.tensorboard=true")
    trial.assert_close(run, trial.on_cpu())
    (trace,) = run.folder.glob("profile/*.json")
    categories = {event.get("cat") for event in json.loads(trace.read_text())["traceEvents"]}
    assert ("cpu_op" if ON_CPU else "kernel") in categories


def test_passes_the_doctor(trial, tmp_path):
    diagnosis = doctor(tmp_path, devices=1)
    assert not diagnosis.failures and "does not" not in diagnosis.text, diagnosis.text


def test_trains_with_one_visible_gpu_for_each_rank(trial, tmp_path):
    settings = trial.settings("device", trial.device_settings())
    assert on_two_nodes(train_as_a_task, settings, False, variables=with_one_visible_gpu) == [4, 4]
    trial.assert_close(Run(tmp_path / "device"), trial.on_cpu())


def test_ends_soon_after_a_rank_is_lost(trial):
    """The case's own deadline is far below NCCL's timeout."""
    settings = trial.settings("device", trial.device_settings())
    left, lost = on_two_nodes(train_as_a_task, settings, True, variables=with_one_visible_gpu)
    assert lost == -signal.SIGKILL and (left == 2 or isinstance(left, PeerError))


def assert_mostly_equal(got, wanted, share):
    assert len(set(wanted)) > 1, f"the reference says the same for every input: {wanted}"
    same = sum(one == other for one, other in zip(got, wanted, strict=True))
    assert same >= share * len(wanted), f"the texts are {got}, not {wanted}"
