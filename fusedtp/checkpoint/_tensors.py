"""The tensors of a checkpoint, on torch.distributed.checkpoint. Importing that takes a second, so `import fusedtp`
leaves this module out."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan

from fusedtp._core.hosts import Hosts
from fusedtp.checkpoint import _metadata
from fusedtp.checkpoint._folder import Records, Stored, records_of


def write(data: Path, tensors: dict[str, Tensor], step: Callable[[Callable[[], Any]], Any]) -> dict[str, Records]:
    """Every rank of the job calls it, and the first gets the files' records. `step` runs an action on all ranks.

    These are the steps of `dcp.save`, which would send the plans and any exception through the GPUs."""
    job = Hosts.of_job()
    planner, writer, first = dcp.DefaultSavePlanner(), dcp.FileSystemWriter(data), job.rank == 0

    def propose() -> dcp.SavePlan:
        planner.set_up_planner(tensors, writer.storage_meta(), first)
        writer.set_up_storage_writer(first)
        return writer.prepare_local_plan(planner.create_local_plan())

    def divide() -> tuple[list[dcp.SavePlan], Any]:
        plans, metadata = planner.create_global_plan(proposals)
        return writer.prepare_global_plan(plans), metadata

    def write_own() -> tuple[list[Any], dict[str, Records]]:
        try:
            results = writer.write_data(planner.finish_plan(plan), planner).wait()
        except RuntimeError as error:  # torch.save hides a failed write behind its failure to close the archive
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
        lengths: dict[str, list[int]] = {}
        for place in sorted((result.storage_data for result in results), key=lambda place: place.offset):
            lengths.setdefault(place.relative_path, []).append(place.length)
        return results, {name: records_of(data / name, each) for name, each in lengths.items()}

    proposals = job.gather("save", step(propose))
    plans, metadata = step(lambda: divide() if first else ([], None))
    plan = job.scatter("save", plans)
    written = job.gather("save", step(write_own))
    step(lambda: writer.finish(metadata, [results for results, _ in written]) if first else None)
    return {name: each for _, records in written for name, each in records.items()}


def metadata_of(stored: Stored) -> Any:
    stored.check(".metadata", {0: "the metadata"})
    return _metadata.read(stored.data / ".metadata")


def check(stored: Stored, metadata: Any, tensors: dict[str, Tensor]) -> None:
    """Checks the records that `read` would take this rank's blocks from. The tensors may be on the meta device."""
    contents: dict[str, dict[int, str]] = {}
    for item in create_default_local_load_plan(tensors, metadata).items:
        place = metadata.storage_data[item.storage_index]
        contents.setdefault(place.relative_path, {})[place.offset] = item.storage_index.fqn
    for name, each in contents.items():
        stored.check(name, each)


class _Reader(dcp.FileSystemReader):
    """Hands torch the metadata that was read safely, so that torch does not unpickle the file again."""

    def __init__(self, data: Path, metadata: Any) -> None:
        super().__init__(data)
        self.checked = metadata

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        return self.checked


def read(op: str, stored: Stored, metadata: Any, tensors: dict[str, Tensor]) -> None:
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            dcp.load(tensors, storage_reader=_Reader(stored.data, metadata), no_dist=True)
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        if not isinstance(cause, Exception):  # Ctrl-C
            raise cause from None
        raise ValueError(f"{op} is damaged, and the model may be partly loaded: {cause}") from cause
