"""The commands that users run, each from start to end."""

import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from fusedtp import functional
from fusedtp.native import tuning_file
from fusedtp.tools.check import operations

from support import ROOT, on_both_transports, on_ranks, soak
from support.commands import forked, python

TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]


@pytest.fixture(params=[forked, soak(python)])
def run(request):
    return request.param


@pytest.mark.cpu
def test_check():
    output = python("-m", "fusedtp", "check")
    assert "path: native schedules" in output and output.count("  pass") >= 10 and "\nPASS" in output


@pytest.mark.cpu
def test_check_a_model(run, tmp_path):
    config = pytest.importorskip("transformers").Gemma2Config().to_json_string()
    (tmp_path / "config.json").write_text(config, encoding="utf-8-sig")
    output = run("-m", "fusedtp", "check", "--model", tmp_path)
    assert "Gemma2ForCausalLM" in output and "gradient of model.norm.weight" in output and "\nPASS" in output
    for broken in (config[:-9], '{"model_type": "autoformer"}'):
        (tmp_path / "config.json").write_text(broken)
        output = run("-m", "fusedtp", "check", "--model", tmp_path, succeeds=False)
        assert output.count("check: expected --model") == 1 and "Traceback" not in output


LEAVING = """
import sys, weakref
import torch.distributed as dist
import fusedtp as tp
from fusedtp.tools import launch

def work(stops):
    grid = tp.Grid()
    (tp.ColumnLinear(4, 4, grid=grid).weight * 2).full_tensor()
    if stops:
        launch.stop("stopped")

launch.join_local(0, 1, sys.argv[1], "cpu", 60)
group = weakref.ref(dist.group.WORLD)
try:
    launch._run_and_leave(work, (sys.argv[2] == "True",))
except SystemExit as error:
    print("status", error.code)
print("group:", group())
"""


@pytest.mark.cpu
@pytest.mark.parametrize("stops", [False, True])
def test_a_command_frees_its_group(tmp_path, stops):
    """Or Gloo's threads race with the interpreter's exit."""
    (tmp_path / "leave.py").write_text(LEAVING)
    output = forked(tmp_path / "leave.py", tmp_path / "rendezvous", stops)
    assert "group: None" in output and ("stopped" in output) == ("status 2" in output) == stops


@on_ranks(2)
@on_both_transports
def test_check_fails_on_a_wrong_result(group):
    right = functional.matmul_all_reduce
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(functional, "matmul_all_reduce", lambda *a, **k: right(*a, **k) * (1 + 1e-9 * group.rank()))
        operations._check()


@pytest.mark.cpu
def test_demo_offline(run, tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "text").write_text((ROOT / "README.md").read_text())
    script = ["examples/finetune.py", "--model", "tiny", "--text", tmp_path / "text", "--steps", 3]
    on_two_ranks, alone = run(*TORCHRUN, "--nproc-per-node", 2, *script), run(*script)
    assert "Grid('1d', y=2)" in on_two_ranks and "They match" in on_two_ranks and "They match" in alone
    assert "readable UTF-8 file" in run("examples/finetune.py", "--text", tmp_path / "missing", succeeds=False)


@pytest.mark.cpu
def test_tune_then_plan(run, tmp_path):
    config, path = tmp_path / "config.json", tmp_path / "new" / "tuning.json"
    config.write_text('{"model_type": "gpt2", "n_embd": 32, "n_head": 4, "n_layer": 1, "vocab_size": 9}')
    workload = ["--config", config, "--length", 33]
    assert "[8/8]" in run("-m", "fusedtp", "tune", *workload, "--linear", 8, 16, "--repeats", 1, "--out", path)
    assert len(tuning_file.read(path)[0].choices) == 8
    assert "measured on 2 ranks" in run("-m", "fusedtp", "plan", *workload, "--ranks", 2, "--tuning", path)
    refusal = run("-m", "fusedtp", "tune", "--out", config, succeeds=False)
    assert refusal.count("Nothing was stored") == 1 and "gpt2" in config.read_text()


@pytest.mark.cpu
@pytest.mark.soak
def test_an_example_from_the_command_line():
    output = python(*TORCHRUN, "--nproc-per-node", 4, "examples/vit.py", "--grid", "2d", "--steps", 2)
    assert "match the dense model's" in output


@pytest.mark.cpu
@pytest.mark.soak
def test_two_nodes_under_torchrun_resume_a_checkpoint(run, tmp_path):
    pytest.importorskip("transformers")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        launch = ["-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1]]
    script = ["examples/data_parallel.py", "--steps", 3, "--checkpoint", tmp_path / "run"]
    with ThreadPoolExecutor() as nodes:
        first, _ = nodes.map(lambda node: run(*launch, "--nnodes", 2, "--node-rank", node, *script, "--tp", 2), (0, 1))
    second = run(*launch, *script, "--tp", 1)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", first + second)]
    assert len(losses) == 6 and losses[3] < losses[0] - 0.5
