"""The `bench` command. Its code is in bench/, beside the C++ sources, and `__path__` makes that folder importable."""

import argparse
import importlib

from fusedtp.native import builder

__path__ = [str(builder.SOURCES / "bench")]


def set_up(parser: argparse.ArgumentParser) -> None:
    importlib.import_module(f"{__name__}.driver").set_up(parser)
