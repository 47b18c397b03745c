"""What every layer shares: its grid, its cache of schedules, and parameters that are DTensors of the dense shape."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fusedtp import _compat
from fusedtp._core import checks, dtensors
from fusedtp._core.layout import Layout
from fusedtp._core.replicated import compare_before_call
from fusedtp._core.sharding import Axes
from fusedtp.grid import Grid, scheme_of
from fusedtp.native import C
from fusedtp.nn import dense

Initializer = Callable[[Tensor], Any]
Device = torch.device | str | None
Schedule = TypeVar("Schedule")

# A multiple of 16, so that drawing in blocks gives the numbers that one call on the CPU would.
_BLOCK_ROWS = 1024
_MOST_SCHEDULES = 64


def local(parameter: Any) -> Any:
    return None if parameter is None else parameter.to_local()


def uniform(fan_in: int) -> Initializer:
    """torch's default for the weight and the bias of a linear or a convolution."""
    bound = 1 / math.sqrt(fan_in) if fan_in else 0
    return lambda tensor: tensor.uniform_(-bound, bound)


class _Schedules(dict[Any, Any]):
    """A layer's cache. A copy of the layer has other parameters, so it starts with an empty one."""

    def __deepcopy__(self, memo: dict[int, Any]) -> _Schedules:
        return _Schedules()


class GridModule(nn.Module):
    replicated_over: Axes = ()  # if its parameters' gradients are summed over these axes, they may join a bucket

    def __init__(self, grid: Grid) -> None:
        super().__init__()
        if not isinstance(grid, Grid):
            raise TypeError(f"{type(self).__name__}: expected grid to be a fusedtp.Grid, got {type(grid).__name__}")
        self.grid, self.scheme, self._schedules = grid, scheme_of(grid), _Schedules()
        dtensors.watch(self)
        if self.scheme.debug:
            self.register_forward_pre_hook(compare_before_call)

    def _cached(self, layout: Layout, layers: Sequence[GridModule], x: Tensor, options: Any) -> Any:
        """Serves a steady call of `layers` on `x`, which needs no header and no check. It returns their weights and
        then their biases, and the schedule that `_schedule` made for an equal call. For any other call it is None."""
        scheme, current = self.scheme, self.scheme.current
        if type(x) is not Tensor or torch.compiler.is_compiling() or not current.even or scheme.debug:
            return None
        if not current.inputs_compared or current.in_hook:
            self._check_caller(layout)
        parameters, key = C.call_key(x, layers)
        if (found := self._schedules.get((layout, None, key, options))) is None:
            return None
        if scheme.comm.sources != current.earlier_sources:
            layout.consume(x)
        return parameters, found[0]

    def _schedule(
        self,
        layout: Layout,
        layers: Sequence[GridModule],
        x: Tensor,
        options: Any,
        enter: Callable[[], list[int]],
        make: Callable[[list[int]], Schedule],
    ) -> Schedule:
        """Returns `make(enter())`. `enter` checks the call and returns the whole shape of `x`, which may take a header.
        The result is kept under all that it depends on, of which `options` are the layers' own settings."""
        if torch.compiler.is_compiling() or not isinstance(x, Tensor):
            return make(enter())
        if cached := self._cached(layout, layers, x, options):
            return cached[1]
        self._check_caller(layout)
        shape, (parameters, key) = enter(), C.call_key(x, layers)
        key = layout, None if self.scheme.current.even and not self.scheme.debug else tuple(shape), key, options
        if key not in self._schedules:
            if len(self._schedules) >= _MOST_SCHEDULES:
                self._schedules.clear()
            self._schedules[key] = make(shape), _compat.unwrap(parameters)[1]  # the key needs the specs to stay alive
        return self._schedules[key][0]

    def _check_caller(self, layout: Layout) -> None:
        """Refuses a call from code that holds whole tensors, which the layer would take for shards."""
        scheme, current = self.scheme, self.scheme.current
        if current.in_hook and layout.axes:
            raise ValueError(
                f"{type(self).__name__}: expected an input in {layout}, but it was called by a hook, which holds whole "
                "tensors. Register that hook as tp.local_hook(function)."
            )
        running = current.is_split or current.inputs_compared
        if scheme.trusted and scheme.outer.axes and layout.axes and not (running or _compat.in_backward()):
            raise ValueError(
                f"{type(self).__name__}: expected an input in {layout}, which the model's first layer makes, but it "
                "was called outside the model's forward. Use a hook, or Grid('1d', sequence_parallel=False)."
            )

    def _empty(
        self, shape: Sequence[int], sharding: tuple[Axes, ...], device: Device, dtype: torch.dtype | None
    ) -> nn.Parameter:
        name, scheme = type(self).__name__, self.scheme
        if not all(isinstance(size, int) and size >= 0 for size in shape):
            raise ValueError(f"{name}: expected sizes of 0 or more, got {list(shape)}")
        if device is None:
            device = "meta" if torch.get_default_device().type == "meta" else scheme.device
        if torch.device(device).type not in ("meta", scheme.device.type):
            raise ValueError(f"{name}: expected device to be the grid's ({scheme.device}) or 'meta', got {device}")
        local_shape = scheme.comm.topology.local_shape(sharding, shape, scheme.comm.rank)
        return scheme.parameter(torch.empty(local_shape, device=device, dtype=dtype), shape, sharding, True)

    @torch.no_grad()
    def _fill(
        self, parameter: Any, initializer: Initializer | None, default: Initializer, *, in_blocks: bool = False
    ) -> None:
        """Draws the dense tensor and keeps this rank's shard, so that one seed gives one model on every grid.

        `default` treats all elements alike, so on a CPU, or with `in_blocks`, it is drawn a few rows at a time.
        """
        if parameter is None or parameter.is_meta:
            return
        comm, shard, shape = self.scheme.comm, local(parameter), parameter.shape
        sharding, streams = self.scheme.sharding_of(parameter), initializer is None and (shard.is_cpu or in_blocks)
        edges = [*range(0, max(shape[0] - _BLOCK_ROWS, 1), _BLOCK_ROWS), shape[0]] if streams else [0, shape[0]]
        for start, stop in itertools.pairwise(edges):
            block = shard.new_empty((stop - start, *shape[1:]))
            (initializer or default)(block)
            comm.keep_own(shard, sharding, shape, block, start)
        comm.equalize(shard, sharding)  # replicas must start out equal even if the ranks were seeded differently

    def _check_stored(self, name: str, shape: Sequence[int], sharding: tuple[Axes, ...]) -> None:
        """Checks a parameter's shape and sharding. Tying assigns parameters from outside, so they may be wrong."""
        p = getattr(self, name)
        if p is not None and not isinstance(p, DTensor):
            raise TypeError(
                f"{type(self).__name__}: expected its {name} to be a DTensor, got a plain tensor. Tie it to another "
                "fusedtp layer's parameter, or fill it with load_full_state_dict()."
            )
        if p is not None and (p.shape != tuple(shape) or self.scheme.sharding_of(p) != sharding):
            raise ValueError(
                f"{type(self).__name__}: expected a {name} of shape {list(shape)} split over {sharding}, got "
                f"{list(p.shape)} with {p.placements}. It may be tied to the wrong kind of layer. Under "
                "fully_shard, call a module only through the unit that holds its parameters."
            )

    def _check_input(self, x: Tensor) -> None:
        """Checks the device and the dtype of an input that autocast has already cast."""
        op = type(self).__name__
        for name in ("weight", "bias"):
            if (parameter := getattr(self, name)) is not None:
                checks.same_device(op, name, parameter, x)
                if checks.autocast_dtype(parameter) != x.dtype:
                    raise TypeError(f"{op}: expected an input of the {name}'s dtype {parameter.dtype}, got {x.dtype}")

    def _take(self, module: nn.Module) -> Any:
        """Gives this layer rank 0's values of the dense module's parameters, and that module's hooks and attributes."""
        op = f"{type(self).__name__}.from_dense"
        for name, tensor in module.named_parameters(recurse=False, remove_duplicate=False):
            sharding = self.scheme.sharding_of(getattr(self, name))
            setattr(self, name, dense.with_hooks_of(tensor, self.scheme.distribute(op, name, tensor, sharding)))
        dense.carry_over(module, self)
        return self
