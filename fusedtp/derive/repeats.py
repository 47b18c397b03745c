"""Finds the layers that repeat an earlier one, so that the search tries each kind of layer once.

Layers of one class may still differ, by their index or by the mask that they are given. So two layers are of one kind
only if they are built alike, and ran the same torch functions on the same arguments in a dense pass. They must also be
in one chain of layers that each feed the next directly, since the layout cannot change along such a chain.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from fusedtp.derive.skeleton import Skeleton

# An attribute with such a name holds the layer's index. It makes layers differ only if it changes what they run.
_INDEX = re.compile(r"(^|_)(idx|index|id|layer_num(ber)?)$")


class LayerKinds(TorchFunctionMode):
    """Records what each layer runs. `notes(module)` returns anything else that must be equal in layers of one kind."""

    def __init__(self, skeleton: Skeleton, notes: Callable[[nn.Module], object]) -> None:
        super().__init__()
        self.skeleton, self.notes = skeleton, notes
        self.listed = {item: m for m in skeleton.names if isinstance(m, nn.ModuleList) for item in m.children()}
        self.layer: nn.Module | None = None  # the running layer, which is an item of an outermost list
        self.steps: dict[nn.Module | None, list[object]] = {None: []}  # what each layer ran, and what ran outside them
        self.origins = WeakIdKeyDictionary()  # each tensor's layer, and its name or the step that made it
        self.chains: dict[object, nn.Module] = {}  # for each layer, the first layer of its chain
        self.rests: dict[nn.Module, tuple[None, ...]] = {}  # what follows a layer's output, if it returns a tuple
        # The layers that cannot be skipped. A forward that was set on one of its modules makes a layer unique.
        self.needed: set[nn.Module | None] = {m for m in self.listed if skeleton.patches.keys() & set(m.modules())}

    @torch.no_grad()
    def record(self, inputs: dict[str, Any], training: bool) -> None:
        self.skeleton.root.train(training)
        self.chains.clear()
        for layer in self.skeleton.root.modules():
            for name, tensor in [*layer.named_parameters(), *layer.named_buffers()] if layer in self.listed else ():
                self.origins.setdefault(tensor, (layer, name))
        with self:
            self.skeleton.run(self._observe, **inputs)

    def skip_repeats(self) -> dict[nn.Module, nn.Module]:
        """Makes the skeleton skip the repeated layers. Maps their modules to those of the first of their kind."""
        firsts: dict[object, nn.Module] = {}
        same_as: dict[nn.Module, nn.Module] = {}
        for layer in [layer for layer in self.steps if layer is not None and layer not in self.needed]:
            first = firsts.setdefault((self._outline(layer), *self.steps[layer]), layer)
            if first is not layer:
                same_as.update(zip(layer.modules(), first.modules(), strict=True))
                if layer in self.rests:
                    self.skeleton.skipped_tuples[layer] = self.rests[layer]
                else:
                    self.skeleton.skipped.add(layer)
        return same_as

    def _outline(self, layer: nn.Module) -> str:
        """Describes how the dense layer is built: its classes, its plain attributes and the shapes of its tensors."""
        original, found = self.skeleton.originals[layer], list[object]()
        for name, module in original.named_modules():
            plain = {k: v for k, v in vars(module).items() if isinstance(v, int | float | str) and not _INDEX.search(k)}
            found += [name, id(type(module)), plain, self.notes(module)]
        return repr(found + [(name, t.shape) for name, t in (*original.named_parameters(), *original.named_buffers())])

    def _observe(self, module: nn.Module, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.layer is not None or module not in self.listed or not (args and isinstance(args[0], Tensor)):
            absent = [key for key, value in (*enumerate(args), *kwargs.items()) if value is None]
            self.steps[self.layer].append((type(module), *absent))
            return forward(*args, **kwargs)
        before = self._origin(args[0])
        chain = self.chains.get(before[1], module)
        self.steps.setdefault(module, []).append((self.listed[module], chain))
        self.layer, self.origins[args[0]] = module, (module, "input")
        output = result = forward(*args, **kwargs)
        if type(result) is tuple and result and all(each is None for each in result[1:]):
            output, self.rests[module] = result[0], result[1:]
        if not (isinstance(output, Tensor) and output.shape == args[0].shape) or module in self.chains:
            self.needed.add(module)  # a skipped layer returns one tensor like its input, and runs once
        self.layer, self.origins[args[0]] = None, before
        if isinstance(output, Tensor):
            self.origins[output], self.chains[module] = (None, module), chain
        return result

    def _origin(self, tensor: Tensor) -> tuple[nn.Module | None, object]:
        layer, label = self.origins.get(tensor, (None, None))
        if layer is not self.layer:  # other code reads that layer's tensors, as when layers share keys and values
            self.needed.add(layer)
        return layer, label

    def _describe(self, value: object) -> object:
        if isinstance(value, tuple | list):
            return tuple([self._describe(each) for each in value])
        if not isinstance(value, Tensor):
            return repr(value)
        layer, label = self._origin(value)
        return layer is self.layer or layer, label, value.shape

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        steps, kwargs = self.steps[self.layer], kwargs or {}
        steps.append((function, self._describe([*args, *kwargs.items()])))
        result = function(*args, **kwargs)
        for index, value in enumerate(result if isinstance(result, tuple | list) else [result]):
            if isinstance(value, Tensor) and (value not in self.origins or function.__name__.endswith("_")):
                self.origins[value] = self.layer, (len(steps), index)
        return result
