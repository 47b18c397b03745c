"""The divergence on a vocabulary's shards equals its formula on the whole logits."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fusedtp as tp
from fusedtp._core import divergence as core
from fusedtp.grid import scheme_of

from support import DEVICE, leaf, on_grids, randn, randomized, same, soak


def by_formula(student, teacher, beta):
    ours, theirs = student.log_softmax(-1), teacher.log_softmax(-1)
    kl = functools.partial(F.kl_div, reduction="sum", log_target=True)
    if beta in (0, 1):
        total = kl(theirs, ours) if beta else kl(ours, theirs)
    else:
        mixture = ((1 - beta) * ours.exp() + beta * theirs.exp()).log()
        total = beta * kl(mixture, theirs) + (1 - beta) * kl(mixture, ours)
    return total, -(ours.exp() * ours).sum()


def compare(
    grid, beta, tokens, rows, classes=None, dense_teacher=False, cap=None, dtype=torch.float64, tolerance=1e-11
):
    heads = [randomized(torch.nn.Linear(width, rows, device=DEVICE, dtype=dtype)) for width in (6, 12)]
    student, teacher = (tp.VocabClassifier.from_dense(head, grid) for head in heads)
    teacher = heads[1] if dense_teacher else teacher
    x, y = randn(tokens, 6, dtype=dtype, grad=True), randn(tokens, 12, dtype=dtype)
    pair = (
        core.Projection(x, student.weight, student.bias, 0.7, cap),
        core.Projection(y, teacher.weight, teacher.bias, 0.3, None),
    )
    total, entropy = core.divergence("test", scheme_of(grid), *pair, beta, classes)
    (3 * total).backward()

    wide = leaf(x, torch.float64), leaf(heads[0].weight, torch.float64), leaf(heads[0].bias, torch.float64)
    logits = 0.7 * F.linear(*wide)[:, :classes]
    of_teacher = 0.3 * F.linear(y.double(), heads[1].weight.double(), heads[1].bias.double())[:, :classes].detach()
    expected = by_formula(logits if cap is None else cap * torch.tanh(logits / cap), of_teacher, beta)
    (3 * expected[0]).backward()
    same(torch.stack([total, entropy]).double(), torch.stack(expected), min(tolerance, 1e-5))
    for ours, theirs in zip((x, student.weight, student.bias), wide, strict=True):
        same(ours.grad.double(), theirs.grad, tolerance)
    assert teacher.weight.grad is None and not entropy.requires_grad


@on_grids("one", "1d-3", "2d-4", soak("1d-2-whole"), soak("2.5d-2x2x2"), soak("3d-1x2x2"), soak("3d-2x3x1"))
def test_the_divergence_and_its_gradients(grid):
    with mock.patch.object(core, "CHUNK_LOGITS", 12):  # several chunks, the last one short
        for beta in (0.0, 0.3, 1.0):
            compare(grid, beta, 7, 11, cap=1.5)
            compare(grid, beta, 7, 11, classes=3, dense_teacher=True)  # some ranks have no class that counts
    compare(grid, 0.5, 1, 2)
    compare(grid, 0.5, 0, 5)


@on_grids("1d-2")
def test_half_precision_operands_give_float32_logits(grid):
    compare(grid, 0.5, 7, 11, dtype=torch.bfloat16, tolerance=4 * torch.finfo(torch.bfloat16).eps)


@on_grids("1d-2")
def test_heads_of_different_sizes_are_refused(grid):
    pair = [core.Projection(randn(2, 4), randn(rows, 4), None, 1.0, None) for rows in (5, 6)]
    with pytest.raises(ValueError, match="student's 5 classes, got 6"):
        core.divergence("test", scheme_of(grid), *pair, 0.5)
