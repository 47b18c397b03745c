"""Tensors that get their values only when a writer reads them, and the pieces in which rank 0 collects those."""

import copy
import io
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import fusedtp as tp
from fusedtp.checkpoint import collecting
from fusedtp.checkpoint.deferred import deferred

from support import DEVICE, from_all, on_ranks, soak
from support.checkpoints import identical

safetensors = pytest.importorskip("safetensors.torch")


def counted(values):
    compute = mock.Mock(side_effect=values.clone)
    return deferred(values, compute), compute


def written(tensors):
    return safetensors.save({str(index): each.contiguous() for index, each in enumerate(tensors)})


CONVERSIONS = {
    "experts": lambda x: [each.squeeze(0) for half in x.chunk(2, 1) for each in half.contiguous().chunk(4)],
    "transposed": lambda x: [x.transpose(1, 2), x.permute(2, 0, 1).reshape(-1)],
    "padded": lambda x: [torch.cat([x, x.new_zeros(1, 6, 5), torch.ones(2, 6, 5)])],
    "indexed": lambda x: [x[:, [0, 3]].flatten(0, 1), x[1, 2, 3]],
    "quantized": lambda x: [(x / x.abs().amax()).to("cpu", torch.float8_e4m3fn), x.view(torch.int16)],
    "two results": lambda x: list(x.topk(2)),
    "copied": lambda x: [copy.deepcopy(x), x.data.cpu().clone()],
}


@pytest.mark.cpu
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CONVERSIONS)
def test_a_conversion_reads_nothing_until_its_results_are_written(name, mode):
    with mode():
        x, compute = counted(values := torch.randn(4, 6, 5))
        results = CONVERSIONS[name](x)
        assert compute.call_count == 0
        assert written(results) == written(CONVERSIONS[name](values))


@pytest.mark.cpu
def test_the_views_of_one_tensor_share_its_values_until_they_are_written():
    x, compute = counted(torch.randn(4, 6))
    rows = x.unbind()
    for count in (1, 2):
        written(rows)
        assert compute.call_count == count


@pytest.mark.cpu
def test_other_readers_get_the_values():
    x, _ = counted(values := torch.randn(4, 6))
    torch.save({"x": x[1:]}, stream := io.BytesIO())
    identical(torch.load(io.BytesIO(stream.getvalue()), weights_only=True)["x"], values[1:])
    assert x.tolist() == x.numpy().tolist() == values.tolist() and x[1, 2].item() == values[1, 2]
    identical(x[x > 0], values[values > 0])
    identical(torch.empty(4, 6).copy_(x), values)


@pytest.mark.cpu
def test_a_write_changes_what_it_would_in_a_plain_tensor():
    def change(x):
        term = torch.ones(6)
        before, out = (x + term).t().contiguous(), torch.empty_like(x)
        x[1] *= 3
        term += 1
        torch.mul(x, term, out=out)
        return [before, x, out, x.clone().neg_()]

    x, _ = counted(values := torch.randn(4, 6))
    assert written(change(x)) == written(change(values.clone()))
    with pytest.raises(TypeError, match="keep its shape"):
        x.t_()


@on_ranks(4)
def test_rank_0_collects_every_bit_with_any_placements(group):
    """Rank 0 is not first in the mesh, some shards are empty, and the bits include NaNs and negative zeros."""
    mesh = dist.device_mesh.DeviceMesh(DEVICE, [[2, 3], [0, 1]])
    bits = [torch.randint(-(2**15), 2**15, shape, dtype=torch.int16) for shape in [(7, 5), (1, 3), (3, 9, 2), (0, 4)]]
    bits[0][0, :2] = torch.tensor([-(2**15), -1])
    for placements in itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2):
        floats = [each.view(torch.bfloat16).to(DEVICE) for each in bits]
        tensors = [distribute_tensor(each, mesh, placements, src_data_rank=None) for each in floats]
        with mock.patch.object(collecting, "PIECE_BYTES", 30), mock.patch.object(dist, "reduce", wraps=dist.reduce):
            collector = collecting.Collector(tensors)
            for number, expected in enumerate(bits):
                whole = None if group.rank() else torch.empty(expected.shape, dtype=torch.bfloat16)
                collector.collect(number, whole)
                assert whole is None or torch.equal(whole.view(torch.int16), expected)
            parts = 2 ** sum(each.is_shard() for each in placements)
            assert sum(from_all(dist.reduce.called)) == (parts if parts > 1 else 0)  # replicas send nothing


@pytest.mark.parametrize(("group", "scheme"), [(4, "1d"), soak(6, "1d"), soak(8, "2d")])
def test_rank_0_collects_rows_that_fully_shard_cannot_divide(group, scheme):
    grid = tp.Grid(scheme, ranks=group.size() // 2)
    for rows in (1, 2, 3, 5, 7, 8, 9, 13):
        dense = torch.nn.Linear(4, rows, device=DEVICE)
        model = tp.parallelize(torch.nn.Sequential(copy.deepcopy(dense)), grid, {"0": tp.plan.Column()})
        fully_shard(model, mesh=grid.data_mesh)
        with mock.patch.object(collecting, "PIECE_BYTES", 40):
            collector = collecting.Collector(list(model.parameters()))
            for number, expected in enumerate(dense.parameters()):
                collector.collect(number, whole := None if group.rank() else torch.empty(expected.shape))
                assert whole is None or torch.equal(whole, expected.cpu())
