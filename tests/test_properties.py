"""Random networks, sizes, dtypes and options on every grid, against dense float64. Each example has its own seed."""

import contextlib
import copy
import random

import pytest
import torch
from torch import nn

import fusedtp as tp

from harness import ALL_GRIDS, DEVICE, randn, whole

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


@pytest.mark.parametrize("grid", [*ALL_GRIDS, "1d-4"])
@pytest.mark.parametrize("examples", [10, pytest.param(50, marks=pytest.mark.soak)])
def test_random_networks_equal_dense(grid, examples):
    # On three axes, DTensor takes a second to plan for each new shape of parameter.
    for index in range(examples // (5 if grid.mesh.ndim == 3 else 1)):
        seed = 1000 * grid._team.group.size() + index
        try:
            one_example(grid, seed)
        except Exception as error:
            error.add_note(f"with seed {seed} on {grid}")
            raise
