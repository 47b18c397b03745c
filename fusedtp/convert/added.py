"""Warns of parameters that were added after `parallelize` and train with the model, such as a value head's.

They may differ between ranks, and torch's clipping and foreach optimizers fail on plain tensors among DTensors. It is
no error: a program that keeps them equal, or shards them itself, gets the right results.
"""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from fusedtp import _compat
from fusedtp.convert.hooks import Hook
from fusedtp.hf import compat

SEARCH_EVERY = 1024  # passes, for a change that lies deeper than a child
_CALL = nn.Module.__call__.__code__


def watch(model: nn.Module, base: nn.Module) -> None:
    if isinstance(base, compat.pretrained_model()):
        _WatchAdded(model, base)


def plain_names(model: nn.Module) -> list[str]:
    """Of the parameters that train and are not on a mesh."""
    return [name for name, p in model.named_parameters() if p.requires_grad and not isinstance(p, DTensor)]


class _WatchAdded(Hook):
    """`base` runs in every forward pass of `model`, and a head may call it directly."""

    def __init__(self, model: nn.Module, base: nn.Module) -> None:
        self.model, self.passes = model, 0
        self.searched: set[tuple[int, ...]] = set()
        self.named: set[str] = set()
        base.register_forward_pre_hook(self)

    def __call__(self, base: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return
        self.passes += 1
        if self.passes % SEARCH_EVERY == 0:
            self.searched.clear()
        roots = [self.model, *_running()]
        outline = tuple([id(each) for root in roots for table in _compat.tables(root)[::2] for each in table.values()])
        if outline not in self.searched:
            self.searched.add(outline)
            self._search([root for root in roots if self.model in root.modules()][-1])

    def _search(self, root: nn.Module) -> None:
        found, kind = plain_names(root), type(root).__name__
        mixed = any(p.requires_grad and isinstance(p, DTensor) for p in self.model.parameters())
        if mixed and not self.named.issuperset(found):
            self.named.update(found)
            warnings.warn(
                f"{kind}: expected every parameter that trains to be on the grid, got the plain "
                f"{', '.join(found[:4])}. If these differ between ranks, the model's gradients are wrong. After adding "
                f"to a parallelized model, call tp.parallelize(model, grid, plan={{}}) on the {kind}, and then make "
                "the optimizer.",
                stacklevel=2,
            )


def _running() -> Iterator[nn.Module]:
    """The modules whose calls have led here, innermost first. No module knows what it was put into."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is _CALL:
            yield frame.f_locals["self"]
        frame = frame.f_back
