"""Process groups: one thread at a time is in each, and equal grids share theirs."""

import contextlib
import gc
import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import fusedtp as tp
from fusedtp import functional
from fusedtp._core import headers, token_transfers
from fusedtp._core.autograd import Partition
from fusedtp.grid import scheme_of
from fusedtp.native import C
from fusedtp.tools.launch import join_local

from support import DEVICE, from_all, on_both_transports, on_ranks, own, pool, randn, same

REFUSED, DROPPED, SPOILED = "expected one thread at a time", "its result is dropped", "at once, in an earlier call"
TIMEOUT = timedelta(seconds=0.5)


def apart(ranks, transport, function, **arguments):
    """On processes of its own, since it leaves them unfit for other tests."""
    own_pool = pool.Pool()
    try:
        failures = own_pool.run(ranks, transport, function, {"group": None, **arguments})
    finally:
        own_pool.stop()
        own_pool.folder.cleanup()
    assert not failures, "\n".join(failures.values())


def in_thread(call):
    return ThreadPoolExecutor(1).submit(call)


def grid_on(group):
    return tp.Grid(mesh=DeviceMesh.from_group(group, DEVICE, mesh_dim_names=(group.group_name,)))


def trains_as_dense(grid, run=lambda mlp, x: mlp(x), seed=0):
    generator = torch.Generator().manual_seed(seed)
    dense = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8)).to(DEVICE, torch.float64)
    for parameter in dense.parameters():
        parameter.data.copy_(torch.randn(parameter.shape, generator=generator))
    mlp = nn.Sequential(tp.ColumnLinear.from_dense(dense[0], grid), nn.Tanh(), tp.RowLinear.from_dense(dense[2], grid))
    x = torch.randn(2, 4, 8, generator=generator).to(DEVICE, torch.float64)
    actual, expected = grid.outer.gather(run(mlp, grid.outer.split(x).requires_grad_())), dense(x)
    actual.sin().sum().backward()
    expected.sin().sum().backward()
    same(actual, expected)
    same(mlp[0].weight.grad, dense[0].weight.grad)


# Threads


def _one_rank_has_two_threads(group):
    x, weight = randn(4, 8), randn(3, 8, grad=True)

    def calls(group):
        def forward(even=True):
            return functional.all_gather_matmul(own(x, 0), weight, group=group, even=even)

        part = own(x, 0).clone().requires_grad_()
        whole = functional.all_gather(part, 0, group=group)
        return {
            "even": (forward, F.linear(x, weight)),
            "header": (lambda: forward(even=False), F.linear(x, weight)),
            "compiled": (torch.compile(forward, backend="eager", fullgraph=True), F.linear(x, weight)),
            "backward": (lambda: torch.autograd.grad(whole, part, x, retain_graph=True)[0], 2 * own(x, 0)),
        }

    for kind in ("even", "header", "compiled", "backward"):
        group, other = dist.new_group(), dist.new_group()
        call, expected = calls(group)[kind]
        same(call(), expected)
        functional.all_gather(x, 0, group=other)
        if group.rank() == 0:
            sent, first = C.bytes_sent(), in_thread(call)
            while C.bytes_sent() == sent:  # after which it waits for rank 1
                assert not first.done()
            with pytest.raises(RuntimeError, match=REFUSED):
                call()
            dist.barrier()
            with pytest.raises(RuntimeError, match=DROPPED):
                first.result()
            with pytest.raises(RuntimeError, match=SPOILED):
                call()
            with pytest.raises(RuntimeError, match="an earlier operation failed"):
                functional.all_gather(x, 0, group=other)
        else:
            dist.barrier()
            same(call(), expected)
    group.set_timeout(TIMEOUT)
    with pytest.raises(RuntimeError, match=SPOILED if group.rank() == 0 else "(?i)timed out"):
        call()
    dist.barrier()


def _a_pool_of_two_threads(group):
    """Rank 1 starts its first call once rank 0 has refused one, so the threads are sure to meet."""
    x, weight = randn(256, 64), randn(64, 64)
    for even in (True, False):
        group = dist.new_group()
        if group.rank() == 1:
            dist.barrier()
        with ThreadPoolExecutor(2) as threads:
            arguments = [(own(x, 0) + i, weight) for i in range(400)]
            results = [threads.submit(functional.all_gather_matmul, *a, group=group, even=even) for a in arguments]
            if group.rank() == 0:
                assert isinstance(results[-1].exception(), RuntimeError)
                dist.barrier()
        assert all("two threads" in str(result.exception()) for result in results)


def _no_thread_comes_between_a_header_and_its_operator(group):
    x, ids, square = randn(2, 4, 4), torch.arange(8).view(2, 4) % 4, randn(4, 4)

    def layer(kind, *arguments):
        return lambda grid: kind(*arguments, grid=grid, dtype=torch.float64)

    def intercepted(grid):
        weight = tp.VocabEmbedding(4, 4, grid=grid, dtype=torch.float64).weight
        return tp.intercept, weight

    def under_intercept(function):
        def call(made, grid):
            with made[0]():
                function(made[1])

        return intercepted, call

    def function(name, *arguments):
        return lambda grid: grid.mesh.get_group(), lambda group, _: getattr(functional, name)(*arguments, group=group)

    cases = [
        *[function(name, x, square) for name in ("all_gather_matmul", "matmul_reduce_scatter", "matmul_all_reduce")],
        *[function(name, x) for name in ("layer_norm", "rms_norm")],
        *[function(name, x, 0) for name in ("all_gather", "reduce_scatter")],
        function("linear_cross_entropy", x[:1], square, ids),
        *[(layer(kind, 4, 4), lambda m, _: m(x)) for kind in (tp.ColumnLinear, tp.Classifier)],
        (layer(tp.LayerNorm, 4), lambda m, _: m(x)),
        (layer(tp.Embedding, 4, 4), lambda m, _: m(ids)),
        (lambda grid: tp.CrossEntropyLoss(grid=grid), lambda m, _: m(x, ids)),
        (layer(tp.VocabClassifier, 4, 4), lambda m, grid: tp.LinearCrossEntropyLoss(grid=grid)(x[:, :2], m, ids)),
        *[(lambda grid: grid.outer, lambda m, _, n=name: getattr(m, n)(x)) for name in ("split", "gather", "sum")],
        under_intercept(lambda weight: F.embedding(ids, weight)),
        under_intercept(lambda weight: F.linear(x, weight)),
    ]
    for make, call in cases:
        group = dist.new_group()
        made, errors = make(grid := grid_on(group)), []

        def agree(*arguments, group=group, errors=errors):
            table = headers.agree(*arguments)
            errors.append(in_thread(lambda: functional.all_gather(x, 0, group=group, even=True)).exception())
            return table

        with contextlib.ExitStack() as patches:
            for module in ("functional", "grid", "_core.layout", "_core.hosts"):
                patches.enter_context(mock.patch(f"fusedtp.{module}.agree", agree))
            with pytest.raises(RuntimeError, match=DROPPED):
                call(made, grid)
        assert REFUSED in str(errors[0])


def _every_operator_asks(group):
    calls = {}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function.namespace == "fusedtp":
                calls[function.name()] = function, args
            return function(*args, **kwargs or {})

    x, weight, ids = randn(4, 4, grad=True), randn(4, 4, grad=True), torch.arange(8)
    grid, layered = tp.Grid(), tp.Grid("2.5d", depth=2)
    tokens = Partition(group.group_name, 0, [4, 4])
    with Recorder():
        rows = token_transfers.PickRows.apply(x, ids[:4, None] % 2, weight[:, :1], (group.rank(), 1), tokens)
        for result in (
            functional.all_gather_matmul(x, weight, group=group),
            functional.summa_matmul(x, weight, grid=layered),
            functional.layer_norm(x, group=group),
            functional.all_gather(x, 0, group=group),
            functional.linear_cross_entropy(x, weight, ids, group=group, reduction="none"),
            tp.CrossEntropyLoss(grid=grid, num_classes=8)(x, ids[:4]),
            grid.outer.sum(grid.outer.split(x)),
            token_transfers.SumRows.apply(rows[0], rows[3:], tokens),
            token_transfers.gather(x, tokens),
            tp.Dropout(grid=tp.Grid(sequence_parallel=False))(x),
        ):
            result.sum().backward()
        torch.ops.fusedtp.use_registered(torch.empty(0, dtype=torch.uint8), group.group_name)
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fusedtp::")]
    schemas = {name: str(getattr(torch.ops.fusedtp, name.partition("::")[2]).default._schema) for name in names}
    with pytest.raises(RuntimeError, match=DROPPED), C.Claim([group.group_name]):
        in_thread(lambda: functional.all_gather(x, 0, group=group)).exception()
    for name in (name for name, schema in schemas.items() if " group" in schema):
        with pytest.raises(RuntimeError, match=SPOILED):
            calls[name][0](*calls[name][1])
    for call in (tp.Grid, lambda: scheme_of(grid).comm.equalize(torch.ones(1), [()])):
        with pytest.raises(RuntimeError, match=SPOILED):
            call()


@pytest.mark.cpu
@pytest.mark.parametrize("transport", ["c10d", "peer"])
@pytest.mark.parametrize("case", [_one_rank_has_two_threads, _a_pool_of_two_threads], ids=["one-rank", "pool"])
def test_a_second_thread_is_refused(transport, case):
    apart(2, transport, case)


@pytest.mark.cpu
@pytest.mark.parametrize("case", [_no_thread_comes_between_a_header_and_its_operator, _every_operator_asks])
def test_the_refusal_covers_every_call(case):
    apart(2, "peer", case)


@on_ranks(2)
@on_both_transports
def test_threads_may_take_turns(group):
    """Each rank's threads take other turns. On a GPU, backward and recomputation are on autograd's thread too."""
    grid, turns = tp.Grid(), threading.Condition()
    runs = [lambda mlp, x, r=reentrant: checkpoint(mlp, x, use_reentrant=r) for reentrant in (True, False)] * 2
    with pytest.raises(ValueError, match="expected weight of shape"):  # which lets go of the group too
        functional.all_gather_matmul(randn(2, 3), randn(2, 4), group=group)

    def work(thread):
        if DEVICE == "cuda":
            torch.cuda.set_device(grid.device)
        for _ in range(2):
            with turns:
                assert turns.wait_for(lambda: (len(runs) + group.rank()) % 2 == thread, 60)
                trains_as_dense(grid, run=runs.pop())
                turns.notify()

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(work, range(2)))


@pytest.mark.cpu
@on_ranks(2)
@on_both_transports
def test_threads_with_groups_of_their_own_run_at_once(group):
    """Rank 0's first thread waits inside its group until the second is done with its own."""
    grids = [grid_on(dist.new_group()) for _ in range(2)]
    if group.rank() == 0:
        sent, first = C.bytes_sent(), in_thread(lambda: trains_as_dense(grids[0]))
        while C.bytes_sent() == sent:
            assert not first.done()
    trains_as_dense(grids[1], seed=1)
    first.result() if group.rank() == 0 else trains_as_dense(grids[0])
    for grid in grids:
        dist.destroy_process_group(grid.mesh.get_group())


# Dropped grids


def held():
    """File descriptors, threads, and mapped peer buffers."""
    buffers = Path("/proc/self/maps").read_text().count("/dev/shm/#")
    return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task")), buffers


def settles_at(most):
    deadline = time.monotonic() + 5  # a joined thread stays listed for a moment
    while any(now > then for now, then in zip(held(), most, strict=True)):
        assert time.monotonic() < deadline, f"{held()}, up from {most}"


def groups_of(grid):
    return list(scheme_of(grid).comm.axis_groups.values())


@on_ranks(4)
@on_both_transports
def test_dropped_grids_leave_nothing(group):
    """Rank 0 keeps its grids, as if its garbage collector were late."""
    kept, halves = [], init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp", "tp"))
    for turn in range(3):
        for options in ({}, {"scheme": "2d"}, {"scheme": "3d", "shape": (1, 2, 2)}, {"mesh": halves["tp"]}):
            grid = tp.Grid(**options, even=turn == 1)
            trains_as_dense(grid)
            kept += [grid] * (group.rank() == 0)
        del grid
        if turn == 0:
            first = held()
    settles_at(first)


@on_ranks(4)
def test_a_grid_gets_new_groups_if_any_rank_needs_them(group):
    with mock.patch.dict(os.environ, FUSEDTP_TUNING=f"{from_all(time.time())[0]}.json"):  # no other test has these
        first = tp.Grid("2d")
        assert groups_of(tp.Grid("2d")) == groups_of(first)
        with mock.patch.dict(os.environ, {"FUSEDTP_MULTI_HOST": "0"} if group.rank() == 3 else {}):
            second = tp.Grid("2d")
        assert set(groups_of(second)).isdisjoint(groups_of(first))
        for line in groups_of(first) + groups_of(second):
            dist.destroy_process_group(line)
        third = tp.Grid("2d")
        assert set(groups_of(third)).isdisjoint(groups_of(first) + groups_of(second))
        x = randn(4, 4)
        same(third.outer.gather(functional.summa_matmul(third.outer.split(x), third.outer.split(x), grid=third)), x @ x)


@on_ranks(4)
def test_a_mesh_whose_group_is_new_on_some_ranks_only(group):
    row, column = divmod(group.rank(), 2)
    across = [dist.new_group([0, 2]), dist.new_group([1, 3])][column]
    old, new = [dist.new_group([0, 1]), dist.new_group([2, 3])][row], dist.new_group([2, 3])
    for line in (old, new if row else old):
        mesh = DeviceMesh.from_group([across, line], DEVICE, [[0, 1], [2, 3]], mesh_dim_names=("dp", "tp"))
        trains_as_dense(tp.Grid("3d", mesh=mesh["tp"], shape=(1, 1, 2)))
        trains_as_dense(tp.Grid("2.5d", mesh=mesh["tp"], depth=2))


@on_ranks(4)
def test_a_grid_on_shared_groups_composes_with_fully_shard(group):
    for _ in range(2):
        mesh = init_device_mesh(DEVICE, (1, 4), mesh_dim_names=("dp", "tp"))
        grid = tp.Grid("2d", mesh=mesh["tp"])
    trains_as_dense(grid, run=lambda mlp, x: fully_shard(mlp, mesh=mesh["dp"])(x))


def _start_again(group, folder):
    rank, folder = group.rank(), from_all(folder)[0]
    # No DTensor yet, whose caches would keep the groups.
    lines = [weakref.ref(line) for line in groups_of(tp.Grid("2d"))]
    for turn in range(2):
        dist.barrier()
        dist.destroy_process_group()
        gc.collect()
        assert [line() for line in lines] == [None, None]
        join_local(rank, 4, str(folder / str(turn)), DEVICE, 60)
        for _ in range(turn):  # so that the grid's groups get other names
            dist.new_group()
        for _ in range(2):
            trains_as_dense(tp.Grid("2d"))


@pytest.mark.cpu
def test_grids_work_in_a_new_job(tmp_path):
    apart(4, "peer", _start_again, folder=tmp_path)
