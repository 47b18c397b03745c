"""Tensors that all ranks hold, used on shards and whole by code that is not ours. The result is dense or a refusal."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedtp as tp
from fusedtp.plan import Block, Copied, Dropout, Embed, Norm

from support import DEVICE, from_all, leaf, on_grids, raises_everywhere, randn, same, same_gradients
from support.networks import DENSE, Network, check, compare, converted

GRIDS = ("1d-2", "1d-3-whole", "2d-4", "3d-1x2x2")
reentrant = functools.partial(checkpoint, use_reentrant=True)
recomputed = functools.partial(checkpoint, use_reentrant=False)


def shared_intermediate(m, o, h):
    scale = m.gain.exp()
    return o.gather(h * scale + scale) * scale


class Twice(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 2 * grad)


USES = {
    "on shards and whole": lambda m, o, h: o.gather(h * m.gain) * m.gain,
    "in a penalty": lambda m, o, h: o.gather(h * m.gain).mean() + m.gain.square().sum(),
    "through a shared intermediate": shared_intermediate,
    "a sum on shards": lambda m, o, h: o.gather(h / (o.sum(h.square().sum(), features=True) / 96)),
    "a gather on shards": lambda m, o, h: o.gather(h - o.gather(h).mean((0, 1, 2), keepdim=True)),
    "a gather on shards and whole": lambda m, o, h: (lambda mean: o.gather(h * mean) + mean)(o.gather(h).mean()),
    "in the inner layout": lambda m, o, h: o.gather(m.down(m.up(h) * m.gain * o.gather(h).mean())),
    "through a custom Function": lambda m, o, h: o.gather(h * Twice.apply(m.gain)) * Twice.apply(m.gain),
    "after a reentrant checkpoint": lambda m, o, h: reentrant(lambda t: o.gather(m.mlp(t)), h) * m.gain,
    "in a checkpointed lambda": lambda m, o, h: o.gather(recomputed(lambda t: t + m.gain * m.mlp(t), h)),
    "in a reentrant lambda": lambda m, o, h: o.gather(reentrant(lambda t: t + m.gain * m.mlp(t), h)),
    "as a checkpoint's argument": lambda m, o, h: o.gather(reentrant(lambda t, g: m.mlp(t) * g, h, m.gain)) * m.gain,
    "gathered in a checkpoint": lambda m, o, h: o.gather(h * reentrant(lambda t: o.gather(t).mean(), h)),
    "split in a checkpoint": lambda m, o, h: o.gather(reentrant(lambda t: m.mlp(o.split(t)), o.gather(h) * m.gain)),
    "with two results of a checkpoint": lambda m, o, h: (lambda a, b: o.gather(2 * a) + b)(
        *reentrant(lambda t: (t * m.gain, o.gather(t) * m.gain), h)
    ),
}


@on_grids(*GRIDS)
@pytest.mark.parametrize("use", USES)
def test_each_use_gets_its_own_sum(grid, use):
    check(grid, lambda m, o, x: USES[use](m, o, m.mlp(o.split(x))))


@on_grids("1d-2", "1d-3")
def test_whole_embeddings_added_to_shards(grid):
    ids = torch.tensor([[3], [5]], device=DEVICE)
    plan = {"label": Embed("whole")}
    check(grid, lambda m, o, x: o.gather(m.mlp(o.split(x)) + m.label(ids)), plan, label=nn.Embedding(9, 8))


@on_grids(*GRIDS)
def test_an_output_that_stays_split(grid):
    for frozen, function in (
        (True, lambda m, o, x: m.act(m.mlp(o.split(x)) + o.split(x))),
        (False, lambda m, o, x: m.act(reentrant(m.mlp, m.mlp(o.split(x))))),
        (False, lambda m, o, x: (lambda h: h * m.gain - o.gather(h).mean())(m.mlp(o.split(x)))),
    ):
        dense = Network(function, act=nn.PReLU())
        for layer in (dense.up, dense.down):
            layer.requires_grad_(not frozen)
        compare(converted(dense, grid), dense, split=grid.outer.split)


@on_grids(*GRIDS)
def test_a_head_on_a_frozen_network(grid):
    dense = Network(lambda m, o, x: m.head(o.gather(m.mlp(o.split(x)))), head=nn.Linear(8, 3)).requires_grad_(False)
    dense.head.requires_grad_()
    compare(converted(dense, grid), dense)


@on_grids("1d-2")
def test_a_loss_may_add_a_ranks_own_term(grid):
    def function(m, o, x):
        h = m.mlp(o.split(x))
        m.kept = (h * m.gain).sin().sum()
        return o.gather(h).mean() + 0.5 * h.square().sum()

    dense = Network(function)
    model, x = converted(dense, grid), randn(2, 6, 8)
    for each in (model, dense):
        (each(x) + each.kept).backward()
    same_gradients(model, dense)


@on_grids(*GRIDS)
def test_with_no_parallelize(grid):
    x = randn(2, 6, 8, grad=True)
    mine = leaf(x)
    for o, h in ((grid.outer, grid.outer.split(mine)), (DENSE, x)):
        o.gather((h - o.gather(h).mean()) / o.sum(h.square().sum(), features=True)).sin().sum().backward()
    same(mine.grad, x.grad)


@on_grids("1d-2")
def test_what_the_graph_cannot_tell_is_refused(grid):
    h = grid.outer.split(randn(2, 6, 8, grad=True))
    mean = grid.outer.gather(h).mean()
    loss = grid.outer.gather(h * mean).sum() + mean
    raises_everywhere(RuntimeError, r"has another use.*once for each use", loss.backward)

    hidden = []
    model = converted(Network(lambda m, o, x: hidden.append((m.mlp(o.split(x)) * m.gain).sum())), grid)
    model(randn(2, 6, 8))
    raises_everywhere(RuntimeError, r"'gain'.*Copied", hidden.pop().backward)

    dense = Network(lambda m, o, x: m.mlp(o.split(x)).sum() + (o.split(x) * m.gain).sum())
    raises_everywhere(RuntimeError, "a term of the loss", lambda: converted(dense, grid)(randn(2, 6, 8)))
    model, x = converted(dense, grid, {"": Copied("outer")}), randn(2, 6, 8)
    torch.autograd.backward([model(x), dense(x)])
    same_gradients(model, dense)


POSITIONS = {
    "scaled": lambda m, x, p: x + 0.5 * p,
    "multiplied": lambda m, x, p: x * p,
    "of a derived input": lambda m, x, p: p.sin() / (2 + x.sin()),
    "in place": lambda m, x, p: x.clone().mul_((2 * p).add_(1)),
    "sliced": lambda m, x, p: torch.addcmul(x, x, tensor2=torch.cat([p, p], 1)[:, :6]),
    "through our layers": lambda m, x, p: x - m.mlp(m.norm(p)),
}


@on_grids("2d-4", "2.5d-1x1x3")
@pytest.mark.parametrize("use", POSITIONS)
def test_positions_broadcast_however_they_are_used(grid, use):
    positions = torch.arange(6, device=DEVICE)[None]
    dense = Network(
        lambda m, o, x: o.gather(m.mlp(POSITIONS[use](m, o.split(x), m.table(positions)))),
        table=nn.Embedding(6, 8),
        norm=nn.LayerNorm(8),
    )
    model = converted(dense, grid, {"table": Embed(), "norm": Norm()})
    for batch in (1, 2, 3, 5):
        compare(model, dense, (batch, 6, 8))


@on_grids("2.5d-1x1x3")
def test_a_real_batch_of_one_stays_one(grid):
    dense, ids, waves = (
        nn.Embedding(6, 8).to(DEVICE, torch.float64),
        torch.arange(6, device=DEVICE)[None],
        randn(1, 6, 8),
    )
    table = tp.Embedding.from_dense(dense, grid)
    result = grid.outer.gather((3 * table(ids) + waves) * waves[..., :1])
    assert type(result) is torch.Tensor
    same(result, (3 * dense(ids) + waves) * waves[..., :1])


def agreement(y):
    a, b = (mask.to(DEVICE) for mask in from_all((y == 0).cpu()))
    return (a == b).double().mean().item()


@on_grids("1d-2")
@pytest.mark.parametrize("compiled", [False, True])
def test_any_dropout_in_a_block_differs_between_shards(grid, compiled):
    dense = Network(lambda m, o, x: F.dropout(m.up(x), m.attn_pdrop), attn_pdrop=0.5)
    model, x = converted(dense, grid, {"": [Block(), Copied("inner")]}), grid.outer.split(randn(20, 30, 8))
    run = torch.compile(model, backend="eager") if compiled else model
    first = run(x)
    assert agreement(first) == pytest.approx(0.5, abs=0.05) and not torch.equal(first, run(x))
    assert len(set(from_all(torch.rand((), device=DEVICE).item()))) == 1

    model.attn_pdrop, state = 0.0, torch.get_rng_state()
    assert run(x).ne(0).all() and torch.equal(state, torch.get_rng_state())


@on_grids("1d-2")
def test_other_noise_in_a_compiled_block_differs_between_shards(grid):
    dense = Network(lambda m, o, x: (y := m.up(x)) * (torch.rand_like(y) < 0.5))
    model, x = converted(dense, grid, {"": [Block(), Copied("inner")]}), grid.outer.split(randn(20, 30, 8))
    assert agreement(torch.compile(model, backend="eager")(x)) == pytest.approx(0.5, abs=0.05)


@on_grids("1d-2")
def test_a_dropout_with_two_names(grid):
    dense = Network(lambda m, o, x: m.twice[1](m.up(o.split(x))), twice=nn.ModuleList([nn.Dropout(0.5)] * 2))
    raises_everywhere(ValueError, "are one module", lambda: converted(dense, grid, {"twice.0": Dropout("inner")}))
    model = converted(dense, grid, {"twice.*": Dropout("inner")})
    assert agreement(model(randn(20, 30, 8))) == pytest.approx(0.5, abs=0.05)
