"""Writes and reads the tensors of a checkpoint with torch.distributed.checkpoint. Importing that takes a second, so
this module is imported only when a save or a load begins."""

from __future__ import annotations

import copyreg
import dataclasses
import enum
import pickle
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan

from fusedtp._core.hosts import Hosts
from fusedtp.checkpoint.files import Records, records_of
from fusedtp.checkpoint.manifest import StoredData

FILE_BYTES = 1 << 30  # torch keeps its host copy of each shard from a GPU until the shard's file is closed


def _by_file(plan: dcp.SavePlan) -> list[dcp.SavePlan]:
    """Divides a rank's plan into plans of at most `FILE_BYTES`. A larger shard gets a plan to itself."""
    files: list[list[Any]] = [[]]
    room = FILE_BYTES
    for item in plan.items:
        shard: Any = item.tensor_data
        size = shard.chunk.sizes.numel() * shard.properties.dtype.itemsize
        if size > room and files[-1]:
            files.append([])
            room = FILE_BYTES
        files[-1].append(item)
        room -= size
    return [dataclasses.replace(plan, items=items) for items in files]


def write(data: Path, tensors: dict[str, Tensor], step: Callable[[Callable[[], Any]], Any]) -> dict[str, Records]:
    """Every rank of the job calls it, and rank 0 gets the files' records. `step` runs an action and shares its failure.

    This takes the steps of `dcp.save` one by one, because that would send plans and exceptions through the GPUs."""
    job = Hosts.of_job()
    planner, writer, first = dcp.DefaultSavePlanner(), dcp.FileSystemWriter(data), job.rank == 0

    def propose() -> dcp.SavePlan:
        planner.set_up_planner(tensors, writer.storage_meta(), first)
        writer.set_up_storage_writer(first)
        return writer.prepare_local_plan(planner.create_local_plan())

    def divide() -> tuple[list[list[dcp.SavePlan]], dcp.Metadata]:
        plans, metadata = planner.create_global_plan(proposals)
        files = list(map(_by_file, plans))
        named = iter(writer.prepare_global_plan([plan for each in files for plan in each]))
        return [[next(named) for _ in each] for each in files], metadata

    def write_own() -> tuple[list[Any], dict[str, Records]]:
        try:
            results = [each for plan in own for each in writer.write_data(planner.finish_plan(plan), planner).wait()]
        except RuntimeError as error:  # torch.save hides a failed write behind its failure to close the archive
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
        lengths: dict[str, list[int]] = {}
        for record in sorted((result.storage_data for result in results), key=lambda record: record.offset):
            lengths.setdefault(record.relative_path, []).append(record.length)
        return results, {name: records_of(data / name, each) for name, each in lengths.items()}

    proposals = job.gather("save", step(propose))
    plans, metadata = step(lambda: divide() if first else ([], None))
    own = job.scatter("save", plans)
    written = job.gather("save", step(write_own))
    step(lambda: writer.finish(metadata, [results for results, _ in written]) if first else None)
    return {name: each for _, records in written for name, each in records.items()}


_DATA_CLASSES = [
    kind
    for module in (dcp.metadata, dcp.filesystem)
    for kind in vars(module).values()
    if isinstance(kind, type) and kind.__module__ == module.__name__
    if dataclasses.is_dataclass(kind) or issubclass(kind, enum.Enum)
]
_LAYOUT_BY_NAME: Any = copyreg.dispatch_table[torch.layout](torch.strided)[0]
_ALLOWED: dict[tuple[str, str], Any] = {
    **{(each.__module__, each.__name__): each for each in (*_DATA_CLASSES, torch.Size, _LAYOUT_BY_NAME)},
    **{("torch", name): value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
}


class _Unpickler(pickle.Unpickler):
    """Accepts only classes that hold plain data: torch's metadata classes, sizes, dtypes and layouts, and paths."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib" and name == "PosixPath":  # its module depends on Python's version
            return PurePosixPath
        if (module, name) not in _ALLOWED:
            raise pickle.UnpicklingError(f"expected only torch's classes for metadata, got {module}.{name}")
        return _ALLOWED[module, name]


def metadata_of(data: StoredData) -> dcp.Metadata:
    """Reads `.metadata` safely, where torch would unpickle it and run any code in it. This also refuses entries that
    are not tensors, because torch would unpickle their data with no restriction."""
    file = data.path / ".metadata"
    data.check(file.name, {0: "the metadata"})
    with file.open("rb") as stream:
        try:
            found = _Unpickler(stream).load()
            for key, item in found.state_dict_metadata.items():
                if type(item) is not dcp.TensorStorageMetadata:
                    raise ValueError(f"expected only tensors, got {type(item).__name__} for {key}")
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise ValueError(f"load: {file} is damaged or was not written by fusedtp.save: {error}") from None
    return found


def check(data: StoredData, metadata: dcp.Metadata, tensors: dict[str, Tensor]) -> None:
    """Verifies the checksums of the records that `read` will need on this rank. `tensors` may be on the meta device."""
    contents: dict[str, dict[int, str]] = {}
    for item in create_default_local_load_plan(tensors, metadata).items:
        record = metadata.storage_data[item.storage_index]
        contents.setdefault(record.relative_path, {})[record.offset] = item.storage_index.fqn
    for name, each in contents.items():
        data.check(name, each)


def read(op: str, data: StoredData, metadata: dcp.Metadata, tensors: dict[str, Tensor]) -> None:
    """Fills this rank's blocks of `tensors` in place, without communication. This takes the steps of `dcp.load` one by
    one, because that would unpickle the metadata again, with no restriction."""
    planner, reader = dcp.DefaultLoadPlanner(), dcp.FileSystemReader(data.path)
    try:
        planner.set_up_planner(tensors, metadata, True)
        reader.set_up_storage_reader(metadata, True)
        reader.read_data(planner.create_local_plan(), planner).wait()
    except Exception as error:  # a damaged record of format 1, which has no checksums, can raise nearly anything
        raise ValueError(f"{op} is damaged, and the model may be partly loaded: {error}") from error
