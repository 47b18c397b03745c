"""The rules by which operators run on the shards of DTensor logits: see _core/sharded_logits.py.

A rule returns NotImplemented for a case that it does not cover, and the operator then runs on the all-gathered logits.
Rules decide from whole shapes alone, so that all ranks take the same path."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from fusedtp import _compat
from fusedtp._core import checks
from fusedtp._core.head import Options
from fusedtp._core.schemes import Scheme
from fusedtp._core.sharded_logits import POINTWISE, RULES, ShardedLogits, blocks, from_block, note_views, part, plain
from fusedtp._core.sharding import Axes, Cuts, chunk_sizes, unsplit
from fusedtp.nn.loss import cross_entropy

Rule = Callable[..., Any]


def as_dtensor(scheme: Scheme, logits: Tensor, shape: Sequence[int]) -> Tensor:
    """Wraps this rank's logits, which are in the inner layout, as a DTensor of whole shape `shape`."""
    return from_block(scheme, logits, shape, cast(Cuts, scheme.inner.sharding(len(shape))))


def _rule(*names: str) -> Callable[[Rule], Rule]:
    """Registers a rule for the named operators. It gets only calls that fit its signature and whose `x` is split."""

    def register(rule: Rule) -> Rule:
        signature = inspect.signature(rule)

        def checked(*args: Any, **kwargs: Any) -> Any:
            try:
                x = signature.bind(*args, **kwargs).arguments["x"]
            except TypeError:
                return NotImplemented
            return rule(*args, **kwargs) if isinstance(x, ShardedLogits) and any(x.cuts) else NotImplemented

        RULES.update(dict.fromkeys(names, checked))
        return rule

    return register


def _own(x: ShardedLogits) -> Tensor:
    return part(x.scheme, x, x.cuts)


def _cuts(dims: int, first: Axes, last: Axes) -> Cuts:
    return (first, *unsplit(dims - 2), last)[-dims:]


def _whole(x: ShardedLogits, value: Tensor) -> ShardedLogits:
    """Wraps a reduction of `x` that every rank holds whole."""
    if not x.scheme.current.inputs_compared:
        x.scheme.comparisons.compare_gradient("backward", "a reduction of DTensor logits", value)
    return from_block(x.scheme, value, value.shape, unsplit(value.dim()))


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _sample(x: ShardedLogits) -> Tensor:
    """A tensor like `x` with one element. The stock function runs on it to check arguments and to find the dtype."""
    return torch.zeros([1] * x.dim(), dtype=x.dtype, device=x.device)


def _along_classes(x: ShardedLogits, dim: Any, least: int = 1) -> bool:
    """Whether `dim` is the last dimension of floating-point `x`, and every rank has at least `least` classes."""
    fewest = chunk_sizes(x.shape[-1], x.scheme.comm.topology.size(*x.cuts[-1]))[-1]
    return type(dim) is int and dim in (-1, x.dim() - 1) and x.is_floating_point() and fewest >= least


# Results that stay split


def _pointwise(function: Any, *args: Any, **kwargs: Any) -> Any:
    tensors = _compat.tensors_in([args, kwargs])
    x = max([t for t in tensors if isinstance(t, ShardedLogits) and any(t.cuts)], key=lambda t: t.numel())
    if (operands := blocks(x, (args, kwargs))) is None:
        return NotImplemented
    y = function(*operands[0], **operands[1])
    if y is NotImplemented:  # a Python operator such as `__add__` has refused its operand
        return y
    if operands[0] and y is operands[0][0] and x is args[0]:
        return x
    pairs = list(zip(tensors, _compat.tensors_in(operands), strict=True))
    return note_views(from_block(x.scheme, y, x.shape, x.cuts), y, pairs)


RULES.update({name: _pointwise for each in POINTWISE for name in (each, f"__{each}__", f"__r{each}__")})


@_rule("where")
def _where(function: Any, x: ShardedLogits, a: Any, b: Any) -> Any:
    return _pointwise(function, x, a, b)


@_rule("to")
def _to(function: Any, x: ShardedLogits, *args: Any, **kwargs: Any) -> Any:
    if _compat.tensors_in([args, kwargs]) or function(_sample(x), *args, **kwargs).device != x.device:
        return NotImplemented
    return _pointwise(function, x, *args, **kwargs)


@_rule("__getitem__")
def _index(function: Any, x: ShardedLogits, index: Any) -> Any:
    """Indexing that leaves the classes alone. The first dimension stays split if it is taken whole by plain slices."""
    items, every = list(plain(index if isinstance(index, tuple) else (index,))), slice(None)
    if not all(i is ... or i is None or type(i) in (int, slice, Tensor) for i in items):
        return NotImplemented

    def used() -> int:  # how many dimensions the items index
        masks = (torch.bool, torch.uint8)
        return sum([i.dim() if type(i) is Tensor and i.dtype in masks else i is not None for i in items])

    if len(dots := [at for at, i in enumerate(items) if i is ...]) == 1 and used() <= x.dim():
        items[dots[0] : dots[0] + 1] = [every] * (x.dim() - used() + 1)
    if used() > x.dim() or any(i is ... for i in items):
        return NotImplemented
    while items and type(items[-1]) is slice and items[-1] == every:
        items.pop()
    if used() == x.dim():
        return NotImplemented
    basic = not any(type(i) is Tensor for i in items)
    first = x.cuts[0] if x.dim() > 1 and basic and items[:1] in ([], [every]) else ()
    local = part(x.scheme, x, _cuts(x.dim(), first, x.cuts[-1]))
    y = local[tuple(items)]
    shape = [*(x.shape if first else y.shape)[:1], *y.shape[1:]]
    result = from_block(x.scheme, y, [*shape[:-1], x.shape[-1]], _cuts(y.dim(), first, x.cuts[-1]))
    return note_views(result, y, [(x, local)])


@_rule("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
def _reshape(function: Any, x: ShardedLogits, *args: Any, **kwargs: Any) -> Any:
    """Reshapes that keep the last dimension. The first stays split if the ranks' shards keep their boundaries."""
    new, comm = function(torch.empty(x.shape, dtype=x.dtype, device="meta"), *args, **kwargs), x.scheme.comm
    if new.shape[-1:] != x.shape[-1:] or new.dtype != x.dtype:
        return NotImplemented
    parts, rows = comm.topology.size(*x.cuts[0]), (len(x), len(new))
    keeps = min(x.dim(), new.dim()) > 1 and (rows[0] == rows[1] or not (rows[0] % parts or rows[1] % parts))
    old, cuts = (_cuts(dims, x.cuts[0] if keeps else (), x.cuts[-1]) for dims in (x.dim(), new.dim()))
    y = part(x.scheme, x, old).reshape(comm.topology.local_shape(cuts, new.shape, comm.rank))
    result = from_block(x.scheme, y, new.shape, cuts)
    x.aliased = result.aliased = True
    return result


def _shifted(x: Tensor) -> tuple[Tensor, Tensor]:
    """Subtracts each row's maximum, so that `exp` cannot overflow. Returns the difference and the maxima."""
    with torch.no_grad():
        top = x.amax(-1, True)
    top = top.masked_fill(top.isinf(), 0)
    return x - top, top


@_rule("softmax", "log_softmax")
def _softmax(function: Any, x: ShardedLogits, dim: Any = None, dtype: Any = None, **options: Any) -> Any:
    if not _along_classes(x, dim):
        return NotImplemented
    result = function(_sample(x), dim, dtype=dtype, **options)
    shifted = _shifted(x.to(dtype or x.dtype).to(_wide(result)))[0]
    powers = shifted.exp()
    total = powers.sum(-1, True)
    return (powers / total if function.__name__ == "softmax" else shifted - total.log()).to(result.dtype)


# Reductions, whose results every rank holds


@_rule("logsumexp")
def _logsumexp(function: Any, x: ShardedLogits, dim: Any, keepdim: bool = False) -> Any:
    if not _along_classes(x, dim):
        return NotImplemented
    shifted, top = _shifted(x.to(_wide(x)))
    result = (shifted.exp().sum(-1, True).log() + top).to(function(_sample(x), dim).dtype)
    return _whole(x, _own(result) if keepdim else _own(result).squeeze(-1))  # type: ignore[arg-type]


@_rule("sum", "mean")
def _sum(function: Any, x: ShardedLogits, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    kind = function(_sample(x), dim, keepdim, dtype=dtype).dtype
    if not kind.is_floating_point:
        return NotImplemented
    dims = [each % x.dim() for each in ([dim] if isinstance(dim, int) else dim or range(x.dim()))]
    terms = _own(x).to(kind).sum(dims, True, dtype=torch.promote_types(kind, torch.float32))
    shape = [1 if at in dims else size for at, size in enumerate(x.shape)]
    cuts = tuple([() if at in dims else cut for at, cut in enumerate(x.cuts)])
    axes = tuple([axis for at in sorted(dims) for axis in x.cuts[at]])
    total = x.scheme.comm.redistribute(terms, shape, cuts, unsplit(x.dim()), axes)
    total = total / torch.Size([x.shape[at] for at in dims]).numel() if function.__name__ == "mean" else total
    return _whole(x, (total if keepdim else total.squeeze(dims)).to(kind))


def _candidates(x: ShardedLogits, values: Tensor, indices: Tensor) -> list[Tensor]:
    """All-gathers each rank's best `values`, and their local `indices` as class numbers, in rank order."""
    comm, cut = x.scheme.comm, x.cuts[-1]
    shape = [*x.shape[:-1], values.shape[-1] * comm.topology.size(*cut)]
    pair = values, indices + comm.span(cut, x.shape[-1])[0]
    return [comm.redistribute(each, shape, x.cuts, unsplit(x.dim())) for each in pair]


@_rule("max", "argmax", "amax")
def _max(function: Any, x: ShardedLogits, dim: Any = None, keepdim: bool = False) -> Any:
    name, trains = function.__name__, x.requires_grad and torch.is_grad_enabled()
    if not _along_classes(x, dim) or (name == "amax" and trains):  # `amax` divides its gradient among ties
        return NotImplemented
    values, classes = _candidates(x, *_own(x).max(-1, True))
    best, at = values.max(-1, True)
    top, index = [_whole(x, each if keepdim else each.squeeze(-1)) for each in (best, classes.gather(-1, at))]
    return torch.return_types.max((top, index)) if name == "max" else index if name == "argmax" else top


@_rule("topk")
def _topk(function: Any, x: ShardedLogits, k: int, dim: Any = -1, largest: bool = True, sorted: bool = True) -> Any:
    if type(k) is not int or k < 1 or not _along_classes(x, dim, k):
        return NotImplemented
    values, classes = _candidates(x, *_own(x).topk(k, -1, largest))
    best, at = values.topk(k, -1, largest, sorted)
    return torch.return_types.topk((_whole(x, best), _whole(x, classes.gather(-1, at))))


@_rule("gather")
def _gather(function: Any, x: ShardedLogits, dim: Any, index: Tensor) -> Any:
    if not _along_classes(x, dim) or index.dim() != x.dim() or index.shape[:-1] != x.shape[:-1]:
        return NotImplemented
    comm, index, rows = x.scheme.comm, plain(index), (*x.cuts[:-1], ())
    checks.indices("gather", "index", index, x.shape[-1])
    first, count = comm.span(x.cuts[-1], x.shape[-1])
    at = part(x.scheme, index.long(), rows) - first
    terms = _own(x).gather(-1, at.clamp(0, count - 1)).masked_fill((at < 0) | (at >= count), 0)
    return _whole(x, comm.redistribute(terms, index.shape, rows, unsplit(x.dim()), x.cuts[-1]))


def _no_deprecated(options: dict[str, Any]) -> bool:
    return options.get("size_average") is None and options.get("reduce") is None


@_rule("kl_div")
def _kl_div(function: Any, x: ShardedLogits, target: Tensor, *, reduction: str = "mean", **options: Any) -> Any:
    if not _no_deprecated(options) or reduction not in ("none", "sum", "batchmean"):
        return NotImplemented
    terms = _pointwise(functools.partial(function, reduction="none", **options), x, target)
    if terms is NotImplemented or reduction == "none":
        return terms
    return terms.sum() / len(x) if reduction == "batchmean" else terms.sum()


@_rule("cross_entropy")
def _cross_entropy(function: Any, x: ShardedLogits, target: Tensor, *, reduction: str = "mean", **options: Any) -> Any:
    op, weight = "F.cross_entropy", plain(options["weight"])
    ignored, smoothing = options["ignore_index"], options["label_smoothing"]
    fits = x.dim() == 2 and target.shape == x.shape[:1] and target.dtype == torch.int64 and 0 <= smoothing <= 1
    fits = fits and (weight is None or (weight.shape == x.shape[1:] and not weight.requires_grad))
    if not (fits and _no_deprecated(options) and x.is_floating_point() and reduction in ("none", "sum", "mean")):
        return NotImplemented
    checks.same_device(op, "target", target, x)
    logits, target = part(x.scheme, x, x.scheme.inner.sharding(2)), plain(target)
    checks.indices(op, "target", target, x.shape[-1], ignored)
    loss = cross_entropy(x.scheme, logits, x.shape, target, weight, Options(ignored, reduction, smoothing))
    return _whole(x, loss.to(_wide(x) if torch.is_autocast_enabled(x.device.type) else x.dtype))
