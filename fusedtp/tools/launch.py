"""Runs a function on several ranks: those that torchrun started, or new ones on this machine."""

from __future__ import annotations

import argparse
import ctypes
import gc
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.device_mesh import DeviceMesh

from fusedtp import _compat
from fusedtp._core.meshes import join_job
from fusedtp.native.hardware import hardware as hardware

_PR_SET_PDEATHSIG = 1
_OF_TORCHRUN = r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)$|MASTER_|TORCHELASTIC_"
_REPORTED = 2  # the exit status of a rank that has said why


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=int, help="how many to start, unless under torchrun (default: all GPUs, or 2)")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


class _Stopped(SystemExit):
    """Raised on every rank alike."""


def stop(message: str) -> NoReturn:
    """Every rank calls this. The message is printed once, before any of them exits."""
    if dist.get_rank() == 0:
        print(message, file=sys.stderr, flush=True)
    raise _Stopped(_REPORTED)


def join_local(rank: int, ranks: int, rendezvous: str, device: str, timeout: float) -> None:
    """Joins ranks on this machine, over loopback alone. `rendezvous` names a file that does not exist yet."""
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if device == "cuda" and ranks > torch.cuda.device_count():
        # NCCL refuses two ranks on one GPU unless it takes them for different hosts. Right, but slow.
        os.environ.update(NCCL_HOSTID=f"fusedtp-{rank}", NCCL_IB_DISABLE="1", NCCL_MAX_CTAS="2")
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // ranks, 1))
    join_job(device, store=dist.FileStore(rendezvous), rank=rank, world_size=ranks, timeout=timedelta(seconds=timeout))


def die_with_parent() -> None:
    """Leaves Ctrl-C to the parent. The kernel then ends this rank with it, even in the middle of a transfer."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _leave() -> None:
    """Ends Gloo's threads too. One that frees its last tensor while Python exits aborts the process."""
    dist.barrier()
    dist.destroy_process_group()
    for mesh in gc.get_objects():  # DTensor's caches keep every mesh, and a mesh keeps its groups
        if type(mesh) is DeviceMesh:
            _compat.forget_groups(mesh)
    gc.collect()


def _run_and_leave(function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    stopped = False
    try:
        function(*args)
    except _Stopped:
        stopped = True  # its traceback holds groups, so it must be gone first
    _leave()
    if stopped:
        raise SystemExit(_REPORTED)


def _spawned(
    rank: int, joining: tuple[int, str, str, float], function: Callable[..., Any], args: tuple[Any, ...]
) -> None:
    die_with_parent()
    join_local(rank, *joining)
    _run_and_leave(function, args)


def run(
    function: Callable[..., Any], *args: Any, ranks: int | None = None, device: str | None = None, timeout: float = 600
) -> None:
    """By default one rank for each GPU, or two on a CPU. Under torchrun, `ranks` is ignored."""
    device = device or default_device()
    if device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("fusedtp: expected a GPU for device 'cuda', but torch sees none")
    if "RANK" in os.environ:
        join_job(device, timeout=timedelta(seconds=timeout))
        return _run_and_leave(function, args)
    if ranks is None:
        ranks = torch.cuda.device_count() if device == "cuda" else 2
    if ranks < 1:
        raise SystemExit(f"fusedtp: expected 1 or more ranks, got {ranks}")
    with tempfile.TemporaryDirectory(prefix="fusedtp-") as folder:
        joining = (ranks, os.path.join(folder, "rendezvous"), device, timeout)
        context: Any = torch.multiprocessing.start_processes(_spawned, (joining, function, args), ranks, join=False)
        try:
            while not context.join():
                pass
        except torch.multiprocessing.ProcessExitedException as error:
            raise SystemExit(_REPORTED if error.exit_code == _REPORTED else f"fusedtp: {error}") from None
        finally:
            for process in context.processes:
                process.kill()
                process.join()


def try_apart(arguments: Sequence[str], seconds: float, quiet: bool = False, **settings: str) -> str:
    """Runs `python -m` in a new process, which starts ranks of its own: a wait that times out on a GPU takes its
    process with it. Returns what went wrong, or nothing."""
    environment = {name: value for name, value in os.environ.items() if not re.match(_OF_TORCHRUN, name)} | settings
    pipes: Any = {"stdout": subprocess.PIPE if quiet else None, "stderr": subprocess.PIPE}
    try:
        done = subprocess.run(
            [sys.executable, "-m", *arguments], env=environment, errors="replace", timeout=seconds, **pipes
        )
    except subprocess.TimeoutExpired:
        return f"It did not finish in {seconds:.0f} s."
    words = ((done.stdout or "") + done.stderr).strip()[-1500:]
    return f"It ended with status {done.returncode}:\n{words}" if done.returncode else ""
