"""Checks the calls of a Transformers model, and gathers what it records between its layers: hidden states and routers'
logits."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Container
from typing import Any, NoReturn

from torch import Tensor, nn

from fusedtp._core.headers import agree
from fusedtp._core.schemes import Scheme
from fusedtp.convert.passes import CallRules
from fusedtp.hf import families


class TransformersCalls(CallRules):
    """`recordable` has the outputs, such as "hidden_states", that can be gathered."""

    def __init__(self, recordable: Container[str]) -> None:
        self.recordable = recordable

    def check(self, op: str, base: nn.Module, arguments: dict[str, Any]) -> None:
        families.check_call(op, base, arguments, self.recordable)

    def records_layers(self, base: nn.Module, arguments: dict[str, Any]) -> bool:
        return families.asks_for(base, arguments, "hidden_states")

    def gather_records(self, scheme: Scheme, op: str, output: Any) -> Any:
        if not self.recordable:
            return output
        if isinstance(output, tuple):  # the hidden states are its only plain tuple
            return tuple([_all(scheme, op, each, output[0]) if type(each) is tuple else each for each in output])
        for key in [key for key in output if key in self.recordable and output[key]]:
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
    if whole.requires_grad:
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
