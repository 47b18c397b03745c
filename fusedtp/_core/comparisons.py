"""Checks that the ranks of a grid hold the same values wherever they must, by exchanging fingerprints.

On CPUs the ranks compare them at once. On GPUs, that would make the host wait for the device at every call. So the
fingerprints are exchanged on the device and copied to the host in the background, and are read `LAG` exchanges later.
Every rank reads the same table at the same point, so all raise the same error.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fusedtp import _compat
from fusedtp._core import fingerprints, random
from fusedtp._core.communicator import Communicator
from fusedtp._core.headers import name_ranks
from fusedtp._core.sharding import Axes
from fusedtp.native import ops

LAG = 8  # exchanges, which is about two training steps
# Relative errors that count as rounding. A last bit that differs early in a model grows on its way through it, and
# GPUs may multiply float32 tensors in TF32.
TOLERANCE, HALF_TOLERANCE = 2.0**-7, 2.0**-5
# A softmax turns an error in the last bit of a large logit into a much larger error in its gradient. So the gradient of
# a tensor that each rank has computed for itself gets this many times the tolerance. A gathered tensor needs no such
# allowance, since it is equal bit for bit.
SOFTMAX_GAIN = 8


class Subject(NamedTuple):
    """The parts of an error's message that say what must be equal, and how to make it so."""

    expected: str
    advice: str


BATCH = Subject(
    "the same batch",
    "Give the ranks' loaders generators with one seed, and a DistributedSampler the data-parallel rank alone.",
)
GRADIENT = Subject(
    "the same gradient",
    "All ranks must compute one loss from this result, with equal labels, weights and random numbers. After making a "
    "module of your own, call tp.parallelize(module, grid, plan={}) to give it rank 0's values.",
)


class _Item(NamedTuple):
    name: str
    dtype: torch.dtype
    tolerance: float
    split: Axes  # ranks that differ along these axes hold different blocks, and are not compared


class _Exchange(NamedTuple):
    op: str
    subject: Subject
    items: list[_Item]
    table: Tensor  # [ranks, items, words], on the host
    arrival: torch.cuda.Event | None


def comparable(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided and not value.is_meta


class Comparisons:
    """The comparisons of one grid. With `exact`, floats must be equal bit for bit, and GPUs compare at once too."""

    def __init__(self, comm: Communicator, device: torch.device, exact: bool) -> None:
        self.comm, self.device, self.exact = comm, device, exact
        self.unread: collections.deque[_Exchange] = collections.deque()
        self.open_calls = 0
        self.optimizer_steps = self.models = self.failures = 0
        _of_all_grids().add(self)

    def next_model(self) -> int:
        """A new number that identifies a model on this grid. All ranks must ask for it together."""
        self.models += 1
        return self.models

    @contextlib.contextmanager
    def one_call(self) -> Iterator[None]:
        """Enter this for a call whose result the user may act on. A call without gradients is followed by no optimizer
        step, which would read the comparisons, so the outermost such call reads them as it returns."""
        self.open_calls += 1
        try:
            yield
        finally:
            self.open_calls -= 1
        if not (self.open_calls or torch.is_grad_enabled()):
            self.settle()

    def possible(self) -> bool:
        """Whether values can be compared now. A compiled or captured graph cannot hold the exchange, recomputation
        repeats values that were compared already, and pipelining infers shapes from uninitialised ones."""
        if torch.compiler.is_compiling() or not self.comm.name:
            return False
        return not (_compat.in_backward() or random.capturing(self.device) or _compat.infers_pipeline_shapes())

    def compare(
        self, op: str, subject: Subject, tensors: Mapping[str, Any], split: Mapping[str, Axes] | None = None
    ) -> None:
        """Checks that the ranks hold equal tensors. Every rank must pass as many, and other values are ignored. `split`
        gives, by name, the axes along which the ranks hold different shards of a tensor."""
        if self.possible():
            with self.one_call():
                self._exchange(op, subject, tensors, split or {}, self._tolerance())

    def compare_gradient(self, op: str, name: str, whole: Tensor, gathered: bool = True) -> None:
        """Has backward check that a whole tensor gets the same gradient on all ranks. Each rank takes its own block of
        that gradient, which is right only if they are equal."""
        if comparable(whole) and whole.grad_fn is not None and self.possible():
            tolerance = self._tolerance(whole.dtype) * (1 if gathered else SOFTMAX_GAIN)
            whole.grad_fn.register_prehook(functools.partial(self._arrived, op, name, whole.output_nr, tolerance))

    def _tolerance(self, dtype: torch.dtype = torch.float32) -> float:
        return HALF_TOLERANCE if dtype.itemsize == 2 or torch.is_autocast_enabled(self.device.type) else TOLERANCE

    def _arrived(self, op: str, name: str, index: int, tolerance: float, gradients: Sequence[Tensor | None]) -> None:
        if not (torch.compiler.is_compiling() or random.capturing(self.device)):
            self._exchange(op, GRADIENT, {f"the gradient of {name}": gradients[index]}, {}, tolerance)

    def _exchange(
        self, op: str, subject: Subject, named: Mapping[str, Any], split: Mapping[str, Axes], tolerance: float
    ) -> None:
        if not (names := [name for name, value in named.items() if comparable(value)]):
            return
        # A selective checkpoint would expect these operators in its recomputation too.
        with _compat.no_dispatch_modes(), _compat.no_autocast():
            own = fingerprints.of([named[name].detach() for name in names], self.device, self.exact)
            table = ops.all_gather.default(own[None], self.comm.name, 0, [1] * self.comm.group.size())
            arrival = None
            if table.is_cuda:
                table, arrival = table.to("cpu", non_blocking=True), torch.cuda.current_stream().record_event()
        items = []
        for name in names:
            dtype = named[name].dtype
            allowed = 0 if self.exact else max(tolerance, self._tolerance(dtype))
            items.append(_Item(name, dtype, allowed, split.get(name, ())))
        self.unread.append(_Exchange(op, subject, items, table, arrival))
        self.settle(0 if arrival is None or self.exact else LAG)

    def settle(self, but: int = 0) -> None:
        """Reads all exchanges except the latest `but`, and raises if one shows a difference. It waits for the device,
        and never for another host."""
        while len(self.unread) > but and not random.capturing(self.device):
            op, subject, items, table, arrival = self.unread.popleft()
            if arrival is not None:
                arrival.synchronize()
            with _compat.no_dispatch_modes():
                found = self._difference(items, table)
            if found:
                self.unread.clear()
                self.failures += 1
                late = "" if arrival is None else " On GPUs this is found a few calls late: discard the gradients."
                raise ValueError(
                    f"{op}: expected {subject.expected} on every rank of the grid, but {found}. {subject.advice}{late}"
                )

    def _difference(self, items: Sequence[_Item], table: Tensor) -> str | None:
        """Describes the first tensor that differs."""
        if table[1:].equal(table[:-1]):
            return None
        for item, rows in zip(items, table.unbind(1), strict=True):
            blocks: dict[tuple[int, ...], list[list[int]]] = {}  # each block's ranks, grouped by their values
            for rank, row in enumerate(rows):
                groups = blocks.setdefault(tuple(self.comm.topology.coordinate(rank, axis) for axis in item.split), [])
                alike = (g for g in groups if fingerprints.match(rows[g[0]], row, item.dtype, item.tolerance))
                if group := next(alike, None):
                    group.append(rank)
                else:
                    groups.append([rank])
            for groups in blocks.values():
                if len(groups) > 1:
                    return f"{item.name} differs between {' and '.join(map(name_ranks, groups))}"
        return None


@functools.cache
def _of_all_grids() -> weakref.WeakSet[Comparisons]:
    register_optimizer_step_pre_hook(_before_step)
    return weakref.WeakSet()


def settle_all() -> None:
    """Call this before anything is made permanent, as by a save."""
    for comparisons in list(_of_all_grids()):
        comparisons.settle()


@_compat.disable_compiler
def _before_step(*arguments: Any) -> None:
    """Runs before every optimizer's step. It must not communicate, because a rank that skips its step does not run
    it."""
    settle_all()
    for comparisons in _of_all_grids():
        comparisons.optimizer_steps += 1
