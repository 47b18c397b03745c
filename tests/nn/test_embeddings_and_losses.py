"""The layers at a model's two ends (embeddings, classifiers and the loss), and dropout, against dense float64."""

import copy
import itertools
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import fusedtp as tp

from support import (
    DEVICE,
    SMALLER_GRIDS,
    backward_both,
    from_all,
    leaf,
    on_grids,
    raises_everywhere,
    randn,
    same,
    same_gradients,
    soak,
)

F64 = {"device": DEVICE, "dtype": torch.float64}
EMBEDDING_OPTIONS = [
    {},
    {"padding_idx": -1, "scale_grad_by_freq": True},
    {"padding_idx": 2, "max_norm": 1.5},
    {"max_norm": 0.7, "norm_type": math.inf},
    {"max_norm": 2.0, "norm_type": 1.0},
]


def ids(limit, *shape):
    return torch.randint(limit, shape).to(DEVICE)


@on_grids()
@pytest.mark.parametrize("kind", [tp.Embedding, tp.VocabEmbedding])
def test_embeddings(grid, kind):
    for (rows, width, shape), options in itertools.product(
        [(24, 24, (12, 6)), (5, 3, (3, 5)), (11, 7, (7,))], EMBEDDING_OPTIONS
    ):
        dense, tokens = nn.Embedding(rows, width, **options, **F64), ids(rows, *shape)
        ours = kind.from_dense(dense, grid)
        backward_both(grid.outer.gather(ours(tokens)), dense(tokens))
        same_gradients(ours, dense)
        same(ours.weight, dense.weight)  # max_norm changes it


@on_grids("1d-2")
def test_scaling_by_frequency_keeps_an_infinite_value(grid):
    dense, tokens = nn.Embedding(6, 4, scale_grad_by_freq=True, **F64), torch.tensor([[1, 1, 2, 5]], device=DEVICE)
    dense.weight.data[1, 0] = math.inf
    ours = tp.VocabEmbedding.from_dense(dense, grid)
    backward_both(grid.outer.gather(ours(tokens)), dense(tokens))
    same_gradients(ours, dense)


@on_grids("1d-3", soak("2.5d-2x2x2"), soak("3d-2x2x2"))
def test_stock_embedding_calls_under_intercept(grid):
    for kind, options in itertools.product((tp.Embedding, tp.VocabEmbedding), EMBEDDING_OPTIONS):
        dense, tokens = nn.Embedding(5, 7, **F64), ids(5, 3, 4)
        ours = kind.from_dense(dense, grid)
        with tp.intercept():
            backward_both(F.embedding(tokens, ours.weight, **options), F.embedding(tokens, dense.weight, **options))
        same_gradients(ours, dense)


@on_grids("1d-2")
def test_intercept_takes_any_dtensor(grid):
    for dim in (0, 1):
        table, tokens = randn(5, 3), ids(5, 4)
        with tp.intercept():
            same(F.embedding(tokens, distribute_tensor(table, grid.mesh, [Shard(dim)])), table[tokens])


@on_grids("1d-2", soak("2.5d-2x2x2"), soak("3d-2x2x2"))
@pytest.mark.parametrize("batch", [1, 4, 5])
def test_positions_of_batch_one_broadcast(grid, batch):
    dense = nn.ModuleList([nn.Embedding(9, 4, **F64), nn.Embedding(6, 4, **F64), nn.Linear(4, 3, **F64)])
    ours = nn.ModuleList(k.from_dense(m, grid) for k, m in zip((tp.VocabEmbedding, tp.Embedding, tp.Classifier), dense))
    tokens, positions = ids(9, batch, 6), torch.arange(6, device=DEVICE)[None]
    backward_both(
        *[m[2](2 * m[0](tokens) + m[1](positions)) + m[2](m[1](positions) + m[0](tokens)) for m in (ours, dense)]
    )
    same_gradients(ours, dense)


# Depth alone does not split a table, so 2.5d-2x2x2 takes the place of 2.5d-1x1x3.
@on_grids(*[name for name in SMALLER_GRIDS if name != "2.5d-1x1x3"], "2.5d-2x2x2", soak("2d-9"), soak("3d-2x2x2"))
def test_one_seed_gives_the_dense_tables(grid):
    for kind in (tp.Embedding, tp.VocabEmbedding):
        torch.manual_seed(1)
        table = kind(2100, 5, padding_idx=7, grid=grid, weight_init=None if DEVICE == "cpu" else nn.init.normal_)
        torch.manual_seed(1)
        same(table.weight, nn.Embedding(2100, 5, padding_idx=7, device=DEVICE).weight, 0)
    assert table.weight.to_local().numel() < 2100 * 5 or dist.get_world_size() == 1


@on_grids()
@pytest.mark.parametrize("vocabulary", [False, True])
def test_tied_classifiers(grid, vocabulary):
    kinds = (tp.VocabEmbedding, tp.VocabClassifier) if vocabulary else (tp.Embedding, tp.Classifier)
    for rows, width, shape, bias in [(12, 24, (12, 6), True), (5, 7, (3, 5), False), (5, 3, (7,), True)]:
        dense = nn.Sequential(nn.Embedding(rows, width, **F64), nn.Linear(width, rows, bias, **F64))
        ours = nn.Sequential(*[kind.from_dense(module, grid) for kind, module in zip(kinds, dense)])
        for model in (ours, dense):
            model[1].weight = model[0].weight
        tokens = ids(rows, *shape)
        backward_both(grid.inner.gather(ours(tokens)) if vocabulary else ours(tokens), dense(tokens))
        same_gradients(ours, dense)


@on_grids()
def test_cross_entropy(grid):
    for shape, reduction, smoothing, weighted in itertools.product(
        [(12, 6, 12), (3, 5, 7), (5, 2)], ("mean", "sum", "none"), (0, 0.1), (0, 1)
    ):
        weight = randn(shape[-1]).abs() if weighted else None
        dense = nn.CrossEntropyLoss(
            weight, ignore_index=(-100, 1)[weighted], reduction=reduction, label_smoothing=smoothing
        )
        logits, target = randn(*shape, grad=True), ids(shape[-1], *shape[:-1])
        target.view(-1)[:2] = torch.tensor([0, dense.ignore_index])
        mine = leaf(logits)
        backward_both(
            tp.CrossEntropyLoss.from_dense(dense, grid)(grid.inner.split(mine), target),
            dense(logits.movedim(-1, 1), target),
        )
        same(mine.grad, logits.grad)


@on_grids("1d-2", "1d-4", "2d-4")
def test_known_losses(grid):
    def loss(logits, target, **options):
        logits = torch.as_tensor(logits, **F64).requires_grad_()
        shard = grid.inner.split(logits)
        before, value = (
            shard.clone(),
            tp.CrossEntropyLoss(grid=grid, **options)(shard, torch.tensor(target, device=DEVICE)),
        )
        value.backward()
        assert torch.equal(shard, before)
        return value.item(), logits.grad

    assert loss(torch.zeros(1, 5), [4])[0] == pytest.approx(math.log(5), abs=1e-12)
    value, grad = loss(torch.zeros(4, 4), [0, -100, 1, 2])
    assert value == pytest.approx(math.log(4), abs=1e-12)
    assert grad[:2].flatten().tolist() == pytest.approx([-0.75 / 3] + [0.25 / 3] * 3 + [0] * 4)
    assert loss([[0, 1, 2, 3]], [3], label_smoothing=0.1)[0] == pytest.approx(0.590190, abs=1e-6)
    value, grad = loss([[-math.inf, -math.inf, 1e6, 1e6]], [3])
    assert value == pytest.approx(math.log(2), abs=1e-12) and grad.tolist() == [[0, 0, 0.5, -0.5]]
    value, grad = loss(torch.zeros(2, 4), [-100, -100])
    assert math.isnan(value) and grad.eq(0).all()


@on_grids()
def test_patch_embedding(grid):
    for size, patch, options in [
        (12, 4, {}),
        ((6, 11), (3, 2), {"class_token": False}),
        ((6, 8), 2, {"positions": False}),
        ((9, 4), (3, 2), {"class_token": False, "flatten": False}),
    ]:
        conv = nn.Conv2d(3, 7, patch, patch, bias=size != (6, 8), **F64)
        ours = tp.PatchEmbedding.from_dense(conv, grid, image_size=size, **options)
        same(ours.weight, conv.weight, 0)
        for name in ("cls_token", "pos_embed"):
            if (parameter := getattr(ours, name)) is not None:
                setattr(conv, name, nn.Parameter(randn(*parameter.shape)))
                setattr(ours, name, grid.outer.parameter(getattr(conv, name)))
        images = randn(5, 3, *ours.image_size, grad=True)
        expected = conv(images).permute(0, 2, 3, 1)
        expected = expected.flatten(1, 2) if ours.flatten else expected
        if ours.cls_token is not None:
            expected = torch.cat([conv.cls_token.expand(5, 1, 7), expected], 1)
        mine = leaf(images)
        backward_both(grid.outer.gather(ours(mine)), expected + getattr(conv, "pos_embed", 0))
        same(mine.grad, images.grad)
        same_gradients(ours, conv)


@on_grids("1d-2", "1d-2-whole", "2d-4")
@pytest.mark.parametrize("equal_seeds", [True, False])
def test_dropout(grid, equal_seeds):
    torch.manual_seed(0 if equal_seeds else dist.get_rank())
    for layout in (grid.outer, grid.inner):
        dropout, x = tp.Dropout(0.25, grid=grid, layout=layout), torch.ones(4, 30, 40, **F64, requires_grad=True)
        y = checkpoint(dropout, x, use_reentrant=False)
        y.sum().backward()
        assert torch.equal(x.grad, y) and y.unique().tolist() == [0, 1 / 0.75]  # recomputed with the same mask
        assert y.eq(0).double().mean().item() == pytest.approx(0.25, abs=0.03)
        masks = len(set(from_all(str(y.tolist()))))
        assert masks == (1 if layout is grid.outer and not grid.sequence_parallel else dist.get_world_size())
        assert not torch.equal(dropout(x), y) and copy.deepcopy(dropout).eval()(x) is x


@pytest.mark.cpu  # on a GPU these are device-side asserts, which end the process
@on_grids("1d-2")
def test_indices_out_of_range(grid):
    for kind, bad in itertools.product((tp.Embedding, tp.VocabEmbedding), (16, -1)):
        raises_everywhere(
            IndexError, f"ids from 0 to 15, got {bad}", lambda: kind(16, 4, grid=grid)(torch.tensor([[3, bad]]))
        )
    raises_everywhere(
        IndexError, "target from 0 to 5, got 6", lambda: tp.CrossEntropyLoss(grid=grid)(randn(1, 3), torch.tensor([6]))
    )


@on_grids("1d-2")
def test_bad_input(grid):
    head = tp.Classifier(4, 6, grid=grid, **F64)
    head.weight = tp.VocabEmbedding(6, 4, grid=grid, **F64).weight
    for case in [
        (ValueError, "sparse=False", lambda: tp.Embedding(4, 4, sparse=True, grid=grid)),
        (TypeError, "int64 or int32", lambda: tp.Embedding(4, 4, grid=grid)(randn(2, 2))),
        (ValueError, "tied to the wrong kind", lambda: head(randn(2, 4))),
        (ValueError, r"whole target of shape \[4\]", lambda: tp.CrossEntropyLoss(grid=grid)(randn(4, 3), ids(6, 2))),
        (ValueError, r"images \[B, 3, 8, 8\]", lambda: tp.PatchEmbedding(8, 2, 3, 4, grid=grid)(randn(1, 3, 8, 6))),
        (ValueError, "no place for a class token", lambda: tp.PatchEmbedding(8, 2, 3, 4, grid=grid, flatten=False)),
    ]:
        raises_everywhere(*case)
