"""Puts together what a Transformers model has recorded between its layers: hidden states and routers' logits."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fusedtp._core.schemes import Scheme
from fusedtp.convert.hooks import Hook
from fusedtp.grid import Layout


class GatherRecorded(Hook):
    """`outputs` tells for each key whether its first tensor is whole already."""

    def __init__(self, scheme: Scheme, module: nn.Module, outputs: Mapping[str, bool]) -> None:
        self.scheme, self.outputs = scheme, outputs
        module.register_forward_hook(self, prepend=True)

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        if isinstance(output, tuple):  # nothing comes before the hidden states that could be taken for them
            return tuple([self._all(module, each, output[0]) if type(each) is tuple else each for each in output])
        for key in self.outputs:
            if output.get(key):
                output[key] = self._all(module, output[key], output[0])
        return output

    def _all(self, module: nn.Module, tensors: tuple[Any, ...], last: Tensor) -> tuple[Any, ...]:
        skips = self.outputs.get("hidden_states") and getattr(tensors[0] if tensors else None, "ndim", 0) > 2
        return tuple(
            [
                each if each is None or each is last or (skips and not index) else self._whole(module, each, last)
                for index, each in enumerate(tensors)
            ]
        )

    def _whole(self, module: nn.Module, part: Tensor, last: Tensor) -> Tensor:
        scheme, (batch, length), flat = self.scheme, last.shape[:2], part.dim() == 2
        own = [
            scheme.comm.extent(*each)
            for each in ((scheme.outer.batch, scheme.padded(batch)), (scheme.outer.sequence, length))
        ]
        whole = Layout(scheme.outer).gather(part.unflatten(0, own) if flat else part)[:batch]
        if whole.shape[1] != length:
            raise ValueError(
                f"{type(module).__name__}: expected a recorded output of {length} tokens, got {whole.shape[1]}"
            )
        return whole.flatten(0, 1) if flat else whole
