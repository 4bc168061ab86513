"""Half weights as a GPU's default, frozen weights without masters, Muon's number format, and FP8."""

import json
from unittest.mock import patch

import pytest
import torch

from megalith.parallel import SavedTensors
from megalith.train import TrainError, load_settings, train
from megalith.train.checkpoint.tensors import WEIGHTS
from megalith.train.preflight.hardware import Devices, choose_dtype
from megalith.train.preflight.review import review_run
from tests.support import megalith, shared
from tests.train.runs import CALM_ADAM, DROPOUT, assert_other_losses, assert_same_run, layout
from tests.train.test_dialects import nemo  # noqa: F401
from tests.train.test_lower_precision import FLAGS

GPU = Devices("cuda", 1, 1)
HALF = ("precision.dtype=bf16", "precision.half_weights=true")
FP8 = ("precision.dtype=bf16", "precision.fp8=true")
SHORT = (CALM_ADAM, "duration.steps=3", "validation.batches=1", "validation.test_batches=0")


def settled(configs, folder, devices, *overrides):
    config = load_settings([configs["gpt"], f"run_dir={folder}", *overrides]).config
    return review_run(config, devices, runs_here=False).config


@pytest.mark.parametrize(
    ("on_gpu", "settings", "half_weights", "iteration"),
    [
        (True, "precision.dtype=bf16", True, "bf16"),
        (True, "precision.dtype=fp16", True, "fp16"),
        (True, "precision.dtype=fp32", False, "fp32"),
        (
            True,
            "precision.dtype=bf16 precision.half_weights=false optimizer.iteration_dtype=fp32",
            False,
            "fp32",
        ),
        (False, "precision.dtype=bf16", False, "bf16"),
        (False, "precision.dtype=fp16", False, "fp32"),
        (False, "precision.dtype=bf16 precision.fp8=true", True, "bf16"),
    ],
)
def test_the_formats_that_follow_from_the_dtype(configs, tmp_path, on_gpu, settings, half_weights, iteration):
    devices = GPU if on_gpu else Devices("cpu", 1, 1)
    config = settled(configs, tmp_path, devices, "optimizer.kind=muon", *settings.split())
    assert (config.precision.half_weights, config.optimizer.iteration_dtype) == (half_weights, iteration)


def test_a_paused_run_keeps_its_formats(configs, run):
    settings = ("precision.dtype=bf16", "optimizer.kind=muon", "duration.pause_every=1")
    paused = run("gpt", *settings, "optimizer.iteration_dtype=fp32")
    config = settled(configs, paused.folder, GPU, *settings)
    assert (config.precision.half_weights, config.optimizer.iteration_dtype) == (False, "fp32")


def test_a_nemo_file_without_o2_keeps_autocast(nemo):  # noqa: F811
    config = load_settings([*nemo("megatron_gpt"), "model.megatron_amp_O2=null"]).config
    assert config.precision.half_weights is False


def test_lora_with_half_weights_saves_its_base_exactly_and_resumes(run, baseline):
    base = baseline("gpt")
    settings = (f"init_from={base.folder}", "lora.rank=2", *HALF, *SHORT)
    whole = run("gpt", *settings)
    for _ in range(2):
        resumed = run("gpt", *settings, "duration.pause_every=2", "checkpoint.enabled=true", name="resumed")
    assert_same_run(resumed, whole)
    saved = SavedTensors(resumed.folder / "checkpoints" / resumed.checkpoints[-1], WEIGHTS)
    torch.testing.assert_close({name: saved[name] for name in base.weights}, base.weights, rtol=0, atol=0)


def test_fp8_changes_the_rounding_and_nothing_that_is_stored(run, baseline):
    fp8, bf16 = baseline("gpt", *FP8, *SHORT), baseline("gpt", *HALF, *SHORT)
    partly = run("gpt", *FP8, *SHORT, "precision.bf16_layers=[1,0]")
    for one, other in ((fp8, bf16), (partly, bf16), (partly, fp8)):
        assert_other_losses(one, other)
        assert one.column("loss") == pytest.approx(other.column("loss"), rel=0.01)

    def stored(result):
        saved = SavedTensors(result.folder / "checkpoints" / result.checkpoints[-1])
        tensors = {**saved, **result.weights}
        config = json.loads((result.folder / "model" / "config.json").read_text())
        return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}, config

    assert stored(fp8) == stored(bf16)


def test_an_fp8_run_with_dropout_resumes_bit_for_bit(run):
    for _ in range(2):
        resumed = run("gpt", *FP8, *SHORT, *DROPOUT, "duration.pause_every=2", name="resumed")
    assert_same_run(
        resumed, run("gpt", *FP8, *SHORT, *DROPOUT, "memory.recompute=full", "memory.offload=true")
    )


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("gpt", "1 batch.micro_size=1"),
        ("gpt", "4 tensor=2 sequence=true sharding=optimizer"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("gpt", "1 precision.half_weights=false"),
                (
                    "gpt",
                    "2 tensor=2 hardware.compile=true hardware.compile_backend=aot_eager memory.recompute=full",
                ),
                ("moe", "4 expert=2 pipeline=2 sharding=gradients"),
                ("bert", "4 context=2 sharding=full"),
                ("pairs", "2 tensor=2"),
            ]
        ),
    ],
)
def test_fp8_on_other_layouts(run, baseline, kind, text):
    actual, expected = run(kind, *FP8, *SHORT, *layout(text)), baseline(kind, *FP8, *SHORT)
    assert actual.column("loss") == pytest.approx(expected.column("loss"), rel=0.005)
    assert actual.column("grad_norm") == pytest.approx(expected.column("grad_norm"), rel=0.05)


@pytest.mark.slow
def test_fp8_ends_a_small_gpt_within_a_hundredth_of_bf16s_loss(tmp_path):
    books = shared("data/english/books.jsonl")
    for command in (
        f"tokenizer train --tokenizer-type GPT2BPETokenizer --vocab-size 1024 --output {tmp_path}/pieces",
        f"preprocess --tokenizer {tmp_path}/pieces --append-eod --output-prefix {tmp_path}/books",
    ):
        assert megalith(*command.split(), "--input", books).exit_code == 0
    settings = (
        f"gpt-small tokenizer.source={tmp_path}/pieces data.prefixes={tmp_path}/books_text_document duration.steps=400 "
        "batch.global_size=16 hardware.accelerator=cpu log.tensorboard=false log.progress=false"
    ).split()
    runs = {"bf16": HALF, "fp8 at 16": FP8, "fp8 at 4": (*FP8, "batch.micro_size=4")}
    losses = {
        name: train([*settings, *own, f"run_dir={tmp_path}/{name}"])["val_loss"] for name, own in runs.items()
    }
    print(losses)
    assert losses["bf16"] < 4.5  # An untrained model's is 6.9.
    for name in ("fp8 at 16", "fp8 at 4"):
        assert losses["bf16"] != losses[name] == pytest.approx(losses["bf16"], rel=0.01)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("precision.dtype=fp16", "precision.fp8 needs precision.dtype to be bf16"),
        ("precision.bf16_layers=[1,1]", "leaves none of the model's 2 layers in FP8"),
        ("precision.fp8=false precision.bf16_layers=[1,0]", "needs precision.fp8"),
    ],
)
def test_fp8_is_refused_where_it_would_do_nothing(refusal, settings, message):
    assert message in refusal("gpt", *FP8, *settings.split())


def test_fp8_is_refused_with_lora(refusal, baseline):
    assert "cannot be used with LoRA" in refusal(
        "gpt", *FP8, f"init_from={baseline('gpt').folder}", "lora.rank=2"
    )


def test_a_card_without_fp8_is_refused(configs):
    precision = load_settings([configs["gpt"], "precision.dtype=auto", "precision.fp8=true"]).config.precision
    with patch("torch.cuda.get_device_capability", return_value=(8, 9)):
        assert choose_dtype(precision, GPU) == "bf16"
    with (
        patch("torch.cuda.get_device_capability", return_value=(8, 0)),
        pytest.raises(TrainError, match=r"8\.0\) has no FP8"),
    ):
        choose_dtype(precision, GPU)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--fp8-format hybrid --fp8-amax-history-len 1024 --fp8-param-gather", (True, (0, 0))),
        ("--fp8-e4m3 --first-last-layers-bf16 --num-layers-at-end-in-bf16 2", (True, (1, 2))),
        ("--fp8-hybrid --num-layers-at-end-in-bf16 2", (True, (0, 0))),
        ("--fp8-recipe tensorwise --first-last-layers-bf16", (False, (0, 0))),
    ],
)
def test_megatrons_fp8_flags(flags, expected):
    precision = load_settings([*FLAGS, *flags.split()]).config.precision
    assert (precision.fp8, precision.bf16_layers) == expected


@pytest.mark.parametrize("fp8", [False, True])
def test_only_nemos_fp8_key_turns_it_on(nemo, fp8):  # noqa: F811
    settings = [
        *nemo("megatron_gpt"),
        "trainer.precision=bf16",
        "++model.fp8_hybrid=true",
        f"model.fp8={fp8}",
    ]
    assert load_settings(settings).config.precision.fp8 == fp8
