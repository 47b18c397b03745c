"""Adds, loads and deletes adapters on a parallelized model.

PEFT's or Transformers' own method runs on a dense view of the model. The ranks then compare what it has made, and
convert that as `parallelize` would have. If any rank fails, all raise, and the model is left as it was.
"""

from __future__ import annotations

import dataclasses
import inspect
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fusedtp._core.headers import encoded, raise_first
from fusedtp._core.hosts import Hosts
from fusedtp._core.wrappers import Wrapper, wrappers_of
from fusedtp.checkpoint.model_state import gathered, keep_block
from fusedtp.convert import rules as plain
from fusedtp.convert.additions import Addition, Record
from fusedtp.convert.regions import OnOwnTokens
from fusedtp.hf import compat, towers
from fusedtp.hf.adapters import dora, merging, rules, support, tokens
from fusedtp.hf.adapters.data_parallel import DataParallel
from fusedtp.hf.adapters.dense_view import DenseView, Snapshot
from fusedtp.nn.classifier import HeadMode, WholeHead
from fusedtp.nn.embedding import Embedding
from fusedtp.nn.module import GridModule

METHODS = ("add_adapter", "load_adapter", "delete_adapter")
COMBINE = "add_weighted_adapter"
Fill = Callable[[], None]


class ChangeAdapters(Wrapper):
    """Wraps one of `METHODS` of a PEFT model or a Transformers model, or a tuner's `COMBINE`."""

    def __init__(self, module: nn.Module, name: str, record: Record) -> None:
        super().__init__(module, name)
        self.record = record

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        op, record, model = self.name, self.record, self.record.model
        data_parallel = DataParallel(model)
        snapshot, view = Snapshot(model), DenseView(model, record.origins, {p: gathered(p) for p in self._read()})
        earlier, known = {*model.modules(), *model.buffers()}, set(map(id, support.configs_in(model)))
        error, digest = None, 0
        try:
            if record.scheme.comm.name:
                record.structure.check(op)
            call = self._bound(args, kwargs)
            support.check_added(
                op, [each for each in call.arguments.values() if isinstance(each, compat.peft_config())]
            )
            with view:
                try:
                    result = self.__wrapped__(*call.args, **call.kwargs)
                finally:  # a config from a file shows only now, and may be the cause of an error
                    support.check_added(op, [each for each in support.configs_in(model) if id(each) not in known])
            support.check_model(op, model, record.scheme)
            addition, fills = _addition(op, record, earlier), _fills(model, earlier)
            data_parallel.check(op, addition, record.towers)
            digest = _digest(model, view, fills)
        except Exception as caught:
            error = caught
        try:
            _agree(op, [record.scheme.comm.group, *data_parallel.groups], error, digest)
        except Exception:
            snapshot.restore()
            raise
        addition.build()
        addition.apply()
        data_parallel.equalize(addition)
        for fill in fills.values():
            fill()
        for parameter, whole in view.written.items():
            keep_block(parameter, whole, bump_version=True)
        merging.install(model)
        towers.install(record.scheme, record.towers)
        for head in [m for m in _wrapped(addition.new).values() if isinstance(m, WholeHead)]:
            head.transform = "has an adapter around its head"
        data_parallel.shard(addition)
        return result

    def _read(self) -> list[Tensor]:
        """Returns the parameters whose values the method needs: the adapters that it may combine, or the embeddings
        from which a prompt may start."""
        if self.name == COMBINE:
            return [parameter for name, parameter in self.module.named_parameters() if self.module.prefix in name]
        has_prompts = self.name != "delete_adapter" and hasattr(self.module, "prompt_encoder")
        return list(self.module.word_embeddings.parameters()) if has_prompts else []

    def _bound(self, args: Sequence[Any], kwargs: dict[str, Any]) -> inspect.BoundArguments:
        signature = inspect.signature(self.__wrapped__)
        call = signature.bind(*args, **kwargs)
        if call.arguments.get("low_cpu_mem_usage") and self.name == "load_adapter":  # it only saves time
            call.arguments["low_cpu_mem_usage"] = False
        if "torch_device" in signature.parameters and call.arguments.get("torch_device") is None:
            call.arguments["torch_device"] = "cpu"  # or every rank would read the file onto GPU 0
        return call


def _wrapped(new: Sequence[nn.Module]) -> dict[nn.Module, nn.Module]:
    """Maps each new wrapper to the module that it stands around, except the wrappers that only change a weight."""
    found = {m: m.original_module for m in new if isinstance(m, compat.saved_copies())}
    layers = [m for m in new if isinstance(m, compat.lora_layer()) and not isinstance(m, compat.lora_parameter())]
    return found | {layer: layer.get_base_layer() for layer in layers}


def _addition(op: str, record: Record, earlier: set[Any]) -> Addition:
    model, given = record.model, list[plain.Rule]()
    names = {module: name for name, module in model.named_modules()}
    for wrapper, inner in _wrapped(list(names)).items():
        rule = record.origins[inner].rule if inner in record.origins else None
        if isinstance(wrapper, compat.lora_layer()) and isinstance(rule, plain.Column | plain.Row):
            given.append(dataclasses.replace(rule, name=names[wrapper], module=wrapper))
        elif any(part not in earlier for part in wrapper.modules()):
            _check_whole(op, names[wrapper], wrapper, inner)
    wrapped = _wrapped([module for module in names if module not in earlier])
    return Addition(op, record, rules.expand(model, record.scheme, given), earlier, wrapped)


def _check_whole(op: str, name: str, wrapper: Any, inner: Any) -> None:
    """Every rank will run all of this wrapper's new modules, so `inner` must take and return what a dense one does."""
    is_table = isinstance(inner, WholeHead) or (isinstance(inner, Embedding) and inner.target is inner.scheme.whole)
    if isinstance(inner, WholeHead) and inner.mode != HeadMode():
        raise ValueError(
            f"{op}: expected an adapter that leaves {name} as it is, since the model has fused_loss=True or "
            "gather_logits='dtensor'. trainable_token_indices works with both."
        )
    if set(map(type, wrappers_of(inner))) == {OnOwnTokens} and not isinstance(inner, GridModule):
        return  # its tensors look whole to any other code
    if towers.is_split(inner) and (not is_table or getattr(wrapper, "lora_magnitude_vector", None)):
        kind = "modules_to_save" if isinstance(wrapper, compat.saved_copies()) else "this adapter"
        raise ValueError(f"{op}: expected {kind} to leave out {name}, which is split. Add it before parallelize.")


def _is_unset(tensor: Tensor) -> bool:
    """Whether PEFT has derived a new tensor from a stand-in, and no file has given it values since."""
    return not (isinstance(tensor, DTensor) or tensor.is_meta) and bool(tensor.isnan().all())


def _fills(model: nn.Module, earlier: set[Any]) -> dict[str, Fill]:
    """Returns the functions that give start values to the new tensors that start from the model's own weights."""
    found: dict[str, Fill] = {}
    for path, module in model.named_modules():
        if isinstance(module, compat.lora_layer()):
            for name in [name for name, each in module.lora_magnitude_vector.items() if _is_unset(each.weight)]:
                found[f"{path}: {name}"] = partial(dora.reset_magnitude, module, name)
        elif isinstance(module, compat.tokens_layer()) and not module.tied_adapter:
            for index, table in enumerate([module.trainable_tokens_delta, module.trainable_tokens_original]):
                for name in [name for name in table if _is_unset(table[name])]:
                    found[f"{path}: {index}, {name}"] = partial(_copy_rows, module, table, name)
        elif isinstance(module, compat.saved_copies()):
            for name, twin in [(name, twin) for name, twin in module.modules_to_save.items() if twin not in earlier]:
                for key in [key for key, parameter in twin.named_parameters() if _is_unset(parameter)]:
                    found[f"{path}: {name}, {key}"] = partial(_copy_parameter, module.original_module, twin, key)
    return found


def _copy_rows(layer: nn.Module, table: Any, adapter: str) -> None:
    keep_block(table[adapter], tokens.stored_rows(layer, adapter))


def _copy_parameter(original: nn.Module, twin: nn.Module, key: str) -> None:
    keep_block(twin.get_parameter(key), gathered(original.get_parameter(key)))


def _digest(model: nn.Module, view: DenseView, fills: dict[str, Fill]) -> int:
    parameters = [(name, p.shape, p.dtype, p.requires_grad, p in view.written) for name, p in model.named_parameters()]
    return zlib.crc32(repr([parameters, list(fills)]).encode())


def _agree(op: str, groups: Sequence[dist.ProcessGroup], error: Exception | None, digest: int) -> None:
    """Raises on all ranks if one has an error, or if their adapters differ. `groups` together connect all of them."""
    outcomes = {dist.get_rank(): (None if error is None else encoded(op, error), digest)}
    for group in groups:
        outcomes = {rank: each for part in Hosts(group).all_gather(op, outcomes) for rank, each in part.items()}
    if error is not None and len(set(outcomes.values())) == 1:
        raise error
    raise_first({rank: failure for rank, (failure, _) in outcomes.items()}, error)
    if len(set(outcomes.values())) > 1:
        raise ValueError(f"{op}: expected the same adapter on every rank, got parameters that differ in name or shape")
