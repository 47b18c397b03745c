"""LoRA on bare parameters, such as stacked experts and routers: PEFT's `target_parameters`.

PEFT adds the update to the whole parameter in each call. Here each rank adds its block of the update to its block of
the parameter, and the module runs on the result as it would on the parameter, in whichever layout that is.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fusedtp import _compat
from fusedtp._core.buckets import fsdp_unit
from fusedtp._core.communicator import ALIKE
from fusedtp._core.hosts import Hosts
from fusedtp._core.wrappers import GridWrapper, replaced
from fusedtp.checkpoint.model_state import gathered, own_block
from fusedtp.convert.replicated_parameters import Part
from fusedtp.convert.rules import Rule
from fusedtp.hf import compat, experts
from fusedtp.nn.module import GridModule


class ParameterRule(Rule):
    def check(self, replacements: Mapping[nn.Module, Rule]) -> None:
        if (base := self.module.get_base_layer()) in replacements or isinstance(base, GridModule):
            raise ValueError(
                f"LoRA: expected target_parameters of experts or of a module that is not sharded, got {self.name}."
                f"{self.module.parameter_name}. Name a linear or an embedding in target_modules."
            )

    def parts(self) -> dict[tuple[nn.Module, str], Part]:
        """The factors of many experts are large, so they are stored in shards too."""
        shards = self.scheme.trusted and experts.stacked(self.module.get_base_layer())
        part = Part(stored=((), self.scheme.inner.features if shards else ()))
        return {(factor, "weight"): part for factor, _ in self.readers()}

    def readers(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(factor, self.module) for factor in (*self.module.lora_A.values(), *self.module.lora_B.values())]

    def apply(self, module: nn.Module) -> None:
        _Activate(self.scheme, module, compat.ACTIVATE_LORA)


def _updated(layer: Any, adapter: str, block: Tensor, index: tuple[slice, ...]) -> Tensor:
    """Returns `block`, which is the parameter at `index`, plus that part of the adapter's update."""
    if block.dim() == 2:
        return block + type(layer).get_delta_weight(layer, adapter)[index].to(block)
    (left, right, scale), (stack, rows, columns) = layer.get_delta_factors(adapter), index
    with torch.autocast(block.device.type, enabled=False):  # the copies let the whole factors be freed
        return block.baddbmm(
            left[stack, rows].to(block, copy=True), right[stack, :, columns].to(block, copy=True), alpha=scale
        )


class _Activate(GridWrapper):
    """Replaces the context in which PEFT shows the module its parameter with the update."""

    @contextlib.contextmanager
    def __call__(self, active_adapters: list[str]) -> Iterator[None]:
        scheme, layer, name = self.scheme, self.module, self.module.parameter_name
        table = _compat.parameter_table(layer.get_base_layer())
        stored = table.get(name)
        if any(isinstance(part, fsdp_unit()) for part in layer.modules() if part is not layer):
            raise ValueError(f"LoRA: expected a unit of fully_shard around PEFT's wrappers of {name}, got one inside")
        if adapters := [each for each in active_adapters if each in layer.lora_A]:
            block, sharding = stored.to_local(), scheme.sharding_of(stored)
            spans = map(scheme.comm.span, sharding, stored.shape)
            index, axes = tuple(slice(at, at + size) for at, size in spans), sum(sharding, ())
            for adapter in adapters:
                a, b = layer.lora_A[adapter], layer.lora_B[adapter]
                with replaced(a, "weight", self._whole(a, axes)), replaced(b, "weight", self._whole(b, axes)):
                    block = _updated(layer, adapter, block, index)
            table[name] = DTensor.from_local(
                block, stored.device_mesh, stored.placements, shape=stored.shape, stride=stored.stride()
            )
        try:
            yield
        finally:
            table[name] = stored

    def _whole(self, factor: nn.Module, axes: Any) -> Tensor:
        """Returns a whole factor. Backward sums its gradient over `axes`, which split the parameter."""
        comm, weight = self.scheme.comm, _compat.parameter_table(factor).get("weight")
        if any(sharding := self.scheme.sharding_of(weight)):
            return comm.redistribute(weight.to_local(), weight.shape, sharding, ((), ()), diverges=axes)
        return comm.replicated([weight], axes or ALIKE)[0]


@torch.no_grad()
def merge_block(op: str, layer: Any, method: Callable[[], None]) -> None:
    """Runs PEFT's `merge` or `unmerge` on a copy of this rank's block. If any rank raises, nothing has changed."""
    base, merged = layer.get_base_layer(), list(layer.merged_adapters)
    block, index = own_block(stored := _compat.parameter_table(base).get(layer.parameter_name))

    def delta(adapter: str) -> Tensor:
        zeros = block.new_zeros((), dtype=layer.lora_A[adapter].weight.dtype).expand_as(block)
        with replaced(base, layer.parameter_name, zeros):  # PEFT then keeps the factors' precision
            return _updated(layer, adapter, zeros, index).to(block)

    def undo() -> None:
        layer.merged_adapters[:] = merged

    with contextlib.ExitStack() as shown:
        for factor in (*layer.lora_A.values(), *layer.lora_B.values()):
            shown.enter_context(replaced(factor, "weight", gathered(_compat.parameter_table(factor).get("weight"))))
        shown.enter_context(replaced(layer, "get_delta_weight", delta))
        shown.enter_context(replaced(base, layer.parameter_name, copy := block.clone()))
        Hosts.holding([stored]).on_all(op, method, undo)
    block.data.copy_(copy)
