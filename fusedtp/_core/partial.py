"""Sums gradients over the ranks where code that is not ours uses a replicated tensor together with shards.

A *source* is such a tensor: a parameter that no plan entry converted, or a result of `gather` or `sum`. If it is used
on shards, each rank gets a *partial* gradient, which must be summed. If all ranks use it in the same way, each gets the
whole gradient, which must not be. The autograd graph tells these uses apart. Our operations label the nodes of their
outputs with the axes along which the ranks' values vary, and walk up the graph from their inputs.

A node's gradient is partial along the axes that its values vary along, and along those that all its uses are partial
along. An edge that is partial along more axes than the node it leads to gets an all-reduce.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from fusedtp import _compat
from fusedtp._core import fingerprints
from fusedtp._core.communicator import Communicator
from fusedtp._core.headers import agree
from fusedtp._core.sharding import Axes

LABEL = "fusedtp.label"  # this key of a node's metadata holds a communicator, the axes, and a parameter's name or None
Set = frozenset[str]
# How much the graph shows of whether a node's values are shards: nothing, enough, or nothing certain, because a custom
# Function lies in between and may hide a gather.
_NONE, _SURE, _HIDDEN = range(3)
_RETURNED = 0  # the key of the use that stands for whatever a module's caller will do with its output


@dataclass(eq=False)
class _Record:
    """What is known about one output of an autograd node. The node holds its record, so the record must not hold the
    node."""

    varying: Set = frozenset()
    evidence: int = _NONE
    open: bool = False  # a source lies upstream
    parents: Sequence[_Record | None] = ()
    labelled: bool = False
    siblings: dict[int, _Record] | None = None  # for a custom Function, whose outputs may differ
    partial: Set | None = None
    uses: dict[int, Set] = field(default_factory=dict)
    # The gradients from the known uses, if only those uses say that the gradient is partial.
    arrived: list[Tensor] | None = None


def refusal(what: str, reason: str) -> RuntimeError:
    return RuntimeError(
        f"fusedtp: cannot tell over which ranks to sum the gradient of {what}: {reason}. Give a parameter's module a "
        "Copied(layout) entry in the plan, or use layout.parameter() and layout.local(). Call gather() or sum() once "
        "for each use of its result."
    )


def _record(comm: Communicator, first: Any, output: int = 0) -> _Record:
    pending = [first]
    while pending:
        node = pending[-1]
        if comm in node.metadata:
            pending.pop()
        elif label := node.metadata.get(LABEL):
            ours = label[0].topology == comm.topology and label[0].group is comm.group
            axes = frozenset(label[1] if ours else comm.topology.names)
            replicated = len(axes) < len(comm.topology.names)
            node.metadata[comm] = _Record(axes, _NONE if label[2] else _SURE, replicated, labelled=True)
        elif unseen := [each for each, _ in node.next_functions if each is not None and comm not in each.metadata]:
            pending += unseen
        else:
            node.metadata[comm] = _describe(comm, node)
    return _output(first.metadata[comm], output)


def _output(record: _Record, index: int) -> _Record:
    if record.siblings is None:
        return record
    fresh = _Record(evidence=record.evidence, open=record.open, parents=record.parents, siblings=record.siblings)
    return record.siblings.setdefault(index, fresh)


def _describe(comm: Communicator, node: Any) -> _Record:
    parents = [None if each is None else _output(each.metadata[comm], index) for each, index in node.next_functions]
    live = [parent for parent in parents if parent]
    record = _Record(evidence=max([p.evidence for p in live], default=_NONE), parents=parents)
    record.open = any([parent.open for parent in live])
    if not isinstance(node, BackwardCFunction):
        record.varying = frozenset().union(*[parent.varying for parent in live])
        return record
    record.siblings, record.evidence = {}, _HIDDEN if record.evidence else _NONE
    if _compat.is_reentrant_checkpoint(node):
        record.open, record.evidence, record.parents = True, _HIDDEN, ()
        edges = list(zip(node.next_functions, parents, strict=True))
        _compat.wrap_recomputation(node, functools.partial(_recompute, comm, edges, record.siblings))
    return record


def _use(comm: Communicator, first: Any, output: int, key: int, axes: Set) -> None:
    """Records that a node's output has a use whose gradient is partial along `axes`, and updates the nodes upstream."""
    pending = [(first, _record(comm, first, output), key, axes)]
    while pending:
        node, record, key, axes = pending.pop()
        record.uses.pop(_RETURNED, None)
        record.uses[key] = axes
        partial = record.varying | (frozenset() if record.labelled else frozenset.intersection(*record.uses.values()))
        if not record.open or partial == record.partial:
            continue
        if record.arrived:
            raise refusal("a tensor", "it is used on shards, and also whole inside a reentrant checkpoint")
        record.partial = partial
        if partial != record.varying and record.arrived is None and record.evidence != _HIDDEN:
            record.arrived = []
            node.register_prehook(functools.partial(_check_arrivals, record))
        edges = node.metadata.get((comm, "edges")) or node.next_functions
        for (parent_node, _), parent in zip(edges, record.parents, strict=False):
            if parent and parent.open:
                # A custom Function is trusted to give an activation its complete gradient.
                passed = parent.varying if record.siblings is not None and parent.evidence == _SURE else partial
                pending.append((parent_node, parent, id(record), passed))
                if passed - parent.varying and not node.metadata.get((comm, id(record))):
                    node.metadata[comm, id(record)] = node.register_hook(functools.partial(_sum_edges, comm, record))


def _sum_edges(comm: Communicator, record: _Record, grads: tuple[Any, ...], _: Any) -> tuple[Any, ...] | None:
    if record.siblings:
        used = [each for each in record.siblings.values() if each.partial is not None]
        if any(each.partial != record.partial for each in used):
            if all(not parent.open or parent.evidence == _SURE for parent in record.parents if parent):
                return None
            raise refusal("a custom Function's input", "its outputs are in different layouts")
        if record is not used[0]:
            return None
    results = list(grads)
    for index, parent in enumerate(record.parents):
        if parent and parent.open and grads[index] is not None:
            if missing := parent.uses[id(record)] - (parent.partial or frozenset()):
                results[index] = comm.all_reduce(grads[index], comm.topology.live(*sorted(missing)))
            if parent.arrived is not None:
                parent.arrived.append(results[index])
    return tuple(results)


def _check_arrivals(record: _Record, grads: tuple[Any, ...]) -> None:
    """Refuses a gradient that comes partly from a use that no walk has seen, as in a loss. That part is whole, and
    would be summed along with the partial ones."""
    known, record.arrived = record.arrived or [], []
    received = [grad for grad in grads if grad is not None]
    if record.partial == record.varying or all(any(grad is each for each in known) for grad in received):
        return
    if received[0].is_cuda and torch.cuda.is_current_stream_capturing():
        return
    ours, theirs = (sum(each.double().sum() for each in side) for side in (known, received))
    rounding = len(known) * torch.finfo(received[0].dtype).eps * sum(each.double().abs().sum() for each in known)
    if abs(ours - theirs) > rounding:
        raise refusal("a tensor that all ranks hold", "it is used on shards, and it has another use or a hook")


def consumed(comm: Communicator, x: Tensor, axes: Axes) -> None:
    """Records that one of our operations took `x` to differ between the ranks along these axes of the grid."""
    if x.grad_fn is not None and (record := _record(comm, x.grad_fn, x.output_nr)).open:
        if not record.labelled:
            record.varying, record.evidence = frozenset(axes), _SURE
        _use(comm, x.grad_fn, x.output_nr, 1, frozenset(axes))


def returned(comm: Communicator, tensors: Sequence[Tensor], *, last: bool) -> None:
    """Records that these tensors leave a module, so that backward may start from them. Where the graph does not show
    whether one is a shard, the ranks compare its values, but only if this is the `last`, outermost module."""
    for tensor in tensors:
        if tensor.grad_fn is None or not _record(comm, tensor.grad_fn, tensor.output_nr).open:
            continue
        terms = _terms(tensor.grad_fn, tensor.output_nr) if tensor.dim() == 0 else [(tensor.grad_fn, tensor.output_nr)]
        records = [_record(comm, *term) for term in terms]
        unsure = [r for r in records if r.open and r.evidence != _SURE and len(r.varying) < len(comm.topology.names)]
        axes = varying_axes(comm, tensor) if unsure and last else frozenset()
        rounding = 2 * torch.finfo(tensor.dtype).eps
        if axes and tensor.dim() and tensor.itemsize == 2 and varying_axes(comm, tensor, rounding) != axes:
            raise refusal("a parameter", "the ranks' outputs differ in their last bits, and may be shards or whole")
        if axes and len(terms) > 1 and any(record.evidence == _NONE for record in unsure):
            raise refusal(
                "a term of the loss", "the loss differs between ranks, and the term may be of shards or whole"
            )
        for term, record in zip(terms, records, strict=True):
            if record in unsure and axes:
                record.varying, record.evidence = record.varying | axes, _SURE
            if last or record not in unsure:
                _use(comm, *term, _RETURNED, frozenset())


def _terms(node: Any, output: int) -> list[tuple[Any, int]]:
    """Splits a scalar loss into the terms of its sum. It may add a rank's own term to one that all ranks share, and
    each must count once."""
    found, pending = [], [(node, output)]
    while pending:
        node, output = pending.pop()
        parents, kind = [edge for edge in node.next_functions if edge[0] is not None], node.name().split("Backward")[0]
        if LABEL not in node.metadata and (kind in ("Add", "Sub") or (kind in ("Mul", "Div") and len(parents) == 1)):
            pending += parents
        else:
            found.append((node, output))
    return found


def varying_axes(comm: Communicator, tensor: Tensor, tolerance: float = 1e-3) -> Set:
    """The axes along which the ranks' values differ by more than this relative tolerance. It waits for the device."""
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise refusal("a parameter", "only the values show which activations it meets, and a CUDA graph is captured")
    with _compat.no_autocast():
        values = tensor.detach().float().nan_to_num(0, 0, 0)
        words = fingerprints.of([values], values.device, exact=False)[0].view(torch.int32).long() + 2**31
    rows = agree(comm.group, "a model's output", lambda: ({}, [values.numel(), *words.tolist()]))
    table = torch.tensor(rows, device="cpu")
    prints = (table[:, 1:] - 2**31).int().view(torch.float32).double()
    near = (prints[:, None] - prints).norm(dim=-1) <= tolerance * prints.norm(dim=-1).max()
    apart = (~near | (table[:, None, 0] != table[:, 0])).nonzero().tolist()
    names, coordinate = comm.topology.names, comm.topology.coordinate
    steps = [[axis for axis in names if coordinate(a, axis) != coordinate(b, axis)] for a, b in apart]
    return frozenset([step[0] for step in steps if len(step) == 1])


def axes_of_parts(comm: Communicator, tensor: Tensor) -> Set | None:
    """`varying_axes`, or None if all tokens are equal, since shards would then look like replicas."""
    with _compat.no_dispatch_modes(), torch.no_grad():
        rows = tensor.flatten(0, -2) if tensor.dim() > 1 else tensor.flatten()
        axes = varying_axes(comm, tensor)
        return axes if axes or (rows != rows[:1]).any() or (len(rows) == 1 and rows.min() != rows.max()) else None


def _recompute(
    comm: Communicator, edges: Sequence[Any], outputs: dict[int, _Record], function: Callable[..., Any], *inputs: Any
) -> Any:
    """Recomputes a reentrant checkpoint, and joins its new inner graph to the records on both sides of it."""
    outside, joined = iter(edges), []
    value: Any
    for value in inputs:
        if torch.is_tensor(value) and (edge := next(outside))[1] and value.requires_grad:
            value, parent = value.view_as(value), edge[1]
            record = _Record(parent.varying, parent.evidence, parent.open, [parent])
            value.grad_fn.metadata.update({comm: record, (comm, "edges"): [edge[0]]})
        joined.append(value)
    result = function(*joined)
    results: list[Any] = [result] if isinstance(result, Tensor) else list(result)
    for index, value in enumerate(results):
        if isinstance(value, Tensor) and value.requires_grad and index in outputs:
            results[index] = view = value.view_as(value)  # this gives a source an edge on which to sum its gradient
            record = _record(comm, view.grad_fn)
            record.varying, record.evidence = record.varying | (outputs[index].partial or frozenset()), _SURE
            _use(comm, view.grad_fn, 0, 1, record.varying)
    return tuple(results)


def source(comm: Communicator, name: str, parameter: Tensor) -> Tensor:
    """The local tensor of a replicated parameter, labelled as a source, so that it may be used in any layout."""
    if not (torch.is_grad_enabled() and parameter.requires_grad):
        return comm.replicated([parameter], ())[0]
    if torch.compiler.is_compiling():
        raise refusal(repr(name), "torch.compile hides which activations it meets")
    result: Any = comm.replicated([parameter], ())[0]
    result.grad_fn.metadata[LABEL] = comm, (), name
    comm.sources += 1
    record = _record(comm, result.grad_fn)

    def check(grads: tuple[Any, ...]) -> None:
        if not record.uses and grads[0] is not None:
            raise refusal(repr(name), "it feeds no layer of ours, and no output of the model")

    result.grad_fn.register_prehook(check)
    return result
