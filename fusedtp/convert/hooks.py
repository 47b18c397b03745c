"""The two ends of a model's forward pass: its one header, the split and the gather."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusedtp import _compat
from fusedtp._core import checks, lazy
from fusedtp._core.buckets import Buckets
from fusedtp._core.calls import Arguments, Around, Call
from fusedtp._core.debug import BatchCheck, check_batch
from fusedtp._core.headers import agree
from fusedtp._core.schemes import Scheme
from fusedtp.grid import Layout
from fusedtp.hf import compat, families


class Hook:
    def __init__(self, scheme: Scheme, module: nn.Module) -> None:
        self.scheme, self.arguments = scheme, Arguments(module)


class ModelForward(Around):
    """The top-level forward. While it runs, copied parameters share buckets.

    Each of its `ends` is a switch that leaves a whole tensor unmade, and the modules whose hooks would see that tensor.
    """

    def __init__(self, scheme: Scheme, module: nn.Module, base: nn.Module, buckets: Buckets) -> None:
        self.scheme, self.base, self.buckets, self.running = scheme, base, buckets, False
        self.ends: list[tuple[Any, Sequence[nn.Module]]] = []
        self.arguments, self.call = Arguments(module), ((), {})  # type: Arguments, Call
        super().__init__(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self.running:
            return self.proceed(args, kwargs)
        self.running, self.call = True, (args, kwargs)
        self.buckets.open(self.scheme.comm)
        try:
            return self.proceed(args, kwargs)
        finally:
            self.buckets.close()
            self.running, self.scheme.is_split, self.call = False, False, ((), {})
            for switch, _ in self.ends:
                switch[0] = False

    def unwatched(self) -> list[int]:
        """For each end, whether no hook, wrapper or compiled graph of the user's would see it."""
        lists = [child for child in self.base.children() if isinstance(child, nn.ModuleList)]
        bare = {child for parent in (self.module, self.base, *lists) for child in _compat.tables(parent)[2].values()}

        def plain(module: nn.Module) -> bool:
            ours = all([isinstance(hook, Hook) or compat.only_records(hook) for hook in _compat.call_hooks(module)])
            return ours and module in bare and not _compat.is_compiled(module)

        return [int(all(map(plain, end))) for _, end in self.ends]


class Begin(Hook):
    """The one header exchange of a forward pass: the ranks compare the shapes of the model's inputs."""

    def __init__(
        self, scheme: Scheme, module: nn.Module, even: bool, top: ModelForward, outputs: Container[str]
    ) -> None:
        super().__init__(scheme, module)
        self.even, self.top, self.outputs, self.batches = even, top, outputs, BatchCheck(scheme)
        module.register_forward_pre_hook(self, with_kwargs=True, prepend=True)

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        op, named, scheme = type(module).__name__, self.arguments.named((args, kwargs)), self.scheme
        # A hook may be on one rank alone, so even=True does not spare this question.
        ends = self.top.unwatched() if not torch.compiler.is_compiling() and self.top.running else []
        if ends and families.asks_for(module, named, "hidden_states"):
            ends = [0] * len(ends)

        def describe() -> tuple[dict[str, Any], list[int]]:
            if scheme.comm.name:
                families.check_call(op, module, named, self.outputs)
            tensors = {name: value for name, value in named.items() if isinstance(value, Tensor)}
            shared: Any = {f"the shape and dtype of {name}": [list(t.shape), t.dtype] for name, t in tensors.items()}
            modes = [module.training, torch.is_grad_enabled(), torch.is_autocast_enabled(scheme.device.type)]
            return shared | {"[training, gradients, autocast]": modes}, ends

        table = [describe()[1]] if self.even and not ends else agree(scheme.comm.group, op, describe)
        for index in range(len(ends)):
            self.top.ends[index][0][0] = all([row[index] for row in table])
        if scheme.trusted and not torch.compiler.is_compiling():  # all inputs of such a model are whole
            self.batches(op, named | self.top.arguments.named(self.top.call))
        scheme.begin_forward()


class WatchBatch:
    """In debug mode, compares all of a model's inputs: masks and labels never pass through one of our layers."""

    def __init__(self, scheme: Scheme, module: nn.Module) -> None:
        self.scheme, self.arguments = scheme, Arguments(module)
        module.register_forward_pre_hook(self, with_kwargs=True)

    def __call__(self, module: nn.Module, *call: Any) -> None:
        check_batch(self.scheme, type(module).__name__, self.arguments.named(call))


def samples(tensor: Tensor, start: int, count: int) -> Tensor:
    """Past the end, the last sample repeats. That keeps the padding's masks valid."""
    if start + count <= tensor.shape[0]:
        return tensor.narrow(0, start, count)
    return tensor[torch.arange(start, start + count, device=tensor.device).clamp_(max=tensor.shape[0] - 1)]


class SplitInput(Hook):
    def __init__(self, scheme: Scheme, module: nn.Module) -> None:
        super().__init__(scheme, module)
        self.batches = BatchCheck(scheme)
        module.register_forward_pre_hook(self, with_kwargs=True)

    def __call__(self, module: nn.Module, *call: Any) -> Call:
        scheme, name = self.scheme, self.arguments.names[0]
        x = self.arguments.get(call, name)
        checks.tensor("Split", f"the first argument of {type(module).__name__}", x, least_dims=2)
        scheme.batch, scheme.is_split = x.shape[0], bool(scheme.outer.axes)
        if lazy.unread(x) and scheme.padded(scheme.batch) == scheme.batch:
            shape = scheme.whole.enter("outer.split", x)
            return self.arguments.put(call, name, scheme.outer.receive("Split", x.part, shape, x.sharding, x.partial))
        part = Layout(scheme.outer).split(samples(x, 0, scheme.padded(scheme.batch)))
        if not scheme.trusted:
            self.batches("Split", {"the input": x})
        return self.arguments.put(call, name, part)


class GatherOutput(Hook):
    def __init__(self, scheme: Scheme, module: nn.Module) -> None:
        self.scheme, self.lazy = scheme, [False]
        module.register_forward_hook(self)

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        scheme, outer, y = self.scheme, self.scheme.outer, output[0] if isinstance(output, tuple) else output
        width, scheme.is_split = getattr(module, "normalized_shape", None), False
        shape = outer.enter("Gather", y, width and (width[0], outer.features))
        whole = (
            lazy.lazy_whole(scheme.whole, y, shape, outer.sharding(y.dim())) if self.lazy[0] else outer.gather(y, shape)
        )
        if scheme.padded(scheme.batch) != scheme.batch:
            whole = whole[: scheme.batch]
        return (whole, *output[1:]) if isinstance(output, tuple) else whole
