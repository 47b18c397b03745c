"""functional.layer_norm and rms_norm, on real ranks."""

import itertools
import os
import platform
import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from fusedtp.functional import layer_norm, rms_norm
from fusedtp.native import C, builder

from support import DEVICE, emulator, leaf, on_both_transports, on_ranks, own, raises_everywhere, randn, same, strict

HALVES = [torch.bfloat16, torch.float16]


def stock(function, x, *affine):
    return (F.layer_norm if function is layer_norm else F.rms_norm)(x, x.shape[-1:], *affine, 1e-5)


def with_gradients(call, tensors, upstream):
    y = call(*tensors)
    return [y, *torch.autograd.grad(y, [t for t in tensors if t is not None and t.requires_grad], upstream)]


def distributed(function, group, tensors, upstream, **options):
    shards = [t if t is None else leaf(own(t, -1, group)).requires_grad_(t.requires_grad) for t in tensors]
    return with_gradients(lambda *s: function(*s, 1e-5, group=group, **options), shards, own(upstream, -1, group))


@pytest.mark.smoke
@on_ranks(1, 2, 3, 4)
@on_both_transports
def test_equal_to_dense(group):
    for shape in [(5, 12), (3, 4, 131), (70, 37), (4, 1), (2, 3), (0, 8), (9,)]:
        for function, count in ((layer_norm, 2), (rms_norm, 1)):
            for present in itertools.product([True, False], repeat=count):
                tensors = [randn(*shape, grad=True)] + [randn(shape[-1], grad=True) if p else None for p in present]
                upstream = randn(*shape)
                expected = with_gradients(lambda *t: stock(function, *t), tensors, upstream)
                for ours, theirs in zip(distributed(function, group, tensors, upstream), expected, strict=True):
                    same(ours, own(theirs, -1))


@on_ranks(1, 2)
@on_both_transports
def test_frozen_and_strided_inputs(group):
    for needs in list(itertools.product([False, True], repeat=3))[1:]:
        tensors = [t.requires_grad_(n) for t, n in zip((randn(8, 6).t(), randn(8), randn(8)), needs)]
        upstream = randn(1, 1).expand(6, 8)
        expected = with_gradients(lambda *t: stock(layer_norm, *t), tensors, upstream)
        for ours, theirs in zip(distributed(layer_norm, group, tensors, upstream, even=True), expected, strict=True):
            same(ours, own(theirs, -1))


@on_ranks(1, 2, 3, 4)
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("wide_parameters", [False, True])
@on_both_transports
def test_half_precision_errs_at_most_twice_as_much_as_torch(group, dtype, wide_parameters):
    for function, count in ((layer_norm, 2), (rms_norm, 1)):
        tensors = [randn(300, 523, dtype=dtype, grad=True)] + [randn(523, dtype=dtype, grad=True) for _ in range(count)]
        upstream = randn(300, 523, dtype=dtype)
        exact = with_gradients(
            lambda *t: stock(function, *t), [leaf(t, torch.float64) for t in tensors], upstream.double()
        )
        torchs = with_gradients(lambda *t: stock(function, *t), tensors, upstream)
        if wide_parameters:
            tensors[1:] = [leaf(t, torch.float32) for t in tensors[1:]]
        ours = distributed(function, group, tensors, upstream)
        assert [t.dtype for t in ours] == [dtype] + [t.dtype for t in tensors]
        for mine, theirs, truth in zip(ours, torchs, exact, strict=True):
            assert (mine - own(truth, -1)).abs().max() <= 2 * (theirs - truth).abs().max()
        assert all(map(torch.equal, ours, distributed(function, group, tensors, upstream)))


def check_against_float64(function, group, tensors, upstream):
    """An error may be one rounding of the result, and a few of the largest value in the type of the sums."""
    exact = [t if t is None else leaf(t, torch.float64).requires_grad_(t.requires_grad) for t in tensors]
    expected = with_gradients(lambda *t: stock(function, *t), exact, upstream.double())
    ours = distributed(function, group, tensors, upstream)
    for mine, truth in zip(ours, expected, strict=True):
        summing = 32 * torch.finfo(torch.promote_types(mine.dtype, torch.float32)).eps * truth.abs().max().item()
        torch.testing.assert_close(mine.double(), own(truth, -1), rtol=torch.finfo(mine.dtype).eps, atol=summing)
    assert all(map(torch.equal, ours, distributed(function, group, tensors, upstream)))


# On Hopper, one rank takes a cluster for these rows: from the narrowest to the widest, and one pack past it.
@on_ranks(1)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, *HALVES], ids=str)
def test_rows_too_wide_for_one_block(group, dtype):
    block = 4096 if dtype == torch.float64 else 8192
    for rows, width in [(3, block + 8), (1, 2 * block), (2, 5 * block - 24), (2, 8 * block), (1, 8 * block + 8)]:
        for function, count in ((layer_norm, 2), (rms_norm, 1)):
            tensors = [randn(*shape, dtype=dtype, grad=True) for shape in [(rows, width), *[(width,)] * count]]
            check_against_float64(function, group, tensors, randn(rows, width, dtype=dtype))


@pytest.mark.skipif(emulator.ACTIVE, reason="slow on the emulator, which has no clusters")
@on_ranks(1)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_many_wide_rows(group, dtype):
    """Enough for each of an H100's clusters to reuse its buffers."""
    rows, width = 401, 16384
    for function, count in ((layer_norm, 2), (rms_norm, 1)):
        tensors = [randn(rows, width, dtype=dtype, grad=True)]
        tensors += [randn(width, dtype=torch.float32, grad=True) for _ in range(count)]
        check_against_float64(function, group, tensors, randn(rows, width, dtype=dtype))


@on_ranks(1, 2)
def test_wide_rows_with_frozen_inputs(group):
    for needs in list(itertools.product([False, True], repeat=3))[1:]:
        tensors = [randn(*shape, grad=n) for shape, n in zip([(3, 8208), (8208,), (8208,)], needs)]
        check_against_float64(layer_norm, group, tensors, randn(3, 8208))


@on_ranks(1, 2)
@on_both_transports
def test_the_variance_does_not_cancel(group):
    x = torch.tensor([[10000.0, 10001, 10002, 10003]], device=DEVICE)
    same(layer_norm(own(x, 1), group=group), own(torch.tensor([[-1.341635, -0.447212, 0.447212, 1.341635]]), 1), 1e-6)


@on_ranks(1)
@on_both_transports
def test_default_eps_is_torchs(group):
    for dtype in (torch.float64, torch.float32, *HALVES):
        x = randn(4, 8, dtype=dtype) * 2e-3
        torch.testing.assert_close(rms_norm(x, group=group), F.rms_norm(x, (8,)))


@on_ranks(2)
@on_both_transports
def test_saves_the_input_and_two_numbers_a_row(group):
    x = randn(50, 64, grad=True)
    y = layer_norm(x, group=group)
    saved = [t for t in y.grad_fn.saved_tensors if t is not None]
    assert [t.shape for t in saved] == [(50, 64), (50, 2)] and saved[0].data_ptr() == x.data_ptr()


@on_ranks(2)
@on_both_transports
def test_bad_input(group):
    x, rank = randn(4, 6), group.rank()
    raises_everywhere(ValueError, r"weight of shape \[6\].*got \[12\]", lambda: rms_norm(x, randn(12), group=group))
    raises_everywhere(ValueError, "disagree on x's shape", lambda: layer_norm(x[rank:], group=group))
    raises_everywhere(ValueError, "eps", lambda: layer_norm(x, eps=-rank, group=group))
    raises_everywhere(TypeError, "bias in x's dtype", lambda: layer_norm(x, None, randn(6).half(), group=group))


@pytest.mark.cpu
@pytest.mark.parametrize("ranks", [1, 4])
def test_one_collective_each_way_under_nccls_rules(ranks):
    x = torch.randn(5, 8, dtype=torch.float64)

    def body(rank, groups):
        for _ in range(2):  # the first call sets the group up
            strict.backend().take_log()
            y = layer_norm(leaf(x.chunk(ranks, 1)[rank]), group=groups["all"], even=True)
            y.sum().backward()
        same(y, F.layer_norm(x, (8,)).chunk(ranks, 1)[rank])
        return [kind for kind, _ in strict.backend().take_log()]

    assert strict.run(ranks, body) == [["all_gather", "wait"] * 2 * (ranks > 1)] * ranks


@pytest.mark.soak
@on_ranks(1)
def test_past_two_billion_elements(group):
    rows, width = 2**19 + 8, 4096
    x = randn(8, width, dtype=torch.bfloat16).repeat(rows // 8, 1).requires_grad_()
    y = layer_norm(x, group=group)
    (dx,) = torch.autograd.grad(y, x, x.detach())
    assert x.numel() > 2**31 and torch.equal(y[-8:], y[:8]) and torch.equal(dx[-8:], dx[:8])
    torch.testing.assert_close(y[-8:], F.layer_norm(x[:8], (width,)))


x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="about AVX2")


@x86
@pytest.mark.cpu
def test_avx2_is_in_its_own_kernels_and_nowhere_else():
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        assert C.build_facts()["cpu kernels"] == "AVX2"
    listing = subprocess.check_output(["objdump", "-dC", "--no-show-raw-insn", builder.find_or_build()], text=True)
    functions = dict(re.findall(r"^[0-9a-f]+ <(.+)>:\n((?:.+\n)+)", listing, re.MULTILINE))
    ours = {name: code for name, code in functions.items() if not name.startswith(("libcudart", "cuda", "__cuda"))}
    with_avx = [name for name, code in ours.items() if re.search(r":\tv(?!erw|err)", code)]
    assert with_avx and [name for name in with_avx if "AVX2::" not in name] == []
    assert any(re.search(r"vfmadd\w+ps .*ymm", ours[name]) for name in with_avx)


@x86
@pytest.mark.cpu
@pytest.mark.background
def test_without_avx2():
    script = """
import torch, fusedtp.native as native, fusedtp._core.autograd as autograd
assert native.C.build_facts()["cpu kernels"] == "DEFAULT"
for dtype in (torch.float32, torch.bfloat16):
    x, g = torch.randn(9, 75).to(dtype).requires_grad_(), torch.randn(9, 75).to(dtype)
    ours, dense = autograd.norm(x, None, None, 1e-5, True, autograd.Partition()), torch.layer_norm(x.double(), (75,))
    torch.testing.assert_close(ours, dense.to(dtype))
    torch.testing.assert_close(*[torch.autograd.grad(y, x, g.to(y.dtype)) for y in (ours, dense)])
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"ATEN_CPU_CAPABILITY": "default"}, check=True)
