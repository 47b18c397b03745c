"""The cost model against times worked out by hand, and the planner that is built on it."""

import contextlib
import dataclasses
import io
import json
import os
import re
import tracemalloc

import pytest
import torch
from torch.distributed.fsdp import FSDPModule
from torch.utils.flop_counter import FlopCounterMode

from bench import model as bench_model
from bench.traffic import linear_elements
from fusedtp.grid import scheme_of
from fusedtp.native import C
from fusedtp.native.tuning_file import Machine, Nodes, Problem
from fusedtp.tools import make_parser
from fusedtp.tools.planner import configs, memory, reader, search
from fusedtp.tools.planner.job import Job
from fusedtp.tools.planner.reader import Lora, Reader
from fusedtp.tools.planner.sizes import Attention, Experts, Head, Layer, Linear, Sizes, Weight
from fusedtp.tools.planner.step_time import make_cluster, predict_step

from support import DEVICE, from_all, on_ranks, soak
from support.families import small
from support.models import configuration
from support.published import DEEPSEEK_V3, GEMMA_3_27B, GPT_OSS_120B, LLAMA_70B, MIXTRAL
from support.published import LLAMA_8B as LLAMA

pytestmark = pytest.mark.cpu
LAYER, TABLE, TOKENS = 4 * 64 * 64 + 3 * 64 * 256, 64 * 128, 8 * 32  # SMALL's weights, and 8 samples of 32
LINEARS = Linear("column", 64, 192), Linear("row", 64, 64), Linear("column", 64, 512), Linear("row", 256, 64)
SMALL_LAYER = Layer((Weight(LAYER),), LINEARS, (Attention(8, 8, 8, 8),))
SMALL = Sizes(64, ((3, SMALL_LAYER),), (Weight(2 * TABLE),), Head(64, 128))
TINY = configuration("llama", heads=4).to_dict()
GRIDS_OF_8 = ({"y": 8}, {"depth": 2, "row": 2, "col": 2}, {"x": 2, "y": 2, "z": 2}, {"x": 4, "y": 1, "z": 2})
GIVEN = ["--tflops", "600", "--inside", "300"]
PLAIN = ["--no-fused-loss", "--no-recompute", "--memory", "1000000"]
READERS = {}
IDEAL = Machine(flops=2**21, bandwidth=2**10, latency=0, launch=0, idle_rows=0, handling=0, streaming=0)


def written(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.fixture
def plan(tmp_path, capsys, monkeypatch):
    """Runs the command. Each config is read once, whichever tests use it."""

    def read(source):
        if source != str(tmp_path):
            return Reader(source)
        if (text := (tmp_path / "config.json").read_text()) not in READERS:
            READERS[text] = Reader(source)
        READERS[text].source = source
        return READERS[text]

    def run(*arguments, config=LLAMA):
        capsys.readouterr()
        options = make_parser().parse_args(["plan", "--config", written(config, tmp_path), *map(str, arguments)])
        options.command(options)
        output = capsys.readouterr().out
        return json.loads(output) if options.json else output

    monkeypatch.setattr("fusedtp.tools.planner.command.Reader", read)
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


@pytest.mark.parametrize("whole", [False, True])
def test_experts_take_the_flops_of_the_chosen_ones(whole):
    def seconds(model):
        return predict_step(Job(model, {"y": 4}, 8, 32, 4, whole_experts=whole), IDEAL, Nodes(4, 1e20, None)).seconds

    shared = Linear("column", 64, 128), Linear("row", 64, 64)  # with three experts, as wide as the MLP
    routed = SMALL_LAYER._replace(linears=LINEARS[:2] + shared, experts=(Experts(16, 3, 64, 64),))
    assert seconds(dataclasses.replace(SMALL, kinds=((1, SMALL_LAYER), (2, routed)))) == pytest.approx(seconds(SMALL))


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
        assert configs.load(f"/dev/fd/{reader}") == LLAMA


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
    assert re.search("expected Grid..1d.. .* since .*experts", report["left_out"]["8 shards x Grid('2d')"])
    assert "32 shards x Grid('1d')" in report["left_out"]  # 8 experts do not spread over 32 shards


@pytest.mark.parametrize("arguments", [["--ranks", 5040, "--batch", 5040], ["--gpus", 720720]], ids=str)
def test_many_ranks_leave_few_grids_to_simulate(plan, monkeypatch, arguments):
    simulated = []
    monkeypatch.setattr(search, "predict_step", lambda *given: simulated.append(given) or predict_step(*given))
    tiny = LLAMA | {"hidden_size": 32, "intermediate_size": 22, "num_attention_heads": 8, "num_key_value_heads": 4}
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
        ([*GIVEN, "--gpus", 6], LLAMA, "expected --ranks to divide --gpus, got 4 and 6"),
        ([*GIVEN, "--gpus", 16], LLAMA, "expected --between"),
        ([*GIVEN, "--fused-loss"], configuration("vit").to_dict(), "expected a language model"),
        (["--lora-targets", "q_proj"], TINY, "expected --lora-rank with --lora-targets"),
        (["--lora-rank", 2, "--lora-targets", "nothing"], TINY, "nothing.* not found"),
        (["--lora-rank", 2, "--lora-targets", "lm_head", "--fused-loss"], TINY, "as when PEFT wraps it"),
        (GIVEN, TINY | {"model_type": "unheard_of"}, "a model_type that Transformers .* got 'unheard_of'"),
        (GIVEN, {"model_type": "t5", "num_layers": 1}, "got an encoder-decoder"),
        (GIVEN, {"model_type": "wav2vec2"}, "expected a model that reads input_ids"),
        *[(GIVEN, TINY | {"tie_word_embeddings": value}, "tie_word_embeddings.* bool") for value in ("false", "", 1)],
        (GIVEN, TINY | {"num_hidden_layers": True}, "num_hidden_layers.* int"),
        (GIVEN, TINY | {"num_hidden_layers": 0}, "expected a model with a list of layers"),
        (GIVEN, TINY | {"num_key_value_heads": 3}, "a trial of the model's code raised"),
        (GIVEN, TINY | {"intermediate_size": -1}, "negative dimension"),
        (GIVEN, MIXTRAL | {"num_local_experts": "8"}, "num_local_experts.* int"),
        (GIVEN, MIXTRAL | {"num_experts_per_tok": 9, "num_hidden_layers": 1}, "k out of range"),
        (GIVEN, MIXTRAL | {"model_type": "qwen3_moe", "mlp_only_layers": "[0]"}, "mlp_only_layers"),
        (GIVEN, TINY | {"hidden_size": "4096"}, "hidden_size.* int"),
        (GIVEN, [], "expected a model_type"),
    ],
)
def test_bad_input(plan, arguments, config, message):
    with pytest.raises(SystemExit, match=message):
        plan("--ranks", 4, *arguments, config=config)


def test_it_asks_for_gpus_or_ranks(plan):
    with pytest.raises(SystemExit, match="expected --gpus, for a whole job, or --ranks"):
        plan(*GIVEN)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_hidden_layers": 10**9}, "at most 1024 layers"),
        ({"model_type": "gemma3", "text_config": {"num_hidden_layers": 10**9}}, "at most 1024 layers"),
        ({"num_labels": 10**9}, "num_labels to be at most"),
        ({"model_type": "mixtral", "num_local_experts": 10**9}, "num_local_experts to be at most"),
        ({"intermediate_size": 10**9}, "sizes of at most .* in model.layers.0.mlp"),
        ({"vocab_size": 10**9}, "sizes of at most .* in model.embed_tokens"),
        ({"model_type": "gpt_neo", "num_layers": 2, "attention_types": [[["local"], 10**9]]}, "at most 1024 layers"),
        ({"model_type": "imagegpt", "max_position_embeddings": 10**6}, "buffers of at most"),
    ],
)
def test_an_oversized_model_is_refused_before_any_tensor_is_made(plan, monkeypatch, change, message):
    monkeypatch.setattr(reader, "TransformersSkeleton", None)
    with pytest.raises(SystemExit, match=message):
        plan("--ranks", 4, config=TINY | change)


# What is read from a model


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "deepseek_v3",
        "lfm2",
        *map(soak, ["gpt2", "gemma3_text", "gpt_oss", "qwen2_moe", "phi3", "gemma4_text"]),
    ],
)
def test_the_weights_and_the_flops_are_those_of_the_real_model(family, tmp_path):
    dense, length = small(family).float().cpu(), 16
    dense.config.attn_implementation = "eager"
    dense.set_attn_implementation("eager")
    dense.set_experts_implementation("eager")
    job = Reader(written(dense.config.to_dict(), tmp_path)).job({"y": 1}, 2, length, 4)
    weights = [(1, job.model.rest), *((count, layer.weights) for count, layer in job.model.kinds)]
    assert sum(count * job.elements(each)[0] for count, each in weights) == sum(p.numel() for p in dense.parameters())

    with FlopCounterMode(display=False) as counter:
        dense(input_ids=torch.arange(2 * length).view(2, length), use_cache=False).logits.sum().backward()
    # The planner counts a fused kernel's fifth matmul in attention's backward, and leaves out convolutions.
    assert predict_step(job, IDEAL, Nodes(1, None, None)).seconds * IDEAL.flops == pytest.approx(
        counter.get_total_flops(), rel=0.06
    )


def test_layers_that_return_a_tuple_are_read_once_for_each_kind(tmp_path):
    config = small("bamba", attn_layer_indices=[1]).config.to_dict()
    reader = Reader(written(config | {"num_hidden_layers": 12, "attn_layer_indices": [3, 7]}, tmp_path))
    assert sorted(reader.counts.values()) == [1, 1, 3, 3, 4]  # the attention layers, and the runs of mixers around them
    (layer,) = [layer for count, layer in reader.job({"y": 2}, 2, 16, 4).model.kinds if count == 10]
    assert [each.kind for each in layer.linears] == ["local", "row", "column", "row"]


@pytest.mark.parametrize(
    ("config", "batch", "layout"),
    [({"model_type": "qwen3_moe"}, 4, "whole"), soak(MIXTRAL, 4, "split")],
    ids=["qwen3_moe", "mixtral"],
)
def test_experts_get_the_layout_that_parallelize_would_choose(plan, config, batch, layout):
    config = config | {"num_hidden_layers": 2}
    report = plan("--gpus", 8, "--batch", batch, "--length", 4096, "--json", config=config)
    rows = {row["ranks"]: row for row in report["predicted"] if row["replicas"] == 1}
    assert (rows[8]["experts_layout"], rows[1]["experts_layout"]) == (layout, None)
    assert f"experts='{layout}'" in rows[8]["python"][-1] and "experts=" not in rows[1]["python"][-1]
    assert any(note.startswith("each rank has") and "expert" in note for note in rows[8]["notes"])


def test_a_llama_is_read_as_its_config_says(tmp_path):
    config = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 3}
    source = written(config | {"num_attention_heads": 8, "vocab_size": 128}, tmp_path)
    sizes = Reader(source).job({"y": 2}, 8, 32, 2).model
    ((count, layer),) = sizes.kinds
    assert (count, layer.attention, sizes.head) == (3, SMALL_LAYER.attention, SMALL.head)
    assert sizes.linears() == SMALL.linears() and set(layer.weights) == {Weight(LAYER), Weight(2 * 64, split=False)}
    assert bench_model.read(source) == bench_model.Model("64 x 256", 64, 64, 64, 256, 128, head_dim=8, layers=3)


@pytest.mark.parametrize(
    ("config", "gpus", "parameters", "kinds"),
    [
        (GPT_OSS_120B, 32, 116.8e9, [18, 18]),
        soak(GEMMA_3_27B, 8, 27.4e9, [52, 10]),
        soak(DEEPSEEK_V3, 256, 671e9, [3, 58]),
    ],
)
def test_large_published_models(plan, tmp_path, config, gpus, parameters, kinds):
    rows = plan("--gpus", gpus, "--json", config=config)["predicted"]
    assert rows and all(row["memory_bytes"] > 16 * parameters * row["replicas"] / gpus for row in rows)
    assert ("dequantize=True" in rows[0]["python"][-1]) == ("quantization_config" in config)
    found = READERS[json.dumps(config)]
    assert found.parameters == pytest.approx(parameters, rel=2e-3) and list(found.counts.values()) == kinds


def test_the_number_of_trials_grows_neither_with_the_layers_nor_with_the_gpus(tmp_path, monkeypatch):
    derive, sizes = reader.families.derive, []
    counting = lambda model, *rest: sizes.append(len(list(model.modules()))) or derive(model, *rest)  # noqa: E731
    monkeypatch.setattr(reader.families, "derive", counting)
    for layers, heads in ((4, 4), (40, 64)):
        config = configuration("llama", heads, heads, num_hidden_layers=layers, intermediate_size=64).to_dict()
        found = Reader(written(config, tmp_path))
        assert all(isinstance(found.job({"y": 2**n}, 1, 8, 2), Job) for n in range(heads.bit_length()))
    assert len(sizes) == 4 and len(set(sizes)) == 1


@pytest.mark.soak
@pytest.mark.parametrize("config", [LLAMA, GEMMA_3_27B, GPT_OSS_120B, DEEPSEEK_V3], ids=lambda each: each["model_type"])
def test_a_shared_plan_is_the_one_that_each_grid_would_derive(config, tmp_path):
    shared = Reader(written(config, tmp_path))
    for axes in ({"y": 16}, {"y": 8}, {"y": 2}, {"depth": 1, "row": 4, "col": 4}, {"x": 1, "y": 2, "z": 2}):
        own = Reader(str(tmp_path))
        assert shared.job(axes, 4, 8, 2) == own.job(axes, 4, 8, 2)


def test_a_model_without_sequence_parallelism_is_planned_in_1d_and_says_so(plan):
    config = small("gemma4_text").config.to_dict()
    report = plan("--ranks", 4, "--batch", 4, "--json", config=config)
    (row,) = report["predicted"]
    assert row["grid"] == "Grid('1d')" and re.search("run whole.*without sequence parallelism", row["notes"][0])
    assert "expected Grid('1d') for this model" in report["left_out"]["Grid('2d')"]


@pytest.mark.parametrize("family", ["vit", soak("llava")])
def test_a_model_of_another_class_names_it(plan, family):
    config = configuration("vit") if family == "vit" else small(family).config
    last = plan("--ranks", 2, config=config.to_dict()).splitlines()[-1]
    assert re.search(r"model_class=transformers.(ViTForImageClassification|LlavaForConditionalGeneration),", last)
    assert ("fused_loss=True" in last) == (family != "vit")


# LoRA


@pytest.mark.parametrize("axes", GRIDS_OF_8, ids=str)
@pytest.mark.parametrize("fused_loss", [False, True])
def test_a_frozen_weight_has_no_gradient_to_multiply_or_to_send(axes, fused_loss):
    linears = tuple(dataclasses.replace(each, trains=False, adapters=((8, each.n),)) for each in LINEARS)
    adapters = sum(8 * (each.k + each.n) for each in LINEARS)
    layer = SMALL_LAYER._replace(weights=(Weight(LAYER, trains=False), Weight(adapters)), linears=linears)
    model = Sizes(64, ((3, layer),), (Weight(2 * TABLE, trains=False),), Head(64, 128, trains=False))
    step = predict_step(Job(model, axes, 8, 32, 2, fused_loss=fused_loss, lora=True), IDEAL, Nodes(4, 1e20, 1e20))
    flops = TOKENS * (4 * (3 * LAYER + TABLE) + 3 * 6 * adapters + 3 * 7 * 32 * 64)
    assert step.seconds == pytest.approx(flops / 8 / IDEAL.flops)
    replicas = predict_step(Job(model, {"y": 1}, 8, 32, 2, replicas=2, lora=True), IDEAL, Nodes(4, 1, 1))
    assert replicas.sent_bytes == pytest.approx(3 * adapters * 4)


def test_lora_stores_frozen_weights_once_and_in_half_precision(tmp_path):
    plain = Reader(written(LLAMA, tmp_path))
    jobs = [each.job({"y": 1}, 1, 1, 2, fused_loss=True) for each in (plain, plain.with_lora(Lora(64, ("q_proj",))))]
    adapters = 32 * 2 * 64 * 4096
    assert memory.peak_bytes(jobs[0]) == pytest.approx(20 * plain.parameters)
    assert memory.peak_bytes(jobs[1]) == pytest.approx(2 * plain.parameters + 20 * adapters)


def test_loras_default_targets_leave_out_what_peft_would_take_for_the_experts(plan):
    def targets(config):
        return re.search(r"target_modules=(\[.*\])", plan("--ranks", 2, "--lora-rank", 2, config=config))[1]

    attention = ["q_proj", "k_proj", "v_proj", "o_proj"]
    assert targets(TINY) == repr([*attention, "gate_proj", "up_proj", "down_proj"])
    assert targets(small("qwen2_moe").config.to_dict()) == repr(attention)


# What would fit


def test_each_remedy_fits_and_the_next_smaller_change_does_not(plan):
    arguments = ["--gpus", 4, "--batch", 4, "--length", 8192, "--no-recompute", "--memory", 79]
    with pytest.raises(SystemExit, match=r"^plan: no grid fits\. One would with [^\n]*\.$") as failure:
        plan(*arguments)
    remedies = [each.split() for each in re.findall(r"with (--[^,.]*)", str(failure.value))]
    assert [each[0] for each in remedies] == ["--recompute", "--gpus", "--lora-rank", "--batch", "--length"]
    for remedy in remedies:
        assert plan(*arguments, *remedy, "--json")["predicted"]
    for flag, size in remedies[3:]:
        with pytest.raises(SystemExit, match="no grid fits"):
            plan(*arguments, flag, 2 * int(size))


def test_remedies_that_do_not_help_are_not_named(plan):
    with pytest.raises(SystemExit, match=r"One would with --gpus 32, or with --lora-rank 16 --gpus 2\.$"):
        plan("--gpus", 1, config=LLAMA_70B)
    with pytest.raises(SystemExit, match=r"One would with --gpus 8 --ranks 4\.$"):
        plan("--ranks", 8, config=TINY)
    with pytest.raises(SystemExit, match="nor would one"):
        plan("--gpus", 2, "--memory", 0.5, config=TINY)


# The Python at the end


def test_the_answer_ends_with_the_two_lines(plan, tmp_path):
    assert plan("--ranks", 8, "--dtype", "float32", config=LLAMA).splitlines()[-2:] == [
        "grid = tp.Grid('1d', ranks=8)",
        f"model = tp.from_pretrained({str(tmp_path)!r}, grid, fused_loss=True, dtype=torch.float32)",
    ]
    (tmp_path / "other.json").write_text(json.dumps(TINY))
    assert f"({str(tmp_path)!r}, grid" in plan("--ranks", 1, "--model", tmp_path / "config.json", config=TINY)
    assert plan("--ranks", 1, "--model", tmp_path / "other.json").count("path/to/the/weights") == 2


@on_ranks(4)
@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        ("llama", ["--lora-rank", "2", "--recompute", "--batch", "2", "--ranks", "2"]),
        soak("llama", ["--batch", "4", "--gpus-per-node", "2"]),
        soak("llama", ["--batch", "4", "--lora-rank", "2", "--no-fused-loss"]),
        *[soak(family, more) for family in ("gemma3", "gpt_oss", "deepseek_v3") for more in ([], ["--lora-rank", "2"])],
    ],
)
def test_the_python_of_every_listed_layout_sets_that_layout_up(group, family, arguments, tmp_path):
    folder = tmp_path / "it's \"); raise SystemExit #\\"  # the name must stay text
    dense = small(family).float()
    dense.save_pretrained(folder)  # only rank 0 writes
    torch.distributed.barrier()
    options = make_parser().parse_args(
        ["plan", "--model", str(folder), "--gpus", "4", "--length", "8", "--json", *arguments]
    )
    with contextlib.redirect_stdout(io.StringIO()) as output:
        options.command(options)
    found = Reader(str(folder)).with_lora(Lora(2)) if options.lora_rank else Reader(str(folder))
    rows = json.loads(output.getvalue())["predicted"]
    assert len(rows) > 1
    for row in rows:
        exec("\n".join(row["python"]), names := {})
        grid, model = names["grid"], names["model"]
        assert (grid.mesh.size(), grid.count) == (row["ranks"], row["data_parallel"])
        assert row["grid"].startswith(f"Grid({grid.scheme!r}") and isinstance(model, FSDPModule) == (grid.count > 1)
        assert (model.is_activation_checkpointing and model.training) == row["recompute"]

        job = found.job(scheme_of(grid).sizes, 4, 8, 2, replicas=row["replicas"], shards=row["shards"])
        weights = [(1, job.model.rest), *((count, layer.weights) for count, layer in job.model.kinds)]
        every, trained = (sum(n * job.elements(each)[at] for n, each in weights) / job.shards for at in (0, 1))
        held = max(from_all(sum(p.to_local().nbytes for p in model.parameters())))
        assert held == pytest.approx(4 * trained + 2 * (every - trained), rel=0.1)

        ids = torch.arange(32, device=DEVICE).view(4, 8)
        with torch.autocast(DEVICE, torch.bfloat16, enabled=any("torch.autocast" in note for note in row["notes"])):
            result = model(input_ids=ids, labels=ids)
        assert result.logits is None if row["fused_loss"] else result.logits.dtype == torch.bfloat16
        assert result.loss.item() == pytest.approx(dense(input_ids=ids, labels=ids).loss.item(), rel=0.05)
        result.loss.backward()
        assert {"lora_" in name for name, p in model.named_parameters() if p.grad is not None} == {job.lora}
