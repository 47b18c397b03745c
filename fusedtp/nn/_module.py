"""What every layer shares: its grid, and parameters that are DTensors of the dense shape."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fusedtp.grid._blocks import Axes
from fusedtp.grid._debug import WatchCopies
from fusedtp.grid._grid import Grid
from fusedtp.ops import _checks

Initializer = Callable[[Tensor], Any]
Device = torch.device | str | None

# A multiple of 16, so that drawing in blocks gives the numbers that one call on the CPU would.
_BLOCK_ROWS = 1024


def local(parameter: Tensor | None) -> Any:
    if parameter is None:
        return None
    if not isinstance(parameter, DTensor):
        raise TypeError(
            "expected a fusedtp layer's parameter to be a DTensor, got a plain tensor. Tie it to another fusedtp "
            "layer's parameter, or fill it with load_full_state_dict()."
        )
    return parameter.to_local()


def uniform(fan_in: int) -> Initializer:
    """torch's default for the weight and the bias of a linear or a convolution."""
    bound = 1 / math.sqrt(fan_in) if fan_in else 0
    return lambda tensor: tensor.uniform_(-bound, bound)


def expect(op: str, module: Any, kind: type[nn.Module]) -> None:
    if not isinstance(module, kind):
        raise TypeError(f"{op}.from_dense: expected an nn.{kind.__name__}, got {type(module).__name__}")


class GridModule(nn.Module):
    def __init__(self, grid: Grid) -> None:
        super().__init__()
        if not isinstance(grid, Grid):
            raise TypeError(f"{type(self).__name__}: expected grid to be a fusedtp.Grid, got {type(grid).__name__}")
        self.grid = grid
        if grid._debug:
            WatchCopies(grid, self)

    def _empty(
        self, shape: Sequence[int], sharding: tuple[Axes, ...], device: Device, dtype: torch.dtype | None
    ) -> nn.Parameter:
        name, grid = type(self).__name__, self.grid
        if not all(isinstance(size, int) and size >= 0 for size in shape):
            raise ValueError(f"{name}: expected sizes of 0 or more, got {list(shape)}")
        if device is None:
            device = "meta" if torch.get_default_device().type == "meta" else grid.device
        if torch.device(device).type not in ("meta", grid.device.type):
            raise ValueError(f"{name}: expected device to be the grid's ({grid.device}) or 'meta', got {device}")
        local_shape = grid._team.lattice.local_shape(sharding, shape, grid._team.rank)
        return grid._parameter(torch.empty(local_shape, device=device, dtype=dtype), shape, sharding)

    @torch.no_grad()
    def _fill(
        self, parameter: Any, initializer: Initializer | None, default: Initializer, *, in_blocks: bool = False
    ) -> None:
        """Draws the dense tensor and keeps this rank's part, so that one seed gives one model on every grid.

        `default` treats all elements alike, so on a CPU, or with `in_blocks`, it is drawn a few rows at a time.
        """
        if parameter is None or parameter.is_meta:
            return
        team, shard, shape = self.grid._team, local(parameter), parameter.shape
        sharding = self.grid._sharding(parameter)
        (first, rows), *others = [team.span(axes, size) for axes, size in zip(sharding, shape, strict=True)]
        streams = initializer is None and (shard.is_cpu or in_blocks)
        edges = [*range(0, max(shape[0] - _BLOCK_ROWS, 1), _BLOCK_ROWS), shape[0]] if streams else [0, shape[0]]
        for start, stop in itertools.pairwise(edges):
            block = shard.new_empty((stop - start, *shape[1:]))
            (initializer or default)(block)
            low, high = max(start, first), min(stop, first + rows)
            if low < high:
                columns = tuple(slice(at, at + length) for at, length in others)
                shard[low - first : high - first] = block[(slice(low - start, high - start), *columns)]
        # Copies must start out equal even if the ranks were seeded differently.
        team.equalize(shard, sharding)

    def _check_stored(self, name: str, shape: Sequence[int], sharding: tuple[Axes, ...]) -> None:
        """Tying assigns parameters from outside, so their placement cannot be taken for granted."""
        parameter = getattr(self, name)
        if (
            not isinstance(parameter, DTensor)
            or parameter.shape != tuple(shape)
            or self.grid._sharding(parameter) != sharding
        ):
            raise ValueError(
                f"{type(self).__name__}: expected a {name} of shape {list(shape)} split over {sharding}, got "
                f"{list(parameter.shape)} with {getattr(parameter, 'placements', 'no placements')}. "
                "It may be tied to the wrong kind of layer."
            )

    def _check_input(self, x: Tensor, *names: str) -> None:
        """`x` has been through autocast."""
        op = type(self).__name__
        for name in names:
            if (parameter := getattr(self, name)) is not None:
                _checks.same_device(op, name, parameter, x)
                if _checks.autocast_dtype(parameter) != x.dtype:
                    raise TypeError(f"{op}: expected an input of the {name}'s dtype {parameter.dtype}, got {x.dtype}")

    def _take(self, dense: nn.Module, **tensors: Tensor | None) -> None:
        """Replaces the meta parameters of these names with rank 0's values."""
        present = {name: tensor for name, tensor in tensors.items() if tensor is not None}
        self.grid._whole._agree_on(f"{type(self).__name__}.from_dense", present)
        for name, tensor in present.items():
            setattr(self, name, self.grid._distribute(tensor, self.grid._sharding(getattr(self, name))))
        self.train(dense.training)
