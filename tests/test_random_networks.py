"""Random networks, sizes, dtypes and options on every grid, against dense float64. Each example has its own seed."""

import contextlib
import copy
import itertools
import random

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedtp as tp
from fusedtp.grid import scheme_of

from support import ALL_GRIDS, DEVICE, LARGER_GRIDS, combinations, on_grids, randn, soak, whole
from support.networks import Network, compare, converted

# Of the largest dense value: a few roundings in each of the network's layers.
ROUNDINGS = 16


def dense_and_ours(draw, grid, dtype):
    """Ids to logits: an embedding, then norms and MLPs, then a head."""
    vocabulary, hidden = draw.randint(1, 20), draw.randint(6, 20)
    pairs = [(nn.Embedding(vocabulary, hidden), draw.choice([tp.Embedding, tp.VocabEmbedding]), {})]
    for _ in range(draw.randint(1, 2)):
        affine = {"eps": 1.0, "elementwise_affine": draw.random() < 0.7}  # a small eps would amplify rounding
        norms = [(nn.LayerNorm(hidden, **affine), tp.LayerNorm, {}), (nn.RMSNorm(hidden, **affine), tp.RMSNorm, {})]
        head_dim = draw.choice([None, 1, 3])
        inner = draw.randint(4, 9) * head_dim if head_dim else draw.randint(1, 30)
        pairs.append(draw.choice(norms))
        for kind, sizes in ((tp.ColumnLinear, (hidden, inner)), (tp.RowLinear, (inner, hidden))):
            options = {"head_dim": head_dim, "regather": draw.random() < 0.5, "pieces": draw.choice([None, 0, 1, 2, 5])}
            pairs += [(nn.Linear(*sizes, bias=draw.random() < 0.5), kind, options), (nn.Tanh(), None, {})]
    pairs.append((nn.Linear(hidden, vocabulary), draw.choice([tp.Classifier, tp.VocabClassifier]), {}))

    dense = nn.Sequential(*[module for module, _, _ in pairs]).to(DEVICE, dtype)
    for parameter in list(dense.parameters())[:-1]:
        parameter.requires_grad_(draw.random() < 0.8)
    ours = nn.Sequential(*[kind.from_dense(m, grid, **options) if kind else m for m, kind, options in pairs])
    return copy.deepcopy(dense).double(), ours


def one_example(grid, seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    dtype = draw.choice([torch.float64, torch.float64, torch.float32, torch.bfloat16, torch.float16])
    autocasts = dtype.itemsize == 2 and draw.random() < 0.5
    dense, ours = dense_and_ours(draw, grid, torch.float32 if autocasts else dtype)
    shape = [draw.choice([1, draw.randint(1, 9)]) for _ in range(draw.randint(1, 3))]
    ids = torch.randint(dense[0].num_embeddings, shape).to(DEVICE)

    with torch.autocast(DEVICE, dtype) if autocasts else contextlib.nullcontext():
        actual = ours(ids)
    actual = grid.inner.gather(actual) if isinstance(ours[-1], tp.VocabClassifier) else actual
    expected = dense(ids)
    upstream = randn(*expected.shape, dtype=dtype)
    actual.backward(upstream)
    expected.backward(upstream.double())

    pairs = {"the output": (actual, expected)}
    for (name, a), b in zip(ours.named_parameters(), dense.parameters(), strict=True):
        assert (a.grad is None) == (b.grad is None), name
        pairs |= {} if b.grad is None else {name: (whole(a.grad), b.grad)}
    assert actual.dtype == dtype
    for name, (a, b) in pairs.items():
        allowed = ROUNDINGS * torch.finfo(dtype).eps * max(b.abs().max().item(), 1)
        assert a.shape == b.shape and (a - b).abs().max() <= allowed, name


@combinations(
    transport=["c10d", "peer"],
    grid=[*ALL_GRIDS, "1d-4"],
    in_soak=[
        *itertools.product(["c10d", "peer"], [*LARGER_GRIDS, "1d-4"]),
        *itertools.product(["c10d"], ["2d-4", "3d-1x2x2", "3d-2x3x1"]),
    ],
)
@pytest.mark.parametrize("examples", [10, soak(50)])
def test_random_networks_equal_dense(grid, examples):
    # On three axes, DTensor takes a second to plan for each new shape of parameter.
    for index in range(examples // (5 if grid.mesh.ndim == 3 else 1)):
        seed = 1000 * scheme_of(grid).comm.group.size() + index
        try:
            one_example(grid, seed)
        except Exception as error:
            error.add_note(f"with seed {seed} on {grid}")
            raise


def random_program(draw, steps, depth=0):
    """A function of a shard, a whole tensor and a number that all ranks hold, which returns three such."""

    def checkpointed():
        inner, reentrant = random_program(draw, 3, depth + 1), draw.random() < 0.5

        def run(m, o, *values):
            if not any(value.requires_grad for value in values):  # a reentrant one would give no gradients
                return inner(m, o, *values)
            return checkpoint(lambda *v: tuple(t + 0 for t in inner(m, o, *v)), *values, use_reentrant=reentrant)

        return run

    choices = [
        lambda m, o, h, w, n: (h + m.mlp(h), w, n),
        lambda m, o, h, w, n: (m.blocks[1](m.blocks[0](h)), w, n),
        lambda m, o, h, w, n: (h * m.gain, w, n),
        lambda m, o, h, w, n: (m.act(h), w, n),
        lambda m, o, h, w, n: (h, m.act(w) * m.gain, n),
        lambda m, o, h, w, n: (h, w, n.cos() + m.gain.square().sum()),
        lambda m, o, h, w, n: (h * n.sin(), w, n),
        lambda m, o, h, w, n: (h, w * n.sin(), n),
        lambda m, o, h, w, n: (h - w.mean(), w, n),
        lambda m, o, h, w, n: (h + o.split(w).sin(), w, n),
        lambda m, o, h, w, n: (h, w.sin() + o.gather(h), n),
        lambda m, o, h, w, n: (h, w, o.sum(h.sin().sum(), features=True) / 50),
    ]
    program = [checkpointed() if depth < 2 and draw.random() < 0.15 else draw.choice(choices) for _ in range(steps)]

    def run(m, o, *values):
        for step in program:
            values = step(m, o, *values)
        return values

    return run


@on_grids("1d-2", "1d-3-whole", "2d-4", soak("3d-1x2x2"))
@pytest.mark.parametrize("examples", [40, soak(600)])
def test_random_mixtures_of_shards_and_whole_tensors_equal_dense(grid, examples):
    for seed in range(examples):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        program = random_program(draw, draw.randint(2, 9))

        def function(m, o, x):
            h, w, n = program(m, o, o.split(x), x, x.mean())
            return o.gather(h.tanh()) + w * n * m.last

        block = Network(lambda m, o, x: m.mlp(x).tanh() * m.gain)
        extras = {"act": nn.PReLU(), "blocks": nn.ModuleList([block] * 2), "last": nn.Parameter(torch.ones(()))}
        dense = Network(function, **extras)
        for part in (dense.up, dense.down, dense.gain, dense.act, block):
            part.requires_grad_(draw.random() < 0.7)
        try:
            model = converted(dense, grid, {"blocks.*.up": tp.plan.Column(), "blocks.*.down": tp.plan.Row()})
            compare(model, dense, (draw.randint(1, 4), draw.randint(1, 6), 8), tolerance=1e-8)
        except Exception as error:
            error.add_note(f"with seed {seed} on {grid}")
            raise
