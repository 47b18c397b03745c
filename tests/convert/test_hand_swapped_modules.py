"""parallelize(plan={}): plain parameters beside modules that were swapped by hand."""

import copy

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedtp as tp

from support import DEVICE, on_grids, randn, same, same_gradients


class Mixed(nn.Module):
    """Has plain parameters in front of the split, in both layouts, and behind the gather."""

    def __init__(self):
        super().__init__()
        self.embed, self.first = nn.Embedding(9, 8), nn.Linear(8, 4)
        self.offsets = nn.ParameterList([torch.randn(4)])
        self.before, self.after, self.activation = nn.PReLU(), nn.PReLU(), nn.PReLU()
        self.up, self.down = nn.Linear(4, 6), nn.Linear(6, 4)
        self.last = nn.Linear(4, 8)
        self.split = self.gather = lambda x: x
        self.wrap = lambda module, x: module(x)

    def forward(self, ids):
        x = self.split(self.first(self.embed(ids)) + self.offsets[0])
        x = x + self.down(self.activation(self.up(self.wrap(self.before, x))))
        return self.last(self.gather(self.after(x))) @ self.embed.weight.T


def swapped(grid, plan, wrap=None):
    dense = Mixed().to(DEVICE, torch.float64)
    model = copy.deepcopy(dense)
    model.up, model.down = tp.ColumnLinear.from_dense(dense.up, grid), tp.RowLinear.from_dense(dense.down, grid)
    model.split, model.gather, model.wrap = grid.outer.split, grid.outer.gather, wrap or model.wrap
    return tp.parallelize(model, grid, plan), dense


def compare(model, dense):
    ids, upstream = torch.randint(9, (3, 5)).to(DEVICE), randn(3, 5, 9)
    actual, expected = model(ids), dense(ids)
    same(actual, expected)
    torch.autograd.backward([actual, expected], [upstream, upstream])
    same_gradients(model, dense)
    same(*[nn.utils.clip_grad_norm_(m.parameters(), 1e9, foreach=True) for m in (model, dense)])


@on_grids()
def test_every_leftover_gets_the_dense_gradient(grid):
    compare(*swapped(grid, {}))
    compare(*swapped(grid, {}, lambda module, x: checkpoint(module, x, use_reentrant=False)))


@on_grids("1d-2", "1d-3")
def test_stock_norms_under_sequence_parallelism(grid):
    dense = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 6), nn.Linear(6, 4), nn.LayerNorm(4)).to(DEVICE, torch.float64)
    model = copy.deepcopy(dense)
    model[1], model[2] = tp.ColumnLinear.from_dense(dense[1], grid), tp.RowLinear.from_dense(dense[2], grid)
    model = copy.deepcopy(tp.parallelize(model, grid, {}))
    x, upstream = randn(2, 7, 4), randn(2, 7, 4)
    model(grid.outer.split(x)).backward(grid.outer.split(upstream))
    dense(x).backward(upstream)
    same_gradients(model, dense)


@on_grids("1d-2")
def test_a_leftover_alone_in_a_reentrant_checkpoint(grid):
    for plan in ({}, {"before": tp.plan.Copied("outer")}):
        compare(*swapped(grid, plan, lambda module, x: checkpoint(module, x, use_reentrant=True)))
