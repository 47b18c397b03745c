"""The process groups and the device mesh behind a grid."""

from __future__ import annotations

import os
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from fusedtp import _compat
from fusedtp._compat import timeout_of
from fusedtp._core import nccl
from fusedtp._core.communicator import Communicator
from fusedtp._core.headers import from_all
from fusedtp._core.sharding import Axes, Topology

# A process group reads these variables at its first use, so a grid reuses a group only if they are unchanged.
_SETTINGS = ("FUSEDTP_TRANSPORT", "FUSEDTP_FORM", "FUSEDTP_SUMS", "FUSEDTP_TUNING", "FUSEDTP_MULTI_HOST")


class _AxisGroups(NamedTuple):
    """The process groups that were made for a grid's axes. torch owns them."""

    purpose: object  # the mesh's group, the axes' sizes and the settings. A grid with the same purpose reuses them
    groups: list[weakref.ref[dist.ProcessGroup]]

    def serve(self, purpose: object) -> bool:
        return purpose == self.purpose and all(_compat.is_live(group()) for group in self.groups)


# Keyed by the default process group. All ranks of the job make groups together, so their lists correspond.
_made: weakref.WeakKeyDictionary[dist.ProcessGroup, list[_AxisGroups]] = weakref.WeakKeyDictionary()
_in_meshes: set[weakref.ref[dist.ProcessGroup]] = set()  # the groups of every mesh that parameters were put on


def join_job(device_type: str | None = None, **options: Any) -> None:
    """Joins the ranks that torchrun started, or makes a job of this process alone."""
    if "RANK" not in os.environ and "store" not in options:
        options |= {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    if device_type == "cpu" or (device_type is None and not torch.cuda.is_available()):
        dist.init_process_group("gloo", **options)
        return
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    fast = nccl.Settings().options(options.get("timeout") or dist.constants.default_pg_nccl_timeout)
    dist.init_process_group("nccl", device_id=device, pg_options=fast, **options)


def world_mesh() -> DeviceMesh:
    """A mesh of one dimension over all ranks of the job, which this process joins if it has not yet."""
    if not dist.is_initialized():
        join_job()
    world: Any = dist.group.WORLD
    if not (torch.cuda.is_available() and "nccl" in str(dist.get_backend_config(world))):
        # On a machine with a GPU, `init_device_mesh` would make a new group.
        return DeviceMesh.from_group(world, "cpu", mesh_dim_names=("tp",))
    if world.bound_device_id:  # otherwise the mesh would guess this rank's device
        torch.cuda.set_device(world.bound_device_id)
    return init_device_mesh("cuda", (world.size(),), mesh_dim_names=("tp",))


def divide(world: DeviceMesh, sizes: dict[str, int]) -> DeviceMesh:
    """A mesh of these dimensions over all ranks of the job. Its groups are made once, and have the job's timeout."""
    job, shape, names = world.get_group(), tuple(sizes.values()), tuple(sizes)
    made, purpose = _made.setdefault(job, []), (world.device_type, shape, timeout_of(job))
    groups: Any = next(([group() for group in each.groups] for each in made if each.serve(purpose)), None)
    if groups is None:
        groups = init_device_mesh(world.device_type, shape, mesh_dim_names=names).get_all_groups()
        made.append(_AxisGroups(purpose, list(map(weakref.ref, groups))))
        for group in groups:
            group.set_timeout(timeout_of(job))
    return DeviceMesh.from_group(groups, world.device_type, world.mesh.view(shape), mesh_dim_names=names)


def across(mesh: DeviceMesh) -> DeviceMesh | None:
    """The other dimensions of the mesh that `mesh` is a slice of, or None if they hold only this rank."""
    root = _compat.root_of(mesh)
    names, own = root.mesh_dim_names or (), (mesh.mesh_dim_names or ("",))[0]
    return root[tuple(name for name in names if name != own)] if own in names and root.size() > mesh.size() else None


def device_of(group: dist.ProcessGroup, device_type: str) -> torch.device:
    """This rank's device. If the group is bound to a GPU, that GPU is first made the current one, as DTensor needs."""
    if device_type != "cuda":
        return torch.device(device_type)
    if group.bound_device_id:
        torch.cuda.set_device(group.bound_device_id)
    return torch.device("cuda", torch.cuda.current_device())


def _unflatten_onto_new_groups(mesh: DeviceMesh, topology: Topology, settings: nccl.Settings) -> DeviceMesh:
    timeout = timeout_of(mesh.get_group())
    if mesh.device_type == "cuda":
        options = {axis: settings.options(timeout) for axis in topology.names}
        result = _compat.unflatten(mesh, 0, topology.sizes, topology.names, options)
        if settings.window_bytes:
            nccl.register_window(result.get_group(), device_of(result.get_group(), "cuda"), settings.window_bytes)
        return result
    result = _compat.unflatten(mesh, 0, topology.sizes, topology.names)
    for group in result.get_all_groups():
        group.set_timeout(timeout)
    return result


def _unflatten(mesh: DeviceMesh, topology: Topology) -> DeviceMesh:
    """`mesh` reshaped into the topology's axes, with a group for each. The result keeps its root, for fully_shard.

    An earlier grid's groups are reused where possible. They are never destroyed, because that needs all their ranks at
    once, and the ranks drop a grid at different times."""
    group = mesh.get_group()
    if mesh.mesh_dim_names is None:
        mesh = DeviceMesh.from_group(group, mesh.device_type, mesh_dim_names=("tp",))
    of_nccl = nccl.settings_for(group, device_of(group, "cuda")) if mesh.device_type == "cuda" else nccl.Settings()
    if len(topology.names) > 1:  # `tune` tests the registered window only on 1D grids, so others get none
        of_nccl = nccl.Settings(of_nccl.max_ctas)
    settings = timeout_of(group), of_nccl, [os.environ.get(name) or None for name in _SETTINGS]
    purpose = weakref.ref(group), mesh.device_type, topology.sizes, settings
    world: Any = dist.group.WORLD
    if earlier := _made.setdefault(world, []):
        usable = [index for index, each in enumerate(earlier) if each.serve(purpose)]
        # If one rank of the job needs new groups, all must make them.
        index, *others = set(from_all(world, max(usable, default=-1)))
        if index >= 0 and not others:
            groups: Any = [each() for each in earlier[index].groups]
            return _compat.unflatten_onto(mesh, topology.sizes, topology.names, groups)
    result = _unflatten_onto_new_groups(mesh, topology, of_nccl)
    earlier.append(_AxisGroups(purpose, [weakref.ref(each) for each in result.get_all_groups()]))
    return result


def _forget_destroyed(groups: list[dist.ProcessGroup]) -> None:
    """Clears DTensor's caches if an earlier grid's group was destroyed, and records `groups`. The caches would
    otherwise give the new grid's tensors the old grid's mesh, which compares equal."""
    if destroyed := {group for group in _in_meshes if not _compat.is_live(group())}:
        _compat.forget_meshes()
        _in_meshes.difference_update(destroyed)
    _in_meshes.update(map(weakref.ref, groups))


def build(mesh: DeviceMesh, topology: Topology, parameter_axes: Axes) -> tuple[Communicator, DeviceMesh, DeviceMesh]:
    """Returns the communicator, a mesh whose dimensions are the topology's, and one with the `parameter_axes`."""
    group = mesh.get_group()
    ranks = mesh.mesh.tolist()
    if ranks != dist.get_process_group_ranks(group):
        raise ValueError(f"Grid: expected the mesh to list its ranks in its group's order, got {ranks}")
    # Every rank of the job must take part in making a group. All are known to be here only if the mesh is a slice of
    # one that covers the job.
    can_make_groups = _compat.root_of(mesh).size() == dist.get_world_size()

    if len(topology.names) <= 1:
        if topology.names and mesh.device_type == "cuda" and can_make_groups:
            group = _unflatten(mesh, topology).get_group()
        _forget_destroyed(mesh.get_all_groups())
        return Communicator(topology, group, dict.fromkeys(topology.names, group)), mesh, mesh
    if not can_make_groups:
        raise ValueError(
            f"Grid: a grid with several axes expects a slice of a mesh over all {dist.get_world_size()} ranks, "
            f"got a mesh of ranks {ranks} alone"
        )
    by_axis = _unflatten(mesh, topology)
    _forget_destroyed(by_axis.get_all_groups())
    comm = Communicator(topology, group, {axis: by_axis.get_group(axis) for axis in topology.names})
    if parameter_axes == topology.names:
        return comm, by_axis, by_axis
    # DTensor cannot work with a permuted view of a mesh, so the parameters get a new root mesh over the same groups.
    reordered = by_axis.mesh.permute([topology.names.index(axis) for axis in parameter_axes]).contiguous()
    groups = [comm.axis_groups[axis] for axis in parameter_axes]
    return comm, by_axis, DeviceMesh.from_group(groups, mesh.device_type, reordered, mesh_dim_names=parameter_axes)
