"""Tells whole logits from shards by where they come from, since neither their shape nor their values prove it.

An operation that returns a whole tensor records the size of its last dimension (its width) twice: on its storage, which
its views share, and on its node in the autograd graph.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fusedtp._core import partial

if TYPE_CHECKING:
    from fusedtp._core.layout import Layout

_WIDTH = "fusedtp_whole_width"
# The autograd nodes that the searches below look through. If an operand of such an operator has all the classes, so
# has a result of the same width.
_KEEPING = frozenset(
    "View UnsafeView ReshapeAlias Alias Slice Select Squeeze Unsqueeze Transpose Permute Index IndexSelect "  # noqa: SIM905
    "Split SplitWithSizes Unbind Clone ToCopy Add Sub Mul Div Neg Tanh Clamp MaskedFill Where LogSoftmax".split()
)


def note_whole(y: Tensor) -> Tensor:
    if not torch.compiler.is_compiling() and type(y) is Tensor and y.dim():
        setattr(y.untyped_storage(), _WIDTH, y.shape[-1])
        if y.grad_fn is not None:
            y.grad_fn.metadata[_WIDTH] = y.shape[-1]  # type: ignore[index]
    return y


def is_whole(x: Tensor) -> bool:
    """Whether `x` comes from a whole result and is as wide. A narrower slice may be a shard that the user has cut."""
    if getattr(x.untyped_storage(), _WIDTH, None) == x.shape[-1]:
        return True
    pending: list[Any] = [x.grad_fn]
    seen = {None}
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if _WIDTH in node.metadata:
            if node.metadata[_WIDTH] == x.shape[-1]:
                return True
        elif node.name().split("Backward")[0] in _KEEPING:
            pending += [parent for parent, _ in node.next_functions]
    return False


def is_shard(x: Tensor, layout: Layout) -> bool:
    """Whether `x` comes from a result of ours in `layout`, by way of the first operands of `_KEEPING` operators."""
    node: Any = x.grad_fn
    while node is not None and partial.LABEL not in node.metadata and node.name().split("Backward")[0] in _KEEPING:
        node = node.next_functions[0][0]
    return node is not None and node.metadata.get(partial.LABEL, ())[:2] == (layout.comm, layout.axes)


def refuse_whole(op: str, logits: Tensor, inner: Layout) -> None:
    if torch.compiler.is_compiling() or not inner.features or type(logits) is not Tensor:
        return
    if logits.shape[-1] > 1 and is_whole(logits):  # whole logits of one class are also the first rank's shard
        raise ValueError(
            f"{op}: expected logits in {inner} or DTensor logits, got whole ones of shape {list(logits.shape)}. Use "
            "torch's own loss on them, or keep them split with gather_logits='dtensor' or a VocabClassifier."
        )
