"""Imports torchao, if it is installed, as on a machine with no GPU. The process that forks the ranks preloads this.

Transformers imports torchao, which initializes CUDA to ask for the GPU's kind. No fork could use CUDA after that."""

import contextlib
import importlib
from unittest import mock

from torch.utils._triton import has_triton

with mock.patch("torch.cuda.is_available", lambda: False), contextlib.suppress(ModuleNotFoundError):
    importlib.import_module("torchao.prototype.safetensors.safetensors_support")
has_triton.cache_clear()
