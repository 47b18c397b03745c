"""An Accelerator that counts a whole grid as one process. Trainers use it to count batches, tokens and metrics."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import accelerate
from accelerate.utils import recursively_apply
from torch import Tensor, nn

from fusedtp.hf.compat import PREPARED
from fusedtp.hf.refusal import Refusal
from fusedtp.hf.trainer.batches import SharedLoader
from fusedtp.hf.trainer.replicas import Replicas
from fusedtp.nn.module import GridModule


class GridAccelerator(accelerate.Accelerator):
    def __init__(self, made: accelerate.Accelerator, replicas: Replicas) -> None:
        """Takes over the state of `made`, the Accelerator that a trainer has made for itself."""
        self.__dict__.update(vars(made))
        self.replicas, self.of_ranks = replicas, made

    @property
    def num_processes(self) -> int:
        return self.replicas.count

    @property
    def process_index(self) -> int:
        return self.replicas.index

    def prepare(self, *args: Any, **kwargs: Any) -> Any:
        with _admitted(*filter(_parallelized, args)):
            return super().prepare(*args, **kwargs)

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        if not _parallelized(model):
            if not evaluation_mode:
                raise ValueError(f"Trainer: expected to train a parallelized model, got a dense {type(model).__name__}")
            return super().prepare_model(model, device_placement, evaluation_mode)
        with _admitted(model):
            return super().prepare_model(model, device_placement=False, evaluation_mode=True)  # adds autocast, not DDP

    def prepare_data_loader(self, data_loader: Any, *args: Any, **kwargs: Any) -> SharedLoader:
        return SharedLoader(data_loader, self.replicas, self.dataloader_config)

    def split_between_processes(
        self, inputs: Any, apply_padding: bool = False
    ) -> contextlib.AbstractContextManager[Any]:
        """Gives each grid a part. PartialState's method reads the counts from its `self`, which here counts grids."""
        return accelerate.PartialState.split_between_processes(self, inputs, apply_padding)

    def gather(self, tensor: Any) -> Any:
        return recursively_apply(self.replicas.gather, tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        try:
            recursively_apply(lambda tensor: tensor, input_data, error_on_other_type=True)
        except TypeError:  # it holds more than tensors
            use_gather_object = True
        if not use_gather_object:
            return super().gather_for_metrics(input_data)
        items, state = self.replicas.gather_lists(input_data), self.gradient_state
        return items[: state.remainder] if state.end_of_dataloader and state.remainder > 0 else items

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        def over_grids(own: Tensor) -> Tensor:
            parts = self.replicas.gather(own[None])
            total = parts.amax(0) if reduction == "max" else parts.sum(0)
            return (total / len(parts) if reduction == "mean" else total) * (1 if scale == 1 else scale)

        return recursively_apply(over_grids, tensor, error_on_other_type=True)


@contextlib.contextmanager
def _admitted(*models: nn.Module) -> Iterator[None]:
    """Replaces each model's `Refusal` by its real flag for the length of the block, so that it can be prepared."""
    for model in models:
        mark = getattr(model, PREPARED, False)
        setattr(model, PREPARED, mark.prepared if isinstance(mark, Refusal) else mark)
    try:
        yield
    finally:
        for model in models:
            mark = getattr(model, PREPARED, False)
            setattr(model, PREPARED, mark if isinstance(mark, Refusal) else Refusal(mark))


def _parallelized(model: Any) -> bool:
    return isinstance(model, nn.Module) and any(isinstance(module, GridModule) for module in model.modules())
