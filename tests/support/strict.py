"""Runs ranks as threads over strict_backend.cpp, a c10d backend that fails on whatever NCCL's rules forbid."""

import functools
import importlib.util
import itertools
import os
import sysconfig
import threading
from pathlib import Path
from unittest import mock

import torch
from torch._C._distributed_c10d import _resolve_process_group

from support.compiling import compile_cached

_worlds = itertools.count()


@functools.cache
def backend():
    source, root = Path(__file__).with_name("strict_backend.cpp"), Path(torch.__file__).parent
    includes = [f"-I{root / 'include'}", f"-I{sysconfig.get_path('include')}"]
    arguments = ["-O1", "-DNDEBUG", "-shared", "-fPIC", *includes, source, f"-L{root / 'lib'}", "-lc10", "-ltorch_cpu"]
    spec = importlib.util.spec_from_file_location("strict_backend", compile_cached("strict", arguments, [source]))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def run(ranks, body, lines=None):
    """Calls `body(rank, groups)` on every rank and returns the results.

    `lines` maps a name to the lists of ranks that form its groups. `groups["all"]` is always there.
    """
    strict, world = backend(), next(_worlds)
    strict.reset(ranks)
    groups = [{} for _ in range(ranks)]
    for name, partition in {"all": [list(range(ranks))], **(lines or {})}.items():
        for members in partition:
            unique = f"strict{world}-{name}-{members[0]}"
            strict.make_group(unique, members)
            for rank in members:
                groups[rank][name] = _resolve_process_group(f"{unique}/{rank}")

    results, errors = [None] * ranks, []

    def work(rank):
        strict.enter(rank)
        torch.set_num_threads(1)
        try:
            results[rank] = body(rank, groups[rank])
        except BaseException as error:
            errors.append(error)
        if unwaited := strict.leave():
            errors.append(AssertionError(f"rank {rank} left {unwaited} transfers pending"))

    threads = [threading.Thread(target=work, args=(rank,), daemon=True) for rank in range(ranks)]
    with mock.patch.dict(os.environ, FUSEDTP_TRANSPORT="c10d"):
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(300)
    if errors:
        raise errors[0]
    assert not any(thread.is_alive() for thread in threads), "a rank hangs outside the backend"
    return results
