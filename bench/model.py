"""The sizes of a model's layer and of its batch, from which a suite takes its shapes."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

from fusedtp.tools.planner import configs
from fusedtp.tools.planner.reader import plain_sizes


class Experts(NamedTuple):
    number: int
    chosen: int  # by each token
    width: int
    family: str = "qwen3_moe"  # whose layer is timed. Mixtral's weighs the experts' results in float32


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
    experts: Experts | None = None

    @property
    def tokens(self) -> int:
        return self.batch * self.length

    def on(self, batch: int, length: int) -> Model:
        return replace(self, batch=batch, length=length)

    def __str__(self) -> str:
        return f"{self.name}, {self.batch} x {self.length} tokens"


LLAMA_8B, LLAMA_70B = Model("8B", 4096, 4096, 1024, 14336), Model("70B", 8192, 8192, 1024, 28672, layers=80)
QWEN3_30B = Model("Qwen3-30B-A3B", 2048, 4096, 512, 768, layers=48, experts=Experts(128, 8, 768))
MIXTRAL = Model("Mixtral 8x7B", 4096, 4096, 1024, 14336, experts=Experts(8, 2, 14336, "mixtral"))
SMALL = Model("small", 512, 512, 128, 1792, head_dim=64, layers=8)
# A model small enough for emulated GPUs, which run their matmuls on the CPU.
TINY = Model("tiny", 64, 64, 64, 128, 256, length=64, head_dim=8)


def read(source: str) -> Model:
    """Takes the widths of the model's first attention and of its first MLP, or of an expert if it has no MLP."""
    sizes = plain_sizes(source)
    layers = [layer for _, layer in sizes.kinds]
    pairs = [pair for layer in layers for pair in itertools.pairwise(layer.linears)]
    mlps = [(b.k, a.n > b.k) for a, b in pairs if (a.kind, b.kind) == ("column", "row") and a.n in (b.k, 2 * b.k)]
    attention = [each for layer in layers for each in layer.attention]
    mlps = [each for each in mlps if attention and each[0] != attention[0].heads * attention[0].value_dim] or mlps[1:]
    mlps += [(each.inner, each.gated) for layer in layers for each in layer.experts]
    if not (attention and mlps):
        raise ValueError(f"expected a model with attention and an MLP in {source}")
    (heads, key_heads, _, head_dim, *_), (inner, gated) = attention[0], mlps[0]
    widths = sizes.hidden, heads * head_dim, key_heads * head_dim, inner, sizes.head.classes if sizes.head else 0
    model = Model(f"{sizes.hidden} x {inner}", *widths, gated=gated, head_dim=head_dim, layers=sizes.layers)
    if not (routed := next((each for layer in layers for each in layer.experts), None)):
        return model
    family = "mixtral" if configs.load(source)["model_type"] == "mixtral" else "qwen3_moe"
    return replace(model, experts=Experts(routed.number, round(routed.chosen), routed.inner, family))


def share(size: int, ranks: int) -> int:
    """The size of a shard, rounded up. Every rank gets this size, since the rivals support only even shards."""
    return -(-size // ranks)
