"""Runs PEFT's own code for merging adapters on one all-gathered layer at a time. All ranks thus compute the same
values and raise the same errors."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fusedtp._core.buckets import fsdp_unit
from fusedtp._core.wrappers import Wrapper, replaced
from fusedtp.checkpoint.model_state import gathered, keep_block
from fusedtp.hf import compat
from fusedtp.hf.adapters import parameters
from fusedtp.nn.linear import ColumnLinear


def install(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if isinstance(module, compat.tuner()):
            Unload(module, model)
        elif isinstance(module, compat.tuner_layer()):
            Merge(module, "merge", model, path)
            Merge(module, "unmerge", model, path)


class Merge(Wrapper):
    """Wraps `merge` or `unmerge` of the adapted layer at `path` in `root`. PEFT also calls `unmerge` inside a forward
    pass with disabled adapters, so autograd must not notice that the parameters change."""

    def __init__(self, layer: nn.Module, name: str, root: nn.Module, path: str) -> None:
        super().__init__(layer, name)
        self.root, self.path = root, path

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # The units of `fully_shard` around the layer and inside it may hold its parameters.
        root: Any = self.root
        above = itertools.accumulate(self.path.split("."), lambda m, part: getattr(m, part, None), initial=root)
        for unit in [module for module in (*above, *self.module.modules()) if isinstance(module, fsdp_unit())]:
            if self.module.disable_adapters:
                raise RuntimeError(
                    f"{self.name}: under fully_shard, expected enabled adapters, got disabled ones. Call "
                    "unmerge_adapter() before disable_adapter()."
                )
            unit.reshard()  # a change to the unit's all-gathered copies would be lost
        if isinstance(self.module, compat.lora_parameter()):  # a layer's experts are too large to gather
            return parameters.merge_block(self.name, self.module, lambda: self.__wrapped__(*args, **kwargs))
        wholes: dict[Tensor, nn.Parameter] = {}
        with contextlib.ExitStack() as afterwards:  # also after an error: the adapters before a broken one stay merged
            if isinstance(base := self.module.get_base_layer(), ColumnLinear):
                afterwards.callback(base.scheme.current.projected.pop, base, None)  # made with the old weights
            for owner in self.module.modules():
                for name, parameter in owner.named_parameters(recurse=False, remove_duplicate=False):
                    # A Parameter among the attributes is the whole tensor of a merge that has called this one.
                    if isinstance(parameter, DTensor) and not isinstance(vars(owner).get(name), nn.Parameter):
                        if parameter not in wholes:
                            wholes[parameter] = nn.Parameter(gathered(parameter), False)
                            afterwards.callback(keep_block, parameter, wholes[parameter])
                        afterwards.enter_context(replaced(owner, name, wholes[parameter]))
            return self.__wrapped__(*args, **kwargs)


class Unload(Wrapper):
    """Wraps `merge_and_unload`, and notes in the config if merging has untied the head from the embedding. PEFT's own
    test compares the weights' addresses, and a DTensor has none."""

    def __init__(self, tuner: nn.Module, root: nn.Module) -> None:
        super().__init__(tuner, "merge_and_unload")
        self.root = root

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.__wrapped__(*args, **kwargs)
        if isinstance(self.root, fsdp_unit()) and not isinstance(model, fsdp_unit()):
            _InsideUnit(model, self.root)
        if getattr(getattr(model, "config", None), "tie_word_embeddings", False) and hasattr(model, "tie_weights"):
            head = getattr(model.get_output_embeddings(), "weight", None)
            if head is not None and head is not getattr(model.get_input_embeddings(), "weight", head):
                model.config.tie_word_embeddings = False
        return model


class _InsideUnit(Wrapper):
    """Runs the merged model's `forward` inside the hooks of the PeftModel that it came from. That is the `fully_shard`
    unit which still holds its embedding and its head."""

    def __init__(self, model: nn.Module, unit: Any) -> None:
        from torch.distributed.fsdp import register_fsdp_forward_method

        super().__init__(model)
        self.unit, unit.merged_forward = unit, self.__wrapped__
        register_fsdp_forward_method(unit, "merged_forward")
        unit.set_reshard_after_forward(True, recurse=False)  # the merged model has no method that would reshard it

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.unit.merged_forward(*args, **kwargs)
