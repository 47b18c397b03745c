"""How the NCCL groups of a grid are set up."""

from __future__ import annotations

import os
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fusedtp import _compat
from fusedtp._core.headers import Description, agree, host_group
from fusedtp.native import C, ops

# SUMMA, 3D and fully_shard use two NCCL communicators at once. Without this setting, their kernels may start in
# different orders on two GPUs and deadlock. NCCL reads the variable only once, so it is set on import.
os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")

VARIABLES = {"max_ctas": "FUSEDTP_NCCL_MAX_CTAS", "window_bytes": "FUSEDTP_NCCL_WINDOW_BYTES"}
_NO_BLOCKS = 2  # NCCL_CTA_POLICY_ZERO: use copy engines and no thread blocks where possible
_pools: list[torch.cuda.MemPool] = []  # kept for good, since a pool must outlive the registered buffer in it


class Settings(NamedTuple):
    """The settings that are fixed when a NCCL communicator is made. 0 turns a setting off."""

    max_ctas: int = 0  # the most thread blocks that a NCCL kernel may use
    window_bytes: int = 0  # the size of the buffer that `register_window` makes

    def options(self, timeout: timedelta | None) -> Any:
        """A new group's options. Its stream has high priority, or NCCL's kernels would queue behind the GEMMs."""
        options: Any = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        _compat.set_timeout(options, timeout)
        if self.max_ctas:
            options.config.max_ctas = self.max_ctas
        if self.window_bytes:
            options.config.cta_policy = _NO_BLOCKS
        return options


def settings_for(group: dist.ProcessGroup, device: torch.device) -> Settings:
    """Each setting from its environment variable if that is set, else from the tuning file. All ranks call this."""
    given = {name: os.environ.get(name) or None for name in VARIABLES.values()}

    def describe() -> Description:
        for name, value in given.items():
            if value and (not value.isdecimal() or int(value) < 1):
                raise ValueError(f"Grid: expected {name} to be a positive integer, got {value!r}")
        return given, []

    agree(group, "Grid", describe)
    tuned: Any = Settings()
    if os.environ.get("FUSEDTP_TRANSPORT") != "peer":
        tuned = C.tuned_nccl_settings(
            host_group(group).group_name, _compat.backend_of(group, device).name(), str(device)
        )
    return Settings(*[int(given[name] or getattr(tuned, field)) for field, name in VARIABLES.items()])


def register_window(group: dist.ProcessGroup, device: torch.device, length: int) -> None:
    """Registers a buffer of `length` bytes with NCCL, so that copy engines can carry the group's all-gathers. All ranks
    call this. See csrc/transport/registered_buffer.h."""
    C.transport_facts(group.group_name, str(device))  # its collective makes NCCL create the communicator
    backend = _compat.backend_of(group, device)
    _pools.append(pool := torch.cuda.MemPool(backend.mem_allocator))
    with torch.cuda.use_mem_pool(pool), torch.inference_mode(False):
        buffer = torch.empty(length, dtype=torch.uint8, device=device)
    backend.register_mem_pool(pool, symm=True)
    ops.use_registered.default(buffer, group.group_name)
