"""Ranks the grids that fit a model by predicted step time, traffic and memory. It starts no ranks and needs no GPU."""

from __future__ import annotations

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

import torch

from fusedtp.cli import _options
from fusedtp.grid import axis_sizes, grids_for, spell
from fusedtp.tuning import config, file, planner
from fusedtp.tuning.file import Machine, Nodes

# Without a measurement, the small costs are taken to be a Hopper GPU's.
SMALL_COSTS: dict[str, Any] = {"latency": 1.5e-5, "launch": 5e-6, "idle_rows": 128, "handling": 0, "streaming": 0}
ORDERS = {"time": "seconds", "traffic": "sent_bytes", "memory": "memory_bytes"}


def register(commands: Any) -> None:
    parser = commands.add_parser("plan", help="predict which grid suits a model", description=__doc__)
    _options.add_workload(parser, needs_config=True, dtype_help="the measurement's, else bfloat16")
    parser.add_argument("--ranks", type=_options.count, required=True, help="in one grid")
    parser.add_argument("--sort", choices=tuple(ORDERS), default="time")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    hardware = parser.add_argument_group("hardware", "Without --tflops, what `tune` measured fills in the rest.")
    hardware.add_argument("--tuning", type=Path, help="the tuning file (default: the one that the operations use)")
    hardware.add_argument("--tflops", type=_options.amount, help="the matmul rate that one rank reaches")
    hardware.add_argument("--gpus-per-node", type=_options.count, help="(default with --tflops: 8)")
    hardware.add_argument("--inside", type=_options.amount, metavar="GB/S", help="out of one rank, within its node")
    hardware.add_argument("--between", type=_options.amount, metavar="GB/S", help="out of one rank, to other nodes")
    hardware.add_argument("--memory", type=_options.amount, metavar="GIB", help="leave out grids that need more a rank")
    parser.set_defaults(command=_start)


def _start(options: argparse.Namespace) -> None:
    try:
        report = _report(options)
    except ValueError as error:
        raise SystemExit(f"plan: {error}") from None
    print(json.dumps(report, indent=1) if options.json else _table(report))
    if not report["predicted"]:
        raise SystemExit("plan: no grid fits")


def _measured(options: argparse.Namespace) -> file.Setup:
    path = options.tuning or file.default_path()
    if path is None or not (options.tuning or path.exists()):
        raise ValueError("expected the hardware. Run `python -m fusedtp tune`, or pass --tflops and --inside.")
    setups = [setup for setup in file.read(path) if options.dtype in (None, setup.dtype)]
    if not setups:
        raise ValueError(f"expected a measurement in {options.dtype or 'any dtype'}, but {path} has none")
    return min(reversed(setups), key=lambda setup: abs(setup.ranks - options.ranks))  # of equals, the latest


def _hardware(options: argparse.Namespace) -> tuple[str, str, Machine, Nodes]:
    """Where the figures come from, the dtype, and the figures."""
    if options.tflops and not options.tuning:
        source, dtype = "as given", options.dtype or "bfloat16"
        machine, nodes = Machine(1, 1, **SMALL_COSTS), Nodes(8, None, None)
    else:
        setup = _measured(options)
        source, dtype, machine, nodes = f"measured on {setup.place}", setup.dtype, setup.machine, setup.nodes
    machine = dataclasses.replace(machine, flops=options.tflops * 1e12 if options.tflops else machine.flops)
    nodes = Nodes(
        options.gpus_per_node or nodes.ranks_each,
        options.inside * 1e9 if options.inside else nodes.inside,
        options.between * 1e9 if options.between else nodes.between,
    )
    if min(options.ranks, nodes.ranks_each) > 1 and nodes.inside is None:
        raise ValueError("expected --inside, the link rate within a node")
    if options.ranks > nodes.ranks_each and nodes.between is None:
        raise ValueError(
            f"expected --between or a larger --gpus-per-node: {options.ranks} ranks span nodes of {nodes.ranks_each}"
        )
    return source, dtype, machine, nodes


def _report(options: argparse.Namespace) -> dict[str, Any]:
    model, (source, dtype, machine, nodes) = config.read(options.config), _hardware(options)
    predicted, left_out = [], {}
    for scheme, extras in grids_for(options.ranks):
        name, axes = spell(scheme, extras), axis_sizes(scheme, options.ranks, **extras)
        if (parts := planner.head_parts(axes)) > model.heads:
            left_out[name] = f"it splits the {model.heads} heads {parts} ways"
            continue
        cluster = planner.Cluster(axes, machine, nodes, getattr(torch, dtype).itemsize)
        step = planner.predict_step(cluster, model, options.batch, options.length)
        if options.memory and step.memory_bytes > options.memory * 2**30:
            left_out[name] = f"it needs {step.memory_bytes / 2**30:.1f} GiB a rank"
        else:
            predicted.append({"grid": name, **vars(step)})
    return {
        "workload": f"{options.config}, {options.batch} x {options.length} tokens in {dtype} on {options.ranks} ranks",
        "hardware": {"source": source, "flops": machine.flops, **vars(nodes)},
        "predicted": sorted(predicted, key=lambda row: row[ORDERS[options.sort]]),
        "left_out": left_out,
    }


def _table(report: dict[str, Any]) -> str:
    hardware = report["hardware"]
    figures = [f"{hardware['flops'] / 1e12:.3g} TFLOP/s", f"{hardware['ranks_each']} ranks a node"]
    figures += [f"{hardware[link] / 1e9:.3g} GB/s {link} nodes" for link in ("inside", "between") if hardware[link]]
    lines = [
        f"Predicted, not measured: a training step of {report['workload']}",
        f"Hardware, {hardware['source']}: {', '.join(figures)}\n",
        f"{'predicted, for one rank':32}{'step, ms':>12}{'sent, GiB':>12}{'memory, GiB':>14}",
    ]
    for row in report["predicted"]:
        sent, memory = row["sent_bytes"] / 2**30, row["memory_bytes"] / 2**30
        lines.append(f"{row['grid']:32}{row['seconds'] * 1e3:12.1f}{sent:12.2f}{memory:14.2f}")
    lines += [f"{name:32}left out: {why}" for name, why in report["left_out"].items()]
    return "\n".join([*lines, "\nTime covers the matmuls, attention and the transfers. Memory assumes AdamW."])
