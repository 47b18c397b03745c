"""The benchmarks run, compare like with like, and say what they left out. No test here judges a speed."""

import importlib.util
import json
import re
import subprocess

import pytest
import torch
import torch.distributed as dist
from torch.distributed._symmetric_memory import _test_mode

import fusedtp as tp
from bench import contenders, megatron, summary
from bench.harness import Bench
from fusedtp.tools import make_parser

from support import DEVICE, emulator, on_ranks, same, soak
from support.commands import forked, python

SIZES = {"hidden_size": 48, "intermediate_size": 101, "num_attention_heads": 3, "num_key_value_heads": 1}
LLAMA = SIZES | {"model_type": "llama", "num_hidden_layers": 2, "vocab_size": 77}


@pytest.fixture
def workload(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    return "--config", tmp_path, "--batch", 2, "--length", 33, "--quick", "--out", tmp_path


def rows(folder, suite):
    return json.loads((folder / f"{suite}.json").read_text())["rows"]


@pytest.mark.cpu
def test_a_config_gives_the_shapes_and_a_table_ends_the_run(workload, tmp_path):
    output = forked("-m", "fusedtp", "bench", *workload)
    before, _, table = output.rpartition("\nSuite ")
    table, _, throughput = table.partition("\n\n")
    lines = table.splitlines()[1:]
    assert [line.split()[0] for line in lines] == ["step"] * 2 + ["layer"] + ["overlap"] * 3 + ["block", "loss"]
    assert throughput.count("tokens a second. Exposed communication is") == 2 and ", checkpointed: " in throughput
    assert not re.search(r"floor|goal|target|-\d+% hidden", output)
    rivals = {"stock", "Transformers' own", "DTensor", "DTensor, sequence parallel", "no communication"}
    assert rivals < set(rows(tmp_path, "step")[0]["seconds"])
    assert "48 x 101, 2 x 33 tokens" in lines[0] and "66 x 48 x 78" in lines[-1]
    assert "[7/7]" in before and "Skipped the 3D linear: it needs a cubic number of ranks, 8 or more, got 2" in before
    assert "Skipped torch's symmetric memory: it needs two or more real GPUs" in before
    assert ("megatron-core" in rows(tmp_path, "layer")[0]["speed_up"]) == bool(importlib.util.find_spec("megatron"))
    assert {"sequential", "local-first", "fusedtp, pieces=0"} < set(rows(tmp_path, "overlap")[0]["contenders"])
    assert "local-first" in (tmp_path / "speed-up-by-shape.svg").read_text()


@pytest.mark.parametrize("family", ["qwen3_moe", soak("mixtral")])
def test_the_step_takes_a_mixture(workload, family, tmp_path):
    """The suite itself raises if an expert misses its rows, or if the contenders' gradients differ."""
    experts = {"model_type": family, "num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | experts | {"head_dim": 16}))
    output = (forked if DEVICE == "cpu" else python)("-m", "fusedtp", "bench", "step", "--ranks", 2, *workload)
    assert output.count("tokens a second.") == 2
    *layers, experts = rows(tmp_path, "step")
    assert [row["benchmark"] for row in layers] == ["a layer of a step", "a layer of a step, checkpointed"]
    theirs = {f"Transformers, {name}" for name in ("all_to_all", "all_reduce", "own samples")}
    assert set(experts["seconds"]) == theirs | {"fusedtp", "fusedtp, whole", "fusedtp, split"}


@pytest.mark.soak
@emulator.only
def test_whole_experts_are_faster_on_the_modelled_clock(tmp_path, monkeypatch):
    for name, value in {"EMULATED_H100": "1", "EMULATED_GPUS": "4", "EMULATED_RACES": "0"}.items():
        monkeypatch.setenv(name, value)
    python("-m", "fusedtp", "bench", "mixture", "--quick", "--out", tmp_path)
    seconds = rows(tmp_path, "mixture")[-1]["seconds"]
    assert seconds["fusedtp"] == seconds["fusedtp, whole"] < seconds["fusedtp, split"] / 1.5


@pytest.mark.cpu
def test_the_cost_of_the_checks(workload, tmp_path):
    assert forked("-m", "fusedtp", "bench", "checks", *workload, "--length", 66).count("the checks add") == 4
    assert all(row["contenders"] == ["no checks", "fusedtp"] for row in rows(tmp_path, "checks"))


@pytest.mark.gpu
def test_the_usual_suites_on_gpus(workload, tmp_path):
    assert "Best rival" in python("-m", "fusedtp", "bench", "--ranks", 2, *workload)
    assert json.loads((tmp_path / "loss.json").read_text())["dtype"] == "torch.bfloat16"


@pytest.mark.gpu
@on_ranks(2)
def test_the_symmetric_rivals_give_the_layouts_of_the_stock_ones(group):
    """In torch's test mode, which runs its operators over NCCL."""
    torch.manual_seed(group.rank())
    x, weight = (torch.randn(shape, dtype=torch.float64, device=DEVICE) for shape in ((3, 4, 5), (6, 5)))
    with _test_mode():
        same(contenders.symmetric_column(x, [weight])()[0], contenders.gather_then_matmul(x, weight))
        same(contenders.symmetric_row(x, weight)(), contenders.matmul_then_collective(x, weight))


@pytest.mark.cpu
def test_the_grids_equal_their_blocking_rivals(workload, tmp_path):
    """A suite fails if its contenders' results differ."""
    forked("-m", "bench", "2.5d", "3d", *workload)
    assert [rows(tmp_path, suite)[0]["shape"] for suite in ("2.5d", "3d")] == [
        "68 tokens, 48 to 102",
        "72 tokens, 48 to 104",
    ]


@pytest.mark.soak
@pytest.mark.cpu
def test_under_torchrun(workload, tmp_path):
    launcher = "-m", "torch.distributed.run", "--nproc-per-node", 4, "--master-addr", "127.0.0.1"
    assert python(*launcher, "-m", "fusedtp", "bench", "summa", "2.5d", "norm", *workload).count("Best rival") == 1
    assert rows(tmp_path, "2.5d")[0]["benchmark"].startswith("2D linear")
    assert "compiled, not distributed" in rows(tmp_path, "norm")[1]["seconds"]


@pytest.mark.cpu
@pytest.mark.soak
@pytest.mark.parametrize("suite", ["timeline", "rates"])
def test_benchmarks_on_the_emulated_link(suite, tmp_path):
    if subprocess.run(["unshare", "--net", "--map-root-user", "true"], check=False).returncode:
        pytest.skip("this user may not make a network namespace")
    python("-m", "fusedtp", "bench", suite, "--link", "emulated", "--quick", "--out", tmp_path)
    if suite == "timeline":
        runs = json.loads((tmp_path / "timeline.json").read_text())["rows"][0]["runs"]
        assert len(runs["sequential"]["matmul"]) == 1 < len(runs["fusedtp"]["matmul"]) and runs["fusedtp"]["transfer"]
    plot = "timeline" if suite == "timeline" else "speed-up-by-link-rate"
    assert "emulated link" in (tmp_path / f"{plot}.svg").read_text()


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lyer", "got lyer"),
        ("--batch 2", "expected --config with --batch"),
        ("--config ./missing.json", "missing.json"),
        ("--out /dev/null/results", "expected --out to be a folder"),
    ],
)
def test_bad_options_are_refused_before_any_rank_starts(arguments, message, capsys):
    options = make_parser().parse_args(["bench", *arguments.split()])
    with pytest.raises(SystemExit):
        options.command(options)
    assert message in capsys.readouterr().err


@pytest.mark.cpu
def test_the_table_names_the_fastest_and_the_best_rival(tmp_path):
    def row(**seconds):
        return {
            "benchmark": "b",
            "shape": "s",
            "contenders": [name for name in seconds if name != "part"],
            "seconds": seconds,
            "quartiles": {name: [value - 0.1, value + 0.1] for name, value in seconds.items()},
            "speed_up": {name: value / seconds["fusedtp"] for name, value in seconds.items() if name != "fusedtp"},
        }

    results = {"hardware": "H", "dtype": "torch.float32", "link": "real", "skipped": ["x: y"]}
    results["rows"] = [
        row(slow=8, near=3, part=1, fusedtp=2),
        row(slow=8, near=1.9, fusedtp=2),
        {"benchmark": "traffic"},
    ]
    (tmp_path / "a.json").write_text(json.dumps(results))
    lines = summary.table(tmp_path, ["a"]).splitlines()
    assert lines[0] == "Skipped x: y"
    assert [line.split()[3:] for line in lines[-2:]] == [
        ["fusedtp", "2000.000", "near", "1.50x"],
        ["near", "1900.000", "near", "0.95x*"],
    ]


@on_ranks(2)
def test_a_package_that_one_rank_lacks_is_skipped_on_all(group):
    bench = Bench(torch.device(DEVICE), torch.float32, False, 2, True)
    assert bench.has("json", "it") and not bench.has(["json", "no_such_rival"][dist.get_rank()], "it")
    assert len(bench.skipped) == 1 and bench.skipped[0].startswith("it: rank 1 cannot import no_such_rival")


@pytest.mark.soak
@pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core")
@on_ranks(2, 4)
def test_an_mlp_equals_megatrons(group):
    torch.manual_seed(dist.get_rank())
    sizes = (5, 3, 24), (16, 24), (24, 16), (5, 3, 24)
    x, up, down, upstream = (torch.randn(size, dtype=torch.float64).to(DEVICE).requires_grad_() for size in sizes)
    hidden = tp.functional.all_gather_matmul(x, up, group=group, dim=0).tanh()
    ours = tp.functional.matmul_reduce_scatter(hidden, down, group=group, dim=0)
    with megatron.started(x.device):
        column, row = megatron.linear(up, column=True), megatron.linear(down, column=False)
        theirs = row(column(x)[0].tanh())[0]
        expected = [theirs, *torch.autograd.grad(theirs, (x, column.weight, row.weight), upstream)]
    actual = [ours, *torch.autograd.grad(ours, (x, up, down), upstream)]
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-12)
