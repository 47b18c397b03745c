"""Seeds for random masks. They come from torch's generators, which activation checkpointing rewinds."""

from __future__ import annotations

import zlib
from collections.abc import Callable

import torch
from torch import Tensor

_SEED_BITS = 47


def draw_seed() -> Tensor:
    return torch.randint(1 << _SEED_BITS, (), device="cpu")


def shard_seed(seed: int, shard: int) -> int:
    """Differs between shards in the low 32 bits too, which are all that the CPU's generator reads."""
    return (seed + shard * 0x9E3779B97F4A7C15) % (1 << 63)


def default_generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def fork(device: torch.device, choose: Callable[[int], int], always: bool = False) -> Callable[[], bool]:
    """Seeds the generator with what `choose` makes of a digest of its state. The result undoes that, and says whether
    anything was drawn meanwhile. Only then, or `always`, does it move on, by the same step however much was drawn."""
    generator = default_generator(device)
    before = generator.get_state()
    state = before.numpy().data
    generator.manual_seed(choose((zlib.adler32(state) << 32 | zlib.crc32(state)) % (1 << _SEED_BITS)))
    fresh = generator.get_state().numpy().tobytes()

    def join() -> bool:
        drew = generator.get_state().numpy().tobytes() != fresh
        generator.set_state(before)
        if drew or always:
            torch.rand((), device=device)
        return drew

    return join


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def refuse_capture(op: str, device: torch.device) -> None:
    if capturing(device):
        raise RuntimeError(f"{op}: dropout cannot be captured in a CUDA graph: every replay would use the same mask")
