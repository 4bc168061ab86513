"""`megalith plan` against the tensors that the trainer's own step makes."""

import re

import pytest

from benchmarks.dry_run import CASES, SPLIT, large_job, metered_step
from megalith.train import load_settings, plan
from megalith.train.dialects.settings import load_settings_without_data
from megalith.train.preflight.job import prepare_job
from megalith.train.preflight.layouts import check_layout
from megalith.train.tools.plan.activations import scores
from megalith.train.tools.plan.listing import USABLE_SHARE
from megalith.train.tools.plan.memory import fullest_rank
from megalith.train.tools.plan.search import is_possible, own_placement, workload
from tests.support import ROOT, megalith

LARGE = ROOT / "configs" / "gpt-6.7b.yaml"
WIDER = "model.hidden_size=64 model.num_layers=4"
FLAGS = (
    "--num-layers 4 --hidden-size 4096 --num-attention-heads 32 --seq-length 2048 --max-position-embeddings 2048 "
    "--micro-batch-size 4 --train-iters 9 --lr 1e-4 --bf16 --recompute-granularity full --recompute-method block "
    "--num-experts 4 megalith.model.vocab_size=50257"
)


def rows(text):
    headings, *lines = text.split("\n\n")[1].replace("as set", "own").splitlines()
    return {line.split()[0]: dict(zip(headings.split(), line.split(), strict=True)) for line in lines}


def overrides(text):
    return {label: words.split() for label, words in re.findall(r"^(\d)  (\S+=.*)$", text, re.MULTILINE)}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt", "model.hidden_dropout=0.1 model.attention_dropout=0.1"),
        ("gpt", "memory.recompute=full"),
        ("moe", ""),
    ],
)
def test_the_estimate_is_near_the_bytes_of_real_tensors(configs, kind, settings):
    arguments = [
        configs[kind],
        *WIDER.split(),
        "batch.micro_size=32",
        "batch.global_size=64",
        *settings.split(),
    ]
    outcome = metered_step(prepare_job(load_settings(arguments).config), fake=False)
    assert outcome.estimated_peak == pytest.approx(outcome.meter.peak, rel=0.1)


def test_the_estimate_counts_a_teacher(configs, baseline):
    teacher = baseline("gpt", "model.hidden_size=192", "duration.steps=1", "checkpoint.enabled=false").folder
    arguments = [configs["gpt"], *WIDER.split(), "batch.micro_size=8", "batch.global_size=16"]
    alone, taught = (
        metered_step(prepare_job(load_settings([*arguments, *more]).config), fake=False)
        for more in ([], [f"teacher.model={teacher}"])
    )
    assert taught.meter.peak > 1.3 * alone.meter.peak
    assert taught.estimated_peak == pytest.approx(taught.meter.peak, rel=0.1)
    assert "Weights include the teacher's" in plan([*arguments, f"teacher.model={teacher}"], gpus=4)


@pytest.mark.slow
def test_the_trainers_step_runs_the_large_model_as_one_rank_of_512(tmp_path):
    outcome = metered_step(
        large_job(tmp_path, [*SPLIT.split(), "parallel.pipeline=8", "batch.global_size=128"])
    )
    block, embeddings = 12 * 4096**2 / 2, 4096 * (50257 / 2 + 2048)
    assert outcome.parameters_on_rank == pytest.approx((4 * block + embeddings) / 32, rel=0.01)
    assert outcome.meter.calls["send"] > 0 < outcome.meter.calls["_fused_adamw_"]
    assert outcome.estimated_peak == pytest.approx(outcome.meter.peak, rel=0.1)
    assert outcome.estimated_sent == pytest.approx(outcome.meter.sent, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama3-8b-32k", "mixtral-8x7b"])
def test_the_trainers_step_runs_todays_models_within_their_cards(name, tmp_path):
    outcome = metered_step(large_job(tmp_path, CASES[name][0].split(), name))
    assert outcome.meter.peak < USABLE_SHARE * 80 * 2**30
    assert outcome.estimated_peak == pytest.approx(outcome.meter.peak, rel=0.1)
    assert outcome.estimated_sent == pytest.approx(outcome.meter.sent, rel=0.05)


def test_plan_proposes_context_parallelism_for_long_sequences():
    text = plan([ROOT / "configs" / "llama3-8b-32k.yaml", "data.seq_length=131072"], 64, gpu_memory=80)
    assert int(rows(text)["1"]["Context"]) > 1


@pytest.mark.parametrize(
    ("settings", "gpus", "memory"),
    [
        ([LARGE, "model.vocab_size=50257", "model.num_layers=8"], 512, 24),
        (FLAGS.split(), 4, 40),
    ],
    ids=["native", "flags"],
)
def test_the_overrides_give_layouts_that_run_and_fit(settings, gpus, memory):
    text = plan(settings, gpus, gpu_memory=memory)
    listed, data = rows(text), ["megalith.data.prefixes=corpus"]
    times = [float(listed[label]["Time"]) for label in overrides(text)]
    assert len(times) > 3
    assert times == sorted(times)
    for label, words in overrides(text).items():
        config, row = load_settings([*settings, *data, *words]).config, listed[label]
        check_layout(workload(config).blueprint, config.parallel, config.batch, gpus)
        assert config.hardware.devices * config.hardware.nodes == gpus
        assert f"{config.batch.global_size:,} samples" in text
        assert (config.parallel.tensor, config.batch.micro_size) == (int(row["Tensor"]), int(row["Micro"]))
        assert (config.parallel.sharding, config.memory.recompute) == (
            row["Sharding"].split("/")[0],
            row["Recompute"],
        )
        assert float(row["Peak"]) <= 0.85 * memory + 0.05


def test_the_figures_of_a_layout_that_can_be_worked_out_by_hand():
    layout = [
        "parallel.pipeline=2",
        "batch.global_size=4",
        "precision.dtype=fp32",
        "model.tie_embeddings=false",
    ]
    result = megalith("plan", LARGE, *layout, "model.vocab_size=50257", "--gpus", 2, "--gpu-memory", 141)
    own, parameters = rows(result.stdout)["own"], 16 * 12 * 4096**2 + 4096 * (50257 + 2048)
    assert float(own["Optimizer"]) == pytest.approx(8 * parameters / 2**30, abs=0.1)
    assert own["Bubble"] == "20.0%"
    assert own["Sent"] == f"{4 * 2048 * 4096 * 4 / 2**30:.1f}"


def placement(settings, ranks, per_node):
    config = load_settings(settings).config
    return own_placement(config, workload(config), ranks, per_node)


def test_t5s_scores_count_only_where_the_triton_kernel_cannot_take_the_bias(configs):
    relative = [configs["pairs"], "model.head_size=16", "model.positions=relative", "model.max_positions=512"]
    fused, *others = (
        scores(placement([*relative, "precision.dtype=bf16", *more], 1, 1), block=0)
        for more in ([], ["hardware.attention=math"], ["precision.dtype=fp32"])
    )
    assert fused == 0 < min(others)


def test_a_node_shards_among_a_divisor_of_the_replicas(configs):
    layout = "parallel.sharding=full parallel.shard_within_node=true parallel.pipeline=2 batch.global_size=72"
    assert placement([configs["gpt"], *layout.split()], ranks=18, per_node=6).shard_ranks == 3


def test_virtual_stages_cannot_overlap_a_lone_micro_batch():
    layout = ["parallel.pipeline=2", "parallel.virtual_stages=2", "batch.global_size=1", "model.num_layers=4"]
    assert rows(plan([LARGE, *layout, "model.vocab_size=50257"], 2))["own"]["Bubble"] == "50.0%"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--gpus 1", "the leanest needs"),
        ("--gpus 12", "do not fill nodes of 8"),
        ("--gpus 7 model.num_layers=2", "a multiple of their number"),
    ],
)
def test_when_nothing_can_run(arguments, message):
    result = megalith("plan", LARGE, "model.vocab_size=50257", *arguments.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_neither_data_nor_tokenizer_need_exist():
    result = megalith("plan", ROOT / "configs" / "bert-small.yaml", "--gpus", 1)
    assert "30,522 tokens are assumed" in result.stderr
    assert rows(result.stdout)["1"]["Data"] == "1"


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.stem)
def test_a_large_config_fits_the_cards_that_it_names(path):
    named = re.search(r"^# .*?(\d+) x (\d+) GB", path.read_text(), re.MULTILINE)
    assert bool(named) != ("small" in path.stem or "finetune" in path.stem)
    if named:
        config = load_settings_without_data([path, "model.vocab_size=50304"]).config
        gpus, memory = map(int, named.groups())
        place = own_placement(config, workload(config), gpus, min(gpus, 8))
        assert is_possible(place) and fullest_rank(place).total <= USABLE_SHARE * memory * 2**30


def test_check_says_when_a_run_does_not_fit(configs, tmp_path):
    def checked(*more):
        sizes = "model.num_layers=32 model.hidden_size=4096 batch.micro_size=1 precision.dtype=bf16"
        return megalith("check", configs["gpt"], f"run_dir={tmp_path}", *sizes.split(), "--gpus", 8, *more)

    for more in ((), ("--gpu-memory", 94)):
        result = checked(*more)
        assert result.exit_code == 2 and "does not fit" in result.stderr and "megalith plan" in result.stderr
    needed = float(re.search(r"about (\d+) GiB", result.stderr)[1])
    assert needed > 16 * 12 * 32 * 4096**2 / 2**30  # Weights, gradients and two moments.
    assert "unlikely to fit" in checked("--gpu-memory", needed + 2).stdout
    within_nodes = ("parallel.sharding=full", "parallel.shard_within_node=true")
    assert "No problems found" in checked(*within_nodes).stdout
    assert checked(*within_nodes, "--gpus-per-node", 1).exit_code == 2
