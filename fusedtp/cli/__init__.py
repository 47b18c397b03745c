"""python -m fusedtp"""

from __future__ import annotations

import argparse

from fusedtp.cli import _bench, _check, _plan, _tune
from fusedtp.native import builder


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m fusedtp")
    commands = parser.add_subparsers(required=True, metavar="command")
    build = commands.add_parser("build", help="compile the extension now, and print where it is")
    build.set_defaults(command=lambda _: print(builder.find_or_build()))
    for command in (_check, _tune, _plan, _bench):
        command.register(commands)
    return parser


def main() -> None:
    options = make_parser().parse_args()
    try:
        options.command(options)
    except KeyboardInterrupt:
        raise SystemExit(130) from None
