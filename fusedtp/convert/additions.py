"""Converts the modules that were added to a model after `parallelize`, such as another adapter."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Mapping

from torch import Tensor, nn

from fusedtp._core import dtensors
from fusedtp._core.wrappers import wrappers_of
from fusedtp.convert import guards, replicated_parameters
from fusedtp.convert.block import BlockForward
from fusedtp.convert.change import Change
from fusedtp.convert.parallelize import Conversion
from fusedtp.convert.rules import Rule
from fusedtp.convert.seeds import SeededForward


@dataclasses.dataclass
class Origin:
    """Where one of our layers came from."""

    rule: Rule  # without its module, which would keep the dense weights alive
    kind: type[nn.Module]  # the class of the dense module
    attributes: frozenset[str]  # the names of that module's attributes


class Record:
    """What an `Addition` needs to know of the model's conversion, and of the additions before it."""

    def __init__(self, conversion: Conversion) -> None:
        self.model, self.grid, self.scheme = conversion.model, conversion.grid, conversion.scheme
        self.structure, self.buckets, self.by_hand = conversion.structure, conversion.buckets, conversion.by_hand
        self.towers = conversion.family.towers
        self.origins: dict[nn.Module, Origin] = {}
        self.replicated: list[replicated_parameters.ReplicatedParameter] = []
        self.note(conversion)

    def note(self, change: Change) -> None:
        """Adds what `change` has made, and forgets the modules that have left the model."""
        present = set(self.model.modules())
        for rule in change.replacements:
            bare = dataclasses.replace(rule, module=None)
            self.origins[change.layers[rule.name]] = Origin(bare, type(rule.module), frozenset(vars(rule.module)))
        self.origins = {layer: origin for layer, origin in self.origins.items() if layer in present}
        self.stated = {module: axes for module, axes in change.stated.items() if module in present}
        self.replicated = [item for item in self.replicated + change.replicated if {item.owner, item.caller} <= present]


class Addition(Change):
    """The constructor checks the rules. Then call `build` and `apply`.

    Args:
        earlier: the modules and the buffers that the model had before.
        wrapped: for each new module that stands around an earlier one, that module. Both meet the same activations.
    """

    def __init__(
        self,
        op: str,
        record: Record,
        rules: list[Rule],
        earlier: Container[nn.Module | Tensor],
        wrapped: Mapping[nn.Module, nn.Module],
    ) -> None:
        self.op, self.record, self.settled = op, record, earlier
        self.new = [module for module in record.model.modules() if module not in earlier]
        inherited = {outer: record.stated[inner] for outer, inner in wrapped.items() if inner in record.stated}
        super().__init__(record.model, record.grid, rules, record.stated | inherited, record.by_hand)

    def apply(self) -> None:
        record, scheme, model = self.record, self.scheme, self.model
        self.put_in()
        for wrapper in [each for module in model.modules() for each in wrappers_of(module)]:
            if isinstance(wrapper, BlockForward):
                wrapper.hook_readers()
        known = set(record.replicated)
        items = replicated_parameters.with_readers(record.replicated + self.replicated, self.readers)
        self.replicated = [item for item in items if item not in known]
        replicated_parameters.shadow(scheme, model, self.replicated)
        record.note(self)
        self._seed_dropouts()
        record.buckets.reset(self.bucket_members(record.buckets.model, record.replicated))
        dtensors.watch(model)
        record.structure.accept()

    def _seed_dropouts(self) -> None:
        """Gives each stock dropout masks that differ between shards, and agree between replicas."""
        scheme = self.scheme
        dropouts = {module for module in self.new if isinstance(module, nn.Dropout) and module not in self.replaced}
        if scheme.comm.name and not scheme.trusted:
            guards.guard(scheme, self.model, dropouts, [])
            return

        def visit(module: nn.Module, on_shards: bool) -> None:
            on_shards = bool(self.stated.get(module, on_shards))
            if module in dropouts and on_shards:
                SeededForward(scheme, module, scheme.comm.topology.names)
            for child in module.children():
                visit(child, on_shards)

        visit(self.model, False)
