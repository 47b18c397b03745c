"""Measures the speeds of matmuls and of links, separately. Every rank takes part, and all get the same figures."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusedtp import _compat
from fusedtp.grid import Grid, scheme_of
from fusedtp.native import C, ops
from fusedtp.native.hardware import hardware
from fusedtp.native.tuning_file import Collective, Collectives, Machine, Nodes, Setup
from fusedtp.tools.tune import timing

LEAST_GPU_LATENCY = 5e-6  # seconds for launching a kernel and for one handshake between ranks
COLLECTIVE_BYTES = 64 << 20


def _cpu_matmul_rates(device: torch.device, dtype: torch.dtype, repeats: int) -> dict[str, Any]:
    """Fits the cost model to four timed matmuls: a square one, and one each with a small m, a small k or a small n."""
    width, short, thin = 1024, 64, 128

    def linear(rows: int, k: int, n: int) -> timing.Call:
        x, weight = (torch.randn(size, k, device=device, dtype=dtype) for size in (rows, n))
        return partial(ops.linear.default, x, [weight], [None], False, [""] * 4, [-1, -1], [], [], [], 0, [0, 0])

    launch = timing.median(linear(8, 8, 8), device, repeats, burst=50)
    shapes = [(width, width, width), (short, width, width), (2 * width, thin, width), (2 * width, width, thin)]
    seconds = timing.samples({shape: linear(*shape) for shape in shapes}, device, 5 * repeats)
    square, brief, *slim = (statistics.median(values) for values in seconds.values())

    # `row` and `element` are the seconds for one more row and activation element. The bounds limit the noise.
    row = max(square - brief, square / 2) / (width - short)
    idle_rows = max((brief - launch) / row - short, 0)
    thin_row = (statistics.mean(slim) - launch) / (2 * width + idle_rows)
    element = min(max((thin_row - row * thin / width) / (width - thin), 0), row / width / 4)
    flops = 2 * width * width / (row - 2 * width * element)
    return {"flops": flops, "launch": launch, "idle_rows": idle_rows, "streaming": element / dtype.itemsize}


def _gpu_matmul_rates(device: torch.device, dtype: torch.dtype, repeats: int) -> dict[str, Any]:
    """The cost model counts a GPU's matmuls in waves of tiles, so this times a matmul whose waves are all full."""
    multiprocessors, depth = torch.cuda.get_device_properties(device).multi_processor_count, 4096
    x, weight = (torch.randn(rows, depth, device=device, dtype=dtype) for rows in (128 * multiprocessors, 2048))
    tiny, source = x[:8, :8].clone(), torch.empty(128 << 20, dtype=torch.uint8, device=device)
    launch = timing.median(partial(torch.mm, tiny, tiny), device, repeats, burst=50)

    def beyond_the_launch(call: timing.Call) -> float:
        seconds = timing.median(call, device, repeats)
        return max(seconds - launch, seconds / 2)

    flops = 2 * x.numel() * len(weight) / beyond_the_launch(partial(torch.mm, x, weight.T))
    memory = 2 * source.nbytes / beyond_the_launch(source.clone)
    rates = {"flops": flops, "launch": launch, "memory": memory, "multiprocessors": multiprocessors}
    return rates | {"idle_rows": 0, "streaming": 0}


def _slope(
    transfer: Callable[[int], timing.Call], length: int, device: torch.device, repeats: int
) -> tuple[float, float]:
    """Returns a transfer's seconds for each unit of `length`, and its fixed cost in seconds. They come from two large
    transfers, because on a GPU a tiny transfer would time the host."""
    calls = {size: transfer(size) for size in (length // 2, length)}
    half, whole = (statistics.median(values) for values in timing.samples(calls, device, repeats).values())
    added = min(max(2 * (whole - half), whole / 2), whole)  # with these bounds, noise makes no result negative
    return added / length, whole - added


def _peer_probe_bytes(ranks: int, max_ctas: int) -> int:
    """The size of the transfer that times the link to one peer. NCCL gives a peer its share of the channels, rounded
    down to a power of two, and adds channels once each would carry over 16 MiB. A ring's pieces stay below that size,
    so this transfer must too. A `max_ctas` of 0 or less means that there is no cap."""
    share = (min(max_ctas, 32) if max_ctas > 0 else 32) // ranks
    return (48 if share >= 4 else 32 if share >= 2 else 16) << 20


def _one_peer(group: dist.ProcessGroup, device: torch.device, repeats: int) -> float:
    """The bandwidth to one peer. The peer is half way round the ring, so with several hosts it is on another host."""
    rank, ranks = group.rank(), group.size()

    def step(size: int) -> timing.Call:
        shard = torch.zeros(size, dtype=torch.uint8, device=device)
        sends, receives = ([(rank + way * (ranks // 2)) % ranks, 0, size] for way in (1, -1))
        return partial(ops.route.default, shard, group.group_name, [size], sends, receives, False, size)

    backend: Any = _compat.backend_of(group, device)
    max_ctas = backend.options.config.max_ctas if device.type == "cuda" else 0
    return 1 / _slope(step, _peer_probe_bytes(ranks, max_ctas), device, repeats)[0]


def _link(group: dist.ProcessGroup, device: torch.device, repeats: int) -> tuple[float, float, float]:
    """Times all-gathers. Returns the bandwidth, the latency, and the CPU seconds that sending one byte takes."""
    ranks = group.size()
    length = (128 if device.type == "cuda" else 8) * 2**20 // ranks // 32 * 32

    def gather(size: int) -> timing.Call:
        shard = torch.zeros(size, dtype=torch.uint8, device=device).view(1, -1)
        return partial(ops.all_gather.default, shard, group.group_name, 0, [1] * ranks)

    large, sent = gather(length), length * (ranks - 1)
    large()  # the peer transport has two buffers to allocate, and the timing's warm-up allocates only one
    if device.type == "cuda":
        byte_seconds, fixed = _slope(gather, length, device, repeats)
        return (ranks - 1) / byte_seconds, max(fixed, LEAST_GPU_LATENCY), 0
    seconds = timing.median(large, device, repeats)
    latency = timing.median(gather(16), device, repeats, burst=20)
    bandwidth = sent / max(seconds - latency, seconds / 2)
    # On a CPU, a transfer takes time from the cores that run the matmuls. This measures how much.
    start = time.process_time()
    for _ in range(repeats):
        large()
    busy = torch.tensor((time.process_time() - start) / repeats / torch.get_num_threads())
    dist.all_reduce(busy, dist.ReduceOp.MAX)
    return bandwidth, latency, min(busy.item(), seconds) / sent


def _collectives(group: dist.ProcessGroup, device: torch.device, dtype: torch.dtype, repeats: int) -> Collectives:
    """Times each of NCCL's collectives on a tensor of about COLLECTIVE_BYTES, and on a tensor of half that size."""
    ranks, elements = group.size(), COLLECTIVE_BYTES // dtype.itemsize // group.size() // 32 * 32
    wholes = torch.zeros(2, ranks * elements, dtype=dtype, device=device)
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

    def fit(call: Callable[[Tensor, Tensor], Any], rounds: int = 1) -> Collective:
        """`call` gets two tensors of the unsharded size. A rank sends a shard to each peer `rounds` times."""
        seconds, fixed = _slope(lambda size: partial(call, *wholes[:, : ranks * size]), elements, device, repeats)
        return Collective(max(fixed, LEAST_GPU_LATENCY), rounds * (ranks - 1) * dtype.itemsize / seconds)

    return Collectives(
        fit(lambda a, b: gather(a, b[: len(b) // ranks], group=group)),
        fit(lambda a, b: scatter(a[: len(a) // ranks], b, group=group)),
        fit(lambda a, b: dist.all_to_all_single(a, b, group=group)),
        fit(lambda a, _: dist.all_reduce(a, group=group), rounds=2),
    )


def _host(group: dist.ProcessGroup, device: torch.device) -> float:
    """The seconds that the host takes to start a gather, on the slowest rank."""
    shard, seconds = torch.zeros(1, 16, dtype=torch.uint8, device=device), []
    for _ in range(20):
        start = time.perf_counter()
        ops.all_gather.default(shard, group.group_name, 0, [1] * group.size())
        seconds.append(time.perf_counter() - start)
    slowest = torch.tensor(statistics.median(seconds), device=device)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return slowest.item()


def _nodes(hosts: list[list[int]], device: torch.device, repeats: int, overall: float) -> Nodes:
    each = min(map(len, hosts))
    if len(hosts) == 1:
        return Nodes(each, overall, None)
    if each == 1 or each != max(map(len, hosts)):
        return Nodes(each, None, overall)
    across = [list(line) for line in zip(*hosts, strict=True)]
    groups: Any = [dist.new_subgroups_by_enumeration(lines)[0] for lines in (hosts, across)]
    inside, between = (_link(group, device, repeats)[0] for group in groups)
    return Nodes(each, inside, between)


def measure(grid: Grid, dtype: torch.dtype, repeats: int) -> Setup:
    """Measures every rate of the cost model. `grid` must hold all ranks of the job, which must have two or more."""
    device, group = grid.device, scheme_of(grid).comm.group
    bandwidth, latency, handling = _link(group, device, repeats)
    facts = C.transport_facts(group.group_name, str(device))
    rates = (_gpu_matmul_rates if device.type == "cuda" else _cpu_matmul_rates)(device, dtype, repeats)
    if facts.collectives:
        rates["pair_bandwidth"] = _one_peer(group, device, repeats)
    if device.type == "cuda":
        rates["host"] = _host(group, device) / (1 if facts.collectives else facts.size - 1)
        rates["collectives"] = _collectives(group, device, dtype, repeats) if facts.collectives else None
    machine = Machine(bandwidth=bandwidth, latency=latency, handling=handling, **rates)
    nodes = _nodes(facts.hosts, device, repeats, bandwidth)
    dtype_name = str(dtype).removeprefix("torch.")
    return Setup(hardware(device), facts.name, facts.size, facts.one_host, dtype_name, machine, nodes)
