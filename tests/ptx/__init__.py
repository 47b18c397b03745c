"""Runs nvcc's PTX on numpy, launched by the kernels' real host code. See docs/testing.md."""

from ptx.faults import Fault, Hang, Trap
from ptx.gpu import Gpu
from ptx.host import Host, HostError
from ptx.kernel import Kernel
from ptx.tensor_maps import tensor_map
from ptx.values import from_bf16, to_bf16

__all__ = ["Fault", "Gpu", "Hang", "Host", "HostError", "Kernel", "Trap", "from_bf16", "tensor_map", "to_bf16"]
