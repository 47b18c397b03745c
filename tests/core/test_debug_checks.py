"""FUSEDTP_DEBUG=1 finds different batches, drifted copies and broken promises, and passes a sound run."""

import os
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fusedtp as tp

from support import DEVICE, GRIDS, models, on_ranks, raises_everywhere, randn


def debugging(**options):
    with mock.patch.dict(os.environ, FUSEDTP_DEBUG="1"):
        return tp.Grid(**options)


def nudge(parameter, rank):
    """By one bit."""
    if dist.get_rank() == rank:
        parameter.detach().to_local().view(torch.int64).view(-1)[0] ^= 1


@on_ranks(4)
def test_a_model(group):
    for name in ("1d-4", "2d-4"):
        model, dense = models.twins(models.tiny("qwen3"), debugging(**GRIDS[name][1]))
        models.train_together(model, dense, [models.batch(4, 8), models.batch(3, 5, padded=True)])
        for key in ("input_ids", "labels", "attention_mask"):
            inputs = {name: tensor.clone() for name, tensor in models.batch(padded=True).items()}
            inputs[key][0, 0] -= int(group.rank() == 2)
            message = f"same batch .* {key} differs between ranks 0, 1, 3 and rank 2"
            raises_everywhere(ValueError, message, lambda: model(**inputs))
        for key in ("model.layers.1.self_attn.q_norm.weight", "model.norm.weight"):
            nudge(model.get_parameter(key), 3)
            raises_everywhere(ValueError, f"{key} differs between .* and rank 3", lambda: model(**models.batch()))
            nudge(model.get_parameter(key), 3)
        models.compare_step(model, dense, models.batch())


@on_ranks(2)
def test_layers_on_their_own(group):
    grid, rank = debugging(even=True), group.rank()
    ids = torch.tensor([[1, 2 + rank]], device=DEVICE)
    raises_everywhere(ValueError, "the input differs", lambda: tp.Embedding(4, 4, grid=grid)(ids))
    raises_everywhere(ValueError, "the input differs", lambda: grid.outer.split(randn(2, 4) + rank))
    raises_everywhere(ValueError, "target differs", lambda: tp.CrossEntropyLoss(grid=grid)(randn(1, 2, 2), ids))
    column = tp.ColumnLinear(4, 4, dtype=torch.float64, grid=grid)
    assert [column(randn(2, 4 - short * rank, 4)).shape[1] for short in (0, 1)] == [8, 7]  # rank 0 has 4 both times
    layer = tp.RowLinear(4, 4, dtype=torch.float64, grid=grid)
    raises_everywhere(ValueError, "expected an input in the inner", lambda: layer(randn(2 + 2 * rank, 2)))
    nudge(layer.bias, 1)
    raises_everywhere(ValueError, "bias differs between rank 0 and rank 1", lambda: layer(randn(2, 2)))
    with mock.patch.dict(os.environ, FUSEDTP_DEBUG=str(rank)):
        raises_everywhere(ValueError, "disagree on FUSEDTP_DEBUG", tp.Grid)


@on_ranks(4)
def test_data_parallel_replicas_may_differ(group):
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp", "tp"))
    model = tp.parallelize(models.tiny("llama"), debugging(mesh=mesh["tp"]))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh["dp"])
    torch.manual_seed(mesh["dp"].get_local_rank())
    model(**models.batch()).loss.backward()
    nudge(model.model.layers[0].input_layernorm.weight, 1)
    nudge(model.model.layers[0].input_layernorm.weight, 3)
    raises_everywhere(ValueError, "input_layernorm.weight differs", lambda: model(**models.batch()))
