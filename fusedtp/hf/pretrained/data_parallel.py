"""Applies `fully_shard` to a parallelized Transformers model."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

from fusedtp import _compat
from fusedtp._core.hosts import Hosts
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


class _UnreachedParameters:
    """Takes back the zero gradient of each parameter of the outermost unit that no grid's backward pass has reached.
    The dense model has no gradient there, so an optimizer skips the parameter, and does not decay it."""

    def __init__(self, model: nn.Module) -> None:
        self.shards: dict[str, Tensor] = {}
        self.watched: dict[str, Any] = {}  # a hook for each parameter that had no gradient when backward began
        self.reached: set[str] = set()  # those of them that this rank has reached, until fully_shard has reduced them
        self.unfinished = False
        model.register_forward_pre_hook(lambda model, _: self.shards.update(model.named_parameters()), prepend=True)
        model.register_forward_hook(self._after_forward)

    def _after_forward(self, model: nn.Module, args: Any, output: Any) -> None:
        for each in [each for each in _compat.tensors_in(output) if each.requires_grad]:
            Tensor.register_hook(each, lambda _: self._watch(model))  # a gathered output's own method would refuse

    def _watch(self, model: nn.Module) -> None:
        """Runs after fully_shard's own hook, which has put the unit's all-gathered parameters in place."""
        for name, gathered in model.named_parameters():
            shard = self.shards[name]
            if gathered is not shard and gathered.requires_grad and shard.grad is None and name not in self.watched:
                note = functools.partial(self._note, name)
                self.watched[name] = gathered.register_post_accumulate_grad_hook(note)
                note(gathered)  # a loss on an inner module's output may have reached it already
        self.unfinished = True
        _compat.after_backward(self._finish)  # fully_shard's own hook has queued its last reduction before this

    def _note(self, name: str, gathered: Tensor) -> None:
        if gathered.grad is not None:
            self.reached.add(name)

    def _finish(self) -> None:
        if not self.unfinished:  # each output has queued this, and the grids may have different outputs
            return
        self.unfinished = False
        reached = set().union(*Hosts.of_job().all_gather("backward: finding the unused parameters", self.reached))
        while self.watched:
            name, hook = self.watched.popitem()
            hook.remove()
            if self.shards[name].grad is not None:  # it is still None if the reduction is turned off
                self.reached.discard(name)
                if name not in reached:
                    self.shards[name].grad = None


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
        _UnreachedParameters(model)
    if isinstance(model, compat.peft_model()) and hasattr(model, "generate"):
        # PEFT's `generate` calls the inner model, and so would skip the hooks of the outermost unit.
        register_fsdp_forward_method(model, "generate")


def settle_dtypes(model: nn.Module) -> None:
    """Has `fully_shard` choose the gradients' dtype now, from the parameters that train. It would otherwise choose at
    the first forward pass, and fail later if that pass had the adapters turned off, as a reference model's has."""
    if len({parameter.dtype for parameter in model.parameters()}) > 1:
        _compat.start_fully_shard(model)
