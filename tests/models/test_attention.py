"""Every path of the attention operator that a CPU can run, against the formula in fp64."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from megalith.models.ops import cpu_attention, devices, padded_attention
from tests.models import kernels
from tests.models.attention_cases import Case


@st.composite
def cases(draw):
    layout = draw(st.sampled_from(["rows", "documents", "branches", "cross"]))
    shapes = {
        "heads": draw(st.sampled_from([(2, 2), (4, 2)])),
        "widths": draw(st.sampled_from([(8, 8), (16, 8), (8, 16)])),
    }
    if layout == "cross":  # Either side of a row may be empty.
        rows = draw(st.lists(st.lists(st.integers(0, 6), min_size=2, max_size=2), max_size=3))
        return Case([[2, 3], *rows], layout, **shapes)
    rows = draw(st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=3), min_size=1, max_size=3))
    causal = layout == "branches" or draw(st.booleans())
    window, bias = draw(st.none() | st.integers(1, 6)), draw(st.sampled_from([None, None, "table", "alibi"]))
    return Case(rows, layout, causal, window, bias, dropout=draw(st.sampled_from([0, 0, 0.25])), **shapes)


@pytest.mark.parametrize("path", ["reference", "padded", "loop", "flash"])
@settings(max_examples=50)
@given(cases())
@example(Case([[9, 8], [9, 8]], window=3))
@example(Case([[9, 8], [3]], causal=True, window=4, heads=(4, 2), dropout=0.25))
@example(Case([[0, 3, 2], [4, 1, 2]], "branches", causal=True, window=3, bias="table"))
def test_attention_is_the_formula(path, case):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(padded_attention, "SMALLEST_WINDOW_BLOCK", 2)
        patch.setattr(padded_attention, "CAUSAL_BAND", 4)
        patch.setattr(cpu_attention, "_loop_pays", lambda *_: path == "loop")
        if path == "flash":
            kernels.stand_in_for_flash(patch)
        case.assert_right(reference=path == "reference")


@settings(max_examples=20)
@given(cases())
@example(Case([[3, 9], [0, 2], [2, 0], [4, 8], [1, 1]], "cross", dropout=0.25))
@example(Case([[9, 1, 2], [8, 5]], "documents", causal=True, heads=(4, 2), dropout=0.25))
def test_half_precision_in_groups_or_one_by_one_is_the_formula(case):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_attention, "_LENGTH_STEP", 3)
        patch.setattr(cpu_attention, "_loop_pays", lambda *_: True)
        case.assert_right(dtype=torch.float16, tolerance=3e-3)


def scores_computed(case):
    """Dropout makes the CPU write its products out, where they can be counted."""
    case.dropout = 0.1
    with FlopCounterMode(display=False) as counter:
        case.attend(*case.leaves())
    return counter.get_total_flops() / (4 * case.heads[0] * case.widths[0])


@pytest.mark.parametrize("rows", [[[1024]], [[1024], [700]]])
def test_a_cpu_skips_the_scores_outside_a_window(rows):
    assert 0 < scores_computed(Case(rows, window=65)) <= 200 * sum(map(sum, rows))


def test_a_cpu_pads_only_where_that_wastes_little():
    assert scores_computed(Case([[300], [20], [30]])) == 300**2 + 20**2 + 30**2
    assert scores_computed(Case([[20], [2]])) == 2 * 20**2


@pytest.mark.parametrize("layout", ["rows", "documents", "branches"])
def test_torch_accepts_the_call_of_its_variable_length_kernel(layout, monkeypatch):
    """The meta device checks the signature and the shapes, and has no values that the host could wait for."""
    monkeypatch.setattr(devices, "has_flash", lambda _: True)
    case = Case([[3, 2, 2], [4]], layout, causal=True, window=3, heads=(4, 2), widths=(16, 8), dropout=0.1)
    leaves = [leaf.to("meta", torch.bfloat16) for leaf in case.leaves()]
    with FlopCounterMode(display=False, custom_mapping=kernels.COUNTS_FLASH_CALLS) as counter:
        output = case.attend(*leaves)
    assert counter.get_total_flops() == 1 and output.shape == (11, 4, 8)
    assert [each.shape for each in torch.autograd.grad(output.sum(), leaves)] == [
        each.shape for each in leaves
    ]


@pytest.mark.parametrize("bias", ["table", "alibi"])
def test_a_gpu_gives_position_biases_to_the_triton_kernel(bias, monkeypatch):
    """test_triton_kernels.py checks the values."""
    for name in ("has_flash", "has_triton"):
        monkeypatch.setattr(devices, name, lambda _: True)
    monkeypatch.setattr("megalith.models.ops.attention.attend_in_rows", None)
    case = Case([[3, 2], [4]], "documents", causal=True, bias=bias, heads=(4, 2), dropout=0.1)
    leaves = [leaf.to("meta", torch.bfloat16) for leaf in case.leaves()]
    gradients = torch.autograd.grad(case.attend(*leaves).sum(), leaves)
    assert [each.shape for each in gradients] == [each.shape for each in leaves]
