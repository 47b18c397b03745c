"""Sorts the ways to train a model by predicted time, traffic or memory. It starts no ranks and needs no GPU."""

from __future__ import annotations

import argparse
import dataclasses
import json
from pathlib import Path

import torch

from fusedtp.native import C, tuning_file
from fusedtp.native.tuning_file import Machine, Nodes
from fusedtp.tools.options import add_workload, amount, count
from fusedtp.tools.planner import model_sizes
from fusedtp.tools.planner.job import Job
from fusedtp.tools.planner.search import GIB, Prediction, Search, label

H100_NAME, H100_MULTIPROCESSORS = "NVIDIA H100 80GB HBM3", 132
H100_GIB, H100S_ON_A_NODE = 79, 8
ORDERS = {"time": ("tokens_per_second", -1), "traffic": ("sent_bytes", 1), "memory": ("memory_bytes", 1)}
MOST_ROWS = 12  # in the table


def set_up(parser: argparse.ArgumentParser) -> None:
    parser.description = __doc__
    add_workload(parser, needs_config=True, dtype_help="the tuning file's, else bfloat16")
    parser.add_argument("--gpus", type=count, help="GPUs in the job (default: --ranks)")
    parser.add_argument("--ranks", type=count, help="ranks in one grid (default: every divisor of --gpus)")
    switch = argparse.BooleanOptionalAction
    parser.add_argument("--recompute", action=switch, help="checkpoint every layer (default: where memory needs it)")
    parser.add_argument("--fused-loss", action=switch, help="fuse the head and the loss (default: in a language model)")
    parser.add_argument("--sort", choices=tuple(ORDERS), default="time")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    hardware = parser.add_argument_group("hardware", "Without --tflops, the defaults are what `tune` measured.")
    hardware.add_argument("--tuning", type=Path, help="the tuning file (default: the one that the operations use)")
    hardware.add_argument("--tflops", type=amount, help="the matmul rate that one rank reaches")
    hardware.add_argument("--gpus-per-node", type=count, help="(default with --tflops: 8)")
    hardware.add_argument("--inside", type=amount, metavar="GB/S", help="what a rank can send within its node")
    hardware.add_argument("--between", type=amount, metavar="GB/S", help="what a rank can send to other nodes")
    hardware.add_argument("--memory", type=amount, default=H100_GIB, help="the GiB of a GPU (default: %(default)s)")
    hardware.add_argument("--allowance", type=amount, help="the GiB of that which hold no tensors (default: estimated)")
    parser.set_defaults(command=_start)


def _start(options: argparse.Namespace) -> None:
    try:
        search, workload, source = _search(options)
        rows, left_out = search.run()
    except ValueError as error:
        raise SystemExit(f"plan: {error}") from None
    key, sign = ORDERS[options.sort]
    rows.sort(key=lambda row: (sign * getattr(row, key), row.memory_bytes))
    print((_json if options.json else _table)(search, workload, source, rows, left_out))
    if not rows:
        raise SystemExit("plan: no grid fits")


def _hardware(options: argparse.Namespace, gpus: int) -> tuple[str, str, Machine, Nodes]:
    """Returns a phrase that says where the rates come from, the dtype, and the rates."""
    default = tuning_file.default_path()
    if path := options.tuning or (default if default and default.exists() and not options.tflops else None):
        setups = [setup for setup in tuning_file.read(path) if options.dtype in (None, setup.dtype)]
        if not setups:
            raise ValueError(f"expected a measurement in {options.dtype or 'any dtype'}, but {path} has none")
        setup = min(reversed(setups), key=lambda setup: abs(setup.ranks - gpus))  # in a tie, the latest setup wins
        source, dtype, machine, nodes = f"measured on {setup.group_kind}", setup.dtype, setup.machine, setup.nodes
    else:  # an H100's rates fill in what the options do not give
        source, dtype = "as given" if options.tflops else "round figures for H100s", options.dtype or "bfloat16"
        h100 = C.published_rates(H100_NAME, H100_MULTIPROCESSORS, getattr(torch, dtype).itemsize, H100S_ON_A_NODE)
        machine = Machine(*[getattr(h100, field.name) for field in dataclasses.fields(Machine)[:-1]])
        links = (None, None) if options.tflops else (C.H100_LINKS.inside, C.H100_LINKS.between)
        nodes = Nodes(H100S_ON_A_NODE, *links)
    machine = dataclasses.replace(machine, flops=options.tflops * 1e12 if options.tflops else machine.flops)
    nodes = Nodes(
        options.gpus_per_node or nodes.ranks_each,
        options.inside * 1e9 if options.inside else nodes.inside,
        options.between * 1e9 if options.between else nodes.between,
    )
    if min(gpus, nodes.ranks_each) > 1 and nodes.inside is None:
        raise ValueError("expected --inside, the link rate within a node")
    if gpus > nodes.ranks_each and nodes.between is None:
        raise ValueError(
            f"expected --between or a larger --gpus-per-node: {gpus} GPUs span nodes of {nodes.ranks_each}"
        )
    return source, dtype, machine, nodes


def _search(options: argparse.Namespace) -> tuple[Search, str, str]:
    """Returns the search that the options ask for, and phrases that describe its workload and its hardware."""
    if not (gpus := options.gpus or options.ranks):
        raise ValueError("expected --gpus, for a whole job, or --ranks, for one grid")
    if options.ranks and gpus % options.ranks:
        raise ValueError(f"expected --ranks to divide --gpus, got {options.ranks} and {gpus}")
    model = model_sizes.read(options.config)
    source, dtype, machine, nodes = _hardware(options, gpus)
    if options.fused_loss and not model.vocabulary:
        raise ValueError(f"expected a language model for --fused-loss, got the image model in {options.config}")
    fused_loss = bool(model.vocabulary) if options.fused_loss is None else options.fused_loss
    job = Job(model, {"y": 1}, options.batch, options.length, getattr(torch, dtype).itemsize, fused_loss=fused_loss)
    allowance = options.allowance and options.allowance * GIB
    search = Search(job, machine, nodes, gpus, options.ranks, options.recompute, options.memory * GIB, allowance)
    return search, f"{options.config}, {job.batch} x {job.length} tokens in {dtype} on each grid of {gpus} GPUs", source


def _json(search: Search, workload: str, source: str, rows: list[Prediction], left_out: dict[str, str]) -> str:
    def flat(row: Prediction) -> dict[str, object]:
        costs = ("grid", "seconds", "sent_bytes", "memory_bytes", "allowance_bytes", "tokens_per_second")
        choices = ("ranks", "replicas", "shards", "recompute", "fused_loss")
        values = {name: getattr(row, name) for name in costs} | {name: getattr(row.job, name) for name in choices}
        return values | {"data_parallel": row.job.grids}

    hardware = {"source": source, "flops": search.machine.flops, "memory_bytes": search.memory_bytes}
    report = {"workload": workload, "hardware": hardware | dataclasses.asdict(search.nodes)}
    return json.dumps(report | {"predicted": [flat(row) for row in rows], "left_out": left_out}, indent=1)


def _advice(grid: str, job: Job) -> str:
    grids = f"{job.grids} data-parallel grids" if job.grids > 1 else "one grid"
    each = f"{job.ranks} ranks, {grid}" if job.ranks > 1 else "one rank, so no tensor parallelism"
    lines = [f"Fastest: {grids} of {each}"]
    if job.grids > 1:
        lines += [f"fully_shard on a mesh of {job.replicas} to replicate x {job.shards} to shard"]
    lines += ["recompute every layer" if job.recompute else "no recomputation"]
    return "\n  ".join(lines + ["fused_loss=True"] * job.fused_loss)


def _table(search: Search, workload: str, source: str, rows: list[Prediction], left_out: dict[str, str]) -> str:
    links = {"inside": search.nodes.inside, "between": search.nodes.between}
    figures = [f"{search.machine.flops / 1e12:.3g} TFLOP/s", f"{search.nodes.ranks_each} ranks a node"]
    figures += [f"{rate / 1e9:.3g} GB/s {link} nodes" for link, rate in links.items() if rate]
    figures += [f"{search.memory_bytes / GIB:.3g} GiB a rank"]
    lines = [f"Predicted, not measured: a training step of {workload}", f"Hardware, {source}: {', '.join(figures)}\n"]
    shown = [(f"{label(row.grid, row.job)} of {row.job.ranks}", row) for row in rows[:MOST_ROWS]]
    width = max(30, *map(len, [name for name, _ in shown] or left_out)) + 2
    titles = f"{'step, ms':>12}{'sent, GiB':>12}{'memory, GiB':>14}{'allowance':>11}{'tokens/s':>12}{'recompute':>11}"
    lines.append(f"{'predicted, for one rank':{width}}{titles}")
    for name, row in shown:
        sizes = f"{row.sent_bytes / GIB:12.2f}{row.memory_bytes / GIB:14.2f}{row.allowance_bytes / GIB:11.2f}"
        recompute = "yes" if row.job.recompute else "no"
        lines.append(f"{name:{width}}{row.seconds * 1e3:12.1f}{sizes}{row.tokens_per_second:12.0f}{recompute:>11}")
    if fastest := max(rows, key=lambda row: row.tokens_per_second, default=None):
        lines.append(f"{len(rows)} fit, and {len(left_out)} are left out. --json lists them all, with the reasons.\n")
        lines.append(_advice(fastest.grid, fastest.job))
    else:
        lines += [f"{name:{width}}left out: {why}" for name, why in left_out.items()]
    lines.append("\nTime covers the matmuls, attention and the transfers. Memory assumes AdamW and fused attention.")
    return "\n".join([*lines, "The allowance comes on top, for CUDA, NCCL, the peer buffers and fragmentation."])
