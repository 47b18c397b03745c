"""Writes and reads the stored state of any `nn.Module`: sharded checkpoints, and folders of safetensors."""

from fusedtp.checkpoint.export import finish_export

__all__ = ["finish_export"]
