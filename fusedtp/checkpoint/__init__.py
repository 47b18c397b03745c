"""Getting a model's state in and out: as plain tensors, as a sharded checkpoint, and as safetensors."""

from fusedtp.checkpoint.export import finish_export

__all__ = ["finish_export"]
