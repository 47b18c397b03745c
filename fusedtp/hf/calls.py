"""Checks the calls of a Transformers model, and gathers what it records between its layers: hidden states and routers'
logits."""

from __future__ import annotations

import functools
import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fusedtp._core.headers import agree
from fusedtp._core.schemes import Scheme
from fusedtp.convert.passes import CallRules
from fusedtp.derive.search import Findings
from fusedtp.hf import compat, flash, hints, side_inputs
from fusedtp.nn.linear import RowLinear


def _asks_for(base: nn.Module, arguments: dict[str, Any], key: str) -> bool:
    wanted = arguments.get(f"output_{key}")
    return bool(getattr(getattr(base, "config", None), f"output_{key}", None) if wanted is None else wanted)


def _unseen_arguments(base: nn.Module, arguments: dict[str, Any]) -> list[str]:
    """Names the arguments of this call that no trial supplies: those that the model's forward names, and features or
    masks that its `**kwargs` pass to a layer that names them."""
    found = [name for name in hints.unseen_inputs(type(base).forward) if arguments.get(name) is not None]
    for name, x in arguments.items():
        is_features = isinstance(x, Tensor) and x.dim() > 1 and (x.is_floating_point() or x.dtype == torch.bool)
        if is_features and name not in found and not hints.SUPPLIED.fullmatch(name):
            layers = [module for module in base.modules() if isinstance(module, compat.decoder_layer())]
            found += [name] if any(name in hints.unseen_inputs(type(layer).forward) for layer in layers) else []
    return found


class TransformersCalls(CallRules):
    def __init__(self, findings: Findings) -> None:
        self.recordable, self.tried = findings.outputs, findings.tried

    def check(self, op: str, base: nn.Module, arguments: dict[str, Any]) -> None:
        """Refuses a call that the plan would get wrong. It reads no values, so it does not wait for the device."""
        for key in ("hidden_states", "attentions"):
            if key not in self.recordable.get(base, ()) and _asks_for(base, arguments, key):
                raise ValueError(f"{op}: expected output_{key}=False: inside this model, each rank has only a part")
        if torch.compiler.is_compiling():
            return
        untried = [name for name in _unseen_arguments(base, arguments) if name not in self.tried.get(base, ())]
        learned = getattr(arguments.get("attention_mask"), "requires_grad", False) and torch.is_grad_enabled()
        if not (untried or learned or compat.uses_flash(base)):
            return
        if (scheme := next((each.scheme for each in base.modules() if isinstance(each, RowLinear)), None)) is None:
            return
        if compat.uses_flash(base):
            flash.check_call(op, scheme, arguments)
        if learned and scheme.trusted:
            raise ValueError(
                f"{op}: expected an attention_mask with no gradient: a rank would have that of its heads alone"
            )
        if untried and scheme.trusted and scheme.outer.axes:
            raise ValueError(
                f"{op}: expected {untried[0]} to be None on this grid, since the plan's trial could not supply it. Use "
                "Grid('1d', sequence_parallel=False)."
            )

    def records_layers(self, base: nn.Module, arguments: dict[str, Any]) -> bool:
        return _asks_for(base, arguments, "hidden_states")

    def own_inputs(self, scheme: Scheme, arguments: dict[str, Any]) -> dict[str, Any]:
        def tokens(length: int) -> slice:
            start, count = scheme.comm.span(scheme.outer.sequence, length)
            return slice(start, start + count)

        def summed(x: Tensor) -> Tensor:
            return scheme.comm.replicated([x], scheme.outer.axes)[0]

        return side_inputs.own_inputs(arguments, tokens, summed) if scheme.trusted else {}

    def gather_records(self, scheme: Scheme, op: str, base: nn.Module, output: Any) -> Any:
        if not (recordable := self.recordable.get(base)):
            return output
        if isinstance(output, tuple):  # the hidden states are its only plain tuple
            return tuple([_all(scheme, op, each, output[0]) if type(each) is tuple else each for each in output])
        for key in [key for key in output if key in recordable and output[key]]:
            output[key] = _all(scheme, op, output[key], output[0])
        return output


def _all(scheme: Scheme, op: str, tensors: tuple[Any, ...], last: Tensor) -> tuple[Any, ...]:
    """Gathers those of `tensors` that are shards. `last` is the whole last hidden state. Tensors from outside the
    split, and from modules with hooks, are whole already."""

    def looks_whole(x: Tensor) -> bool:
        tokens = len(x) == last.shape[:2].numel() if x.dim() == 2 else x.shape[:2] == last.shape[:2]
        return tokens and (not scheme.outer.features or x.shape[-1] == last.shape[-1])

    own = [int(each is None or looks_whole(each)) for each in tensors]
    whole = map(all, zip(*agree(scheme.comm.group, op, lambda: ({}, own)), strict=True))
    return tuple([x if is_whole else _whole(scheme, op, x, last) for x, is_whole in zip(tensors, whole, strict=True)])


def _whole(scheme: Scheme, op: str, part: Tensor, last: Tensor) -> Tensor:
    (batch, length), flat = last.shape[:2], part.dim() == 2
    samples = scheme.comm.extent(scheme.outer.batch, scheme.padded(batch))
    tokens = scheme.comm.extent(scheme.outer.sequence, length)
    whole = scheme.outer.gather(part.unflatten(0, (samples, tokens)) if flat else part)[:batch]
    if whole.shape[1] != length:
        raise ValueError(f"{op}: expected a recorded output of {length} tokens, got {whole.shape[1]}")
    whole = whole.flatten(0, 1) if flat else whole
    return as_copy(whole) if whole.requires_grad else whole


def as_copy(whole: Tensor) -> Tensor:
    """Makes a gathered copy refuse `retain_grad` and `register_hook`, since the model's gradient bypasses it."""
    vars(whole).update(retain_grad=_refuse_gradient, register_hook=_TorchsOwnHooks(whole))
    return whole


class _TorchsOwnHooks:
    """Takes the place of a gathered copy's `register_hook`, and allows only torch's own hooks. `fully_shard` and
    torch's trackers hook every output of a module, but only to learn when backward begins."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Any = weakref.ref(tensor)

    def __call__(self, hook: Any) -> Any:
        if not str(getattr(hook, "__module__", "")).startswith("torch."):
            _refuse_gradient()
        return Tensor.register_hook(self.tensor(), hook)

    def __reduce__(self) -> Any:
        """A tensor's attributes are pickled with it, and a weak reference cannot be."""
        return functools.partial, (_refuse_gradient,)


def _refuse_gradient(*arguments: Any) -> NoReturn:
    raise RuntimeError(
        "retain_grad and register_hook: expected a tensor that the model goes on to use, got a gathered copy of a "
        "recorded output, which the rest of the model's gradient does not pass through."
    )
