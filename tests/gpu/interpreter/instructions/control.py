"""Branches, printf, and what the lanes of a warp tell each other."""

import itertools
import re

import numpy as np

from gpu.interpreter.faults import Fault, Trap
from gpu.interpreter.memory import read_bytes
from gpu.interpreter.statement import split
from gpu.interpreter.threads import EXIT, YIELD, Branch, Collective
from gpu.interpreter.values import I64, LANES, U64

CONVERSION = re.compile(r"%([-+ #0-9.]*)(l*|z)([diuxXcsfeg%])")


def trap(statement):
    def step(warp, lanes):
        raise Trap(warp.gpu.printed or "trap")

    return step


def _string(warp, lane, address):
    characters = (read_bytes(warp, lane, at, 1)[0] for at in itertools.count(address))
    return bytes(itertools.takewhile(bool, characters)).decode()


def _formatted(warp, lane, template, address):
    """`address` is that of the arguments, each aligned to its size."""

    def convert(found):
        nonlocal address
        flags, long, letter = found.groups()
        if letter == "%":
            return "%"
        size = 8 if long or letter in "sfeg" else 4
        kind = "f" if letter in "feg" else "i" if letter in "di" else "u"
        address += -address % size
        value = read_bytes(warp, lane, address, size).view(f"{kind}{size}").item()
        address += size
        return f"%{flags}{letter}" % (_string(warp, lane, value) if letter == "s" else value)

    return CONVERSION.sub(convert, _string(warp, lane, template))


def call(statement):
    statement.require(statement.operands[1:2] == ["vprintf"])
    template, arguments = map(statement.reader, split(statement.operands[2][1:-1]))

    def step(warp, lanes):
        for lane in lanes.nonzero()[0]:
            warp.gpu.printed += _formatted(warp, lane, int(template(warp)[lane]), int(arguments(warp)[lane]))

    return step


def shuffle(statement):
    mode = statement.has("idx", "bfly", "up", "down")
    writes = list(map(statement.writer, statement.operands[0].split("|")))
    value, selector, bounds, members = map(statement.reader, statement.operands[1:])

    def step(warp, lanes):
        offset, packed = selector(warp).view(I64) & 31, bounds(warp).view(I64)
        segment = packed >> 8 & 31
        first = LANES & segment
        limit = first | packed & 31 & ~segment
        if mode == "idx":
            source = first | offset & ~segment
        else:
            source = LANES ^ offset if mode == "bfly" else LANES + offset if mode == "down" else LANES - offset
        valid = source >= limit if mode == "up" else source <= limit
        source = np.where(valid, source, LANES)
        if np.count_nonzero(lanes & ~lanes[source]):
            raise Fault("a shuffle reads a lane that takes no part")
        for write, words in zip(writes, (value(warp)[source], valid)):
            write(warp, lanes, words)

    return Collective(step, members)


def vote(statement):
    mode = statement.has("all", "any", "uni", "ballot")
    write, (predicate, members) = statement.writer(statement.operands[0]), map(statement.reader, statement.operands[1:])
    weights = U64(1) << LANES.astype(U64)

    def step(warp, lanes):
        voters = members(warp) & weights[lanes].sum()
        ayes = voters & weights[predicate(warp) != 0].sum()
        results = {"ballot": ayes, "any": ayes != 0, "all": ayes == voters, "uni": (ayes == 0) | (ayes == voters)}
        write(warp, lanes, results[mode])

    return Collective(step, members)


def elect(statement):
    """The lowest lane. The ISA allows any, but CUTLASS relies on that one."""
    write_leader, write_elected = map(statement.writer, statement.operands[0].split("|"))

    def step(warp, lanes):
        leader = lanes.argmax()
        write_leader(warp, lanes, U64(leader))
        write_elected(warp, lanes, leader == LANES)

    return Collective(step, statement.reader(statement.operands[1]))


OPCODES = {
    "bra": lambda statement: Branch(statement.kernel.label(statement.scope, statement.operands[0])),
    **dict.fromkeys(("ret", "exit"), lambda statement: EXIT),
    **dict.fromkeys(("prefetch", "griddepcontrol"), lambda statement: lambda warp, lanes: None),
    "nanosleep": lambda statement: lambda warp, lanes: YIELD,
    "trap": trap,
    "call": call,
    "shfl": shuffle,
    "vote": vote,
    "elect": elect,
}
