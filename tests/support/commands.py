"""Runs a Python command line from the project's root, and returns what it printed."""

import functools
import os
import runpy
import subprocess
import sys
import tempfile

import torch.multiprocessing

from support import DEVICE, ROOT, pool

SEARCHED = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))  # keeps the emulator's folder
ENVIRONMENT = {"PYTHONPATH": SEARCHED, "GLOO_SOCKET_IFNAME": "lo"}
SECONDS = 240


def python(*arguments, succeeds=True):
    command, environment = [sys.executable, *map(str, arguments)], os.environ | ENVIRONMENT
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=SECONDS)
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done.stdout + done.stderr


def run_as_main(arguments, output):
    with open(output, "a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    os.chdir(ROOT)
    os.environ.update(ENVIRONMENT)
    start = torch.multiprocessing.start_processes
    torch.multiprocessing.start_processes = functools.partial(start, start_method="fork")
    sys.argv[:] = arguments[1:] if arguments[0] == "-m" else arguments
    (runpy.run_module if arguments[0] == "-m" else runpy.run_path)(sys.argv[0], run_name="__main__")


def forked(*arguments, succeeds=True):
    """Like `python`, but the command and its ranks are forks of a process that has imported torch and Transformers.
    Those imports take most of a command's time."""
    if DEVICE == "cuda":  # CUDA does not survive a fork
        return python(*arguments, succeeds=succeeds)
    with tempfile.NamedTemporaryFile("r") as output:
        process = pool.context().Process(target=run_as_main, args=(list(map(str, arguments)), output.name))
        process.start()
        process.join(SECONDS)
        status, text = process.exitcode, output.read()
        process.kill()
    assert status is not None and (status == 0) == succeeds, text
    return text
