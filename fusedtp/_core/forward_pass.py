"""The state of one forward pass of a parallelized model. Schemes and layers keep none of it themselves.

`scheme.current` is the pass that is running. After it has ended it stays there, because activation checkpointing will
run its layers again, and backward puts an earlier pass back when it reaches that pass's outputs. This is an attribute
and not a context variable, since torch.compile cannot trace one and autograd's GPU threads would not inherit it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator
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
    hooked: dict[int, Any] = dataclasses.field(default_factory=dict)  # see convert/user_hooks.py
    # `comm.sources` when the pass began. While that count is unchanged, the graph walk of partial.py is skipped.
    earlier_sources: int = 0
    will_backward: bool = False
    counted_as_uneven: bool = False  # in `scheme.uneven_graphs`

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


def begin(scheme: Scheme) -> ForwardPass:
    """Makes a new pass the current one."""
    before, even = scheme.current, scheme.even and not scheme.uneven_graphs
    scheme.current = new = ForwardPass(even, will_backward=torch.is_grad_enabled())
    if not torch.compiler.is_compiling():
        new.will_backward = new.will_backward and not _compat.in_backward()
        new.earlier_sources = scheme.comm.sources if scheme.trusted else 0
        new.tokens = () if scheme.in_model else before.tokens  # a model without a `Split` is given shards
        # Several models may share the scheme, and any of them may be recomputed while this pass is current.
        new.hooked = dict(before.hooked)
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
        new.buckets, new.outer_call, new.lazy = None, None, ()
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
    """Records that the tokens of the current pass do not divide evenly over the ranks.

    Backward may recompute this pass's layers at any later time, and may enter them by a tensor that is no output. So
    all passes exchange their shapes until a backward pass has freed this one's graph."""
    current = scheme.current
    current.even = False
    if current.will_backward and not current.counted_as_uneven:
        current.counted_as_uneven = True
        # A compiled graph would be compiled again for each new count, so there the count becomes infinite.
        scheme.uneven_graphs = math.inf if torch.compiler.is_compiling() else scheme.uneven_graphs + 1


def restore(scheme: Scheme, earlier: ForwardPass, gradients: Any) -> None:
    """A hook for the autograd nodes of a pass's outputs. It makes that pass current for its recomputation."""

    def graph_is_freed() -> None:
        scheme.uneven_graphs -= earlier.counted_as_uneven
        earlier.will_backward = earlier.counted_as_uneven = False

    if not scheme.current.running:
        _make_current(scheme, earlier)
    if earlier.counted_as_uneven and _compat.frees_whole_graph():
        _compat.after_backward(graph_is_freed)


def _make_current(scheme: Scheme, forward: ForwardPass) -> None:
    forward.even = forward.even and not scheme.uneven_graphs
    scheme.current = forward
