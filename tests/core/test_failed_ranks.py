"""Dead and stalled ranks, damaged headers and Ctrl-C, with real processes on both CPU transports."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fusedtp as tp
from fusedtp._core import autograd, headers
from fusedtp.functional import all_gather
from fusedtp.tools.launch import die_with_parent, join_local

from support import ROOT, on_both_transports, on_ranks, pool, raises_everywhere, same, soak

pytestmark = pytest.mark.cpu
TIMEOUT = 1.5


def victim_or_witness(rank, rendezvous, transport, fate, even, reports):
    die_with_parent()
    os.environ["FUSEDTP_TRANSPORT"] = transport
    join_local(rank, 4, rendezvous, "cpu", 120)
    grid = tp.Grid("2d", even=even)
    layer, x = tp.ColumnLinear(4, 4, grid=grid), torch.ones(2, 2)
    layer(x)
    dist.barrier()
    for group in (dist.group.WORLD, *grid.mesh.get_all_groups()):
        group.set_timeout(timedelta(seconds=TIMEOUT))
    if rank == 0:  # after the headers, in the middle of the operation
        autograd.SummaSchedule.run = lambda *_: os.kill(os.getpid(), fate)
        layer(x)

    seconds = []
    for calls in (10, 1):  # a rank that does not talk to the victim finds out a call or two later
        start = time.monotonic()
        with pytest.raises(RuntimeError) as caught:
            for _ in range(calls):
                layer(x)
        seconds.append(time.monotonic() - start)
    reports.put((*seconds, str(caught.value)))
    signal.pause()  # an exit would tell the others sooner


@pytest.mark.parametrize("transport", ["c10d", "peer"])
@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stalled"])
@pytest.mark.parametrize("even", [True, False], ids=["even", "headers"])
def test_the_others_raise_and_later_calls_fail_at_once(tmp_path, transport, fate, even):
    context = pool.context()
    reports = context.Queue()
    arguments = str(tmp_path / "rendezvous"), transport, fate, even, reports
    processes = [context.Process(target=victim_or_witness, args=(rank, *arguments)) for rank in range(4)]
    try:
        for process in processes:
            process.start()
        outcomes = [reports.get(timeout=60) for _ in range(3)]
    finally:
        for process in processes:
            process.kill()
            process.join()
    for first, second, message in outcomes:
        assert first < TIMEOUT + 2 and second < TIMEOUT / 2 and "an earlier operation failed" in message


@on_ranks(2)
@on_both_transports
def test_a_peers_sizes_are_checked_before_anything_is_allocated(group):
    x, write = torch.ones(3, 2), headers._write

    def forged(sizes):
        return lambda op, describe: write(op, lambda: (describe()[0], sizes))

    faults = [(forged(sizes), "rank 1 sent a damaged header") for sizes in ([-1], [1 << 60], [2.5], ["3"])]
    faults.append((lambda *header: write(*header).replace(b"[3]", b"[9]"), "rank 1 sent a damaged header"))
    faults.append((lambda *_: bytes(range(256)) * 4, "rank 1 sent a damaged header"))
    faults.append((forged([]), "as many sizes from every rank"))
    for fault, message in faults:
        with mock.patch.object(headers, "_write", fault if group.rank() else write):
            raises_everywhere(ValueError, message, lambda: all_gather(x, 0, group=group))
        same(all_gather(x, 0, group=group), torch.ones(6, 2))


def session_members(session):
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, _, its_session = path.read_text().rpartition(")")[2].split()[:4]
            found += [path.parent] if int(its_session) == session and state != "Z" else []
    return found


@pytest.mark.parametrize("transport", [soak("c10d"), "peer"])
def test_ctrl_c_leaves_no_process_and_no_shared_memory(tmp_path, transport):
    names = set(os.listdir("/dev/shm"))
    command = [sys.executable, "-m", "fusedtp", "tune", "--linear", "64", "64", "--repeats", "100000"]
    environment = os.environ | {"FUSEDTP_TRANSPORT": transport, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(
        [*command, "--out", tmp_path / "tuning.json"],
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits SIG_IGN
    ) as process:
        try:
            while "Measuring" not in (line := process.stdout.readline()):
                assert line
            mapping = [
                member for member in session_members(process.pid) if "/dev/shm/#" in (member / "maps").read_text()
            ]
            assert len(mapping) == (2 if transport == "peer" else 0)
            os.killpg(process.pid, signal.SIGINT)  # as a terminal does
            output = process.communicate(timeout=30)[0]  # returns once every process has closed the pipe
        finally:
            process.kill()
    deadline = time.monotonic() + 10
    while session_members(process.pid):
        assert time.monotonic() < deadline
    assert process.returncode == 130 and "Traceback" not in output
    assert set(os.listdir("/dev/shm")) <= names and not [*tmp_path.glob("fusedtp-*"), *tmp_path.glob("*tuning*")]


@on_ranks(2)
@on_both_transports
def test_a_destroyed_group_leaves_no_threads(group):
    def threads():
        return {path.name for path in Path("/proc/self/task").iterdir()}

    before, fresh = threads(), dist.new_group()
    its_own = threads() - before
    all_gather(torch.ones(2), 0, group=fresh)
    dist.barrier()
    dist.destroy_process_group(fresh)
    del fresh
    deadline = time.monotonic() + 5  # a joined thread stays listed for a moment
    while threads() & its_own:
        assert time.monotonic() < deadline
    assert its_own
