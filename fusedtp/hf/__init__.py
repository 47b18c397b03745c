"""All that knows Transformers, Accelerate, PEFT or TRL. Only the names in `__all__` are public."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fusedtp.hf.trainer.mixin import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fusedtp.hf.trainer import mixin  # imports Transformers, which `import fusedtp` should not

    return getattr(mixin, name)
