"""Loads, stores, atomics, fences and addresses. Every access takes effect at once, in one order for all threads."""

from typing import NamedTuple

import numpy as np

from gpu.interpreter.instructions import async_access
from gpu.interpreter.memory import GLOBAL, LOCAL, OFFSET_MASK, PARAM, RANK_SHIFT, SHARED, locate, window_of
from gpu.interpreter.statement import elements
from gpu.interpreter.values import I64, U64, bits, decoder, encoder

ATOMICS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "inc": lambda old, limit: np.where(old >= limit, U64(0), old + U64(1)),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - U64(1)),
}


class Write(NamedTuple):
    """What `Gpu.on_write` is told. A vector store is one Write for each element."""

    address: int
    value: int  # the new bits, unsigned
    operation: str  # "st", or as in "atom.inc" and "red.add"
    semantics: str  # "weak", "volatile", "relaxed", "acquire", "release" or "acq_rel"
    scope: str | None  # "cta", "cluster", "gpu" or "sys"
    fenced: bool  # whether this thread has fenced at system scope since its last weak or finished bulk store
    block: int
    thread: int


def _window(statement):
    """The base address of the statement's state space. A generic address already includes its base."""
    spaces = {modifier.partition("::")[0] for modifier in statement.modifiers}
    return SHARED if "shared" in spaces else PARAM if "param" in spaces else LOCAL if "local" in spaces else GLOBAL


class Access:
    """The addressing, semantics and scope of a statement that touches memory."""

    def __init__(self, statement, address, count=1):
        atomic = statement.opcode in ("atom", "red")
        stated = statement.has("volatile", "relaxed", "acquire", "release", "acq_rel")
        self.semantics = stated or ("relaxed" if atomic else "weak")
        self.scope = statement.has("cta", "cluster", "gpu", "sys") or ("gpu" if atomic else None)
        self.operation = f"{statement.opcode}.{statement.has(*ATOMICS)}" if atomic else statement.opcode
        self.word = np.dtype(f"u{bits(statement.type) // 8}")
        self.size, self._window = self.word.itemsize * count, _window(statement)
        self._address, self._remote = statement.address(address), not statement.has("shared", "shared::cta")

    def find(self, warp, lanes):
        """Returns the generic addresses of the lanes with these numbers, and the result of `locate` for them."""
        addresses = self._address(warp)[lanes]
        if self._window:
            addresses = addresses & U64(0xFFFFFFFF) | U64(self._window)
        return addresses, locate(warp, lanes, addresses, self.size, self._remote)

    def loaded(self, warp, lanes, addresses, words):
        if self.semantics in ("acquire", "acq_rel"):
            for address in set(addresses.tolist()):
                same = addresses == address
                warp.acquired.setdefault(address, np.full(32, -1, I64))[lanes[same]] = words[same]

    def store(self, warp, lanes, addresses, memory, indices, words):
        """Writes `words`, of shape [lanes, elements], and tells `Gpu.on_write` of each global store."""
        data, gpu = words.view(np.uint8), warp.gpu
        gpu.progress += memory is not warp.local and bool(np.count_nonzero(memory[indices] != data))
        is_global = window_of(addresses[0]) == GLOBAL
        if is_global and gpu.on_write:
            for lane, address, places, row in zip(lanes.tolist(), addresses.tolist(), indices, words):
                memory[places] = row.view(np.uint8)
                how = self.operation, self.semantics, self.scope, bool(warp.fenced[lane])
                for at, value in enumerate(row.tolist()):
                    where = address + at * self.word.itemsize
                    gpu.on_write(Write(where, value, *how, warp.block.index, 32 * warp.index + lane))
        else:
            memory[indices] = data
        if is_global and self.semantics == "weak":
            warp.fenced[lanes] = False


def _call_argument(statement, address):
    """The register that stands for a call's argument or result, if the address names one."""
    name = address[1:-1].partition("+")[0]
    return statement.has("param") and (statement.scope, name) in statement.kernel.declared and name[0] != "%" and name


def load(statement):
    targets, address = elements(statement.operands[0]), statement.operands[1]
    writes = list(map(statement.writer, targets))
    if name := _call_argument(statement, address):
        read = statement.reader(name)
        return lambda warp, lanes: writes[0](warp, lanes, read(warp))
    access, rows = Access(statement, address, len(targets)), list(map(statement.register, targets))
    widened = np.dtype(f"i{access.word.itemsize}") if statement.type[0] == "s" else access.word

    def step(warp, lanes):
        lanes = lanes.nonzero()[0]
        addresses, places = access.find(warp, lanes)
        for part, memory, indices in places:
            words = memory[indices].view(access.word)
            access.loaded(warp, lanes[part], addresses[part], words[:, 0])
            for row, column in zip(rows, words.view(widened).T):
                warp.registers[row][lanes[part]] = column

    return step


def store(statement):
    if statement.has("async"):
        return async_access.store(statement)
    statement.require(not statement.has("bulk"))
    address, reads = statement.operands[0], list(map(statement.reader, elements(statement.operands[1])))
    if name := _call_argument(statement, address):
        write = statement.writer(name)
        return lambda warp, lanes: write(warp, lanes, reads[0](warp))
    access = Access(statement, address, len(reads))

    def step(warp, lanes):
        lanes = lanes.nonzero()[0]
        words = np.empty((len(lanes), len(reads)), access.word)
        for at, read in enumerate(reads):
            words[:, at] = read(warp)[lanes]
        addresses, places = access.find(warp, lanes)
        for part, memory, indices in places:
            access.store(warp, lanes[part], addresses[part], memory, indices, words[part])

    return step


def atomic(statement):
    statement.require(statement.has(*ATOMICS) and statement.type and not statement.type.endswith("x2"))
    statement.require(not statement.has("async", "v2", "v4", "v8", "L2::cache_hint"))
    returns = statement.opcode == "atom"
    address, *operands = statement.operands[returns:]
    access, function = Access(statement, address), ATOMICS[statement.has(*ATOMICS)]
    reads = [statement.numbers(operand, statement.type) for operand in operands]
    decode, encode = decoder(statement.type), encoder(statement.type)
    result = statement.register(statement.operands[0]) if returns else None

    def step(warp, lanes):
        order = lanes.nonzero()[0].tolist()
        warp.gpu.random.shuffle(order)
        for lane in np.array(order)[:, None]:
            addresses, ((_, memory, indices),) = access.find(warp, lane)
            old = memory[indices].view(access.word)[0].astype(U64)
            new = encode(function(decode(old), *[read(warp)[lane] for read in reads]))
            access.loaded(warp, lane, addresses, old)
            access.store(warp, lane, addresses, memory, indices, new[None])
            if returns:
                warp.registers[result][lane] = old

    return step


def fence(statement):
    def proxy(warp, lanes):
        for address, values in warp.acquired.items():
            np.copyto(warp.acquired_for_bulk.setdefault(address, np.full(32, -1, I64)), values, where=lanes)

    def system(warp, lanes):
        warp.fenced |= lanes

    if statement.has("async") and _window(statement) == GLOBAL:
        return proxy
    return system if statement.has("sys") and not statement.has("proxy", "acquire") else lambda warp, lanes: None


def convert_address(statement):
    window = U64(_window(statement))
    return statement.computes((lambda a: a - window) if statement.has("to") else lambda a: a + window)


def is_in_space(statement):
    statement.require(not statement.has("shared", "shared::cta", "const"))
    window = _window(statement) >> 56
    return statement.computes(lambda a: a >> U64(56) == window, ["b64"], "pred")


def map_to_block(statement):
    others = ~U64(0xFFFFFFFF ^ OFFSET_MASK)
    return statement.computes(lambda a, rank: a & others | rank << U64(RANK_SHIFT), [statement.type, "u32"])


OPCODES = {
    "ld": load,
    "st": store,
    **dict.fromkeys(("atom", "red"), atomic),
    **dict.fromkeys(("fence", "membar"), fence),
    "cvta": convert_address,
    "isspacep": is_in_space,
    "mapa": map_to_block,
}
