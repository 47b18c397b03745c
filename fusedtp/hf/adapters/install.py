"""Installs this folder's wrappers on a model that is being parallelized."""

from __future__ import annotations

from fusedtp.convert.additions import Record
from fusedtp.convert.parallelize import Conversion
from fusedtp.hf import compat
from fusedtp.hf.adapters import adding, merging, prompts


def adapt(conversion: Conversion) -> None:
    """Call this before `save_pretrained` is wrapped to collect the weights."""
    model, scheme, record = conversion.model, conversion.scheme, Record(conversion)
    merging.install(model)
    for module in model.modules():
        if isinstance(module, (compat.pretrained_model(), compat.peft_model())):
            for name in adding.METHODS:
                adding.ChangeAdapters(module, name, record)
        if isinstance(module, compat.tuner()) and hasattr(type(module), adding.COMBINE):
            adding.ChangeAdapters(module, adding.COMBINE, record)
        if isinstance(module, compat.peft_model()) and hasattr(module, "prompt_encoder"):
            prompts.Prompt(scheme, module)
            prompts.SavePrompts(module, "save_pretrained")
