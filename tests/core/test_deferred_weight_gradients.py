"""Deferred weight gradients: when they are made, and that they equal dense however backward is run."""

import contextlib
import copy
import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import fusedtp as tp
from bench.memory import peak_bytes
from fusedtp._core import autograd
from fusedtp.native import C
from fusedtp.native.tuning_file import Machine

from support import DEVICE, emulator, on_both_transports, on_grids, on_ranks, randn, same, same_gradients, whole
from support.linears import grid_over, group_with

GRIDS = ("1d-2", "1d-3", "1d-2-whole")


class Block(nn.Module):
    def __init__(self, hidden, inner):
        super().__init__()
        self.up, self.down = nn.Linear(hidden, inner), nn.Linear(inner, hidden)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


def twins(grid, hidden=8, inner=14, depth=4, dtype=torch.float64, **options):
    dense = nn.Sequential(*[Block(hidden, inner) for _ in range(depth)]).to(DEVICE, dtype)
    ours = copy.deepcopy(dense)
    for block in ours:
        block.up = tp.ColumnLinear.from_dense(block.up, grid, **options)
        block.down = tp.RowLinear.from_dense(block.down, grid, **options)
    return ours, dense


def losses(grid, ours, dense, run=lambda model, x: model(x), shape=(2, 7, 8)):
    """Both models' losses, and their input."""
    x, upstream = randn(*shape, grad=True), randn(*shape)
    outputs = grid.outer.gather(run(ours, grid.outer.split(x))), run(dense, x)
    return *[(y * upstream).sum() for y in outputs], x


def check(grid, ours, dense, **options):
    *both, x = losses(grid, ours, dense, **options)
    of_input = []
    for loss in both:
        loss.backward()
        of_input.append(x.grad)
        x.grad = None
    same(*of_input)
    same_gradients(ours, dense)


def in_checkpoints(reentrant):
    def run(model, x):
        for block in model:
            x = checkpoint(block, x, use_reentrant=reentrant)
        return x

    return run


def order_of_backward(grid, ours, dense, **options):
    """Each linear's name as its backward begins, and in capitals as its weight gets its gradient."""
    events = []
    for index, block in enumerate(ours):
        for name, layer in ((f"up{index}", block.up), (f"down{index}", block.down)):
            layer.weight.register_hook(lambda _, name=name: events.append(name.upper()))

            def watch(module, args, y, name=name):
                if y.requires_grad:
                    y.register_hook(lambda _: events.append(name))

            layer.register_forward_hook(watch)
    check(grid, ours, dense, **options)
    return " ".join(events)


@on_grids("1d-2")
@on_both_transports
def test_a_gradient_waits_for_two_linears_but_not_past_a_reentrant_checkpoint(grid):
    expected = "down2 up2 down1 DOWN2 up1 UP2 down0 DOWN1 up0 UP1 DOWN0 UP0"
    assert order_of_backward(grid, *twins(grid, depth=3)) == expected

    def run(model, x):
        return model[2](checkpoint(model[1], model[0](x), use_reentrant=True))

    expected = "down2 up2 DOWN2 UP2 down1 up1 DOWN1 UP1 down0 up0 DOWN0 UP0"
    assert order_of_backward(grid, *twins(grid, depth=3), run=run) == expected


@on_grids("2d-4", "3d-1x2x2")
@on_both_transports
def test_no_gradient_waits_on_other_grids(grid):
    assert order_of_backward(grid, *twins(grid, depth=1), shape=(4, 6, 8)) == "down0 DOWN0 up0 UP0"


@on_ranks(2)
def test_every_transfer_but_the_first_travels_under_a_weight_gradient(group):
    with group_with(FUSEDTP_TRANSPORT="c10d") as fresh:
        grid = tp.Grid(mesh=dist.device_mesh.DeviceMesh.from_group(fresh, DEVICE, mesh_dim_names=("tp",)), even=True)
        loss = losses(grid, *twins(grid, depth=3, pieces=0), shape=(2, 8, 8))[0]
        with profile(activities=[ProfilerActivity.CPU]) as recording, torch.autograd.set_multithreading_enabled(False):
            loss.backward()
    calls = [event for event in recording.events() if event.name == "fusedtp::linear_backward"]
    steps = [
        " ".join(child.name[9:] for child in call.cpu_children if child.name.startswith("fusedtp::")) for call in calls
    ]
    assert ["send matmul" in each for each in steps] == [False] + [True] * 5, steps


@on_grids(*GRIDS)
@pytest.mark.parametrize("reentrant", [None, False, True])
@on_both_transports
def test_accumulation_and_checkpointing(grid, reentrant):
    ours, dense = twins(grid)
    for _ in range(2):
        check(grid, ours, dense, **({} if reentrant is None else {"run": in_checkpoints(reentrant)}))


@on_ranks(2)
@pytest.mark.parametrize("bandwidth", [1e7, 1e8, 1e9])
def test_gradients_that_are_made_in_parts(group, bandwidth):
    """On a GPU with two multiprocessors, these weights take several waves."""
    gpu = Machine(1e9, bandwidth / 8, 1e-6, 1e-6, 0, 0, 0, pair_bandwidth=1e6, memory=1e12, multiprocessors=2)
    with group_with() as fresh:
        grid = grid_over(fresh)
        C.use_tuning(fresh.group_name, DEVICE, C.Tuning([C.Rates(8, gpu.native())], []))
        check(grid, *twins(grid, hidden=512, inner=2047, depth=2), shape=(1, 6, 512))


@on_grids(*GRIDS)
@on_both_transports
def test_tied_and_frozen_weights_and_a_module_that_is_called_twice(grid):
    ours, dense = twins(grid)
    for model in (ours, dense):
        model[3].up.weight = model[0].up.weight
        model[1].down.requires_grad_(False)
        model[2].up.weight.requires_grad_(False)
    check(grid, ours, dense, run=lambda model, x: model(model[0](model[3](x))))


@on_grids("1d-2")
@on_both_transports
def test_two_towers_whose_forward_ran_on_threads_of_their_own(grid):
    """Each thread numbers its nodes from 0."""
    towers, totals = [twins(grid), twins(grid)], [0, 0]
    for ours, dense in towers:
        with ThreadPoolExecutor(1, initializer=lambda: DEVICE == "cpu" or torch.cuda.set_device(grid.device)) as thread:
            both = thread.submit(losses, grid, ours, dense).result()
        totals = [total + loss for total, loss in zip(totals, both)]
    torch.autograd.backward(totals)
    for tower in towers:
        same_gradients(*tower)


@on_grids("1d-2")
@on_both_transports
def test_a_hook_sees_a_whole_gradient_once(grid):
    models, seen = twins(grid), ([], [])
    for model, log in zip(models, seen):
        model[2].down.weight = model[1].down.weight
        for name, weight in model.named_parameters():
            weight.register_hook(lambda grad, name=name, log=log: log.append((name, "made", whole(grad).clone())))
            weight.register_hook(lambda grad: 2 * grad)
            weight.register_post_accumulate_grad_hook(
                lambda p, name=name, log=log: log.append((name, "added", whole(p.grad).clone()))
            )
    check(grid, *models)
    ours, theirs = (sorted(log, key=lambda entry: entry[:2]) for log in seen)
    assert [entry[:2] for entry in ours] == [entry[:2] for entry in theirs]
    for actual, expected in zip(ours, theirs):
        same(actual[2], expected[2])


@on_grids(*GRIDS)
@on_both_transports
def test_one_graph_serves_several_passes_for_any_of_its_inputs(grid):
    ours, dense = twins(grid)
    *both, x = losses(grid, ours, dense)
    choices = (
        lambda model: [x],
        lambda model: [model[3].down.weight],
        lambda model: [x, model[0].down.weight, model[3].up.weight, model[2].up.bias],
        lambda model: list(model.parameters()),
    )
    for choose in choices:
        actual, expected = (torch.autograd.grad(y, choose(m), retain_graph=True) for y, m in zip(both, (ours, dense)))
        for pair in zip(actual, expected):
            same(*pair)
    for loss, model in zip(both, (ours, dense)):
        loss.backward(inputs=[model[1].up.weight], retain_graph=True)
        loss.backward()
    same_gradients(ours, dense)


@on_grids("1d-2")
@on_both_transports
def test_a_pass_that_an_exception_ends_leaves_nothing_behind(grid):
    ours, dense = twins(grid)
    failures = [ZeroDivisionError()]

    def fail_once(_):
        if failures:
            raise failures.pop()

    def run(model, x):
        middle = model[:2](x)
        if model is ours:
            middle.register_hook(fail_once)
        return model[2:](middle)

    *both, _ = losses(grid, ours, dense, run)
    with pytest.raises(ZeroDivisionError):
        both[0].backward(retain_graph=True)
    ours.zero_grad()
    for loss in both:
        loss.backward()
    same_gradients(ours, dense)
    peak_bytes(lambda: torch.ones(1, device=DEVICE), DEVICE)  # a GPU's thread lets go of a pass at its next one
    gc.collect()
    assert not C.deferring_passes()


@on_grids("1d-2")
@on_both_transports
def test_an_operand_that_changes_while_it_waits_is_refused(grid):
    ours, _ = twins(grid, depth=2)
    inner = ours[1].up(grid.outer.split(randn(2, 6, 8, grad=True))).sin()

    def overwrite(_):
        inner.detach().zero_()

    inner.register_hook(overwrite)
    with pytest.raises(RuntimeError, match="changed in place during backward"):
        ours[1].down(inner).sum().backward()


@on_grids("1d-2")
@on_both_transports
def test_a_deferred_gradient_has_no_gradient(grid):
    ours, dense = twins(grid)
    loss = losses(grid, ours, dense)[0].square()
    (gradient,) = torch.autograd.grad(loss, ours[3].down.weight, create_graph=True)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        gradient.to_local().sum().backward()


@on_ranks(4)
@pytest.mark.parametrize("units", ["blocks", "linears"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_fully_shard_reads_whole_gradients(group, units, reentrant):
    mesh = dist.device_mesh.init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("dp", "tp"))
    grid = tp.Grid(mesh=mesh["tp"])
    ours, dense = twins(grid, inner=16)
    for block in ours:
        for unit in (block.up, block.down) if units == "linears" else (block,):
            fully_shard(unit, mesh=mesh["dp"])
    fully_shard(ours, mesh=mesh["dp"])
    if reentrant is not None:
        for model in (ours, dense):
            model.forward = lambda x, model=model: in_checkpoints(reentrant)(model, x)
    for _ in range(2):
        check(grid, ours, dense)


@on_grids("1d-2-even")
@pytest.mark.parametrize("what", ["a block", "autograd", "only autograd's order"])
def test_compiled_code(grid, what):
    torch._dynamo.reset()
    ours, dense = twins(grid, depth=3)
    if what == "a block":
        ours[1].compile(fullgraph=True, backend="aot_eager")
        return check(grid, ours, dense, shape=(2, 8, 8))
    actual, expected, _ = losses(grid, ours, dense, shape=(2, 8, 8))
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager") if what == "autograd" else lambda g: g):
        actual.backward()
    expected.backward()
    same_gradients(ours, dense)


@pytest.mark.gpu
@on_grids("1d-2-even")
def test_a_step_in_a_cuda_graph(grid):
    """The emulator has no graphs. There, the step must only do nothing that a capture forbids."""
    ours, dense = twins(grid)
    x = randn(2, 8, 8)
    part, stream = grid.outer.split(x).clone(), torch.cuda.Stream()

    def step():
        return torch.autograd.grad(ours(part).square().sum(), [block.up.weight for block in ours])

    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()  # sets the group up
    torch.cuda.synchronize()
    if emulator.ACTIVE:
        with emulator.pretended_capture(), emulator.counting() as counts:
            gradients = step()
        assert counts.host_syncs == 0
    else:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            gradients = step()
        part.copy_(grid.outer.split(x.neg_()))
        graph.replay()
    for pair in zip(gradients, torch.autograd.grad(dense(x).square().sum(), [block.up.weight for block in dense])):
        same(*pair)


@pytest.mark.gpu
@on_grids("1d-2")
def test_layers_on_two_streams(grid):
    side = torch.cuda.Stream()

    def run(model, x):
        x = model[:2](x)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = model[2](x)
        torch.cuda.current_stream().wait_stream(side)
        x.record_stream(side)
        y.record_stream(torch.cuda.current_stream())
        return model[3](y)

    check(grid, *twins(grid), run=run)


@on_grids("1d-2", "1d-3")
@pytest.mark.parametrize("checkpoints", [False, True])
def test_waiting_adds_at_most_a_layers_activations_to_the_peak(grid, checkpoints):
    """A decoder layer is two such blocks. Each saves its gathered input, and the input of its second linear."""
    tokens, hidden, inner = 1536, 32, 96
    ours, _ = twins(grid, hidden, inner, depth=6)
    x = grid.outer.split(randn(1, tokens, hidden)).requires_grad_()

    def step():
        ours.zero_grad()
        (in_checkpoints(False)(ours, x) if checkpoints else ours(x)).sum().backward()

    peaks = []
    for context in (mock.patch.object(autograd, "LAG", 0), contextlib.nullcontext()):
        with context:
            step()
            peaks.append(peak_bytes(step, DEVICE)[0])
    assert peaks[1] - peaks[0] <= 2 * tokens * (hidden + inner / grid.mesh.size()) * x.itemsize
