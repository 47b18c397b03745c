"""summa_matmul on real ranks, and the 2D, 2.5D and 3D schedules under NCCL's rules."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from fusedtp._core.autograd import LinearSchedule
from fusedtp._core.communicator import Communicator
from fusedtp._core.schemes import summa_schedule
from fusedtp._core.sharding import Topology
from fusedtp.functional import summa_matmul
from fusedtp.grid import scheme_of

from support import DEVICE, block, leaf, on_both_transports, on_grids, raises_everywhere, randn, same, soak, strict

FORMS = [{}, {"transpose_b": True}, {"transpose_a": True}]


def operands(form, m, k, n, make):
    a, b = make(*[(m, k), (m, k), (k, m)][form]), make(*[(k, n), (n, k), (k, n)][form])
    c = (a.T if form == 2 else a) @ (b.T if form == 1 else b)
    upstream = make(m, n).detach()
    c.backward(upstream)
    return a, b, c, upstream


def tile(matrix, q, rank):
    return block(block(matrix, 0, q, rank // q % q), 1, q, rank % q)


def check_product(multiply, dense, q, rank):
    a, b = (leaf(tile(matrix, q, rank)) for matrix in dense[:2])
    c = multiply(a, b)
    c.backward(tile(dense[3], q, rank))
    for ours, theirs in ((c, dense[2]), (a.grad, dense[0].grad), (b.grad, dense[1].grad)):
        same(ours, tile(theirs, q, rank))


@on_grids("2d-1", "2d-4", soak("2d-9"), "2.5d-2x2x2")
@pytest.mark.parametrize("pieces", [None, 3])
@on_both_transports
def test_equal_to_dense(grid, pieces):
    q, rank = scheme_of(grid).sizes["col"], dist.get_rank()
    torch.manual_seed(rank // (q * q))  # each layer of depth has its own matrices
    for form, sizes in itertools.product(range(3), [(12, 18, 6), (7, 5, 11), (1, 2, 1), (0, 3, 2), (4, 0, 4)]):
        dense = operands(form, *sizes, lambda *shape: randn(*shape, grad=True))
        check_product(lambda a, b: summa_matmul(a, b, grid=grid, pieces=pieces, **FORMS[form]), dense, q, rank)


@on_grids("2d-9")
def test_half_precision_accumulates_in_float32(grid):
    terms = torch.tensor([256, 1, -256], dtype=torch.bfloat16, device=DEVICE).expand(3, 3)
    for options in FORMS:
        a = tile(terms.T if "transpose_a" in options else terms, 3, dist.get_rank())
        assert summa_matmul(a, torch.ones_like(a), grid=grid, **options).item() == 1


@on_grids("2d-4")
@on_both_transports
def test_a_term_of_the_forward_product_may_exceed_float16(grid):
    a = tile(torch.tensor([300, -296], dtype=torch.float16, device=DEVICE).expand(2, 2), 2, dist.get_rank())
    assert summa_matmul(a, torch.full_like(a, 256), grid=grid).item() == 1024


@on_grids("2d-4")
@on_both_transports
def test_bad_input(grid):
    a, rank = randn(2, 3), dist.get_rank()
    raises_everywhere(ValueError, "inner dimensions, got 6 and 4", lambda: summa_matmul(a, a, grid=grid))
    raises_everywhere(ValueError, "torch.chunk's sizes", lambda: summa_matmul(a[rank == 3 :], a.T, grid=grid))
    raises_everywhere(ValueError, "at most one", lambda: summa_matmul(a, a, grid=grid, **FORMS[1], **FORMS[2]))
    raises_everywhere(ValueError, "2d or 2.5d Grid", lambda: summa_matmul(a, a, grid=None))


def strict_grid(sizes, body):
    sizes = {axis: size for axis, size in sizes.items() if size > 1}
    topology, ranks = Topology(tuple(sizes), tuple(sizes.values())), math.prod(sizes.values())
    numbers = torch.arange(ranks).view(topology.sizes)
    lines = {axis: numbers.movedim(i, -1).reshape(-1, sizes[axis]).tolist() for i, axis in enumerate(sizes)}
    return strict.run(ranks, lambda rank, groups: body(Communicator(topology, groups.pop("all"), groups)), lines)


def cpu_randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def part(comm, tensor, sharding):
    for dim, axes in enumerate(sharding):
        for axis in axes:
            tensor = block(tensor, dim, comm.topology.size(axis), comm.coordinate(axis))
    return tensor


def check_strict_linear(sizes, shape, out, shardings, apply):
    x, weight = cpu_randn(*shape), cpu_randn(out, shape[-1])
    y = F.linear(x, weight)
    upstream = torch.randn_like(y)
    y.backward(upstream)

    def body(comm):
        shards = [leaf(part(comm, t, s)) for t, s in zip((x, weight), shardings)]
        ours = apply(comm, *shards)
        ours.backward(part(comm, upstream, shardings[2]))
        for mine, dense, sharding in zip((shards[0].grad, shards[1].grad, ours), (x.grad, weight.grad, y), shardings):
            same(mine, part(comm, dense, sharding))
        whole = comm.redistribute(ours.detach(), y.shape, shardings[2], ((),) * y.dim())
        same(whole, y)

    strict_grid(sizes, body)


@pytest.mark.cpu
@pytest.mark.parametrize("pieces", [1, 3])
@pytest.mark.parametrize(("depth", "q"), [(1, 2), (1, 3), (3, 2), soak(1, 8), soak(4, 4)])
def test_summa_under_nccls_rules(depth, q, pieces):
    sizes = {"depth": depth, "row": q, "col": q}
    for m, k, n in [(24, 48, 24), (7, 5, 11), (1, 1, 2)]:
        for form in range(3):
            dense = operands(form, m, k, n, cpu_randn)

            def body(comm):
                plan = summa_schedule(comm, form, (m, k, n), pieces, weight=False)
                check_product(lambda a, b: plan.run(a, [b], [None])[0], dense, q, comm.rank)

            strict_grid(sizes, body)

        def linear(comm, x, weight):
            return summa_schedule(comm, 0, (m, k, n), pieces, weight=True).run(x, [weight], [None])[0]

        tokens = (("depth", "row"), ("col",))
        check_strict_linear(sizes, (m, k), n, (tokens, (("col",), ("row",)), tokens), linear)


@pytest.mark.cpu
@pytest.mark.parametrize("pieces", [0, 1, 3])
@pytest.mark.parametrize(
    "shape",
    [(2, 2, 2), (1, 3, 2), (3, 1, 2), soak((4, 4, 4)), soak((1, 64, 1))],
)
def test_3d_under_nccls_rules(shape, pieces):
    outer, inner = (("x",), ("y",), ("z",)), (("x", "z"), (), ("y",))
    for (batch, length, k), column in itertools.product([(16, 12, 16), (5, 7, 11), (1, 1, 2)], (True, False)):
        first, second = "zy" if column else "yz"

        def linear(comm, x, weight):
            legs = comm.partition("y", 1, length), comm.partition("z", 0, comm.extent(("x",), batch))
            over_x = comm.partition("x", 1, comm.extent((first,), k))
            plan = LinearSchedule(*legs[:: 1 if column else -1], over_x, pieces == 1, pieces, everyone=comm.name)
            return plan.run(x, [weight], [None])[0]

        shardings = [outer, ((second,), (first, "x")), inner][:: 1 if column else -1]
        check_strict_linear(dict(zip("xyz", shape)), (batch, length, k), 9, shardings, linear)


@pytest.mark.cpu
def test_the_first_matmul_of_summa_waits_for_one_sliver_at_most():
    def body(comm):
        for _ in range(2):
            strict.backend().take_log()
            summa_schedule(comm, 0, (128, 16, 16), 4, weight=False).run(torch.ones(64, 8), [torch.ones(8, 8)], [None])
        log = strict.backend().take_log()
        return [size for kind, size in itertools.takewhile(lambda event: event[0] != "gemm", log) if kind == "wait"]

    assert strict_grid({"row": 2, "col": 2}, body) == [[], [8 * 8 * 4], [8 * 8 * 4], []]
