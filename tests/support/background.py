"""Runs the tests marked `background` in processes of the lowest priority, while the other tests go on."""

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


def _lower_priority():
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # so that Ctrl-C reaches the compilers too
    os.nice(19)


def _call(module, name, parameters):
    """Runs one test, and returns its traceback if it fails."""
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
        """The first call forks the workers, so it must come before any test has patched this process."""
        cores, forking = len(os.sched_getaffinity(0)), multiprocessing.get_context("fork")
        self.workers = self.workers or ProcessPoolExecutor(cores, forking, _lower_priority)
        self.runs[key] = self.workers.submit(_call, function.__module__, function.__name__, parameters)

    def failure(self, key):
        """Waits for the test, and returns its traceback, or None if it passed."""
        return self.runs[key].result()

    def stop(self):
        if self.workers:
            self.workers.shutdown(cancel_futures=True)
