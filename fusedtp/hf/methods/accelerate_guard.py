"""Stops a stock Trainer or Accelerator, which would give each rank of a grid another batch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn

from torch import nn

from fusedtp.hf import compat


@dataclass(frozen=True)
class _Refusal:
    """Stands where Accelerate notes that it has prepared a model, and raises when that is asked."""

    prepared: bool = False

    def __bool__(self) -> NoReturn:
        raise ValueError(
            "Accelerator.prepare: expected a dense model, got one from fusedtp.parallelize, whose ranks all need the "
            "same batch. Use fusedtp.hf.Trainer, or put fusedtp.hf.TrainerMixin first among your trainer's bases: "
            "class MyTrainer(fusedtp.hf.TrainerMixin, trl.SFTTrainer). A loop of your own needs no prepare()."
        )


def adapt(model: nn.Module) -> None:
    for module in model.modules():
        if module is model or isinstance(module, compat.pretrained_model()):
            compat.set_prepared_mark(module, _Refusal())


@contextlib.contextmanager
def admitted(*models: nn.Module) -> Iterator[None]:
    """Lets our own accelerator prepare them."""
    for model in models:
        mark = compat.prepared_mark(model)
        compat.set_prepared_mark(model, mark.prepared if isinstance(mark, _Refusal) else mark)
    try:
        yield
    finally:
        for model in models:
            mark = compat.prepared_mark(model)
            compat.set_prepared_mark(model, mark if isinstance(mark, _Refusal) else _Refusal(mark))
