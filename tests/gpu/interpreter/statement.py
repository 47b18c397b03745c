"""One PTX statement, and the functions by which its step reads and writes the operands."""

import re

import numpy as np

from gpu.interpreter.memory import RANK_SHIFT
from gpu.interpreter.values import TYPE, U64, decoder, encoder

SYNTAX = re.compile(r"(?:@(!?)(\S+) )?([\w.:]+) ?(.*)")
SPECIAL = re.compile(r"%(n?tid|n?ctaid|laneid|warpid|smid|n?cluster|is_explicit_cluster)")


def split(text):
    """Splits the text at the commas that are outside all brackets."""
    parts, depth = [], 0
    for piece in text.split(",") if text else ():
        if depth:
            parts[-1] += "," + piece
        else:
            parts.append(piece)
        depth += sum(map(piece.count, "{[(")) - sum(map(piece.count, "}])"))
    return [part.strip() for part in parts]


def elements(operand):
    """The elements of a vector operand such as {a, b}, or a list with the one scalar operand."""
    return split(operand[1:-1]) if operand.startswith("{") else [operand]


def _constant(value):
    lanes = np.full(32, value % 2**64, U64)
    return lambda warp: lanes


class Statement:
    def __init__(self, kernel, scope, text):
        self.kernel, self.scope, self.text = kernel, scope, text
        negated, guard, name, operands = SYNTAX.match(text).groups()
        self.guard = (self.register(guard), bool(negated)) if guard else None
        self.opcode, *self.modifiers = name.split(".")
        self.operands = split(operands)
        self.types = list(filter(TYPE.fullmatch, self.modifiers))
        self.type = self.types[-1] if self.types else None

    def has(self, *modifiers):
        """The first of `modifiers` that the statement has, or None."""
        return next((modifier for modifier in modifiers if modifier in self.modifiers), None)

    def require(self, condition):
        if not condition:
            raise NotImplementedError(self.text)

    def register(self, name):
        return self.kernel.register(self.scope, name)

    def _literal(self, operand):
        if re.fullmatch(r"0[fd][0-9A-Fa-f]{8,}", operand):
            return int(operand[2:], 16)
        if re.match(r"-?\d", operand):
            return int(operand.rstrip("U"), 0)
        return self.kernel.parameters.offsets.get(operand, self.kernel.local.offsets.get(operand))

    def reader(self, operand):
        """Returns a function of a warp that gives the operand's bits in each lane."""
        kernel = self.kernel
        if operand.startswith("!"):
            read = self.reader(operand[1:])
            return lambda warp: read(warp) ^ U64(1)
        if (value := self._literal(operand)) is not None:
            return _constant(value)
        if (offset := kernel.shared.offsets.get(operand)) is not None:
            return lambda warp: np.full(32, offset | warp.block.rank << RANK_SHIFT, U64)
        if operand in kernel.globals:
            return lambda warp: np.full(32, warp.gpu.variable(operand, kernel.globals[operand]), U64)
        if operand == "WARP_SZ":
            return _constant(32)
        if operand == "%globaltimer":
            return lambda warp: np.full(32, warp.gpu.now, U64)
        if SPECIAL.match(operand):
            return lambda warp: np.full(32, warp.special[operand], U64)
        self.require(not re.match(r"%(clock|lanemask|globaltimer|envreg|gridid|nsmid|nwarpid|\w+_smem_size)", operand))
        index = self.register(operand)
        return lambda warp: warp.registers[index]

    def numbers(self, operand, kind):
        """Returns a function of a warp that gives the operand's value in each lane."""
        read, decode = self.reader(operand), decoder(kind)
        if self._literal(operand) is None:
            return lambda warp: decode(read(warp))
        value = decode(read(None))
        return lambda warp: value

    def writer(self, operand):
        """Returns a function of (warp, lanes, bits) that writes the bits to the operand."""
        index = self.register(operand)
        return lambda warp, lanes, words: np.copyto(warp.registers[index], words, where=lanes)

    def address(self, operand):
        """Returns a function of a warp that gives each lane's address, for an operand `[base+offset]`."""
        base, _, offset = operand[1:-1].partition("+")
        read = self.reader(base.strip())
        if not offset:
            return read
        offset = np.array(int(offset, 0) % 2**64, U64)
        return lambda warp: read(warp) + offset

    def computes(self, function, inputs=None, output=None):
        """The step `first operand = function(the others)`. All have the statement's type unless others are given."""
        reads = [self.numbers(operand, kind) for operand, kind in zip(self.operands[1:], inputs or [self.type] * 4)]
        index, encode = self.register(self.operands[0]), encoder(output or self.type)

        def step(warp, lanes):
            np.copyto(warp.registers[index], encode(function(*[read(warp) for read in reads])), where=lanes)

        return step
