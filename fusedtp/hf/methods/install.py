"""Installs this folder's wrappers on a model that is being parallelized."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NoReturn

from torch import nn

from fusedtp._core.schemes import Scheme
from fusedtp.hf import compat, flash
from fusedtp.hf.methods.initialize import Initialize
from fusedtp.hf.methods.merging import Merge, Unload
from fusedtp.hf.methods.resizing import Resize
from fusedtp.hf.methods.saving import Save


@dataclass(frozen=True)
class Refusal:
    """Replaces the flag by which Accelerate marks a model as prepared, and raises when Accelerate tests that flag.
    A stock Trainer or Accelerator would give each rank of a grid a different batch."""

    prepared: bool = False  # the flag's real value

    def __bool__(self) -> NoReturn:
        raise ValueError(
            "Accelerator.prepare: expected a dense model, got one from fusedtp.parallelize, whose ranks all need the "
            "same batch. Use fusedtp.hf.Trainer, or put fusedtp.hf.TrainerMixin first among your trainer's bases: "
            "class MyTrainer(fusedtp.hf.TrainerMixin, trl.SFTTrainer). A loop of your own needs no prepare()."
        )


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
    for path, module in model.named_modules():
        if isinstance(module, compat.pretrained_model()):
            setattr(module, compat.PREPARED, Refusal())
            Initialize(module, scheme, originals)
            Save(module, compat.pretrained_model())
            Resize(module, model, scheme)
        elif isinstance(module, compat.peft_model()):
            Save(module, compat.peft_model())
        elif isinstance(module, compat.tuner()):
            Unload(module, "merge_and_unload")
        elif isinstance(module, compat.tuner_layer()):
            Merge(module, "merge", model, path)
            Merge(module, "unmerge", model, path)
