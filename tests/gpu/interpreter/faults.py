"""What a kernel can do wrong. An instruction that the interpreter does not know raises NotImplementedError instead."""


class Fault(Exception):
    """The kernel broke a rule of the ISA."""


class Trap(Fault):
    """It executed `trap`."""


class Hang(Fault):
    """All its warps wait, and nothing is on its way."""
