"""The DTensors that are our parameters."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement


def parameter(
    local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int], trains: bool
) -> nn.Parameter:
    dense = torch.empty(tuple(shape), device="meta")
    return nn.Parameter(DTensor.from_local(local, mesh, placements, shape=dense.shape, stride=dense.stride()), trains)
