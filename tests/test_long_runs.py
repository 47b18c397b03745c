"""Long runs: nothing leaks, nothing drifts, and nothing grows faster than the tokens."""

import gc
import random

import pytest
import torch
import torch.distributed as dist
import transformer

from bench.memory import peak_bytes
from fusedtp.grid import scheme_of
from fusedtp.tools.tune import timing

from support import DEVICE, from_all, held_bytes, on_grids, randn
from support.networks import mlp

pytestmark = pytest.mark.soak
STEPS = 2000


@on_grids("1d-3", "2d-4", "2.5d-1x1x3", "3d-1x2x2")
def test_two_thousand_steps_keep_memory_flat_and_copies_equal(grid):
    model, sizes, losses = transformer.LanguageModel(grid), random.Random(0), []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for step in range(STEPS):
        ids, targets = transformer.batch()
        cut = slice(sizes.randint(1, len(ids))), slice(sizes.randint(1, transformer.LENGTH))
        loss = model(ids[cut].to(DEVICE), targets[cut].to(DEVICE))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        if step == STEPS // 4:
            gc.collect()
            settled = held_bytes()
    gc.collect()
    grown = held_bytes() - settled
    if dist.get_rank() == 0:
        print(f"{grid}: memory grew by {grown / 2**20:.1f} MiB in the last {STEPS * 3 // 4} steps")
    assert grown < 8 << 20 and sum(losses[-50:]) < sum(losses[:50]) / 10

    tensors = {name: (p.to_local(), sum(scheme_of(grid).sharding_of(p), ())) for name, p in model.named_parameters()}
    assert any(len(split) < grid.mesh.ndim for _, split in tensors.values())
    topology = scheme_of(grid).comm.topology
    for name, (block, split) in tensors.items():
        copies = {}
        for rank, values in enumerate(from_all(block.detach().cpu())):
            assert values.equal(copies.setdefault(tuple(topology.coordinate(rank, axis) for axis in split), values)), (
                name
            )


test_two_thousand_steps_keep_memory_flat_and_copies_equal.seconds = 900


@on_grids("1d-2", "2d-4", "3d-1x2x2")
def test_ten_times_the_tokens_take_at_most_eleven_times_the_time_and_memory(grid):
    """This is about the order of growth, so it takes each size's best time. Speed targets are in bench/."""
    model = mlp(grid, 256, 1024)[0]

    def step_on(length):
        x = grid.outer.split(randn(4, length, 256)).requires_grad_()
        return lambda: torch.autograd.grad(model(x).sum(), [x, *model.parameters()])

    calls = {length: step_on(length) for length in (32, 320)}
    few, many = (min(values) for values in timing.samples(calls, grid.device, 15).values())
    small, large = (peak_bytes(call, DEVICE)[0] for call in calls.values())
    if dist.get_rank() == 0:
        print(f"{grid}: {many / few:.1f} times the time, {large / small:.1f} times the memory")
    assert many <= 11 * few and large <= 11 * small
