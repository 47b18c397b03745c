"""Stops a stock Trainer or Accelerator from preparing a parallelized model. They would give each rank of a grid a
different batch."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn

from torch import nn

from fusedtp.hf import compat


@dataclass(frozen=True)
class Refusal:
    """Replaces the flag by which Accelerate marks a model as prepared, and raises when Accelerate tests that flag."""

    prepared: bool = False  # the flag's real value

    def __bool__(self) -> NoReturn:
        raise ValueError(
            "Accelerator.prepare: expected a dense model, got one from fusedtp.parallelize, whose ranks all need the "
            "same batch. Use fusedtp.hf.Trainer, or put fusedtp.hf.TrainerMixin first among your trainer's bases: "
            "class MyTrainer(fusedtp.hf.TrainerMixin, trl.SFTTrainer). A loop of your own needs no prepare()."
        )


@contextlib.contextmanager
def admitted(*models: nn.Module) -> Iterator[None]:
    """Puts the real flag back for the length of the block, so that our own accelerator can prepare the models."""
    for model in models:
        mark = getattr(model, compat.PREPARED, False)
        setattr(model, compat.PREPARED, mark.prepared if isinstance(mark, Refusal) else mark)
    try:
        yield
    finally:
        for model in models:
            mark = getattr(model, compat.PREPARED, False)
            setattr(model, compat.PREPARED, mark if isinstance(mark, Refusal) else Refusal(mark))
