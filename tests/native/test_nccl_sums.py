"""NCCL's own reduce-scatter and all-reduce, its copy-engine gathers, and what the cost model knows of each card."""

import os
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fusedtp as tp
from bench.contenders import matmul_then_all_reduce, matmul_then_collective
from fusedtp.functional import matmul_all_reduce, matmul_reduce_scatter
from fusedtp.grid import scheme_of
from fusedtp.native import C
from fusedtp.native.tuning_file import Problem

from support import DEVICE, emulator, from_all, on_ranks, own, raises_everywhere, randn
from support.linears import all_three, group_with, two_layers_against_dense

# One sample, samples that are packed, and samples long enough for a collective each.
SHAPES = [(1, 1024, 64), (5, 128, 32), (2, 1024, 64)]


@emulator.only
@on_ranks(2, 4)
@pytest.mark.parametrize("sums", ["auto", "ordered"])
def test_nccl_adds_up_a_sum_unless_the_setting_forbids_it(group, sums):
    with group_with(FUSEDTP_TRANSPORT="c10d", FUSEDTP_FORM="sliced", FUSEDTP_SUMS=sums) as fresh:
        for shape in SHAPES:
            for pieces in (0, 3):
                with emulator.counting() as counts:
                    all_three(fresh, shape, 1, out=64, pieces=pieces)
                assert counts.nccl_launches > 0 and (counts.reductions > 0) == (sums == "auto")


@pytest.mark.gpu
@on_ranks(4)
def test_in_bfloat16_the_error_is_no_larger_than_that_of_stock_collectives(group):
    x, weight = randn(1, 1024, 256, dtype=torch.bfloat16), randn(128, 256, dtype=torch.bfloat16)
    exact, operands = F.linear(x.double(), weight.double()), [own(t, -1).contiguous() for t in (x, weight)]
    cases = [(matmul_reduce_scatter, {"dim": 1}, matmul_then_collective, own(exact, 1))]
    cases += [(matmul_all_reduce, {}, matmul_then_all_reduce, exact)]
    for ours, options, stock, expected in cases:

        def error(y):
            return sum(from_all((y - expected).square().sum().item()))

        limit = error(stock(*operands))
        for sums, share in (("auto", 1), ("ordered", 0.9)):
            with group_with(FUSEDTP_TRANSPORT="c10d", FUSEDTP_SUMS=sums) as fresh:
                for pieces in (None, 2):
                    # A real NCCL may take another ring for a slice, whose error is equal but for chance.
                    chance = 0 if emulator.ACTIVE else 0.02
                    assert error(ours(*operands, group=fresh, pieces=pieces, **options)) <= (share + chance) * limit


@on_ranks(2)
def test_a_bad_setting_for_sums_is_refused_on_every_rank(group):
    x = randn(4, 4)
    for value, message in (("exact", "auto or ordered, got 'exact'"), (("auto", "ordered")[group.rank()], "disagree")):
        with group_with(FUSEDTP_SUMS=value) as fresh:
            raises_everywhere(ValueError, message, lambda: matmul_all_reduce(x, x, group=fresh))


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("name", "ranks", "known"),
    [
        ("NVIDIA H100 80GB HBM3", 8, True),
        ("NVIDIA A100-SXM4-40GB", 4, True),
        ("NVIDIA B200", 8, True),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 8, True),
        ("NVIDIA H100 80GB HBM3", 16, False),
        ("NVIDIA H100 PCIe", 8, False),
        ("NVIDIA A100 80GB PCIe", 4, False),
        ("NVIDIA L40S", 8, False),
    ],
)
def test_only_a_known_card_on_a_known_link_gets_slices(name, ranks, known):
    problem = Problem("scatter", ranks, 16384, 8192, 3584).native(2)
    assert (C.best_choice(problem, C.published_rates(name, 132, 2, ranks)).pieces > 0) == known


@emulator.only
@on_ranks(4)
def test_several_hosts_get_nccls_whole_collectives(group):
    with group_with(FUSEDTP_TRANSPORT="c10d", FUSEDTP_MULTI_HOST=2) as fresh, emulator.counting() as counts:
        all_three(fresh, (1, 1024, 64), 1, out=64)
    assert counts.reductions > 0 and counts.send_recv_calls == 0


def windows_of(length):
    return mock.patch.dict(os.environ, FUSEDTP_NCCL_WINDOW_BYTES=str(length), EMULATED_MULTICAST="1")


needs_multicast = pytest.mark.skipif(
    not emulator.ACTIVE and torch.cuda.device_count() < 8, reason="needs a whole node of GPUs with multicast"
)


@pytest.mark.gpu
@needs_multicast
@on_ranks(2)
@pytest.mark.parametrize("pieces", [0, 2])
def test_gathers_in_a_registered_window(group, pieces):
    """The window has room for the first two shapes. Without it, a slice from inside a sample is an all-to-all."""
    with windows_of(5 << 20), mock.patch.dict(os.environ, FUSEDTP_FORM="sliced"):
        grid = tp.Grid()
        assert scheme_of(grid).comm.group._get_backend(grid.device).options.config.cta_policy == 2
        for shape in [(1, 4096, 128), (2, 2048, 128), (1, 8192, 256), (2, 6, 8), (1, 4095, 128)]:
            two_layers_against_dense(grid, shape, pieces=pieces)
        if emulator.ACTIVE:
            layer, x = tp.ColumnLinear(128, 8, grid=grid, dtype=torch.float64, pieces=pieces), randn(1, 2048, 128)
            with emulator.counting() as counts:
                layer(x)
            assert counts.nccl_launches == max(pieces, 1) and counts.send_recv_calls == 0


@pytest.mark.gpu
@needs_multicast
@on_ranks(8)
def test_a_small_sum_that_is_gathered_in_a_registered_window(group):
    with windows_of(2 << 20):
        two_layers_against_dense(tp.Grid(sequence_parallel=False), (1, 128, 128), pieces=0)


@pytest.mark.gpu
@on_ranks(2)
def test_a_carve_out_lasts_only_as_long_as_an_operation(group):
    def settings():
        return torch._C._get_sm_carveout_experimental(), torch._C._get_blas_preferred_backend()

    before, tuning = settings(), C.Tuning([], [])
    tuning.nccl = C.NcclSettings(0, 16, 0)
    with group_with(FUSEDTP_TRANSPORT="c10d") as fresh:
        C.use_tuning(fresh.group_name, DEVICE, tuning)
        all_three(fresh, (1, 64, 8), 1, pieces=2)
    assert settings() == before
