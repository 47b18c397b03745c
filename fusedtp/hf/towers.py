"""Has each rank encode its share of the images or sounds, and all-gathers the features.

A tower's parameters stay replicated, and their gradients are the ranks' mean, which suits a call that runs whole. It
suits a shared call too: the all-gather's backward sums the ranks' equal gradients, so each share's gradient is too
large by the number of ranks. Buckets and recomputation thus need not know which calls were shared.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import warnings
import zlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from fusedtp import _compat
from fusedtp._core import random
from fusedtp._core.autograd import Collective, Partition
from fusedtp._core.buckets import fsdp_unit
from fusedtp._core.communicator import ALIKE
from fusedtp._core.comparisons import BATCH
from fusedtp._core.headers import agree
from fusedtp._core.hosts import Hosts
from fusedtp._core.schemes import Scheme
from fusedtp._core.wrappers import GridWrapper, wrappers_of
from fusedtp.convert.user_hooks import is_shard_safe
from fusedtp.hf import compat
from fusedtp.hf.adapters.dense_view import Snapshot
from fusedtp.hf.calls import as_copy
from fusedtp.nn.module import GridModule
from fusedtp.nn.probe import without_tf32

Tensors = dict[str, Tensor]
_ONE_TO_ONE = "_ReplicatedBackward"  # a node of which each output depends on one input


def install(scheme: Scheme, modules: Iterable[nn.Module]) -> None:
    """Wraps the outermost Transformers models in `modules` that the plan has left whole."""
    for module in modules if scheme.comm.name else ():
        if not isinstance(module, compat.pretrained_model()):
            install(scheme, module.children())
        elif not (wrappers_of(module) or is_split(module)):
            SharedTower(scheme, module)


def is_split(module: nn.Module) -> bool:
    parts = list(module.modules())
    wrappers = {type(wrapper) for part in parts for wrapper in wrappers_of(part)}
    return bool(wrappers - {SharedTower}) or any(isinstance(part, GridModule) for part in parts)


class _Share(NamedTuple):
    """This rank's images. A rank with none encodes the smallest and drops the result, so that its backward pass joins
    the same transfers."""

    rows: dict[str, tuple[slice, ...]]  # their index in each argument that has a row for each image or patch
    is_idle: bool
    pixels: str  # the name of the argument that holds the images

    def of(self, tensors: Tensors) -> Tensors:
        return {name: x[self.rows[name]] if name in self.rows else x for name, x in tensors.items()}


def _share(tensors: Tensors, rank: int, ranks: int) -> _Share | None:
    """Deals consecutive images to each rank, with about as many patches for all. None if there are not two images."""
    tensors = {name: x for name, x in tensors.items() if x.dim()}
    if not (pixels := next((name for name, x in tensors.items() if x.is_floating_point()), "")):
        return None
    shape = tensors[pixels].shape
    dim = int(shape[0] == 1 and len(shape) > 1)  # packed patches may come as a batch of one
    total = shape[dim]
    # Packed patches come with a table, such as `grid_thw`, whose rows multiply to the images' numbers of patches.
    tables = [x for x in tensors.values() if x.dim() == 2 and len(x) < total and not x.is_floating_point()]
    sizes = next((each for x in tables if sum(each := x.prod(1).tolist()) == total), [1] * shape[0])
    if len(sizes) < 2 or min(sizes) < 1:
        return None
    starts = [0, *itertools.accumulate(sizes)]
    own = [i for i, size in enumerate(sizes) if (2 * starts[i] + size) * ranks // (2 * total) == rank]
    first, last = (own[0], own[-1]) if own else (sizes.index(min(sizes)),) * 2
    rows = {len(sizes): slice(first, last + 1), total: slice(starts[first], starts[last + 1])}
    cuts = {name: (rows[len(x)],) for name, x in tensors.items() if len(x) in rows}
    return _Share(cuts | {pixels: (*[slice(None)] * dim, rows[total])}, not own, pixels)


class SharedTower(GridWrapper):
    """The forward of a tower. The first call of each kind is a trial, which decides whether such calls are shared."""

    def __init__(self, scheme: Scheme, module: nn.Module) -> None:
        super().__init__(scheme, module)
        # For each kind of call, the dimension along which each output is joined, or why the call runs whole.
        self.verdicts: dict[str, dict[str, int] | str] = {}
        self.together = False  # whether all ranks made the last call. A checkpoint's recomputation repeats that call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        scheme, comm, call = self.scheme, self.scheme.comm, (args, kwargs)
        if torch.compiler.is_compiling() or random.capturing(scheme.device) or _compat.in_selective_checkpoint():
            return self.proceed(*call)
        if not _compat.in_backward():  # outside the model's `forward` and `generate`, a rank may be calling alone
            self.together = scheme.comparisons.open_calls > 0 and not scheme.current.in_hook
        if not self.together:
            return self.proceed(*call)

        def run(tensors: Tensors) -> Any:
            return self.proceed(*functools.reduce(lambda c, item: self.arguments.put(c, *item), tensors.items(), call))

        named, parts = self.arguments.named(call), list(self.module.modules())[1:]
        tensors = {name: x for name, x in named.items() if isinstance(x, Tensor)}
        share = _share(tensors, comm.rank, comm.group.size())
        options = {k: v for k, v in named.items() if isinstance(v, bool | str) or k.startswith("output_")}
        kind = repr([sorted(tensors), share and sorted(share.rows), options, [part.training for part in parts]])
        hooks = [hook for part in parts for hook in _compat.call_hooks(part) if not is_shard_safe(hook)]
        digest = zlib.crc32(repr([kind, [x.shape for x in tensors.values()]]).encode())
        header = {"the shapes and options of its inputs": digest}, [int(not all(map(compat.only_requires_grad, hooks)))]
        hooked = any(map(any, agree(comm.group, self.op, lambda: header)))
        if share is None:
            return self.proceed(*call)
        uncut = [k for k, v in named.items() if isinstance(v, list | tuple | dict) or (k in tensors and v.dim())]
        if hooked:
            verdict: dict[str, int] | str = "a hook inside it must see whole tensors"
        elif uncut := [name for name in uncut if name not in share.rows and name not in options]:
            verdict = f"its argument {uncut[0]} is not a tensor with a row for each of them"
        elif any(isinstance(part, fsdp_unit()) for part in parts):  # only some grids might run the trial
            verdict = "it holds units of fully_shard, which all grids must call equally often"
        elif not (verdict := self.verdicts.get(kind, "")):
            verdict = self.verdicts[kind] = self._trial(run, tensors, share)
        if not isinstance(verdict, str):
            if not isinstance(output := self._shared(run, tensors, share, verdict), str):
                return output
            verdict = output
        warnings.warn(f"{self.op}: every rank encodes all of its inputs, since {verdict}.", stacklevel=1)
        return self.proceed(*call)

    def _shared(self, run: Callable[[Tensors], Any], tensors: Tensors, share: _Share, dims: dict[str, int]) -> Any:
        """Returns the tower's whole output, or a phrase that says why this call must be repeated whole."""
        scheme, comm = self.scheme, self.scheme.comm
        if not scheme.current.running:  # a pass compares its inputs, but `generate` encodes before its first pass
            scheme.comparisons.compare(self.op, BATCH, tensors)
        inputs = {name: comm.replicated([x], ALIKE)[0] if x.requires_grad else x for name, x in tensors.items()}
        output, join = None, scheme.random.fork(comm.topology.names, always=self.module.training)
        try:
            output = run(share.of(inputs))
        except Exception:  # a bad image raises on one rank here, and then on all in the whole call
            if _compat.in_backward():  # recomputation raises to end early
                raise
        finally:
            join()
        own = _named(output)
        used, inner = self._walk(own.values(), inputs.values())
        shapes = {name: list(x.shape) for name, x in own.items()}
        sizes = {name: shapes[name].pop(dims[name]) * (not share.is_idle) for name in own if name in dims}
        reports, all_sizes = zip(*Hosts(comm.group).all_gather(self.op, ((shapes, used), sizes)), strict=True)
        if any(report != reports[0] for report in reports) or list(own) != list(dims):
            return "a rank's share raised an error, gave other shapes, or used different parameters"
        if "" in used:
            return "it trains a tensor that parallelize has not seen"

        @functools.cache
        def gather(x: Tensor) -> Tensor:  # one tensor may be several of the outputs
            name = next(name for name in own if own[name] is x)
            partition = Partition(comm.name, dims[name], [each[name] for each in all_sizes])
            whole = Collective.apply("all_gather", x.narrow(dims[name], 0, sizes[name]), partition)
            if x.grad_fn and (x.grad_fn, x.output_nr) in inner:  # the gradient of the other outputs bypasses this copy
                as_copy(whole)
            return whole

        return _compat.map_tensors(gather, output)

    def _walk(self, outputs: Iterable[Tensor], inputs: Iterable[Any]) -> tuple[list[str], set[Any]]:
        """Walks the autograd graph between them. Returns the parameters in the order of their all-reduces, which must
        be the same on all ranks, with "" for a tensor that is not on the grid. Also returns the edges that it met."""
        names = {p: name for name, p in self.module.named_parameters() if type(p) is not nn.Parameter}
        hooks = [hook for part in self.module.modules() for hook in _compat.call_hooks(part)]
        makes_leaves, inputs = any(map(compat.only_requires_grad, hooks)), _compat.tensors_in(list(inputs))
        pending: list[Any] = [(x.grad_fn, x.output_nr) for x in outputs]
        seen = {get_gradient_edge(x)[:2] for x in inputs if x.requires_grad}
        used, edges = set[tuple[int, str]](), set[Any]()
        while pending:
            node, index = edge = pending.pop()
            if node is None or edge in seen:
                continue
            seen.add(edge)
            below = node.next_functions[index : index + 1] if node.name() == _ONE_TO_ONE else node.next_functions
            for leaf in [each[0].variable for each in below if hasattr(each[0], "variable") and each not in seen]:
                if isinstance(leaf, nn.Parameter) or not makes_leaves:
                    used.add((_compat.sequence_number(node), names.get(leaf, "")))
            if _compat.is_reentrant_checkpoint(node) and (mark := (_compat.sequence_number(node), "?")) not in used:
                used.add(mark)
                _compat.wrap_recomputation(node, self._recompute)
            pending += [each for each in below if not hasattr(each[0], "variable")]
            edges.update(below)
        return [name for _, name in sorted(used)], edges

    def _recompute(self, function: Callable[..., Any], *inputs: Any) -> Any:
        """A reentrant checkpoint shows its graph only in backward, when it is too late to run the call whole."""
        used = self._walk(_compat.tensors_in(output := function(*inputs)), inputs)[0]

        def describe() -> tuple[dict[str, Any], list[int]]:
            if "" in used:
                raise ValueError(f"{self.op}: expected use_reentrant=False, since it trains a tensor that is new")
            return {"which parameters their images use, which needs use_reentrant=False": digest}, []

        digest = zlib.crc32(repr(used).encode())
        agree(self.scheme.comm.group, self.op, describe)
        return output

    @torch.no_grad()
    def _trial(self, run: Callable[[Tensors], Any], tensors: Tensors, share: _Share) -> dict[str, int] | str:
        """Tests on noise that an image's features do not depend on the other images, and that the shares' outputs can
        be joined to the whole ones. Returns the dimension of each join, or a phrase that says what failed."""
        hosts, pixels, rows = Hosts(self.scheme.comm.group), share.pixels, share.rows[share.pixels]
        with self.scheme.random.seeded():
            first, second = (tensors | {pixels: torch.randn_like(tensors[pixels])} for _ in range(2))
        second[pixels][rows] = first[pixels][rows]
        try:
            # Equal shapes and seeds give equal dropout masks and rounding, so this pair can run in training too.
            (a, state_a), (b, state_b) = self._aside(run, first), self._aside(run, second)
            trains = any(part.training for part in self.module.modules())
            whole = self._aside(run, first, evaluate=True)[0] if trains else a
            own = self._aside(run, share.of(first), evaluate=True)[0]
            report: Any = {name: x.shape for name, x in own.items()}, share.is_idle
        except Exception as error:
            report = f"a trial on a share of them raised {type(error).__name__}: {error}"
        reports = hosts.all_gather(self.op, report)
        if failures := [each for each in reports if isinstance(each, str)]:
            return failures[0]
        if not whole or any(list(each) != list(whole) for each in (a, b, *(shapes for shapes, _ in reports))):
            return "its outputs are not the same tensors for any number of them"

        dims, failure = {}, "" if all(map(torch.equal, state_a, state_b)) else "it keeps statistics of the batch"
        rounds = any(x.dtype.itemsize == 2 for x in whole.values()) or _compat.any_autocast()
        for name, x in whole.items():
            parts = [shapes[name] for shapes, is_idle in reports if not is_idle]
            dims[name] = dim = next((d for d in range(x.dim()) if _joined(parts, d) == x.shape), -1)
            if dim < 0 or a[name].shape != x.shape or b[name].shape != x.shape:
                failure = f"the shapes of the shares' outputs {name} do not add up to the whole one"
            elif not share.is_idle:
                start = sum(shapes[name][dim] for shapes, is_idle in reports[: hosts.rank] if not is_idle)
                of_a, of_b, of_whole = (each[name].narrow(dim, start, own[name].shape[dim]) for each in (a, b, whole))
                if not (_near(of_a, of_b, 1e-6) and _near(own[name], of_whole, 2**-3 if rounds else 1e-3)):
                    failure = f"its output {name} for one of them depends on the others"
        return next(filter(None, hosts.all_gather(self.op, failure)), dims)

    def _aside(self, run: Callable[[Tensors], Any], tensors: Tensors, evaluate: bool = False) -> tuple[Tensors, Any]:
        """Runs the tower and leaves no trace. Returns its outputs, and the tensors that its modules were left with."""
        with contextlib.ExitStack() as undo, self.scheme.random.seeded(), without_tf32():
            undo.callback(Snapshot(self.module).restore)
            for part in self.module.modules():
                buffers, part.training = _compat.tables(part)[1], part.training and not evaluate
                buffers.update({name: x.clone() for name, x in buffers.items() if x is not None})
            output = _named(run(tensors))
            kept = [x for part in self.module.modules() for x in vars(part).values() if isinstance(x, Tensor)]
            return output, [*self.module.buffers(), *kept]


def _named(output: Any) -> Tensors:
    """The tensors in an output, by their paths. It is empty if the output has any other value but None."""
    found: Tensors = {}
    _compat.map_named_tensors(found.setdefault, output)
    return found if all(leaf is None or type(leaf) is Tensor for leaf in _compat.tree_leaves(output)) else {}


def _joined(shapes: list[torch.Size], dim: int) -> tuple[int, ...] | None:
    """The shape that `torch.cat` would give, or None if it would raise."""
    if len({(len(shape), shape[:dim], shape[dim + 1 :]) for shape in shapes}) > 1 or dim >= len(shapes[0]):
        return None
    return *shapes[0][:dim], sum(shape[dim] for shape in shapes), *shapes[0][dim + 1 :]


def _near(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())
