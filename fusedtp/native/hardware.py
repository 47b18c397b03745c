"""Names a GPU or a CPU, so that benchmark results and tuning files can say where they were measured."""

from __future__ import annotations

import platform
import re
from pathlib import Path

import torch


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    name = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return f"{name[1] if name else platform.machine()} CPU"
