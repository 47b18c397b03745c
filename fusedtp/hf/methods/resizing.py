"""Runs Transformers' own `resize_token_embeddings` on dense copies of the embeddings and the head."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fusedtp import _compat
from fusedtp._core.buckets import fsdp_unit
from fusedtp._core.headers import agree
from fusedtp._core.schemes import Scheme
from fusedtp._core.wrappers import Wrapper
from fusedtp.checkpoint.model_state import gathered
from fusedtp.convert import old_optimizers
from fusedtp.nn.dense import with_hooks_of
from fusedtp.nn.embedding import Embedding
from fusedtp.nn.linear import ColumnLinear

OP = "resize_token_embeddings"


class Resize(Wrapper):
    """Wraps `resize_token_embeddings`. `root` is the parallelized module around `model`, and may hold tied layers."""

    def __init__(self, model: nn.Module, root: nn.Module, scheme: Scheme) -> None:
        super().__init__(model, OP)
        self.root, self.scheme = root, scheme

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        head, root = self.module.get_output_embeddings(), self.root
        resizable = [m for m in self.module.modules() if m is head or isinstance(m, Embedding | nn.Embedding)]
        parameters = dict.fromkeys(p for m in resizable for p in _own(m).values() if isinstance(p, DTensor))

        def describe() -> tuple[dict[str, Any], list[int]]:
            sharded = any(isinstance(module, fsdp_unit()) for module in root.modules())
            if sharded or any(p.device_mesh != self.scheme.mesh for p in parameters):
                raise ValueError(
                    f"{OP}: expected tables on the grid alone, got a sharded model. Resize before fully_shard, "
                    "or pass new_num_tokens to fusedtp.from_pretrained."
                )
            return {"the arguments": [*args, *sorted(kwargs.items())]}, []

        agree(self.scheme.comm.group, OP, describe)
        wholes: dict[Any, nn.Parameter] = {p: nn.Parameter(gathered(p), p.requires_grad) for p in parameters}
        layers = {
            path: module
            for path, module in root.named_modules(remove_duplicate=False)
            if any(parameter in wholes for parameter in _own(module).values())
        }
        copies = {layer: _dense_copy(layer, wholes) for layer in layers.values()}
        for path, layer in layers.items():
            root.set_submodule(path, copies[layer])
        try:
            self.__wrapped__(*args, **kwargs)
            resized = {layer: root.get_submodule(path) for path, layer in layers.items()}
        finally:
            for path, layer in layers.items():
                root.set_submodule(path, layer)
        self._shard_results(resized, {whole: old for old, whole in wholes.items() if whole.shape == old.shape})
        kept = {parameter for layer in resized for parameter in _own(layer).values()}
        replaced = [old for old in wholes if old not in kept]
        for old in replaced:
            old.grad = None
        old_optimizers.watch(replaced, OP)
        return self.module.get_input_embeddings()

    def _shard_results(self, resized: Mapping[nn.Module, nn.Module], successors: dict[Tensor, Tensor]) -> None:
        """Gives each layer, which keeps its hooks, the shards of its resized copy. The new rows are those of rank 0.
        `successors` maps whole parameters to sharded ones, and starts with those whose shape has not changed."""
        for layer, dense in resized.items():
            for name, old in _own(layer).items():
                if (new := getattr(dense, name)) not in successors and isinstance(old, DTensor):
                    shards = self.scheme.distribute(OP, name, new, self.scheme.sharding_of(old))
                    successors[new] = with_hooks_of(old, shards)
                setattr(layer, name, successors.get(new, new))
            if isinstance(dense, nn.Embedding):
                vars(layer).update(num_embeddings=len(dense.weight), padding_idx=dense.padding_idx)
            elif isinstance(dense, nn.Linear):
                vars(layer).update(out_features=len(dense.weight))


def _own(module: nn.Module) -> dict[str, nn.Parameter]:
    return dict(module.named_parameters(recurse=False, remove_duplicate=False))


def _dense_copy(layer: nn.Module, wholes: Mapping[Tensor, nn.Parameter]) -> nn.Module:
    dense: nn.Module
    if isinstance(layer, Embedding):
        dense = nn.Embedding(layer.num_embeddings, layer.embedding_dim, layer.padding_idx, device="meta")
    elif isinstance(layer, ColumnLinear):
        dense = nn.Linear(layer.in_features, layer.out_features, device="meta")
    else:
        dense = copy.copy(layer)
    _compat.parameter_table(dense, {name: wholes.get(p, p) for name, p in _compat.parameter_table(layer).items()})
    return dense
