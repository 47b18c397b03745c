"""Changes attributes of a block, or of its children, for the length of each of its calls."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from torch import nn

from fusedtp._core.sharding import Span
from fusedtp._core.wrappers import Wrapper, replaced
from fusedtp.derive.shares import own_part


class OwnParts(Wrapper):
    """Shows a block this rank's part of some buffers and integers. Between calls they are whole, because other code
    saves those buffers, and initializes whole parameters from those integers."""

    def __init__(self, module: nn.Module, spans: Mapping[tuple[nn.Module, str], tuple[Span, ...]]) -> None:
        self.parts = [(owner, name, own) for (owner, name), own in spans.items()]
        super().__init__(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for owner, name, own in self.parts:
                stack.enter_context(replaced(owner, name, own_part(owner, getattr(owner, name), own)))
            return self.proceed(args, kwargs)


class Unfused(Wrapper):
    """Runs a block's own code as in evaluation, and its children as they are. In training, Mamba 2 would hand the
    weights of its norm and its row linear to one fused kernel, which would skip the sums over the ranks. In evaluation
    it calls the same library's kernels for the convolution and the scan, and then those two children."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with replaced(self.module, "training", False):
            return self.proceed(args, kwargs)
