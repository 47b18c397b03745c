"""An emulated link for CPU ranks: the loopback device of a private network namespace, with a rate limit."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import torch.distributed as dist

_OUTER = "FUSEDTP_BENCH_OUTER_NAMESPACE"


def _namespace() -> str:
    return os.readlink("/proc/self/ns/net")


def _tool(name: str) -> str:
    if found := shutil.which(name, path=f"{os.environ.get('PATH', '')}:/usr/sbin:/sbin"):
        return found
    raise SystemExit(f"bench: the emulated link needs `{name}` (Debian: iproute2, util-linux). Or pass --link real.")


def is_private() -> bool:
    return os.environ.get(_OUTER, _namespace()) != _namespace()


def restart_in_private_namespace() -> NoReturn:
    unshare = [_tool("unshare"), "--net", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run([*unshare, "true"], check=False).returncode:
        raise SystemExit("bench: this user may not make a network namespace. Run as root, or pass --link real.")
    os.environ[_OUTER] = _namespace()
    os.execv(unshare[0], [*unshare, sys.executable, *sys.orig_argv[1:]])


def bring_up() -> None:
    subprocess.run([_tool("ip"), "link", "set", "lo", "up"], check=True)


def _set_rate(bytes_per_second: float | None) -> None:
    if not is_private():
        raise RuntimeError("bench: refusing to limit the machine's own loopback device")
    dist.barrier()
    if dist.get_rank() == 0:
        limit = (
            ["tbf", "rate", f"{bytes_per_second:.0f}bps", "burst", "256kb", "latency", "400ms"]
            if bytes_per_second
            else ["pfifo"]
        )
        subprocess.run([_tool("tc"), "qdisc", "replace", "dev", "lo", "root", *limit], check=True)
    dist.barrier()


@contextlib.contextmanager
def limited(bytes_per_second: float | None) -> Iterator[None]:
    """Limits the traffic of all ranks together, unless the rate is None. All ranks must call this."""
    if bytes_per_second:
        _set_rate(bytes_per_second)
    yield
    if bytes_per_second:  # after an error the namespace goes away, and its limit with it
        _set_rate(None)


def bytes_carried() -> int:
    return int(re.findall(r"lo:\s*(\d+)", Path("/proc/self/net/dev").read_text())[0])
