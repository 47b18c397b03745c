"""This package holds all code that depends on Transformers, Accelerate, PEFT or TRL. Only `__all__` is public."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fusedtp._core import libraries

if TYPE_CHECKING:
    from fusedtp.hf.trainer.mixin import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin"]

libraries.TRANSPOSED_LINEARS.append(("transformers.pytorch_utils", "Conv1D"))
libraries.ADAPTED_CHILDREN.append("base_layer")
libraries.SHARD_SAFE_HOOKS.extend(["peft.", "accelerate.hooks"])
libraries.RECORDING_HOOKS.append("transformers.utils.output_capturing")


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from fusedtp.hf.trainer import mixin  # imports Transformers, which `import fusedtp` should not

    return getattr(mixin, name)
