"""Transformers' flash attention looks at more than its queries, keys and values: at the attention module's linears,
and at how many samples there are. This file makes it conclude on a rank what it would in the dense model."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from fusedtp._core.libraries import adapted
from fusedtp._core.schemes import Scheme
from fusedtp._core.wrappers import GridWrapper, Wrapper
from fusedtp.hf import compat
from fusedtp.nn.linear import ColumnLinear, RowLinear


def adapt(model: nn.Module, scheme: Scheme) -> None:
    for module in model.modules():
        children = [adapted(child) for child in module.children()]
        is_split_attention = hasattr(module, "config") and any(isinstance(child, RowLinear) for child in children)
        # A second `parallelize` finds it done.
        if is_split_attention and hasattr(module, "is_causal") and "modules" not in vars(module):
            _Modules(module, "modules")
            if scheme.inner.batch:
                _UnpackedRows(scheme, module)


class _Modules(Wrapper):
    """Takes the place of an attention's `modules()`. Transformers casts float32 queries to the dtype of the first
    `nn.Linear` that this yields. So while flash attention is on, each linear of ours is preceded by an empty
    `nn.Linear` with its dtype."""

    def __call__(self, *args: Any, **kwargs: Any) -> Iterator[nn.Module]:
        for module in self.proceed(args, kwargs):
            if isinstance(module, ColumnLinear | RowLinear) and compat.uses_flash(self.module):
                yield nn.Linear(1, 1, bias=False, device="meta", dtype=module.weight.dtype)
            yield module


def _one_sample_each(scheme: Scheme, batch: int) -> bool:
    return 1 < batch <= scheme.comm.topology.size(*scheme.inner.batch)


class _UnpackedRows(GridWrapper):
    """Hides `position_ids` from a rank that has one sample of a larger batch. Flash attention reads positions that
    start again as packed sequences, but only in a batch of one, so the dense model would ignore them here."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if compat.uses_flash(self.module):
            given = self.arguments.named((args, kwargs))
            positions, masked = given.get("position_ids"), given.get("attention_mask") is not None
            batch, length = (1, 1) if positions is None or masked else positions.shape[-2:]
            if length > 1 and _one_sample_each(self.scheme, batch):
                if "position_ids" in self.arguments.names:  # its own code may need them
                    raise ValueError(
                        f"{self.op}: with flash attention and position_ids, expected one sample, or "
                        f"more than one for each rank, got {batch}. Use attn_implementation='sdpa' or Grid('1d')."
                    )
                del kwargs["position_ids"]
        return self.proceed(args, kwargs)


def check_call(op: str, scheme: Scheme, arguments: dict[str, Any]) -> None:
    """Refuses packed sequences that cannot be cut to a rank's samples without reading them."""
    tokens, positions = arguments.get("input_ids"), arguments.get("position_ids")
    tokens = arguments.get("inputs_embeds") if tokens is None else tokens
    if not (scheme.inner.batch and isinstance(tokens, Tensor) and len(tokens) > 1):
        return
    if arguments.get("cu_seq_lens_q") is not None:
        raise ValueError(
            f"{op}: on a grid that splits the batch, expected cu_seq_lens_q with one packed row, got {len(tokens)} "
            "rows. Join them into one, or use Grid('1d')."
        )
    shared = isinstance(positions, Tensor) and positions.shape[-2:-1] != (len(tokens),) and positions.shape[-1] > 1
    if shared and _one_sample_each(scheme, len(tokens)):
        raise ValueError(
            f"{op}: with flash attention on a grid that splits the batch, expected position_ids with a row for each "
            f"of the {len(tokens)} samples, got one for all. Expand them."
        )
