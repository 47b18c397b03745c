"""The state of one forward pass of a parallelized model. Schemes and layers keep none of it themselves.

`scheme.current` is the pass that is running. After it has ended it stays there, because activation checkpointing will
run its layers again, and backward puts an earlier pass back when it reaches that pass's outputs. This is an attribute
and not a context variable, since torch.compile cannot trace one and autograd's GPU threads would not inherit it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Set
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fusedtp import _compat

if TYPE_CHECKING:
    from fusedtp._core.buckets import OpenBuckets
    from fusedtp._core.schemes import Scheme
    from fusedtp._core.wrappers import Call


@dataclasses.dataclass(eq=False)
class ForwardPass:
    """Layers that are used without `parallelize` share one such object, which never runs."""

    even: bool  # every rank has as many tokens, so the layers need not exchange their shapes
    batch: int = 0  # the number of samples, before `Split` padded them
    tokens: tuple[int, ...] = ()  # the whole batch and sequence sizes of the tensor that was split last
    # `comm.sources` when the pass began. While that count is unchanged, the graph walk of partial.py is skipped.
    earlier_sources: int = 0
    will_backward: bool = False
    hooked: Set[nn.Module] = frozenset()  # the modules that have a user's hook on any rank
    is_counted: bool = False  # in `UnevenGraphs.count`

    # These describe a pass that is running, and are cleared when it ends.
    running: bool = False
    inputs_compared: bool = False  # the ranks have compared the inputs from which all its whole tensors follow
    is_split: bool = False  # it is between the plan's `Split` and its `Gather`
    in_hook: nn.Module | None = None  # the module whose hooks are running on whole tensors
    buckets: OpenBuckets | None = None
    outer_call: tuple[nn.Module, Call] | None = None  # the call of the module that holds the base model and its head
    lazy: tuple[nn.Module, ...] = ()  # the modules that may leave their output ungathered: see lazy.py
    masked: tuple[Tensor, Tensor] | None = None  # the placeholder that the running `Block` got, and its real input
    # For each first projection of the running `Block`, its input and the output that the block has computed ahead.
    projected: dict[nn.Module, tuple[Tensor | None, Tensor]] = dataclasses.field(default_factory=dict)
    # For each whole tensor that cross-attention has read, the copy whose backward sums its gradient.
    summed: dict[Tensor, Tensor] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class UnevenGraphs:
    """Whether backward may yet recompute a pass whose tokens did not divide evenly. It may do so at any later time, and
    may enter that pass by a tensor that is no output. So until that pass's graph is freed, the layers of all passes
    exchange their shapes."""

    count: float = 0  # such passes on this rank. It is infinite if nothing will tell when one is freed
    exist: bool = False  # all ranks agree on this. A pass's header clears it once every rank's count is 0


def begin(scheme: Scheme) -> ForwardPass:
    """Makes a new pass the current one."""
    before = scheme.current
    scheme.current = new = ForwardPass(scheme.even and not scheme.uneven.exist, will_backward=torch.is_grad_enabled())
    if not torch.compiler.is_compiling():
        new.earlier_sources = scheme.comm.sources if scheme.trusted else 0
        new.tokens = () if scheme.in_model else before.tokens  # a model without a `Split` is given shards
    return new


@contextlib.contextmanager
def running(scheme: Scheme) -> Iterator[ForwardPass]:
    """Runs a new pass. If it lies inside another one, that pass is current again afterwards."""
    outer, new = scheme.current, begin(scheme)
    new.running, new.inputs_compared, new.buckets = True, scheme.trusted, outer.buckets
    try:
        yield new
    finally:
        new.running = new.inputs_compared = new.is_split = False
        new.buckets, new.outer_call, new.lazy, new.summed = None, None, (), {}
        if outer.running:
            _make_current(scheme, outer)


@contextlib.contextmanager
def changed(scheme: Scheme, **changes: Any) -> Iterator[None]:
    """Runs a copy of the current pass with these changes. What happens in the copy does not reach the original."""
    outer = scheme.current
    scheme.current = dataclasses.replace(outer, running=True, will_backward=False, **changes)
    try:
        yield
    finally:
        _make_current(scheme, outer)


def note_uneven(scheme: Scheme) -> None:
    """Records that the tokens of the current pass do not divide evenly over the ranks."""
    current, graphs = scheme.current, scheme.uneven
    current.even = False
    if torch.compiler.is_compiling():
        if current.will_backward:  # a finite count would have the graph compiled again for each of its values
            graphs.count, graphs.exist = math.inf, True
    elif not current.running:
        if not _compat.in_backward():  # the user has called a part of the model by itself
            graphs.count, graphs.exist = math.inf, True
    elif current.will_backward and not current.is_counted:
        current.is_counted = graphs.exist = True
        graphs.count += 1
        if _compat.in_backward():  # a checkpoint is recomputing the whole model, and will free what it builds
            _compat.after_backward(functools.partial(_uncount, graphs, current))


def restore(scheme: Scheme, earlier: ForwardPass) -> None:
    """Call this when backward reaches an output of the pass `earlier`. It makes that pass current for recomputation."""
    if not scheme.current.running:
        _make_current(scheme, earlier)
    if earlier.is_counted and _compat.frees_whole_graph():
        _compat.after_backward(functools.partial(_uncount, scheme.uneven, earlier))


def _uncount(graphs: UnevenGraphs, freed: ForwardPass) -> None:
    graphs.count -= freed.is_counted
    freed.is_counted = False


def _make_current(scheme: Scheme, forward: ForwardPass) -> None:
    forward.even = forward.even and not scheme.uneven.exist
    scheme.current = forward
