"""Lets Transformers initialize the weights of a parallelized model, as it does after `to_empty`."""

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
from fusedtp._core.wrappers import GridWrapper
from fusedtp.checkpoint.model_state import gathered, keep_block
from fusedtp.hf import compat


class Initialize(GridWrapper):
    """Wraps the method that initializes one module. Transformers chooses the values by the module's class, so it is
    given a module of the dense class with whole tensors, and each rank then keeps its shards of rank 0's result.

    `originals` maps each of our layers to the dense module that it replaced."""

    def __init__(self, model: nn.Module, scheme: Scheme, originals: Mapping[nn.Module, nn.Module]) -> None:
        earlier = getattr(model, compat.INIT_WEIGHTS)  # one of this class, if the model was parallelized before
        super().__init__(scheme, model, compat.INIT_WEIGHTS)
        self.shells = dict(getattr(earlier, "shells", {}))  # the originals without their parameters and hooks
        for layer, original in originals.items():
            self.shells[layer] = shell = copy.copy(original)
            _compat.share_buffers(layer, shell)
            vars(shell).update({name: {} for name, table in _compat.hook_state(shell).items() if table})
            _compat.parameter_table(shell, dict.fromkeys(_compat.parameter_table(shell)))
        self.embeddings = [layer for layer, shell in self.shells.items() if isinstance(shell, nn.Embedding)]

    @torch.no_grad()
    def __call__(self, module: nn.Module) -> None:
        sharded = {name: p for name, p in module.named_parameters(recurse=False) if isinstance(p, DTensor)}
        dense = copy.copy(self.shells.get(module, module)) if sharded else module
        for name, parameter in sharded.items():
            whole = nn.Parameter(gathered(parameter), False)
            vars(whole).update(vars(parameter))  # Transformers marks loaded parameters with an attribute
            _compat.parameter_table(dense, _compat.parameter_table(dense) | {name: whole})
        with _OnWholeTensors(self.scheme):
            self.__wrapped__(dense)
        # Ties survive `to_empty` here, so a head that is tied to an embedding would overwrite its zero padding row.
        tables = [embedding.weight for embedding in self.embeddings if embedding is not module]
        for name, parameter in sharded.items():
            if isinstance(dense, nn.Embedding) or not any(parameter is table for table in tables):
                _store_from_rank_0(self.scheme, parameter, getattr(dense, name))


def _store_from_rank_0(scheme: Scheme, parameter: DTensor, whole: torch.Tensor) -> None:
    if not parameter.is_meta:
        keep_block(parameter, scheme.comm.from_rank_0(whole, [()] * whole.dim(), scheme.device))


class _OnWholeTensors(TorchFunctionMode):
    """Runs in-place operations on a DTensor on the whole tensor instead. A module may initialize the parameters of its
    children, and ranks with one seed would otherwise draw the same values for every shard."""

    def __init__(self, scheme: Scheme) -> None:
        super().__init__()
        self.scheme = scheme

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = dict(kwargs or {}), function.__name__
        target = args[0] if args else kwargs.get("tensor")
        if not (isinstance(target, DTensor) and name.endswith("_") and not name.endswith("__")):
            return function(*args, **kwargs)
        kwargs.pop("tensor", None)
        _store_from_rank_0(self.scheme, target, function(gathered(target), *args[1:], **kwargs))
        return target
