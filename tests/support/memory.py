"""Measures the peak of a process's anonymous memory. That leaves out mapped files, which the kernel may drop."""

import contextlib
import ctypes
import gc
import os
import select
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

INTERVAL_SECONDS = 0.001


def anonymous_bytes(process="self"):
    return 1024 * int(Path(f"/proc/{process}/status").read_text().split("RssAnon:")[1].split()[0])


@contextlib.contextmanager
def peak_growth():
    """Yields an object whose `bytes`, after the block, is the peak of RssAnon beyond its value before the block.

    Another process takes the samples, because a thread would miss whatever happens while native code holds the GIL."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # the block could otherwise reuse freed memory unseen
    command = [sys.executable, "-I", "-S", __file__, str(os.getpid())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as sampler:
        before, growth = int(sampler.stdout.readline()), SimpleNamespace(bytes=None)
        try:
            yield growth
        finally:
            growth.bytes = int(sampler.communicate("stop")[0]) - before


def sample(process):
    """Prints the process's memory now, and its peak once there is something to read on the standard input."""
    print(peak := anonymous_bytes(process), flush=True)
    while not select.select([sys.stdin], [], [], INTERVAL_SECONDS)[0]:
        peak = max(peak, anonymous_bytes(process))
    print(max(peak, anonymous_bytes(process)))


if __name__ == "__main__":
    sample(sys.argv[1])
