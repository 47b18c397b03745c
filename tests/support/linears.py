"""Compares the parallel linears with dense ones, and makes process groups that have settings of their own."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import fusedtp as tp
from fusedtp.functional import all_gather_matmul, matmul_all_reduce, matmul_reduce_scatter
from fusedtp.grid import scheme_of
from fusedtp.native import C

from support import DEVICE, leaf, own, randn, same, same_gradients


@contextlib.contextmanager
def group_with(**environment):
    """A new group, with these environment variables set. Use it inside the block: its first use reads them."""
    group = dist.new_group()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, str(value))
        yield group
    dist.barrier()
    dist.destroy_process_group(group)


def against_dense(function, group, shape, dims, *, bias=True, out=7, needs=(True, True, True), **options):
    """Compares `function` with F.linear. `dims` are the split dimensions of x, the weight, the bias and the output."""
    dense = [randn(*shape, grad=True), randn(out, shape[-1], grad=True)] + [randn(out, grad=True)] * bias
    expected = F.linear(*dense)
    upstream = randn(*expected.shape)
    expected.backward(upstream)
    shards = [leaf(own(t, dim, group)).requires_grad_(needed) for t, dim, needed in zip(dense, dims, needs)]
    actual = function(*shards, group=group, **options)
    same(actual, own(expected, dims[3], group))
    actual.backward(own(upstream, dims[3], group))
    for shard, tensor, dim, needed in zip(shards, dense, dims, needs):
        if needed:
            same(shard.grad, own(tensor.grad, dim, group))
        else:
            assert shard.grad is None


def all_three(group, shape, dim, **options):
    """Compares all_gather_matmul, matmul_reduce_scatter and matmul_all_reduce with F.linear."""
    against_dense(all_gather_matmul, group, shape, (dim, 0, 0, -1), dim=dim, **options)
    against_dense(all_gather_matmul, group, shape, (dim, 0, 0, -1), dim=dim, regather=True, **options)
    against_dense(matmul_reduce_scatter, group, shape, (-1, 1, None, dim), dim=dim, **options)
    against_dense(matmul_all_reduce, group, shape, (-1, 1, None, None), **options)


def grid_over(group, *arguments, **options):
    """A grid that communicates over `group`, and so has its settings. The default group read its own long before."""
    grid = tp.Grid(*arguments, **options)
    scheme_of(grid).comm.name = group.group_name
    return grid


def two_layers_against_dense(grid, shape, **options):
    """Compares a ColumnLinear and a RowLinear with dense. Returns the schedule that the RowLinear's forward chose."""
    dense = nn.Sequential(nn.Linear(shape[-1], 6), nn.Linear(6, shape[-1])).to(DEVICE, torch.float64)
    kinds = tp.ColumnLinear, tp.RowLinear
    ours = nn.Sequential(*[kind.from_dense(module, grid, **options) for kind, module in zip(kinds, dense)])
    x = randn(*shape)
    actual, expected = grid.outer.gather(ours(grid.outer.split(x))), dense(x)
    choice = C.last_choice()
    for y in (actual, expected):
        y.sin().sum().backward()
    same(actual, expected)
    same_gradients(ours, dense)
    return choice
