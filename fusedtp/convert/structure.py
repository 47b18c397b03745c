"""Notices what has changed in a parallelized model since its last call: its modules, and its replicated tensors."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fusedtp import _compat
from fusedtp._core import dtensors, replicated
from fusedtp._core.schemes import Scheme
from fusedtp._core.wrappers import Wrapper, unwrapped
from fusedtp.native import C
from fusedtp.nn.module import GridModule

_BEFORE = "Make this change before parallelize, or use a hook, which sees whole tensors."


class _Digests(NamedTuple):
    """Each digest changes when that aspect of the model does. They are made from addresses, so they mean nothing on
    another rank."""

    outline: Any  # its modules, their `forward`s, and the names of their tensors
    parameters: int  # their objects, and the storages and shapes of the DTensors
    hooks: Any


def _digests(modules: list[nn.Module]) -> _Digests:
    names = ("forward", *_compat.MEMBER_TABLES, *_compat.HOOK_TABLES)
    forwards, parameters, buffers, children, *hooks = C.digest_attributes(modules, names, DTensor)
    return _Digests((forwards, children, parameters[0], buffers[0]), parameters[1], (hooks, _compat.global_hook_ids()))


class _Identity:
    """A model's number among those on its grid. One rank may make a deep copy alone, so a copy takes its new number
    only at its first call."""

    def __init__(self, number: int, is_copy: bool = False) -> None:
        self.number, self.is_copy = number, is_copy

    def __deepcopy__(self, memo: dict[int, Any]) -> _Identity:
        return _Identity(self.number, is_copy=True)


class Structure:
    """What a model looked like at its last call.

    Args:
        needed: the modules that the model cannot lose, such as those that split and gather its activations.
        layers: the lists whose modules a trial has run on shards. There are none if the plan is the user's own.
        own_buffers: whether a buffer that is not persistent may differ between ranks, as in a model built by hand.
    """

    def __init__(
        self,
        scheme: Scheme,
        model: nn.Module,
        needed: Sequence[nn.Module],
        layers: Collection[nn.Module],
        own_buffers: bool,
    ) -> None:
        self.scheme, self.model, self.layers, self.own_buffers = scheme, model, layers, own_buffers
        self.identity = _Identity(scheme.comparisons.next_model())
        self.names: dict[nn.Module, str] = {}
        self.needed, self.tried = needed, dict[nn.Module, Any]()
        self.compared: Any = None  # what `_state` returned when the ranks last compared their replicated tensors

    def accept(self) -> None:
        """Takes the model as it is now for the one that the plan was made for."""
        self._scan()
        self.needed_names = [self.names[module] for module in self.needed]
        self.tried = {module: vars(module).get("forward") for module in self.on_shards()}
        self.leading = [unwrapped(next(each.children())) for each in self.layers]

    def on_shards(self) -> list[nn.Module]:
        return [module for each in self.layers for module in each.modules()]

    def _scan(self) -> None:
        self.names = {module: name for name, module in self.model.named_modules()}
        self.modules = list(self.names)
        self.digests = _Digests(_digests(self.modules).outline, 0, None)  # the next call checks parameters and hooks
        # By name: the module, 0 for a parameter or 1 for a buffer, and the key.
        self.replicas: dict[str, tuple[nn.Module, int, str]] = {}
        for module, path in self.names.items():
            for kind, table in enumerate(_compat.tables(module)[:2]):
                for key, tensor in table.items():
                    own = kind == 1 and self.own_buffers and not _compat.is_persistent(module, key)
                    if tensor is not None and not own and replicated.split_axes(self.scheme, tensor) is not None:
                        self.replicas[f"{path}.{key}".lstrip(".")] = module, kind, key
        self.digest = zlib.crc32(repr(list(self.replicas)).encode())

    def check(self, op: str) -> dict[str, Any]:
        """Raises if the model has changed in a way that its plan does not cover. Returns the fields for the pass's
        header."""
        if (digests := _digests(self.modules)).outline != self.digests.outline:
            self._check_changes(op)
            self._scan()
        if digests.parameters != self.digests.parameters:
            dtensors.check(op, self.model.parameters())
            digests = _digests(self.modules)
        self.digests = digests
        identity = f"{'a copy of ' * self.identity.is_copy}model {self.identity.number}"
        return {"which model is called": identity, "the names of its replicated tensors": self.digest}

    def _check_changes(self, op: str) -> None:
        names = {module: name for name, module in self.model.named_modules()}
        firsts = [unwrapped(next(each.children(), each)) for each in self.layers]
        for module, name in zip(self.needed, self.needed_names, strict=True):
            if module not in names or (module in self.leading and module not in firsts):
                raise ValueError(
                    f"{op}: expected {name} to be the module that parallelize left there, since it splits or gathers "
                    f"the activations, but it was removed, replaced or moved. {_BEFORE}"
                )
        on_shards = [module for module in self.on_shards() if module in names]
        for module in on_shards:
            forward, kind = vars(module).get("forward"), type(module).__name__
            if module in self.tried and forward is not self.tried[module] and not isinstance(forward, Wrapper):
                raise ValueError(
                    f"{op}: expected the forward of {names[module]} that parallelize tried on shards, got one that was "
                    f"set later. {_BEFORE} To compile a module, call its compile()."
                )
            if module not in self.tried and not (isinstance(module, _HARMLESS) or unwrapped(module) is not module):
                raise ValueError(
                    f"{op}: expected the layers to hold the modules that parallelize tried on shards, got a new {kind} "
                    f"as {names[module]}. {_BEFORE}"
                )
        # Outside the layers of a verified model all tensors are whole. In any other model, a plain parameter may meet
        # shards anywhere.
        for module in on_shards if self.scheme.trusted else names:
            for key, parameter in module.named_parameters(recurse=False):
                if parameter.requires_grad and not isinstance(parameter, DTensor):
                    advice = _BEFORE if self.scheme.trusted else "Call tp.parallelize(model, grid, plan={}) again."
                    raise ValueError(
                        f"{op}: expected every parameter that trains to be on the grid, got the new plain "
                        f"{names[module]}.{key}. {advice}".replace(" .", " ")
                    )

    def _tensors(self) -> dict[str, Tensor]:
        found = {name: _compat.tables(module)[kind].get(key) for name, (module, kind, key) in self.replicas.items()}
        return {name: tensor for name, tensor in found.items() if tensor is not None}

    def _state(self) -> Any:
        """A value that changes with each optimizer step, and when a replicated tensor is replaced or written to. None
        if that is unknown."""
        tensors = list(self._tensors().values())
        versions = _compat.versions(tensors)
        comparisons = self.scheme.comparisons  # counting its failures makes the next call refuse unequal replicas too
        return versions and (comparisons.optimizer_steps, comparisons.failures, list(map(id, tensors)), versions)

    def replicas_changed(self) -> bool:
        self.state = self._state()
        return bool(self.replicas) and (self.scheme.debug or self.state is None or self.state != self.compared)

    def confirm(self, op: str, compare_replicas: bool) -> None:
        """Call this once the ranks have agreed on what `check` returned."""
        if self.identity.is_copy:
            self.identity = _Identity(self.scheme.comparisons.next_model())
        if compare_replicas and self.scheme.comparisons.possible():
            replicated.compare(self.scheme, op, self._tensors())
            self.compared = self.state


_HARMLESS = (GridModule, nn.Identity, nn.ModuleList, nn.ModuleDict, nn.Sequential)
