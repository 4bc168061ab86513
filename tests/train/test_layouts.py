"""Every layout gives the run that one process gives."""

import pytest

from megalith.train import TrainError
from tests.train.runs import CALM_ADAM, DROPOUT, assert_same_run, layout, scores_of

# Each family's hard cases: gated MLPs, grouped queries, ramp-up, dropped tokens, relative positions.
MODELS = {
    "bert": "",
    "hdf5": "model.norm_position=post model.sentence_head_layers=0",
    "gpt": "model.num_heads=8 model.num_kv_heads=4 model.positions=rotary model.gated=true "
    "model.norm=rmsnorm data.reset_attention_mask=true data.eod_mask_loss=true batch.ramp=[4,4,4]",
    "moe": "model.moe.top_k=2 model.moe.capacity_factor=1 model.moe.balance_weight=1",
    "pairs": "model.positions=relative model.max_positions=512 model.final_dropout=true",
}
# With no pipeline, a plain one and an interleaved one. Most do not divide evenly.
LAYERS = {"bert": (2, 3, 5), "hdf5": (2, 3, 5), "gpt": (2, 3, 5), "moe": (2, 4, 4), "pairs": (1, 2, 3)}


def model(kind, text):
    """The settings of a run that is just deep enough for this layout, since each layer's collectives cost time."""
    layers = LAYERS[kind][("pipeline" in text) + ("virtual" in text)]
    short = ("duration.steps=3", "validation.batches=1", "validation.test_batches=0")
    return (*MODELS[kind].split(), f"model.num_layers={layers}", CALM_ADAM, *short)


HALVES = "batch.micro_size=2"
FOR_EVERY_FAMILY = [
    "4 tensor=4 sequence=true",
    f"2 pipeline=2 virtual_stages=2 {HALVES}",
    f"2 sharding=full {HALVES}",
]
# Other families meet these in the tests below, as parts of larger layouts, and alone among the slow tests.
QUICK_FOR_GPT = [
    "2 tensor=2",
    f"2 pipeline=2 {HALVES}",
    f"2 sharding=optimizer {HALVES}",
    f"8 tensor=2 sequence=true pipeline=2 sharding=optimizer {HALVES}",
]
CASES = [
    *(
        (kind, text)
        for kind in ("bert", "gpt", "moe", "pairs")
        for text in (*FOR_EVERY_FAMILY, *QUICK_FOR_GPT)
    ),
    ("hdf5", "4 tensor=2 sequence=true pipeline=2"),
    ("bert", f"4 pipeline=2 virtual_stages=2 sharding=full memory.recompute=full {HALVES}"),
    ("gpt", f"2 sharding=gradients memory.recompute=full memory.recompute_layers=2 {HALVES}"),
    ("moe", f"2 expert=2 {HALVES}"),
    ("moe", f"4 expert=2 sharding=full memory.recompute=full {HALVES}"),
    ("moe", f"8 expert=2 tensor=2 pipeline=2 {HALVES}"),
    ("pairs", "3 pipeline=3 encoder_stages=1"),
    ("pairs", "4 pipeline=2 encoder_stages=1 virtual_stages=2 sharding=full"),
]


def marked(kind, text):
    is_slow = kind != "gpt" and (text.startswith("8") or text in QUICK_FOR_GPT)
    return pytest.param(kind, text, marks=[pytest.mark.slow] * is_slow)


@pytest.mark.parametrize(("kind", "text"), [marked(*case) for case in CASES])
def test_a_layout_matches_one_process(run, baseline, kind, text):
    actual, expected = run(kind, *model(kind, text), *layout(text)), baseline(kind, *model(kind, text))
    assert_same_run(actual, expected, 1e-5, scores_of(kind))
    for name in ("expert_load", "validation_exact_string_match"):
        assert actual.column(name) == expected.column(name)


LATER_OPTIONS = {
    "documents": (
        "gpt",
        "model.positions=rotary model.num_kv_heads=2 model.qk_norm=true model.bias=false model.qkv_bias=true "
        "model.window=5 model.logit_softcap=2 model.z_loss=0.1 model.embedding_norm=true "
        "data.reset_attention_mask=true data.reset_position_ids=true data.seq_length=23",
    ),
    "experts": (
        "moe",
        "model.moe.layers=[0,1] model.moe.top_k=2 model.moe.scores=sigmoid model.moe.bias_rate=0.05 "
        "model.moe.shared_size=8 model.moe.shared_gate=true model.moe.ffn_size=16 model.moe.z_weight=0.1 "
        "model.positions=alibi model.branches=parallel_one_norm",
    ),
    "encoder": ("bert", "model.norm_position=stream model.positions=alibi model.qk_norm=true"),
    "shared": ("pairs", "model.share_positions=true model.num_layers=1"),
    "relative": (
        "pairs",
        "model.positions=relative model.max_positions=512 model.scale_by_layer=true model.num_layers=1",
    ),
}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("documents", "4 tensor=2 context=2"),
        ("experts", "4 tensor=2 sequence=true context=2 expert=2 memory.recompute=full"),
        ("encoder", "4 context=2 pipeline=2 sharding=full"),
        ("shared", "2 pipeline=2"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("documents", "8 tensor=2 sequence=true context=2 pipeline=2 sharding=optimizer"),
                ("experts", "4 tensor=2 pipeline=2"),
                ("relative", "4 tensor=2 context=2"),
                ("shared", "4 context=2 sharding=gradients"),
            ]
        ),
    ],
)
def test_context_parallelism_and_todays_blocks_match_one_process(run, baseline, name, text):
    kind, options = LATER_OPTIONS[name]
    settings = (
        *options.split(),
        CALM_ADAM,
        "duration.steps=3",
        "validation.batches=1",
        "validation.test_batches=0",
    )
    actual, expected = run(kind, *settings, *layout(text)), baseline(kind, *settings)
    assert_same_run(actual, expected, 1e-5)
    for column in ("expert_load", "validation_exact_string_match"):
        assert actual.column(column) == expected.column(column)


def test_the_experts_bias_and_a_stack_that_the_ranks_do_not_divide_resume_on_other_contexts(run):
    settings = (
        *LATER_OPTIONS["experts"][1].split(),
        "model.moe.num_experts=3",
        CALM_ADAM,
        "duration.steps=3",
    )
    often = ("validation.every=1", "memory.recompute=full", "duration.pause_every=1")
    for text in ("2 context=2 sharding=optimizer", "1", "2 sharding=full"):
        moved = run("moe", *settings, *often, *layout(text), name="moved")
    expected = run("moe", *settings)
    assert moved.column("loss") == pytest.approx(expected.column("loss"), rel=1e-5)
    bias = "decoder.blocks.0.mlp.router.choice_bias"
    assert moved.weights[bias].any() and moved.weights[bias].equal(expected.weights[bias])


def test_the_other_expert_settings_under_tensor_and_expert_parallelism(run):
    others = ("model.moe.router=expert_choice", "model.moe.residual_network=true", "model.gated=true")
    settings = (*others, CALM_ADAM, "duration.steps=3", "validation.batches=1")
    split = layout("4 tensor=2 sequence=true expert=2")
    assert_same_run(run("moe", *settings, *split), run("moe", *settings), 1e-5)


@pytest.mark.parametrize(
    ("kind", "home", "away"),
    [
        ("bert", "2 tensor=2", "4 pipeline=2 sharding=full"),
        ("gpt", "1", "4 tensor=4"),
        ("pairs", "1", "4 tensor=2 pipeline=2 virtual_stages=2"),
        ("moe", "2 expert=2 sharding=optimizer", "2 pipeline=2"),
    ],
)
def test_a_run_moves_to_another_layout_and_back(run, baseline, kind, home, away):
    settings = model(kind, away)
    for step, text in enumerate((home, away, home), 1):
        moved = run(kind, *settings, *layout(text), "duration.pause_every=1", name="moved")
        assert moved.steps_with("loss")[-1] == step
    assert_same_run(moved, baseline(kind, *settings), 1e-5)
    assert len(moved.weights["embedding.weight"]) % 4  # Megatron would pad it differently on each layout.


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (
            "gpt",
            "4 tensor=2 sequence=true pipeline=2 precision.fp32_residual=true precision.half_softmax=true",
        ),
        ("pairs", "4 pipeline=2 sharding=optimizer precision.reduce_dtype=bf16"),
    ],
)
def test_bf16_weights_on_a_combined_layout(run, baseline, kind, text):
    actual = run(
        kind, *model(kind, text), *layout(text), "precision.dtype=bf16", "precision.half_weights=true"
    )
    for name in ("loss", "grad_norm"):
        expected = baseline(kind, *model(kind, text)).column(name)
        assert actual.column(name) == pytest.approx(expected, rel=0.05)
        assert actual.column(name) != pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("text", "setting"), [("1", "fp32_residual=true"), ("1", "half_softmax=true"), ("2", "reduce_dtype=bf16")]
)
def test_each_setting_of_half_precision_changes_the_rounding(run, text, setting):
    half = ("precision.dtype=bf16", "precision.half_weights=true", "duration.steps=1", "validation.batches=0")
    usual, changed = (
        run("gpt", *half, *layout(text), *more).column("grad_norm") for more in ([], [f"precision.{setting}"])
    )
    assert usual != changed == pytest.approx(usual, rel=0.05)


@pytest.mark.parametrize("text", ["1", "4 tensor=2 pipeline=2"])
def test_with_dropout_saving_memory_changes_nothing(run, text):
    settings = (
        *model("gpt", "pipeline"),
        *DROPOUT,
        "model.ffn_dropout=0.1",
        "duration.steps=2",
        *layout(text),
    )
    block = "memory.recompute_method=block memory.fewer_layers_per_stage=1"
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
        ("gpt", "2 expert=2", "GPT declares no experts"),
        ("moe", "2 expert=4", r"(?s)2 data-parallel ranks.*would work: parallel.expert=2"),
        ("gpt", "1 virtual_stages=2", "needs parallel.pipeline above 1"),
        ("gpt", "2 pipeline=2 encoder_stages=1", "for T5 only"),
    ],
)
def test_an_impossible_layout_is_refused_with_ones_that_work(run, kind, text, expected):
    with pytest.raises(TrainError, match=expected):
        run(kind, *layout(text), "batch.micro_size=1", "batch.global_size=12")
