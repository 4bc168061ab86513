"""What each layout and memory setting costs a rank: bytes held and collectives called, both measured."""

import functools

import pytest

from tests.train.probes import bytes_held, collectives_of_a_step, probe

LAYERS, HIDDEN, HEADS, ROWS, LENGTH = 4, 32, 4, 2, 24
LAYER_INPUT = 4 * ROWS * LENGTH * HIDDEN
BOUNDARIES = 4 * (ROWS + 1)  # Where the sequences start, which only a recomputed pass must keep.
MATRICES = 12 * HIDDEN * HIDDEN  # Numbers in one layer's.


@pytest.fixture(scope="module")
def held(configs):
    """Rank 0's bytes over a step of two micro-batches."""

    @functools.cache
    def measure(text, kind="gpt"):
        sizes = f"model.num_layers={LAYERS} model.hidden_size={HIDDEN} model.attention_dropout=0.1"
        batch = f"batch.micro_size={ROWS} batch.global_size=null batch.accumulation=2"
        return probe(bytes_held, configs[kind], text, *sizes.split(), *batch.split())[0]

    return measure


@pytest.mark.parametrize("text", ["2 tensor=2", "2 pipeline=2", "2 sharding=gradients", "2 sharding=full"])
def test_two_ranks_halve_weights_and_optimizer_state_and_never_hold_the_whole(held, text):
    whole = held("1")["resting"]
    assert 0.5 <= held(text)["resting"] / whole < 0.54  # Norms and a tied embedding are on both.
    assert held(text)["building"] - held(text)["resting"] <= 4 * 4 * HIDDEN * HIDDEN  # The largest tensor.


@pytest.mark.parametrize(
    ("text", "per_parameter"),
    [
        ("2", 12 + 4),
        ("1 precision.dtype=bf16 precision.half_weights=true", 12 + 2 + 4),
        ("2 sharding=optimizer", 12 / 2 + 4 + 4),
        ("2 sharding=optimizer precision.dtype=bf16 precision.half_weights=true", 12 / 2 + 2 + 4),
    ],
)
def test_flat_buffers_hold_one_working_copy_and_one_gradient_and_never_the_whole_masters(
    held, text, per_parameter
):
    parameters = held("1")["resting"] / 12
    assert 1 <= held(text)["resting"] / parameters / per_parameter < 1.04  # Small parameters are padded.
    assert held(text)["building"] - held(text)["resting"] <= 4 * 4 * HIDDEN * HIDDEN


def test_expert_parallelism_halves_the_experts(held):
    expert = 8 * HIDDEN * HIDDEN + 5 * HIDDEN
    elsewhere = (LAYERS // 2) * 2 * expert
    spared = held("2", "moe")["resting"] - held("2 expert=2", "moe")["resting"]
    assert spared == 16 * elsewhere  # A weight, its gradient and its two moments.


def test_each_stage_of_zero_spares_something_more(held):
    optimizer, gradients, full = (
        held(f"2 sharding={what}")["extra"] for what in ("optimizer", "gradients", "full")
    )
    weights = held("1")["resting"] / 3
    assert optimizer[1] == optimizer[0]  # Its gradients are there from the start.
    assert gradients[1] - gradients[0] == pytest.approx(weights / 2, rel=0.01)  # The first pass's gradients.
    resting = held("2 sharding=optimizer")["resting"] - held("2 sharding=gradients")["resting"]
    assert resting + optimizer[1] - gradients[1] >= weights / 2
    assert gradients[0] - full[0] >= 4 * LAYERS * MATRICES


def test_tensor_and_sequence_parallelism_split_activations(held):
    whole, tensor, sequence = (
        held(text)["extra"][0] for text in ("1", "2 tensor=2", "2 tensor=2 sequence=true")
    )
    assert tensor < 0.7 * whole
    assert tensor - sequence >= LAYERS * 2 * LAYER_INPUT / 2  # Half of each norm's input.


def test_recomputation_and_offloading_spare_what_they_claim(held):
    def spared(settings, reference="1"):
        kept = BOUNDARIES * ("recompute" in settings)
        return held(reference)["extra"][0] - held(f"{reference} {settings}")["extra"][0] + kept

    layer = spared("memory.recompute=full") / LAYERS
    assert LAYERS * layer > 0.85 * held("1")["extra"][0]
    assert spared("memory.recompute=full memory.recompute_layers=2") == LAYERS * layer + 2 * LAYER_INPUT
    assert (
        spared("memory.recompute=full memory.recompute_method=block memory.recompute_layers=3") == 3 * layer
    )
    assert 4 * ROWS * HEADS * LENGTH**2 <= spared("memory.recompute=selective") / LAYERS < layer / 2
    assert spared("memory.offload=true") == (LAYERS - 1) * (layer + LAYER_INPUT)
    assert spared("memory.offload=true memory.offload_layers=1") == layer + LAYER_INPUT
    only_weights = "memory.offload=true memory.offload_activations=false memory.offload_weights=true"
    assert spared(only_weights, "1 precision.dtype=bf16") == (LAYERS - 1) * 2 * MATRICES


def test_a_pipeline_recomputes_less_on_later_ranks_and_in_partial_micro_batches(configs):
    def at_first_backward(*more):
        sizes = (f"model.num_layers={LAYERS}", f"model.hidden_size={HIDDEN}", f"batch.micro_size={ROWS}")
        block = "2 pipeline=2 memory.recompute=full memory.recompute_method=block batch.global_size=4"
        return [rank["extra"][0] for rank in probe(bytes_held, configs["gpt"], block, *sizes, *more)]

    first, last = at_first_backward()
    same_first, larger_last = at_first_backward("memory.fewer_layers_per_stage=1")
    layer = larger_last - last
    assert (same_first, layer > 10 * LAYER_INPUT) == (first, True)
    # The first rank has two micro-batches in flight, and the last rank one.
    assert at_first_backward("memory.partial_micro_batches=1") == [first - layer - BOUNDARIES, last]


BLOCKS, UNITS, MICRO = 2, 3, 2  # The units are the blocks and the root. Each rank has two micro-batches.
COUNTS, NORM, LOSSES = 1, 1, 1
REPLICATED = {"allreduce": COUNTS + NORM + LOSSES}
WHOLE_BATCH = "batch.micro_size=8"


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("gpt", "1", {}),
        ("gpt", "2", {"allreduce": UNITS + COUNTS + NORM + LOSSES}),
        ("gpt", "2 sharding=optimizer", {**REPLICATED, "allgather": UNITS, "reduce_scatter": UNITS}),
        ("gpt", "2 sharding=gradients", {**REPLICATED, "allgather": UNITS, "reduce_scatter": MICRO * UNITS}),
        (
            "gpt",
            "2 sharding=full",
            {**REPLICATED, "allgather": MICRO * (UNITS + BLOCKS), "reduce_scatter": MICRO * UNITS},
        ),
        # Two each way in a block, the embedding's and the head's; and the loss gathers two numbers a token.
        ("gpt", f"2 tensor=2 {WHOLE_BATCH}", {"allreduce": 4 * BLOCKS + 2 + NORM + LOSSES, "allgather": 1}),
        # A block's sums come apart into two halves. The stream is cut and joined, and the norms' gradients summed.
        (
            "gpt",
            f"2 tensor=2 sequence=true {WHOLE_BATCH}",
            {
                "allreduce": 2 + 1 + NORM + LOSSES,
                "allgather": 4 * BLOCKS + 2 + 1,
                "reduce_scatter": 4 * BLOCKS,
            },
        ),
        # Activations and the running loss for each of four micro-batches, and the tied embedding's gradient.
        ("gpt", "2 pipeline=2", {"send": 2 * 4, "recv": 2 * 4, "allreduce": 1 + NORM + LOSSES}),
        # The counts, and the rows there and back in each pass. Each expert has only one copy.
        ("moe", "2 expert=2", {"alltoall": MICRO * (1 + 4), "allreduce": UNITS + COUNTS + NORM + LOSSES}),
    ],
)
def test_a_step_calls_just_these_collectives(configs, kind, text, expected):
    for counted in probe(collectives_of_a_step, configs[kind], text, "batch.micro_size=2"):
        assert counted == expected
