"""torch's operators on the emulated GPUs: their values, their races and their modelled times."""

import copy
import os
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from fusedtp.functional import all_gather

from support import emulator, families, on_ranks, soak

pytestmark = emulator.only
LAUNCH, MEMORY, FLOPS = 3e-6, 2.8e12, 700e12  # of the modelled H100


def clock(**settings):
    return mock.patch.dict(os.environ, EMULATED_H100="1", **settings)


def seconds(call):
    torch.cuda.synchronize()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    marks[0].record()
    call()
    marks[1].record()
    torch.cuda.synchronize()
    return marks[0].elapsed_time(marks[1]) / 1e3


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="cuda")


OPERATORS = {
    "convolution": (lambda x, w: F.conv1d(x, w, padding=3, groups=8), (2, 8, 16), (8, 1, 4)),
    "_grouped_mm": (
        lambda x, w: F.grouped_mm(x, w, offs=torch.arange(3, device=x.device).int() * 4),
        (8, 8),
        (3, 8, 4),
    ),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_an_operator_gives_the_cpus_values_and_is_checked_for_races(name):
    operator, *shapes = OPERATORS[name]
    on_cpu = [torch.randn(shape, device="cpu", dtype=torch.float32, requires_grad=True) for shape in shapes]
    on_gpu = [each.detach().cuda().requires_grad_() for each in on_cpu]

    def results(inputs):
        y = operator(*inputs)
        return y, *torch.autograd.grad(y.square().sum(), inputs)

    torch.testing.assert_close(results(on_gpu), results(on_cpu), check_device=False)
    for index in range(3):
        with emulator.planted_races() as races:
            result = results(on_gpu)[index].detach()
            with torch.cuda.stream(torch.cuda.Stream()):
                result.clone()
        assert any(f"what aten::{name}" in race for race in races), races
    with emulator.planted_races() as races:
        operator(*on_gpu)
        with torch.cuda.stream(torch.cuda.Stream()):
            on_gpu[1].detach().zero_()
    assert any(f"what aten::{name} read" in race for race in races), races


@pytest.mark.parametrize("family", ["lfm2", *map(soak, ("qwen3_5_text", "qwen3_next", "bamba", "nemotron_h"))])
def test_a_hybrid_gives_the_cpus_gradients(family):
    on_cpu = families.small(family, **{"attn_layer_indices": [1]} if family == "bamba" else {}).cpu()
    on_gpu, ids = copy.deepcopy(on_cpu).cuda(), torch.arange(3, 27, device="cpu").view(2, 12)
    for model in (on_cpu, on_gpu):
        given = ids.to(model.device)
        model(input_ids=given, labels=given).loss.backward()
        model.generate(given, max_new_tokens=2, do_sample=False)
    gradients = [{name: p.grad for name, p in model.named_parameters()} for model in (on_gpu, on_cpu)]
    torch.testing.assert_close(*gradients, check_device=False, rtol=1e-4, atol=1e-5)


def test_the_clock_charges_a_grouped_gemm_for_the_rows_within_its_offsets():
    x, weight = empty(8 * 132 * 128, 4096), empty(4, 4096, 1024)
    ends = torch.arange(1, 5, dtype=torch.int32, device="cuda") * (132 * 128)  # half the rows, in whole waves
    half = x[: len(x) // 2]
    with clock():
        expected = 2 * LAUNCH + 2 * half.numel() * 1024 / FLOPS
        assert seconds(lambda: F.grouped_mm(x, weight, offs=ends)) == pytest.approx(expected, rel=1e-4)
        grad = empty(len(x), 33 * 256)  # the weights' gradient sums over the rows
        expected = 2 * LAUNCH + 2 * half.numel() * 33 * 256 / FLOPS
        assert seconds(lambda: F.grouped_mm(x.T, grad, offs=ends)) == pytest.approx(expected, rel=1e-4)
        narrow = empty(4, 4096, 8)
        expected = 2 * LAUNCH + (half.nbytes + narrow.nbytes + 2 * 8 * len(half)) / MEMORY
        assert seconds(lambda: F.grouped_mm(x, narrow, offs=ends)) >= expected * (1 - 1e-4)
        with pytest.raises(RuntimeError, match="expected rising offsets"):
            F.grouped_mm(x, weight, offs=ends.flip(0))


@pytest.mark.parametrize(("card", "waits"), [("h100", 0), ("a100", 1)])
def test_the_host_waits_for_a_grouped_gemm_that_has_no_kernel(card, waits):
    x, weight, ends = empty(16, 8), empty(2, 8, 8), torch.tensor([8, 16], dtype=torch.int32, device="cuda")
    with clock(EMULATED_CARD=card), emulator.counting() as counted:
        F.grouped_mm(x, weight, offs=ends)
    assert counted.host_syncs == waits


def test_the_clock_charges_indexing_for_the_selected_rows():
    table, rows, index = empty(2**16, 2048), empty(2**13, 2048), torch.arange(2**13, device="cuda")
    sorting = LAUNCH + index.nbytes / MEMORY + 8 * (LAUNCH + 4 * index.nbytes / MEMORY)

    def passes(count):
        return LAUNCH + (count * rows.nbytes + index.nbytes) / MEMORY

    with clock():
        for call, expected in [
            (lambda: table[index], passes(2)),
            (lambda: table.index_select(0, index), passes(2)),
            (lambda: table.index_copy_(0, index, rows), passes(2)),
            (lambda: table.index_add_(0, index, rows), passes(3)),
            (lambda: table.index_put_((index,), rows, accumulate=True), sorting + passes(3)),
            (index.sort, sorting),
        ]:
            assert seconds(call) == pytest.approx(expected, rel=1e-4)


@on_ranks(2)
def test_indices_keep_their_values_under_the_clock(group):
    count = 2**18
    with clock():
        mine = (torch.arange(count, device="cuda") + count * group.rank()).flip(0).clone()
        whole = mine.new_zeros(2 * count)
        group.allgather_into_tensor_coalesced([whole], [mine]).wait()
        assert torch.equal(whole.sort().values.cpu(), torch.arange(2 * count, device="cpu"))
        for routing in (mine[: 2**14], mine[: 2**15].float()):  # as the layers gather a router's choices
            gathered = all_gather(routing, 0, group=group).cpu().view(2, -1)
            assert torch.equal(
                gathered - gathered[:, :1], -torch.arange(len(routing), device="cpu").to(gathered).expand(2, -1)
            )
        assert torch.histc(whole.int(), bins=2, min=0, max=2 * count).tolist() == [count, count]


def test_a_wait_exposes_the_hosts_time():
    large, small = empty(2**28), torch.zeros(1, device="cuda")

    def step(waits):
        large.neg_()
        if waits:
            torch.cuda.current_stream().synchronize()
        for _ in range(10):
            small.neg_()

    with clock(EMULATED_HOST_US="12"):
        # Without the wait, the ten launches hide behind the long kernel. With it, only their kernels hide.
        assert seconds(lambda: step(True)) - seconds(lambda: step(False)) == pytest.approx(
            120e-6 - 9 * LAUNCH, rel=1e-3
        )
