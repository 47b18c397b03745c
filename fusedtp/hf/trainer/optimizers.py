"""The steps by which Trainer makes its optimizer."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn

from fusedtp import _compat
from fusedtp.nn.norm import LayerNorm

if TYPE_CHECKING:
    from transformers import Trainer as _Stock
else:
    _Stock = object

_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused", "adamw_torch_8bit", "adamw_torch_4bit", "sgd", "adagrad", "rmsprop")

_during_step = contextlib.ExitStack()


class OptimizerMixin(_Stock):
    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is None and self.optimizer_cls_and_kwargs is None:
            _check_optimizer(self.args.optim)
        optimizer = super().create_optimizer(*args, **kwargs)
        if _compat.quantizes_moments(optimizer):
            _compile_apart(optimizer)
        return optimizer

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        """Exempts our LayerNorm from weight decay. Trainer recognizes only `nn.LayerNorm`."""
        norms = {name for name, module in model.named_modules() if isinstance(module, LayerNorm)}
        return [name for name in super().get_decay_parameter_names(model) if name.rpartition(".")[0] not in norms]


def _compile_apart(optimizer: torch.optim.Optimizer) -> None:
    """Gives each rank entries of its own in the compiler's cache on disk, during a step. torchao compiles its step, and
    that cache tells DTensors apart by their whole shapes, so a rank would get the code for another rank's shard."""
    config: Any = torch.compiler.config
    tag = f"{config.cache_key_tag} rank {dist.get_rank()}"
    optimizer.register_step_pre_hook(lambda *_: _during_step.enter_context(config.patch(cache_key_tag=tag)))
    optimizer.register_step_post_hook(lambda *_: _during_step.close())


def _check_optimizer(optim: Any) -> None:
    """Trainer's other optimizers do not work on shards. They factor their state, step in backward or need plain
    tensors."""
    if (name := getattr(optim, "value", optim)) not in _OPTIMIZERS:
        raise ValueError(f"Trainer: expected optim to be one of {_OPTIMIZERS}, got {name!r}")
