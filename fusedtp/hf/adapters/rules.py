"""The rules that convert PEFT's wrappers.

Around a column linear, LoRA's A stays in the outer layout and its B is a column linear. Around a row linear, A is a row
linear and B stays in the outer layout. So the narrow tensor between the two is always in the outer layout.
"""

from __future__ import annotations

from typing import Any, NoReturn

from torch import nn

from fusedtp import plan
from fusedtp._core.schemes import Scheme
from fusedtp._core.wrappers import wrappers_of
from fusedtp.convert import rules
from fusedtp.grid import Grid
from fusedtp.hf import compat
from fusedtp.hf.adapters import parameters, support, tokens
from fusedtp.hf.adapters.dora import DoraForward
from fusedtp.nn.module import GridModule
from fusedtp.nn.outer_linear import OuterLinear


def expand(model: nn.Module, scheme: Scheme, given: list[rules.Rule]) -> list[rules.Rule]:
    """Adds the rules for the model's adapters to those of a plan. What is converted already gets no rule."""
    found = [each for rule in given for each in _expand(rule)]
    split = {rule.module for rule in found if isinstance(rule, _Wrapper)}
    for name, module in model.named_modules():
        if isinstance(module, compat.tokens_layer()):
            found.append(tokens.TokensRule(name, None, module, scheme))
        elif isinstance(module, compat.lora_parameter()):
            found.append(parameters.ParameterRule(name, None, module, scheme))
        elif isinstance(module, compat.lora_layer()) and module.lora_magnitude_vector and module not in split:
            found.append(_WholeDora(name, None, module, scheme))
    return found


def _expand(rule: rules.Rule) -> list[rules.Rule]:
    """Turns the rule of a linear that LoRA wraps into rules for the wrapper's children. Keeps any other rule."""
    wrapper, entry, column = rule.module, rule.entry, isinstance(rule, rules.Column)
    if not (isinstance(rule, rules.Column | rules.Row) and isinstance(wrapper, compat.tuner_layer())):
        return [rule]
    support.check_linear(rule.op, wrapper)

    def child(kind: type[rules.Rule], path: str, entry: Any = None) -> list[rules.Rule]:
        module = wrapper.get_submodule(path)
        made = kind(f"{rule.name}.{path}", entry, module, rule.scheme, rule.whole_input)
        return [] if isinstance(module, GridModule) else _expand(made)

    found = [_Wrapper(rule.name, entry, wrapper, rule.scheme), *child(type(rule), "base_layer", entry)]
    for name in wrapper.lora_A:
        found += child(type(rule), f"lora_{'B' if column else 'A'}.{name}", entry)
        if not (column and rule.whole_input):  # on a whole input, A and the dropout stay as they are
            found += child(_Outer, f"lora_{'A' if column else 'B'}.{name}")
            if isinstance(wrapper.lora_dropout[name], nn.Dropout):
                found += child(rules.Dropout, f"lora_dropout.{name}", plan.Dropout("outer" if column else "inner"))
        if name in wrapper.lora_magnitude_vector:
            found += child(_Dora, f"lora_magnitude_vector.{name}", plan.Copied("inner" if column else "outer"))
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


class _Dora(rules.Copied):
    """DoRA's magnitude is replicated, and meets the output of its sharded linear."""

    def apply(self, module: nn.Module) -> None:
        if not wrappers_of(module):
            DoraForward(module)


class _WholeDora(rules.Rule):
    """Around a module that is not sharded, PEFT's own DoRA runs. It reads the weights of the wrapper's children."""

    def readers(self) -> list[tuple[nn.Module, nn.Module]]:
        return [(part, self.module) for part in self.module.modules()]
