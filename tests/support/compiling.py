"""Compiles the tests' own C++, and caches each binary until its sources or its arguments change."""

import fcntl
import hashlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from fusedtp.native import builder

CSRC = Path(__file__).parents[2] / "csrc"


def compile_cached(name, arguments, depends_on):
    contents = [path.read_bytes() for path in sorted(depends_on)]
    digest = hashlib.sha256(repr((arguments, contents, torch.__version__)).encode()).hexdigest()[:12]
    binary = builder.cache_folder() / "tests" / f"{name}-{digest}.so"
    binary.parent.mkdir(parents=True, exist_ok=True)
    with binary.with_suffix(".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # tests in other processes may want the same binary
        if not binary.exists():
            partial, compiler = binary.with_suffix(".partial"), os.environ.get("CXX", "c++")
            subprocess.run([compiler, "-std=c++20", *map(str, arguments), "-o", partial], check=True)
            partial.replace(binary)
    return binary


def workers():
    return ThreadPoolExecutor(len(os.sched_getaffinity(0)))
