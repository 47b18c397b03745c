"""Takes the values out of an opened model, so that it can be sharded on the meta device, and puts them back."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from transformers.utils import logging

from fusedtp._core.hosts import Hosts
from fusedtp.checkpoint.model_state import keep_block, materialize
from fusedtp.checkpoint.stored_tensors import StoredTensor


def take_out(model: nn.Module) -> dict[str, Tensor]:
    """Moves the parameters to the meta device, and returns their values by name. A tied one is listed once. Buffers are
    read now, because every rank keeps them whole."""
    values = {name: parameter.detach() for name, parameter in model.named_parameters()}
    successors: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            empty = nn.Parameter(torch.empty(old.shape, dtype=old.dtype, device="meta"), old.requires_grad)
            setattr(module, name, successors.setdefault(old, empty))
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            if isinstance(buffer, StoredTensor):
                setattr(module, name, successors.setdefault(buffer, buffer.whole()))
    return values


def put_back(op: str, model: nn.Module, values: dict[str, Tensor], job: Hosts) -> None:
    """Gives each rank its blocks of the new weights, which are rank 0's. The stored ones stay in `values`."""
    for name in [name for name, value in values.items() if not isinstance(value, StoredTensor)]:
        keep_block(model.get_parameter(name), job.broadcast(op, values.pop(name)))


def allocate(model: nn.Module) -> None:
    materialize(dict(model.named_parameters()))


def read(model: nn.Module, values: dict[str, Tensor], shows_progress: bool) -> None:
    """Reads this rank's blocks from the files. The ranks do not communicate."""
    for name in logging.tqdm(list(values), desc="Loading weights", disable=not shows_progress):
        keep_block(model.get_parameter(name), values.pop(name))
