"""Every layout gives the run that one process gives."""

import pytest

from megalith.train import TrainError
from tests.train.runs import CALM_ADAM, DROPOUT, assert_same_run

# Each family's hard cases: odd vocabularies and layer counts, gated MLPs, grouped queries, relative positions.
MODELS = {
    "bert": "model.num_layers=5",
    "hdf5": "model.num_layers=3 model.norm_position=post model.sentence_head_layers=0",
    "gpt": "model.num_layers=5 model.num_heads=8 model.num_kv_heads=4 model.positions=rotary model.gated=true "
    "model.norm=rmsnorm data.reset_attention_mask=true data.eod_mask_loss=true batch.ramp=[4,4,4]",
    "moe": "model.num_layers=4 model.moe.top_k=2 model.moe.capacity_factor=1 model.moe.balance_weight=1",
    "pairs": "model.num_layers=3 model.positions=relative model.max_positions=512 model.final_dropout=true",
}
COMMON = (CALM_ADAM, "batch.micro_size=2", "duration.steps=3", "validation.batches=2")


def layout(text):
    """For example "4 tensor=2 memory.recompute=full": the ranks, then fields of `parallel` or of other sections."""
    ranks, *fields = text.split()
    return [
        f"hardware.devices={ranks}",
        *(f if "." in f.partition("=")[0] else f"parallel.{f}" for f in fields),
    ]


FOR_EVERY_FAMILY = [
    "2 tensor=2",
    "4 tensor=4 sequence=true",
    "2 pipeline=2",
    "2 pipeline=2 virtual_stages=2",
    "2 sharding=optimizer",
    "2 sharding=full",
    "8 tensor=2 sequence=true pipeline=2 sharding=optimizer",
]
CASES = [
    *((kind, text) for kind in ("bert", "gpt", "moe", "pairs") for text in FOR_EVERY_FAMILY),
    ("hdf5", "4 tensor=2 sequence=true pipeline=2"),
    ("bert", "4 pipeline=2 virtual_stages=2 sharding=full memory.recompute=full memory.recompute_layers=2"),
    ("gpt", "4 pipeline=2 virtual_stages=2"),
    ("gpt", "2 sharding=gradients memory.recompute=full memory.recompute_layers=2"),
    ("moe", "2 expert=2"),
    ("moe", "4 expert=2 sharding=full memory.recompute=full"),
    ("moe", "8 expert=2 tensor=2 pipeline=2"),
    ("pairs", "3 pipeline=3 encoder_stages=1"),
    ("pairs", "4 pipeline=2 encoder_stages=1 virtual_stages=2 sharding=full"),
]


@pytest.mark.parametrize(("kind", "text"), CASES)
def test_a_layout_matches_one_process(run, baseline, kind, text):
    settings = (
        *MODELS[kind].split(),
        *COMMON,
        *(["batch.micro_size=1"] if "expert=2 sharding" in text else []),
    )
    actual, expected = run(kind, *settings, *layout(text)), baseline(kind, *MODELS[kind].split(), *COMMON)
    assert_same_run(actual, expected, 1e-5)
    for name in ("expert_load", "validation_exact_string_match"):
        assert actual.column(name) == expected.column(name)


def test_the_other_expert_settings_under_tensor_and_expert_parallelism(run):
    settings = (
        "model.moe.router=expert_choice",
        "model.moe.residual_network=true",
        "model.gated=true",
        *COMMON,
    )
    split = layout("4 tensor=2 sequence=true expert=2")
    assert_same_run(run("moe", *settings, *split), run("moe", *settings), 1e-5)


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        ("bert", "4 tensor=2 pipeline=2", "2 sharding=full"),
        ("pairs", "1", "4 tensor=2 pipeline=2 virtual_stages=2"),
        ("moe", "2 expert=2 sharding=optimizer", "1"),
    ],
)
def test_a_run_moves_between_layouts(run, baseline, kind, first, second):
    settings = (*MODELS[kind].split(), *COMMON)
    run(kind, *settings, *layout(first), "duration.pause_every=2", name="moved")
    assert_same_run(run(kind, *settings, *layout(second), name="moved"), baseline(kind, *settings), 1e-5)


@pytest.mark.parametrize("kind", ["gpt", "pairs"])
def test_bf16_weights_on_a_combined_layout(run, baseline, kind):
    settings = (*MODELS[kind].split(), *COMMON)
    half = ("precision.dtype=bf16", "precision.half_weights=true", f"precision.fp32_residual={kind == 'gpt'}")
    actual = run(kind, *settings, *half, *layout("4 tensor=2 sequence=true pipeline=2"))
    for name in ("loss", "grad_norm"):
        assert actual.column(name) == pytest.approx(baseline(kind, *settings).column(name), rel=0.05)


@pytest.mark.parametrize("text", ["1", "4 tensor=2 pipeline=2"])
def test_with_dropout_saving_memory_changes_nothing(run, text):
    settings = (*MODELS["gpt"].split(), *COMMON, *DROPOUT, "model.ffn_dropout=0.1", *layout(text))
    block = "memory.recompute_method=block memory.recompute_layers=2 memory.fewer_layers_per_stage=1"
    expected = run("gpt", *settings)
    for memory in (
        "memory.recompute=selective memory.offload=true memory.offload_weights=true",
        f"memory.recompute=full {block} memory.partial_micro_batches=1",
    ):
        assert_same_run(run("gpt", *settings, *memory.split()), expected)


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("gpt", "6 tensor=3", r"(?s)does not divide model.num_heads.*would work: parallel.tensor="),
        ("gpt", "1 tensor=2", r"(?s)does not divide the 1 ranks.*would work: hardware.devices=2"),
        ("gpt", "4 pipeline=4", r"(?s)some would have no layer.*would work: parallel.pipeline=2"),
        ("gpt", "2 expert=2", "does not divide model.moe.num_experts"),
        ("moe", "2 expert=4", r"(?s)2 data-parallel ranks.*would work: parallel.expert=2"),
        ("gpt", "1 virtual_stages=2", "needs parallel.pipeline above 1"),
        ("gpt", "2 pipeline=2 encoder_stages=1", "for T5 only"),
    ],
)
def test_an_impossible_layout_is_refused_with_ones_that_work(run, kind, text, expected):
    with pytest.raises(TrainError, match=expected):
        run(kind, *layout(text), "batch.micro_size=1", "batch.global_size=12")
