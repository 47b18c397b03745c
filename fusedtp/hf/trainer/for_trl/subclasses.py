"""Makes the subclass of a TRL trainer that runs on a grid.

`TrainerMixin` puts that subclass directly in front of TRL's class among a trainer's bases. So a user's own overrides
still come first, and their calls of `super()` reach the grid's version.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

from fusedtp.hf.rebinding import names_in, rebound
from fusedtp.hf.refusal import OF_TRL
from fusedtp.hf.trainer.for_trl.base import OnGrid
from fusedtp.hf.trainer.for_trl.distillation import Distilling
from fusedtp.hf.trainer.for_trl.rewards import Rewarding

_ADDITIONS: dict[str, type[OnGrid]] = {
    "GRPOTrainer": Rewarding,
    "RLOOTrainer": Rewarding,
    "DistillationTrainer": Distilling,
}


def bases_on_grid(trainer: type) -> tuple[type, ...]:
    """The bases that a subclass of `TrainerMixin` needs. They are its own, unless it derives from a trainer of TRL."""
    bases = trainer.__bases__
    served = [kind for kind in trainer.__mro__ if kind.__module__.startswith("trl.") and kind.__name__ in OF_TRL]
    if not served or issubclass(trainer, OnGrid):
        return bases
    stock = served[-1]  # trl.experimental has subclasses of the same name
    at = bases.index(stock) if stock in bases else len(bases)
    return (*bases[:at], _on_grid(stock), *bases[at:])


@functools.cache
def _on_grid(stock: type) -> type:
    additions = _ADDITIONS.get(stock.__name__, OnGrid)
    functions = {name: value for name, value in vars(stock).items() if isinstance(value, FunctionType)}
    methods = {name: _with_our_names(f) for name, f in functions.items() if names_in(f) & set(additions.REBOUND)}
    with_our_names = type(f"{stock.__name__}WithOurNames", (stock,), methods)
    return type(f"{stock.__name__}OnGrid", (additions, with_our_names), {"stock": stock})


def _with_our_names(function: Callable[..., Any]) -> Callable[..., Any]:
    used, scope = names_in(function), inspect.unwrap(function).__globals__

    @functools.wraps(function)
    def method(self: OnGrid, *args: Any, **kwargs: Any) -> Any:
        ours = {name: way for name, way in self.REBOUND.items() if name in used}
        names = {name: getattr(self, way)(scope[name]) for name, way in ours.items()}
        return rebound(function, names)(self, *args, **kwargs)

    return method
