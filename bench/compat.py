"""The private names of torch that the benchmarks' rivals use."""

from __future__ import annotations

import importlib
from typing import Any

import torch
from torch import Tensor


def symmetric_memory() -> Any:
    """torch's class for symmetric memory. This also defines the operators in `torch.ops.symm_mem`."""
    return importlib.import_module("torch.distributed._symmetric_memory")._SymmetricMemory


def async_input_mm(*arguments: Any) -> Tensor:
    return torch.ops.symm_mem._async_input_mm(*arguments)
