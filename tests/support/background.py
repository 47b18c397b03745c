"""Runs the tests that only wait for a compiler or a program, on whatever time the other tests leave the cores."""

import importlib
import inspect
import multiprocessing
import os
import signal
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from fusedtp.tools.launch import die_with_parent


def _step_back():
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that Ctrl-C reaches the compilers too
    os.nice(19)


def _call(module, name, parameters):
    function = getattr(importlib.import_module(module), name)
    with tempfile.TemporaryDirectory() as folder:
        known = {"tmp_path": Path(folder), **parameters}
        try:
            function(**{name: known[name] for name in inspect.signature(function).parameters})
        except BaseException:
            return traceback.format_exc()
    return None


class Background:
    def __init__(self):
        self.workers, self.runs = None, {}

    def start(self, key, function, parameters):
        """The first call forks, so it must come before any test has patched this process."""
        cores, forking = len(os.sched_getaffinity(0)), multiprocessing.get_context("fork")
        self.workers = self.workers or ProcessPoolExecutor(cores, forking, _step_back)
        self.runs[key] = self.workers.submit(_call, function.__module__, function.__name__, parameters)

    def failure(self, key):
        return self.runs[key].result()

    def stop(self):
        if self.workers:
            self.workers.shutdown(cancel_futures=True)
