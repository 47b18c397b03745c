"""The cost model against times worked out by hand, and the planner that is built on it."""

import dataclasses
import json
import os
import re
import tracemalloc

import pytest
import torch

from bench.traffic import linear_elements
from fusedtp.native import C
from fusedtp.native.tuning_file import Machine, Nodes, Problem
from fusedtp.tools import make_parser
from fusedtp.tools.planner import model_sizes, search
from fusedtp.tools.planner.job import Job
from fusedtp.tools.planner.step_time import make_cluster, predict_step

pytestmark = pytest.mark.cpu
LLAMA = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
LLAMA_70B = LLAMA | {
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2, "vocab_size": 32000}
SMALL = model_sizes.Sizes(3, 64, 256, heads=8, kv_heads=8, head_dim=8, vocabulary=128, gated=True, tied=False)
LAYER, TABLE, TOKENS = 4 * 64 * 64 + 3 * 64 * 256, 64 * 128, 8 * 32  # its weights, and 8 samples of 32
GRIDS_OF_8 = ({"y": 8}, {"depth": 2, "row": 2, "col": 2}, {"x": 2, "y": 2, "z": 2}, {"x": 4, "y": 1, "z": 2})
GIVEN = ["--tflops", "600", "--inside", "300"]
PLAIN = ["--no-fused-loss", "--no-recompute", "--memory", "1000000"]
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


@pytest.mark.parametrize("fused_loss", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("axes", GRIDS_OF_8, ids=str)
def test_with_free_links_every_grid_takes_the_dense_flops_over_its_ranks(axes, recompute, fused_loss):
    flops = 6 * TOKENS * (3 * LAYER + TABLE) + 3 * 7 * TOKENS * 32 * 64
    flops += recompute * 3 * 2 * TOKENS * (LAYER + 32 * 64)
    job = Job(SMALL, axes, 8, 32, 2, replicas=2, shards=2, recompute=recompute, fused_loss=fused_loss)
    step = predict_step(job, IDEAL, Nodes(4, 1e20, 1e20))
    assert step.seconds == pytest.approx(flops / 8 / IDEAL.flops)


def test_experts_take_the_flops_of_the_chosen_ones():
    def seconds(model):
        return predict_step(Job(model, {"y": 4}, 8, 32, 2), IDEAL, Nodes(4, 1e20, None)).seconds

    experts = model_sizes.Experts(layers=2, count=16, chosen=3, inner=64, shared=64)  # together as wide as the MLP
    assert seconds(dataclasses.replace(SMALL, experts=experts)) == pytest.approx(seconds(SMALL))


@pytest.mark.parametrize("axes", GRIDS_OF_8, ids=str)
def test_the_cost_models_traffic_is_that_of_the_formulas(axes):
    def sent(*linears):
        return 2 * sum(linear_elements(axes, column, TOKENS, k, n)["sent"] for column, k, n in linears)

    step = predict_step(Job(SMALL, axes, 8, 32, 2), IDEAL, Nodes(4, 1e3, 1e2))
    assert step.sent_bytes == pytest.approx(3 * sent(*SMALL.linears()) + sent((True, 64, 128)))


def test_a_linears_time_is_that_of_the_schedule_that_a_run_would_choose():
    gpu = Machine(6.5e14, 3.2e11, 1.2e-5, 4e-6, 0, 0, 0, 8e10, 2.6e12, 132, 24)
    cluster, axes = make_cluster(gpu, Nodes(8, 3.2e11, None), 8, 2), (C.Line(1, 1), C.Line(8, 1), C.Line(1, 1))
    for schedule, features in (("gather", (4096, 14336)), ("scatter", (14336, 4096))):
        problem = Problem(schedule, 8, 8192, 4096, 1792).native(2)
        chosen, whole = (C.predict_seconds(problem, gpu.native(), pieces) for pieces in (None, 0))
        passes = cluster.linear(*axes, schedule == "gather", C.LinearSizes(1, 8192, *features))
        assert passes.forward.seconds == pytest.approx(chosen) and chosen < whole


@pytest.mark.parametrize(
    ("replicas", "shards", "layer", "table", "over_the_network"),
    [  # bytes sent for each weight: it is gathered in 2 bytes, twice for a layer, and its gradient is summed in 4
        (1, 4, 3 / 4 * 8, 3 / 4 * 6, 1 / 3),
        (4, 1, 3 / 4 * 8, 3 / 4 * 8, 1 / 3),
        (2, 2, 4 + 2, 3 + 2, None),
    ],
)
def test_data_parallel_transfers(replicas, shards, layer, table, over_the_network):
    def step(inside, between):
        return predict_step(Job(SMALL, {"y": 1}, 8, 32, 2, replicas, shards), IDEAL, Nodes(2, inside, between))

    sent = 3 * LAYER * layer + 2 * TABLE * table
    assert step(1, 1).sent_bytes == pytest.approx(sent)
    crossing = sent * over_the_network if over_the_network else 2 * (3 * LAYER + 2 * TABLE)
    assert step(1e20, 1).seconds == pytest.approx(crossing, rel=1e-3)
    # On fast links, the transfers of all layers but one are hidden.
    exposed = step(1e7, 1e20).seconds - step(1e20, 1e20).seconds
    assert 0 < exposed < sent / 1e7 / 2


def test_llama_70b_on_64_h100s(plan):
    arguments = ["--gpus", 64, "--batch", 8, "--length", 4096]
    report = plan(*arguments, "--json", config=LLAMA_70B)
    rows, state = report["predicted"], 70.5e9 * 16
    assert [row["tokens_per_second"] for row in rows] == sorted(
        (row["tokens_per_second"] for row in rows), reverse=True
    )
    for row in rows:
        assert row["ranks"] * row["data_parallel"] == 64 and row["replicas"] * row["shards"] == row["data_parallel"]
        assert state * row["replicas"] / 64 < row["memory_bytes"] <= 79 * 2**30 - row["allowance_bytes"]
        assert row["tokens_per_second"] == pytest.approx(row["data_parallel"] * 8 * 4096 / row["seconds"])
        assert row["tokens_per_second"] < 64 * 650e12 / (6 * 69e9)
    assert rows[0]["ranks"] <= 8 and rows[0]["shards"] > 1 and rows[0]["fused_loss"]
    assert report["left_out"]["8 replicas x Grid('1d')"].endswith("GiB a rank with recomputation")
    assert f"Fastest: {rows[0]['data_parallel']} data-parallel grids" in plan(*arguments, config=LLAMA_70B)
    assert plan("--gpus", 64, config=LLAMA_70B).count("64 shards x") == 1


def test_data_parallelism_is_planned_only_over_grids_that_fully_shard_takes(plan):
    report = plan("--gpus", 64, "--batch", 8, "--json", config=LLAMA_70B)
    kinds = {row["grid"] for row in report["predicted"] if row["data_parallel"] > 1}
    assert {"Grid('1d')", "Grid('2d')", "Grid('3d', shape=(1, 2, 2))"} <= kinds
    assert all(re.fullmatch(r"Grid\('[12]d'\)|Grid\('3d', shape=\(1, .*", grid) for grid in kinds)
    assert "x above 1" in report["left_out"]["16 shards x Grid('3d', shape=(2, 2, 1))"]
    assert "two axes" in report["left_out"]["8 shards x Grid('2.5d', depth=2)"]
    assert "Grid('3d', shape=(2, 8, 4))" in {row["grid"] for row in report["predicted"]}


def test_a_million_tokens_are_planned(plan, capsys):
    lengths = 2**20 - 1, 2**20, 2**24
    rows = [plan("--ranks", 8, "--length", length, *GIVEN, *PLAIN, "--json")["predicted"][0] for length in lengths]
    assert rows[1]["seconds"] == pytest.approx(rows[0]["seconds"], rel=1e-3)
    assert 16 < rows[2]["seconds"] / rows[1]["seconds"] < 16**2
    with pytest.raises(SystemExit):
        plan("--ranks", 8, "--length", 2**24 + 1, *GIVEN)
    assert f"from 1 to {2**24}" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--config", "--tuning"])
def test_a_huge_or_endless_file_is_refused_unread(plan, tmp_path, flag):
    with (tmp_path / "huge").open("wb") as huge:
        huge.truncate(2 << 30)  # with no blocks on the disk
    tracemalloc.start()
    try:
        for path in (tmp_path / "huge", "/dev/zero"):
            with pytest.raises(SystemExit, match=f"{path}.* at most 16 MiB"):
                plan("--ranks", 4, *GIVEN, flag, path)
            assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def test_a_config_may_come_through_a_pipe():
    reader, writer = os.pipe()
    with open(reader), open(writer, "w") as stream:
        json.dump(LLAMA, stream)
        stream.close()
        assert model_sizes.load(f"/dev/fd/{reader}") == LLAMA


def test_recomputation_is_taken_only_where_it_is_needed(plan):
    def row(*arguments):
        rows = plan("--gpus", 8, "--ranks", 1, "--length", 8192, "--allowance", 1, "--json", *arguments)["predicted"]
        return next(row for row in rows if row["shards"] == 8)

    roomy = row()
    needed = roomy["memory_bytes"] / 2**30 + 1
    tight = row("--memory", needed - 0.01)
    assert row("--memory", needed + 0.01) == roomy and row("--recompute") == tight
    assert (roomy["recompute"], tight["recompute"]) == (False, True)
    assert 1.2 < tight["seconds"] / roomy["seconds"] < 4 / 3
    assert row("--no-fused-loss")["memory_bytes"] != roomy["memory_bytes"]
    with pytest.raises(SystemExit, match="no grid fits"):
        row("--memory", needed - 0.01, "--no-recompute")


def test_ranks_alone_plans_a_job_of_one_grid(plan):
    alone = plan("--ranks", 4, "--batch", 4, "--json")
    assert alone == plan("--ranks", 4, "--gpus", 4, "--batch", 4, "--json")
    assert {(row["data_parallel"], row["fused_loss"]) for row in alone["predicted"]} == {(1, True)}
    assert alone["hardware"]["source"] == "round figures for H100s"
    plain = plan("--ranks", 4, "--batch", 4, *PLAIN, "--json")["predicted"]
    assert {(row["recompute"], row["fused_loss"]) for row in plain} == {(False, False)}


def test_the_allowance_counts_communicators_and_peer_buffers(plan):
    rows = plan("--gpus", 16, "--ranks", 8, "--batch", 2, "--json")["predicted"]
    row = next(row for row in rows if (row["grid"], row["shards"]) == ("Grid('1d')", 2))
    assert row["allowance_bytes"] == pytest.approx(2 * 2**30 + 3 * 2 * 2048 * 4096 * 2 + row["memory_bytes"] / 10)


def test_experts_are_planned_in_1d_with_all_their_weights(plan):
    report = plan("--gpus", 32, "--batch", 4, "--json", config=MIXTRAL)
    assert {row["grid"] for row in report["predicted"]} == {"Grid('1d')"}
    assert min(row["memory_bytes"] for row in report["predicted"]) > 46.7e9 * 16 / 32
    assert report["left_out"]["8 shards x Grid('2d')"] == "experts need the 1D grid"
    assert "32 shards x Grid('1d')" in report["left_out"]  # 8 experts do not spread over 32 shards


@pytest.mark.parametrize("arguments", [["--ranks", 5040, "--batch", 5040], ["--gpus", 720720]], ids=str)
def test_many_ranks_leave_few_grids_to_simulate(plan, monkeypatch, arguments):
    simulated = []
    monkeypatch.setattr(search, "predict_step", lambda *given: simulated.append(given) or predict_step(*given))
    tiny = LLAMA | {"hidden_size": 24, "intermediate_size": 22, "num_attention_heads": 8, "num_key_value_heads": 4}
    assert plan(*arguments, *GIVEN, "--between", 45, "--json", config=tiny)["predicted"]
    assert len(simulated) < 400  # of thousands


def test_a_slow_network_keeps_activations_inside_the_nodes(plan):
    report = plan("--ranks", 32, "--batch", 64, *GIVEN, *PLAIN, "--between", 5, "--json")
    seconds = {row["grid"]: row["seconds"] for row in report["predicted"]}
    assert list(seconds.values()) == sorted(seconds.values())
    assert seconds["Grid('3d', shape=(4, 8, 1))"] < seconds["Grid('1d')"] / 4


def test_grids_that_do_not_fit_are_left_out_with_the_reason(plan):
    arguments = ["--ranks", 64, "--batch", 64, *GIVEN, *PLAIN, "--between", 40]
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
        (["--tflops", 1], LLAMA, "expected --inside"),
        ([*GIVEN, "--gpus-per-node", 2], LLAMA, "expected --between"),
        (["--tuning", "missing.json"], LLAMA, "missing.json cannot be read"),
        (GIVEN, LLAMA | {"model_type": "jamba"}, "model_type among .* got 'jamba'"),
        ([*GIVEN, "--gpus", 6], LLAMA, "expected --ranks to divide --gpus, got 4 and 6"),
        ([*GIVEN, "--gpus", 16], LLAMA, "expected --between"),
        ([*GIVEN, "--fused-loss"], LLAMA | {"model_type": "vit"}, "expected a language model"),
        *[
            (GIVEN, LLAMA | {"tie_word_embeddings": value}, f"tie_word_embeddings in .* true or false.* got {value!r}")
            for value in ("false", "true", "", 0, 1)
        ],
        (GIVEN, LLAMA | {"num_hidden_layers": True}, "num_hidden_layers in .* got True"),
        (GIVEN, LLAMA | {"num_key_value_heads": 5}, "num_key_value_heads in .* a divisor of the 32 heads, got 5"),
        (GIVEN, MIXTRAL | {"num_local_experts": "8"}, "num_local_experts in .* got '8'"),
        (GIVEN, MIXTRAL | {"num_experts_per_tok": 9}, "num_experts_per_tok in .* at most the 8 experts"),
        (GIVEN, MIXTRAL | {"model_type": "qwen3_moe", "mlp_only_layers": "[0]"}, "mlp_only_layers in .* a list"),
        (GIVEN, LLAMA | {"hidden_size": "4096"}, "hidden_size in .* a positive integer, got '4096'"),
        (GIVEN, [], "model_type among"),
    ],
)
def test_bad_input(plan, arguments, config, message):
    with pytest.raises(SystemExit, match=message):
        plan("--ranks", 4, *arguments, config=config)


def test_it_asks_for_gpus_or_ranks(plan):
    with pytest.raises(SystemExit, match="expected --gpus, for a whole job, or --ranks"):
        plan(*GIVEN)


@pytest.mark.parametrize("family", sorted(set(model_sizes.FAMILIES) - {"vit"}))
def test_a_config_is_read_as_transformers_reads_it(family, tmp_path):
    """The file has only the keys that we require, so this also holds our defaults to theirs."""
    transformers = pytest.importorskip("transformers")
    given = {"hidden_size": 128, "num_attention_heads": 64, "num_hidden_layers": 4, "vocab_size": 50}
    given |= {} if family == "gpt2" else {"intermediate_size": 40}
    given |= {"num_experts": 4, "num_experts_per_tok": 2} if family in model_sizes.WITH_EXPERTS else {}
    given |= (
        {"moe_intermediate_size": 24, "decoder_sparse_step": 2, "mlp_only_layers": [0, 1]} if "_moe" in family else {}
    )
    given |= {"shared_expert_intermediate_size": 16} if family == "qwen2_moe" else {}
    (tmp_path / "config.json").write_text(json.dumps(given | {"model_type": family}))
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    matrices = [each for name, each in model.named_parameters() if each.dim() > 1 and "wpe" not in name]
    job = Job(model_sizes.read(str(tmp_path)), {"y": 1}, 1, 1, 2)
    weights = job.both_tables + sum(count * job.weights(layer) for count, layer in job.model.kinds())
    assert weights == sum(each.numel() for each in matrices if len(each) > 1)
