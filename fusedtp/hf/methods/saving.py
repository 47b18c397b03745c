"""Makes `save_pretrained` work on a parallelized model. Rank 0 of the job runs the library's own method on deferred
tensors, and so holds one file's weights at a time. The other ranks send it their shards whenever it asks."""

from __future__ import annotations

import functools
import inspect
import os
import threading
import warnings
import zlib
from collections.abc import Callable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate

from fusedtp import _compat
from fusedtp._core.comparisons import settle_all
from fusedtp._core.headers import name_ranks
from fusedtp._core.hosts import Hosts
from fusedtp._core.wrappers import Wrapper
from fusedtp.checkpoint.collecting import Collector
from fusedtp.checkpoint.deferred import deferred
from fusedtp.checkpoint.export import write_export
from fusedtp.checkpoint.model_state import check_has_values, own_state

OP = "save_pretrained"
MAX_SHARD_SIZE = "5GB"  # with Transformers' default of 50GB, rank 0 would hold all of most models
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
        if "max_shard_size" in self.names:  # PEFT writes an adapter in one file
            options.setdefault("max_shard_size", MAX_SHARD_SIZE)
        state = own_state(self.module) if options.get("state_dict") is None else options["state_dict"]

        def write(whole: Mapping[str, Any] | None) -> None:
            # The library's method also uploads, and a failed upload would discard the staged files. So an export
            # that is to be uploaded is first written without the upload.
            upload = {"repo_id": Path(save_directory).name} | options
            for each in [options | {"push_to_hub": False}, upload] if options.get("push_to_hub") else [options]:
                write_export(save_directory, self.__wrapped__, **each | {"state_dict": whole and dict(whole)})

        if _distinct(state):
            write_whole(OP, state, save_directory, write, options)
        elif Hosts.of_job().rank == 0 and options.get("is_main_process", True) and not os.path.isfile(save_directory):
            write(options.get("state_dict"))
        else:
            self.__wrapped__(save_directory, *args, **kwargs)


def write_whole(
    op: str,
    state: Mapping[str, Any],
    folder: Any,
    write: Callable[[dict[str, Any]], None],
    options: Mapping[str, Any],
) -> None:
    """Every rank calls this, and rank 0 calls `write` with a copy of `state` that has whole tensors. Each is collected
    only when `write` reads it. `options` are those of `save_pretrained`."""
    found = _distinct(state)
    if not _will_write(op, found, options):
        return
    job, tensors = Hosts.of_job(), [_summed(tensor) for tensor, _ in found]
    collector = job.on_all(op, lambda: Collector(tensors))
    if job.rank:
        # The wait is on the host, so no collective is pending on a GPU while rank 0 writes a file.
        while (number := job.on_first(op, lambda: None, WRITE_TIMEOUT)) is not None:
            collector.collect(number)
        return
    finished = False
    latest: list[Tensor] = []  # a conversion may read one tensor for several keys in a row

    def fetch(number: int) -> Tensor:
        if finished:
            raise RuntimeError(f"{op}: expected {found[number][1][0]} to be read during the save, got a later read")
        latest.clear()
        latest.append(torch.empty(tensors[number].shape, dtype=tensors[number].dtype, device="cpu"))
        collector.collect(job.on_first(op, lambda: number, WRITE_TIMEOUT), latest[0])
        return latest[0]

    def write_all() -> None:
        if os.path.isfile(folder):  # Transformers would only log this error
            raise FileExistsError("a file is in the way")
        whole = dict(state)
        for number, (tensor, keys) in enumerate(found):
            whole.update(dict.fromkeys(keys, deferred(tensor, functools.partial(fetch, number))))
        write(whole)

    try:
        job.on_first(op, lambda: _naming(op, folder, write_all), WRITE_TIMEOUT)  # ends the other ranks' loop
    finally:
        finished = True
        latest.clear()


def _summed(tensor: DTensor) -> DTensor:
    """A parameter is never partial, but a tensor in the caller's `state_dict` may be."""
    placements = tuple(Replicate() if each.is_partial() else each for each in tensor.placements)
    return tensor if placements == tensor.placements else tensor.redistribute(placements=placements)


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
        if options.get("distributed_checkpoint"):
            raise ValueError(f"{op}: expected distributed_checkpoint=False. fusedtp.save writes a sharded checkpoint.")
        listed = repr([(keys, tensor.shape, tensor.dtype) for tensor, keys in tensors]).encode()
        shared = {"the number of tensors": len(tensors), "the checksum of their keys and shapes": zlib.crc32(listed)}
        return shared, [int(options.get("is_main_process", True))]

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
