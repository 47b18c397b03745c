"""The tensors of a checkpoint, on torch.distributed.checkpoint. Importing that takes a second, so `import fusedtp`
leaves this module out."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan

from fusedtp.checkpoint import ranks
from fusedtp.checkpoint._folder import Records, Stored, records_of


class _Writer(dcp.FileSystemWriter):
    """Keeps the places of this rank's records."""

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            written = super().write_data(plan, planner)
        except RuntimeError as error:  # torch.save hides a failed write behind its failure to close the archive
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise
        self.places = sorted((result.storage_data for result in written.wait()), key=lambda place: place.offset)
        return written


def write(data: Path, tensors: dict[str, Tensor]) -> dict[str, Records]:
    """Every rank of the job calls it, and gets the records of its own files. Only a rank that failed raises."""
    writer = _Writer(data)
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # that there is one process
            dcp.save(tensors, storage_writer=writer)
    except dcp.CheckpointException as error:
        if ranks.rank() in error.failures:
            raise error.failures[ranks.rank()][0] from None
        return {}
    lengths: dict[str, list[int]] = {}
    for place in writer.places:
        lengths.setdefault(place.relative_path, []).append(place.length)
    return {name: records_of(data / name, each) for name, each in lengths.items()}


def metadata_of(stored: Stored) -> Any:
    stored.check(".metadata", {0: "the metadata"})
    return dcp.FileSystemReader(stored.data).read_metadata()


def check(stored: Stored, metadata: Any, tensors: dict[str, Tensor]) -> None:
    """Checks the records that `read` would take this rank's blocks from. The tensors may be on the meta device."""
    contents: dict[str, dict[int, str]] = {}
    for item in create_default_local_load_plan(tensors, metadata).items:
        place = metadata.storage_data[item.storage_index]
        contents.setdefault(place.relative_path, {})[place.offset] = item.storage_index.fqn
    for name, each in contents.items():
        stored.check(name, each)


def read(op: str, stored: Stored, tensors: dict[str, Tensor]) -> None:
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            dcp.load(tensors, checkpoint_id=stored.data, no_dist=True)
    except dcp.CheckpointException as error:
        cause = next(iter(error.failures.values()))[0]
        if not isinstance(cause, Exception):  # Ctrl-C
            raise cause from None
        raise ValueError(f"{op} is damaged, and the model may be partly loaded: {cause}") from cause
