"""The entries of a plan for `fusedtp.parallelize`.

A plan maps patterns of module names to an entry or a list of entries. `*` stands for one part of a name, as in
`"layers.*.mlp.up_proj"`, `0|2` stands for either part, and `""` is the model itself.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Literal, get_args


@dataclass(frozen=True)
class _Entry:
    """An entry prints without the fields that have their default values."""

    def __repr__(self) -> str:
        names = [each.name for each in fields(self) if getattr(self, each.name) != each.default]
        return f"{type(self).__name__}({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"


@dataclass(frozen=True, repr=False)
class Column(_Entry):
    """Turns a linear into a `ColumnLinear`.

    Give `queries_per_head` for the keys and values of grouped-query attention. Each rank then gets the heads that its
    own query heads read, even if another rank has them too. `sections` may then give the widths of fused q, k and v.

    If the sections have heads of different sizes, give a `head_dim` for each. The ranks divide the heads of the section
    that has the most. In a section with fewer, each head serves a group of those, as a key head serves its queries.
    """

    sections: int | Sequence[int] | None = None
    head_dim: int | Sequence[int] | None = None
    queries_per_head: int = 1
    regather: bool = False


@dataclass(frozen=True, repr=False)
class Row(_Entry):
    """Turns a linear into a `RowLinear`."""

    head_dim: int | None = None


@dataclass(frozen=True, repr=False)
class Norm(_Entry):
    """Turns a module that computes a LayerNorm or an RMSNorm in the outer layout into ours. A norm without a weight may
    need its `width`. For a norm over all heads of a column linear's output, `after` is that linear's entry. Such a
    norm may also take a gate, and normalise groups of heads."""

    width: int | None = None
    after: Column | None = None


@dataclass(frozen=True, repr=False)
class Embed(_Entry):
    """Turns an embedding into a `VocabEmbedding` whose output is in `layout`."""

    layout: Literal["whole", "outer"] = "outer"


@dataclass(frozen=True, repr=False)
class Head(_Entry):
    """Shards a linear whose input and output are whole, such as a language model's head. A tie to an `Embed` stays."""


@dataclass(frozen=True, repr=False)
class Dropout(_Entry):
    """Turns a dropout on activations in `layout` into ours."""

    layout: Literal["whole", "outer", "inner"] = "outer"


@dataclass(frozen=True, repr=False)
class Block(_Entry):
    """Marks an attention or MLP module, whose inside is in the inner layout. Fields from `per_head` on need `Verify`.

    Args:
        reads: its Column children that read its first argument. They share one gather, and the module sees
            that argument with the inner layout's batch and sequence sizes. It must not use its values.
        per_sample: its arguments that have a whole batch dimension, such as masks. They are cut to this rank's.
        rescale: its attributes, or its config's as "config.name", that count heads or inner features. They become
            this rank's counts.
        per_head: its parameters that have a row for each head, such as attention sinks. A rank sees its own rows.
            In a mapping, each name has the `Column` that cuts it. It may then also name a buffer, which is cut along
            its first dimension that is longer than 1, or an integer, which becomes the length of the rank's part.
        gather_input: its own code needs the values of its first argument, so that is all-gathered first. 1D only.
        flat: its first argument is [tokens, features]. 1D only.
        context: its whole arguments from which its other Column children compute this rank's heads, such as an
            encoder's output in cross-attention. Backward sums their gradients. 1D only.
        narrow_input: it takes its inner width from its first argument's, so it is shown that with this rank's width.
    """

    reads: Sequence[str] = ()
    per_sample: Sequence[str] = ()
    rescale: Sequence[str] = ()
    per_head: Sequence[str] | Mapping[str, Column] = field(default=(), hash=False)
    gather_input: bool = False
    flat: bool = False
    context: Sequence[str] = ()
    narrow_input: bool = False


@dataclass(frozen=True, repr=False)
class Experts(_Entry):
    """Splits Transformers' stacked experts, in the layout that `parallelize` chooses. It needs `Verify`."""


@dataclass(frozen=True, repr=False)
class Split(_Entry):
    """The module's first argument arrives whole, and is split into the outer layout. Where the grid splits
    the batch, it is padded to a size that divides; `Gather` drops the padding."""


@dataclass(frozen=True, repr=False)
class Gather(_Entry):
    """The module's (first) output is gathered from the outer layout, and leaves whole."""


@dataclass(frozen=True, repr=False)
class Whole(_Entry):
    """Every rank runs the module on whole tensors: its first argument is gathered, and its first output is split."""


@dataclass(frozen=True, repr=False)
class Copied(_Entry):
    """Says which layout the replicated parameters in this module meet, where `parallelize` would have to infer it."""

    layout: Literal["whole", "outer", "inner"]


@dataclass(frozen=True, repr=False)
class Verify(_Entry):
    """Goes on `""` in a plan from `derive_plan`. `parallelize` then tries the plan on the model's code, refuses it
    unless the trial confirms every entry, and treats the model as it would with no plan given."""


Entry = Column | Row | Norm | Embed | Head | Dropout | Block | Experts | Split | Gather | Whole | Copied | Verify
Plan = Mapping[str, Entry | Sequence[Entry]]

__all__ = sorted(["Entry", "Plan", *(kind.__name__ for kind in get_args(Entry))])
