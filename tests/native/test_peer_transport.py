"""The peer-memory transport, and how a transport is chosen. The rest of the suite runs on it too."""

import contextlib
import os
import random
import resource
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from fusedtp.functional import all_gather, all_gather_matmul, matmul_all_reduce, matmul_reduce_scatter
from fusedtp.native import C

from support import DEVICE, emulator, leaf, on_ranks, own, raises_everywhere, randn, same, soak
from support.compiling import CSRC, compile_cached


@contextlib.contextmanager
def new_group(transport, **environment):
    """The setting is read when a group is first used, which must happen inside."""
    group = dist.new_group()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"FUSEDTP_TRANSPORT": transport, **environment}.items():
            patch.setenv(name, value)
        yield group
    dist.barrier()
    dist.destroy_process_group(group)


def chosen(group):
    return C.transport_facts(group.group_name, "cpu").name


def segments():
    return {line.split()[4] for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm/#" in line}


@pytest.mark.cpu
@on_ranks(2)
def test_the_choice_of_transport(group):
    for setting, name in (("auto", "shared memory"), ("peer", "shared memory"), ("c10d", "gloo")):
        with new_group(setting) as fresh:
            assert chosen(fresh) == name
    with new_group("auto", FUSEDTP_MULTI_HOST="1") as fresh:
        assert chosen(fresh) == "gloo"
    with new_group("peer", FUSEDTP_MULTI_HOST="1") as fresh:
        raises_everywhere(ValueError, "more than one host", lambda: chosen(fresh))
    with new_group(("peer", "c10d")[group.rank()]) as fresh:
        raises_everywhere(ValueError, "ranks disagree on FUSEDTP_TRANSPORT", lambda: chosen(fresh))
    with new_group("fast") as fresh:
        raises_everywhere(ValueError, "auto, c10d or peer, got 'fast'", lambda: chosen(fresh))


@pytest.mark.cpu
@on_ranks(2)
def test_segments_are_private_and_have_no_name(group):
    before, names = segments(), set(os.listdir("/dev/shm"))
    with new_group("peer") as fresh:
        all_gather(randn(4), 0, group=fresh)
        assert segments() - before and set(os.listdir("/dev/shm")) == names
        mappings = [line.split() for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm/#" in line]
        assert all(fields[-1] == "(deleted)" for fields in mappings)
        with contextlib.suppress(PermissionError):  # following these links takes privileges
            assert {os.stat(f"/proc/self/map_files/{fields[0]}").st_mode & 0o777 for fields in mappings} == {0o600}


@pytest.mark.cpu
@on_ranks(2)
def test_too_little_shared_memory_is_a_clear_error_that_the_group_survives(group):
    with new_group("peer") as fresh:
        chosen(fresh)
        limits, x = resource.getrlimit(resource.RLIMIT_FSIZE), randn(1 << 19)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]) if group.rank() else limits)
        try:
            raises_everywhere(
                RuntimeError,
                "rank 1: too little shared memory.*--shm-size.*c10d",
                lambda: all_gather(x, 0, group=fresh),
            )
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        same(all_gather(x, 0, group=fresh), torch.cat([x, x]))


@on_ranks(2, 3)
def test_what_is_saved_outlives_the_buffers(group):
    with new_group("peer") as fresh:
        weight, xs = randn(5, 8, grad=True), [randn(rows * group.size(), 8) for rows in (4, 4, 9000, 4, 4)]
        ours = leaf(weight)
        sum(all_gather_matmul(own(x, 0), ours, group=fresh).square().sum() for x in xs).backward()
        sum(F.linear(x, weight).square().sum() for x in xs).backward()
        same(ours.grad, weight.grad)


@on_ranks(2, 4)
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_gather_multiplied_in_place(group, dtype):
    """Small integers make every dtype exact. On Hopper, bfloat16 takes the fused kernel."""
    with new_group("peer") as fresh:
        for rows, pieces, trains in [
            (8, None, False),
            (200, 3, False),
            (640, 4, True),
            (1, 0, False),
            (4096, None, False),
        ]:
            x, *weights = (torch.randint(-1, 2, (n, 64)).to(DEVICE, dtype) for n in (rows * group.size(), 264, 16))
            shard, weights = own(x, 0)[None], [w.requires_grad_(trains) for w in weights]
            for ours, weight in zip(all_gather_matmul(shard, weights, group=fresh, dim=1, pieces=pieces), weights):
                assert torch.equal(ours[0], F.linear(x, weight))
            if trains:
                y = all_gather_matmul(shard, weights[0], group=fresh, dim=1)
                assert torch.equal(y.grad_fn.saved_tensors[0][0], x)


@pytest.mark.gpu
@emulator.lacks("CUDA graphs")
@on_ranks(2)
def test_capture_is_refused(group):
    with new_group("peer") as fresh:
        x = all_gather(randn(4), 0, group=fresh, even=True)
        with pytest.raises(RuntimeError, match="cannot be captured"), torch.cuda.graph(torch.cuda.CUDAGraph()):
            all_gather(x, 0, group=fresh, even=True)


def private_and_mapped_bytes():
    """Segments count by their size. Their resident share creeps up as changing offsets touch more of their pages."""
    private = int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) << 10
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if "/dev/shm/#" in line]
    spans = [line.split()[0].split("-") for line in lines]
    return private, sum(int(end, 16) - int(start, 16) for start, end in spans)


@pytest.mark.cpu
@pytest.mark.parametrize(("group", "count"), [(3, 300), *[soak(n, 20_000) for n in (2, 3, 4, 6, 8)]])
def test_random_sizes_and_delays(group, count):
    shared, private, ranks = random.Random(0), random.Random(group.rank() + 1), group.size()
    with new_group("peer") as fresh:
        for index in range(count):
            if index % (count // 4) == 0:  # the same calls again
                shared.seed(0)
            if index == count // 2:
                settled = private_and_mapped_bytes()
            batch, rows, k, n = (
                shared.randint(1, 3),
                shared.choice([shared.randint(0, 40), 8 * ranks]),
                shared.randint(1, 40),
                shared.randint(1, 9),
            )
            rows *= 50 if shared.random() < 0.01 else 1
            x, weight = torch.randint(-9, 9, (batch, rows, k)).float(), torch.randint(-9, 9, (n, k)).float()
            options, kind, exact = (
                {"group": fresh, "pieces": shared.randint(0, 3)},
                shared.randrange(3),
                F.linear(x, weight),
            )
            if private.random() < 0.02:
                time.sleep(private.random() * 2e-3)
            if kind == 0:
                assert torch.equal(all_gather_matmul(own(x, 1), weight, dim=1, **options), exact)
            elif kind == 1:
                assert torch.equal(matmul_reduce_scatter(own(x, 2), own(weight, 1), dim=1, **options), own(exact, 1))
            else:
                assert torch.equal(matmul_all_reduce(own(x, 2), own(weight, 1), **options), exact)
        private_bytes, mapped = private_and_mapped_bytes()
        assert mapped == settled[1] > 0 and private_bytes - settled[0] < 8 << 20
        all_gather(torch.ones(1 << 20), 0, group=fresh)  # the same measure sees a buffer that does grow
        assert private_and_mapped_bytes()[1] > mapped


def under_thread_sanitizer(include, ranks, exchanges):
    source = Path(__file__).with_name("peer_protocol.cpp")
    flags = ["-O1", "-g", "-fsanitize=thread", "-pthread", f"-I{include}", source]
    binary = compile_cached(
        "peer", flags, [source, include / "transport/peer_protocol.h", include / "transport/shared_flag.h"]
    )
    # ThreadSanitizer cannot cope with the address randomisation of newer kernels.
    command = ["setarch", "--addr-no-randomize", binary, str(ranks), str(exchanges)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=280, env=os.environ | {"TSAN_OPTIONS": "halt_on_error=1"}
    )


@pytest.mark.cpu
@pytest.mark.parametrize(("ranks", "exchanges"), [(3, 3000), *[soak(n, 30_000) for n in (2, 8)]])
def test_the_protocol_is_clean_under_thread_sanitizer(ranks, exchanges):
    done = under_thread_sanitizer(CSRC, ranks, exchanges)
    assert done.returncode == 0 and ", 0 wrong words" in done.stdout, done.stdout + done.stderr


@pytest.mark.cpu
def test_thread_sanitizer_catches_a_buffer_reused_before_its_release(tmp_path):
    header = shutil.copytree(CSRC / "transport", tmp_path / "transport") / "peer_protocol.h"
    before, after = header.read_text().split("for_all_peers(epoch_ - 1)")
    header.write_text(before + "for_all_peers(epoch_ - 2)" + after)
    assert "data race" in under_thread_sanitizer(tmp_path, 3, 3000).stderr
