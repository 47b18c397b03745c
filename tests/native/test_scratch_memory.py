"""How much an operation allocates, and what it keeps for backward."""

import pytest
import torch

from bench.memory import peak_bytes
from fusedtp.functional import all_gather_matmul, linear_cross_entropy, matmul_all_reduce, matmul_reduce_scatter

from support import DEVICE, on_both_transports, on_ranks, own, randn


def scratch_bytes(call):
    """The peak of live bytes during `call`, less the tensors that it returns."""
    call()  # cuBLAS takes its workspace once
    peak, results = peak_bytes(call, DEVICE)
    returned = sum(result.nbytes for result in results)
    assert peak >= returned
    return peak - returned


@on_ranks(2, 4)
@pytest.mark.parametrize("pieces", [0, 1, 4])
@pytest.mark.parametrize("shape", [(1, 512, 64), (8, 64, 64)])
@on_both_transports
def test_scratch_is_two_activations_forward_and_three_backward(group, pieces, shape):
    x, weight = randn(*shape), randn(64, 64)
    cases = [
        (all_gather_matmul, own(x, 1), own(weight, 0), {"dim": 1}),
        (all_gather_matmul, own(x, 1), own(weight, 0), {"dim": 1, "regather": True}),
        (matmul_reduce_scatter, own(x, 2), own(weight, 1), {"dim": 1}),
        (matmul_all_reduce, own(x, 2), own(weight, 1), {}),
    ]
    for function, a, b, options in cases:
        a, b = a.contiguous().requires_grad_(), b.contiguous().requires_grad_()

        def forward():
            return [function(a, b, group=group, even=True, pieces=pieces, **options)]

        assert scratch_bytes(forward) <= 2 * x.nbytes, function
        y = forward()[0]
        upstream = torch.ones_like(y)
        assert scratch_bytes(lambda: torch.autograd.grad(y, (a, b), upstream, retain_graph=True)) <= 3 * x.nbytes, (
            function
        )


@on_ranks(3)
@pytest.mark.parametrize("pieces", [0, 2])
@on_both_transports
def test_scratch_does_not_pile_up_while_the_host_runs_ahead(group, pieces):
    x, weight = randn(2, 256, 64), randn(64, 64)
    for function, dims in ((all_gather_matmul, (1, 0)), (matmul_reduce_scatter, (2, 1))):
        a, b = own(x, dims[0]).contiguous(), own(weight, dims[1]).contiguous()

        def many():
            for _ in range(5):
                function(a, b, group=group, dim=1, pieces=pieces)
            return [function(a, b, group=group, dim=1, pieces=pieces)]

        assert scratch_bytes(many) <= 2 * x.nbytes, function


@on_ranks(3)
@on_both_transports
def test_regather_saves_the_shard_alone(group):
    x, weight = randn(10, 8, grad=True), randn(4, 8, grad=True)

    def saved(**options):
        y = all_gather_matmul(x, weight, group=group, **options)
        return sum(t.untyped_storage().nbytes() for t in y.grad_fn.saved_tensors if t is not None) - weight.nbytes

    assert saved(regather=True) == x.nbytes
    assert saved() == 3 * x.nbytes
    weight.requires_grad_(False)
    assert saved() == 0


def loss_scratch(group, tokens, features, classes, dtype, **options):
    """Of forward and backward, beyond the gradients."""
    ranks = group.size()
    x, weight = (torch.randn(rows // ranks, features).to(DEVICE, dtype).requires_grad_() for rows in (tokens, classes))
    target = torch.randint(classes, (tokens,)).to(DEVICE)

    def step():
        loss = linear_cross_entropy(x, weight, target, group=group, **options)
        return torch.autograd.grad(loss.sum(), (x, weight))

    return scratch_bytes(step)


@on_ranks(2)
@pytest.mark.parametrize("reduction", ["mean", "none"])
@on_both_transports
def test_the_loss_holds_the_logits_of_two_chunks_whatever_the_tokens(group, reduction):
    features, classes, chunk = 4, 2048, 256
    logits, each_token = 2 * chunk * classes // 2 * 4, 160
    for tokens in (512, 5120):
        scratch = loss_scratch(group, tokens, features, classes, torch.float32, reduction=reduction)
        assert scratch <= 1.05 * logits + tokens * each_token


@pytest.mark.soak
@on_ranks(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_loss_takes_under_a_quarter_of_a_ranks_logits(group, dtype):
    tokens, features, classes = 4096, 256, 65536
    scratch = loss_scratch(group, tokens, features, classes, dtype) + tokens // 2 * features * dtype.itemsize
    assert scratch < 0.25 * tokens * classes // 2 * dtype.itemsize
