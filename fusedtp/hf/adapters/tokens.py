"""PEFT's trainable tokens, which train a few rows of an embedding or a head.

PEFT copies the whole table in each call and writes those rows into the copy. Here each rank does so with its own shard,
and the table's layer then runs on the result. The fused loss therefore works as without them.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial

from fusedtp import _compat
from fusedtp._core.schemes import Scheme
from fusedtp._core.wrappers import GridWrapper, wrappers_of
from fusedtp.checkpoint.model_state import gathered
from fusedtp.convert.replicated_parameters import Part
from fusedtp.convert.rules import Rule
from fusedtp.hf import compat


def table_in(module: nn.Module) -> nn.Module:
    """Returns the module inside a wrapper that only changes its weight, for trainable tokens or `target_parameters`.
    Returns any other module as it is."""
    if isinstance(module, compat.lora_parameter()):
        return module.get_base_layer()
    layer = module.token_adapter if isinstance(module, compat.tokens_wrapper()) else module
    return layer.base_layer if isinstance(layer, compat.tokens_layer()) else module


class TokensRule(Rule):
    def parts(self) -> dict[tuple[nn.Module, str], Part]:
        rows = self.module.trainable_tokens_delta
        return {(rows, adapter): Part(stored=((), ())) for adapter in rows}

    def apply(self, module: nn.Module) -> None:
        if not wrappers_of(module):
            _Table(self.scheme, module, "get_merged_weights")
            _Forward(self.scheme, module)


def _with_rows(scheme: Scheme, table: Any, tokens: list[int], rows: Tensor) -> Tensor:
    """Returns a copy of the table with `rows` at `tokens`. Backward joins the ranks' gradients of `rows`."""
    block, (first, left) = table.to_local(), _compat.offsets_of(table)
    if table.device_mesh.ndim == scheme.mesh.ndim:
        rows = scheme.comm.replicated([rows], tuple([axis for axes in scheme.sharding_of(table) for axis in axes]))[0]
    else:  # outside the call of its `fully_shard` unit
        rows = gathered(rows)
    own = [at for at, token in enumerate(tokens) if first <= token < first + len(block)]
    source, target = (
        torch.tensor(each, dtype=torch.long, device=block.device) for each in (own, [tokens[at] - first for at in own])
    )
    block = block.index_copy(0, target, rows.to(block)[source].narrow(1, left, block.shape[1]))
    return DTensor.from_local(block, table.device_mesh, table.placements, shape=table.shape, stride=table.stride())


class _Table(GridWrapper):
    """Replaces `get_merged_weights`, which returns the table with the rows of these adapters in it."""

    def __call__(self, active_adapters: Iterable[str]) -> Tensor:
        layer = self.module
        table = _compat.parameter_table(layer.base_layer)["weight"]
        for name in [name for name in active_adapters if name in layer.trainable_tokens_delta]:
            table = _with_rows(self.scheme, table, layer.token_indices[name], layer.trainable_tokens_delta[name])
        return table


class _Forward(GridWrapper):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer = self.module
        active = [name for name in layer.active_adapters if name in layer.trainable_tokens_delta]
        if layer.disable_adapters or layer.merged or not active:
            return self.proceed(args, kwargs)
        getattr(layer, compat.CHECK_TOKENS)(active)
        parameters = _compat.parameter_table(layer.base_layer)
        stored = parameters["weight"]
        if any(each.device_mesh.ndim != self.scheme.mesh.ndim for each in [stored, *layer.parameters()]):
            raise ValueError(
                "trainable tokens: expected a table and its trainable rows to be in one fully_shard unit around PEFT's "
                "wrapper, got one of them outside the call of its unit"
            )
        parameters["weight"] = layer.get_merged_weights(active)
        try:
            return layer.base_layer(*args, **kwargs)
        finally:
            parameters["weight"] = stored


@torch.no_grad()
def stored_rows(layer: Any, adapter: str) -> Tensor:
    """Returns the rows that the table itself has for an adapter's tokens. Only those rows travel."""
    table, tokens = layer.base_layer.weight, layer.token_indices[adapter]
    block, (first, left), mesh = table.to_local(), _compat.offsets_of(table), table.device_mesh
    rows = block.new_zeros(len(tokens), table.shape[1], device=mesh.device_type)
    own = [at for at, token in enumerate(tokens) if first <= token < first + len(block)]
    rows[own, left : left + block.shape[1]] = block[[tokens[at] - first for at in own]].to(rows)
    placements = [each if each.is_replicate() else Partial() for each in table.placements]
    return DTensor.from_local(rows, mesh, placements).full_tensor()
