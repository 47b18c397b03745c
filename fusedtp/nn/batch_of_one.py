"""Embeddings of a batch of one, on a grid that splits the batch.

Such a batch may be a real one, which leaves most ranks with no sample. It may also be position embeddings that will be
broadcast over a larger batch, and every rank needs those. Only its use tells which. So it starts as a real batch, and
so does everything computed from it. When a pointwise operator combines it with a larger batch, every rank gets a copy.

`Layout.split` and `Layout.local` set `fusedtp_holds` on their results: "samples" on a shard of a batch, and
"features" on a parameter.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedtp import _compat
from fusedtp._core import partial
from fusedtp._core.headers import agree
from fusedtp._core.layout import Layout


@functools.cache
def _is_pointwise(name: str) -> bool:
    """Whether torch tags the operator as pointwise. `name` may be a reflected or in-place form, as "radd" or "iadd"."""
    name = {"rtruediv": "div", "truediv": "div", "itruediv": "div"}.get(name, name)
    packets = [getattr(torch.ops.aten, each, None) for each in (name, name[1:] if name[:1] in "ri" else name)]
    return any(torch.Tag.pointwise in getattr(p, each).tags for p in packets if p for each in p.overloads())


class BatchOfOne(Tensor):
    """This rank's shard of a batch of one, which is empty on most ranks."""

    spec: Layout
    dims: int  # how many dimensions the embeddings had
    fresh: bool  # true for the embeddings themselves, and false for a tensor computed from them

    @classmethod
    def of(cls, plain: Any, spec: Layout, dims: int, fresh: bool = False) -> Any:
        if type(plain) in (tuple, list):
            return type(plain)([cls.of(each, spec, dims) for each in plain])
        if type(plain) is Tensor:
            plain = plain.as_subclass(cls)
            plain.spec, plain.dims, plain.fresh = spec, dims, fresh
        return plain

    def through(self, layer: Callable[[Tensor], Any]) -> Any:
        """Runs `layer` on the plain tensor, and marks its results as batches of one."""
        return self.of(layer(self.as_subclass(Tensor)), self.spec, self.dims)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "").strip("_")
        with _compat.no_subclass_overrides():
            tensors = _compat.tensors_in((args, kwargs))
            ones = [each for each in tensors if isinstance(each, cls)]
            if not ones or name == "get" or getattr(function, "namespace", "") == "fusedtp":
                return function(*args, **kwargs)
            one, others = ones[0], [t for t in tensors if type(t) is Tensor and t.dim() == ones[0].dims]
            others = [t for t in others if getattr(t, "fusedtp_holds", None) != "features"]
            # An operator that writes to the batch of one in place cannot broadcast it.
            grows = not (args and args[0] is one and re.fullmatch(r"[a-z].*_|__i.*", function.__name__))
            if others and grows and one.dim() == one.dims and _is_pointwise(name) and one._meets_batch(others[0], name):
                copies = [x._on_every_rank() if isinstance(x, cls) else x for x in (*args, *kwargs.values())]
                return function(*copies[: len(args)], **dict(zip(kwargs, copies[len(args) :], strict=True)))
            return cls.of(function(*args, **kwargs), one.spec, one.dims)

    def _meets_batch(self, other: Tensor, name: str) -> bool:
        """Whether `other`, an operand of the operator `name`, is this rank's shard of a larger batch."""
        comm, marked = self.spec.comm, getattr(other, "fusedtp_holds", None) == "samples"
        table = agree(comm.group, "a batch of one", lambda: ({}, [self.shape[0], other.shape[0]]))
        own, theirs = zip(*table, strict=True)
        if own == theirs or (min(own), max(own)) != (0, 1):
            return False
        if marked or set(theirs) != {1} or (self.fresh and name.endswith("add")):
            return True
        # `other` has one sample on every rank. If their values differ, it is a split batch and not a shared sample.
        return bool(partial.varying_axes(comm, other) & set(self.spec.batch))

    def _on_every_rank(self) -> Tensor:
        comm, axes = self.spec.comm, self.spec.batch
        self.spec.consume(self)
        sample = comm.all_reduce(self.sum(0, keepdim=True, dtype=self.dtype), axes)
        return self.spec.leave(comm.replicated([sample], axes)[0])
