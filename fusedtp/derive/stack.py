"""Finds a model's stack of layers in its trace, and the modules that would split and gather the activations."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping

from torch import nn

from fusedtp.derive.candidates import Candidate
from fusedtp.derive.skeleton import ThinExperts
from fusedtp.derive.trace import Call, Trace
from fusedtp.nn.probe import norm_form


class Stack:
    """`blocks` are the model's attention modules, MLPs and experts. `one_axis` is true on a 1D grid."""

    def __init__(self, op: str, trace: Trace, blocks: set[nn.Module], one_axis: bool) -> None:
        self.op, self.trace, self.skeleton, self.one_axis = op, trace, trace.skeleton, one_axis
        self.containers: dict[nn.Module, None] = {}
        self.is_norm: dict[nn.Module, bool] = {}  # the results of probes, which are slow
        self.layers = self._layers(trace.calls[self.skeleton.root][0], blocks)
        # The calls that the layers make themselves, such as of norms and attention.
        self.children = [call for layer in self.layers for call in layer.children]
        self.shape = self._shape()
        self.ends = (self.layers[0].module, self._find_last()) if self.layers else None

    def norms(self, blocks: dict[nn.Module, Candidate]) -> set[nn.Module]:
        """Returns the norms on the activations between these blocks, and the one after the last layer."""
        last = {*(self.ends or ())} - {call.module for call in self.layers}
        return last | {norm for call in self.layers for norm in self._norms(call, blocks)}

    def against_splitting(self) -> str:
        """Returns a reason against sequence parallelism that the trace shows, or ""."""
        trace, names = self.trace, self.skeleton.names
        if not (self.ends and self.shape):
            return "no list of layers with attention or an MLP on [batch, sequence, features] was found"
        if any(len(trace.calls[end]) > 1 for end in self.ends):
            return "it runs its layers several times"
        if any(getattr(call.caller and call.caller.module, "layerdrop", 0) for call in self.layers):
            return "LayerDrop may skip the layer that splits or gathers the activations"
        early = {call.module for call in self.layers[:-1]}
        around = [call.children[done - 1 : done + 1] for call, done in trace.draws if 0 < done < len(call.children)]
        # A LayerDrop of 0 may draw between the layers too, but leaves the activations as they are.
        if any(a.module in early and b.inputs[0] is not None and not b.inputs[0].equal(a.output) for a, b in around):
            return "it draws random numbers between its layers"
        # A draw such as DropPath's must be equal for all of a sample's tokens. A router's noise is each token's own.
        routers = {
            part
            for calls in trace.calls.values()
            if isinstance(calls[0].module, ThinExperts)
            for part in calls[0].caller.module.modules()
        }
        inside = {part for call in self.layers for part in call.module.modules()}
        if noisy := [module for module in trace.noisy if module in inside - routers]:
            return f"{names[noisy[0]]} draws random numbers that may be for whole samples"
        if updated := [name for name in trace.updated if name in set(map(names.get, inside))]:
            return f"training changes a buffer of {updated[0]}"
        return ""

    def _layers(self, call: Call, blocks: set[nn.Module]) -> list[Call]:
        """Returns the calls of the items of the outermost containers that hold blocks, and fills `containers`."""
        lists = {item: each for each in _containers(call.module, blocks) for item in _items(each, blocks)}
        found = []
        for child in call.children:
            self.containers |= {lists[child.module]: None} if child.module in lists else {}
            found += [child] if child.module in lists else self._layers(child, blocks)
        return found

    def _shape(self) -> tuple[int, ...]:
        """Returns the batch size and the length of the first layer's input, or () if that has no such dimensions."""
        x = self.layers[0].inputs[0] if self.layers else None
        if x is None or x.dim() < 3 or not x.is_floating_point():
            return ()
        for dim, name in ((1, "tokens"), (0, "samples"))[: 2 - self.one_axis]:  # equal ones would hide a wrong split
            if x.allclose(x.narrow(dim, 0, 1), 1e-3):
                raise ValueError(
                    f"{self.op}: expected an example with several {name} that differ, such as a real batch. Its first "
                    f"layer got a tensor of shape {list(x.shape)} whose {name} are all equal."
                )
        return tuple(x.shape[:2])

    def _norms(self, call: Call, blocks: dict[nn.Module, Candidate]) -> Iterator[nn.Module]:
        """Yields the norms among a layer's children, and inside a child that holds more than a block, as in BERT."""
        enclosed, split = {module for module, each in blocks.items() if each.at == ""}, split_modules(blocks, set())
        for child in call.children:
            if self._normalises(child):
                yield child.module
            elif child.module not in enclosed and holds(child.module, split):
                yield from self._norms(child, blocks)

    def _normalises(self, call: Call) -> bool:
        """Whether this call normalises the activations between the layers."""
        x = call.inputs[0]
        fits = x is not None and x.dim() > 2 and x.shape[:2] == self.shape
        if fits and call.module not in self.is_norm:
            self.is_norm[call.module] = bool(norm_form(self.skeleton.originals[call.module], x.shape[-1]))
        return fits and self.is_norm[call.module]

    def _find_last(self) -> nn.Module:
        """Returns the module whose output is gathered: the norm that reads the last layer's, or else that layer."""
        last = self.layers[-1]
        siblings = last.caller.children if last.caller else [last]
        for call in siblings[siblings.index(last) + 1 :][:1]:
            once = len(self.trace.calls[call.module]) == 1
            if once and self._normalises(call) and call.inputs[0].equal(last.output):
                return call.module
        return last.module


def holds(module: nn.Module, others: Container[nn.Module]) -> bool:
    return any(part in others for part in module.modules())


def split_modules(blocks: Mapping[nn.Module, Candidate], experts: set[nn.Module]) -> set[nn.Module]:
    """Returns the modules whose weights are split."""
    return experts | {module.get_submodule(name) for module, each in blocks.items() for name in each.linears}


def _containers(module: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Module]:
    """Yields the containers of blocks whose items the module calls itself. A Sequential calls its own."""
    if isinstance(module, nn.Sequential) and module not in blocks and holds(module, blocks):
        yield module
    for child in module.children():
        if isinstance(child, nn.ModuleList | nn.ModuleDict) and holds(child, blocks):
            yield from list(_containers(child, blocks)) or [child]


def _items(container: nn.Module, blocks: set[nn.Module]) -> list[nn.Module]:
    """Returns a container's layers. Unlike a list, a Sequential or a dict may also hold the model's two ends."""
    items = list(container.children())
    holders = [index for index, item in enumerate(items) if holds(item, blocks)]
    if isinstance(container, nn.ModuleList):
        return items
    is_nested = len(holders) == 1 and any(list(_containers(part, blocks)) for part in items[holders[0]].modules())
    return [] if is_nested else items[holders[0] : holders[-1] + 1]
