"""Each module has a table of opcodes, with the function that turns such a statement into a step (see threads.py)."""

from gpu.interpreter.instructions import access, arithmetic, barriers, bulk_copies, control, tensor_cores

MODULES = access, arithmetic, barriers, bulk_copies, control, tensor_cores
OPCODES = {opcode: function for module in MODULES for opcode, function in module.OPCODES.items()}


def translate(statement):
    """Returns the statement's predicate and its step. An unknown instruction raises only if a thread reaches it."""

    def unknown(warp, lanes):
        raise NotImplementedError(f"tests/gpu/interpreter does not know: {statement.text}")

    try:
        statement.require(statement.opcode in OPCODES)
        return statement.guard, OPCODES[statement.opcode](statement)
    except NotImplementedError:
        return statement.guard, unknown
