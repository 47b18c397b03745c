"""Puts the new adapters of a model under `fully_shard`, if the model is. A unit cannot take more parameters, so each
new module becomes a unit of its own, with the mesh and the policies of the model's."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from fusedtp import _compat
from fusedtp._core.buckets import fsdp_unit
from fusedtp.checkpoint.model_state import reshard
from fusedtp.convert.additions import Addition

_EARLIER = (
    "Add this adapter before fully_shard. fusedtp.from_pretrained does so if you give it several, as in "
    "peft_config={'default': config, 'ref': config} for TRL."
)


class DataParallel:
    """Making one has the model's units show their shards as the parameters."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        units = [module for module in model.modules() if isinstance(module, fsdp_unit())]
        reshard(model)
        self.options: Any = next(filter(None, map(_compat.fully_shard_options, units)), None)
        self.groups: list[dist.ProcessGroup] = self.options["mesh"].get_all_groups() if self.options else []

    def check(self, op: str, addition: Addition, towers: list[nn.Module]) -> None:
        """Refuses new parameters that cannot be in a unit of their own. A unit has only shards outside its call, and
        all grids must call it alike, which they do not for an encoder of images if only some batches have images."""
        if not self.options:
            return
        optional = {part for tower in towers for part in tower.modules()}.intersection(addition.new)
        for name, module in self.model.named_modules():
            if module in optional:
                raise ValueError(
                    f"{op}: under fully_shard, expected an adapter that leaves the encoders beside the decoder alone, "
                    f"got one on {name}. {_EARLIER}"
                )
        unfit = [item.name for item in addition.replicated if isinstance(item.owner, nn.ParameterDict)]
        new = set(addition.new)
        unfit += [rule.name for rule in addition.rules if any(part in new for part, _ in rule.readers())]
        if unfit:
            raise ValueError(
                f"{op}: under fully_shard, expected no trainable tokens, no LoRA on an embedding or on experts and "
                f"other bare parameters, and DoRA only on linears that are split, got {unfit[0]}. {_EARLIER}"
            )

    @torch.no_grad()
    def equalize(self, addition: Addition) -> None:
        """Gives the new parameters of every grid the values that they have on the first."""
        for parameter in addition.successors.values():
            for group in () if parameter.is_meta else self.groups:
                if (block := _compat.unwrap([parameter])[0][0]).numel():
                    dist.broadcast(block, group=group, group_src=0)

    def shard(self, addition: Addition) -> None:
        if not self.options:
            return
        from torch.distributed.fsdp import fully_shard

        policy = dataclasses.replace(self.options["mp_policy"], output_dtype=None, cast_forward_inputs=True)
        new = set(addition.successors.values())

        def visit(module: nn.Module) -> None:
            """Shards the outermost modules that are called and have only new parameters."""
            own = set(module.parameters())
            if own and own <= new and not isinstance(module, nn.ModuleDict):
                fully_shard(module, **self.options | {"mp_policy": policy}, reshard_after_forward=True)
            elif not own.isdisjoint(new):
                for child in module.children():
                    visit(child)

        visit(self.model)
