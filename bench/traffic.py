"""Compares each scheme's measured traffic and saved activations with the formulas in docs/schemes.md."""

from __future__ import annotations

import math

import torch
import torch.distributed as dist
from torch import Tensor

import fusedtp as tp
from fusedtp.grid import grids_for, scheme_of
from fusedtp.native import C
from fusedtp.nn.module import local
from fusedtp.tools.launch import say

from .harness import Bench


def measure_mlp(grid: tp.Grid, batch: int, length: int, hidden: int, inner: int, dtype: torch.dtype) -> dict[str, int]:
    """The bytes that this rank sends in one step of a column and a row linear, and the activation bytes it saves."""
    column, row = (
        tp.ColumnLinear(hidden, inner, False, dtype=dtype, grid=grid),
        tp.RowLinear(inner, hidden, False, dtype=dtype, grid=grid),
    )
    x = grid.outer.split(torch.randn(batch, length, hidden, device=grid.device, dtype=dtype)).requires_grad_()
    weights = {local(layer.weight).data_ptr() for layer in (column, row)}
    row(column(x))  # the first use of a group sends a few bytes of its own
    saved: list[Tensor] = []

    def pack(tensor: Tensor) -> Tensor:
        saved.append(tensor)
        return tensor

    before = C.bytes_sent()
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        y = row(column(x))
    y.backward(torch.ones_like(y))
    return {"sent": C.bytes_sent() - before, "saved": sum(t.nbytes for t in saved if t.data_ptr() not in weights)}


def traffic(bench: Bench) -> None:
    ranks = dist.get_world_size()
    batch, length, hidden, inner = ranks, 32 * ranks, 32 * ranks, 128 * ranks
    grids = grids_for(ranks)
    grids = [grid for grid in grids if grid[0] != "3d"] + [grid for grid in grids if grid[0] == "3d"][:2]
    say(f"\nOne MLP, forward and backward: {batch * length} tokens, {hidden} x {inner}, {ranks} ranks. Bytes a rank:")
    say(f"  {'':40}{'sent':>12}{'formula':>12}{'saved':>12}{'formula':>12}")
    for scheme, options in grids:
        grid = tp.Grid(scheme, even=True, **options)
        measured = measure_mlp(grid, batch, length, hidden, inner, bench.dtype)
        formula = {
            name: round(count * bench.dtype.itemsize)
            for name, count in mlp_formulas(scheme_of(grid).sizes, batch * length, hidden, inner).items()
        }
        say(f"  {grid!s:40}" + "".join(f"{measured[name]:12}{formula[name]:12}" for name in formula))
        bench.rows.append({"benchmark": "traffic", "grid": str(grid), "measured": measured, "formula": formula})
        if measured != formula:
            raise AssertionError(f"bench: {grid} measures {measured}, but the formulas give {formula}")


def linear_elements(axes: dict[str, int], column: bool, tokens: int, k: int, n: int) -> dict[str, float]:
    """The elements that a rank sends for one linear's forward and backward, and the activations that it saves."""
    p = math.prod(axes.values())
    if "col" in axes:
        d, q = axes["depth"], axes["col"]
        return {"sent": (3 * (q - 1) * (tokens * k + d * k * n) + 2 * (d - 1) * k * n) / p, "saved": tokens * k / p}
    gathering, summing = (axes.get(axis, 1) for axis in ("yz" if column else "zy"))
    activations = 2 * tokens * ((gathering - 1) * k + (summing - 1) * n)
    return {"sent": (activations + 3 * (axes.get("x", 1) - 1) * k * n) / p, "saved": gathering * tokens * k / p}


def mlp_formulas(sizes: dict[str, int], t: int, h: int, f: int) -> dict[str, float]:
    """The elements sent and saved for an MLP of `t` tokens, `h` hidden features and `f` inner features."""
    column, row = linear_elements(sizes, True, t, h, f), linear_elements(sizes, False, t, f, h)
    return {name: column[name] + row[name] for name in column}
