"""The steps by which Trainer makes its optimizer."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch import nn

from fusedtp.nn.norm import LayerNorm

if TYPE_CHECKING:
    from transformers import Trainer as _Stock
else:
    _Stock = object

_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop")


class OptimizerMixin(_Stock):
    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is None and self.optimizer_cls_and_kwargs is None:
            _check_optimizer(self.args.optim)
        return super().create_optimizer(*args, **kwargs)

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        """Exempts our LayerNorm from weight decay. Trainer recognizes only `nn.LayerNorm`."""
        norms = {name for name, module in model.named_modules() if isinstance(module, LayerNorm)}
        return [name for name in super().get_decay_parameter_names(model) if name.rpartition(".")[0] not in norms]


def _check_optimizer(optim: Any) -> None:
    """Trainer's other optimizers do not work on shards: they factor or quantize their state, or step in backward."""
    if (name := getattr(optim, "value", optim)) not in _OPTIMIZERS:
        raise ValueError(f"Trainer: expected optim to be one of {_OPTIMIZERS}, got {name!r}")
