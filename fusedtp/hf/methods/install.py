"""Makes the methods that read or change a model's weights work on shards."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from torch import nn

from fusedtp._core.schemes import Scheme
from fusedtp.hf import compat, flash
from fusedtp.hf.methods.merging import Merge, Unload
from fusedtp.hf.methods.resizing import Resize
from fusedtp.hf.methods.saving import Save


@contextlib.contextmanager
def without_hub_kernels(model: nn.Module) -> Iterator[None]:
    """`from_pretrained` turns them on. Each `train()` or `eval()` would then remove the `forward`s that we set.
    They come back only after an error."""
    with contextlib.ExitStack() as undo:
        for module in model.modules():
            if isinstance(module, compat.pretrained_model()) and getattr(module, "use_kernels", False):
                getattr(module, "reset_kernels", lambda: None)()
                undo.callback(module.set_use_kernels, True)
        yield
        undo.pop_all()


def adapt(model: nn.Module, scheme: Scheme) -> None:
    flash.adapt(model, scheme)
    for path, module in model.named_modules():
        if isinstance(module, compat.pretrained_model()):
            Save(module, compat.pretrained_model())
            Resize(module, model, scheme)
        elif isinstance(module, compat.peft_model()):
            Save(module, compat.peft_model())
        elif isinstance(module, compat.tuner()):
            Unload(module, "merge_and_unload")
        elif isinstance(module, compat.tuner_layer()):
            Merge(module, "merge", model, path)
            Merge(module, "unmerge", model, path)
