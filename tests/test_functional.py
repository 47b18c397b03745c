"""fusedtp.functional on real ranks, against dense float64."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from fusedtp._core import headers
from fusedtp.functional import all_gather, all_gather_matmul, matmul_all_reduce, matmul_reduce_scatter, reduce_scatter

from support import DEVICE, from_all, leaf, on_both_transports, on_ranks, own, raises_everywhere, randn, same
from support.linears import all_three

SHAPES = [(12, 6), (7, 5), (1, 3), (0, 4), (5,), (3, 13, 5), (2, 3, 4, 5)]


@pytest.mark.smoke
@on_ranks(1, 2, 3, 4)
@pytest.mark.parametrize("pieces", [None, 1, 3])
@on_both_transports
def test_every_dimension(group, pieces):
    for shape in SHAPES:
        for dim in range(len(shape)):
            all_three(group, shape, dim, pieces=pieces, bias=dim != 1)


@on_ranks(2, 3)
@on_both_transports
def test_even_promise_and_negative_dimension(group):
    all_three(group, (2, 12, 6), -2, even=True)


@on_ranks(2, 3)
@on_both_transports
def test_shapes_that_are_pipelined_by_default(group):
    all_three(group, (2048, 96), 0, out=192)
    all_three(group, (3, 800, 96), 1, out=192, pieces=2)
    all_three(group, (300, 12, 16), 1, pieces=1)


@on_ranks(2, 3)
@on_both_transports
def test_frozen_inputs(group):
    for needs in itertools.product([False, True], repeat=3):
        if any(needs):
            all_three(group, (2, 7, 5), 1, needs=needs, pieces=2)


@on_ranks(1, 3)
@on_both_transports
def test_several_weights_share_a_gather(group):
    x, weights, biases = (
        randn(2, 7, 5, grad=True),
        [randn(n, 5, grad=True) for n in (6, 3, 4)],
        [randn(6), None, randn(4)],
    )
    expected = [F.linear(x, w, b) for w, b in zip(weights, biases)]
    upstream = [randn(*y.shape) for y in expected]
    torch.autograd.backward(expected, upstream)
    shard, local = leaf(own(x, 1)), [leaf(own(w, 0)) for w in weights]
    actual = all_gather_matmul(
        shard, local, [b if b is None else own(b, 0) for b in biases], group=group, dim=1, pieces=2
    )
    torch.autograd.backward(actual, [own(g, -1) for g in upstream])
    same(shard.grad, own(x.grad, 1))
    for ours, theirs, a, b in zip(actual, expected, local, weights):
        same(ours, own(theirs, -1))
        same(a.grad, own(b.grad, 0))


@on_ranks(1, 2, 3, 4)
@on_both_transports
def test_gather_and_scatter_are_each_others_backward(group):
    ranks, rank = group.size(), group.rank()
    for shape in SHAPES:
        for dim in range(len(shape)):
            x, terms = randn(*shape), randn(ranks, *shape)
            shard, term = leaf(own(x, dim)), leaf(terms[rank])
            gathered, scattered = all_gather(shard, dim, group=group), reduce_scatter(term, dim, group=group)
            same(gathered, x)
            same(scattered, own(terms.sum(0), dim))
            torch.autograd.backward([gathered, scattered], [terms[rank], own(x, dim)])
            same(shard.grad, own(terms.sum(0), dim))
            same(term.grad, x)


@on_ranks(3)
@on_both_transports
def test_shards_of_any_sizes(group):
    x, weight = randn(9, 4), randn(5, 4)
    same(all_gather_matmul(x.split([0, 7, 2])[group.rank()], weight, group=group, pieces=2), F.linear(x, weight))


@on_ranks(4)
@on_both_transports
def test_subgroups(group):
    groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
    torch.manual_seed(group.rank() % 2)
    all_three(groups[group.rank() % 2], (7, 5), 0, pieces=2)
    with pytest.raises(TypeError, match="holds this rank"):
        all_gather(randn(2), 0, group=groups[1 - group.rank() % 2])


@on_ranks(2)
@on_both_transports
def test_strided_tensors_are_left_unchanged(group):
    x, weight = randn(5, 8).t(), randn(5, 6).t()
    for function, dims in ((all_gather_matmul, (0, 0)), (matmul_reduce_scatter, (1, 1)), (matmul_all_reduce, (1, 1))):
        a, b = own(x, dims[0]).detach().requires_grad_(), own(weight, dims[1]).detach().requires_grad_()
        before = a.clone(), b.clone()
        function(a, b, group=group, pieces=2).sum().backward()  # a gradient of stride 0
        same(a.grad, own(weight.sum(0).expand(8, 5), dims[0]))
        same(b.grad, own(x.sum(0).expand(6, 5), dims[1]))
        assert torch.equal(a, before[0]) and torch.equal(b, before[1])
    before = x.clone()
    same(reduce_scatter(x, 0, group=group), own(2 * before, 0))
    assert torch.equal(x, before)


@on_ranks(4)
@pytest.mark.parametrize("pieces", [0, 2])
@on_both_transports
def test_half_precision_sums_are_rounded_once(group, pieces):
    x = torch.full((8, 1), [256, 1, 1, -256][group.rank()], dtype=torch.bfloat16, device=DEVICE)
    one = torch.ones_like(x[:1])
    assert matmul_reduce_scatter(x, one, group=group, pieces=pieces).eq(2).all()
    assert matmul_all_reduce(x, one, group=group, pieces=pieces).eq(2).all()
    assert reduce_scatter(x, 0, group=group).eq(2).all()


@on_ranks(3)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@on_both_transports
def test_low_precision_is_as_close_as_dense(group, dtype):
    x, weight = randn(96, 48, dtype=dtype), randn(60, 48, dtype=dtype)
    exact = F.linear(x.double(), weight.double())
    allowed = 2 * (F.linear(x, weight) - exact).abs().max()
    summed = matmul_all_reduce(own(x, 1), own(weight, 1), group=group, pieces=2)
    assert summed.dtype == dtype and (summed - exact).abs().max() <= allowed
    assert all(torch.equal(summed.cpu(), other) for other in from_all(summed.cpu()))
    assert (all_gather_matmul(own(x, 0), weight, group=group, pieces=2) - exact).abs().max() <= allowed


@on_ranks(2)
@on_both_transports
def test_autocast(group):
    x, weight = randn(8, 6, dtype=torch.float32), randn(4, 6, dtype=torch.float32, grad=True)
    shard = leaf(weight)
    with torch.autocast(DEVICE, torch.bfloat16):
        actual, expected = all_gather_matmul(own(x, 0), shard, group=group), F.linear(x, weight)
        assert matmul_reduce_scatter(x, weight, group=group).dtype == torch.bfloat16
        actual.sum().backward()
    expected.sum().backward()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(shard.grad, weight.grad, rtol=1.6e-2, atol=1e-5)


@on_ranks(2)
@on_both_transports
def test_disagreement_raises_everywhere_and_leaves_the_group_usable(group):
    rank, x, w = group.rank(), randn(4, 6), randn(3, 6)
    hidden = (6, 8)[rank]
    cases = [
        (
            ValueError,
            r"6\] on rank 0; .*8\] on rank 1",
            lambda: all_gather_matmul(randn(4, hidden), randn(3, hidden), group=group),
        ),
        (
            ValueError,
            "dtype: torch.float64 on rank 0; torch.float32",
            lambda: all_gather(x.float() if rank else x, 0, group=group),
        ),
        (ValueError, "the operation", lambda: (all_gather, reduce_scatter)[rank](x, 0, group=group)),
        (ValueError, "pieces", lambda: matmul_all_reduce(x, w, group=group, pieces=rank)),
        (ValueError, "requires_grad", lambda: all_gather_matmul(leaf(x) if rank else x, w, group=group)),
        (ValueError, "x's shape", lambda: matmul_reduce_scatter(x[rank:], w, group=group)),
        (
            ValueError,
            r"weight of shape \[out, 6\].*\(on rank 1\)",
            lambda: all_gather_matmul(x, w[:, rank:], group=group),
        ),
        (ValueError, r"bias of shape \[3\], got \[2\]", lambda: matmul_all_reduce(x, w, randn(3 - rank), group=group)),
        (ValueError, "12 gathered features", lambda: all_gather_matmul(x, w, group=group, dim=1)),
        (ValueError, "pieces to be None or an int", lambda: all_gather_matmul(x, w, group=group, pieces=-1)),
        (TypeError, "x to be a tensor, got NoneType", lambda: all_gather(None if rank else x, 0, group=group)),
        (TypeError, "got torch.int64", lambda: matmul_all_reduce(x.long(), w.long(), group=group)),
        (IndexError, "dim from -2 to 1", lambda: reduce_scatter(x, 2 * rank, group=group)),
    ]
    for case in cases:
        raises_everywhere(*case)
        same(all_gather(x, 0, group=group), torch.cat([x, x]))


@on_ranks(2)
@on_both_transports
def test_a_gather_moves_any_dtype(group):
    for dtype in (torch.int16, torch.bool, torch.complex64):
        x = torch.arange(6, device=DEVICE).to(dtype)
        assert torch.equal(all_gather(own(x, 0), 0, group=group), x)


@on_ranks(3)
@on_both_transports
def test_the_host_channel_that_an_nccl_group_gets(group):
    host = headers._private_gloo(group)
    assert headers.agree(host, "test", lambda: ({}, [group.rank()])) == [[0], [1], [2]]
