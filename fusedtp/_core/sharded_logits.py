"""`ShardedLogits`, the DTensor that a head returns with `gather_logits="dtensor"`.

Stock operators on it give the dense result, also when their other operands are plain whole tensors. torch's own rules
for DTensors are not used, because they refuse plain operands, and a few fail on uneven or empty shards. An operator
with an entry in `RULES`, which nn/logits.py fills, runs on the shards. Any other gets all-gathered operands. Only the
first and the last dimension are ever split.
"""
# ruff: noqa: SIM905

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from types import DynamicClassAttribute
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fusedtp import _compat
from fusedtp._core import whole_results
from fusedtp._core.schemes import Scheme, placements_of
from fusedtp._core.sharding import Axes, Cuts, Sharding, unsplit

# A rule for each operator's name. It takes the function and its arguments, and returns NotImplemented to decline.
RULES: dict[str, Callable[..., Any]] = {}
POINTWISE = frozenset(
    "add sub rsub mul div truediv true_divide neg pow square sqrt abs exp log tanh sigmoid clamp clamp_min clamp_max "
    "masked_fill nan_to_num xlogy isfinite isnan eq ne lt le gt ge float double half bfloat16 contiguous clone "
    "detach".split()
)
# These read only the DTensor's metadata or its autograd state, so they run on it directly.
_METADATA = frozenset(
    "size dim ndimension numel nelement stride storage_offset element_size get_device is_contiguous is_floating_point "
    "is_complex is_inference is_pinned data_ptr untyped_storage __len__ __hash__ __dir__ __get__ __set__ __delete__ "
    "grad register_hook retain_grad requires_grad_ detach_".split()
)
_COMPUTED_PROPERTIES = ("T", "mT", "H", "mH", "real", "data")  # unlike other properties, these give the values
_AUGMENTED = "add sub mul div truediv floordiv mod pow and or xor lshift rshift".split()
_WRITERS = {"__setitem__", "__set__", *[f"__i{name}__" for name in _AUGMENTED]}
# The results of these stay plain tensors. The other operators' are wrapped as replicated `ShardedLogits`.
_PLAIN_RESULTS = "cpu __deepcopy__ __reduce_ex__ new_zeros new_ones new_full new_empty new_tensor".split()
_GATHER_WITHOUT_WARNING = {*_PLAIN_RESULTS, "tolist", "numpy", "__array__", "__repr__"}


class ShardedLogits(DTensor):
    scheme: Scheme
    cuts: Cuts
    aliased = False  # whether it is a view or has one. Writing is then refused, since the other would not change

    # torch.compile traces a subclass that has these two, and would use torch's rules. Hiding them breaks the graph.
    # A `DynamicClassAttribute` without a getter raises AttributeError, on the class and on its instances.
    __tensor_flatten__: Any = DynamicClassAttribute()
    __tensor_unflatten__: Any = DynamicClassAttribute()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in ("__get__", "__set__") and getattr(function.__self__, "__name__", "") in _COMPUTED_PROPERTIES:
            return _call(name, function, args, kwargs)
        if name in _METADATA or (name == "backward" and kwargs.get("inputs") is not None):
            with _compat.no_subclass_overrides():
                return function(*args, **kwargs)
        return _call(name, function, args, kwargs)

    to_local = _compat.disable_compiler(DTensor.to_local)
    redistribute = _compat.disable_compiler(DTensor.redistribute)

    @_compat.disable_compiler
    def full_tensor(self, *, grad_placements: Any = None) -> Tensor:
        if grad_placements is not None:
            return super().full_tensor(grad_placements=grad_placements)
        result = part(self.scheme, self)
        return whole_results.note_whole(self.scheme.whole.leave(result if any(self.cuts) else result.clone()))


@_compat.disable_compiler
def _call(name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator that has a `ShardedLogits` among its arguments."""
    if not (ours := _logits_in([args, kwargs])):
        raise TypeError(f"{name}: expected DTensor logits alone or in a list, a tuple or a dict, got another container")
    scheme = ours[0].scheme
    if name in _WRITERS or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace"):
        if _logits_in(args[:1] or kwargs):
            return _write(name, function, args, kwargs)
        return _on_whole(scheme, function, args, kwargs)
    is_split = any(any(x.cuts) for x in ours)
    if is_split and name == "__format__":  # this gathers nothing, so one rank alone may print the logits
        return format(repr(args[0]), args[1])
    if is_split and getattr(function, "__module__", "") == "torch.distributed.distributed_c10d":
        raise TypeError(f"{name}: expected a plain tensor, got split DTensor logits. Call .full_tensor().")
    for x in _compat.tensors_in([args, kwargs]) if is_split else ():
        scheme.whole.compare(name, "a plain tensor beside DTensor logits", x)
    if name == "backward":  # the gather must join the graph even where gradients are off, as in a reentrant checkpoint
        with torch.enable_grad():
            return _on_whole(scheme, function, args, kwargs)
    if kwargs.get("out") is not None:
        if _logits_in(kwargs["out"]):
            raise TypeError(f"{name}: expected out to be a plain tensor or None, got a DTensor")
        return _on_whole(scheme, function, args, kwargs)
    if is_split and name in RULES and (result := RULES[name](function, *args, **kwargs)) is not NotImplemented:
        return result
    if name not in _GATHER_WITHOUT_WARNING and any(x.cuts and x.cuts[-1] for x in ours):
        warnings.warn(f"{name} gathers the whole logits on every rank. To say so, call .full_tensor().", stacklevel=2)
    return _on_whole(scheme, function, args, kwargs, wraps=name not in _PLAIN_RESULTS)


def _logits_in(values: Any) -> list[ShardedLogits]:
    return [x for x in _compat.tensors_in(values) if isinstance(x, ShardedLogits)]


def _on_whole(scheme: Scheme, function: Any, args: Any, kwargs: dict[str, Any], wraps: bool = False) -> Any:
    """Runs `function` on all-gathered operands. With `wraps`, its results become replicated `ShardedLogits`."""
    seen: list[tuple[Tensor, Tensor]] = []

    def whole(x: Tensor) -> Tensor:
        seen.append((x, part(scheme, x)))
        return seen[-1][1]

    def wrapped(y: Tensor) -> Tensor:
        if y.device.type != scheme.device.type or y.layout != torch.strided:
            return y
        if unchanged := [x for x, given in seen if y is given]:
            return unchanged[0]
        return note_views(from_block(scheme, y, y.shape, unsplit(y.dim())), y, seen)

    args, kwargs = _compat.map_tensors(whole, (args, kwargs))
    result = function(*args, **kwargs)
    return _compat.map_tensors(wrapped, result) if wraps else result


def _write(name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an in-place operator on a copy of the first argument's values, and makes the result its new shard."""
    x = args[0] if args else None
    if not isinstance(x, ShardedLogits) or x.aliased or name == "__set__":
        raise RuntimeError(
            f"{name}: expected to write to one DTensor that shares no memory, got a view of DTensor logits, or logits "
            "that have one. Use the operator that returns a new tensor, or write to a clone() or to full_tensor()."
        )
    scheme = x.scheme
    operands = blocks(x, (args, kwargs)) if name.removeprefix("__i").strip("_") in POINTWISE else None
    (value, *others), kwargs = operands or _compat.map_tensors(lambda t: part(scheme, t), (args, kwargs))
    value = value.clone()
    before = value.shape
    function(value, *others, **kwargs)
    if value.shape != before:
        raise RuntimeError(
            f"{name}: expected DTensor logits to keep their shape {list(before)}, got {list(value.shape)}"
        )
    value = value if operands or not any(x.cuts) else part(scheme, value, x.cuts)
    scheme.whole.leave(_Wrap.apply(x, value, scheme, x.shape, x.cuts))
    return x


def blocks(x: ShardedLogits, values: Any) -> Any:
    """`values`, with each tensor replaced by its block that lines up with this rank's shard of `x`. Returns None unless
    they all broadcast to the shape of `x`."""

    def sizes(t: Tensor) -> Any:
        return zip(t.shape, x.shape[x.dim() - t.dim() :], x.cuts[x.dim() - t.dim() :], strict=True)

    def block(t: Tensor) -> Tensor:
        cuts = tuple([cut if own == size else () for own, size, cut in sizes(t)])
        return part(x.scheme, t, cuts, tuple([axis for cut in x.cuts if cut not in cuts for axis in cut]))

    fit = all(t.dim() <= x.dim() and all(own in (1, n) for own, n, _ in sizes(t)) for t in _compat.tensors_in(values))
    return _compat.map_tensors(block, values) if fit else None


def note_views(result: ShardedLogits, value: Tensor, operands: Sequence[tuple[Tensor, Tensor]]) -> ShardedLogits:
    """Marks `result` and an operand as aliased if `value`, the result's local tensor, is a view of that operand. Each
    pair holds an operand as the user passed it, and the local tensor that the operator got for it."""
    for x, given in operands:
        has_storage = type(given) is Tensor and given.layout == torch.strided
        if has_storage and value.untyped_storage() is given.untyped_storage():
            result.aliased = True
            if isinstance(x, ShardedLogits):
                x.aliased = True
    return result


@_compat.disable_compiler
def from_block(scheme: Scheme, local: Tensor, shape: Sequence[int], cuts: Cuts) -> ShardedLogits:
    """The DTensor of whole shape `shape` of which this rank holds `local`."""
    if not any(cuts):
        scheme.whole.consume(local)
    result: Any = scheme.whole.leave(_Wrap.apply(None, local, scheme, tuple(shape), cuts))
    return result


@_compat.disable_compiler
def part(scheme: Scheme, x: Tensor, cuts: Sharding | None = None, diverges: Axes = ()) -> Tensor:
    """This rank's block under `cuts` of a DTensor or of a plain whole tensor, or with no `cuts` all of it. Backward
    sums the gradient over the `diverges` axes, whose ranks use the same block differently."""
    shape, old = x.shape, unsplit(x.dim())
    cuts = cuts or old
    if isinstance(x, ShardedLogits) and x.scheme.comm is scheme.comm:
        x, old = _Unwrap.apply(x), x.cuts
    elif isinstance(x, DTensor):
        x = x.full_tensor()
    elif any(cuts) or diverges:
        scheme.whole.consume(x)
    if old != cuts:
        return scheme.comm.redistribute(x, shape, old, cuts, diverges=diverges)
    return scheme.comm.replicated([x], diverges)[0] if diverges else x


def for_loss(op: str, scheme: Scheme, logits: Any, target: Any) -> tuple[Tensor, Tensor]:
    """Unwraps a loss's arguments if they are `ShardedLogits`: the logits into the inner layout, the target whole."""
    if isinstance(logits, ShardedLogits):
        inner, shape = scheme.inner, logits.shape
        if not scheme.in_model and not inner.divides(shape):
            scheme.saw_uneven(op, shape, inner)
        logits = part(scheme, logits, inner.sharding(len(shape)))
    return logits, target.full_tensor() if isinstance(target, ShardedLogits) else target


def plain(values: Any) -> Any:
    """`values`, with each `ShardedLogits` in it all-gathered into a plain tensor."""
    if not _logits_in(values):
        return values
    return _compat.map_tensors(lambda x: x.full_tensor() if isinstance(x, ShardedLogits) else x, values)


class _Wrap(torch.autograd.Function):
    """Wraps a local tensor as `ShardedLogits`. With `into`, it replaces that one's shard, for an in-place operator."""

    @staticmethod
    def forward(ctx: Any, into: Any, local: Tensor, scheme: Scheme, shape: Sequence[int], cuts: Cuts) -> Tensor:
        ctx.scheme, ctx.cuts = scheme, cuts
        ctx.set_materialize_grads(False)
        if into is None:
            placements = placements_of(cuts, scheme.comm.topology.names)
            into = _compat.dtensor(ShardedLogits, local.detach(), scheme.activation_mesh, placements, shape)
            into.scheme, into.cuts = scheme, cuts
        else:
            _compat.set_local(into, local.detach())
            ctx.mark_dirty(into)
        ctx.placements = into.placements
        return into

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor | None, ...]:
        if type(grad) is DTensor and grad.placements == ctx.placements:  # the gradient has come through `to_local`
            return None, _compat.local_of(grad), None, None, None
        return None, None if grad is None else part(ctx.scheme, grad, ctx.cuts), None, None, None


class _Unwrap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: ShardedLogits) -> Tensor:
        ctx.back = x.scheme, x.shape, x.cuts
        return _compat.local_of(x).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _Wrap.apply(None, grad, *ctx.back)
