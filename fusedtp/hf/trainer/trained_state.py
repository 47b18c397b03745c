"""Saves and loads the sharded part of a trainer's checkpoint, which holds only the state that training may change."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from torch.optim import Optimizer

from fusedtp.checkpoint import sharded
from fusedtp.checkpoint.manifest import StoredData
from fusedtp.checkpoint.model_state import own_state, reshard


def save(folder: Path, model: nn.Module, optimizer: Optimizer | None, with_optimizer: bool) -> None:
    sharded.save(folder, _trained(model, optimizer), _unwrapped(optimizer) if with_optimizer else None)


def load(folder: Path, model: nn.Module, optimizer: Optimizer | None, with_optimizer: bool) -> None:
    state, loaded = _trained(model, optimizer), _unwrapped(optimizer) if with_optimizer else None
    sharded.load_together(state, lambda: sharded.prepare_load(StoredData(folder), model, state, loaded))


def _trained(model: nn.Module, optimizer: Optimizer | None) -> dict[str, Any]:
    """Returns the state dict. For a model with PEFT's adapters, it leaves out the frozen parameters that belong neither
    to an adapter nor to `optimizer`."""
    reshard(model)
    adapters = set(getattr(model, "peft_config", ()))
    optimized = {p for group in optimizer.param_groups for p in group["params"]} if optimizer else set()
    return {
        key: value
        for key, value in own_state(model).items()
        if not (adapters and isinstance(value, nn.Parameter))
        or value.requires_grad
        or value in optimized
        or adapters.intersection(key.split("."))
    }


def _unwrapped(optimizer: Any) -> Optimizer:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer
