"""Runs the benchmarks: under torchrun on GPUs, or on ranks of its own."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

import fusedtp as tp
from bench import fused, grids, host, layer, linear, link, loss, norm, timeline, training, tuner
from bench.harness import Bench, peer_group
from fusedtp.cli import launch
from fusedtp.cli.launch import say
from fusedtp.native import C


@dataclass(frozen=True)
class Suite:
    run: Callable[[Bench], None]
    cpu_ranks: int = 2
    transport: str = (
        "c10d"  # on a CPU, shared memory would bypass the emulated link; on GPUs, FUSEDTP_TRANSPORT decides
    )


SUITES = {
    "layer": Suite(layer.layer),
    "overlap": Suite(linear.overlap),
    "rates": Suite(linear.link_rates),
    "timeline": Suite(timeline.timeline),
    "block": Suite(linear.block),
    "overhead": Suite(linear.overhead),
    "peer": Suite(linear.transports, transport="peer"),
    "overhead-peer": Suite(linear.overhead, transport="peer"),
    "fused": Suite(fused.kernel, cpu_ranks=1),
    "summa": Suite(grids.summa, cpu_ranks=4),
    "3d": Suite(grids.linear_3d, cpu_ranks=8),
    "traffic": Suite(grids.traffic, cpu_ranks=8),
    "training": Suite(training.step, cpu_ranks=3),
    "training-link": Suite(functools.partial(training.step, balanced=True), cpu_ranks=3),
    "step": Suite(training.three_layers),
    "host": Suite(host.host, transport="peer"),
    "loss": Suite(loss.loss),
    "norm": Suite(norm.norms),
    "tuner": Suite(tuner.choices),
}


def run_suite(name: str, options: argparse.Namespace) -> None:
    on_gpu = options.device == "cuda"
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    dtype = getattr(torch, options.dtype or ("bfloat16" if on_gpu else "float32"))
    bench = Bench(device, dtype, options.link == "emulated", 3 if options.quick else options.repeats, options.quick)
    emulated_gpu = launch.hardware(device).startswith("Emulated")
    bench.modelled = emulated_gpu and os.environ.get("EMULATED_H100", "0") != "0"
    setting = {
        "hardware": "Modelled H100 (no measurement)" if bench.modelled else launch.hardware(device),
        "cores": len(os.sched_getaffinity(0)),
        "gpus": torch.cuda.device_count(),
        "link": options.link,
        "dtype": str(dtype),
        "versions": {"fusedtp": tp.__version__, **C.build_facts(), "torch": torch.__version__},
        "environment": {
            k: v
            for k, v in os.environ.items()
            if k.startswith(("NCCL_", "CUDA_DEVICE", "FUSEDTP_T", "FUSEDTP_FORM", "FUSEDTP_NCCL"))
        },
    }
    progress = f"[{options.suites.index(name) + 1}/{len(options.suites)}]"
    say(f"\n== {progress} {name}: {setting['hardware']}, {dtype}, torch {torch.__version__}")
    torch.manual_seed(dist.get_rank())
    try:
        bench.group = peer_group(str(device)) if on_gpu and SUITES[name].transport == "peer" else dist.group.WORLD
    except (ValueError, RuntimeError) as error:  # on every rank alike
        say(f"skipped: {str(error).splitlines()[0]}")
    else:
        assert bench.group
        setting["transport"] = C.transport_facts(bench.group.group_name, str(device)).name
        SUITES[name].run(bench)
    if dist.get_rank() == 0:
        options.out.mkdir(parents=True, exist_ok=True)
        (options.out / f"{name}.json").write_text(json.dumps({**setting, "rows": bench.rows}, indent=1) + "\n")


def run_suites(names: list[str], options: argparse.Namespace) -> None:
    for name in names:
        run_suite(name, options)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)} (default: all)")
    launch.add_options(parser)
    parser.add_argument("--link", choices=("emulated", "real"), help="default: emulated for CPU ranks started here")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="default: bfloat16 on GPUs")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--quick", action="store_true", help="one shape and three repeats of each suite")
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder for the results")
    options = parser.parse_args()
    names = options.suites = list(dict.fromkeys(options.suites or SUITES))
    torchrun = "RANK" in os.environ
    options.device = options.device or launch.default_device()
    options.link = options.link or ("real" if torchrun or options.device == "cuda" else "emulated")
    if unknown := [name for name in names if name not in SUITES]:
        parser.error(f"expected suites among {', '.join(SUITES)}, got {', '.join(unknown)}")
    if options.repeats < 2:
        parser.error(f"expected --repeats of 2 or more, got {options.repeats}")
    if options.link == "emulated":
        if torchrun or options.device == "cuda":
            parser.error("the emulated link expects CPU ranks that this command starts")
        if not link.is_private():
            link.restart_in_private_namespace()
        link.bring_up()
        os.environ["FUSEDTP_TUNING"] = "off"  # it was measured on another link

    if torchrun or options.device == "cuda":
        launch.run(run_suites, names, options, ranks=options.ranks, device=options.device)
    else:
        for name in names:
            os.environ["FUSEDTP_TRANSPORT"] = SUITES[name].transport
            launch.run(run_suite, name, options, ranks=options.ranks or SUITES[name].cpu_ranks, device="cpu")
    if os.environ.get("RANK", "0") == "0":
        print(f"\nThe results are in {options.out}")
        if importlib.util.find_spec("matplotlib"):
            print(*importlib.import_module("bench.plots").draw(options.out, names), sep="\n")
        else:
            print(f"For the plots, install matplotlib and run: python -m bench.plots {options.out}")
