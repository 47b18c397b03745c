"""A tensor on the CPU that has no values until a writer asks for their address.

Transformers drops ties, converts keys and divides a state dict into files before it writes the first one. It needs only
shapes and the identity of storages for that. So operations on these tensors are only noted, and run when safetensors
calls `data_ptr`. The values are freed with the tensor that was asked."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fusedtp import _compat


class _Storage:
    """Stands for the storage of `layout`, a tensor on the meta device. `compute` returns that tensor's values."""

    def __init__(self, layout: Tensor, compute: Callable[[], Tensor], inputs: Iterable[_Storage] = ()) -> None:
        self.layout, self.compute = layout, compute
        self.computed: Callable[[], torch.UntypedStorage | None] = lambda: None
        self.kept: torch.UntypedStorage | None = None
        self.readers = weakref.WeakSet[_Storage]()
        for each in inputs:
            each.readers.add(self)

    def data_ptr(self) -> int:
        """Only tells storages apart."""
        return id(self)

    def nbytes(self) -> int:
        return self.layout.untyped_storage().nbytes()

    def read(self) -> torch.UntypedStorage:
        """Computes the values, unless a tensor still holds them. So the views of one storage share them."""
        if (storage := self.computed()) is None:
            values = self.compute()
            if (values.stride(), values.storage_offset()) != (self.layout.stride(), 0):
                values = torch.empty_like(self.layout, device="cpu").copy_(values)
            self.computed = weakref.ref(storage := values.untyped_storage())
        return storage

    def prepare_write(self) -> None:
        """Keeps these values, and those that are computed from them, since neither can be computed after a write."""
        for each in (*self.readers, self):
            each.kept = each.read()


class Deferred(Tensor):
    source: _Storage
    stand_in: Tensor  # a view of `source.layout`, with this tensor's shape, strides and offset
    held: Tensor | None = None  # the values, once their address has been given out

    __torch_function__ = _compat.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}

        def run() -> Any:
            return function(*_compat.map_tensors(_values, args), **_compat.map_tensors(_values, kwargs))

        if torch.is_inference_mode_enabled() and (parts := function.decompose(*args, **kwargs)) is not NotImplemented:
            return parts  # outside that mode, autograd has decomposed the operator already
        if torch.Tag.inplace_view in function.tags:
            raise TypeError(f"expected a weight to keep its shape while it is being saved, got {function}")
        for each in (written := _compat.written_arguments(function, args, kwargs)):
            if isinstance(each, cls):
                each.source.prepare_write()
        if written or torch.device(kwargs.get("device") or "cpu").type != "cpu":
            return run()
        try:
            on_meta = _compat.map_tensors(_stand_in, kwargs) | ({"device": "meta"} if "device" in kwargs else {})
            results = function(*_compat.map_tensors(_stand_in, args), **on_meta)
        except RuntimeError:  # the result's shape depends on the values, or it is no tensor
            return run()
        args, kwargs = _compat.map_tensors(lambda x: x if isinstance(x, cls) else x.clone(), (args, kwargs))
        inputs = [x for x in _compat.tensors_in((args, kwargs)) if isinstance(x, cls)]
        sources = {x.stand_in.untyped_storage(): x.source for x in inputs}
        outputs = {id(each): index for index, each in enumerate(_compat.tensors_in(results))}

        def wrapped(result: Tensor) -> Tensor:
            index, viewed = outputs[id(result)], sources.get(result.untyped_storage())
            return _view(viewed or _Storage(result, lambda: _compat.tensors_in(run())[index], sources.values()), result)

        return _compat.map_tensors(wrapped, results) if outputs else run()

    def untyped_storage(self) -> Any:
        return self.source

    def data_ptr(self) -> int:
        self.held = _values(self)
        return self.held.data_ptr()

    def contiguous(self, *args: Any, **kwargs: Any) -> Tensor:
        """Returns a new object, which takes over the values. Transformers calls this on each tensor of a file, and
        drops the results once that file is written. The original lives on in the caller's state dict."""
        result: Any = super().contiguous(*args, **kwargs)
        if result is self:
            result = _view(self.source, self.stand_in)
            result.held, self.held = self.held, None
        return result

    def numpy(self, *, force: bool = False) -> Any:
        return _values(self).numpy(force=force)

    def tolist(self) -> Any:
        return _values(self).tolist()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """`torch.save` stores a plain tensor."""
        return _values(self).__reduce_ex__(protocol)


def deferred(like: Tensor, compute: Callable[[], Tensor]) -> Tensor:
    """Returns a tensor with the shape and the dtype of `like`. `compute` may be called several times, or never."""
    layout = torch.empty(like.shape, dtype=like.dtype, device="meta")
    return _view(_Storage(layout, compute), layout)


def _view(source: _Storage, stand_in: Tensor) -> Deferred:
    geometry = stand_in.shape, stand_in.stride(), stand_in.storage_offset()
    result: Deferred = _compat.without_storage(Deferred, *geometry, dtype=stand_in.dtype, device="cpu")
    result.source, result.stand_in = source, stand_in
    return result


def _stand_in(x: Tensor) -> Tensor:
    return x.stand_in if isinstance(x, Deferred) else x.to("meta")


def _values(x: Tensor) -> Tensor:
    if not isinstance(x, Deferred):
        return x
    return torch.empty(0, dtype=x.dtype, device="cpu").set_(x.source.read(), x.storage_offset(), x.shape, x.stride())
