"""Takes the values out of an opened model, so that it can be sharded on the meta device, and puts them back."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from transformers.utils import logging

from fusedtp._core.hosts import Hosts
from fusedtp.checkpoint.model_state import keep_block, materialize
from fusedtp.checkpoint.stored_tensors import StoredTensor


class Values:
    """Moves the model's parameters to the meta device, and keeps their values by name. Buffers stay in the model and
    are read now, because every rank holds them whole.

    Attributes:
        stored: the values that are in the files.
        new: the values that this rank has computed or drawn, buffers included.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model, tensors = model, _tensors(model)
        self.new = {name: each.detach() for name, each in tensors.items() if not isinstance(each, StoredTensor)}
        self.stored = {name: each.detach() for name, each in model.named_parameters() if name not in self.new}
        successors: dict[Tensor, Tensor] = {}  # so that tied tensors stay tied
        for module in model.modules():
            for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
                empty = nn.Parameter(torch.empty(old.shape, dtype=old.dtype, device="meta"), old.requires_grad)
                setattr(module, name, successors.setdefault(old, empty))
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                if isinstance(buffer, StoredTensor):
                    setattr(module, name, successors.setdefault(buffer, buffer.whole()))

    def read_stored(self, shows_progress: bool) -> None:
        """Allocates this rank's blocks, and reads those that are in the files. The ranks do not communicate."""
        materialize(tensors := _tensors(self.model))
        for name in logging.tqdm(list(self.stored), desc="Loading weights", disable=not shows_progress):
            keep_block(tensors[name], self.stored.pop(name))

    def share_new(self, op: str, job: Hosts) -> None:
        """Gives each rank its blocks of rank 0's new values."""
        tensors = _tensors(self.model)
        for name in list(self.new):
            keep_block(tensors[name], job.broadcast(op, self.new.pop(name)))


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())
