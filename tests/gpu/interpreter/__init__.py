"""Runs nvcc's PTX on numpy, launched by the kernels' real host code. See docs/testing.md."""

from gpu.interpreter.faults import Fault, Hang, Trap
from gpu.interpreter.gpu import Gpu
from gpu.interpreter.host import Host, HostError
from gpu.interpreter.kernel import Kernel
from gpu.interpreter.tensor_maps import tensor_map
from gpu.interpreter.values import from_bf16, to_bf16

__all__ = ["Fault", "Gpu", "Hang", "Host", "HostError", "Kernel", "Trap", "from_bf16", "tensor_map", "to_bf16"]
