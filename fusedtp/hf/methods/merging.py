"""PEFT's own merging, on one whole layer at a time. All ranks then find the same values, and the same errors."""

from __future__ import annotations

import itertools
from typing import Any

from torch import nn
from torch.distributed.tensor import DTensor

from fusedtp._core.buckets import fsdp_unit
from fusedtp._core.wrappers import Wrapper
from fusedtp.hf.methods.whole_tensors import gathered, keep_block
from fusedtp.nn.linear import ColumnLinear


class Merge(Wrapper):
    """An adapted layer's `merge` or `unmerge`. PEFT also calls the latter in the forward pass, if it is disabled."""

    def __init__(self, layer: nn.Module, name: str, root: nn.Module, path: str) -> None:
        super().__init__(layer, name)
        self.root, self.path = root, path

    def _units(self) -> list[Any]:
        """Those of `fully_shard` that may hold its parameters."""
        root: Any = self.root
        above = itertools.accumulate(self.path.split("."), lambda m, part: getattr(m, part, None), initial=root)
        return [module for module in (*above, *self.module.modules()) if isinstance(module, fsdp_unit())]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for unit in self._units():
            if self.module.disable_adapters:
                raise RuntimeError(
                    f"{self.name}: under fully_shard, expected enabled adapters, got disabled ones. Call "
                    "unmerge_adapter() before disable_adapter()."
                )
            unit.reshard()  # a change to its gathered parameters would be lost
        slots = [
            (vars(owner), name, vars(owner).get(name), parameter)
            for owner in self.module.modules()
            for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False)
            # A Parameter there is the whole tensor of a merge that is running around this one.
            if isinstance(parameter, DTensor) and not isinstance(vars(owner).get(name), nn.Parameter)
        ]
        wholes = {parameter: nn.Parameter(gathered(parameter), False) for *_, parameter in slots}
        for attributes, name, _, parameter in slots:
            attributes[name] = wholes[parameter]
        try:
            return self.__wrapped__(*args, **kwargs)
        finally:  # of several adapters, those before a broken one stay merged
            for attributes, name, before, parameter in slots:
                keep_block(parameter, wholes[parameter])
                attributes.pop(name, None)
                attributes.update({} if before is None else {name: before})
            if isinstance(base := self.module.get_base_layer(), ColumnLinear):
                base.scheme.current.projected.pop(base, None)


class Unload(Wrapper):
    """PEFT tells whether merging has untied the head by the weights' addresses, and a DTensor has none."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.__wrapped__(*args, **kwargs)
        if getattr(getattr(model, "config", None), "tie_word_embeddings", False) and hasattr(model, "tie_weights"):
            head = getattr(model.get_output_embeddings(), "weight", None)
            if head is not None and head is not getattr(model.get_input_embeddings(), "weight", head):
                model.config.tie_word_embeddings = False
        return model
