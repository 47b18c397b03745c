"""Sorts the ways to train a model by predicted time, traffic or memory. It starts no ranks and needs no GPU."""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path

import torch

from fusedtp.native import C, tuning_file
from fusedtp.native.tuning_file import Machine, Nodes
from fusedtp.tools.options import add_workload, amount, count
from fusedtp.tools.planner import remedies, report
from fusedtp.tools.planner.reader import Lora, Reader
from fusedtp.tools.planner.search import GIB, Search
from fusedtp.tools.planner.step_time import H100S_ON_A_NODE, h100_rates

H100_GIB = 79
ORDERS = {"time": ("tokens_per_second", -1), "traffic": ("sent_bytes", 1), "memory": ("memory_bytes", 1)}


def set_up(parser: argparse.ArgumentParser) -> None:
    parser.description = __doc__
    add_workload(parser, needs_config=True, dtype_help="the tuning file's, else bfloat16")
    parser.add_argument("--gpus", type=count, help="GPUs in the job (default: --ranks)")
    parser.add_argument("--ranks", type=count, help="ranks in one grid (default: every divisor of --gpus)")
    switch = argparse.BooleanOptionalAction
    parser.add_argument("--recompute", action=switch, help="checkpoint every layer (default: where memory needs it)")
    parser.add_argument("--fused-loss", action=switch, help="fuse the head and the loss (default: if the model allows)")
    parser.add_argument("--lora-rank", type=count, metavar="RANK", help="freeze the model, and train LoRA's adapters")
    parser.add_argument(
        "--lora-targets",
        nargs="+",
        metavar="MODULE",
        help="PEFT's target_modules (default: the linears that the grid splits; beside experts, only attention's)",
    )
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
        search, dtype, source = _search(options)
        rows, left_out = search.run()
        would_fit = [] if rows else remedies.would_fit(search)
    except ValueError as error:
        raise SystemExit(f"plan: {error}") from None
    key, sign = ORDERS[options.sort]
    rows.sort(key=lambda row: (sign * getattr(row, key), row.memory_bytes))
    answer = report.Answer(search, dtype, source, rows, left_out, would_fit)
    print(answer.json() if options.json else answer.table(), flush=True)
    if not rows:
        raise SystemExit(f"plan: {answer.failure()}")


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
        h100 = h100_rates(getattr(torch, dtype).itemsize)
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
    """Returns the search that the options ask for, its dtype, and a phrase that says where its rates come from."""
    if not (gpus := options.gpus or options.ranks):
        raise ValueError("expected --gpus, for a whole job, or --ranks, for one grid")
    if options.ranks and gpus % options.ranks:
        raise ValueError(f"expected --ranks to divide --gpus, got {options.ranks} and {gpus}")
    if options.lora_targets and not options.lora_rank:
        raise ValueError("expected --lora-rank with --lora-targets")
    source, dtype, machine, nodes = _hardware(options, gpus)
    reader = Reader(options.config)
    if options.lora_rank:
        reader = reader.with_lora(Lora(options.lora_rank, tuple(options.lora_targets or ())))
    if options.fused_loss and reader.against_fused_loss:
        raise ValueError(f"expected a language model that takes --fused-loss. {reader.against_fused_loss}")
    if options.recompute and not reader.recomputes:
        raise ValueError(f"expected a model with gradient checkpointing for --recompute, got {options.config}")
    fused_loss = not reader.against_fused_loss if options.fused_loss is None else options.fused_loss
    workload = reader, options.batch, options.length, getattr(torch, dtype).itemsize, fused_loss
    memory = options.memory * GIB, options.allowance and options.allowance * GIB
    return Search(*workload, machine, nodes, gpus, options.ranks, options.recompute, *memory), dtype, source
