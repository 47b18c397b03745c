"""The `check` command: compares every operation with its dense float64 result, on this hardware."""

from __future__ import annotations

import argparse
import copy
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import fusedtp as tp
from fusedtp import functional
from fusedtp._core.headers import host_group
from fusedtp._core.sharding import chunk
from fusedtp.functional import all_gather_matmul, matmul_reduce_scatter
from fusedtp.grid import grids_for, scheme_of, spell
from fusedtp.native import C
from fusedtp.native.hardware import hardware
from fusedtp.tools import launch
from fusedtp.tools.check import whole_model
from fusedtp.tools.launch import say

Pairs = list[tuple[Tensor, Tensor]]  # each of our results, with the dense result that it should equal
Case = Callable[[torch.dtype], Pairs]
Function = Callable[..., Tensor]
Inputs = Sequence[tuple[Sequence[int], int | None]]  # each input's full shape, and the dimension that is sharded

# The largest error allowed, as a share of the largest value of the dense result.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 4e-2, torch.float16: 5e-3}
PEER_SECONDS = 60  # the time limit of the second run of the check, on peer memory


def set_up(parser: argparse.ArgumentParser) -> None:
    launch.add_options(parser)
    parser.add_argument("--model", metavar="NAME_OR_FOLDER", help="check a small model with this config instead")
    parser.set_defaults(command=_start)


def _start(options: argparse.Namespace) -> None:
    if options.model is not None:
        return launch.run(whole_model.run, options.model, ranks=options.ranks, device=options.device, timeout=120)
    launch.run(_check, ranks=options.ranks, device=options.device, timeout=120)
    on_gpus = (options.device or launch.default_device()) == "cuda"
    if on_gpus and os.environ.get("FUSEDTP_TRANSPORT", "auto") == "auto" and os.environ.get("RANK", "0") == "0":
        print(f"\nThe peer transport: {_try_peer(options)}")


def _try_peer(options: argparse.Namespace) -> str:
    if "RANK" in os.environ:
        return "not tried under torchrun. To try it, run this check again with FUSEDTP_TRANSPORT=peer."
    arguments = ["fusedtp", "check", *(["--ranks", str(options.ranks)] if options.ranks else [])]
    if failure := launch.run_isolated(arguments, PEER_SECONDS, quiet=True, FUSEDTP_TRANSPORT="peer"):
        return f"FAILED. Leave it off. {failure}"
    return "passed. `python -m fusedtp tune` turns it on where it is faster, and FUSEDTP_TRANSPORT=peer everywhere."


def _random(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(tuple(shape), dtype=torch.float64).to(dtype).to(device, torch.float64)


def _shard(whole: Tensor, dim: int | None) -> Tensor:
    return whole if dim is None else whole.narrow(dim, *chunk(whole.shape[dim], dist.get_world_size(), dist.get_rank()))


def _function(
    device: torch.device, ours: Function, dense: Function, inputs: Inputs, output_dim: int | None, dtype: torch.dtype
) -> Pairs:
    """Runs `ours` on shards and `dense` on the full tensors, forward and backward."""
    wholes = [_random(shape, dtype, device).requires_grad_() for shape, _ in inputs]
    dims = [dim for _, dim in inputs]
    shards = [shard.detach().to(dtype, copy=True).requires_grad_() for shard in map(_shard, wholes, dims)]
    expected, actual = dense(*wholes), ours(*shards)
    upstream = _random(expected.shape, dtype, device)
    expected.backward(upstream)
    actual.backward(_shard(upstream, output_dim).to(dtype))
    grads: Any = zip(shards, wholes, dims, strict=True)
    return [(actual, _shard(expected, output_dim))] + [(a.grad, _shard(b.grad, dim)) for a, b, dim in grads]


def _layers(grid: tp.Grid, dense: Any, kinds: Sequence[Any], shape: Sequence[int], dtype: torch.dtype) -> Pairs:
    """Converts each layer of `dense` to the class in `kinds`, if any, and runs both networks forward and backward."""
    dense = copy.deepcopy(dense).to(grid.device, dtype)
    ours = nn.Sequential(*[kind.from_dense(m, grid) if kind else m for kind, m in zip(kinds, dense, strict=True)])
    dense = copy.deepcopy(dense).double()
    x, upstream = _random(shape, dtype, grid.device).requires_grad_(), _random(shape, dtype, grid.device)
    narrow = x.detach().to(dtype).requires_grad_()
    expected, actual = dense(x), grid.outer.gather(ours(grid.outer.split(narrow)))
    expected.backward(upstream)
    actual.backward(upstream.to(dtype))
    parameters: Any = zip(ours.parameters(), dense.parameters(), strict=True)
    activations: Any = [(actual, expected), (narrow.grad, x.grad)]
    return activations + [(a.grad.full_tensor(), b.grad) for a, b in parameters]


def function_cases(device: torch.device) -> dict[str, Case]:
    """A case for each function of `fusedtp.functional`, by its name in the table."""
    ranks, cases = dist.get_world_size(), dict[str, Case]()

    def add(name: str, ours: Function, dense: Function, inputs: Inputs, output_dim: int | None, **options: Any) -> None:
        cases[name] = partial(_function, device, partial(ours, group=None, **options), dense, inputs, output_dim)

    x, weight, bias = (3, 40 * ranks + 1, 24 * ranks), (16 * ranks + 3, 24 * ranks), (16 * ranks + 3,)
    column, row = [(x, 1), (weight, 0), (bias, 0)], [(x, 2), (weight, 1), (bias, None)]
    for pieces in (0, 3):
        add(f"all_gather_matmul, pieces={pieces}", all_gather_matmul, F.linear, column, 2, dim=1, pieces=pieces)
        add(f"matmul_reduce_scatter, pieces={pieces}", matmul_reduce_scatter, F.linear, row, 1, dim=1, pieces=pieces)
        add(f"matmul_all_reduce, pieces={pieces}", functional.matmul_all_reduce, F.linear, row, None, pieces=pieces)

    # The "aligned" cases have what the fused kernels need: even shards, and features in multiples of 8.
    batch, widths = (2, 160 * ranks, 72), (264, 8, 136)
    three_weights = [(batch, 1), *[((width * ranks, *rest), 0) for rest in ((72,), ()) for width in widths]]

    def joined(ys: Sequence[Tensor]) -> Tensor:
        return torch.cat([y.unflatten(2, (-1, width)) for y, width in zip(ys, widths, strict=True)], 3)

    def ours(shard: Tensor, *affine: Tensor, group: None) -> Tensor:
        return joined(all_gather_matmul(shard, affine[:3], affine[3:], group=group, dim=1, pieces=2))

    def dense(whole: Tensor, *affine: Tensor) -> Tensor:
        return joined([F.linear(whole, *affine[index::3]) for index in range(3)])

    add("all_gather_matmul, aligned, 3 weights", ours, dense, three_weights, 2)
    aligned = [((*batch[:2], 72 * ranks), 2), ((264, 72 * ranks), 1), ((264,), None)]
    add("matmul_reduce_scatter, aligned", matmul_reduce_scatter, F.linear, aligned, 1, dim=1, pieces=2)
    even = [((256 * ranks, x[2]), 0), *column[1:]]
    add("all_gather_matmul, even, regather", all_gather_matmul, F.linear, even, 1, even=True, regather=True)

    features = [(x, 2), (x[2:], 0), (x[2:], 0)]
    add("layer_norm", functional.layer_norm, lambda whole, *affine: F.layer_norm(whole, x[2:], *affine), features, 2)
    add("rms_norm", functional.rms_norm, lambda whole, w: F.rms_norm(whole, x[2:], w, 1e-6), features[:2], 2, eps=1e-6)

    target = torch.arange(x[0] * x[1], device=device).view(x[:2]) * 7 % weight[0]

    def fused(shard: Tensor, head: Tensor, shift: Tensor, **options: Any) -> Tensor:
        return functional.linear_cross_entropy(shard, head, target, shift, dim=1, logit_scale=1 / 8, **options)

    def unfused(*wholes: Tensor, **options: Any) -> Tensor:
        return F.cross_entropy(F.linear(*wholes).mT / 8, target, **options)

    for loss in ({"reduction": "mean"}, {"reduction": "none", "label_smoothing": 0.1}):
        name = f"linear_cross_entropy, reduction={loss['reduction']}"
        add(name, fused, partial(unfused, **loss), column, None, chunk_tokens=96, **loss)

    def there_and_back(shard: Tensor, group: None) -> Tensor:
        return functional.reduce_scatter(functional.all_gather(shard, 1, group=group), 0, group=group)

    add("all_gather, reduce_scatter", there_and_back, lambda whole: whole * ranks, [(x, 1)], 0)
    return cases


def _grid_cases(grid_1d: tp.Grid) -> Iterator[tuple[str, Case]]:
    ranks = dist.get_world_size()
    for width in (8200, 16384):  # on Hopper GPUs, rows this wide have a backward kernel of their own
        norm, shape = nn.Sequential(nn.LayerNorm(width)), (1, 3 * ranks, width)
        yield f"LayerNorm of {width} columns", partial(_layers, grid_1d, norm, [tp.LayerNorm], shape)

    block = nn.Sequential(nn.LayerNorm(48), nn.Linear(48, 80), nn.GELU(), nn.Linear(80, 48))
    kinds = (tp.LayerNorm, tp.ColumnLinear, None, tp.RowLinear)
    schemes: dict[str, Any] = {"1d, whole activations": ("1d", {"sequence_parallel": False})}
    for scheme, options in grids_for(ranks):
        schemes.setdefault(scheme, (scheme, options))
    for scheme, options in schemes.values():
        grid = tp.Grid(scheme, **options)
        yield f"norm + MLP on {spell(scheme, options)}", partial(_layers, grid, block, kinds, (5, 19, 48))


def _error(pairs: Pairs) -> float:
    shares = [(a.double() - b).abs().max() / b.abs().max() for a, b in pairs if b.numel()]
    return torch.stack(shares).nan_to_num(float("inf")).max().item() if shares else 0.0


def measure(case: Case, device: torch.device) -> tuple[list[float], bool]:
    """Returns the largest error of any rank in each dtype, and whether all of these errors are within tolerance."""
    errors = torch.tensor([_error(case(dtype)) for dtype in TOLERANCES], device=device)
    dist.all_reduce(errors, dist.ReduceOp.MAX)
    worst = errors.tolist()
    return worst, all(error <= limit for error, limit in zip(worst, TOLERANCES.values(), strict=True))


def _check() -> None:
    grid, world = tp.Grid(), dist.group.WORLD
    assert world is not None
    built_with = ", ".join(f"{name} {value}" for name, value in C.build_facts().items())
    say(f"fusedtp {tp.__version__}, built with {built_with}")
    say(f"{world.size()} ranks on {hardware(grid.device)}")
    headers = C.transport_facts(host_group(world).group_name, "cpu").name
    transport = C.transport_facts(scheme_of(grid).comm.group.group_name, str(grid.device)).name
    say(f"path: native schedules over {transport}; headers over {headers}\n")
    say(f"{'largest relative error':52}" + "".join(f"{str(dtype)[6:]:>10}" for dtype in TOLERANCES))

    torch.manual_seed(0)
    failures = 0
    for name, case in itertools.chain(function_cases(grid.device).items(), _grid_cases(grid)):
        errors, passed = measure(case, grid.device)
        failures += not passed
        say(f"{name:52}" + "".join(f"{error:10.1e}" for error in errors) + ("  pass" if passed else "  FAIL"))
    say(f"\nFAIL: {failures} checks differ from dense" if failures else "\nPASS")
    if failures:
        raise SystemExit(1)
