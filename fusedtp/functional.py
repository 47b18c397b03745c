"""Differentiable tensor-parallel operations on plain local tensors.

Every rank of `group` must call the same functions in the same order, from one thread at a time. A result that is
scattered comes in the sizes that `torch.chunk` gives. The functions share these arguments:

- `group`: the process group, or None for the default one. On GPUs its NCCL stream should have high priority, or the
  transfers queue behind the matmuls.
- `even`: by default the ranks first compare shapes on the host, so shards may be uneven or empty, and a mismatch raises
  on every rank. True promises equal sizes along the split dimension, and skips that exchange. torch.compile needs it.
- `pieces`: in how many parts each shard is sent. None asks the cost model, and 0 turns pipelining off.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from fusedtp._core import autograd, checks
from fusedtp._core.autograd import REPLICATED, LinearSchedule, Partition
from fusedtp._core.claims import claiming, names_of
from fusedtp._core.head import Options, SplitHead
from fusedtp._core.headers import Describe, Description, Fields, agree, by_rank
from fusedtp._core.schemes import Summa, summa_schedule
from fusedtp._core.sharding import chunk_sizes
from fusedtp.grid import Grid, scheme_of

__all__ = [
    "all_gather",
    "all_gather_matmul",
    "layer_norm",
    "linear_cross_entropy",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "reduce_scatter",
    "rms_norm",
    "summa_matmul",
]

Group = dist.ProcessGroup | None  # None is the default group
OneOrMany = TypeVar("OneOrMany", Tensor, Sequence[Tensor])


def _resolve(op: str, group: Any) -> dist.ProcessGroup:
    group = dist.group.WORLD if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{op}: expected group to be an initialised process group that holds this rank, got {group!r}")
    return group


_claims_group = claiming(lambda *_, group=None, **__: names_of(dist.group.WORLD if group is None else group))


def _sizes(op: str, group: dist.ProcessGroup, even: bool, describe: Describe) -> list[list[int]]:
    """Checks the arguments. For each size that `describe` returns, gives a list of its values on all the ranks."""
    table = [list(describe()[1])] * group.size() if even else agree(group, op, describe)
    return [[row[column] for row in table] for column in range(len(table[0]))]


def _partition(group: dist.ProcessGroup, dim: int = REPLICATED, sizes: Sequence[int] = ()) -> Partition:
    return Partition(group.group_name, dim, sizes) if group.size() > 1 else Partition()


def _fields(op: str, group: dist.ProcessGroup, split: list[int], x: Tensor, *parameters: Tensor | None) -> Fields:
    """What the ranks compare in every call. The shape of `x` may differ along the `split` dimensions."""
    if x.is_cuda and not torch.compiler.is_compiling() and group.bound_device_id not in (None, x.device):
        raise ValueError(f"{op}: expected tensors on the group's device {group.bound_device_id}, got {x.device}")
    shape = ["*" if dim in split else size for dim, size in enumerate(x.shape)]
    gradients = checks.gradients([x, *parameters])
    return {"x's shape": shape, "dtype": x.dtype, "device": x.device.type, "requires_grad": gradients}


def _check_linear(op: str, x: Tensor, weight: Any, bias: Any, *, features: bool = True) -> None:
    checks.tensor(op, "weight", weight)
    checks.alike(op, "weight", weight, x)
    if weight.dim() != 2 or (features and weight.shape[1] != x.shape[-1]):
        raise ValueError(
            f"{op}: expected weight of shape [out, {x.shape[-1]}] for x {list(x.shape)}, got {list(weight.shape)}"
        )
    if bias is not None:
        checks.tensor(op, "bias", bias)
        checks.alike(op, "bias", bias, x)
        if bias.shape != weight.shape[:1]:
            raise ValueError(f"{op}: expected bias of shape [{weight.shape[0]}], got {list(bias.shape)}")


@_claims_group
def all_gather_matmul(
    x: Tensor,
    weight: OneOrMany,
    bias: Tensor | Sequence[Tensor | None] | None = None,
    *,
    group: Group,
    dim: int = 0,
    regather: bool = False,
    even: bool = False,
    pieces: int | None = None,
) -> OneOrMany:
    """`F.linear(all_gather(x, dim), weight, bias)`, with the gather hidden under the matmul.

    A list of weights, with a list of biases, shares one all-gather and gives a list of results. With `regather`, only
    this rank's shard of `x` is saved for backward, which all-gathers it again.
    """
    op, several = "all_gather_matmul", isinstance(weight, list | tuple)
    group, x = _resolve(op, group), checks.autocast(x)
    weights = [checks.autocast(w) for w in (weight if isinstance(weight, list | tuple) else [weight])]
    listed = [None] * len(weights) if bias is None else bias if several and isinstance(bias, list | tuple) else [bias]
    biases = [checks.autocast(b) for b in listed]

    def describe() -> Description:
        checks.tensor(op, "x", x, least_dims=1)
        checks.pieces(op, pieces)
        split = checks.dimension(op, dim, x)
        if not weights or len(biases) != len(weights):
            raise ValueError(
                f"{op}: expected one or more weights and as many biases, got {len(weights)} and {len(biases)}"
            )
        for w, b in zip(weights, biases, strict=True):
            _check_linear(op, x, w, b, features=split != x.dim() - 1)
        features = [w.shape[1] for w in weights]
        if min(features) != max(features):
            raise ValueError(f"{op}: expected weights with equal input features, got {features}")
        shared = {"the weight's input features": features[0], "regather": regather, "pieces": pieces}
        return _fields(op, group, [split], x, *weights) | shared, [x.shape[split], sum([w.shape[0] for w in weights])]

    sizes, widths = _sizes(op, group, even, describe)
    dim %= x.dim()
    if dim == x.dim() - 1 and sum(sizes) != weights[0].shape[1]:
        raise ValueError(f"{op}: expected weight with the {sum(sizes)} gathered features, got {weights[0].shape[1]}")
    width = 0 if even else max(widths)  # with `even`, the other ranks' weights are unknown
    plan = LinearSchedule(input=_partition(group, dim, sizes), regather=regather, pieces=pieces, features=(0, width))
    outputs: Any = list(plan.run(x, weights, biases))
    return outputs if several else outputs[0]


def _matmul_sum(
    op: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    group: Group,
    dim: int | None,
    even: bool,
    pieces: int | None,
) -> Tensor:
    group = _resolve(op, group)
    x, weight, bias = checks.autocast(x), checks.autocast(weight), checks.autocast(bias)

    def describe() -> Description:
        checks.tensor(op, "x", x, least_dims=1)
        checks.pieces(op, pieces)
        _check_linear(op, x, weight, bias)
        split = None if dim is None else checks.dimension(op, dim, x)
        shared = {"the weight's output features": weight.shape[0], "dim": split, "pieces": pieces}
        return _fields(op, group, [x.dim() - 1], x, weight, bias) | shared, [x.shape[-1]]

    (widths,) = _sizes(op, group, even, describe)
    if dim is None:
        partition = _partition(group)
    else:
        size = [*x.shape[:-1], weight.shape[0]][dim]
        partition = _partition(group, dim % x.dim(), chunk_sizes(size, group.size()))
    plan = LinearSchedule(output=partition, pieces=pieces, features=(0 if even else max(widths), 0))
    return plan.run(x, [weight], [bias])[0]


@_claims_group
def matmul_reduce_scatter(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: Group,
    dim: int = 0,
    even: bool = False,
    pieces: int | None = None,
) -> Tensor:
    """`reduce_scatter(F.linear(x, weight), dim) + bias`, with the scatter hidden under the matmul.

    `bias` is replicated and is added once. Every rank gets its whole gradient.
    """
    return _matmul_sum("matmul_reduce_scatter", x, weight, bias, group, dim, even, pieces)


@_claims_group
def matmul_all_reduce(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: Group,
    even: bool = False,
    pieces: int | None = None,
) -> Tensor:
    """`all_reduce(F.linear(x, weight)) + bias`. Backward communicates nothing, so all ranks must compute the same thing
    from the result."""
    return _matmul_sum("matmul_all_reduce", x, weight, bias, group, None, even, pieces)


@_claims_group
def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    group: Group,
    dim: int = 0,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    even: bool = False,
    logit_scale: float = 1.0,
    chunk_tokens: int | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(all_gather(x, dim), W, B), target)` on every rank, without storing the logits.

    The classes are the last dimension. `weight` and `bias` are this rank's rows of W and B, in rank order. The ranks
    may hold different numbers of rows. `target` is whole.

    Args:
        softcap, logit_scale: the logits become `softcap * tanh(logit_scale * logits / softcap)`.
        chunk_tokens: how many of all ranks' tokens are multiplied at a time. By default, about as many as x has
            features, from 256 to 4096.
    """
    op = "linear_cross_entropy"
    options = Options(ignore_index, reduction, label_smoothing, softcap, logit_scale, chunk_tokens)
    group, x = _resolve(op, group), checks.autocast(x)

    def describe() -> Description:
        checks.tensor(op, "x", x, least_dims=2)
        _check_linear(op, x, weight, bias)
        if (split := checks.dimension(op, dim, x)) == x.dim() - 1:
            raise ValueError(f"{op}: expected dim to be one of the tokens, got {dim}, which is x's features")
        shared = _fields(op, group, [split], x, weight, bias) | checks.target(op, "target", target, x)
        shared |= {"options": options.checked(op), "gradients": torch.is_grad_enabled()}
        return shared, [x.shape[split], weight.shape[0]]

    sizes, classes = _sizes(op, group, even, describe)
    dim %= x.dim()
    if list(target.shape) != (shape := [*x.shape[:dim], sum(sizes), *x.shape[dim + 1 : -1]]):
        raise ValueError(f"{op}: expected a whole target of shape {shape}, got {list(target.shape)}")
    ranks = _partition(group, 0, [1] * group.size())
    first: int | Tensor = sum(classes[: group.rank()])
    count: int | Tensor = sum(classes)
    if even and ranks.group:  # no header has told the other ranks' numbers of classes, so gather them on the device
        counts = autograd.Collective.apply("all_gather", target.new_full((1,), classes[0]), ranks)
        first, count = counts[: group.rank()].sum(), counts.sum()
    checks.indices(op, "target", target, count, ignore_index)
    return SplitHead(x, weight, bias, first, ranks.group, dim, sizes).cross_entropy(target, options)


@claiming(lambda *_, grid=None, **__: [scheme_of(grid).comm.name] if isinstance(grid, Grid) else [])
def summa_matmul(
    a: Tensor, b: Tensor, *, grid: Grid, transpose_a: bool = False, transpose_b: bool = False, pieces: int | None = None
) -> Tensor:
    """AB, AB^T or A^TB on a 2D grid, or on each layer of a 2.5D one.

    Each rank holds one block of both operands and of the result: their rows are chunked over the grid's rows, and their
    columns over its columns. On a grid with `even=True`, every dimension must divide evenly.
    """
    op, a, b = "summa_matmul", checks.autocast(a), checks.autocast(b)
    if not isinstance(grid, Grid) or not isinstance(scheme_of(grid), Summa):
        raise ValueError(f"{op}: expected grid to be a 2d or 2.5d Grid, got {grid!r}")
    comm = scheme_of(grid).comm
    q = comm.topology.size("col")

    def describe() -> Description:
        checks.pieces(op, pieces)
        for name, matrix in (("a", a), ("b", b)):
            checks.tensor(op, name, matrix)
            if matrix.dim() != 2:
                raise ValueError(f"{op}: expected {name} to be a matrix, got shape {list(matrix.shape)}")
        checks.alike(op, "b", b, a)
        if transpose_a and transpose_b:
            raise ValueError(f"{op}: expected at most one of transpose_a and transpose_b, got both")
        shared = _fields(op, comm.group, [0, 1], a, b) | {"transposes": [transpose_a, transpose_b], "pieces": pieces}
        return shared, [*a.shape, *b.shape]

    blocks = [list(describe()[1])] * comm.group.size() if grid.even else agree(comm.group, op, describe)
    layers = [
        _whole_matrices(op, blocks[start : start + q * q], q, transpose_a, transpose_b)
        for start in range(0, len(blocks), q * q)
    ]
    m, k, n = layers[comm.coordinate("depth")]
    form = 2 if transpose_a else int(transpose_b)
    plan = summa_schedule(comm, form, layers[0], pieces, weight=False, steps=chunk_sizes((k, n, m)[form], q))
    return plan.run(a, [b], [None])[0]


def _whole_matrices(op: str, blocks: list[list[int]], q: int, transpose_a: bool, transpose_b: bool) -> list[int]:
    """The (m, k, n) of the product on one q x q layer of the grid. `blocks` has a list for each of the layer's ranks:
    the rows and columns of its block of a, and then those of its block of b."""
    totals = [sum([blocks[i * (1 if side % 2 else q)][side] for i in range(q)]) for side in range(4)]
    chunks = [chunk_sizes(total, q) for total in totals]
    if blocks != [[chunks[side][j if side % 2 else i] for side in range(4)] for i in range(q) for j in range(q)]:
        raise ValueError(f"{op}: expected a and b in blocks of torch.chunk's sizes, got shapes {by_rank(blocks)}")
    (m, k), (inner, n) = totals[:2][:: -1 if transpose_a else 1], totals[2:][:: -1 if transpose_b else 1]
    if k != inner:
        raise ValueError(
            f"{op}: expected equal inner dimensions, got {k} and {inner} for {totals[:2]} and {totals[2:]}"
        )
    return [m, k, n]


def _norm(
    op: str, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float | None, group: Group, even: bool
) -> Tensor:
    group = _resolve(op, group)

    def describe() -> Description:
        checks.tensor(op, "x", x, least_dims=1)
        checks.norm_arguments(op, x, weight, bias, eps)
        return _fields(op, group, [x.dim() - 1], x, weight, bias) | {"eps": eps}, [x.shape[-1]]

    (widths,) = _sizes(op, group, even, describe)
    return autograd.norm(x, weight, bias, eps, op == "layer_norm", _partition(group, x.dim() - 1, widths))


@_claims_group
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    group: Group,
    even: bool = False,
) -> Tensor:
    """`F.layer_norm` over a last dimension that is split across `group`, as `weight` and `bias` are."""
    return _norm("layer_norm", x, weight, bias, eps, group, even)


@_claims_group
def rms_norm(
    x: Tensor, weight: Tensor | None = None, eps: float | None = None, *, group: Group, even: bool = False
) -> Tensor:
    """`F.rms_norm` over a last dimension that is split across `group`, as `weight` is."""
    return _norm("rms_norm", x, weight, None, eps, group, even)


@_claims_group
def all_gather(x: Tensor, dim: int, *, group: Group, even: bool = False) -> Tensor:
    """The ranks' tensors concatenated along `dim`. Backward is a reduce-scatter, which sums the ranks' gradients."""
    op = "all_gather"
    group = _resolve(op, group)

    def describe() -> Description:
        checks.tensor(op, "x", x, least_dims=1, floating=False)
        return _fields(op, group, [checks.dimension(op, dim, x)], x), [x.shape[dim]]

    (sizes,) = _sizes(op, group, even, describe)
    return autograd.Collective.apply("all_gather", x, _partition(group, dim % x.dim(), sizes))


@_claims_group
def reduce_scatter(x: Tensor, dim: int, *, group: Group, even: bool = False) -> Tensor:
    """This rank's chunk, along `dim`, of the sum over ranks. Backward is an all-gather."""
    op = "reduce_scatter"
    group = _resolve(op, group)

    def describe() -> Description:
        checks.tensor(op, "x", x, least_dims=1)
        return _fields(op, group, [], x) | {"dim": checks.dimension(op, dim, x)}, []

    _sizes(op, group, even, describe)
    sizes = chunk_sizes(x.shape[dim], group.size())
    return autograd.Collective.apply("reduce_scatter", x, _partition(group, dim % x.dim(), sizes))
