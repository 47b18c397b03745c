"""Instructions from registers to registers, each lane for itself."""

import numpy as np

from gpu.interpreter.statement import elements
from gpu.interpreter.values import U64, bits, decoder, encoder

ELEMENTWISE = {
    "add": np.add,
    "sub": np.subtract,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.fmin,
    "max": np.fmax,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "copysign": lambda sign, size: np.copysign(size, sign),
}
COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
}


def _require_plain(statement, but=None):
    statement.require(not statement.has(*{"sat", "satfinite", "relu", "cc", "NaN", "rz", "rm", "rp"} - {but}))
    statement.require(statement.type and not statement.type.endswith("x2"))


def _is_float(kind):
    return "f" in kind


def _untyped(kind):
    return "pred" if kind == "pred" else f"b{bits(kind)}"


def elementwise(statement):
    _require_plain(statement)
    return statement.computes(ELEMENTWISE[statement.opcode])


def multiply_add(statement):
    """Computes a * b + c in a wider type. For float64, that type keeps only part of the product's low half."""
    _require_plain(statement, but="rm" if statement.type == "f32" else None)
    wider = np.longdouble if statement.type == "f64" else np.float64

    def fused(a, b, c):
        return a.astype(wider) * b + c

    def downward(a, b, c):
        exact = fused(a, b, c)
        nearest = exact.astype(np.float32)
        return np.where(nearest > exact, np.nextafter(nearest, np.float32(-np.inf)), nearest)

    return statement.computes(downward if statement.has("rm") else fused)


def power_of_two(statement):
    statement.require(statement.type == "f32")
    least = 2.0**-126 if statement.has("ftz") else 0

    def power(a):
        result = np.exp2(a.astype(np.float64))
        return np.where(result < least, 0, result)

    return statement.computes(power)


def multiply(statement):
    _require_plain(statement)
    kind, width = statement.type, bits(statement.type)
    result = f"{kind[0]}{2 * width}" if statement.has("wide") else kind

    def high_half(a, b):
        if width < 64:
            return a * b >> width
        return np.array([(x * y >> 64) % 2**64 for x, y in zip(a.tolist(), b.tolist())], U64).view(a.dtype)

    product = high_half if statement.has("hi") else np.multiply
    function = product if statement.opcode == "mul" else lambda a, b, c: product(a, b) + c
    return statement.computes(function, [kind, kind, result], result)


def divide(statement):
    _require_plain(statement)
    if _is_float(statement.type):
        return statement.computes(np.divide)
    return statement.computes(np.fmod if statement.opcode == "rem" else lambda a, b: (a - np.fmod(a, b)) // b)


def shift(statement):
    """numpy, like PTX, shifts everything out if the count is too large."""
    function = np.left_shift if statement.opcode == "shl" else np.right_shift
    return statement.computes(lambda a, count: function(a, count.view(a.dtype)), [statement.type, "u32"])


def extract_field(statement):
    statement.require(statement.type[0] == "u")
    return statement.computes(lambda a, at, count: a >> at & (U64(1) << count) - U64(1), [statement.type, "u8", "u8"])


def insert_field(statement):
    def insert(field, into, at, count):
        mask = (U64(1) << count) - U64(1) << at
        return into & ~mask | field << at & mask

    return statement.computes(insert, [statement.type, statement.type, "u8", "u8"])


def count_bits(statement):
    width = bits(statement.type)
    count = int.bit_count if statement.opcode == "popc" else lambda word: width - word.bit_length()
    return statement.computes(lambda a: np.array(list(map(count, a.tolist()))), output="u32")


def permute(statement):
    statement.require(statement.modifiers == ["b32"])

    def select(a, b, selectors):
        both, result = a | b << U64(32), np.zeros(32, U64)
        for at in range(4):
            selector = selectors >> U64(4 * at) & U64(15)
            byte = both >> (selector & U64(7)) * U64(8) & U64(255)
            result |= np.where(selector > 7, (byte >> U64(7)) * U64(255), byte) << U64(8 * at)
        return result

    return statement.computes(select)


def choose(statement):
    kind = _untyped(statement.type)
    return statement.computes(lambda a, b, first: np.where(first, a, b), [kind, kind, "pred"], kind)


def compare(statement):
    _require_plain(statement)
    name = statement.modifiers[0]
    statement.require(len(statement.operands) == 3 and "|" not in statement.operands[0] and name[:2] in COMPARISONS)
    holds, unordered = COMPARISONS[name[:2]], name.endswith("u")
    if _is_float(statement.type):
        return statement.computes(
            lambda a, b: np.where(np.isnan(a) | np.isnan(b), unordered, holds(a, b)), None, "pred"
        )
    return statement.computes(holds, output="pred")


def convert(statement):
    if statement.modifiers == ["sat", "f32", "f32"]:
        return statement.computes(lambda a: np.fmin(np.fmax(a, 0), 1))
    if statement.modifiers == ["rni", "f32", "f32"]:
        return statement.computes(np.rint)
    _require_plain(statement)
    statement.require(not statement.has("rni", "rmi", "rpi"))
    target = statement.types[0]
    if target.endswith("x2"):
        encode = encoder(target[:-2])
        return statement.computes(lambda high, low: encode(high).astype(U64) << U64(16) | encode(low), output="b32")
    if statement.has("rzi"):
        statement.require(not _is_float(target))
        limits = np.iinfo(f"{target[0].replace('s', 'i')}{bits(target) // 8}")

        def truncate(a):
            numbers = np.nan_to_num(a).tolist()
            return np.array([min(max(int(number), limits.min), limits.max) % 2**64 for number in numbers], U64)

        return statement.computes(truncate, output="b64")
    if target[0] == "s":  # the register may be wider than the type
        return statement.computes(decoder(target), output="b64")
    return statement.computes(lambda a: a, output=target)


def move(statement):
    targets, sources = map(elements, statement.operands)
    width = bits(statement.type) // max(len(targets), len(sources))
    mask = U64(2**width - 1)
    if len(sources) > 1:
        reads, write = list(map(statement.reader, sources)), statement.writer(targets[0])

        def pack(warp, lanes):
            write(warp, lanes, sum((read(warp) & mask) << U64(width * at) for at, read in enumerate(reads)))

        return pack
    read, writes = statement.reader(sources[0]), list(map(statement.writer, targets))
    if len(targets) == 1:
        return lambda warp, lanes: writes[0](warp, lanes, read(warp) & mask)

    def unpack(warp, lanes):
        words = read(warp).copy()
        for at, write in enumerate(writes):
            write(warp, lanes, words >> U64(width * at) & mask)

    return unpack


OPCODES = {
    **dict.fromkeys(ELEMENTWISE, elementwise),
    **dict.fromkeys(("mul", "mad"), multiply),
    **dict.fromkeys(("div", "rem"), divide),
    **dict.fromkeys(("shl", "shr"), shift),
    **dict.fromkeys(("clz", "popc"), count_bits),
    "fma": multiply_add,
    "ex2": power_of_two,
    "bfe": extract_field,
    "bfi": insert_field,
    "prmt": permute,
    "selp": choose,
    "setp": compare,
    "cvt": convert,
    "mov": move,
}
