"""Refuses the functions of other libraries that look for `nn.Linear` modules in a model, to replace them.

They would find none of ours. torchao would then silently change nothing, and PEFT would blame its `target_modules`.
Neither calls a hook of the model, so the model's own iterators check which function has called them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from fusedtp._core.wrappers import Wrapper
from fusedtp.hf import compat

_REFUSALS = {
    "peft": (
        "PEFT: expected a dense model to adapt, got one from fusedtp.parallelize. Call get_peft_model or "
        "PeftModel.from_pretrained before parallelize, or pass peft_config= to fusedtp.from_pretrained. On a "
        "parallelized model, use its own add_adapter or load_adapter."
    ),
    "torchao": (
        "torchao: expected a dense model to quantize or to convert to float8, got one from fusedtp.parallelize, whose "
        "sharded linears support neither. Export it with save_pretrained, and quantize the export."
    ),
}


def refuse(model: nn.Module) -> None:
    _Iterator(model, "named_modules")
    _Iterator(model, "named_children")


class _Iterator(Wrapper):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and (library := compat.rewriting_library()):
            raise ValueError(_REFUSALS[library])
        return self.proceed(args, kwargs)
