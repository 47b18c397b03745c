"""Joins the record of what a layer did with a plan, which says how each part of that is split."""

from __future__ import annotations

import collections
import operator
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fusedtp import plan
from fusedtp._core.libraries import adapted
from fusedtp.convert.parallelize import Conversion
from fusedtp.hf import compat, experts
from fusedtp.nn.linear import features_of
from fusedtp.tools.planner.recording import Kept, Product, Record, Scores
from fusedtp.tools.planner.sizes import GATED_ACTIVATION, Attention, Experts, Layer, Linear, Place, Saved, Weight

_SHARDED = plan.Column | plan.Row | plan.Embed | plan.Head


def _activation(module: Any, gated: bool) -> float:
    """What the experts' activation saves, in multiples of their width."""
    saved: list[Tensor] = []
    activate = getattr(module, compat.APPLY_GATE, None) if gated else module.act_fn
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: torch.empty(0)):
        product = torch.ones(1, 8 * (1 + gated), requires_grad=True)
        try:
            (activate or (lambda both: module.act_fn(both[:, :8]) * both[:, 8:]))(product)
        except RuntimeError:  # it has weights of its own, which are on the meta device
            return GATED_ACTIVATION
    sizes = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in saved}
    return sum(sizes.values()) / (8 * product.element_size())


class Split:
    """A checked plan, by module."""

    def __init__(self, conversion: Conversion) -> None:
        model, self.family = conversion.model, conversion.family
        self.entries: dict[nn.Module, list[Any]] = collections.defaultdict(list)
        for name, entry in self.family.matches:
            self.entries[model.get_submodule(name)].append(entry)
        self.parents = {child: module for module in model.modules() for child in module.children()}
        self.sharded = {rule.module.weight for rule in conversion.rules if isinstance(rule.entry, _SHARDED)}
        for module in self.modules(plan.Experts):
            self.sharded |= {getattr(module, name) for name, dim in experts.dimensions(module).items() if dim}
            self.sharded |= {p for each in self._adapters(module) for p in each.parameters() if p.requires_grad}

    def _adapters(self, module: nn.Module) -> list[Any]:
        """PEFT's wrappers around stacked experts. Each adapts one of their parameters."""
        parent = self.parents[module]
        return [parent, *self._adapters(parent)] if isinstance(parent, compat.lora_layer()) else []

    def entry(self, module: nn.Module, kind: Any) -> Any:
        return next((each for each in self.entries.get(module, ()) if isinstance(each, kind)), None)

    def modules(self, kind: Any) -> list[Any]:
        return [module for module in self.entries if self.entry(module, kind)]

    def units(self, linear: Any) -> int:
        """The heads or the features that the ranks divide among them, in a column-wise or a row-wise linear."""
        entry = self.entry(linear, plan.Column | plan.Row)
        width = features_of("plan", adapted(linear))[isinstance(entry, plan.Row)]
        if isinstance(entry.head_dim, Sequence):  # a mixer's sections, whose ranks may share a group of heads
            return max(map(operator.floordiv, entry.sections, entry.head_dim))
        if isinstance(sections := getattr(entry, "sections", None) or 1, int):
            return width // sections // (entry.head_dim or 1)
        return min(sections) // (entry.head_dim or 1)

    def _around(self, module: nn.Module | None, kind: Any) -> nn.Module | None:
        """The innermost module with such an entry, among `module` and those that hold it."""
        while module is not None and not self.entry(module, kind):
            module = self.parents.get(module)
        return module

    def _place(self, tensor: Kept) -> tuple[Place, int]:
        for column in [each for each in tensor.sources if self.entry(each, plan.Column)]:
            rows = [each for each in self.parents[column].children() if self.entry(each, plan.Row)]
            return "inner", self.units(rows[0] if rows else column)
        in_block = self._around(tensor.owner, plan.Block) and not any(self.entry(m, plan.Row) for m in tensor.sources)
        return "whole" if in_block or self._around(tensor.owner, plan.Whole) else "outer", 1

    def weights(self, parameters: Iterable[nn.Parameter]) -> tuple[Weight, ...]:
        sums: collections.Counter[tuple[bool, bool, int]] = collections.Counter()
        for p in parameters:
            sums[p in self.sharded, p.requires_grad, len(p) if p.dim() == 3 else 1] += p.numel()
        return tuple(Weight(elements, *kind) for kind, elements in sums.items())

    def layer(self, record: Record, compute_size: int, autocast: bool) -> Layer:
        """`compute_size` is the bytes of an element in the matmuls."""
        kept = [each for each in record.saved if not self._around(each.owner, plan.Norm)]
        kept += [each for each in record.inputs if self.entry(each.owner, plan.Norm)]  # our norms save only their input
        dropped = [each for each in record.inputs if isinstance(each.owner, nn.Dropout) and each.owner.p]
        saved: collections.Counter[Any] = collections.Counter()
        for each in {each.address: each for each in kept}.values():
            saved[*self._place(each), each.scores] += each.bytes  # type: ignore[assignment]
        for each in [each for each in dropped if not each.scores]:  # a mask has one byte for each element
            saved[*self._place(each), False] += each.bytes / each.element_size  # type: ignore[assignment]

        linears: dict[object, Linear] = {}
        held = {each.address for each in kept}
        for index, product in enumerate(record.linears):
            x, linear = product.input, self._linear(product)
            is_held = product.follows_attention or (x.address in held and x.element_size == compute_size)
            # An adapter saves its input as it arrives. Under autocast, each one has a copy that was cast.
            if linear.adapters and (autocast or not is_held):
                place, units = self._place(x) if linear.kind != "column" else ("outer", 1)
                saved[place, units, False] += linear.rows * linear.k * compute_size  # type: ignore[assignment]
            held |= {x.address} if (linear.adapters and not autocast) or linear.trains else set()
            block = self.parents[x.owner]
            reads = [block.get_submodule(name) for name in getattr(self.entry(block, plan.Block), "reads", ())]
            if first := linears.get(key := (block, x.address) if x.owner in reads else index):
                linears[key] = replace(first, n=first.n + linear.n, adapters=first.adapters + linear.adapters)
            else:
                linears[key] = replace(linear, input_is_saved=is_held)

        blocks = [self.entry(each.owner, plan.Block | plan.Whole) for each in record.inputs]
        return Layer(
            self.weights(record.layer.parameters()),
            tuple(linears.values()),
            tuple(map(self._attention, record.attention)),
            tuple(map(self._experts, record.experts)),
            tuple(Saved(place, size, units, scores) for (place, units, scores), size in saved.items()),
            sum(getattr(each, "gather_input", True) for each in blocks if each),
        )

    def _linear(self, product: Product) -> Linear:
        module = product.input.owner
        if self.entry(module, plan.Column):
            gathered = getattr(self.entry(self.parents[module], plan.Block), "gather_input", False)
            kind: Any = "local" if gathered else "column"
        elif self.entry(module, plan.Row | plan.Head):
            kind = "row" if self.entry(module, plan.Row) else "local"
        else:
            kind = "outer" if self._place(product.input)[0] == "outer" else "whole"
        ranks = module.r.values() if isinstance(module, compat.lora_layer()) else ()
        trains = any(p.requires_grad for p in adapted(module).parameters(recurse=False))
        return Linear(kind, product.k, product.n, trains, tuple((rank, product.n) for rank in ranks), product.rows)

    def _attention(self, scores: Scores) -> Attention:
        module, split = scores.queries.owner, self._place(scores.queries)[0] == "inner"
        key_heads = max(scores.heads // (getattr(module, "num_key_value_groups", None) or 1), 1)
        window = getattr(module, "sliding_window", None)
        window = window if type(window) is int and window > 0 else None
        return Attention(scores.heads, key_heads, scores.key_dim, scores.value_dim, split, window)

    def _experts(self, product: Product) -> Experts:
        module = product.input.owner
        dims, down = experts.dimensions(module), module.down_proj
        gated, width, split = "gate_up_proj" in dims, down.shape[dims["down_proj"]], down in self.sharded
        activation = _activation(module, gated)
        updated = sum(getattr(module, each.parameter_name).numel() for each in self._adapters(module))
        trains = down.requires_grad or updated > 0
        return Experts(len(down), product.rows, product.k, width, gated, activation, split, trains, updated)
