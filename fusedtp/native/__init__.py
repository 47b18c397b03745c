"""Loads the C++ extension, and compiles it first if there is no binary. `C` has its functions, `ops` its operators."""

from __future__ import annotations

import importlib.util
from typing import Any

import torch

from fusedtp.native import builder

_spec: Any = importlib.util.spec_from_file_location("fusedtp._C", builder.find_or_build())
C: Any = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(C)
ops = torch.ops.fusedtp

# These two modules need the loaded extension, so they cannot be imported at the top.
importlib.import_module("fusedtp.native.shapes")
C.set_tuning_reader(importlib.import_module("fusedtp.native.tuning_file").for_group)
