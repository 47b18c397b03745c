"""Finds what the trial of a model did not see: inputs that it could not supply, and code that it did not run.

The trial shows nothing about these, so whatever they can reach stays whole.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from torch import nn

from fusedtp.derive.skeleton import Skeleton
from fusedtp.derive.trace import Call, Trace


def _callable_children(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _callable_children(child) if isinstance(child, nn.ModuleList | nn.ModuleDict) else [child]


class Unseen:
    """`inputs` are the model's arguments that the trial left out. `supplied(name)` is true for those that it gave."""

    def __init__(
        self, skeleton: Skeleton, trace: Trace, inputs: tuple[str, ...], supplied: Callable[[str], object]
    ) -> None:
        self.skeleton, self.trace, self.inputs, self.supplied = skeleton, trace, inputs, supplied
        self.read = {owner for owner, _ in skeleton.readers}
        # The user set a forward on these modules that cannot run on the skeleton, so that forward was not tried.
        self.patched = [module for module, patch in skeleton.patches.items() if not patch]
        self.in_patched = {module for top in self.patched for module in top.modules()}

    def _idle(self, module: nn.Module) -> bool:
        """Whether the module has parameters, and the trial neither called any part of it nor read them."""
        tried = self.trace.same_as.get(module, module)
        used = any(part in self.trace.calls or part in self.read for part in tried.modules())
        return not used and any(True for _ in module.parameters())

    def reaches(self, block: nn.Module) -> bool:
        """Whether code or inputs that the traced forward pass did not cover may reach this attention, MLP or stack of
        experts. If so, the trace does not prove that it can be split."""
        if not self.in_patched.isdisjoint(block.modules()):
            return True
        # An argument that was None in the trial may carry one of the model's unseen inputs in a real call.
        empty = [name for call in self.trace.calls[block] for name in call.empty if not self.supplied(name)]
        return bool(self.inputs) and (bool(empty) or any(map(self._idle, _callable_children(block))))

    def among(self, layers: list[Call]) -> str:
        """Describes code from the first layer to the last that the trial did not run, or returns ""."""
        names, first = self.skeleton.names, layers[0]
        siblings = first.caller.children if first.caller else []
        between = siblings[siblings.index(first) : siblings.index(layers[-1])] if layers[-1] in siblings else []
        region = {part for call in layers + between for part in call.module.modules()}
        for module in self.patched:
            if not region.isdisjoint(module.modules()):
                return f"the forward that was set on {names[module] or 'it'} could not be tried"
        idle = self.idle_parts(layers)
        return f"{names[idle[0]]} did not run in the trial" if idle else ""

    def idle_parts(self, layers: list[Call]) -> list[nn.Module]:
        """Returns the layers, and the children of layers, that did not run."""
        ran = {call.module for call in layers}
        lists = [m for m in self.skeleton.names if isinstance(m, nn.ModuleList) and not ran.isdisjoint(m.children())]
        owners = dict.fromkeys([*lists, *(call.module for call in layers)])
        return [child for owner in owners for child in _callable_children(owner) if self._idle(child)]
