"""The processes that act as ranks. They start once, and form a new process group when a test needs another."""

import contextlib
import faulthandler
import importlib
import multiprocessing
import multiprocessing.connection
import os
import tempfile
import time
import traceback

import torch
import torch.distributed as dist
from torch.distributed.tensor.debug import _clear_sharding_prop_cache

import fusedtp as tp
from fusedtp.tools.launch import die_with_parent, join_local

from support import DEVICE, GRIDS, emulator

TEST_SECONDS = 300
PRELOADED = ["fusedtp", "pytest", "torch._dynamo", "transformers.modeling_utils", "peft"]
if emulator.ACTIVE:
    PRELOADED.insert(PRELOADED.index("transformers.modeling_utils"), "_torchao_without_cuda")


def context():
    """How to start a process: where possible, by forking one that has already imported the slow modules."""
    if DEVICE == "cuda" and not emulator.ACTIVE:  # CUDA does not survive a fork
        return multiprocessing.get_context("spawn")
    forking = multiprocessing.get_context("forkserver")
    forking.set_forkserver_preload(PRELOADED)
    return forking


def _serve(rank, pipe):
    """A rank's main loop. It imports each test by name, runs it, and sends back its traceback or None."""
    die_with_parent()
    # Gloo's thread can preempt the holder of a lock and then spin on that lock, which is slow with few cores.
    # Under the batch policy, a thread that wakes does not preempt another.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    joined, grids = None, {}
    while True:
        faulthandler.cancel_dump_traceback_later()
        world, module, name, arguments, seconds = pipe.recv()
        try:
            faulthandler.dump_traceback_later(seconds - 1)  # prints where a rank hangs, just before it is killed
            if world != joined:
                grids.clear()
                if dist.is_initialized():
                    dist.destroy_process_group()
                    _clear_sharding_prop_cache()  # DTensor's cache holds meshes with the destroyed groups
                ranks, transport, rendezvous = joined = world
                os.environ["FUSEDTP_TRANSPORT"] = transport
                join_local(rank, ranks, rendezvous, DEVICE, timeout=TEST_SECONDS / 2)
            if "group" in arguments:
                arguments["group"] = dist.group.WORLD
            if key := arguments.get("grid"):
                arguments["grid"] = grids[key] = grids.get(key) or tp.Grid(**GRIDS[key][1])
            torch.manual_seed(0)
            getattr(importlib.import_module(module), name)(**arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())


class Pool:
    def __init__(self):
        self.workers, self.world, self.worlds = [], None, 0
        self.folder = tempfile.TemporaryDirectory()

    def run(self, ranks, transport, function, arguments):
        """Runs one test on `ranks` ranks, and returns the tracebacks by rank. A failure ends all the processes."""
        if DEVICE == "cuda" and self.world and self.world[:2] != (ranks, transport):
            # NCCL's settings, symmetric memory's counters and the meshes that DTensor has cached on the GPU's
            # backward thread last as long as a process. So on GPUs, each new process group gets new processes.
            self.stop()
        while len(self.workers) < ranks:
            ours, theirs = context().Pipe()
            process = context().Process(target=_serve, args=(len(self.workers), theirs))
            process.start()
            theirs.close()
            self.workers.append((process, ours))
        if self.world is None or self.world[:2] != (ranks, transport):
            self.worlds += 1
            self.world = ranks, transport, os.path.join(self.folder.name, str(self.worlds))

        pending = {pipe: rank for rank, (_, pipe) in enumerate(self.workers[:ranks])}
        seconds = getattr(function, "seconds", TEST_SECONDS)
        for pipe in pending:
            pipe.send((self.world, function.__module__, function.__name__, arguments, seconds))
        failures, deadline = {}, time.monotonic() + seconds
        while pending and (ready := multiprocessing.connection.wait(pending, max(deadline - time.monotonic(), 0))):
            for pipe in ready:
                rank, failure = pending.pop(pipe), "the process died"
                with contextlib.suppress(EOFError, ConnectionError):
                    failure = pipe.recv()
                if failure:
                    failures[rank], deadline = failure, min(deadline, time.monotonic() + 1)
        if pending and not failures:
            failures = dict.fromkeys(pending.values(), "timed out")
        if failures:
            self.stop()
        return failures

    def stop(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers, self.world = [], None
