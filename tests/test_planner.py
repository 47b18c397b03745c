"""The cost model against times worked out by hand, and the planner that is built on it."""

import dataclasses
import json

import pytest

from fusedtp.cli import make_parser
from fusedtp.native import C
from fusedtp.tuning import config
from fusedtp.tuning.file import Machine, Nodes, Problem
from fusedtp.tuning.planner import Cluster, predict_step

pytestmark = pytest.mark.cpu
LLAMA = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
GIVEN = ["--tflops", "600", "--inside", "300"]
IDEAL = Machine(flops=2**21, bandwidth=2**10, latency=0, launch=0, idle_rows=0, handling=0, streaming=0)


@pytest.fixture
def plan(tmp_path, capsys):
    def run(*arguments, config=LLAMA):
        (tmp_path / "config.json").write_text(json.dumps(config))
        options = make_parser().parse_args(["plan", "--config", str(tmp_path), *map(str, arguments)])
        options.command(options)
        output = capsys.readouterr().out
        return json.loads(output) if options.json else output

    return run


@pytest.mark.parametrize(
    ("schedule", "pieces", "afterwards", "seconds"),
    [
        ("gather", 0, 0, 15),  # the matmul takes 10 s, and a shard's transfer 5 s
        ("gather", 1, 0, 10),
        ("gather", 1, 3, 13),
        ("scatter", 0, 0, 15),
        ("scatter", 0, 7, 17),
        ("all_reduce", 1, 0, 20),
        ("all_reduce", 2, 0, 15),
        ("summa", 1, 0, 30),  # two steps of 10 s, after A's 10 s
    ],
)
def test_predictions(schedule, pieces, afterwards, seconds):
    problem = Problem(schedule, ranks=2, tokens=1024, travelling=10, staying=1024)
    assert C.predict_seconds(problem.native(1), IDEAL.native(), pieces, afterwards) == pytest.approx(seconds)


def test_a_ring_step_has_one_peers_rate_and_a_slice_the_whole_links():
    problem = Problem("gather", ranks=4, tokens=1024, travelling=12, staying=1024).native(1)
    machine = dataclasses.replace(IDEAL, pair_bandwidth=2**10 / 3).native()  # 12 s of matmul, and 9 s of transfers
    assert C.predict_seconds(problem, machine, 2, form=C.Form.sliced) == pytest.approx(4.5 + 12)
    assert C.predict_seconds(problem, machine, 1, form=C.Form.ring) == pytest.approx(27 + 3)


def test_gemms_take_whole_waves_of_the_multiprocessors_that_nccl_leaves():
    def seconds(tokens, ranks=1, pieces=0, **rates):
        wave = 2 * 4 * 128 * 256 * 64  # so one takes a second
        machine = dataclasses.replace(IDEAL, flops=wave, multiprocessors=4, **rates).native()
        return C.predict_seconds(Problem("gather", ranks, tokens, 64, 256).native(1), machine, pieces)

    assert [seconds(tokens) for tokens in (400, 512, 1024)] == pytest.approx([1, 1, 2])
    assert 1.3 < seconds(513) < 2
    # The other shard takes 2 s to arrive. Meanwhile the own one has half of the multiprocessors, or a quarter.
    slow = {"ranks": 2, "pieces": 1, "bandwidth": 512 * 64 / 2}
    assert [seconds(1024, nccl_multiprocessors=n, **slow) for n in (2, 3)] == pytest.approx([3, 3.5])


@pytest.mark.parametrize(
    ("schedule", "ranks", "tokens", "hidden", "width", "form"),
    [
        ("gather", 8, 8192, 4096, 1792, "sliced"),
        ("scatter", 8, 8192, 4096, 1792, "sliced"),
        ("gather", 8, 1024, 4096, 512, "whole"),
        ("scatter", 8, 1024, 4096, 512, "whole"),
        ("gather", 2, 200, 6, 4, "whole"),
        ("gather", 2, 8192, 4096, 512, "ring"),
    ],
)
def test_the_form_on_gpus(schedule, ranks, tokens, hidden, width, form):
    gpu = Machine(6.5e14, 3.2e11, 1.2e-5, 4e-6, 0, 0, 0, 6.4e11 / ranks, 2.6e12, 132, 24)
    assert C.best_choice(Problem(schedule, ranks, tokens, hidden, width).native(2), gpu.native()).form.name == form


def test_a_slight_predicted_gain_is_not_taken():
    problem = Problem("gather", ranks=2, tokens=1024, travelling=10, staying=1024).native(1)
    for bandwidth, pieces in ((2**14, 0), (2**13, 1)):  # the transfer is 3% and 6% of the matmul
        assert C.best_choice(problem, dataclasses.replace(IDEAL, bandwidth=bandwidth).native()).pieces == pieces


def test_with_free_links_every_grid_takes_the_dense_flops_over_its_ranks():
    model = config.Sizes(3, 64, 256, heads=8, kv_heads=8, head_dim=8, vocabulary=128, gated=True, tied=False)
    weights, tokens = 3 * (4 * 64 * 64 + 3 * 64 * 256) + 64 * 128, 8 * 32
    flops = 6 * tokens * weights + 3 * 7 * tokens * 32 * 64
    for axes in ({"y": 8}, {"depth": 2, "row": 2, "col": 2}, {"x": 2, "y": 2, "z": 2}, {"x": 4, "y": 1, "z": 2}):
        step = predict_step(Cluster(axes, IDEAL, Nodes(4, 1e20, 1e20), 2), model, 8, 32)
        assert step.seconds == pytest.approx(flops / 8 / IDEAL.flops)


def test_a_slow_network_keeps_activations_inside_the_nodes(plan):
    report = plan("--ranks", 32, "--batch", 64, *GIVEN, "--between", 5, "--json")
    seconds = {row["grid"]: row["seconds"] for row in report["predicted"]}
    assert list(seconds.values()) == sorted(seconds.values())
    assert seconds["Grid('3d', shape=(4, 8, 1))"] < seconds["Grid('1d')"] / 4


def test_grids_that_do_not_fit_are_left_out_with_the_reason(plan):
    arguments = ["--ranks", 64, "--batch", 64, *GIVEN, "--between", 40]
    report = plan(*arguments, "--memory", 25, "--sort", "memory", "--json")
    memory = [row["memory_bytes"] / 2**30 for row in report["predicted"]]
    assert memory == sorted(memory) and memory[0] > 8e9 * 16 / 64 / 2**30 and memory[-1] <= 25
    assert report["left_out"]["Grid('1d')"] == "it splits the 32 heads 64 ways"
    assert "GiB a rank" in report["left_out"]["Grid('2.5d', depth=16)"]
    with pytest.raises(SystemExit, match="no grid fits"):
        plan(*arguments, "--memory", 1)


def test_the_table_says_that_it_is_predicted(plan):
    gpt2 = {"model_type": "gpt2", "n_embd": 768, "n_head": 12, "n_layer": 6, "n_inner": None, "vocab_size": 50257}
    assert plan("--ranks", 1, "--tflops", 1, config=gpt2).startswith("Predicted, not measured")


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        ([], LLAMA, "Run `python -m fusedtp tune`, or pass --tflops"),
        (["--tflops", 1], LLAMA, "expected --inside"),
        ([*GIVEN, "--gpus-per-node", 2], LLAMA, "expected --between"),
        (["--tuning", "missing.json"], LLAMA, "missing.json cannot be read"),
        (GIVEN, LLAMA | {"model_type": "mixtral"}, "model_type among .* got 'mixtral'"),
        (GIVEN, LLAMA | {"hidden_size": "4096"}, "hidden_size in .* a positive integer, got '4096'"),
        (GIVEN, [], "model_type among"),
    ],
)
def test_bad_input(plan, arguments, config, message):
    with pytest.raises(SystemExit, match=message):
        plan("--ranks", 4, *arguments, config=config)
