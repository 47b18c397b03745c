"""The emulated GPUs catch what they claim to, and count what they say."""

import importlib.util
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _SymmetricMemory

from bench.contenders import all_gather_flat, reduce_scatter_flat
from bench.memory import peak_bytes
from fusedtp import native
from fusedtp.functional import all_gather_matmul, layer_norm, matmul_reduce_scatter, reduce_scatter

from support import emulator, on_ranks, pool, randn
from support.compiling import CSRC
from support.linears import group_with

pytestmark = emulator.only
EMULATOR = Path(__file__).parent / "emulator"
ON_HOST = Path(__file__).parent / "cuda_on_host"


@on_ranks(2)
@pytest.mark.parametrize("over", ["c10d", "peer"])
def test_a_stream_wait_that_we_leave_out_is_a_race(group, over):
    x, weight = randn(64, 16), randn(8, 16)

    def operations():
        for _ in range(2):  # the second round takes over the first one's memory
            all_gather_matmul(shard := x * 2, weight, group=fresh, even=True, pieces=2)
            shard.zero_()
            matmul_reduce_scatter(x, weight, group=fresh, even=True, pieces=2)

    with group_with(FUSEDTP_TRANSPORT=over) as fresh:
        operations()  # sets up the transport
        with emulator.planted_races() as races, emulator.counting() as counted:
            operations()
        assert races == []
        assert (counted.nccl_launches > 0) == (over == "c10d")

        found = []
        for index in range(counted.stream_waits):
            with emulator.planted_races() as races, emulator.dropped_wait(index):
                operations()
            found += races

    if over == "c10d":  # a kernel reads data that has not arrived. torch itself waits before a transfer
        assert any(re.search(r"(aten::|sum_pieces).* reads .* what nccl\w+ wrote", race) for race in found), found
    else:  # the copy starts before its data is made, and we reuse memory that it still reads
        assert any(re.search("aten::copy_ reads .* what aten::mm wrote", race) for race in found), found
        assert any(re.search("writes .* what aten::copy_ read", race) for race in found), found


@on_ranks(2)
def test_nccl_races_with_the_work_that_makes_its_input(group):
    whole = torch.empty(8, device="cuda")
    with emulator.planted_races() as races:
        part = whole.new_ones(4)
        with torch.cuda.stream(torch.cuda.Stream()):
            group.allgather_into_tensor_coalesced([whole], [part]).wait()
    assert any(re.search("ncclAllGather reads .* what aten::fill_ wrote", race) for race in races), races


def padded(*shape, dtype):
    """A tensor, and the same memory flat with 16 more elements at each end."""
    buffer = randn(torch.Size(shape).numel() + 32, dtype=dtype)
    return buffer[16:-16].view(shape), buffer


def races_with(operation, other):
    """`other` is given the operation's result, and runs on another stream with no event between them."""
    with emulator.planted_races() as races:
        result = operation()
        with torch.cuda.stream(torch.cuda.Stream()):
            other(result)
    return "\n".join(races)


def check_reads(kernel, operation, buffers):
    for buffer in buffers:
        for inside, outside in ((16, 15), (-17, -16)):
            assert f"what {kernel} read" in races_with(operation, lambda _: buffer[inside].zero_())
            assert not races_with(operation, lambda _: buffer[outside].zero_())
        assert not races_with(operation, lambda _: buffer.clone())


def check_writes(kernel, operation):
    for end in (0, -1):
        assert f"what {kernel} wrote" in races_with(operation, lambda result: result.detach().view(-1)[end].clone())


@on_ranks(1, 2)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_the_norms_declare_their_bytes(group, dtype):
    shapes = (5, 24), (24,), (24,), (5, 24)
    (x, weight, bias, dy), buffers = zip(*(padded(*shape, dtype=dtype) for shape in shapes))
    inputs = [tensor.detach().requires_grad_() for tensor in (x, weight, bias)]

    def forward():
        return layer_norm(*inputs, group=group, even=True)

    def backward():
        return torch.autograd.grad(forward(), inputs, dy)

    check_reads("norm_forward_kernel", forward, buffers[:3])
    check_writes("norm_forward_kernel", forward)
    last = "norm_gradient_kernel" if group.size() > 1 else "norm_sums_kernel"
    check_reads(last, backward, [buffers[0], buffers[1], buffers[3]])
    check_writes(last, lambda: backward()[0])
    check_writes("norm_parameters_kernel", lambda: backward()[1])
    check_writes("norm_parameters_kernel", lambda: backward()[2])


@on_ranks(2)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_the_sum_declares_its_bytes(group, dtype):
    x, weight, (bias, buffer) = randn(6, 8, dtype=dtype), randn(24, 8, dtype=dtype), padded(24, dtype=dtype)
    check_reads("sum_pieces_kernel", lambda: matmul_reduce_scatter(x, weight, bias, group=group, pieces=1), [buffer])
    check_writes("sum_pieces_kernel", lambda: reduce_scatter(x, 0, group=group))


needs_fused_gemm = pytest.mark.skipif("cutlass" not in Path(native.C.__file__).name, reason="needs nvidia-cutlass")


@needs_fused_gemm
def test_the_fused_gemm_declares_its_bytes():
    (a, weight, bias), buffers = zip(*(padded(*shape, dtype=torch.half) for shape in ((2, 1, 8, 8), (24, 8), (24,))))
    flags = torch.ones(2, dtype=torch.int32, device="cuda")

    def gather():
        return torch.ops.fusedtp.flagged_gemm(a, [weight.T], [bias], flags, 0, [8], [0, 0], 1000, keep=True)

    def scatter():
        return torch.ops.fusedtp.counted_gemm([a.view(1, 2, 8, 8)], [weight.T], flags[:1], 0, [8])[0]

    check_reads("the fused GEMM", gather, buffers)
    check_reads("the fused GEMM", scatter, buffers[:2])
    for result in (lambda: gather()[0], lambda: gather()[1], scatter):
        check_writes("the fused GEMM", result)


@needs_fused_gemm
@pytest.mark.parametrize("behind_flag", [True, False])
def test_a_flag_orders_what_was_written_before_it(behind_flag):
    a, flags = randn(16, 8, dtype=torch.half), torch.zeros(2, dtype=torch.int32, device="cuda")
    steps = [a[8:].zero_, lambda: _SymmetricMemory.stream_write_value32(flags.view(torch.uint32), 1, 1)]
    with emulator.planted_races() as races:
        with torch.cuda.stream(torch.cuda.Stream()):
            for step in steps if behind_flag else reversed(steps):
                step()
        torch.ops.fusedtp.flagged_gemm(a.view(2, 1, 8, 8), [a[:8]], [None], flags, 0, [8], [0, 0], 1000)
    assert bool(races) != behind_flag


def on_the_modelled_clock(function):
    """What `function` returns in a new process, whose device then has the card's count of multiprocessors."""
    with pool.context().Pool(1, os.putenv, ("EMULATED_H100", "1")) as process:
        return process.apply_async(function).get(timeout=120)


def peaks_of_a_step():
    """On one core and the modelled clock, the caller often wakes before autograd's thread has dropped the gradient."""
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    weight = torch.empty(2**18, device="cuda", requires_grad=True)

    def step():
        return torch.autograd.grad((2 * weight).sum(), weight)

    peaks = []
    for _ in range(500):
        step()
        peaks.append(peak_bytes(step, "cuda")[0] / weight.nbytes)
    return min(peaks), max(peaks)


def test_a_peak_is_not_lowered_by_the_gradient_of_the_call_before():
    assert on_the_modelled_clock(peaks_of_a_step) == pytest.approx((1, 1), abs=0.01)


def time_a_norm():
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    x, marks = torch.empty(4096, 1024, device="cuda"), [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    marks[0].record()
    layer_norm(x, group=dist.group.WORLD)
    marks[1].record()
    torch.cuda.synchronize()
    dist.destroy_process_group()
    return marks[0].elapsed_time(marks[1])


def test_the_clock_charges_a_kernel_for_its_bytes():
    x_y_and_saved = 4 * 4096 * (1024 + 1024 + 2)
    assert on_the_modelled_clock(time_a_norm) == pytest.approx(1e3 * (3e-6 + x_y_and_saved / 2.8e12), rel=1e-5)


@on_ranks(2)
@pytest.mark.parametrize(
    ("card", "gather", "scatter", "all_reduce"),
    [("a100", 266, 230, 392), ("h100", 159, 169, 255), ("b200", 95, 99, 147), ("rtx-pro-6000", 1067, 1132, 1840)],
)
def test_the_clock_gives_a_cards_published_times(group, card, gather, scatter, all_reduce):
    """The expected times are in microseconds, for 64 MiB on two ranks."""
    whole = torch.empty(32 << 20, dtype=torch.float16, device="cuda")
    half = torch.empty_like(whole[: 16 << 20])
    calls = {
        gather: lambda: all_gather_flat(whole, half),
        scatter: lambda: reduce_scatter_flat(half, whole),
        all_reduce: lambda: dist.all_reduce(whole),
    }
    with mock.patch.dict(os.environ, EMULATED_H100="1", EMULATED_CARD=card):
        for expected, call in calls.items():
            marks = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            call()
            marks[0].record()
            call()
            marks[1].record()
            torch.cuda.synchronize()
            assert 1e3 * marks[0].elapsed_time(marks[1]) == pytest.approx(expected, rel=0.15)


@on_ranks(3)
def test_nccl_calls_and_bytes_are_counted(group):
    rank, peers = group.rank(), [peer for peer in range(3) if peer != group.rank()]

    def message(source, target):  # nothing from 0 to 0 or from 1 to 2, and something from 1 to itself
        return torch.full(((source + target) % 3,), 10.0 * source + target, device="cuda")

    received = [torch.zeros_like(message(peer, rank)) for peer in range(3)]
    with emulator.counting() as counted:
        dist.all_to_all(received, [message(rank, peer) for peer in range(3)])
    assert all(torch.equal(received[peer], message(peer, rank)) for peer in range(3))
    assert counted.pairwise_bytes == {peer: size for peer in peers if (size := message(rank, peer).nbytes)}
    assert (counted.nccl_launches, counted.reductions, counted.collective_bytes) == (1, 0, {})

    out = torch.zeros(2, device="cuda")
    with emulator.counting() as counted:
        calls = [dist.P2POp(dist.isend, out + rank, (rank + 1) % 3), dist.P2POp(dist.irecv, out, (rank - 1) % 3)]
        for work in dist.batch_isend_irecv(calls):
            work.wait()
    assert (counted.send_recv_calls, counted.pairwise_bytes) == (2, {(rank + 1) % 3: 8})

    parts = [torch.full((size,), rank + 1.0, device="cuda") for size in (2, 5)]
    wholes = [part.new_zeros(3 * len(part)) for part in parts]
    with emulator.counting() as counted:
        group.allgather_into_tensor_coalesced(wholes, parts).wait()
    assert [whole.tolist() for whole in wholes] == [sorted([1, 2, 3] * size) for size in (2, 5)]
    assert (counted.send_recv_calls, counted.reductions) == (0, 0)  # the launches depend on torch's backend
    assert (counted.collective_bytes, counted.pairwise_bytes) == (dict.fromkeys(peers, 28), {})

    with emulator.counting() as counted:
        dist.all_reduce(out)
        dist.reduce(out, 0)
        dist.reduce_scatter_tensor(out, out.repeat(3))
    assert counted.reductions == 3


PRELUDE = """
from ctypes import *
cuda, memory, stream, comms = CDLL(None), c_void_p(), c_void_p(), [c_void_p(), c_void_p()]
cuda.cudaMalloc(byref(memory), c_size_t(64))
cuda.cudaStreamCreateWithFlags(byref(stream), 1)
class Id(Structure):
    _fields_ = [("name", c_char * 128)]
for rank, comm in enumerate(comms):
    cuda.ncclCommInitRank(byref(comm), 2, Id(b"test"), rank)
BYTE, four, eight = 1, c_size_t(4), c_size_t(8)
"""


def run(script, **settings):
    """Runs the script on a new emulator, without torch, which is slow to import.

    Sends never block, so one process plays both ranks.
    """
    command = [EMULATOR / "run", sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, env=os.environ | settings, cwd="/")


def test_a_race_fails_the_run():
    first, second = "cuda.cudaMemsetAsync(memory, 0, eight, None)\n", "cuda.cudaMemsetAsync(memory, 0, four, stream)\n"
    done = run(first + second)
    assert done.returncode == 1
    assert "cudaMemsetAsync writes on stream 0 what cudaMemsetAsync wrote on stream 1" in done.stderr
    assert run(first + "cuda.cudaStreamSynchronize(None)\n" + second).returncode == 0
    assert run(first + second, EMULATED_RACES="0").returncode == 0
    assert run(first + second, EMULATED_ABORT_ON_RACE="1").returncode == 128 + signal.SIGABRT

    planted = f"cuda.emulated_begin_planting()\n{first}{second}cuda.emulated_end_planting()\n"
    assert run(planted).returncode == 0
    assert run(planted + first).returncode == 1


@pytest.mark.skipif(not emulator.guards_memory(), reason="this CPU has no protection keys")
def test_host_code_faults_on_device_memory():
    copy = "cuda.cudaMemcpy(create_string_buffer(8), memory, eight, 2)\n"
    assert run(copy).returncode == 0
    assert run(copy + "string_at(memory, 8)").returncode == 128 + signal.SIGSEGV


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        ("Bcast(memory, eight, BYTE, 0", None),
        ("Bcast(memory, four, BYTE, 0", "rank 1 is in ncclBroadcast of 4 bytes, and rank 0 in ncclBroadcast of 8"),
        ("AllGather(memory, memory, eight, BYTE", "rank 1 is in ncclAllGather of 8 bytes, and rank 0 in ncclBroadcast"),
        ("Recv(memory, eight, BYTE, 0", "timed out in send/recv"),
        ("Send(create_string_buffer(8), eight, BYTE, 0", "ncclSend was given host memory"),
    ],
    ids=["alike", "size", "kind", "unanswered", "host"],
)
def test_wrong_nccl_calls_fail(call, complaint):
    script = f"cuda.ncclBcast(memory, eight, BYTE, 0, comms[0], None)\ncuda.nccl{call}, comms[1], None)"
    done = run(script, EMULATED_TIMEOUT="0")
    assert done.returncode == (70 if complaint else 0)
    assert complaint in done.stderr if complaint else not done.stderr


def test_empty_messages_and_messages_to_oneself():
    done = run("""
        cuda.cudaMemcpy(memory, b"abcd", four, 1)
        cuda.ncclGroupStart()
        for size in (c_size_t(0), four):
            cuda.ncclRecv(c_void_p(memory.value + 4) if size.value else None, size, BYTE, 0, comms[0], None)
            cuda.ncclSend(memory if size.value else None, size, BYTE, 0, comms[0], None)
        cuda.ncclGroupEnd()
        cuda.cudaMemcpy(text := create_string_buffer(9), memory, eight, 2)
        print(text.value.decode())
    """)
    assert (done.returncode, done.stdout) == (0, "abcdabcd\n")


def test_a_tensor_on_the_host_is_refused():
    with pytest.raises(RuntimeError, match="on the same device"):
        torch.ones(2, device="cuda") + torch.ones(2)


KERNEL = """
#include <cuda_runtime.h>
struct Job { int* out; };
__global__ void new_kernel(Job job) { *job.out = 1; }
void launch(void** arguments) { cudaLaunchKernel(new_kernel, dim3(1), dim3(32), arguments, 0, nullptr); }
"""
DECLARATION = """
emulator::Declaration declare(const emulator::Launched<Job>& job) {
  return {"new_kernel", {}, {{job.arguments.out, 4}}};
}
"""


@pytest.mark.parametrize("declared", [True, False])
def test_a_kernel_compiles_only_with_a_declaration(declared):
    folders = [f"-I{folder}" for folder in (EMULATOR, EMULATOR / "kernels/include", ON_HOST, CSRC)]
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-fsyntax-only", *folders, "-x", "c++", "-"]
    done = subprocess.run(command, input=KERNEL + DECLARATION * declared, capture_output=True, text=True)
    assert (done.returncode == 0) == declared, done.stderr
    assert ("declare the bytes that this kernel reads and writes" in done.stderr) != declared


@pytest.fixture
def build(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    spec = importlib.util.spec_from_file_location("emulator_build", EMULATOR / "build.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_a_kernel_cannot_borrow_the_declaration_of_another(build, tmp_path):
    source = (CSRC / "kernels/cuda/norm_backward.cu").read_text()
    (tmp_path / "norm_backward.cu").write_text(source.replace("norm_gradient_kernel", "new_kernel"))
    with pytest.raises(SystemExit, match="declare the bytes that new_kernel reads and writes"):
        build.check_declarations(tmp_path, EMULATOR / "kernels")


def test_only_the_objects_of_the_current_binary_are_used(build, tmp_path):
    (tree := tmp_path / "tree-0").mkdir()
    binary, ops = tmp_path / "_C-0.so", tree / "ops.cpp.o"
    (tree / "build.ninja").write_text("build _C.so: LINK ops.cpp.o | kernels.a\n")
    for path in (ops, tree / "removed.cpp.o", tree / "_C.so", binary):
        path.write_text("one build")
    assert build.objects_of(binary) == [ops]

    binary.write_text("an older build")
    assert build.objects_of(binary) == []

    binary.write_text("one build")
    os.utime(ops, (0, ops.stat().st_mtime + 60))  # from a later build, which failed
    assert build.objects_of(binary) == []


def test_the_build_says_what_is_missing(build, monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(SystemExit, match="nvcc was not found"):
        build.find_headers()
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(SystemExit, match="needs a CUDA build of torch"):
        build.find_headers()
