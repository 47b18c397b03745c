"""The tuning file, the tuner, and how the operations use what it stores."""

import contextlib
import cProfile
import dataclasses
import json
import logging.handlers
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import fusedtp as tp
from fusedtp.functional import all_gather_matmul
from fusedtp.grid import scheme_of
from fusedtp.native import C, tuning_file
from fusedtp.native.hardware import hardware
from fusedtp.native.tuning_file import Choice, Machine, Nodes, PeerResult, Problem, Setup
from fusedtp.tools.tune import rates, store, timing, tuner

from support import DEVICE, FIXTURES_FOLDER, from_all, on_both_transports, on_grids, on_ranks, randn, same

FIXTURES = {version: FIXTURES_FOLDER / f"tuning-format-{version}.json" for version in range(1, 5)}
FAST_LINK = Machine(flops=1e10, bandwidth=1e15, latency=0, launch=1e-6, idle_rows=0, handling=0, streaming=0)
PROBLEM = Problem("gather", ranks=2, tokens=200, travelling=6, staying=4)


def setup_for(group, machine=FAST_LINK, pieces=None, form="ring"):
    facts = C.transport_facts(group.group_name, DEVICE)
    choices = () if pieces is None else (Choice(PROBLEM, pieces, form),)
    kind = hardware(torch.device(DEVICE)), facts.name, facts.size, facts.one_host
    return Setup(*kind, "float64", machine, Nodes(2, 1e9, None), choices)


@contextlib.contextmanager
def tuned_by(path, form="auto"):
    """A new group, whose rank 0 will read this file; and what is reported meanwhile."""
    fresh, log = dist.new_group(), logging.handlers.BufferingHandler(100)
    logging.getLogger("fusedtp").addHandler(log)
    with mock.patch.dict(os.environ, FUSEDTP_TUNING=str(path), FUSEDTP_FORM=form):
        yield fresh, log.buffer
    logging.getLogger("fusedtp").removeHandler(log)
    dist.barrier()
    dist.destroy_process_group(fresh)


def has_copy_engines(group):
    return C.transport_facts(group.group_name, DEVICE).name == "symmetric memory"


def pieces_taken(group, tokens=200, out=4):
    x, weight = randn(tokens, 6), randn(out, 6)
    same(all_gather_matmul(x.chunk(2)[group.rank()], weight, group=group), F.linear(x, weight))
    return C.last_choice().pieces


@on_ranks(2)
@on_both_transports
def test_all_ranks_follow_rank_0s_file(group, tmp_path):
    path = tmp_path / str(group.rank())
    store.add_setup(path, setup_for(group, pieces=(7, 3)[group.rank()]))
    with tuned_by(path) as (fresh, reports):
        assert [pieces_taken(fresh, tokens) for tokens in (200, 180, 240, 150, 300)] == [7, 7, 7, 0, 0]
        assert pieces_taken(fresh, out=5) == 0 and not reports
    with tuned_by(path if group.rank() else "off") as (fresh, reports):
        assert pieces_taken(fresh) == 0 and not reports


@on_ranks(2)
@on_both_transports
def test_measured_rates_steer_the_shapes_that_were_not_tuned(group, tmp_path):
    path = tmp_path / str(group.rank())
    store.add_setup(path, setup_for(group, Machine(1e6, 5e5, 0, 0, 0, 0, 0)))
    with tuned_by(path) as (fresh, _):
        if has_copy_engines(fresh):  # so slow a link loses to NCCL's
            pieces_taken(fresh)
            assert C.last_transport().startswith("nccl")
        else:
            assert pieces_taken(fresh) >= 4


@on_ranks(2)
@on_both_transports
def test_a_damaged_or_foreign_file_is_reported_and_ignored(group, tmp_path):
    good = tmp_path / str(group.rank())
    store.add_setup(good, setup_for(group, pieces=7))
    text = good.read_text()
    faults = {
        "is damaged": text[: len(text) // 2],
        "expected pieces to be an integer from 0 to 64, got 700": text.replace('"pieces": 7', '"pieces": 700'),
        "expected form to be one of whole, sliced, ring, fused, got 'Ring'": text.replace('"ring"', '"Ring"'),
        "has format 5": text.replace('"format": 4', '"format": 5'),
        "is for 2 ranks of Other": text.replace('"hardware": "', '"hardware": "Other '),
        "cannot be read": None,
    }
    for index, (cause, content) in enumerate(faults.items()):
        path = tmp_path / f"{group.rank()}-{index}"
        if content:
            path.write_text(content)
        with tuned_by(path) as (fresh, reports):
            assert pieces_taken(fresh) == 0
            assert [cause in report.getMessage() for report in reports] == [True] * (group.rank() == 0)


@pytest.mark.parametrize("version", FIXTURES)
def test_any_wrong_field_is_named_as_damage(tmp_path, version):
    def mutants(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            kept = node[key]
            for node[key] in (float("nan"), -1, [None]):
                yield
            node[key] = kept
            if isinstance(kept, dict | list):
                yield from mutants(kept)

    content, count = json.loads(FIXTURES[version].read_text()), 0
    for _ in mutants(content):
        (tmp_path / "file").write_text(json.dumps(content))
        with pytest.raises(ValueError, match=r"is damaged|has format"):
            tuning_file.read(tmp_path / "file")
        count += 1
    assert count > 60


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_format_1_opens_and_grows_without_loss(tmp_path, encoding):
    path = tmp_path / "tuning.json"
    path.write_text(FIXTURES[1].read_text(), encoding)
    (old,) = tuning_file.read(path)
    assert (old.dtype, old.nodes.ranks_each, old.machine.flops) == ("float32", 2, 1e11)
    assert old.choices[0] == Choice(Problem("gather", 2, 1024, 512, 512), 4, "ring")
    other = dataclasses.replace(old, hardware="another", choices=())
    newer = (Choice(old.choices[0].problem, 5, "sliced", streams=2), Choice(PROBLEM, 1, "ring"))
    store.add_setup(path, other)
    store.add_setup(path, dataclasses.replace(old, choices=newer))
    assert tuning_file.read(path) == [other, dataclasses.replace(old, choices=(newer[0], old.choices[1], newer[1]))]


@pytest.mark.parametrize(
    ("schedule", "pieces", "transport", "one_host", "form"),
    [
        ("gather", 0, "nccl", True, "whole"),
        ("gather", 2, "nccl", True, "ring"),
        ("gather", 2, "nccl", False, "sliced"),
        ("gather", 2, "gloo", False, "ring"),
        ("scatter", 2, "nccl", False, "ring"),
        ("all_reduce", 2, "nccl", True, "sliced"),
    ],
)
def test_a_format_1_choice_keeps_the_form_that_it_was_timed_in(tmp_path, schedule, pieces, transport, one_host, form):
    content = json.loads(FIXTURES[1].read_text())
    content["setups"][0] |= {"transport": transport, "one_host": one_host}
    choice = content["setups"][0]["choices"][0]
    choice["pieces"], choice["problem"]["schedule"] = pieces, schedule
    (tmp_path / "file").write_text(json.dumps(content))
    assert tuning_file.read(tmp_path / "file")[0].choices[0].form == form


def as_format_4(setup):
    machine = setup["machine"] | {"host": 0, "collectives": None}
    return setup | {"machine": machine, "carve_out": 0, "nccl_window_bytes": 0}


def test_format_2_opens_and_loses_nothing(tmp_path):
    (setup,) = tuning_file.read(FIXTURES[2])
    assert (setup.nccl_max_ctas, setup.machine.pair_bandwidth, setup.machine.multiprocessors) == (16, 8e10, 132)
    assert [str(choice) for choice in setup.choices] == ["sliced 4 on two streams", "ring 1", "whole"]
    store.add_setup(tmp_path / "file", setup)
    (stored,) = json.loads(FIXTURES[2].read_text())["setups"]
    assert json.loads((tmp_path / "file").read_text())["setups"] == [as_format_4(stored | {"peer": None})]


def test_format_3_opens_and_loses_nothing(tmp_path):
    passed, failed = tuning_file.read(FIXTURES[3])
    assert [str(choice) for choice in passed.peer.forward + passed.peer.backward] == ["fused 1", "ring 2", "fused 2"]
    assert failed.peer == PeerResult("It did not finish in 600 s.")
    for setup in (passed, failed):
        store.add_setup(tmp_path / "file", setup)
    stored = json.loads(FIXTURES[3].read_text())["setups"]
    assert json.loads((tmp_path / "file").read_text())["setups"] == list(map(as_format_4, stored))


def test_format_4_opens_and_is_what_is_written(tmp_path):
    (setup,) = tuning_file.read(FIXTURES[4])
    assert (setup.carve_out, setup.machine.collectives.all_reduce.bandwidth) == (16, 4.3e11)
    store.add_setup(tmp_path / "file", setup)
    store.add_setup(tmp_path / "file", dataclasses.replace(setup, choices=(), carve_out=0, nccl_window_bytes=0))
    assert json.loads((tmp_path / "file").read_text()) == json.loads(FIXTURES[4].read_text())


def test_a_peer_result_lasts_until_its_problem_is_tried_again_or_one_fails(tmp_path):
    path, (setup, other) = tmp_path / "file", tuning_file.read(FIXTURES[3])
    for each in (other, setup, dataclasses.replace(setup, peer=None)):
        store.add_setup(path, each)
    assert tuning_file.read(path) == [other, setup]

    new, lost = Choice(PROBLEM, 1, "ring"), setup.peer.forward[0].problem
    store.add_peer_result(path, setup, PeerResult(forward=(new,)), {("forward", lost), ("forward", PROBLEM)})
    assert tuning_file.read(path)[1].peer == PeerResult("", (new,), setup.peer.backward)
    store.add_peer_result(path, setup, PeerResult("wrong"))
    assert tuning_file.read(path) == [dataclasses.replace(each, peer=PeerResult("wrong")) for each in (other, setup)]

    store.add_setup(path, dataclasses.replace(setup, ranks=4))
    store.add_peer_result(path, setup, PeerResult("hung"))
    assert [each.peer for each in tuning_file.read(path)] == [PeerResult("hung"), PeerResult("hung"), setup.peer]


def test_a_long_peer_result_takes_linear_time(tmp_path):
    def calls(count):
        choices = tuple(Choice(dataclasses.replace(PROBLEM, tokens=1 + n), 1, "ring") for n in range(count))
        setup = dataclasses.replace(
            tuning_file.read(FIXTURES[4])[0], choices=choices, peer=PeerResult("", choices, choices)
        )
        path, tried = tmp_path / str(count), [("forward", choice.problem) for choice in choices]
        with cProfile.Profile() as profile:
            store.add_setup(path, setup)
            store.add_peer_result(path, setup, PeerResult("", choices), tried)
            assert len(tuning_file.native(tuning_file.read(path)).peer_forward) == count
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(300) < 10 * calls(30)


def test_a_file_that_would_be_too_large_to_read_is_not_written(tmp_path):
    path, (setup,) = tmp_path / "file", tuning_file.read(FIXTURES[4])
    store.add_setup(path, setup)
    with pytest.raises(ValueError, match="limit of 16 MiB"):
        store.add_setup(path, dataclasses.replace(setup, hardware="x" * (16 << 20)))
    assert tuning_file.read(path) == [setup]


def test_a_run_with_no_layers_keeps_the_cap_and_its_link_rates(tmp_path):
    (capped,) = tuning_file.read(FIXTURES[2])
    store.add_setup(tmp_path / "file", capped)
    uncapped = dataclasses.replace(capped.machine, flops=1e15, bandwidth=9e11, pair_bandwidth=9e11)
    store.add_setup(tmp_path / "file", dataclasses.replace(capped, machine=uncapped, nccl_max_ctas=0, choices=()))
    expected = dataclasses.replace(capped, machine=dataclasses.replace(capped.machine, flops=1e15))
    assert list(tuning_file.read(tmp_path / "file")) == [expected]


@pytest.mark.parametrize(
    ("ranks", "cap", "mib"),
    [(2, 0, 48), (8, -(2**31), 48), (8, 16, 32), (8, 8, 16), (16, 0, 32), (64, 64, 16), (9, 0, 32), (5, 16, 32)],
)
def test_the_peer_probe_earns_no_extra_channels(ranks, cap, mib):
    assert rates._peer_probe_bytes(ranks, cap) == mib << 20


@on_ranks(2)
@on_both_transports
def test_a_forced_form_sets_aside_a_tuned_choice_of_another(group, tmp_path):
    path = tmp_path / str(group.rank())
    store.add_setup(path, setup_for(group, pieces=7, form="sliced"))
    for form, pieces in (("auto", 7), ("sliced", 7), ("ring", 1), ("whole", 0)):
        with tuned_by(path, form) as (fresh, _):
            assert pieces_taken(fresh) == pieces and C.last_choice().form.name == form.replace("auto", "sliced")


@pytest.mark.gpu
@on_ranks(2)
def test_a_grid_takes_the_tuned_cap_on_nccls_blocks(group, tmp_path):
    path = tmp_path / str(group.rank())
    store.add_setup(path, dataclasses.replace(setup_for(group), nccl_max_ctas=(12, 5)[group.rank()]))
    for cap, expected in (("", 12), ("7", 7)):
        with mock.patch.dict(os.environ, FUSEDTP_TUNING=str(path), FUSEDTP_NCCL_MAX_CTAS=cap):
            grid = tp.Grid()
        assert scheme_of(grid).comm.group._get_backend(grid.device).options.config.max_ctas == expected


def test_what_is_off_by_default_needs_a_clear_win():
    assert timing.clear_winner({"off": [1, 2, 1], "on": [0.99, 1.98, 0.5]}) == "off"
    assert timing.clear_winner({"off": [1, 2, 1], "on": [0.95, 1.9, 1.5], "other": [1, 2, 1]}) == "on"


@on_grids("1d-3", "1d-2-whole", "2d-4", "3d-1x2x2")
@on_both_transports
def test_a_tuned_choice_serves_forward_and_the_mirror_layers_backward(grid):
    setup = setup_for(scheme_of(grid).comm.group)
    row = tuner.Trial(grid, False, (3, 10, 12), 8, torch.float64)
    choice, seconds = row.race(setup, repeats=1)
    assert len(set(from_all(choice))) == 1 and choice in seconds
    forms = ["whole", "sliced"] + ["ring"] * (grid.scheme != "2d")
    forms += ["fused"] * (grid.scheme == "1d" and has_copy_engines(scheme_of(grid).comm.group))
    assert {each.form for each in seconds} == set(forms)
    assert any(each.streams == 2 for each in seconds) == (DEVICE == "cuda" and grid.scheme == "1d")

    forced = tuning_file.native([dataclasses.replace(setup, choices=(Choice(row.problem, 9, "sliced"),))])
    same(row.run(forced), row.expected)
    assert C.last_choice().pieces == 9
    if grid.scheme != "2d":  # SUMMA's backward keeps its forward's slices
        column = tuner.Trial(grid, True, (3, 10, 8), 12, torch.float64)
        with torch.autograd.set_multithreading_enabled(False):
            column.layer(column.x.requires_grad_()).sum().backward()
        assert C.last_choice().pieces == 9
    tuner.use(grid, tuning_file.native([]))


@on_ranks(4)
@on_both_transports
def test_a_batch_of_one_is_tuned_as_a_model_pads_it(group):
    for grid in (tp.Grid("2d"), tp.Grid("3d", shape=(2, 2, 1))):
        assert tuner.Trial(grid, True, (1, 6, 8), 4, torch.float64).problem.tokens == 6


@on_grids("1d-2")
@on_both_transports
def test_a_wrong_candidate_stops_the_tuner(grid):
    trial = tuner.Trial(grid, True, (1, 8, 4), 4, torch.float64)
    trial.expected[0, 0, 0] += 1e-9 * dist.get_rank()
    with pytest.raises(ArithmeticError, match="off from dense"):
        trial.race(setup_for(scheme_of(grid).comm.group), repeats=1)
    tuner.use(grid, tuning_file.native([]))


@pytest.mark.cpu
@on_ranks(4)
@on_both_transports
def test_links_are_measured_inside_and_between_hosts(group):
    nodes = rates._nodes([[0, 1], [2, 3]], torch.device(DEVICE), 1, overall=1.5)
    assert nodes.ranks_each == 2 and nodes.inside > 2 and nodes.between > 2 and len(set(from_all(nodes))) == 1
