"""The plan's `Split` and `Gather`, between which a model's activations are sharded. Both run inside a module's
hooks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from fusedtp import _compat
from fusedtp._core import checks, forward_pass, lazy
from fusedtp._core.schemes import Scheme
from fusedtp._core.wrappers import Arguments, Call, Wrapper


def samples(tensor: Tensor, start: int, count: int) -> Tensor:
    """`count` samples from `start` on. Past the end of the batch the last sample repeats, which keeps the padding's
    masks valid."""
    if start + count <= tensor.shape[0]:
        return tensor.narrow(0, start, count)
    return tensor[torch.arange(start, start + count, device=tensor.device).clamp_(max=tensor.shape[0] - 1)]


class SplitInput(Wrapper):
    def __init__(self, scheme: Scheme, module: nn.Module) -> None:
        self.scheme, self.arguments = scheme, Arguments(module)
        super().__init__(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        scheme, name = self.scheme, self.arguments.names[0]
        x = self.arguments.get((args, kwargs), name)
        checks.tensor("Split", f"the first argument of {type(self.module).__name__}", x, least_dims=2)
        scheme.current.batch = x.shape[0]
        if torch.compiler.is_compiling() or not _compat.in_backward():
            scheme.current.is_split = bool(scheme.outer.axes)
        if lazy.unread(x) and scheme.padded(scheme.current.batch) == scheme.current.batch:
            part = scheme.outer.receive("Split", x.part, scheme.whole.enter("outer.split", x), x.sharding, x.partial)
        else:
            part = scheme.outer.split(samples(x, 0, scheme.padded(scheme.current.batch)))
        return self.proceed(*self.arguments.put((args, kwargs), name, part))


class GatherOutput(Wrapper):
    def __init__(self, scheme: Scheme, module: nn.Module) -> None:
        self.scheme, self.arguments = scheme, Arguments(module)
        super().__init__(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        scheme, outer = self.scheme, self.scheme.outer
        knows = scheme.trusted and outer.axes and not torch.compiler.is_compiling()
        if knows and (scheme.current.in_hook or not (scheme.current.is_split or _compat.in_backward())):
            return self._on_whole_input((args, kwargs))
        output = self.proceed(args, kwargs)
        y = output[0] if isinstance(output, tuple) else output
        width, scheme.current.is_split = getattr(self.module, "normalized_shape", None), False
        shape = outer.enter("Gather", y, width and (width[0], outer.features))
        whole = (
            lazy.lazy_whole(scheme.whole, y, shape, outer.sharding(y.dim()))
            if self.module in scheme.current.lazy
            else outer.to_whole(y, shape)
        )
        if scheme.padded(scheme.current.batch) != scheme.current.batch:
            whole = whole[: scheme.current.batch]
        return (whole, *output[1:]) if isinstance(output, tuple) else whole

    def _on_whole_input(self, call: Call) -> Any:
        """Serves a user who calls the last norm on a whole hidden state, as to read a layer's prediction."""
        scheme, name, layout = self.scheme, self.arguments.names[0], self.scheme.outer
        with forward_pass.changed(scheme, in_hook=None, even=False, is_split=True, lazy=()):
            output = self.proceed(*self.arguments.put(call, name, layout.split(self.arguments.get(call, name))))
            return (layout.gather(output[0]), *output[1:]) if isinstance(output, tuple) else layout.gather(output)
