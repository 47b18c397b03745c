"""The process groups and the device mesh behind a grid."""

from __future__ import annotations

import os
import platform
import re
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from fusedtp import _compat
from fusedtp._compat import timeout_of
from fusedtp._core.communicator import Communicator
from fusedtp._core.headers import agree, host_group
from fusedtp._core.sharding import Axes, Topology
from fusedtp.native import C


def join_job(device_type: str | None = None, **options: Any) -> None:
    """Joins the ranks that torchrun started, or makes a job of this process alone."""
    if "RANK" not in os.environ and "store" not in options:
        options |= {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    if device_type == "cpu" or (device_type is None and not torch.cuda.is_available()):
        dist.init_process_group("gloo", **options)
        return
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    fast = _fast_lane(options.get("timeout") or dist.constants.default_pg_nccl_timeout)
    dist.init_process_group("nccl", device_id=device, pg_options=fast, **options)


def world_mesh() -> DeviceMesh:
    if not dist.is_initialized():
        join_job()
    world: Any = dist.group.WORLD
    on_gpus = torch.cuda.is_available() and "nccl" in str(dist.get_backend_config(world))
    if on_gpus and world.bound_device_id:  # or the mesh would guess one
        torch.cuda.set_device(world.bound_device_id)
    mesh = init_device_mesh("cuda" if on_gpus else "cpu", (world.size(),), mesh_dim_names=("tp",))
    if mesh.get_group() is not world:
        mesh.get_group().set_timeout(timeout_of(world))
    return mesh


def device_of(group: dist.ProcessGroup, device_type: str) -> torch.device:
    """The device that the group is bound to, which becomes the current one, as DTensor needs. Else the current one."""
    if device_type != "cuda":
        return torch.device(device_type)
    if group.bound_device_id:
        torch.cuda.set_device(group.bound_device_id)
    return torch.device("cuda", torch.cuda.current_device())


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return f"{name[1] if name else platform.machine()} CPU"


def _max_ctas(group: dist.ProcessGroup) -> int:
    """The user's cap on NCCL's blocks, else the one that `tune` found to win, else 0. Collective."""
    blocks, device = os.environ.get("FUSEDTP_NCCL_MAX_CTAS"), device_of(group, "cuda")

    def describe() -> tuple[dict[str, Any], list[int]]:
        if blocks and (not blocks.isdecimal() or int(blocks) < 1):
            raise ValueError(f"Grid: expected FUSEDTP_NCCL_MAX_CTAS to be a positive integer, got {blocks!r}")
        return {"FUSEDTP_NCCL_MAX_CTAS": blocks or None}, []

    agree(group, "Grid", describe)
    if blocks or os.environ.get("FUSEDTP_TRANSPORT") == "peer":
        return int(blocks or 0)
    return C.tuned_nccl_max_ctas(host_group(group).group_name, _compat.backend_of(group, device).name(), str(device))


def _fast_lane(timeout: timedelta | None, max_ctas: int = 0) -> Any:
    """NCCL's kernels otherwise queue behind the very GEMMs that they should run beside."""
    options: Any = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    _compat.set_timeout(options, timeout)
    if max_ctas:
        options.config.max_ctas = max_ctas
    return options


def _unflatten(mesh: DeviceMesh, topology: Topology) -> DeviceMesh:
    """New groups along the topology's axes. The result keeps the mesh's root, which fully_shard needs."""
    group = mesh.get_group()
    if mesh.mesh_dim_names is None:
        mesh = DeviceMesh(mesh.device_type, mesh.mesh, mesh_dim_names=("tp",))
    if mesh.device_type == "cuda":
        max_ctas = _max_ctas(group)
        options = {axis: _fast_lane(timeout_of(group), max_ctas) for axis in topology.names}
        return _compat.unflatten(mesh, topology.sizes, topology.names, options)
    result = _compat.unflatten(mesh, topology.sizes, topology.names)
    for line in result.get_all_groups():
        line.set_timeout(timeout_of(group))
    return result


def build(mesh: DeviceMesh, topology: Topology, parameter_axes: Axes) -> tuple[Communicator, DeviceMesh]:
    """The communicator that carries activations, and the parameters' mesh, whose dimensions are `parameter_axes`."""
    group = mesh.get_group()
    ranks = mesh.mesh.tolist()
    if ranks != dist.get_process_group_ranks(group):
        raise ValueError(f"Grid: expected the mesh to list its ranks in its group's order, got {ranks}")
    # Making a group takes every rank of the job, which can only be counted on if each has a slice to pass.
    can_make_groups = _compat.root_of(mesh).size() == dist.get_world_size()

    if len(topology.names) <= 1:
        if topology.names and mesh.device_type == "cuda" and can_make_groups:
            group = _unflatten(mesh, topology).get_group()
        return Communicator(topology, group, dict.fromkeys(topology.names, group)), mesh
    if not can_make_groups:
        raise ValueError(
            f"Grid: a grid with several axes expects a slice of a mesh over all {dist.get_world_size()} ranks, "
            f"got a mesh of ranks {ranks} alone"
        )
    lines = _unflatten(mesh, topology)
    comm = Communicator(topology, group, {axis: lines.get_group(axis) for axis in topology.names})
    if parameter_axes == topology.names:
        return comm, lines
    # DTensor cannot work with a reordered view of a mesh, so this one is a root of its own.
    reordered = lines.mesh.permute([topology.names.index(axis) for axis in parameter_axes]).contiguous()
    groups = [comm.axis_groups[axis] for axis in parameter_axes]
    return comm, DeviceMesh.from_group(groups, mesh.device_type, reordered, mesh_dim_names=parameter_axes)
