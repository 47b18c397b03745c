"""python -m fusedtp"""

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
    for command in (operations, tune, plan, bench):
        command.register(commands)
    return parser


def main() -> None:
    options = make_parser().parse_args()
    try:
        options.command(options)
    except KeyboardInterrupt:
        raise SystemExit(130) from None
