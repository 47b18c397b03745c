"""fusedtp together with the rest of torch: FSDP, torch.compile, GradScaler, CUDA graphs and the profiler."""

import copy
import functools
import operator

import pytest
import torch
import torch._inductor.config
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import fusedtp as tp
from fusedtp import functional
from fusedtp.native import C

from support import DEVICE, emulator, from_all, on_grids, on_ranks, randn, same, same_gradients, soak, whole
from support.models import batch, tiny, twins

EVEN = ("1d-2-even", "2d-4-even", "3d-1x2x2-even")


@pytest.mark.parametrize(("group", "scheme"), [(4, "1d"), soak(8, "2d")])
def test_fully_shard(group, scheme, tmp_path):
    mesh = dist.device_mesh.init_device_mesh(DEVICE, (2, group.size() // 2), mesh_dim_names=("dp", "tp"))
    model, dense = twins(
        tiny("qwen3", heads=3, kv_heads=1, vocab_size=40, intermediate_size=24), tp.Grid(scheme, mesh=mesh["tp"])
    )
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh["dp"])
    optimizers = [torch.optim.AdamW(m.parameters(), 1e-2, eps=1e-4) for m in (model, dense)]
    for _ in range(3):
        ids = batch(4, 6)["input_ids"]
        model(ids.chunk(2)[mesh["dp"].get_local_rank()]).logits.square().mean().backward()
        dense(ids).logits.square().mean().backward()
        same(*[nn.utils.clip_grad_norm_(m.parameters(), 0.1) for m in (model, dense)], 1e-9)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    tp.save(tmp_path, model, optimizers[0])
    restored = copy.deepcopy(dense)
    tp.load(tmp_path, restored)
    for state in (tp.full_state_dict(model), restored.state_dict()):
        for key, value in dense.state_dict().items():
            same(state[key], value, 1e-9)
    tp.load_full_state_dict(model, {key: -value for key, value in dense.state_dict().items()})
    same(model.lm_head.weight, -dense.lm_head.weight, 0)


class EveryLayer(nn.Module):
    def __init__(self, grid, dropout=0.0):
        super().__init__()
        options = {"grid": grid, "dtype": torch.float64}
        self.tokens, self.kinds = tp.VocabEmbedding(11, 8, **options), tp.Embedding(11, 8, **options)
        self.patches = tp.PatchEmbedding((2, 6), 2, 1, 8, **options)
        self.body = nn.Sequential(
            tp.LayerNorm(8, **options),
            tp.ColumnLinear(8, 6, head_dim=2, regather=True, **options),
            nn.GELU(),
            tp.RowLinear(6, 8, head_dim=2, **options),
            tp.Dropout(dropout, grid=grid),
            tp.RMSNorm(8, **options),
        )
        self.few, self.many = tp.Classifier(8, 3, **options), tp.VocabClassifier(8, 11, **options)
        self.loss = tp.CrossEntropyLoss(grid=grid, num_classes=11, label_smoothing=0.1)
        self.fused = tp.LinearCrossEntropyLoss(grid=grid, softcap=2.0)
        self.each = tp.LinearCrossEntropyLoss(grid=grid, reduction="none")

    def forward(self, ids, pictures):
        x = self.body(self.tokens(ids) + self.kinds(ids) + self.patches(pictures))
        fused = self.fused(x, self.many, ids) + self.each(x, self.many, ids).square().mean()
        return self.loss(self.many(x), ids) + self.few(x).square().mean() + fused


def inputs(size=4):
    return torch.randint(11, (size, 4)).to(DEVICE), randn(size, 1, 2, 6)


@pytest.mark.parametrize(
    ("grid", "backend"),
    [soak("1d-2-even", "aot_eager"), pytest.param("1d-2-even", "inductor", marks=emulator.lacks("Inductor"))]
    + [soak(name, "aot_eager") for name in EVEN[1:]],
)
# Inductor's own loops are not under test, and probing for vector instructions would take it most of a minute.
@torch._inductor.config.patch({"cpp.vec_isa_ok": True, "cpp.simdlen": 1})
def test_compile_with_no_graph_break(grid, backend):
    torch._dynamo.reset()
    model = EveryLayer(grid)
    eager, compiled = (
        copy.deepcopy(model),
        torch.compile(model if backend != "inductor" else model.body, fullgraph=True, backend=backend),
    )
    for size in (4, 8):
        arguments = inputs(size) if backend != "inductor" else [grid.outer.split(randn(size, 4, 8))]
        outputs = [compiled(*arguments), (eager if backend != "inductor" else eager.body)(*arguments)]
        same(*outputs)
        sum(output.square().sum() for output in outputs).backward()
    for ours, theirs in zip(model.parameters(), eager.parameters()):
        assert (ours.grad is None) == (theirs.grad is None)
        if ours.grad is not None:
            same(ours.grad, whole(theirs.grad))


@on_grids("1d-2-even")
def test_compiled_functions_and_dropout(grid):
    group, dropout = grid.mesh.get_group(), tp.Dropout(0.5, grid=grid)

    def chain(x, w):
        y = functional.all_gather_matmul(functional.rms_norm(x, group=group, even=True), w, group=group, even=True)
        y = functional.matmul_reduce_scatter(y, w.T, group=group, even=True)
        return y * functional.linear_cross_entropy(y, w[: 3 - rank], target, group=group, even=True)

    x, w, rank, target = randn(4, 6, grad=True), randn(3, 6), group.rank(), torch.arange(8, device=DEVICE) % 5
    same(torch.compile(chain, fullgraph=True, backend="aot_eager")(x, w), chain(x, w))
    compiled = torch.compile(dropout, fullgraph=True, backend="aot_eager")
    assert len(set(functools.reduce(operator.iadd, from_all([str(compiled(x).eq(0)) for _ in range(2)]), []))) == 4


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if function.namespace == "fusedtp":
            self.calls.append((function, torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, args)))
        return function(*args, **kwargs or {})


@on_ranks(4)
def test_opcheck_on_every_operator(group):
    with Recorder() as recorder:
        for grid in (tp.Grid("2d", even=True), tp.Grid("3d", shape=(2, 1, 2), even=True)):
            EveryLayer(grid, dropout=0.1)(*inputs()).backward()
            for options in ({"transpose_a": True}, {"transpose_b": True})[: 2 * (grid.scheme == "2d")]:
                functional.summa_matmul(
                    randn(2, 3, grad=True), randn(2, 3, grad=True), grid=grid, **options
                ).sum().backward()
        functional.all_gather(randn(2, 3, grad=True), 1, group=group).sum().backward()
        torch.ops.fusedtp.scatter_tokens.default(randn(8, 3), group.group_name, 0, [2] * 4)
    last_calls = {
        (function, str([a for a in args if isinstance(a, int)])): args
        for function, args in recorder.calls
        if function != torch.ops.fusedtp.route.default
    }
    route = torch.ops.fusedtp.route.default
    last_calls[route, ""] = [args for function, args in recorder.calls if function == route][-1]
    defined = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fusedtp::")}
    assert {function.name() for function, _ in last_calls} >= defined - {
        "fusedtp::flagged_gemm",
        "fusedtp::counted_gemm",
        "fusedtp::weight_gradients",
        "fusedtp::use_registered",
        # The shapes of whole experts' rows depend on the routing, so these never enter a graph.
        *[f"fusedtp::{name}_rows{part}" for name in ("pick", "sum") for part in ("", "_backward")],
    }
    for (function, _), args in last_calls.items():
        torch.library.opcheck(function, args)


@on_grids("1d-2", "2d-4")
def test_grad_scaler_skips_a_step_on_every_rank(grid):
    dense = nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 4)).to(DEVICE)
    model = tp.parallelize(copy.deepcopy(dense), grid, {"0": tp.plan.Column(), "1": tp.plan.Row()})
    optimizer, scaler, x = (
        torch.optim.SGD(model.parameters(), 0.1),
        torch.amp.GradScaler(DEVICE, 64.0),
        randn(4, 4, dtype=torch.float32),
    )
    for overflows in (True, False):
        with torch.autocast(DEVICE, torch.float16):
            loss = grid.outer.gather(model(grid.outer.split(x))).float().square().mean()
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        if overflows and dist.get_rank() == 1:
            model[0].weight.grad.to_local()[0, 0] = float("inf")
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(whole(model[1].weight), dense[1].weight) == overflows
    assert from_all(scaler.get_scale()) == [32.0] * dist.get_world_size()
    dense(x).square().mean().backward()
    same_gradients(model, dense, 5e-3)


@on_ranks(2)
def test_a_trace_names_the_transfers_and_the_matmuls(group):
    x, weight = randn(8, 4), randn(3, 4)
    functional.all_gather_matmul(x, weight, group=group)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as recording:
        functional.all_gather_matmul(x, weight, group=group, pieces=2, even=True)
    events = sorted(recording.events(), key=lambda event: event.time_range.start)
    names = [event.name.removeprefix("fusedtp::") for event in events if event.name.startswith("fusedtp::")]
    own_shard_first = ["matmul"] * (C.last_choice().form.name == "ring")
    assert names == ["linear", "send", "send", *own_shard_first, "wait", "matmul", "wait", "matmul"]


@pytest.mark.gpu
@emulator.lacks("CUDA graphs")
@on_grids("1d-2-even", "2d-4-even")
def test_cuda_graph_capture_and_no_host_synchronisation(grid):
    body, x = EveryLayer(grid).body, grid.outer.split(randn(4, 4, 8)).requires_grad_()

    def both_ways():
        y = body(x)
        return y.detach(), *torch.autograd.grad(y.square().sum(), x)

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        both_ways()  # sets the groups up
        torch.cuda.set_sync_debug_mode("error")
        both_ways()
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        captured = both_ways()
    x.data.mul_(-2).add_(1)
    graph.replay()
    for replayed, eager in zip(captured, both_ways()):
        same(replayed, eager)
