"""Converts PEFT's LoRA wrappers. The narrow tensor between an adapter's two linears is in the outer layout.

Around a column linear, A stays in the outer layout and B is a column linear. Around a row linear, A is a row
linear and B stays in the outer layout.
"""

from __future__ import annotations

from typing import Any, NoReturn

from torch import nn

from fusedtp import plan
from fusedtp.convert import rules
from fusedtp.grid import Grid
from fusedtp.hf import compat
from fusedtp.nn.outer_linear import OuterLinear


def expand(rule: rules.Rule) -> list[rules.Rule]:
    """Turns the rule of a linear that LoRA wraps into rules for the wrapper's children. Keeps any other rule."""
    wrapper, entry, column = rule.module, rule.entry, isinstance(rule, rules.Column)
    if not (isinstance(rule, rules.Column | rules.Row) and isinstance(wrapper, compat.lora_layer())):
        return [rule]
    if getattr(wrapper, "lora_variant", None):
        kinds = [type(variant).__name__ for variant in wrapper.lora_variant.values()]
        raise ValueError(f"{rule.op}: expected plain LoRA adapters, got {kinds}")

    def child(kind: type[rules.Rule], path: str, entry: Any = None) -> list[rules.Rule]:
        return expand(kind(f"{rule.name}.{path}", entry, wrapper.get_submodule(path), rule.scheme, rule.whole_input))

    found = [_Wrapper(rule.name, entry, wrapper, rule.scheme), *child(type(rule), "base_layer", entry)]
    for name in wrapper.lora_A:
        found += child(type(rule), f"lora_{'B' if column else 'A'}.{name}", entry)
        if not (column and rule.whole_input):  # on a whole input, A and the dropout stay as they are
            found += child(_Outer, f"lora_{'A' if column else 'B'}.{name}")
            if isinstance(wrapper.lora_dropout[name], nn.Dropout):
                found += child(rules.Dropout, f"lora_dropout.{name}", plan.Dropout("outer" if column else "inner"))
    return found


class _Outer(rules.Replacement):
    check = rules.Head.check

    def build(self, grid: Grid) -> nn.Module:
        return OuterLinear(self.module, grid)


class _Wrapper(rules.Rule):
    def apply(self, module: nn.Module) -> None:
        setattr(module, compat.MIXED_BATCH_FORWARD, _refuse_mixed_batch)


def _refuse_mixed_batch(*args: Any, **kwargs: Any) -> NoReturn:
    raise ValueError("LoRA: adapter_names= picks samples from a whole batch, and a parallelized layer sees a part")
