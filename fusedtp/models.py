"""`parallelize`."""

from fusedtp.convert.parallelize import parallelize

__all__ = ["parallelize"]
