"""Makes `save_pretrained` work on a parallelized model. Rank 0 of the job collects the whole tensors in host memory and
runs the library's own method. The other ranks hold one whole tensor at a time."""

from __future__ import annotations

import inspect
import os
import threading
import warnings
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from fusedtp import _compat
from fusedtp._core.comparisons import settle_all
from fusedtp._core.headers import name_ranks
from fusedtp._core.hosts import Hosts
from fusedtp._core.wrappers import Wrapper
from fusedtp.checkpoint.export import write_export
from fusedtp.checkpoint.model_state import check_has_values, own_state
from fusedtp.hf import compat

OP = "save_pretrained"
PATIENCE_SECONDS = 30
WRITE_TIMEOUT = timedelta(hours=6)  # a large model on a slow disk takes longer than NCCL's 10 minutes
_ALL_RANKS = (
    "rank 0 is waiting for the other ranks, which hold parts of the weights. Call it on every rank, and not "
    "under `if rank == 0`."
)


class Save(Wrapper):
    """Wraps `save_pretrained`. The arguments' names come from the base class `kind`, as a subclass may take `*args`."""

    def __init__(self, model: Any, kind: Any) -> None:
        super().__init__(model, OP)
        self.names = list(inspect.signature(kind.save_pretrained).parameters)[2:]

    def __call__(self, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        options = dict(zip(self.names, args, strict=False)) | kwargs
        state = own_state(self.module) if options.get("state_dict") is None else options["state_dict"]

        def write(whole: Mapping[str, Any] | None) -> None:
            # The library's method also uploads, and a failed upload would discard the staged files. So an export
            # that is to be uploaded is first written without the upload.
            upload = {"repo_id": Path(save_directory).name} | options
            for each in [options | {"push_to_hub": False}, upload] if options.get("push_to_hub") else [options]:
                write_export(save_directory, self.__wrapped__, **each | {"state_dict": whole and dict(whole)})

        if _distinct(state):
            write_whole(OP, self.module, state, save_directory, write, options)
        elif Hosts.of_job().rank == 0 and options.get("is_main_process", True) and not os.path.isfile(save_directory):
            write(options.get("state_dict"))
        else:
            self.__wrapped__(save_directory, *args, **kwargs)


def write_whole(
    op: str,
    model: Any,
    state: Mapping[str, Any],
    folder: Any,
    write: Callable[[dict[str, Any]], None],
    options: Mapping[str, Any],
) -> None:
    """Every rank calls this, and rank 0 calls `write` with a copy of `state` that has whole tensors. Tensors that
    `save_pretrained(**options)` will not write are not gathered, and are on the meta device in that copy."""
    tensors, collected = _distinct(state), dict(state)
    if not _will_write(op, tensors, options):
        return

    def prepare() -> list[int]:
        if os.path.isfile(folder):  # Transformers would only log this error
            raise FileExistsError("a file is in the way")
        for tensor, keys in tensors:
            collected.update(dict.fromkeys(keys, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")))
        return _needed(model, collected, [keys[0] for _, keys in tensors], options)

    job, failures = Hosts.of_job(), list[Exception]()
    for index in job.on_first(op, lambda: _naming(op, folder, prepare), WRITE_TIMEOUT):
        tensor, keys = tensors[index]
        whole = tensor.detach().full_tensor()
        if job.rank == 0 and not failures:
            try:
                collected.update(dict.fromkeys(keys, whole.to("cpu", copy=True).contiguous()))
            except (RuntimeError, MemoryError) as error:  # raised later, because the others wait in the next all-gather
                failures.append(error)
        del whole

    def finish() -> None:
        if failures:
            raise failures[0]
        write(collected)

    job.on_first(op, lambda: _naming(op, folder, finish), WRITE_TIMEOUT)


def _needed(model: Any, state: Mapping[str, Any], keys: list[str], options: Mapping[str, Any]) -> list[int]:
    """Returns the indices of the `keys` that will be written. For a model with adapters, those are only a few."""
    with warnings.catch_warnings(action="ignore"):  # the save itself will give the same warnings
        saved = compat.adapter_tensors(model, dict(state), options)
    given = {id(value) for value in state.values()}
    if saved is None or any(each.is_meta and id(each) not in given for each in saved):  # PEFT derived a new tensor
        return list(range(len(keys)))
    wanted = set(map(id, saved))
    return [index for index, key in enumerate(keys) if id(state[key]) in wanted]


def _distinct(state: Mapping[str, Any]) -> list[tuple[DTensor, list[str]]]:
    """Lists each DTensor with its keys. In a state dict, tied tensors are separate objects, so they are recognized by
    their storage. That works also on a rank whose shard is empty."""
    found: dict[Any, tuple[DTensor, list[str]]] = {}
    for key, value in state.items():
        if isinstance(value, DTensor):
            local: Tensor = _compat.unwrap([value])[0][0]
            found.setdefault((local.untyped_storage(), local.storage_offset(), value.shape), (value, []))[1].append(key)
    return list(found.values())


def _will_write(op: str, tensors: list[tuple[DTensor, list[str]]], options: Mapping[str, Any]) -> bool:
    """Checks the call on all ranks. Returns False if every rank passed `is_main_process=False`."""

    def describe() -> tuple[dict[str, Any], list[int]]:
        settle_all()
        check_has_values(op, {keys[0]: tensor for tensor, keys in tensors})
        if options.get("path_initial_model_for_weight_conversion") is not None:
            raise ValueError(
                f"{op}: expected path_initial_model_for_weight_conversion=None, since it loads an adapter into the "
                "model. Save without it, and convert the adapter on the dense model."
            )
        return {"the number of tensors": len(tensors)}, [int(options.get("is_main_process", True))]

    job = Hosts.of_job()
    # This only warns, because the other ranks may just be late.
    reminder = threading.Timer(PATIENCE_SECONDS, warnings.warn, [f"{op}: {_ALL_RANKS}"])
    if job.rank == 0:
        reminder.start()
    try:
        mains = [rank for rank, (main,) in enumerate(job.agree(op, describe)) if main]
    finally:
        reminder.cancel()
    if mains and mains[0] != 0:
        raise ValueError(f"{op}: expected is_main_process=True on rank 0, which writes, got it on {name_ranks(mains)}")
    return bool(mains)


def _naming(op: str, folder: Any, action: Callable[[], Any]) -> Any:
    """Runs `action`, and adds the operation and the folder to its error."""
    try:
        return action()
    except Exception as error:
        kind = next((kind for kind in (OSError, ValueError, TypeError) if isinstance(error, kind)), RuntimeError)
        raise kind(f"{op}: rank 0 could not write {folder}: {type(error).__name__}: {error}") from error
