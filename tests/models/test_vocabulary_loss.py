"""Log-probabilities, scores and distillation against formulas on the full logits, whole and split."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from megalith.models.ops import logit_chunks, vocabulary_loss
from megalith.models.ops.logits import Softmax, Teacher
from megalith.models.ops.vocabulary_loss import linear_distillation, linear_log_probs, linear_scores
from megalith.parallel import VocabularyShard, join_world
from tests.models.tiny import assert_close
from tests.ranks import on_ranks

CAPS = st.sampled_from([None, 3.0])


def problem(rows, columns, width=8, seed=0):
    torch.manual_seed(rows + columns + seed)
    operands = torch.randn(rows, width), torch.randn(columns, width), torch.randn(columns)
    return [operand.requires_grad_() for operand in operands], torch.randint(-1, columns, (rows,))


def full_logits(operands, cap):
    logits = F.linear(*(operand.double() for operand in operands))
    return cap * (logits / cap).tanh() if cap else logits


def expected_distillation(operands, labels, softmax, teacher):
    logits, heat = full_logits(operands, softmax.cap)[labels >= 0], teacher.temperature
    target = full_logits(teacher[:3], teacher.cap).masked_fill(teacher.bias.isinf(), -torch.inf)
    target = (target[labels >= 0] / heat).softmax(1).detach()
    entropy = F.cross_entropy(logits, labels[labels >= 0], reduction="sum")
    z_loss = softmax.z_weight * logits.logsumexp(1).square().sum()
    divergence = F.kl_div((logits / heat).log_softmax(1), target, reduction="sum")
    loss = teacher.ce_weight * (entropy + z_loss) + teacher.kl_weight * divergence
    return torch.stack([loss, entropy, z_loss, divergence]).float()


def teacher_for(rows, columns, cap):
    """It is wider than the student, and the last half of its vocabulary is padding."""
    hidden, weight, bias = (operand.detach() for operand in problem(rows, columns, 12, seed=1)[0])
    bias[columns // 2 + 1 :] = -torch.inf
    return Teacher(hidden, weight, bias, cap, temperature=2.0, ce_weight=0.3, kl_weight=2.8)


def small_chunks(patch):
    patch.setattr(vocabulary_loss, "CPU_CHUNK_ROWS", 6)
    patch.setattr(vocabulary_loss, "SMALL_CHUNK_ROWS", 4)
    patch.setattr(logit_chunks, "CPU_TILE_COLUMNS", 8)


@settings(max_examples=25)
@given(st.integers(0, 20), st.integers(1, 40), CAPS, st.booleans(), st.booleans())
def test_log_probs_take_any_gradient_for_each_row(rows, columns, cap, is_frozen, reference):
    operands, labels = problem(rows, columns)
    leaves = operands[:1] if is_frozen else operands
    operands[len(leaves) :] = [operand.detach() for operand in operands[len(leaves) :]]
    logits, direction = full_logits(operands, cap), torch.randn(rows)
    expected = -F.cross_entropy(logits, labels, ignore_index=-1, reduction="none").float()
    softmax = Softmax(cap=cap, z_weight=0.1, reference=reference)
    with pytest.MonkeyPatch.context() as patch:
        small_chunks(patch)
        log_probs = linear_log_probs(*operands, labels, softmax)
        gradients = torch.autograd.grad(log_probs, leaves, direction)
        scores = linear_scores(*operands, labels, softmax)
    assert_close(log_probs, expected)
    assert_close(gradients, torch.autograd.grad(expected, leaves, direction))
    assert_close(scores.log_probs, expected)
    assert scores.is_argmax.tolist() == (logits.argmax(1) == labels).tolist()


@settings(max_examples=25)
@given(st.integers(0, 20), st.integers(1, 40), CAPS, CAPS, st.booleans())
def test_distillation_is_cross_entropy_plus_the_divergence(rows, columns, cap, teacher_cap, reference):
    (operands, labels), teacher = problem(rows, columns), teacher_for(rows, columns, teacher_cap)
    softmax = Softmax(cap=cap, z_weight=0.01, reference=reference)
    expected = expected_distillation(operands, labels, softmax, teacher)
    with pytest.MonkeyPatch.context() as patch:
        small_chunks(patch)
        sums = linear_distillation(*operands, labels, softmax, teacher)
        with torch.no_grad():
            assert_close(linear_distillation(*operands, labels, softmax, teacher), expected)
    assert_close(sums, expected)
    assert_close(*(torch.autograd.grad(each[0] / 3, operands) for each in (sums, expected)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_distillation_under_autocast(dtype):
    (operands, labels), teacher = problem(20, 30), teacher_for(20, 30, None)
    expected = expected_distillation(operands, labels, Softmax(), teacher)
    with torch.autocast("cpu", dtype):
        sums = linear_distillation(*operands, labels, Softmax(), teacher)
    for found, wanted in zip(
        *((each, *torch.autograd.grad(each[0], operands)) for each in (sums, expected)), strict=True
    ):
        assert (found - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize("distils", [False, True])
def test_the_full_logits_never_exist(distils):
    rows, columns = 4 * vocabulary_loss.CPU_CHUNK_ROWS, 3000
    (operands, labels), teacher = problem(rows, columns), teacher_for(rows, columns, None)
    with torch.profiler.profile(profile_memory=True) as profile:
        if distils:
            linear_distillation(*operands, labels, Softmax(), teacher)[0].backward()
        else:
            linear_log_probs(*operands, labels).sum().backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 4 * rows * columns / 5


@pytest.mark.parametrize("loss", [vocabulary_loss.linear_cross_entropy, linear_log_probs])
def test_a_main_grad_takes_the_weights_gradient(loss):
    operands, labels = problem(9, 11)
    expected, weight = torch.autograd.grad(3 * loss(*operands, labels).sum(), operands[1])[0], operands[1]
    weight.main_grad = torch.ones_like(weight)
    (3 * loss(*operands, labels).sum()).backward()
    assert weight.grad is None
    assert_close(weight.main_grad, expected + 1)


def split_losses():
    with join_world(tensor=2) as world:
        check_split_losses(world.tensor, rows=9, columns=11)


def check_split_losses(axis, rows, columns):
    own = slice(axis.part(columns).start, axis.part(columns).stop)
    (whole, labels), teacher = problem(rows, columns), teacher_for(rows, columns, 4.0)
    operands = whole[0], whole[1][own], whole[2][own]
    taught = teacher._replace(weight=teacher.weight[own], bias=teacher.bias[own])
    for reference in (False, True):
        softmax = Softmax(VocabularyShard(columns, axis), cap=3.0, z_weight=0.01, reference=reference)
        log_probs = -F.cross_entropy(full_logits(whole, 3.0), labels, ignore_index=-1, reduction="none")
        for split, expected in (
            (linear_log_probs(*operands, labels, softmax).square(), log_probs.float().square()),
            (
                linear_distillation(*operands, labels, softmax, taught)[:1],
                expected_distillation(whole, labels, softmax, teacher)[:1],
            ),
        ):
            assert_close(split, expected)
            gradients = torch.autograd.grad(split.sum(), whole)
            assert_close(
                [axis.stack(gradient).sum(0) for gradient in gradients],
                list(torch.autograd.grad(expected.sum(), whole)),
            )

    # Tokens 2 and 8 tie for the largest logit, on different ranks.
    bias, labels = torch.zeros(columns).index_fill(0, torch.tensor([2, 8]), 1), torch.tensor([2, 8, 0, -1])
    scores = linear_scores(torch.zeros(4, 8), whole[1][own], bias[own], labels, softmax._replace(cap=None))
    assert scores.is_argmax.tolist() == [True, False, False, False]
    assert_close(scores.log_probs, bias.log_softmax(0)[labels] * (labels >= 0))


def test_a_split_vocabulary_gives_the_same_losses_and_gradients():
    on_ranks(split_losses, 2)


def test_the_loss_is_not_a_view_which_fsdp2_would_warn_about():
    weight = torch.ones(5, 4, requires_grad=True)
    loss = vocabulary_loss.linear_cross_entropy(torch.ones(3, 4), weight, None, torch.arange(3))
    assert loss._base is None
