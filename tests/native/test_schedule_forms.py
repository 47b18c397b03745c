"""Every form of every 1D schedule against dense, on one stream and on two; and weights that share a GEMM."""

import dataclasses
import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

from fusedtp._core.autograd import LinearSchedule, Partition
from fusedtp.functional import all_gather_matmul, matmul_all_reduce, matmul_reduce_scatter
from fusedtp.native import C
from fusedtp.native.tuning_file import Choice, Machine, Problem

from support import DEVICE, emulator, leaf, on_both_transports, on_ranks, own, raises_everywhere, randn, same
from support.linears import all_three, grid_over, group_with, two_layers_against_dense

FORMS = ("whole", "sliced", "ring")  # the fused one has tests of its own
# A GPU on which a small problem is worth pipelining, in slices that end on whole tiles, and worth joining.
SLOW_GPU = Machine(1e9, 1e7, 1e-6, 1e-6, 0, 0, 0, pair_bandwidth=1e6, memory=1e12, multiprocessors=2)


def tune(group, machine=None, choices=(), element_size=8):
    rates = [C.Rates(element_size, machine.native())] if machine else []
    C.use_tuning(group.group_name, DEVICE, C.Tuning(rates, [choice.native(element_size) for choice in choices]))


@on_ranks(3, 4)
@pytest.mark.parametrize("form", FORMS)
@on_both_transports
def test_a_forced_form_equals_dense(group, form):
    with group_with(FUSEDTP_FORM=form) as fresh:
        for shape in [(1, 3), (0, 4), (1, 24, 12), (3, 13, 5), (5, 12, 4)]:
            for dim in range(len(shape)):
                all_three(fresh, shape, dim, pieces=None if dim == 1 or form == "whole" else 3)
        # Samples long enough to travel where they lie, and slices long enough for a batched GEMM.
        for shape in [(4, 128 * group.size(), 128), (1, 256 * group.size(), 16), (1, 256 * group.size() - 1, 16)]:
            all_three(fresh, shape, 1, out=shape[-1])
            for function, options in ((all_gather_matmul, {"dim": 1}), (matmul_reduce_scatter, {"dim": 1})):
                function(randn(*shape), randn(3, shape[-1]), group=fresh, **options)
                assert C.last_choice().form.name == form
            matmul_all_reduce(randn(*shape), randn(3, shape[-1]), group=fresh)
            assert C.last_choice().form.name == form


@on_ranks(3)
@pytest.mark.parametrize("form", FORMS)
@on_both_transports
def test_pieces_keep_their_meaning_in_any_form_and_with_any_shards(group, form):
    x, weight = randn(2, 9, 4), randn(5, 4)
    with group_with(FUSEDTP_FORM=form) as fresh:
        for pieces, sizes in itertools.product((0, 1, 5), ([0, 7, 2], [4, 1, 4], [2, 5, 2])):
            shard = x.split(sizes, 1)[group.rank()]
            same(all_gather_matmul(shard, weight, group=fresh, dim=1, pieces=pieces), F.linear(x, weight))
            assert C.last_choice().pieces == pieces


@on_ranks(4)
@pytest.mark.parametrize("form", FORMS)
@on_both_transports
def test_a_gather_feeds_a_scatter_in_any_form(group, form):
    with group_with(FUSEDTP_FORM=form) as fresh:
        grid = grid_over(fresh, "3d", shape=(1, 2, 2))
        for shape in ((4, 6, 8), (3, 5, 8), (1, 1, 8), (7, 8)):
            assert two_layers_against_dense(grid, shape).form.name == form


@on_ranks(2)
@on_both_transports
def test_a_bad_form_is_refused_on_every_rank(group):
    x = randn(4, 4)
    for value, message in (
        ("fast", "auto, whole, sliced, ring or fused, got 'fast'"),
        (FORMS[group.rank()], "ranks disagree"),
    ):
        with group_with(FUSEDTP_FORM=value) as fresh:
            raises_everywhere(ValueError, message, lambda: all_gather_matmul(x, x, group=fresh))


@on_ranks(3)
@on_both_transports
def test_slices_of_the_lengths_that_the_cost_model_picks(group):
    with group_with(FUSEDTP_TRANSPORT="c10d") as fresh:  # copy engines take no slices
        tune(fresh, SLOW_GPU)
        for shape in [(1, 3 * 700, 8), (1, 3 * 700 - 2, 8), (3, 3 * 300, 8), (11, 3 * 130, 8)]:
            all_gather_matmul(own(randn(*shape), 1), randn(300, 8), group=fresh, dim=1)
            assert C.last_choice().form.name == "sliced"
            all_three(fresh, shape, 1, out=24)


def on_two_streams(group, form):
    choices = [Choice(Problem(name, 3, 1560, 48, 16), 4, form, 2) for name in ("gather", "scatter", "all_reduce")]
    tune(group, dataclasses.replace(SLOW_GPU, multiprocessors=0), choices)
    return 2, 780, 48


@pytest.mark.gpu
@on_ranks(3)
@pytest.mark.parametrize("form", ["sliced", "ring"])
@on_both_transports
def test_two_streams(group, form):
    with group_with() as fresh:
        all_three(fresh, on_two_streams(fresh, form), 1, out=48)
        assert (C.last_choice().streams, C.last_choice().form.name) == (2, form)


@emulator.only
@on_ranks(3)
def test_a_wait_between_the_two_streams_that_we_leave_out_is_a_race(group):
    with group_with() as fresh:
        x, weight = own(randn(*on_two_streams(fresh, "sliced")), 1), randn(16, 48)

        def races_without(wait):
            with emulator.planted_races() as races, emulator.dropped_wait(wait):
                all_gather_matmul(x, weight, group=fresh, dim=1).sum()
            return races

        races_without(-1)  # sets the group up
        with emulator.counting() as counts:
            assert not races_without(-1)
        found = "\n".join(race for wait in range(counts.stream_waits) for race in races_without(wait))
    assert re.search("bmm reads .* what nccl.* wrote", found) and re.search("sum reads .* what aten::bmm wrote", found)


def count_matmuls(call):
    with profile(activities=[ProfilerActivity.CPU]) as recording, torch.autograd.set_multithreading_enabled(False):
        result = call()
    return sum(event.name == "fusedtp::matmul" for event in recording.events()), result


@on_ranks(3)
@pytest.mark.parametrize(
    ("shape", "widths", "pieces"),
    [
        ((1, 12, 8), (16, 8, 8), 0),
        ((2, 7, 5), (6, 3, 4), 2),
        ((1, 3 * 256, 8), (4, 2, 2), 2),
        ((2, 2, 6, 4), (2,) * 17, 0),
    ],
)
@on_both_transports
def test_weights_that_share_a_gather_share_a_gemm(group, shape, widths, pieces):
    with group_with() as fresh:
        tune(fresh, SLOW_GPU)
        for frozen, dim in ((None, 1), (1, 1), (0, -1)):
            x = randn(*shape, grad=True)
            weights = [randn(3 * n, shape[-1], grad=i != frozen) for i, n in enumerate(widths)]
            biases = [randn(3 * n, grad=True) if i != 1 else None for i, n in enumerate(widths)]
            expected = [F.linear(x, w, b) for w, b in zip(weights, biases)]
            upstream = [randn(*y.shape) for y in expected]
            torch.autograd.backward(expected, upstream)

            dense = [x, *weights, *biases]
            dims = [dim if dim >= 0 else None] + [0] * (2 * len(widths))
            ours = [t if t is None else leaf(own(t, d)).requires_grad_(t.requires_grad) for t, d in zip(dense, dims)]
            if frozen == 1:  # as a Conv1D's is
                ours[1] = ours[1].detach().t().contiguous().t().requires_grad_()
            sizes = [part.size(1) for part in x.chunk(3, 1)] + [0] * 3
            plan = LinearSchedule(Partition(fresh.group_name, dim, sizes[:3]), pieces=pieces, features=(0, sum(widths)))
            parameters = ours[1 : 1 + len(widths)], ours[1 + len(widths) :]
            forward, actual = count_matmuls(lambda: plan.run(ours[0], *parameters))
            backward, _ = count_matmuls(lambda: torch.autograd.backward(actual, [own(g, -1) for g in upstream]))

            if pieces == 0 and dim == 1:
                assert (forward, backward) == (1, 2 if frozen is None else len(widths))
            results = [*actual, *(t.grad for t in parameters[0] if t.requires_grad)]
            assert all(t.untyped_storage().nbytes() == t.nbytes for t in results)
            assert all(t.is_contiguous() for t in actual)
            for a, b in zip(actual, expected):
                same(a, own(b, -1))
            for a, b, d in zip(ours, dense, dims):
                if a is not None and a.requires_grad:
                    same(a.grad, own(b.grad, d))
                else:
                    assert a is None or a.grad is None


@on_ranks(2)
@on_both_transports
def test_weights_stay_apart_where_the_copies_cost_more(group):
    x, weights = randn(1, 6, 8), [randn(n, 8) for n in (4, 2, 2)]
    with group_with() as fresh:
        tune(fresh, dataclasses.replace(SLOW_GPU, memory=1))
        assert count_matmuls(lambda: all_gather_matmul(x, weights, group=fresh, dim=1, pieces=0))[0] == 3
