"""The schedules under NCCL's rules. Gloo would forgive most of what this backend catches."""

import pytest
import torch
import torch.nn.functional as F

from fusedtp import functional
from fusedtp._core.autograd import LinearSchedule, Partition
from fusedtp._core.head import Options, SplitHead
from fusedtp._core.sharding import chunk_sizes

from support import block, leaf, same, strict
from support.losses import dense_loss

pytestmark = pytest.mark.cpu


def swap(group, rank, *, grouped, read_early=False, overwrite=False):
    mine, theirs = torch.full((4,), float(rank)), torch.zeros(4)
    if grouped:
        group._start_coalescing(mine.device)
    works = [group.send([mine], 1 - rank, 0), group.recv([theirs], 1 - rank, 0)]
    if grouped:
        works = [group._end_coalescing(mine.device)]
    early = theirs.clone()
    mine.add_(overwrite)
    for work in works:
        work.wait()
    return early if read_early else theirs


def test_backend_delivers_a_proper_window():
    results = strict.run(2, lambda rank, groups: swap(groups["all"], rank, grouped=True))
    assert [result.tolist() for result in results] == [[1] * 4, [0] * 4]


def test_backend_catches_a_planted_deadlock():
    with pytest.raises(RuntimeError, match="deadlock"):
        strict.run(2, lambda rank, groups: swap(groups["all"], rank, grouped=False))


def test_backend_catches_groups_used_in_opposite_orders():
    def body(rank, groups):
        works = []
        for name in ("all", "other")[:: 1 if rank else -1]:
            works.append((groups[name].send if rank else groups[name].recv)([torch.ones(1)], 1 - rank, 0))
        for work in works:
            work.wait()

    with pytest.raises(RuntimeError, match="deadlock"):
        strict.run(2, body, {"other": [[0, 1]]})


def test_backend_catches_a_planted_early_read():
    results = strict.run(2, lambda rank, groups: swap(groups["all"], rank, grouped=True, read_early=True))
    assert all(result.isnan().all() for result in results)


def test_backend_catches_a_send_buffer_that_changes():
    with pytest.raises(RuntimeError, match="changed in flight"):
        strict.run(2, lambda rank, groups: swap(groups["all"], rank, grouped=True, overwrite=True))


def logged(ranks, call):
    def body(rank, groups):
        call(groups["all"])  # sets the group up
        strict.backend().take_log()
        call(groups["all"])
        return strict.backend().take_log()

    return strict.run(ranks, body)


@pytest.mark.smoke
@pytest.mark.parametrize("pieces", [1, 3])
def test_each_matmul_of_a_gather_waits_for_its_own_piece_alone(pieces):
    x, weight, windows = torch.ones(48, 5), torch.ones(3, 5), 7 * pieces
    for log in logged(8, lambda group: functional.all_gather_matmul(x, weight, group=group, even=True, pieces=pieces)):
        assert log[: windows + 1] == [("window", 0)] * windows + [("gemm", 48)]
        rest = log[windows + 1 :]
        assert [kind for kind, _ in rest] == ["wait", "gemm"] * windows
        assert [size for _, size in rest[::2]] == [rows * 5 * 4 for _, rows in rest[1::2]]


def test_a_scatter_sends_each_piece_right_after_its_matmul():
    x, weight = torch.ones(64, 5), torch.ones(3, 5)
    for log in logged(8, lambda group: functional.matmul_reduce_scatter(x, weight, group=group, even=True, pieces=2)):
        assert [kind for kind, _ in log] == ["gemm", "window"] * 14 + ["gemm"] + ["wait"] * 14


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("dim", [0, -1])
def test_backward_sums_under_the_weight_gradient(ranks, dim):
    def call(group):
        x, weight = torch.ones(8, 5000, requires_grad=True), torch.ones(6, 5000, requires_grad=True)
        y = LinearSchedule(Partition(group.group_name, dim, [8] * ranks), pieces=1).run(x, [weight], [None])[0]
        strict.backend().take_log()
        y.sum().backward()

    for log in logged(ranks, call):
        kinds = " ".join(kind if kind in ("gemm", "wait") else "window" for kind, _ in log)
        assert "window wait" not in kinds and kinds.count("window") == kinds.count("wait") > 0
        kind, rows = log[[kind for kind, _ in log].index("wait") - 1]
        assert kind == "gemm" and rows <= 6  # of the weight's gradient: the input's has 8 or more


def check_linear(ranks, shape, pieces, kind, dim, regather=False):
    x, weight, bias = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in (shape, (7, shape[-1]), (7,)))
    y = F.linear(x, weight, bias)
    upstream = torch.randn_like(y)
    y.backward(upstream)
    dims = {"column": (dim, 0, 0, -1), "row": (-1, 1, None, dim)}[kind]

    def body(rank, groups):
        shards = [leaf(block(t, d, ranks, rank)) for t, d in zip((x, weight, bias), dims)]
        sizes = () if dim is None else chunk_sizes((x if kind == "column" else y).shape[dim], ranks)
        leg = Partition(groups["all"].group_name, -1 if dim is None else dim, sizes)
        plan = LinearSchedule(**{"input" if kind == "column" else "output": leg}, regather=regather, pieces=pieces)
        ours = plan.run(shards[0], shards[1:2], shards[2:])[0]
        ours.backward(block(upstream, dims[3], ranks, rank))
        same(ours, block(y, dims[3], ranks, rank))
        for shard, dense, d in zip(shards, (x, weight, bias), dims):
            same(shard.grad, block(dense.grad, d, ranks, rank))

    strict.run(ranks, body)


@pytest.mark.parametrize("ranks", [2, 3, 8])
@pytest.mark.parametrize(("form", "pieces"), [("whole", 0), ("ring", 1), ("ring", 3), ("sliced", 3)])
def test_1d_schedules(monkeypatch, ranks, form, pieces):
    monkeypatch.setenv("FUSEDTP_FORM", form)
    for shape in [(24, 24, 24), (3, 5, 4), (1, 24, 9), (1, 1, 2)][ranks == 8 :]:
        for dim in (0, 1, 2, None):
            check_linear(ranks, shape, pieces, "column", dim, regather=pieces == 1)
            check_linear(ranks, shape, pieces, "row", dim)


@pytest.mark.parametrize(("form", "pieces"), [("whole", 0), ("ring", 1), ("sliced", 2)])
def test_long_runs_of_a_split_sequence(monkeypatch, form, pieces):
    monkeypatch.setenv("FUSEDTP_FORM", form)
    check_linear(2, (4, 260, 256), pieces, "column", 1)
    check_linear(4, (1, 260, 256), pieces, "column", None)  # too large a sum for one all-gather


def kinds_of(log):
    return [kind for kind, _ in log]


def test_a_slice_is_one_collective_for_all_peers(monkeypatch):
    monkeypatch.setenv("FUSEDTP_FORM", "sliced")
    options, weight = {"even": True, "pieces": 3, "dim": 1}, torch.ones(3, 5)
    for x, collective in ((torch.ones(1, 48, 5), "all_to_all"), (torch.ones(3, 16, 5), "all_gather")):
        for log in logged(4, lambda group: functional.all_gather_matmul(x, weight, group=group, **options)):
            assert log == [(collective, 0)] * 3 + [("wait", 16 * 20 * 4), ("gemm", 64)] * 3
    x = torch.ones(1, 192, 5)
    for log in logged(4, lambda group: functional.matmul_reduce_scatter(x, weight, group=group, **options)):
        assert kinds_of(log) == ["gemm", "all_to_all"] * 3 + ["wait"] * 3


def test_a_small_sum_is_one_all_gather():
    x, weight = torch.ones(16, 5), torch.ones(3, 5)
    for log in logged(8, lambda group: functional.matmul_all_reduce(x, weight, group=group, even=True, pieces=0)):
        assert kinds_of(log) == ["gemm", "all_gather", "wait"]


@pytest.mark.parametrize(("ranks", "each"), [(3, 2), (4, 2), (7, 3)])
@pytest.mark.parametrize("pieces", [0, 3])
def test_two_levels(monkeypatch, ranks, each, pieces):
    monkeypatch.setenv("FUSEDTP_MULTI_HOST", str(each))
    for shape in [(8, 12, 5), (1, 1, 2)]:
        for dim in (0, 1, 2):
            check_linear(ranks, shape, pieces, "column", dim, regather=dim == 0)
            check_linear(ranks, shape, pieces, "row", dim)
    check_linear(ranks, (1, 90, 256), pieces, "column", None)


def test_a_slices_second_hop_shares_a_window_with_the_next_ones_first(monkeypatch):
    monkeypatch.setenv("FUSEDTP_MULTI_HOST", "2")
    x, weight = torch.ones(48, 5), torch.ones(3, 5)
    for log in logged(4, lambda group: functional.all_gather_matmul(x, weight, group=group, even=True, pieces=3)):
        assert kinds_of(log) == ["window", "wait", "window"] + ["wait", "window", "gemm"] * 2 + ["wait", "gemm"]


def test_the_transfers_of_a_loss_travel_under_other_chunks_gemms():
    def call(group):
        x, weight = torch.ones(6, 5, requires_grad=True), torch.ones(3, 5, requires_grad=True)
        head = SplitHead(x, weight, None, 3 * group.rank(), group.group_name, 0, [6] * 4)
        head.cross_entropy(torch.arange(24) % 12, Options(chunk_tokens=8)).backward()

    tokens = sums = "all_gather"
    logits, gradients = ["wait", "gemm"], ["gemm", "all_to_all", "gemm"]
    for log in logged(4, call):
        assert kinds_of(log) == [
            *(tokens, "wait", tokens, "gemm", sums),
            *("wait", tokens, "gemm", "wait", sums, *gradients),
            *(*logits, "wait", sums, "wait", *gradients),
            *("wait", "wait", *gradients, "wait"),
        ]


@pytest.mark.parametrize(("ranks", "each"), [(3, 3), (4, 2), (7, 3)])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_loss_on_uneven_tokens_and_several_hosts(monkeypatch, ranks, each, reduction):
    monkeypatch.setenv("FUSEDTP_MULTI_HOST", str(each))
    for tokens, features, split in ((24, 4, True), (9, 4, True), (2, 4, True), (9, 4, False), (160, 256, False)):
        dense = [torch.randn(rows, features, dtype=torch.float64, requires_grad=True) for rows in (tokens, 8)]
        target, options = torch.arange(tokens) % 8, Options(reduction=reduction, chunk_tokens=tokens // 2)
        expected = dense_loss(*dense, target, reduction=reduction)
        expected.sum().backward()

        def body(rank, groups):
            dims, sizes = (0 if split else None, 0), chunk_sizes(tokens, ranks) * split
            shards = [leaf(block(whole, dim, ranks, rank)) for whole, dim in zip(dense, dims)]
            head = SplitHead(*shards, None, sum(chunk_sizes(8, ranks)[:rank]), groups["all"].group_name, 0, sizes)
            same(loss := head.cross_entropy(target, options), expected)
            loss.sum().backward()
            for shard, whole, dim in zip(shards, dense, dims):
                same(shard.grad, block(whole.grad, dim, ranks, rank))

        strict.run(ranks, body)
