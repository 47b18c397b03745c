"""`bench`: the benchmarks lie beside the native sources, in a checkout or a wheel, and load as this one's modules."""

from __future__ import annotations

import importlib
from typing import Any

from fusedtp.native import builder

__path__ = [str(builder.SOURCES / "bench")]


def register(commands: Any) -> None:
    driver = importlib.import_module(f"{__name__}.driver")
    driver.set_up(commands.add_parser("bench", help="time fusedtp beside its rivals on this hardware"), survey=False)
