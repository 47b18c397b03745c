"""Saving and loading."""

from fusedtp.checkpoint.full import full_state_dict, load_full_state_dict
from fusedtp.checkpoint.sharded import load, save

__all__ = ["full_state_dict", "load", "load_full_state_dict", "save"]
