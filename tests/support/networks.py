"""A small network whose forward function the test supplies, and its comparison with the dense network."""

import copy
from types import SimpleNamespace

import torch
from torch import nn

import fusedtp as tp
from fusedtp.plan import Column, Row

from support import DEVICE, randn, randomized, same, same_gradients

PLAN = {"up": Column(), "down": Row()}
# The layout of the dense network, in which nothing is split.
DENSE = SimpleNamespace(split=lambda x: x, gather=lambda x: x, sum=lambda x, features=False: x)


class Network(nn.Module):
    def __init__(self, function, **extras):
        super().__init__()
        self.function, self.layout = function, DENSE
        self.up, self.down, self.gain = nn.Linear(8, 12), nn.Linear(12, 8), nn.Parameter(torch.ones(1))
        for name, value in extras.items():
            setattr(self, name, value)
        randomized(self).to(DEVICE, torch.float64)

    def mlp(self, x):
        return self.down(self.up(x).tanh())

    def forward(self, x):
        return self.function(self, self.layout, x)


def converted(dense, grid, plan=None):
    model = copy.deepcopy(dense)
    model.layout = grid.outer
    return tp.parallelize(model, grid, PLAN | (plan or {}))


def compare(model, dense, shape=(2, 6, 8), split=None, tolerance=1e-11):
    """Compares outputs and gradients. If the model's output is a shard, `split` cuts it out of the dense output."""
    x = randn(*shape)
    actual, expected = model(x), dense(x)
    upstream = randn(*expected.shape)
    same(actual, split(expected.detach()) if split else expected, tolerance)
    actual.backward(split(upstream) if split else upstream)
    expected.backward(upstream)
    same_gradients(model, dense, tolerance)


def check(grid, function, plan=None, **extras):
    dense = Network(function, **extras)
    model = converted(dense, grid, plan)
    for _ in range(2):
        compare(model, dense)


def mlp(grid, hidden=6, inner=10):
    dense = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, inner), nn.GELU(), nn.Linear(inner, hidden))
    dense = randomized(dense.to(DEVICE, torch.float64))
    kinds = tp.LayerNorm, tp.ColumnLinear, None, tp.RowLinear
    return nn.Sequential(*[kind.from_dense(m, grid) if kind else m for kind, m in zip(kinds, dense)]), dense
