"""Ranks the ways to train a model by predicted time, traffic and memory. It starts no ranks and needs no GPU."""

from __future__ import annotations

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

import torch

from fusedtp.native import C, tuning_file
from fusedtp.native.tuning_file import Machine, Nodes
from fusedtp.tools.options import add_workload, amount, count
from fusedtp.tools.planner import model_sizes, search
from fusedtp.tools.planner.search import GIB

H100 = "NVIDIA H100 80GB HBM3", 132  # its name and its multiprocessors
H100_GIB, H100S_ON_A_NODE = 79, 8
ORDERS = {"time": ("tokens_per_second", -1), "traffic": ("sent_bytes", 1), "memory": ("memory_bytes", 1)}
MOST_LINES = 12  # of a table for --gpus


def register(commands: Any) -> None:
    parser = commands.add_parser("plan", help="predict how best to spread a model over GPUs", description=__doc__)
    add_workload(parser, needs_config=True, dtype_help="the measurement's, else bfloat16")
    parser.add_argument("--gpus", type=count, help="in the job: also choose data parallelism and recomputation")
    parser.add_argument("--ranks", type=count, help="in one grid")
    switch = argparse.BooleanOptionalAction
    parser.add_argument("--recompute", action=switch, help="every layer (default: with --gpus, where it is needed)")
    parser.add_argument("--fused-loss", action=switch, help="in place of split logits (default: with --gpus)")
    parser.add_argument("--sort", choices=tuple(ORDERS), default="time")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    hardware = parser.add_argument_group("hardware", "Without --tflops, what `tune` measured fills in the rest.")
    hardware.add_argument("--tuning", type=Path, help="the tuning file (default: the one that the operations use)")
    hardware.add_argument("--tflops", type=amount, help="the matmul rate that one rank reaches")
    hardware.add_argument("--gpus-per-node", type=count, help="(default with --tflops: 8)")
    hardware.add_argument("--inside", type=amount, metavar="GB/S", help="out of one rank, within its node")
    hardware.add_argument("--between", type=amount, metavar="GB/S", help="out of one rank, to other nodes")
    hardware.add_argument(
        "--memory",
        type=amount,
        metavar="GIB",
        help=f"leave out what needs more a rank (default with --gpus: {H100_GIB})",
    )
    hardware.add_argument(
        "--allowance", type=amount, metavar="GIB", help="of that, what holds no tensors (default: estimated)"
    )
    parser.set_defaults(command=_start)


def _start(options: argparse.Namespace) -> None:
    try:
        report = _report(options)
    except ValueError as error:
        raise SystemExit(f"plan: {error}") from None
    print(json.dumps(report, indent=1) if options.json else _table(report, bool(options.gpus)))
    if not report["predicted"]:
        raise SystemExit("plan: no grid fits")


def _tuning_file(options: argparse.Namespace) -> Path | None:
    path = tuning_file.default_path()
    return options.tuning or (path if path and path.exists() and not options.tflops else None)


def _measured(options: argparse.Namespace, path: Path) -> tuning_file.Setup:
    setups = [setup for setup in tuning_file.read(path) if options.dtype in (None, setup.dtype)]
    if not setups:
        raise ValueError(f"expected a measurement in {options.dtype or 'any dtype'}, but {path} has none")
    ranks = options.gpus or options.ranks
    return min(reversed(setups), key=lambda setup: abs(setup.ranks - ranks))  # of equals, the latest


def _hardware(options: argparse.Namespace) -> tuple[str, str, Machine, Nodes]:
    """Where the figures come from, the dtype, and the figures."""
    if path := _tuning_file(options):
        setup = _measured(options, path)
        source, dtype, machine, nodes = f"measured on {setup.place}", setup.dtype, setup.machine, setup.nodes
    elif options.tflops or options.gpus:  # what is not given is taken to be as on an H100
        source, dtype = "as given" if options.tflops else "round figures for H100s", options.dtype or "bfloat16"
        h100 = C.published_rates(*H100, getattr(torch, dtype).itemsize, H100S_ON_A_NODE)
        machine = Machine(*[getattr(h100, field.name) for field in dataclasses.fields(Machine)[:-1]])
        links = (None, None) if options.tflops else (C.H100_LINKS.inside, C.H100_LINKS.between)
        nodes = Nodes(H100S_ON_A_NODE, *links)
    else:
        raise ValueError("expected the hardware. Run `python -m fusedtp tune`, or pass --tflops and --inside.")
    machine = dataclasses.replace(machine, flops=options.tflops * 1e12 if options.tflops else machine.flops)
    nodes = Nodes(
        options.gpus_per_node or nodes.ranks_each,
        options.inside * 1e9 if options.inside else nodes.inside,
        options.between * 1e9 if options.between else nodes.between,
    )
    ranks = options.gpus or options.ranks
    if min(ranks, nodes.ranks_each) > 1 and nodes.inside is None:
        raise ValueError("expected --inside, the link rate within a node")
    if ranks > nodes.ranks_each and nodes.between is None:
        raise ValueError(
            f"expected --between or a larger --gpus-per-node: {ranks} ranks span nodes of {nodes.ranks_each}"
        )
    return source, dtype, machine, nodes


def _report(options: argparse.Namespace) -> dict[str, Any]:
    gpus, ranks = options.gpus, options.ranks
    if not gpus and not ranks:
        raise ValueError("expected --gpus, for a whole job, or --ranks, for one grid")
    if gpus and ranks and gpus % ranks:
        raise ValueError(f"expected --ranks to divide --gpus, got {ranks} and {gpus}")
    model, (source, dtype, machine, nodes) = model_sizes.read(options.config), _hardware(options)
    if options.fused_loss and not model.vocabulary:
        raise ValueError(f"expected a language model for --fused-loss, got the image model in {options.config}")
    memory = options.memory or (H100_GIB if gpus else None)
    question = search.Question(
        model,
        machine,
        nodes,
        getattr(torch, dtype).itemsize,
        options.batch,
        options.length,
        ranks,
        gpus,
        recompute=options.recompute if gpus else bool(options.recompute),
        fused_loss=bool(gpus and model.vocabulary) if options.fused_loss is None else options.fused_loss,
        memory_bytes=memory and memory * GIB,
        allowance_bytes=options.allowance and options.allowance * GIB,
    )
    (predicted, left_out), (key, sign) = question.answer(), ORDERS[options.sort]
    where = f"on each grid of {gpus} GPUs" if gpus else f"on {ranks} ranks"
    return {
        "workload": f"{options.config}, {options.batch} x {options.length} tokens in {dtype} {where}",
        "hardware": {"source": source, "flops": machine.flops, **vars(nodes), "memory_bytes": question.memory_bytes},
        "predicted": sorted(predicted, key=lambda row: (sign * row[key], row["memory_bytes"])),
        "left_out": left_out,
    }


def _advice(row: dict[str, Any]) -> str:
    grids = f"{row['data_parallel']} data-parallel grids" if row["data_parallel"] > 1 else "one grid"
    each = f"{row['ranks']} ranks, {row['grid']}" if row["ranks"] > 1 else "one rank, so no tensor parallelism"
    lines = [f"Fastest: {grids} of {each}"]
    if row["data_parallel"] > 1:
        lines += [f"fully_shard on a mesh of {row['replicas']} to replicate x {row['shards']} to shard"]
    lines += ["recompute every layer" if row["recompute"] else "no recomputation"]
    return "\n  ".join(lines + ["fused_loss=True"] * row["fused_loss"])


def _table(report: dict[str, Any], whole_job: bool) -> str:
    hardware, rows, left_out = report["hardware"], report["predicted"], report["left_out"]
    figures = [f"{hardware['flops'] / 1e12:.3g} TFLOP/s", f"{hardware['ranks_each']} ranks a node"]
    figures += [f"{hardware[link] / 1e9:.3g} GB/s {link} nodes" for link in ("inside", "between") if hardware[link]]
    figures += [f"{hardware['memory_bytes'] / GIB:.3g} GiB a rank"] if hardware["memory_bytes"] else []
    lines = [
        f"Predicted, not measured: a training step of {report['workload']}",
        f"Hardware, {hardware['source']}: {', '.join(figures)}\n",
    ]
    shown, reasons = (rows[:MOST_LINES], {} if rows else left_out) if whole_job else (rows, left_out)
    labels = [search.label(row["grid"], row["replicas"], row["shards"]) for row in shown]
    if whole_job:
        labels = [f"{name} of {row['ranks']}" for name, row in zip(labels, shown, strict=True)]
    width = max(30, *map(len, [*labels, *reasons])) + 2
    titles = f"{'step, ms':>12}{'sent, GiB':>12}{'memory, GiB':>14}{'allowance':>11}{'tokens/s':>12}{'recompute':>11}"
    lines.append(f"{'predicted, for one rank':{width}}{titles}")
    for name, row in zip(labels, shown, strict=True):
        sent, memory, allowance = (row[f"{key}_bytes"] / GIB for key in ("sent", "memory", "allowance"))
        costs = f"{row['seconds'] * 1e3:12.1f}{sent:12.2f}{memory:14.2f}{allowance:11.2f}"
        lines.append(f"{name:{width}}{costs}{row['tokens_per_second']:12.0f}{'yes' if row['recompute'] else 'no':>11}")
    lines += [f"{name:{width}}left out: {why}" for name, why in reasons.items()]
    if whole_job and rows:
        lines.append(f"{len(rows)} fit, and {len(left_out)} are left out. --json lists them all, with the reasons.\n")
        lines.append(_advice(max(rows, key=lambda row: row["tokens_per_second"])))
    lines.append("\nTime covers the matmuls, attention and the transfers. Memory assumes AdamW and fused attention.")
    return "\n".join([*lines, "The allowance comes on top, for CUDA, NCCL, the peer buffers and fragmentation."])
