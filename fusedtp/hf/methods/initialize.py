"""Lets Transformers initialise a parallelized model, as after `to_empty`."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from fusedtp import _compat
from fusedtp._core.schemes import Scheme
from fusedtp.hf import compat
from fusedtp.hf.methods.whole_tensors import gathered, keep_block


def adapt(model: nn.Module, scheme: Scheme, originals: Mapping[nn.Module, nn.Module]) -> None:
    """`originals` has the dense module that each layer replaced."""
    shells = {layer: copy.copy(module) for layer, module in originals.items()}
    for layer, shell in shells.items():
        _compat.share_buffers(layer, shell)
        vars(shell).update({name: {} for name, table in _compat.hook_state(shell).items() if table})
        _compat.parameter_table(shell, dict.fromkeys(_compat.parameter_table(shell)))
    for module in model.modules():
        if isinstance(module, compat.pretrained_model()):
            compat.set_initializer(module, _Initializer(module, scheme, shells))


class _Initializer:
    """Transformers goes by a module's class. So it is shown the dense class, with whole tensors, a layer at a time."""

    def __init__(self, model: nn.Module, scheme: Scheme, shells: Mapping[nn.Module, nn.Module]) -> None:
        self.inner: Any = compat.initializer_of(model)
        self.scheme, self.shells = scheme, shells
        if isinstance(earlier := self.inner, _Initializer):  # from the first of two conversions
            self.inner, self.shells = earlier.inner, {**earlier.shells, **shells}
        self.tables = [layer for layer, shell in self.shells.items() if isinstance(shell, nn.Embedding)]

    @torch.no_grad()
    def __call__(self, module: nn.Module) -> None:
        assert self.inner
        own = {name: p for name, p in module.named_parameters(recurse=False) if isinstance(p, DTensor)}
        shown = copy.copy(self.shells.get(module, module)) if own else module
        wholes = {name: nn.Parameter(gathered(parameter), False) for name, parameter in own.items()}
        if own:
            for name, whole in wholes.items():
                vars(whole).update(vars(own[name]))  # Transformers marks what it has loaded
            _compat.parameter_table(shown, _compat.parameter_table(shown) | wholes)
        with _OnWholeTensors(self.scheme):
            self.inner(shown)
        # `to_empty` keeps our ties. A head that is tied to a table must not undo that table's zeros.
        tables = [table.weight for table in self.tables if table is not module]
        for name, parameter in own.items():
            if isinstance(shown, nn.Embedding) or not any(parameter is table for table in tables):
                _store(self.scheme, parameter, getattr(shown, name))


def _store(scheme: Scheme, parameter: DTensor, whole: torch.Tensor) -> None:
    if not parameter.is_meta:
        keep_block(parameter, scheme.comm.from_rank_0(whole, [()] * whole.dim(), scheme.device))


class _OnWholeTensors(TorchFunctionMode):
    """For a module that initialises its children's parameters. Shards with one seed would all be drawn alike."""

    def __init__(self, scheme: Scheme) -> None:
        super().__init__()
        self.scheme = scheme

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), function.__name__
        target = args[0] if args else kwargs.get("tensor")
        if not (isinstance(target, DTensor) and name.endswith("_") and not name.endswith("__")):
            return function(*args, **kwargs)
        kwargs.pop("tensor", None)
        _store(self.scheme, target, function(gathered(target), *args[1:], **kwargs))
        return target
