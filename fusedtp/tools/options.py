"""The command-line arguments that several commands share, and the parsers of their values."""

from __future__ import annotations

import argparse
import functools
import math

from fusedtp.native.tuning_file import DTYPES

MOST_COUNT, MOST_TOKENS = 2**20, 2**24


def count(text: str, most: int = MOST_COUNT) -> int:
    if not text.isdecimal() or not 0 < int(text) <= most:
        raise argparse.ArgumentTypeError(f"expected an integer from 1 to {most}, got {text!r}")
    return int(text)


def amount(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 1e-6 <= value <= 1e9:
        raise argparse.ArgumentTypeError(f"expected a number from 1e-6 to 1e9, got {text!r}")
    return value


def add_workload(parser: argparse.ArgumentParser, *, needs_config: bool, dtype_help: str) -> None:
    length = functools.partial(count, most=MOST_TOKENS)
    names = "a Transformers model: its name on the Hub, its folder, or its config.json"
    parser.add_argument("--config", "--model", required=needs_config, help=names)
    parser.add_argument("--batch", type=count, default=1, help="samples in a step of one grid (default: 1)")
    parser.add_argument("--length", type=length, default=2048, help="tokens in a sample (default: 2048)")
    parser.add_argument("--dtype", choices=DTYPES, help=f"of the matmuls (default: {dtype_help})")
