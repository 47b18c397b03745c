"""Installs this folder's wrappers on a model that is being parallelized."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

from torch import nn

from fusedtp._core.schemes import Scheme
from fusedtp.hf import compat, flash
from fusedtp.hf.methods import rewriting
from fusedtp.hf.methods.initialize import Initialize
from fusedtp.hf.methods.resizing import Resize
from fusedtp.hf.methods.saving import Save
from fusedtp.hf.refusal import Refusal


@contextlib.contextmanager
def without_hub_kernels(model: nn.Module, restore: bool = False) -> Iterator[None]:
    """Turns off the kernels from Hugging Face's hub, which `from_pretrained` may turn on. With them, each `train()` or
    `eval()` would remove our wrappers of `forward`. They are turned on again after an error, or with `restore`."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, compat.pretrained_model()) and getattr(module, "use_kernels", False):
                getattr(module, "reset_kernels", lambda: None)()
                undo.callback(module.set_use_kernels, True)
        yield
        if not restore:
            undo.pop_all()


def adapt(model: nn.Module, scheme: Scheme, originals: Mapping[nn.Module, nn.Module]) -> None:
    """Wraps the methods of `model` and its parts. `originals` maps each of our layers to the module it replaced."""
    setattr(model, compat.PREPARED, Refusal())
    flash.adapt(model, scheme)
    rewriting.refuse(model)
    for module in model.modules():
        if isinstance(module, compat.pretrained_model()):
            setattr(module, compat.PREPARED, Refusal())
            Initialize(module, scheme, originals)
            Save(module, compat.pretrained_model())
            Resize(module, model, scheme)
            rewriting.refuse(module)
        elif isinstance(module, compat.peft_model()):
            Save(module, compat.peft_model())
