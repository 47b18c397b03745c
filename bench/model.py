"""The sizes of a model's layer and of its batch, from which a suite takes its shapes."""

from __future__ import annotations

from dataclasses import dataclass, replace

from fusedtp.tools.planner import model_sizes


@dataclass(frozen=True)
class Model:
    name: str
    hidden: int
    queries: int  # the width of q over all heads
    keys: int  # the width of k, which is also that of v
    inner: int
    vocabulary: int = 0
    gated: bool = True
    batch: int = 1
    length: int = 2048
    head_dim: int = 128
    layers: int = 32

    @property
    def tokens(self) -> int:
        return self.batch * self.length

    def on(self, batch: int, length: int) -> Model:
        return replace(self, batch=batch, length=length)

    def __str__(self) -> str:
        return f"{self.name}, {self.batch} x {self.length} tokens"


LLAMA_8B, LLAMA_70B = Model("8B", 4096, 4096, 1024, 14336), Model("70B", 8192, 8192, 1024, 28672, layers=80)
SMALL = Model("small", 512, 512, 128, 1792, head_dim=64, layers=8)
# A model small enough for emulated GPUs, which run their matmuls on the CPU.
TINY = Model("tiny", 64, 64, 64, 128, 256, length=64, head_dim=8)


def read(source: str) -> Model:
    sizes = model_sizes.read(source)
    queries, keys = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
    name = f"{sizes.hidden} x {sizes.inner}"
    widths = sizes.hidden, queries, keys, sizes.inner, sizes.vocabulary
    return Model(name, *widths, gated=sizes.gated, head_dim=sizes.head_dim, layers=sizes.layers)


def share(size: int, ranks: int) -> int:
    """The size of a shard, rounded up. Every rank gets this size, since the rivals support only even shards."""
    return -(-size // ranks)
