"""What a kernel can do wrong. An instruction that the interpreter does not know raises NotImplementedError instead."""


class Fault(Exception):
    """The kernel broke a rule of the ISA."""


class Trap(Fault):
    """The kernel executed `trap`."""


class Hang(Fault):
    """All the kernel's warps wait, and no transfer is in flight that could wake one."""
