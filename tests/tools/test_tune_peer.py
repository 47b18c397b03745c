"""How `tune` decides whether to use peer memory."""

import argparse
import dataclasses
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import fusedtp as tp
from fusedtp.native import tuning_file
from fusedtp.tools import launch
from fusedtp.tools.tune import peer
from fusedtp.tools.tune.peer import NCCL, PeerTrial

from support import FIXTURES_FOLDER, from_all, on_ranks

FIXTURE = FIXTURES_FOLDER / "tuning-format-3.json"
SETUP = dataclasses.replace(tuning_file.read(FIXTURE)[0], peer=None)
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.mark.cpu
def test_an_isolated_process_reports_its_end_and_forgets_torchrun(tmp_path, monkeypatch):
    (tmp_path / "program.py").write_text(
        "import os, sys, time; time.sleep(int(sys.argv[1])); sys.exit(os.getenv('RANK') or os.getenv('WORDS'))"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("RANK", "3")
    assert launch.run_isolated(["program", "0"], 60) == ""
    assert launch.run_isolated(["program", "0"], 60, WORDS="no memory") == "It ended with status 1:\nno memory"
    assert launch.run_isolated(["program", "60"], 1) == "It did not finish in 1 s."


@pytest.mark.gpu
@two_gpus
def test_tune_stores_peer_results_and_a_failure_takes_it_back(tmp_path, monkeypatch):
    path = tmp_path / "tuning.json"
    command = [sys.executable, "-m", "fusedtp", "tune", "--ranks", "2", "--linear", "64", "128", "--length", "256"]
    settings = {"FUSEDTP_TRANSPORT": "auto", "FUSEDTP_NCCL_MAX_CTAS": "8"}
    done = subprocess.run(
        [*command, "--repeats", "1", "--out", path], env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Peer memory: passed" in done.stdout, done.stdout + done.stderr
    (setup,) = tuning_file.read(path)
    for direction in ("forward", "backward"):
        assert (f", {direction}: ring" in done.stdout or f", {direction}: fused" in done.stdout) == any(
            choice.pieces for choice in getattr(setup.peer, direction)
        )

    monkeypatch.setenv("FUSEDTP_MULTI_HOST", "1")  # the new processes find no peer memory
    options = argparse.Namespace(grid="1d", batch=1, length=256, sequence_parallel=True, repeats=1)
    peer.tune(options, [(True, 64, 128)], path)
    (failed,) = tuning_file.read(path)
    assert "more than one host" in failed.peer.failure and failed.choices == setup.choices


@pytest.mark.gpu
@on_ranks(2)
@pytest.mark.parametrize("sequence_parallel", [True, False])
def test_each_direction_is_held_against_dense_before_it_is_timed(group, sequence_parallel):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUSEDTP_TRANSPORT", "auto")
        grid = tp.Grid(sequence_parallel=sequence_parallel)
        for column in (True, False):
            trial = PeerTrial(grid, column, (2, 256, 32), 48, torch.bfloat16)
            problems = trial.problems(SETUP)
            assert len(problems) == 1 + sequence_parallel
            for direction, problem in problems.items():
                winners, seconds = trial.wins(SETUP, direction, problem, repeats=1)
                assert (
                    len(set(from_all(tuple(winners)))) == 1
                    and {NCCL, *(each for each in winners if each.pieces)} <= seconds.keys()
                    and len(seconds) > 3
                )
                for expected in [trial.expected] if direction == "forward" else trial.expected_gradients:
                    right = expected.clone()
                    expected[0] += dist.get_rank() * right.abs().max()
                    with pytest.raises(ArithmeticError, match="off from dense"):
                        trial.wins(SETUP, direction, problem, repeats=1)
                    expected.copy_(right)
