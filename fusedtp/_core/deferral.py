"""Defers the weight gradients of 1D linear layers, so that the transfers of earlier layers can travel under them.

In forward, each call makes a *ticket*: an autograd node between its weights and its own node. In backward, the call
leaves its weight gradients in a queue (csrc/schedules/weight_gradients.h), and the next transfers make them in parts.
The ticket finishes them and hands them to autograd, so hooks and accumulation see what they always see.

Of the nodes that are ready, autograd runs the one with the highest sequence number. A call therefore delays its ticket
by giving it a number just below that of a call which is yet to run. Forward leaves those numbers unused.
"""

from __future__ import annotations

import bisect
import collections
import itertools
import weakref
from typing import Any, NamedTuple

from fusedtp import _compat
from fusedtp.native import C

# A gradient waits for at most this many calls, which bounds the queue. Two reach from a layer's attention to the
# first gather of the layer before it.
LAG = 2


class Turn(NamedTuple):
    """See csrc/schedules/weight_gradients.h."""

    queue: int
    key: int
    position: int
    due: int
    earlier: int


class _Pass:
    """One backward pass. Autograd owns it, so a pass that an exception ends takes its queues along.

    A position is a node's sequence number. No gradient waits past a *barrier*: a node that needs all of them so far."""

    def __init__(self, call_name: str) -> None:
        self.calls, *barriers = C.sequence_numbers([call_name, *_compat.gradient_readers()])
        self.barriers = sorted([-1, *itertools.chain(*barriers)])
        self.keys = itertools.count()  # the positions of two threads' calls may be equal
        # By group, since only the ranks of one group are sure to see the same calls.
        self.queues: dict[str, Any] = collections.defaultdict(C.GradientQueue)
        self.latest_barriers: dict[str, int] = {}
        _compat.after_backward(self.end)

    def end(self) -> None:
        self.queues.clear()

    def turn(self, group: str, position: int, defers: bool) -> tuple[Turn, int]:
        """With the number of calls that the gradients wait for."""
        barrier = self.barriers[bisect.bisect_left(self.barriers, position) - 1]
        index = bisect.bisect_left(self.calls, position)
        later = [call for call in self.calls[max(index - LAG, 0) : index] if defers and call - LAG > barrier]
        earlier = LAG if self.latest_barriers.get(group) == barrier else 0
        self.latest_barriers[group] = barrier
        return Turn(self.queues[group].id, next(self.keys), position, min(later, default=position), earlier), len(later)


_running: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()


def reserve_numbers() -> None:
    """Call this between making a ticket and making its call's node."""
    C.skip_sequence_numbers(LAG)


def take_turn(group: str, call: Any, ticket: Any) -> Turn:
    """For a call's node, as it starts its backward. `ticket` is its ticket's node, if that will run."""
    if (running := _running.get(_compat.backward_id())) is None:
        running = _running[_compat.backward_id()] = _Pass(call.name())
    turn, waits_for = running.turn(group, _compat.sequence_number(call), ticket is not None)
    if ticket:  # tickets that follow one call get different numbers, so that all ranks run the older one first
        _compat.set_sequence_number(ticket, turn.due - 1 - LAG + waits_for)
        ticket.turn = turn
    return turn
