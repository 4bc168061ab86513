"""Each fast path gives the plain path's run. tests/gpu does the same with the real kernels."""

import json
import math
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from megalith.models import build_model, prepare_batch
from megalith.train import load_settings, train
from megalith.train.engine.engine import Engine
from megalith.train.model.specs import flops
from megalith.train.model.transforms.apex import has_apex
from megalith.train.preflight.job import prepare_job
from tests.models.kernels import stand_in_for_flash
from tests.ranks import on_ranks
from tests.support import megalith
from tests.train import cuda_graphs, stand_ins
from tests.train.probes import probe, take_step
from tests.train.runs import CALM_ADAM, DROPOUT, Run, assert_same_run

COMPILED = ("hardware.compile=true", "hardware.compile_backend=eager")
RELATIVE = ("model.positions=relative", "model.max_positions=512")
NO_VALIDATION = ("validation.batches=0", "validation.test_batches=0")


def train_and_count_graphs(settings):
    """The number of graphs, and the reasons for any breaks."""
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    train(settings)
    return counters["stats"]["unique_graphs"], dict(counters["graph_break"])


# Two graphs are the loss's. T5 has two kinds of block. BERT's last block serves only the masked tokens,
# which need no padding when every row has equally many.
@pytest.mark.parametrize(("kind", "graphs"), [("gpt", 3), ("bert", 5), ("pairs", 4)])
def test_compiled_blocks_take_every_length_without_compiling_again(configs, baseline, tmp_path, kind, graphs):
    settings = (CALM_ADAM, *NO_VALIDATION, "batch.micro_size=8", "duration.steps=6")
    fast = (
        *COMPILED,
        "memory.recompute=selective",
        f"parallel.sharding={'full' if kind == 'pairs' else 'none'}",
    )
    counts = train_and_count_graphs([configs[kind], f"run_dir={tmp_path}", *settings, *fast])
    assert counts == (graphs, {})
    assert_same_run(Run(tmp_path), baseline(kind, *settings), 1e-5, scores=())


@pytest.mark.parametrize(
    ("kind", "shared", "graphs"), [("pairs", RELATIVE, 4), ("gpt", ("data.reset_attention_mask=true",), 3)]
)
def test_variable_length_attention_gives_the_same_run_in_as_few_graphs(
    configs, baseline, tmp_path, monkeypatch, kind, shared, graphs
):
    settings = (
        CALM_ADAM,
        *NO_VALIDATION,
        *shared,
        "model.head_size=16",
        "batch.micro_size=8",
        "duration.steps=6",
    )
    expected = baseline(kind, *settings)
    stand_in_for_flash(monkeypatch)
    assert train_and_count_graphs([configs[kind], f"run_dir={tmp_path}", *settings, *COMPILED]) == (
        graphs,
        {},
    )
    assert_same_run(Run(tmp_path), expected, 1e-5, scores=())


def test_dropout_breaks_no_graph_under_tensor_parallelism(configs, tmp_path):
    settings = (CALM_ADAM, *NO_VALIDATION, *DROPOUT, "model.ffn_dropout=0.1", "parallel.tensor=2")
    counts = on_ranks(
        train_and_count_graphs, 2, [configs["gpt"], f"run_dir={tmp_path}", *settings, *COMPILED]
    )[0]
    assert counts == (3, {})


@pytest.mark.slow
def test_compiled_experts_that_are_dealt_out_get_their_gradients(run, baseline):
    settings = (CALM_ADAM, *NO_VALIDATION)
    dealt_out = run("moe", *settings, "hardware.devices=2", "parallel.expert=2", *COMPILED)
    assert_same_run(dealt_out, baseline("moe", *settings), 1e-5, scores=())


@pytest.mark.slow
def test_blocks_compile_whole_under_tensor_parallelism_and_full_sharding(configs, baseline, tmp_path):
    settings = (CALM_ADAM, *NO_VALIDATION)
    layout = ("parallel.tensor=2", "parallel.sequence=true", "parallel.sharding=full")
    arguments = [configs["gpt"], f"run_dir={tmp_path}", *settings, *layout, *COMPILED]
    counts = on_ranks(train_and_count_graphs, 4, arguments)[0]
    assert counts == (3, {})
    assert_same_run(Run(tmp_path), baseline("gpt", *settings), 1e-5, scores=())


@pytest.mark.parametrize(
    "extra",
    [
        ("model.norm=rmsnorm", "optimizer.clip=0.1"),
        ("precision.dtype=fp16", "precision.initial_scale=4e5", "precision.hysteresis=1"),
    ],
)
def test_apex_gives_the_same_run_and_shares_checkpoints(run, baseline, monkeypatch, extra):
    settings = (CALM_ADAM, "duration.steps=9", *extra)
    expected, norms, updates = (
        baseline("bert", *settings),
        stand_ins.FusedLayerNorm.calls,
        stand_ins.FusedAdam.calls,
    )
    stand_ins.install_apex(monkeypatch)
    for kernels in ("apex", "torch", "apex"):
        moved = run("bert", *settings, "duration.pause_every=3", f"hardware.kernels={kernels}", name="moved")
    is_fp16 = "precision.dtype=fp16" in extra
    assert not any(expected.column("skipped"))
    assert_same_run(moved, expected, 5e-3 if is_fp16 else 1e-5)
    assert stand_ins.FusedLayerNorm.calls > norms and (stand_ins.FusedAdam.calls > updates + 6) == is_fp16


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        pytest.param(
            "hardware.kernels=apex",
            "APEX_CUDA_EXT=1 pip install",
            marks=pytest.mark.skipif(has_apex(), reason="Apex is installed"),
        ),
        ("hardware.attention=cudnn", "needs a GPU"),
        ("precision.tf32=true", "needs a GPU"),
        ("precision.tf32=true precision.dtype=bf16", "needs precision.dtype to be fp32"),
        ("hardware.cuda_graphs=true", "needs a GPU"),
        ("hardware.cuda_graphs=true memory.offload=true", "cannot be used with memory.offload"),
        (
            "hardware.cuda_graphs=true memory.recompute=full model.hidden_dropout=0.1",
            "cannot be used with memory.recompute together with dropout",
        ),
        ("log.profile_steps=[1,2] log.profile_ranks=[1]", "between 0 and 0"),
    ],
)
def test_a_fast_path_that_cannot_work_is_refused(configs, tmp_path, settings, message):
    result = megalith("train", configs["gpt"], f"run_dir={tmp_path}", *settings.split())
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.parametrize("kernel", ["flash", "math"])
def test_the_trace_holds_the_chosen_steps_and_the_chosen_attention_kernel(run, baseline, kernel):
    result = run("gpt", CALM_ADAM, "log.profile_steps=[2,3]", f"hardware.attention={kernel}")
    trace = json.loads((result.folder / "profile" / "steps-2-3-rank-0.json").read_text())
    names = {event.get("name", "") for event in trace["traceEvents"]}
    assert {name for name in names if name.startswith("step ")} == {"step 2", "step 3"}
    assert any("flash" in name for name in names) == (kernel == "flash")
    assert_same_run(result, baseline("gpt", CALM_ADAM), 1e-5)


@pytest.mark.parametrize("kind", ["bert", "moe", "pairs"])
def test_a_step_reads_nothing_back_before_its_update_is_under_way(run, monkeypatch, kind):
    steps, step = [], Engine.step

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            steps[-1].append(operator)
            return operator(*args, **kwargs or {})

    def watched(*arguments, **options):
        steps.append([])
        with Watch():
            return step(*arguments, **options)

    monkeypatch.setattr(Engine, "step", watched)
    stand_ins.take_no_cpu_shortcuts(monkeypatch)
    run(kind, *DROPOUT, *NO_VALIDATION, "duration.steps=2")
    operators = steps[-1]
    first_read = next(place for place, operator in enumerate(operators) if cuda_graphs.reads_values(operator))
    assert first_read > max(place for place, operator in enumerate(operators) if "adam" in str(operator))


@pytest.mark.parametrize("kind", ["gpt", "t5"])
def test_needed_flops_agree_with_torchs_count(configs, kind):
    """Without padding, torch counts the same products."""
    job = prepare_job(load_settings([configs[kind]]).config)
    config, batch = job.config.model, job.samples.batch(np.arange(1))
    model, inputs = build_model(config), prepare_batch(config, batch).inputs
    # A product with one column is the sum for a bias.
    in_place = {torch.ops.aten.baddbmm_: lambda _, a, b, **__: 2 * math.prod(a) * b[-1] * (b[-1] > 1)}
    counter = FlopCounterMode(display=False, custom_mapping=in_place)
    with counter, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        model(**inputs)["token_loss"].backward()
    assert flops.step_flops(config, flops.token_counts(batch)) == counter.get_total_flops()


def test_mfu_is_logged_on_a_known_card(run, baseline, monkeypatch):
    assert "mfu" not in baseline("gpt").rows[0]
    monkeypatch.setattr("megalith.train.devices.device_name", lambda _: "NVIDIA H100 80GB HBM3")
    row = run("gpt", "precision.dtype=bf16", "duration.steps=1").rows[0]
    per_token = 6 * (2 * 12 * 16**2 + 16 * 71) + 12 * 2 * 24 * 16
    assert row["mfu"] == pytest.approx(per_token * row["tokens_per_second"] / 989e12, rel=0.01)


def half_weight_gradients(job, world):
    """Compares a step whose products add to `main_grad` with one that leaves every gradient to autograd."""
    results = []
    for way in (nullcontext(), patch("megalith.parallel.data_parallel.flat._accumulate_in_products")):
        with way:
            engine = Engine(job, world)
        with patch.object(
            Engine, "_update", lambda self, *_: results.append(self.model.parallel.gradients())
        ):
            take_step(engine, job, world)
    for name, direct in results[0].items():
        # Autograd rounds a table's gradient to half precision before it is added.
        rounding = 2**-7 * direct.abs().max() if "embedding" in name or "token_head" in name else 0
        torch.testing.assert_close(direct, results[1][name], rtol=0, atol=float(rounding))


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("moe", "4 expert=2 pipeline=2 model.tie_embeddings=false"),
        # So many experts that some are idle in the first micro-batch, and some in a later one.
        ("moe", "1 model.moe.num_experts=64 model.gated=true memory.recompute=full memory.offload=true"),
        pytest.param(
            "moe",
            "2 tensor=2 hardware.compile=true hardware.compile_backend=aot_eager memory.recompute=full",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "gpt",
            "2 tensor=2 hardware.compile=true hardware.compile_backend=aot_eager model.gated=true",
            marks=pytest.mark.slow,
        ),
        ("t5", "4 pipeline=2 virtual_stages=2 sharding=optimizer memory.recompute=full"),
        ("bert", "1 precision.fp32_residual=true memory.offload=true"),
    ],
)
def test_accumulating_in_the_products_gives_autograds_gradients(configs, kind, text):
    half = (
        "precision.dtype=bf16",
        "precision.half_weights=true",
        "batch.micro_size=2",
        "batch.global_size=12",
    )
    probe(half_weight_gradients, configs[kind], text, *half)
