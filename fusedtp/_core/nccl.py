"""How the NCCL groups of a grid are set up."""

from __future__ import annotations

import os
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from fusedtp import _compat
from fusedtp._core.headers import agree, host_group
from fusedtp.native import C, ops

# SUMMA, 3D and fully_shard have two communicators at work at once. Without this setting their kernels may start in
# different orders on two GPUs, and wait for each other. NCCL reads it once, so it is set as early as we can.
os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")

VARIABLES = {"max_ctas": "FUSEDTP_NCCL_MAX_CTAS", "window_bytes": "FUSEDTP_NCCL_WINDOW_BYTES"}
_NO_BLOCKS = 2  # NCCL_CTA_POLICY_ZERO
_pools: list[Any] = []  # they must outlive their groups' buffers


class Settings(NamedTuple):
    """What is fixed when a communicator is made. Each is off at 0."""

    max_ctas: int = 0  # a cap on NCCL's blocks
    window_bytes: int = 0  # see csrc/transport/registered_buffer.h

    def options(self, timeout: timedelta | None) -> Any:
        """With high priority, since NCCL's kernels otherwise queue behind the GEMMs that they should run beside."""
        options: Any = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        _compat.set_timeout(options, timeout)
        if self.max_ctas:
            options.config.max_ctas = self.max_ctas
        if self.window_bytes:
            options.config.cta_policy = _NO_BLOCKS
        return options


def settings_for(group: dist.ProcessGroup, device: torch.device) -> Settings:
    """The user's, else those that `tune` found to win. Collective."""
    given = {name: os.environ.get(name) or None for name in VARIABLES.values()}

    def describe() -> tuple[dict[str, Any], list[int]]:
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
    """Gives the group's all-gathers a buffer in which copy engines can carry them. Collective."""
    C.transport_facts(group.group_name, str(device))  # a collective, so that the communicator exists
    backend = _compat.backend_of(group, device)
    _pools.append(pool := torch.cuda.MemPool(backend.mem_allocator))
    with torch.cuda.use_mem_pool(pool), torch.inference_mode(False):
        buffer = torch.empty(length, dtype=torch.uint8, device=device)
    backend.register_mem_pool(pool, symm=True)
    ops.use_registered.default(buffer, group.group_name)
