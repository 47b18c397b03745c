"""`parallelize` and `derive_plan`. They join the general conversion in `convert/` with what `hf/` knows."""

from __future__ import annotations

import warnings
import zlib
from typing import Any, Literal, TypeVar

from torch import nn

from fusedtp._core.headers import agree
from fusedtp._core.schemes import Scheme
from fusedtp.convert import patterns
from fusedtp.convert.parallelize import Conversion, Family
from fusedtp.convert.rules import Rule
from fusedtp.grid import Grid, scheme_of
from fusedtp.hf import compat, families, towers
from fusedtp.hf.adapters import install as adapters
from fusedtp.hf.adapters import rules, support
from fusedtp.hf.calls import TransformersCalls
from fusedtp.hf.experts import LAYOUTS, ExpertsRule, lay_out
from fusedtp.hf.lm.causal import Logits
from fusedtp.hf.methods import install
from fusedtp.native.hardware import hardware
from fusedtp.plan import Plan, Verify

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model,
    grid: Grid,
    plan: Plan | None = None,
    *,
    example: Any = None,
    gather_logits: Literal[True, "dtensor"] = True,
    fused_loss: bool = False,
    experts: Literal["auto", "whole", "split"] = "auto",
    tokens: int = 16384,
) -> Model:
    """Shards `model` over `grid`, in place, starting from rank 0's values. Make the optimizer afterwards.

    Args:
        plan: None to derive one from the model's code, or a mapping as in `fusedtp.plan`. `{}` converts nothing, for
            a model whose modules were swapped by hand. In every case the other parameters are replicated on the
            grid's mesh, and get the dense model's gradients.
        example: a small real batch to derive the plan with: a tensor, a tuple of arguments or a dict of keyword
            arguments. Transformers' models for text, images and sound need none.
        gather_logits: with "dtensor", a language model's logits stay split over the classes, as a DTensor on which
            stock operators give the dense result, and it computes its loss on the shards.
        fused_loss: a causal language model that is given `labels` computes its head and its loss together, and returns
            `logits=None`. It is refused unless all that the model does to its logits is to scale and cap them.
        experts: the layout of a mixture's experts. With "whole" each rank has some of them, and with "split" a part of
            every one's width, which graph capture needs. "auto" takes the layout that the cost model finds faster.
        tokens: the usual number of tokens in the grid's batch. Only the choice of "auto" depends on it.
    """
    scheme = scheme_for("parallelize", model, grid)
    checked: list[tuple[Conversion, Logits]] = []

    def expand(model: nn.Module, scheme: Scheme, given: list[Rule]) -> list[Rule]:
        lay_out(given, experts, tokens, shards=1 if grid.data_mesh is None else grid.data_mesh.shape[-1])
        return rules.expand(model, scheme, given)

    def check() -> tuple[dict[str, Any], list[int]]:  # `agree` raises any rank's error on all ranks
        if gather_logits not in (True, "dtensor"):
            raise ValueError(
                f"parallelize: expected gather_logits to be True, or 'dtensor' for split logits, got {gather_logits!r}"
            )
        if experts not in LAYOUTS:
            raise ValueError(f"parallelize: expected experts to be one of {LAYOUTS}, got {experts!r}")
        if type(tokens) is not int or not 0 < tokens < 2**48:
            raise ValueError(f"parallelize: expected tokens to be a positive int, got {tokens!r}")
        support.check_model("parallelize", model, scheme)
        given = None if plan is None else patterns.match(patterns.names_of(model), plan)
        if given is None or any(isinstance(entry, Verify) for _, entry in given):
            family = families.derive(model, scheme, given, example)
        else:
            family = Family([model], model, given)
        conversion = Conversion(model, grid, family, expand)
        checked.append((conversion, logits := Logits(conversion, gather_logits == "dtensor", fused_loss)))
        shared = {
            "how many modules the plan names": len(conversion.rules),
            "gather_logits": gather_logits,
            "fused_loss": bool(fused_loss),
            "experts": experts,
            "tokens": tokens,
            "whether the head can be fused": not isinstance(logits.transform, str),
            "the digest of the plan": zlib.crc32(repr(family.matches).encode()),
        }
        return shared, [zlib.crc32(hardware(scheme.device).encode())]

    with compat.naming_untested(), install.without_hub_kernels(model):
        cards = agree(scheme.comm.group, "parallelize", check)
        conversion, logits = checked[0]
        if conversion.family.warning:  # before anything changes, since a filter may make the warning an error
            warnings.warn(conversion.family.warning, stacklevel=2)
        conversion.build()
    for rule in conversion.rules:
        if isinstance(rule, ExpertsRule):
            rule.cards_differ = any(card != cards[0] for card in cards)
    conversion.apply(TransformersCalls(conversion.family.findings), logits.needs_head)
    logits.adapt()
    towers.install(conversion.scheme, conversion.family.towers)
    adapters.adapt(conversion)
    install.adapt(model, conversion.scheme, {conversion.layers[r.name]: r.module for r in conversion.replacements})
    conversion.finish()
    return model


def derive_plan(model: nn.Module, grid: Grid, example: Any = None) -> patterns.DerivedPlan:
    """Returns the plan that `parallelize` would use, as a dict that prints with a summary.

    The model may be on the meta device, and one rank may call this alone. Before you pass the plan to `parallelize`,
    you may delete entries and set `regather`. Its `Verify` entry makes `parallelize` refuse an edit that is wrong.
    """
    scheme = scheme_for("derive_plan", model, grid)
    with compat.naming_untested(), install.without_hub_kernels(model, restore=True):
        support.check_model("derive_plan", model, scheme)
        family = families.derive(model, scheme, None, example)
    shards = scheme.comm.topology.size(*scheme.column_weight[0], *scheme.column_weight[1])
    cause = family.findings.cause if scheme.outer.axes else "the grid does not split them"
    return patterns.DerivedPlan(model, family.matches, shards, cause)


def scheme_for(op: str, model: object, grid: object) -> Scheme:
    if not isinstance(model, nn.Module) or not isinstance(grid, Grid):
        raise TypeError(f"{op}: expected a module and a Grid, got {type(model).__name__} and {type(grid).__name__}")
    return scheme_of(grid)
