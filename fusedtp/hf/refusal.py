"""Which trainers take a parallelized model, and the error with which a stock trainer or Accelerator refuses one."""

from __future__ import annotations

import sys
import traceback
from dataclasses import dataclass
from typing import Any, NoReturn

# The trainers of TRL that TrainerMixin serves.
OF_TRL = (
    "SFTTrainer",
    "DPOTrainer",
    "KTOTrainer",
    "RewardTrainer",
    "GRPOTrainer",
    "RLOOTrainer",
    "DistillationTrainer",
)


def of_trl(trainer: Any) -> list[str]:
    """Returns the names of TRL's public trainer classes among the bases of `trainer`, the nearest first."""
    kinds = [kind for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")]
    return [kind.__name__ for kind in kinds if not kind.__name__.startswith("_")]


def unsupported(trainer: Any) -> str | None:
    """Returns a sentence that says why `trainer` cannot train a parallelized model, or None if it can."""
    others = [name for name in of_trl(trainer) if name not in OF_TRL]
    if not others:
        return None
    return (
        f"Of TRL's trainers, fusedtp supports {', '.join(OF_TRL)}, and not {others[0]}, which would take a grid's "
        "ranks for data-parallel ones. For another method, write a loop of your own with fusedtp.token_log_probs."
    )


@dataclass(frozen=True)
class Refusal:
    """Replaces the flag by which Accelerate marks a model as prepared, and raises when Accelerate tests that flag.
    A stock Trainer or Accelerator would give each rank of a grid a different batch."""

    prepared: bool = False  # the flag's real value

    def __bool__(self) -> NoReturn:
        raise ValueError(
            "Accelerator.prepare: expected a dense model, got one from fusedtp.parallelize, whose ranks all need the "
            f"same batch. {_advice(_calling_trainer())}"
        )


def _calling_trainer() -> Any:
    """The trainer whose method is running in this thread, or None. Accelerate does not say who has called it."""
    stock = getattr(sys.modules.get("transformers.trainer"), "Trainer", ())
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next((caller for caller in callers if isinstance(caller, stock)), None)


def _advice(trainer: Any) -> str:
    if trainer is None:
        return "A loop of your own needs no prepare()."
    return unsupported(trainer) or (
        "Put fusedtp.hf.TrainerMixin first among your trainer's bases: "
        f"class MyTrainer(fusedtp.hf.TrainerMixin, {type(trainer).__name__})."
    )
