"""Applies `fully_shard` to a parallelized Transformers model."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

from fusedtp import _compat
from fusedtp.grid import Grid
from fusedtp.hf import compat


def check_grid(op: str, grid: Grid, mp_policy: Any) -> None:
    if grid.data_mesh is not None and grid.mesh.ndim > 2:
        raise ValueError(
            f"{op}: with {grid.count} grids, fully_shard expects a 1D or 2D grid, or a 3D one with x=1, got {grid}"
        )
    if mp_policy is not None and not isinstance(mp_policy, MixedPrecisionPolicy):
        raise TypeError(f"{op}: expected mp_policy to be a MixedPrecisionPolicy or None, got {mp_policy!r}")
    if mp_policy is not None and grid.data_mesh is None:
        raise ValueError(
            f"{op}: expected mp_policy=None with one grid, which needs no fully_shard. Use torch.autocast."
        )


def _layers(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, compat.decoder_layer()):
        return [module]
    return [layer for child in module.children() for layer in _layers(child)]


def shard(op: str, model: Any, grid: Grid, mp_policy: MixedPrecisionPolicy | None) -> None:
    """Each layer of the decoder becomes a unit, and the rest of the model is one more.

    All grids must call each unit alike. A vision tower runs only for a batch with images, so its layers are no units,
    and a grid that has not used it contributes zeros to its gradients.

    By default the outermost unit keeps its all-gathered copies until backward. After a forward pass with no backward,
    `parameters()` would yield those copies, and an optimizer made then would never change the real parameters."""
    decoder = model.get_decoder()
    options: dict[str, Any] = {"mesh": grid.data_mesh, "mp_policy": mp_policy or MixedPrecisionPolicy()}
    if len(dtypes := {parameter.dtype for parameter in model.parameters() if parameter.requires_grad}) > 1:
        raise ValueError(
            f"{op}: fully_shard expects the parameters that train to have one dtype, got {sorted(map(str, dtypes))}. "
            "Pass dtype=torch.float32, and an mp_policy to compute in half precision."
        )
    for unit in (*_layers(decoder), model):
        fully_shard(unit, reshard_after_forward=True, **options)
    if len(set(_layers(model))) > len(set(_layers(decoder))) and hasattr(model, "set_reduce_scatter_unused_params"):
        model.set_reduce_scatter_unused_params(True, recurse=False)
    if isinstance(model, compat.peft_model()) and hasattr(model, "generate"):
        # PEFT's `generate` calls the inner model, and so would skip the hooks of the outermost unit.
        register_fsdp_forward_method(model, "generate")


def settle_dtypes(model: nn.Module) -> None:
    """Has `fully_shard` choose the gradients' dtype now, from the parameters that train. It would otherwise choose at
    the first forward pass, and fail later if that pass had the adapters turned off, as a reference model's has."""
    if len({parameter.dtype for parameter in model.parameters()}) > 1:
        _compat.start_fully_shard(model)
