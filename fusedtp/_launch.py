"""For the examples, and the scripts that were copied from them."""

from fusedtp.tools.launch import add_options, hardware, run

__all__ = ["add_options", "hardware", "run"]
