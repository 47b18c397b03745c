"""The head and loss that never make whole logits, against torch's dense ones."""

import itertools

import pytest
import torch
import torch.distributed as dist

from fusedtp.functional import linear_cross_entropy

from support import DEVICE, leaf, on_both_transports, on_ranks, own, raises_everywhere, randn, same
from support.losses import OPTIONS, dense_loss, targets


def compare(group, shape, classes, dim=0, trains=(True, True, True), bias=True, even=False, **options):
    dense = [randn(*shape), randn(classes, shape[-1]), randn(classes) if bias else None]
    dense = [None if t is None else t.requires_grad_(flag) for t, flag in zip(dense, trains, strict=True)]
    ours = [
        None if t is None else leaf(own(t, d, group)).requires_grad_(t.requires_grad)
        for t, d in zip(dense, (dim, 0, 0), strict=True)
    ]
    target = targets(shape[:-1], classes, options.get("ignore_index", -100))
    actual = linear_cross_entropy(ours[0], ours[1], target, ours[2], group=group, dim=dim, even=even, **options)
    expected = dense_loss(dense[0], dense[1], target, dense[2], **options)
    same(actual, expected)
    upstream = randn(*expected.shape)
    for _ in range(2):  # the second finds the saved gradients as the first did
        actual.backward(upstream, retain_graph=True)
        expected.backward(upstream, retain_graph=True)
    for mine, theirs, d in zip(ours, dense, (dim, 0, 0), strict=True):
        if mine is not None and mine.requires_grad:
            same(mine.grad, own(theirs.grad, d, group))


@pytest.mark.smoke
@on_ranks(1, 2, 3)
@on_both_transports
def test_the_function_equals_dense_with_every_option(group):
    for options in OPTIONS:
        compare(group, (12, 5), 12, bias=False, **options)
        compare(group, (2, 7, 5), 37, dim=1, **options)


@on_ranks(2, 3)
@on_both_transports
def test_any_shape_of_tokens_and_classes(group):
    for shape, classes, dim in (((1, 4), 9, 0), ((6, 4), 1, 0), ((3, 4, 2, 4), 2, 1), ((5, 2, 4), 300, -3)):
        for options in OPTIONS[1:3]:
            compare(group, shape, classes, dim, **options)
    compare(group, (0, 4), 5, reduction="sum")
    compare(group, (2, 0, 4), 5, 1, reduction="none")
    compare(group, (600, 3), 5)
    compare(group, (2, 6, 4), 11, 1, even=True, label_smoothing=0.1)


@on_ranks(2)
@on_both_transports
def test_only_the_wanted_gradients_are_made(group):
    for trains, options in itertools.product(
        [(True, False, False), (False, True, False), (False, False, True)], OPTIONS[1:3]
    ):
        compare(group, (9, 4), 7, trains=trains, **options)


@pytest.mark.cpu
@on_ranks(2)
@on_both_transports
def test_a_mean_takes_three_products_and_what_is_frozen_takes_none(group):
    def products(x_trains, weight_trains, dtype=torch.float32, **options):
        x, weight = randn(4, 3, dtype=dtype, grad=x_trains), randn(5, 3, dtype=dtype, grad=weight_trains)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            loss = linear_cross_entropy(x, weight, targets((8,), 10), group=group, **options)
            if loss.requires_grad:
                loss.sum().backward()
        return sum(event.name == "fusedtp::matmul" for event in profile.events())

    assert [products(True, True), products(True, False), products(False, True), products(False, False)] == [3, 2, 2, 1]
    assert [products(True, True, reduction="none"), products(True, True, torch.float16)] == [4, 4]
    with torch.no_grad():
        assert products(True, True) == 1


@on_ranks(2)
@on_both_transports
def test_ignored_tokens_and_masked_classes(group):
    x, weight, bias = randn(6, 4, grad=True), randn(8, 4, grad=True), randn(8)
    ours = [leaf(own(t, 0)) for t in (x, weight)]
    for reduction in ("mean", "sum", "none"):
        ignored = linear_cross_entropy(*ours, torch.full((6,), -100, device=DEVICE), group=group, reduction=reduction)
        assert ignored.isnan() if reduction == "mean" else not ignored.any()
        assert not any(grad.any() for grad in torch.autograd.grad(ignored.sum() / 0, ours))

    bias[3:] = -torch.inf  # all of the second rank's
    target = targets((6,), 3).int()
    actual = linear_cross_entropy(ours[0] * 1e4, ours[1], target, own(bias, 0), group=group)
    expected = dense_loss(x * 1e4, weight, target, bias)
    same(actual, expected)
    for mine, theirs in zip(torch.autograd.grad(actual, ours), torch.autograd.grad(expected, (x, weight)), strict=True):
        same(mine, own(theirs, 0), 1e-9)

    poisoned = own(x.detach().index_fill(0, torch.tensor([5], device=DEVICE), torch.nan), 0).requires_grad_()
    loss = linear_cross_entropy(poisoned, ours[1], target.clamp(min=0), group=group)
    assert loss.isnan() and torch.autograd.grad(loss, ours[1])[0].isnan().all()


def errors(group, dtype, tokens, features, classes, autocast=False, scale=1.0, **options):
    """Of the loss and each gradient: ours and torch's, against float32 or better."""
    exact = torch.float64 if tokens * classes < 1e6 else torch.float32
    values = [randn(tokens, features), randn(classes, features) / features**0.5, randn(classes)]
    values, target = [t.to(dtype) for t in values], targets((tokens,), classes)
    stored = torch.float32 if autocast else dtype

    def run(function, tensors, casts):
        with torch.autocast(DEVICE, dtype, enabled=casts):
            loss = function(tensors[0], tensors[1], target, tensors[2], **options)
        grads = torch.autograd.grad((loss.double() * scale).sum(), tensors)
        return [loss.detach(), *grads]

    ours = run(
        lambda *a, **k: linear_cross_entropy(*a, group=group, **k), [leaf(own(t, 0), stored) for t in values], autocast
    )
    stock = run(dense_loss, [leaf(t, stored) for t in values], autocast)
    truth = run(dense_loss, [leaf(t, exact) for t in values], False)
    assert [t.dtype for t in ours] == [t.dtype for t in stock]
    stock, truth = ([each[0], *[own(t, 0) for t in each[1:]]] for each in (stock, truth))
    return [
        [((a.double() - t).norm() / t.norm()).item() for a in pair] for *pair, t in zip(ours, stock, truth, strict=True)
    ]


@on_ranks(2, 3)
def test_half_precision_errs_at_most_twice_as_much_as_torch(group):
    for dtype, autocast, reduction in itertools.product(
        (torch.bfloat16, torch.float16), (False, True), ("mean", "none")
    ):
        found = errors(group, dtype, 192, 32, 1001, autocast, 3.0, reduction=reduction, chunk_tokens=24)
        if reduction == "mean":  # one number, on which torch's errors may cancel
            assert found.pop(0)[0] <= torch.finfo(dtype).eps
        assert all(ours <= 2 * stock for ours, stock in found), (dtype, autocast, reduction, found)


@pytest.mark.soak
@pytest.mark.cpu
@on_ranks(2)
def test_float16_under_a_gradient_scaler_at_full_size(group):
    scale = torch.amp.GradScaler(DEVICE).get_scale()
    found = errors(group, torch.float16, 8192, 64, 32000, autocast=True, scale=scale)
    assert found[0][0] <= torch.finfo(torch.float16).eps
    assert all(ours <= 2 * stock for ours, stock in found[1:]), found


test_float16_under_a_gradient_scaler_at_full_size.seconds = 900  # some CPUs have no float16 products


@on_ranks(2)
@on_both_transports
def test_float16_keeps_gradients_that_only_the_scale_makes_representable(group):
    x, weight = randn(4, 8, dtype=torch.float16), (randn(4, 8) * 10).half().requires_grad_()
    x[:, 0], bias = 1, torch.full((4,), -20.0 * dist.get_rank(), dtype=torch.float16, device=DEVICE)
    loss = linear_cross_entropy(
        x, weight * 0, torch.zeros(8, dtype=torch.long, device=DEVICE), bias.requires_grad_(), group=group
    )
    grad = torch.autograd.grad(loss, bias, torch.full_like(loss, 2.0**15))[0]
    expected = 2.0**15 * torch.tensor([[-0.75, 0.25, 0.25, 0.25], [torch.e**-20 / 4] * 4])[dist.get_rank()]
    torch.testing.assert_close(grad.float().cpu(), expected, rtol=2e-2, atol=0)


@on_ranks(2)
@on_both_transports
def test_bad_arguments_are_refused_on_every_rank(group):
    x, weight, target, rank = randn(3, 4), randn(5, 4), targets((6,), 10), dist.get_rank()
    for kind, match, changes in (
        (ValueError, r"whole target of shape \[6\], got \[3\]", {"target": target[:3]}),
        (TypeError, "target to be int64 or int32", {"target": target.float()}),
        (ValueError, r"weight of shape \[out, 4\].*rank 1", {"weight": weight[:, : 4 - rank]}),
        (TypeError, "weight to have the input's dtype", {"weight": weight.float()}),
        (ValueError, r"bias of shape \[5\]", {"bias": randn(10)}),
        (ValueError, "dim to be one of the tokens", {"dim": -1}),
        (ValueError, "reduction to be", {"reduction": "batchmean"}),
        (ValueError, "label_smoothing from 0 to 1", {"label_smoothing": 2}),
        (ValueError, "softcap to be None or a positive", {"softcap": 0}),
        (ValueError, "logit_scale to be a finite", {"logit_scale": float("nan")}),
        (ValueError, "chunk_tokens to be None or a positive", {"chunk_tokens": 0}),
        (ValueError, "ranks disagree on options", {"softcap": 1.0 + rank}),
        (ValueError, "ranks disagree on requires_grad", {"weight": leaf(weight).requires_grad_(bool(rank))}),
        *[
            (IndexError, "target from 0 to 9, got 10", {"target": target.clamp(min=10), "even": even})
            for even in (False, True)
            if DEVICE == "cpu"
        ],
    ):
        arguments = {"x": x, "weight": weight, "target": target, "group": group} | changes
        raises_everywhere(kind, match, lambda arguments=arguments: linear_cross_entropy(**arguments))
    compare(group, (6, 4), 10)
