"""The tensors that a trainer saves."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from fusedtp.checkpoint.full import own_state


def reshard(model: nn.Module) -> None:
    """After a forward pass with no backward, fully_shard's outermost unit shows gathered copies as its parameters."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def _changing(model: Any, also: Iterable[Tensor]) -> dict[str, Any]:
    """The state, less the frozen parameters under PEFT's adapters."""
    reshard(model)
    state, adapters, kept = own_state(model), set(getattr(model, "peft_config", ())), set(also)
    return {
        key: value
        for key, value in state.items()
        if not (adapters and isinstance(value, nn.Parameter))
        or value.requires_grad
        or value in kept
        or adapters.intersection(key.split("."))
    }


class Trained(nn.Module):
    """Shows `fusedtp.save` and `fusedtp.load` only what training may change."""

    def __init__(self, model: nn.Module, optimizer: Any) -> None:
        super().__init__()
        held = [p for group in optimizer.param_groups for p in group["params"]] if optimizer else []
        self.state, self.find = _changing(model, held), model.get_submodule

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return dict(self.state)

    def get_submodule(self, target: str) -> nn.Module:
        return self.find(target)
