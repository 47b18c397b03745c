"""Runs Transformers' conversions of a file's tensors, such as the stacking of experts, without reading the tensors."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading as stock
from transformers.conversion_mapping import get_model_conversion_mapping

from fusedtp import _compat
from fusedtp.checkpoint.stored_tensors import StoredTensor, block_of

# These operations only cut, join and transpose, which a StoredTensor does without reading.
_MOVES = ("Chunk", "Split", "Concatenate", "MergeModulelist", "Transpose")


class _Deferred(stock.WeightConverter):
    """A conversion with any other operation, such as dequantizing. It runs on the meta device now, for its results'
    shapes. When a block of a result is read, it runs on whole tensors, and only that block is kept."""

    __slots__ = ()

    def convert(self, layer_name: str, **options: Any) -> dict[str, Tensor]:
        sources = self.materialize_tensors()

        def run(prepare: Any, **changes: Any) -> dict[str, Tensor]:
            converter = copy.deepcopy(self)
            converter.collected_tensors.update(_compat.map_tensors(prepare, sources))
            results = stock.WeightConverter.convert(converter, layer_name, **options | changes)
            return {key: value[0] if isinstance(value, list) else value for key, value in results.items()}

        def stored(key: str, like: Tensor) -> StoredTensor:
            @torch.no_grad()
            def read(out: Tensor, starts: list[int]) -> None:
                out.copy_(block_of(run(StoredTensor.whole, loading_info=None)[key], starts, out.shape))

            return StoredTensor(like.shape, like.dtype, read)

        return {key: stored(key, like) for key, like in run(lambda tensor: tensor.to("meta")).items()}


@contextlib.contextmanager
def without_reading(steps: Iterable[Any]) -> Iterator[None]:
    """Within the block, Transformers' conversion `steps` turn StoredTensors into StoredTensors. The model keeps the
    steps, to reverse them when it is saved, so they get their class back."""
    converters = [step for step in steps if type(step) is stock.WeightConverter]
    for step in converters:
        if any(type(operation).__name__ not in _MOVES for operation in step.operations):
            step.__class__ = _Deferred
    try:
        yield
    finally:
        for step in converters:
            step.__class__ = stock.WeightConverter


def converted(stored: Mapping[str, Tensor], model: Any, state: Mapping[str, Any]) -> dict[str, Tensor]:
    """Renames and converts a file's tensors for a model that exists already, and has the state dict `state`."""
    steps = get_model_conversion_mapping(model)
    renamings, converters = (
        [s for s in steps if isinstance(s, stock.WeightRenaming) == kind] for kind in (True, False)
    )
    by_pattern = {pattern: step for step in converters for pattern in step.source_patterns}
    tensors: dict[str, Any] = {}
    collecting: dict[str, Any] = {}
    for key in sorted(stored, key=stock.dot_natural_key):  # experts are stacked in this order
        name, pattern = stock.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if pattern is None or name not in state:
            tensors[key if key in state else name] = stored[key]
        else:
            collecting[name] = collecting.get(name) or copy.deepcopy(by_pattern[pattern])
            collecting[name].add_tensor(name, key, pattern, stored[key])
    with without_reading(collecting.values()):
        for name, step in collecting.items():
            try:
                tensors |= step.convert(name, model=model, config=model.config)
            except RuntimeError as error:
                raise ValueError(f"load: expected all parts of {name}, with shapes that fit: {error}") from None
    return {key: value[0] if isinstance(value, list) else value for key, value in tensors.items()}
