"""Lets PEFT's own code add, load or delete an adapter, by showing it a dense model that takes no memory.

For the time of the view, each of our layers has its dense class again, and our hooks and wrappers are out of sight.
Each DTensor has given way to a *stand-in*: a plain parameter of its shape whose elements are all one NaN. PEFT's code
thus communicates with no other rank, so an error on one rank leaves none waiting. What it derives from a weight is NaN.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fusedtp import _compat
from fusedtp._core.buckets import fsdp_unit
from fusedtp.convert.additions import Origin


class Snapshot:
    """Remembers the attributes of a model's modules and what their containers hold, but no tensor's values."""

    def __init__(self, model: nn.Module) -> None:
        self.attributes = {module: dict(vars(module)) for module in model.modules()}
        values = [value for each in self.attributes.values() for value in each.values()]
        self.contents = [(value, copy.copy(value)) for value in values if isinstance(value, dict | list | set)]
        self.trains = {parameter: parameter.requires_grad for parameter in model.parameters()}

    def restore(self) -> None:
        for container, content in [*self.contents, *((vars(m), each) for m, each in self.attributes.items())]:
            container.clear()
            container.extend(content) if isinstance(container, list) else container.update(content)
        for parameter, trains in self.trains.items():
            parameter.requires_grad_(trains)


def _is_ours(value: Any) -> bool:
    """Whether a hook or an attribute comes from fusedtp or from `fully_shard`."""
    value = _compat.wrapped_hook(value) or value
    return str(getattr(value, "__module__", "")).startswith(("fusedtp.", "torch.distributed.fsdp"))


def _foreign_hooks(module: nn.Module) -> dict[str, Any]:
    """Returns copies of the module's tables of hooks, without ours."""
    tables = {name: table for name, table in _compat.hook_state(module).items() if isinstance(table, dict)}
    return {name: type(t)({key: hook for key, hook in t.items() if not _is_ours(hook)}) for name, t in tables.items()}


class DenseView:
    """A context. Afterwards, `written` has the whole values that were loaded for the model's DTensors.

    The DTensors in `wholes` show those values in place of NaN."""

    def __init__(self, model: nn.Module, origins: Mapping[nn.Module, Origin], wholes: Mapping[Tensor, Tensor]) -> None:
        self.model, self.origins, self.wholes = model, origins, wholes
        self.written: dict[Tensor, Tensor] = {}
        self.stand_ins: dict[Tensor, nn.Parameter] = {}
        self.unwritten: set[Tensor] = set()  # the stand-ins into which nothing was loaded
        # For each module: its class, the attributes that are out of sight, and its parameters.
        self.hidden: dict[nn.Module, tuple[type, dict[str, Any], dict[str, Any]]] = {}

    def __enter__(self) -> DenseView:
        def make_room(module: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
            self._make_room(module, state, prefix)

        for module in list(self.model.modules()):
            attributes, table, origin = vars(module), _compat.parameter_table(module), self.origins.get(module)
            hidden = {
                name: attributes.pop(name)
                for name, value in list(attributes.items())
                if (origin and name not in origin.attributes) or (callable(value) and _is_ours(value))
            }
            hidden |= _compat.hook_state(module)
            attributes.update(_foreign_hooks(module))
            self.hidden[module] = type(module), hidden, dict(table)
            table.update({name: self._stand_in(p) for name, p in table.items() if isinstance(p, DTensor)})
            if table:  # a function, since a copy for `modules_to_save` would copy a bound method's object
                module.register_load_state_dict_pre_hook(make_room)
            if origin and not isinstance(module, fsdp_unit()):
                module.__class__ = origin.kind
        return self

    def _stand_in(self, parameter: Tensor) -> nn.Parameter:
        if parameter not in self.stand_ins:
            value = torch.nan if parameter.is_floating_point() else 0
            one = torch.full((), value, dtype=parameter.dtype, device=parameter.device)
            shown = self.wholes.get(parameter, one.expand(parameter.shape))
            self.stand_ins[parameter] = nn.Parameter(shown, parameter.requires_grad)
            self.unwritten.add(self.stand_ins[parameter])
        return self.stand_ins[parameter]

    def __exit__(self, *error: Any) -> None:
        for module in [module for module in self.model.modules() if module not in self.hidden]:
            vars(module).update(_foreign_hooks(module))  # a copy of a module has `make_room` too
        for module, (kind, hidden, before) in self.hidden.items():
            module.__class__, table = kind, _compat.parameter_table(module)
            attributes = vars(module) | hidden
            vars(module).clear()
            vars(module).update(hidden | attributes)  # the guard of dtensors.py must stay in front of the parameters
            for name, parameter in before.items():
                if isinstance(parameter, DTensor) and name in table:
                    if table[name] not in self.unwritten:
                        self.written[parameter] = table[name].detach()
                    parameter.requires_grad_(table[name].requires_grad)
                    table[name] = parameter

    def _make_room(self, module: nn.Module, state: Mapping[str, Any], prefix: str) -> None:
        """Gives memory to the stand-ins into which `load_state_dict` is about to copy."""
        for name, parameter in module.named_parameters(recurse=False):
            if prefix + name in state and parameter in self.unwritten:
                parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
                self.unwritten.remove(parameter)
