"""Times fusedtp and its rivals, on the ranks of a torchrun job or on new processes on this machine."""

from __future__ import annotations

import argparse
import functools
import importlib.util
import itertools
import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

import fusedtp as tp
from fusedtp.native import C
from fusedtp.native.hardware import hardware
from fusedtp.tools import launch
from fusedtp.tools.launch import say
from fusedtp.tools.options import count

from . import (
    checks,
    fused,
    grids,
    host,
    layer,
    linear,
    link,
    loss,
    mixture,
    model,
    norm,
    step,
    summary,
    timeline,
    traffic,
    training,
    tuner,
)
from .harness import Bench


@dataclass(frozen=True)
class Suite:
    run: Callable[[Bench], None]
    cpu_ranks: int = 2  # how many CPU ranks to start if --ranks is not given
    takes_model: bool = False  # whether --config sets the shapes
    transport: str | None = None  # overrides FUSEDTP_TRANSPORT; on GPUs only "peer" has an effect


SUITES = {
    "step": Suite(step.step, takes_model=True),
    "mixture": Suite(mixture.mixture, takes_model=True),
    "layer": Suite(layer.layer, takes_model=True),
    "overlap": Suite(linear.overlap, takes_model=True),
    "rates": Suite(linear.link_rates, takes_model=True),
    "timeline": Suite(timeline.timeline, takes_model=True),
    "block": Suite(linear.block, takes_model=True),
    "overhead": Suite(linear.overhead, transport="c10d"),
    "peer": Suite(linear.transports, transport="peer"),
    "overhead-peer": Suite(linear.overhead, transport="peer"),
    "fused": Suite(fused.kernel, cpu_ranks=1),
    "summa": Suite(grids.summa, cpu_ranks=4, takes_model=True),
    "2.5d": Suite(grids.linear_2_5d, cpu_ranks=8, takes_model=True),
    "3d": Suite(grids.linear_3d, cpu_ranks=8, takes_model=True),
    "traffic": Suite(traffic.traffic, cpu_ranks=8),
    "training": Suite(training.step, cpu_ranks=3),
    "training-link": Suite(functools.partial(training.step, balanced=True), cpu_ranks=3),
    "step-link": Suite(training.three_layers),
    "host": Suite(host.host, transport="peer"),
    "checks": Suite(checks.checks, takes_model=True),
    "loss": Suite(loss.loss, takes_model=True),
    "norm": Suite(norm.norms, takes_model=True),
    "tuner": Suite(tuner.choices),
}
USUAL = ("step", "layer", "overlap", "block", "loss", "2.5d", "3d")


def run_suite(name: str, options: argparse.Namespace) -> None:
    on_gpu = options.device == "cuda"
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    dtype = getattr(torch, options.dtype or ("bfloat16" if on_gpu else "float32"))
    bench = Bench(device, dtype, options.link == "emulated", 3 if options.quick else options.repeats, options.quick)
    bench.modelled = bench.on_emulated_gpu and os.environ.get("EMULATED_H100", "0") != "0"
    suite = SUITES[name]
    if suite.takes_model:
        bench.model = options.model or (model.TINY if bench.on_emulated_gpu and not bench.modelled else None)
    setting = {
        "hardware": hardware(device) + ", modelled and not measured" * bench.modelled,
        "ranks": dist.get_world_size(),
        "cores": len(os.sched_getaffinity(0)),
        "gpus": torch.cuda.device_count(),
        "link": options.link,
        "dtype": str(dtype),
        "versions": {"fusedtp": tp.__version__, **C.build_facts(), "torch": torch.__version__},
        "environment": {
            k: v
            for k, v in os.environ.items()
            if k.startswith(("NCCL_", "CUDA_DEVICE", "FUSEDTP_T", "FUSEDTP_FORM", "FUSEDTP_SUMS", "FUSEDTP_NCCL"))
        },
    }
    progress = f"[{options.suites.index(name) + 1}/{len(options.suites)}]"
    say(f"\n== {progress} {name}: {setting['hardware']}, {dtype}, torch {torch.__version__}")
    torch.manual_seed(dist.get_rank())
    if options.model and not suite.takes_model:
        bench.skip(f"--config in suite {name}", "it has shapes of its own")
    bench.group = bench.peer_group(f"suite {name}") if on_gpu and suite.transport == "peer" else dist.group.WORLD
    if bench.group:
        setting["transport"] = C.transport_facts(bench.group.group_name, str(device)).name
        suite.run(bench)
    if dist.get_rank() == 0:
        results = {**setting, "skipped": bench.skipped, "rows": bench.rows}
        (options.out / f"{name}.json").write_text(json.dumps(results, indent=1) + "\n")


def run_suites(names: list[str], options: argparse.Namespace) -> None:
    for name in names:
        run_suite(name, options)


def set_up(parser: argparse.ArgumentParser) -> None:
    usual = ", ".join(USUAL)
    parser.description = __doc__
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"all, or of {', '.join(SUITES)} (default: {usual})")
    launch.add_options(parser)
    parser.add_argument("--config", help="take the shapes from a Transformers config.json, its folder, or a name")
    parser.add_argument("--batch", type=count, help="samples, with --config (default: 1)")
    parser.add_argument("--length", type=count, help="tokens in a sample, with --config (default: 2048)")
    parser.add_argument(
        "--link",
        choices=("emulated", "real"),
        default="real",
        help="'emulated' slows CPU ranks' transfers until they last as long as the matmul (default: real)",
    )
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="default: bfloat16 on GPUs")
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--quick", action="store_true", help="one shape and three repeats of each suite")
    parser.add_argument("--out", type=Path, default=Path("results"), help="the folder for the results")
    parser.set_defaults(command=functools.partial(_run, parser))


def _complete(options: argparse.Namespace, torchrun: bool) -> None:
    """Checks the options and fills in their defaults, before any rank starts."""
    if unknown := [name for name in options.suites if name not in (*SUITES, "all")]:
        raise ValueError(f"expected suites among all, {', '.join(SUITES)}, got {', '.join(unknown)}")
    if options.repeats < 2:
        raise ValueError(f"expected --repeats of 2 or more, got {options.repeats}")
    if (options.batch or options.length) and not options.config:
        raise ValueError("expected --config with --batch and --length, got none")
    options.model = options.config and model.read(options.config).on(options.batch or 1, options.length or 2048)
    options.device = options.device or launch.default_device()
    own_cpu_ranks = options.device == "cpu" and not torchrun
    if options.link == "emulated" and not own_cpu_ranks:
        raise ValueError("the emulated link expects CPU ranks that this command starts")
    if not options.suites:
        options.suites = USUAL
        if own_cpu_ranks and options.ranks is None:
            options.ranks = 2
    options.suites = list(dict.fromkeys(SUITES if "all" in options.suites else options.suites))
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=options.out).close()
    except OSError as error:
        raise ValueError(f"expected --out to be a folder that can be written, got {options.out}: {error}") from None


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> None:
    torchrun = "RANK" in os.environ
    del options.command  # the options are pickled for the ranks, and the parser inside this one cannot be
    try:
        _complete(options, torchrun)
    except ValueError as error:
        parser.error(str(error))
    names, usual = options.suites, os.environ.get("FUSEDTP_TRANSPORT", "auto")
    if options.link == "emulated":
        if not link.is_private():
            link.restart_in_private_namespace()
        link.bring_up()
        usual = "c10d"  # shared memory would bypass the link
        os.environ["FUSEDTP_TUNING"] = "off"  # a tuning file's rates do not apply to the emulated link

    if torchrun or options.device == "cuda":
        launch.run(run_suites, names, options, ranks=options.ranks, device=options.device)
    else:
        # A job's transport and number of ranks are fixed, so a suite that changes either gets a new job.
        for (transport, ranks), run in itertools.groupby(
            names,
            lambda name: (
                SUITES[name].transport or usual,
                SUITES[name].cpu_ranks if options.ranks is None else options.ranks,
            ),
        ):
            os.environ["FUSEDTP_TRANSPORT"] = transport
            launch.run(run_suites, list(run), options, ranks=ranks, device="cpu")
    if os.environ.get("RANK", "0") == "0":
        print(f"\nThe results are in {options.out}")
        if importlib.util.find_spec("matplotlib"):
            for path in importlib.import_module(".plots", __package__).draw(options.out, names):
                print(path)
        else:
            print("Skipped the plots: they need matplotlib")
        print(summary.table(options.out, names))
