"""PTX's types. A register is 32 lanes of uint64, whatever it holds."""

import functools
import re

import numpy as np

U64, I64 = np.uint64, np.int64
LANES = np.arange(32)
TYPE = re.compile(r"[bsuf](?:8|16|32|64)|pred|bf16|b?f16x2")


@functools.cache
def bits(kind):
    return 1 if kind == "pred" else 32 if kind.endswith("x2") else int(re.search(r"\d+", kind)[0])


def from_bf16(words):
    return (words.astype(np.uint32) << 16).view(np.float32)


def to_bf16(numbers):
    """Returns bfloat16 bits as uint16, rounded to nearest with ties to even."""
    numbers = np.asarray(numbers, np.float32)
    words = numbers.view(np.uint32)
    return np.where(np.isnan(numbers), 0x7FFF, (words + 0x7FFF + (words >> 16 & 1)) >> 16).astype(np.uint16)


def _mask(kind):
    return np.array((1 << bits(kind)) - 1, U64)  # numpy takes an array faster than a scalar


@functools.cache
def decoder(kind):
    """Returns a function that reads a register of this PTX type as float32, float64, int64 or uint64."""
    match kind:
        case "f32":
            return lambda words: words.astype(np.uint32).view(np.float32)
        case "f64":
            return lambda words: words.view(np.float64)
        case "f16":
            return lambda words: words.astype(np.uint16).view(np.float16).astype(np.float32)
        case "bf16":
            return from_bf16
        case "b64" | "u64":
            return lambda words: words
        case "s8" | "s16" | "s32" | "s64":
            signed = np.dtype(f"i{bits(kind) // 8}")
            return lambda words: words.astype(signed).astype(I64)
    mask = _mask(kind)
    return lambda words: words & mask


@functools.cache
def encoder(kind):
    """Returns a function that turns numbers into the unsigned words that a register of this PTX type holds."""
    match kind:
        case "f32" | "f64" | "f16":
            real, word = np.dtype(f"f{bits(kind) // 8}"), np.dtype(f"u{bits(kind) // 8}")
            return lambda numbers: numbers.astype(real, copy=False).view(word)
        case "bf16":
            return to_bf16
        case "pred":
            return lambda numbers: numbers if numbers.dtype == bool else numbers & U64(1)
    word = np.dtype(f"u{bits(kind) // 8}")
    return lambda numbers: numbers.astype(word, copy=False)


def lane_mask(word):
    """A member mask as 32 booleans."""
    return (int(word) & 0xFFFFFFFF) >> LANES & 1 == 1
