"""Embeddings of a batch of one, on a grid that splits the batch.

Such a batch is either a real one, which leaves most ranks with no sample, or positions that are about to be
broadcast, which every rank needs. Only its use tells. So it is the first, as is all that is computed from it, and is
sent to every rank when it meets the activations of a larger batch.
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
from fusedtp._core.layout import LayoutSpec


@functools.cache
def _is_pointwise(name: str) -> bool:
    name = {"rtruediv": "div", "truediv": "div", "itruediv": "div"}.get(name, name)
    packets = [getattr(torch.ops.aten, each, None) for each in (name, name[1:] if name[:1] in "ri" else name)]
    return any(torch.Tag.pointwise in getattr(p, each).tags for p in packets if p for each in p.overloads())


class BatchOfOne(Tensor):
    spec: LayoutSpec
    dims: int  # of the embeddings
    fresh: bool  # it is the embeddings themselves

    @classmethod
    def of(cls, plain: Any, spec: LayoutSpec, dims: int, fresh: bool = False) -> Any:
        if type(plain) in (tuple, list):
            return type(plain)([cls.of(each, spec, dims) for each in plain])
        if type(plain) is Tensor:
            plain = plain.as_subclass(cls)
            plain.spec, plain.dims, plain.fresh = spec, dims, fresh
        return plain

    def through(self, layer: Callable[[Tensor], Any]) -> Any:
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
            grows = not (args and args[0] is one and re.fullmatch(r"[a-z].*_|__i.*", function.__name__))
            if others and grows and one.dim() == one.dims and _is_pointwise(name) and one._meets_batch(others[0], name):
                spread = [
                    each._on_every_rank() if isinstance(each, cls) else each for each in (*args, *kwargs.values())
                ]
                return function(*spread[: len(args)], **dict(zip(kwargs, spread[len(args) :], strict=True)))
            return cls.of(function(*args, **kwargs), one.spec, one.dims)

    def _meets_batch(self, other: Tensor, name: str) -> bool:
        comm, marked = self.spec.comm, getattr(other, "fusedtp_holds", None) == "samples"
        table = agree(comm.group, "a batch of one", lambda: ({}, [self.shape[0], other.shape[0]]))
        own, theirs = zip(*table, strict=True)
        if own == theirs or (min(own), max(own)) != (0, 1):
            return False
        if marked or set(theirs) != {1} or (self.fresh and name.endswith("add")):
            return True
        # One sample on each rank, or one that they all hold?
        return bool(partial.varying_axes(comm, other) & set(self.spec.batch))

    def _on_every_rank(self) -> Tensor:
        comm, axes = self.spec.comm, self.spec.batch
        self.spec.consume(self)
        sample = comm.all_reduce(self.sum(0, keepdim=True, dtype=self.dtype), axes)
        return self.spec.leave(comm.replicated([sample], axes)[0])
