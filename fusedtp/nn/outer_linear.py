"""The linear of a low-rank adapter that stays in the outer layout."""

from __future__ import annotations

import torch.nn.functional as F
from torch import Tensor, nn

from fusedtp._core import checks
from fusedtp._core.claims import claims_grid
from fusedtp.grid import Grid
from fusedtp.nn.module import GridModule


class OuterLinear(GridModule):
    """A linear from the outer layout to itself, with few input or few output features. Its weight is replicated, and
    only the narrow activation travels."""

    bias: nn.Parameter | None

    def __init__(self, dense: nn.Linear, grid: Grid) -> None:
        super().__init__(grid)
        self.replicated_over = self.scheme.outer.axes
        self.weight = self._empty(dense.weight.shape, ((), ()), "meta", None)
        self.register_parameter("bias", None if dense.bias is None else self._empty((1,), ((),), "meta", None))
        self._take(dense)

    @claims_grid
    def forward(self, x: Tensor) -> Tensor:
        comm, outer, x = self.scheme.comm, self.scheme.outer, checks.autocast(x)
        weight, bias = self.scheme.replicated(self, [self.weight, self.bias], outer.axes)
        if not outer.features:
            return F.linear(x, weight, bias)
        (n, k), split, unsplit = weight.shape, outer.sharding(x.dim()), outer.sharding(x.dim(), ())
        shape, own = outer.enter("LoRA", x, (k, outer.features), least_dims=2), comm.span(outer.features, n)
        if k < n:
            y = F.linear(comm.redistribute(x, shape, split, unsplit, diverges=outer.features), weight.narrow(0, *own))
        else:
            term = F.linear(x, weight.narrow(1, *comm.span(outer.features, k)))
            y = comm.redistribute(term, [*shape[:-1], n], unsplit, split, outer.features)
        return outer.leave(y if bias is None else y + checks.autocast(bias).narrow(0, *own))
