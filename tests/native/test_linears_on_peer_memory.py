"""The linears on peer memory on GPUs: fused, piece by piece, and where a verdict of `tune` sends them."""

import dataclasses
import itertools
import os
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from fusedtp.functional import all_gather_matmul, matmul_all_reduce, matmul_reduce_scatter
from fusedtp.native import C, tuning_file
from fusedtp.native.hardware import hardware
from fusedtp.native.tuning_file import Choice, Machine, Nodes, PeerResult, Problem, Setup
from fusedtp.tools.tune import store

from support import DEVICE, emulator, leaf, on_ranks, own, raises_everywhere
from support.linears import group_with

needs_kernel = pytest.mark.skipif(
    not (DEVICE == "cuda" and "cutlass" in C.build_facts() and torch.cuda.get_device_capability()[0] == 9),
    reason="needs a Hopper GPU and nvidia-cutlass",
)
PEER, FUSED = {"FUSEDTP_TRANSPORT": "peer"}, {"FUSEDTP_TRANSPORT": "peer", "FUSEDTP_FORM": "fused"}


def sparse(*shape, dtype=torch.bfloat16):
    """So few values are not 0 that every sum is exact in a half type."""
    return (torch.randint(-1, 2, shape) * (torch.rand(shape) < 0.2)).to(DEVICE, dtype)


def exact(group, function, shape, widths, dim=1, dtype=torch.bfloat16, frozen=False, transposed=False, **options):
    """Holds one operation against dense, bit for bit. Returns the share of its FLOPs that ran in fused kernels."""
    column = function is all_gather_matmul
    splits = (dim, 0, 0) if column else (-1, 1, None)
    out_dim = {all_gather_matmul: -1, matmul_reduce_scatter: dim, matmul_all_reduce: None}[function]
    options |= {} if function is matmul_all_reduce else {"dim": dim}
    count = len(widths)
    shapes = [shape, *[(n, shape[-1]) for n in widths], *[(n,) for n in widths]]
    dims = [splits[0], *[splits[1]] * count, *[splits[2]] * count]
    dense = [sparse(*each, dtype=torch.float32).requires_grad_() for each in shapes]
    ours = [leaf(own(tensor, along, group).to(dtype)) for tensor, along in zip(dense, dims)]
    for index in range(1, len(ours)):
        ours[index] = (
            (leaf(ours[index].t().contiguous()).t() if transposed else ours[index]).detach().requires_grad_(not frozen)
        )

    before, weights, biases = C.fused_flops(), ours[1 : 1 + count], ours[1 + count :]
    if column:
        actual = function(ours[0], weights, biases, group=group, **options)
    else:
        actual = [function(*ours, group=group, **options)]
    expected = [F.linear(dense[0], *pair) for pair in zip(dense[1 : 1 + count], dense[1 + count :])]
    upstream = [sparse(*y.shape, dtype=torch.float32) for y in expected]
    torch.autograd.backward(expected, upstream)
    with torch.autograd.set_multithreading_enabled(False):  # so that the last choice is this thread's
        torch.autograd.backward(actual, [own(dy, out_dim, group).to(dtype) for dy in upstream])

    for a, b in zip(actual, expected):
        assert torch.equal(a.float(), own(b, out_dim, group))
    for a, b, along in list(zip(ours, dense, dims))[: 1 if frozen else None]:
        assert torch.equal(a.grad.float(), own(b.grad, along, group))
    return (C.fused_flops() - before) / (6 * dense[0][..., 0].numel() * sum(weight.numel() for weight in weights))


def column(group, batch=2, rows=128, widths=(24,), **options):
    ranks = group.size()
    return exact(group, all_gather_matmul, (batch, rows * ranks, 72), [n * ranks for n in widths], **options)


def row(group, batch=2, rows=128, function=matmul_reduce_scatter, **options):
    return exact(group, function, (batch, rows * group.size(), 24 * group.size()), [72], **options)


@needs_kernel
@on_ranks(2, 3)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_all_but_the_weight_gradients_run_fused(group, dtype):
    with group_with(**FUSED) as fresh:
        for (batch, rows), pieces in itertools.product([(1, 1), (1, 300), (3, 130)], (None, 3, 64)):
            for layer in (column, row):
                assert layer(fresh, batch, rows, dtype=dtype, pieces=pieces) == 2 / 3
        for options in ({"frozen": True}, {"transposed": True}, {"even": True}, {"dim": 0, "batch": 6}):
            for layer in (column, row):
                assert layer(fresh, dtype=dtype, **options) == 2 / 3
        for widths in ((264, 8, 8), (8, 16, 24, 32, 40)):
            assert column(fresh, widths=widths, dtype=dtype) == 2 / 3


@needs_kernel
@on_ranks(3)
def test_what_the_kernel_does_not_cover_takes_another_form(group):
    with group_with(**FUSED) as fresh:
        assert column(fresh, dtype=torch.float32) == row(fresh, dtype=torch.float32) == 0
        assert row(fresh, function=matmul_all_reduce) == 0
        assert column(fresh, regather=True) == 1 / 3
        assert exact(fresh, all_gather_matmul, (2, 100, 72), [72]) == 0  # uneven tokens
        assert exact(fresh, all_gather_matmul, (2, 99, 70), [72]) == 0
        assert column(fresh, pieces=0) == 0


@needs_kernel
@on_ranks(3)
@pytest.mark.parametrize("pieces", [1, 3])
def test_a_rank_whose_own_width_does_not_suit_the_kernel_keeps_in_step(group, pieces):
    with group_with(**FUSED) as fresh:  # 16, 16 and 14 features
        shares = [exact(fresh, all_gather_matmul, (2, 390, 72), [46], pieces=pieces, even=True)]
        shares += [exact(fresh, matmul_reduce_scatter, (2, 390, 46), [72], pieces=pieces, even=True)]
        assert shares == [2 / 3 if group.rank() < 2 else 0] * 2


@on_ranks(2)
def test_the_fused_form_is_refused_without_peer_memory_on_gpus(group):
    with group_with(FUSEDTP_TRANSPORT="c10d", FUSEDTP_FORM="fused") as fresh:
        raises_everywhere(ValueError, "fused needs FUSEDTP_TRANSPORT=peer, Hopper GPUs", lambda: column(fresh))


@emulator.only
@needs_kernel
@on_ranks(4)
@pytest.mark.parametrize("keeps", [False, True])
def test_nothing_is_copied_out_of_the_buffers_on_the_callers_stream(group, keeps):
    x, weight = sparse(1024, 16), sparse(8, 16).requires_grad_(keeps)
    # Each sends to 3 peers: a copy and a flag. One call releases them all.
    for form, function, kernels, copies in [
        ("fused", all_gather_matmul, 2, 7),  # the wait for releases, and the GEMM
        ("fused", matmul_reduce_scatter, 1 + 4 + 2, 7 + 3),  # its stand-in is a kernel a shard; a wait and the sum
        ("ring", all_gather_matmul, 1 + 4 + 3, 7 + 4 * keeps),  # a GEMM a shard, and a wait for each that travels
        ("ring", matmul_reduce_scatter, 1 + 4 + 2, 7),
    ]:
        with group_with(**PEER, FUSEDTP_FORM=form) as fresh:
            for _ in range(3):  # the first two set up the buffers
                with emulator.counting() as counted:
                    function(x, weight, group=fresh, even=True, pieces=1)
            assert (counted.kernels, counted.copies, counted.host_syncs) == (kernels, copies, 0), (form, counted)


@emulator.only
@needs_kernel
@on_ranks(3)
@pytest.mark.parametrize("form", ["fused", "ring"])
def test_a_stream_wait_that_we_leave_out_is_a_race(group, form):
    x, weight = sparse(384, 16), sparse(8, 16).requires_grad_()

    def work():
        for _ in range(2):  # the second round takes over the first one's memory
            y = all_gather_matmul(shard := x * 2, weight, group=fresh, even=True, pieces=2)
            y.grad_fn.saved_tensors[0].clone()
            shard.zero_()
            matmul_reduce_scatter(x, weight, group=fresh, even=True, pieces=2)

    with group_with(**PEER, FUSEDTP_FORM=form) as fresh:
        work()
        with emulator.planted_races() as races, emulator.counting() as counted:
            work()
        assert races == []
        for index in range(counted.stream_waits):
            with emulator.planted_races() as more, emulator.dropped_wait(index):
                work()
            races += more
    assert any(re.search("aten::copy_ reads .* what aten::mul wrote", race) for race in races), races
    assert any(re.search("writes .* what aten::copy_ read", race) for race in races), races
    assert form == "fused" or any(re.search("aten::copy_ reads .* what aten::copy_ wrote", race) for race in races)


@needs_kernel
@on_ranks(4)
def test_a_peer_group_leaves_a_small_operation_to_one_collective(group):
    with group_with(**PEER, FUSEDTP_FORM="auto") as fresh:
        assert column(fresh, batch=8, rows=2) == 0
        assert (C.last_choice().form.name, C.last_transport()[:4]) == ("whole", "nccl")
        column(fresh, batch=8, rows=2, pieces=2)
        assert C.last_transport() == "symmetric memory"


def verdict_for(path, ranks, forms=("fused", "ring"), failure=""):
    """Settings with a file that sends column()'s forward and backward to peer memory, in the first of these forms."""
    forward, backward = (
        tuple(Choice(Problem(schedule, ranks, 256 * ranks, 72, 24), 2, form) for form in forms)
        for schedule in ("gather", "scatter")
    )
    setup = Setup(
        hardware(torch.device("cuda")),
        "nccl",
        ranks,
        True,
        "bfloat16",
        Machine(6e14, 3e11, 1e-5, 4e-6, 0, 0, 0),
        Nodes(ranks, 3e11, None),
    )
    path = path / str(dist.get_rank())
    store.add_setup(
        path, dataclasses.replace(setup, peer=PeerResult(failure) if failure else PeerResult("", forward, backward))
    )
    return {
        "FUSEDTP_TRANSPORT": "auto",
        "FUSEDTP_FORM": "auto",
        "FUSEDTP_TUNING": path if dist.get_rank() % ranks == 0 else "off",
    }


def on_nccl():
    return C.last_transport().startswith("nccl")


@needs_kernel
@on_ranks(2, 3)
def test_auto_follows_rank_0s_verdict_and_nothing_else(group, tmp_path):
    settings = verdict_for(tmp_path, group.size())
    with group_with(**settings) as fresh:
        assert [column(fresh), column(fresh, rows=120), column(fresh, widths=(8, 16))] == [2 / 3] * 3
        assert C.last_choice().pieces == 2 and not on_nccl()
        for other in (
            {"rows": 300},
            {"widths": (32,)},
            {"dtype": torch.float32},
            {"pieces": 2},
        ):
            assert column(fresh, **other) == 0 and on_nccl()
        assert column(fresh, batch=16, rows=16) == 0  # too short for the kernel's tiles
        assert C.last_choice().form.name == "ring" and not on_nccl()
        assert row(fresh) == 0 and on_nccl()  # the same problems, in the other directions
    for changed in (
        {"FUSEDTP_TRANSPORT": "c10d"},
        {"FUSEDTP_FORM": "ring"},
        {"FUSEDTP_TUNING": "off"},
        {"FUSEDTP_MULTI_HOST": 1},
    ):
        with group_with(**settings | changed) as fresh:
            assert column(fresh) == 0 and on_nccl()
    with group_with(**verdict_for(tmp_path, group.size(), failure="It was wrong.")) as fresh:
        assert column(fresh) == 0 and on_nccl()


@needs_kernel
@on_ranks(2)
def test_a_measured_loss_outranks_a_win_nearby(group, tmp_path):
    settings = verdict_for(tmp_path, 2)
    path = tmp_path / str(dist.get_rank())
    lost = [(Choice(Problem(schedule, 2, 480, 72, 24), 0, "whole"),) for schedule in ("gather", "scatter")]
    store.add_peer_result(path, tuning_file.read(path)[0], PeerResult("", *lost))
    with group_with(**settings) as fresh:
        assert column(fresh) == 2 / 3
        assert column(fresh, rows=120) == 0 and on_nccl()


@needs_kernel
@on_ranks(4)
def test_a_part_of_the_job_gets_no_fused_kernel(group, tmp_path):
    for forms in (("fused", "ring"), ("fused",)):
        half, _ = dist.new_subgroups(2)
        with mock.patch.dict(os.environ, {name: str(value) for name, value in verdict_for(tmp_path, 2, forms).items()}):
            assert column(half) == 0
        assert on_nccl() or ("ring" in forms and C.last_choice().form.name == "ring")


@emulator.only
@needs_kernel
@on_ranks(2)
def test_nccl_serves_a_capture_and_is_warm_for_it(group, tmp_path):
    with group_with(**verdict_for(tmp_path, 2)) as fresh:
        column(fresh, rows=300)  # sets the group up
        launches = []
        for _ in range(2):
            with emulator.counting() as counted:
                assert column(fresh) == 2 / 3
            launches.append((counted.nccl_launches, counted.send_recv_calls))
        assert launches[0][0] > 0 and launches[1] == (0, 0)
        with emulator.pretended_capture():
            assert column(fresh) == 0 and on_nccl()
        assert column(fresh) == 2 / 3


@emulator.only
@needs_kernel
@on_ranks(2)
def test_a_verdict_stays_on_nccl_where_peer_memory_cannot_be_had(group, tmp_path):
    with group_with(**verdict_for(tmp_path, 2)) as fresh, emulator.no_shareable_memory(group.rank() == 1):
        for _ in range(2):
            assert column(fresh) == 0 and on_nccl()
