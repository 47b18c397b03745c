"""The commands of `python -m fusedtp`."""

from __future__ import annotations

import argparse

from fusedtp.native import builder
from fusedtp.tools import bench
from fusedtp.tools.check import operations
from fusedtp.tools.planner import command as plan
from fusedtp.tools.tune import command as tune


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m fusedtp")
    commands = parser.add_subparsers(required=True, metavar="command")
    build = commands.add_parser("build", help="compile the extension now, and print where it is")
    build.set_defaults(command=lambda _: print(builder.find_or_build()))
    operations.set_up(commands.add_parser("check", help="compare every operation with dense, on this hardware"))
    tune.set_up(commands.add_parser("tune", help="measure this hardware and tune the schedules"))
    plan.set_up(commands.add_parser("plan", help="predict how best to split a model over GPUs"))
    bench.set_up(commands.add_parser("bench", help="time fusedtp and its rivals on this hardware"))
    return parser
