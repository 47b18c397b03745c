"""Wrappers that change the layout of a module's first argument or first output: the plan's `Split`, `Gather` and
`Whole`, and those for blocks whose own code needs all tokens. They run inside the module's hooks."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedtp import _compat
from fusedtp._core import checks, forward_pass, lazy, token_transfers
from fusedtp._core.buckets import fsdp_unit
from fusedtp._core.headers import agree
from fusedtp._core.schemes import Scheme
from fusedtp._core.wrappers import Call, GridWrapper, Wrapper, unwrapped
from fusedtp.nn.grouped import LocalColumnLinear
from fusedtp.nn.linear import project
from fusedtp.nn.module import GridModule
from fusedtp.nn.probe import norm_form, width_of


def samples(tensor: Tensor, start: int, count: int) -> Tensor:
    """`count` samples from `start` on. Past the end of the batch the last sample repeats, which keeps the padding's
    masks valid."""
    if start + count <= tensor.shape[0]:
        return tensor.narrow(0, start, count)
    return tensor[torch.arange(start, start + count, device=tensor.device).clamp_(max=tensor.shape[0] - 1)]


def rows_by_rank(scheme: Scheme, op: str, x: Tensor) -> list[int]:
    """How many rows each rank has of `[tokens, features]`, which was flattened from the outer layout of a 1D grid."""
    if scheme.current.even:
        return [x.shape[0]] * scheme.comm.group.size()
    return [rows for (rows,) in agree(scheme.comm.group, op, lambda: ({"dtype": x.dtype}, x.shape[:1]))]


class _Region(GridWrapper):
    """Changes a module's first argument, and its first output."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run((args, kwargs), self.before, self.after)

    def run(self, call: Call, before: Callable[[Any], Tensor], after: Callable[[Tensor, Any], Tensor]) -> Any:
        name = self.arguments.names[0] if self.arguments.names else ""
        x = self.arguments.get(call, name)
        changed = before(x)
        output = self.proceed(*(call if changed is x else self.arguments.put(call, name, changed)))
        return (after(output[0], x), *output[1:]) if isinstance(output, tuple) else after(output, x)

    def before(self, x: Tensor) -> Tensor:
        return x

    def after(self, y: Tensor, x: Tensor) -> Tensor:
        return y


class SplitInput(_Region):
    """Splits a whole input into the outer layout, with its batch padded to a size that divides."""

    def before(self, x: Any) -> Tensor:
        scheme, current = self.scheme, self.scheme.current
        checks.tensor("Split", f"the first argument of {self.op}", x, least_dims=2)
        current.batch = x.shape[0]
        if torch.compiler.is_compiling() or not _compat.in_backward():
            current.is_split = bool(scheme.outer.axes)
        if lazy.unread(x) and scheme.padded(current.batch) == current.batch:
            return scheme.outer.receive("Split", x.part, scheme.whole.enter("outer.split", x), x.sharding, x.partial)
        return scheme.outer.split(samples(x, 0, scheme.padded(current.batch)))


class GatherOutput(_Region):
    """Gathers the output from the outer layout, and drops the batch's padding."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        scheme, outer, current = self.scheme, self.scheme.outer, self.scheme.current
        knows = scheme.trusted and outer.axes and not torch.compiler.is_compiling()
        if not (knows and (current.in_hook or not (current.is_split or _compat.in_backward()))):
            return super().__call__(*args, **kwargs)
        # A user has called the last norm on a whole hidden state, as to read a layer's prediction.
        with forward_pass.changed(scheme, in_hook=None, even=False, is_split=True):
            return self.run((args, kwargs), outer.split, lambda y, x: outer.gather(y))

    def after(self, y: Tensor, x: Tensor) -> Tensor:
        scheme, outer, current = self.scheme, self.scheme.outer, self.scheme.current
        width, current.is_split = getattr(self.module, "normalized_shape", None), False
        shape = outer.enter("Gather", y, width and (width[0], outer.features))
        if self.module in current.lazy:
            whole = lazy.lazy_whole(scheme.whole, y, shape, outer.sharding(y.dim()))
        else:
            whole = outer.to_whole(y, shape)
        return whole if scheme.padded(current.batch) == current.batch else whole[: current.batch]


class WholeForward(_Region):
    """Runs the module whole: every rank computes the same result, and keeps its own shard of it."""

    def before(self, x: Tensor) -> Tensor:
        return self.scheme.outer.gather(x)

    def after(self, y: Tensor, x: Tensor) -> Tensor:
        return self.scheme.outer.split(y)


def _is_replayed(module: nn.Module) -> bool:
    return _compat.is_compiled(module) or unwrapped(module) is not module


class GatherInput(_Region):
    """Gives a block on a 1D grid its whole input. Each rank computes only its own heads from it, so backward sums the
    input's gradient.

    The input only looks whole at first. The block's replicated linears and their norms run on this rank's tokens, so
    latent attention gathers only its low-rank projections. A column linear gathers under its own matmul. Any other
    reader gathers first. So does a block with hooks inside, since one of those may be on one rank alone, and a block
    with a child that is compiled or checkpointed by itself, since that must take the same path each time."""

    def __init__(self, scheme: Scheme, module: nn.Module) -> None:
        super().__init__(scheme, module)
        children = list(module.children()) if scheme.outer.axes else []
        linears = [child for child in children if type(child) is nn.Linear]
        norms = [c for c in children if not isinstance(c, GridModule) and width_of(c) and norm_form(c, width_of(c))]
        self.columns = [child for child in children if isinstance(child, LocalColumnLinear)]
        for child in (*linears, *norms, *self.columns):
            OnOwnTokens(child)
        # Whether it had hooks inside: in each pass that backward may recompute, and in the latest of those.
        self.hooked, self.hooked_last = weakref.WeakKeyDictionary[forward_pass.ForwardPass, bool](), False

    def _has_hooks(self) -> bool:
        """Recomputation must get the answer that forward got. If backward has entered by a tensor that is no output,
        the current pass may be a later one without gradients, or that of a copy of the model."""
        current = self.scheme.current
        if _compat.in_backward() and not current.running:
            return self.hooked.get(current, self.hooked_last)
        found = bool(current.hooked) and not current.hooked.isdisjoint(self.module.modules())
        if current.will_backward:
            self.hooked[current] = self.hooked_last = found
        return found

    def before(self, x: Tensor) -> Tensor:
        comm, outer = self.scheme.comm, self.scheme.outer
        if not outer.axes:
            return comm.replicated([x], self.scheme.inner.axes)[0]
        dim = int(x.dim() > 2)
        tokens = comm.partition(outer.axes[0], dim, outer.enter(self.op, x)[dim])
        if torch.compiler.is_compiling() or self._has_hooks() or any(map(_is_replayed, self.module.children())):
            return token_transfers.gather(x, tokens)
        whole = token_transfers.gather_lazily(x, tokens)
        # A column that has since been wrapped, as by an adapter, may get another input or weight before its call.
        readers = [c for c in self.module.children() if c in self.columns and c.in_features == x.shape[-1]]
        whole.projected = dict.fromkeys(each for each in readers if not isinstance(each, fsdp_unit()))
        return whole


class OnOwnTokens(Wrapper):
    """Runs a child of a block on this rank's tokens, if its input has not been gathered."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        x: Any = args[0] if args else None
        if type(x) is not token_transfers.LazyTokens or not x.equals_part():
            return self.proceed(args, kwargs)
        if not isinstance(self.module, LocalColumnLinear):
            return x.with_part(self.proceed((x.part, *args[1:]), kwargs))
        if x.projected.get(self.module) is None:  # the columns that read the block's input share one all-gather
            layers = list(x.projected) if self.module in x.projected else [self.module]
            x.projected = dict(zip(layers, project(layers, x.part), strict=True))
        return x.projected.pop(self.module)


class PadRows(_Region):
    """Pads every rank's flattened tokens to the same number. The linears take their rows for chunks of one tensor, and
    uneven shards of a sequence would not have a chunk's sizes."""

    def before(self, x: Tensor) -> Tensor:
        missing = max(rows_by_rank(self.scheme, self.op, x)) - x.shape[0]
        return F.pad(x, (0, 0, 0, missing)) if missing else x

    def after(self, y: Tensor, x: Tensor) -> Tensor:
        return y if y.shape[0] == x.shape[0] else y[: x.shape[0]]
