"""What the predictions know of a model: the sizes of its weights, matmuls and saved tensors, and how each is split."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

# Where a tensor or a matmul is. Each rank has its own tokens of an "outer" one, its own heads or features of an "inner"
# one, and all of a "whole" one.
Place = Literal["outer", "inner", "whole"]
GATED_ACTIVATION = 3  # the gates, the values and the activated gates
LinearShape = tuple[bool, int, int]  # whether a linear is column-wise, its input features and its output features


class Weight(NamedTuple):
    elements: int
    split: bool = True  # whether the grid shards it
    trains: bool = True
    stack: int = 1  # the number of experts in it. `fully_shard` pads those to a multiple of its shards


class Saved(NamedTuple):
    """Tensors that forward keeps for backward."""

    place: Place
    bytes: float  # for each token, before they are split
    units: int = 1  # the heads or features that the ranks divide among them, in an inner tensor
    scores: bool = False  # they are attention scores, so `bytes` is for each pair of tokens in a sample


@dataclass(frozen=True)
class Linear:
    """Projections that share one all-gather, such as q, k and v, count as one linear. A "local" one is column-wise,
    with an input that is whole already. The grid does not split the weight of an "outer" or a "whole" one."""

    kind: Literal["column", "row", "local", "outer", "whole"]
    k: int
    n: int
    trains: bool = True
    adapters: tuple[tuple[int, int], ...] = ()  # the rank and the output features of each of LoRA's adapters
    rows: float = 1  # for each token
    input_is_saved: bool = False  # other code saves its input, so saving the same tensor again takes no memory


class Attention(NamedTuple):
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    split: bool = True
    window: int | None = None  # the most keys that a query reads


class Experts(NamedTuple):
    number: int
    chosen: float  # how many experts each token goes to
    hidden: int
    inner: int
    gated: bool = True
    activation: float = GATED_ACTIVATION  # what the activation saves for backward, in multiples of `inner`
    split: bool = True
    trains: bool = True  # whether backward computes their weights' gradients, which LoRA on them needs too
    updated: int = 0  # the elements of their weights to which LoRA adds its update, in a copy that backward needs


class Layer(NamedTuple):
    weights: tuple[Weight, ...]
    linears: tuple[Linear, ...]
    attention: tuple[Attention, ...] = ()
    experts: tuple[Experts, ...] = ()
    saved: tuple[Saved, ...] = ()  # all but what the linears that train, fused attention and the experts save
    gathers: int = 0  # the modules whose input is all-gathered before they start


class Head(NamedTuple):
    """The linear that makes a language model's logits."""

    features: int
    classes: int
    split: bool = True
    tied: bool = False
    trains: bool = True


@dataclass(frozen=True)
class Sizes:
    """A model on one kind of grid, in one precision."""

    hidden: int
    kinds: tuple[tuple[int, Layer], ...]  # each kind of layer, after how many there are
    rest: tuple[Weight, ...]  # the weights outside the layers: the embeddings, the head, and any encoder for images
    head: Head | None
    causal: bool = True
    fused_attention: bool = True
    sequence_parallel: bool = True
    warning: str = ""  # what `parallelize` would warn of

    @property
    def layers(self) -> int:
        return sum(count for count, _ in self.kinds)

    def linears(self) -> list[LinearShape]:
        """The distinct linears whose transfers overlap their matmuls."""
        every = [each for _, layer in self.kinds for each in layer.linears if each.kind in ("column", "row")]
        return list(dict.fromkeys((each.kind == "column", each.k, each.n) for each in every))
