"""What we ask of NCCL, by the emulator's counts, and which device we use."""

import os
import tempfile
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

import fusedtp as tp
from bench.memory import peak_bytes
from fusedtp._core import communicator, comparisons
from fusedtp.functional import (
    all_gather,
    all_gather_matmul,
    linear_cross_entropy,
    matmul_all_reduce,
    matmul_reduce_scatter,
    reduce_scatter,
)
from fusedtp.grid import scheme_of
from fusedtp.tools.launch import die_with_parent

from support import emulator, from_all, on_ranks, own, pool, randn, same
from support.linears import group_with

pytestmark = pytest.mark.gpu


@emulator.only
@on_ranks(2)
def test_no_loss_waits_for_the_device(group):
    grid, target = tp.Grid(), torch.arange(8, device="cuda")
    x, head = randn(4, 6, grad=True), tp.VocabClassifier(6, 9, grid=grid, dtype=torch.float64)
    for _ in range(2):  # the first sets the group up
        comparisons.settle_all()
        with mock.patch.object(comparisons, "LAG", 100), emulator.counting() as counts:  # so none is read meanwhile
            for options in ({"reduction": "mean"}, {"reduction": "none", "label_smoothing": 0.1}):
                loss = tp.LinearCrossEntropyLoss(grid=grid, chunk_tokens=4, **options)(x, head, target)
                loss = loss + tp.CrossEntropyLoss(grid=grid, **options)(head(x), target)
                loss = loss + linear_cross_entropy(x, head.weight.to_local(), target, group=group, even=True, **options)
                loss.sum().backward()
    assert counts.kernels > 0 and counts.host_syncs == 0


@emulator.only
@on_ranks(4)
def test_setting_up_opens_no_connection_for_sends(group):
    dense = torch.nn.Linear(8, 8)
    with emulator.counting() as counts:
        for options in ({}, {"scheme": "2d"}, {"scheme": "3d", "shape": (1, 2, 2)}):
            grid = tp.Grid(**options)
            layer, _ = tp.ColumnLinear.from_dense(dense, grid), tp.LayerNorm(8, grid=grid)
            same(layer.weight, dense.weight)
    assert counts.send_recv_calls == counts.reductions == 0


@emulator.only
@on_ranks(2)
def test_a_checkpoint_asks_nothing_of_nccl(group, tmp_path):
    """Also in torch's debug mode, where its object collectives refuse a group that it did not make."""
    layer = tp.ColumnLinear(8, 8, grid=tp.Grid())
    tp.save(tmp_path, layer)  # sets the hosts' group up
    with (
        mock.patch.object(dist.distributed_c10d, "get_debug_level", lambda: dist.DebugLevel.DETAIL),
        emulator.counting() as counts,
    ):
        tp.save(tmp_path, layer)
        tp.load(tmp_path, layer)
    assert counts.nccl_launches == 0


@on_ranks(2)
def test_a_checkpoint_of_offloaded_weights_has_the_gpus_generator(group, tmp_path):
    model = fully_shard(torch.nn.Linear(8, 8), offload_policy=CPUOffloadPolicy(pin_memory=False))
    assert model.weight.is_cpu
    tp.save(tmp_path, model)
    expected = torch.rand(4, device="cuda")
    tp.load(tmp_path, model, generators=True)
    assert torch.equal(torch.rand(4, device="cuda"), expected)


@on_ranks(1)
def test_a_loaded_learning_rate_stays_on_the_gpu(group, tmp_path):
    model = torch.nn.Linear(8, 8, device="cuda")
    first, second = (torch.optim.SGD(model.parameters(), torch.tensor(lr, device="cuda")) for lr in (0.5, 0.25))
    tp.save(tmp_path, model, first)
    tp.load(tmp_path, model, second)
    assert (lr := second.param_groups[0]["lr"]).is_cuda and lr == 0.5


@on_ranks(2)
def test_a_rank_never_holds_a_whole_parameter_on_its_gpu(group):
    grid, dense = tp.Grid(), torch.nn.Linear(256, 1024, bias=False)
    with mock.patch.object(communicator, "_BROADCAST_BYTES", 50_000):
        peak, layer = peak_bytes(lambda: tp.ColumnLinear.from_dense(dense, grid), "cuda")
    assert peak < 0.75 * dense.weight.nbytes
    same(layer.weight, dense.weight)


@emulator.only
@on_ranks(4)
def test_a_small_sum_is_one_all_gather(group):
    grid = tp.Grid(sequence_parallel=False)
    x, weight, table = randn(4, 8), randn(64, 8), tp.VocabEmbedding(12, 8, grid=grid)
    ids = torch.arange(6, device=grid.device).view(2, 3)
    # The embedding has a second all-gather, of its ids' fingerprints.
    for launches, call in (1, lambda: matmul_all_reduce(x, weight, group=group, pieces=0)), (2, lambda: table(ids)):
        call()
        with emulator.counting() as counts:
            call()
        assert (counts.nccl_launches, counts.send_recv_calls, counts.reductions) == (launches, 0, 0)


@emulator.only
@on_ranks(4)
@pytest.mark.parametrize("pieces", [0, 3])
def test_a_byte_crosses_the_network_once(group, pieces):
    rank = group.rank()
    with group_with(FUSEDTP_TRANSPORT="c10d", FUSEDTP_MULTI_HOST=2, FUSEDTP_FORM="auto") as fresh:
        x, weight = randn(2, 47, 16), randn(16, 16)
        shards = [part.nbytes for part in x.chunk(4, 1)]
        beside, across = rank ^ 1, rank ^ 2
        cases = {
            # The own shard goes to one rank of each host, and the one that came over the network is passed on.
            lambda: all_gather_matmul(own(x, 1), weight, group=fresh, dim=1, pieces=pieces): {
                across: shards[rank],
                beside: shards[rank] + shards[across],
            },
            lambda: matmul_reduce_scatter(x, weight, group=fresh, dim=1, pieces=pieces): {
                across: shards[across],
                beside: shards[beside] + shards[beside ^ 2],
            },
        }
        for call, expected in cases.items():
            call()
            with emulator.counting() as counts:
                call()
            assert counts.pairwise_bytes == expected and not counts.collective_bytes


def bound_to_the_other_device(rank, rendezvous):
    die_with_parent()
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", FUSEDTP_TRANSPORT="c10d")
    bound, store = torch.device("cuda", 1 - rank), dist.FileStore(rendezvous)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=2, device_id=bound, timeout=timedelta(minutes=2))
    torch.cuda.set_device(rank)
    x = torch.ones(2, 4, device=bound)
    assert all_gather(x, 0, group=None).device == reduce_scatter(x, 0, group=None).device == bound
    with pytest.raises(ValueError, match=r"group's device cuda:0, got cuda:1 \(on rank 1\)"):
        all_gather(x.to("cuda:1"), 0, group=None)

    grid = tp.Grid()
    layer = tp.ColumnLinear(4, 4, grid=grid)
    layer(x).sum().backward()
    assert grid.device == layer.weight.grad.device == bound
    assert scheme_of(grid).comm.group._get_backend(bound).options.is_high_priority_stream
    assert from_all(bound.index) == [1, 0]
    dist.destroy_process_group()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs 2 GPUs")
def test_the_groups_own_device_is_used():
    with tempfile.TemporaryDirectory() as folder:
        ranks = [pool.context().Process(target=bound_to_the_other_device, args=(r, f"{folder}/store")) for r in (0, 1)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(120)
            process.kill()
    assert [process.exitcode for process in ranks] == [0, 0]
