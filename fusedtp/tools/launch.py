"""Runs a command's function on every rank of a torchrun job, or on new processes that it starts on this machine."""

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
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch.multiprocessing
from torch.distributed.device_mesh import DeviceMesh

from fusedtp import _compat
from fusedtp._core.meshes import join_job

_PR_SET_PDEATHSIG = 1
_TORCHRUN_VARIABLES = r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)$|MASTER_|TORCHELASTIC_"
_REPORTED = 2  # the exit status of a rank whose error message has been printed already


def default_device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=int, help="how many to start, unless under torchrun (default: all GPUs, or 2)")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is a GPU")


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


class _Stopped(SystemExit):
    """Raised by `stop` on every rank, so the ranks can still shut down together."""


def stop(message: str) -> NoReturn:
    """Ends the command with an error. Every rank must call this, and rank 0 prints the message before any exits."""
    if dist.get_rank() == 0:
        print(message, file=sys.stderr, flush=True)
    raise _Stopped(_REPORTED)


def join_local(rank: int, ranks: int, rendezvous: str, device: str, timeout: float) -> None:
    """Starts the default process group, over loopback only. `rendezvous` names a file that does not exist yet."""
    os.environ.update(LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    if device == "cuda" and ranks > torch.cuda.device_count():
        # NCCL lets ranks share a GPU only if they seem to be on different hosts. That is correct, but slow.
        os.environ.update(NCCL_HOSTID=f"fusedtp-{rank}", NCCL_IB_DISABLE="1", NCCL_MAX_CTAS="2")
        os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    torch.set_num_threads(max(len(os.sched_getaffinity(0)) // ranks, 1))
    join_job(device, store=dist.FileStore(rendezvous), rank=rank, world_size=ranks, timeout=timedelta(seconds=timeout))


def die_with_parent() -> None:
    """Ignores Ctrl-C, and has Linux kill this process when its parent exits, even in the middle of a transfer."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _leave() -> None:
    """Frees all process groups. A Gloo thread that frees a tensor while Python exits would abort the process."""
    dist.barrier()
    dist.destroy_process_group()
    for mesh in gc.get_objects():  # DTensor's caches keep every mesh, and a mesh keeps its groups
        if type(mesh) is DeviceMesh:
            _compat.forget_groups(mesh)
    gc.collect()


def _run_and_leave(function: Callable[..., None], args: tuple[Any, ...]) -> None:
    stopped = False
    try:
        function(*args)
    except _Stopped:
        stopped = True  # the traceback refers to process groups, so `_leave` must run after this block
    _leave()
    if stopped:
        raise SystemExit(_REPORTED)


def _spawned(rank: int, join: Callable[[int], None], function: Callable[..., None], args: tuple[Any, ...]) -> None:
    die_with_parent()
    join(rank)
    _run_and_leave(function, args)


def run(
    function: Callable[..., None], *args: Any, ranks: int | None = None, device: str | None = None, timeout: float = 600
) -> None:
    """Calls `function(*args)` on `ranks` ranks: by default one for each GPU, or two on CPUs. torchrun overrides it."""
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
        join = partial(join_local, ranks=ranks, rendezvous=f"{folder}/rendezvous", device=device, timeout=timeout)
        context: Any = torch.multiprocessing.start_processes(_spawned, (join, function, args), ranks, join=False)
        try:
            while not context.join():
                pass
        except torch.multiprocessing.ProcessExitedException as error:
            raise SystemExit(_REPORTED if error.exit_code == _REPORTED else f"fusedtp: {error}") from None
        finally:
            for process in context.processes:
                process.kill()
                process.join()


def run_isolated(arguments: Sequence[str], seconds: float, quiet: bool = False, **settings: str) -> str:
    """Runs `python -m ARGUMENTS` outside this job, and returns what went wrong or "". Peer memory is tried this way,
    because a wait that times out on a GPU ends its process. `settings` are environment variables."""
    inherited = {name: value for name, value in os.environ.items() if not re.match(_TORCHRUN_VARIABLES, name)}
    command, stdout = [sys.executable, "-m", *arguments], subprocess.PIPE if quiet else None
    try:
        done = subprocess.run(
            command, env=inherited | settings, stdout=stdout, stderr=subprocess.PIPE, errors="replace", timeout=seconds
        )
    except subprocess.TimeoutExpired:
        return f"It did not finish in {seconds:.0f} s."
    output = ((done.stdout or "") + done.stderr).strip()[-1500:]
    return f"It ended with status {done.returncode}:\n{output}" if done.returncode else ""
