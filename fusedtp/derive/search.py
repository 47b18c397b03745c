"""Derives a plan from a model's `base_model_tp_plan`, and holds it to the model's own code.

The search starts from the best split: sequence parallelism, and each block's likeliest deal. Where a replay fails, the
module at fault gives way by one step: to its next deal, then to running whole. If the fault is in no such module, the
activations between the blocks stay whole. So they do where something that the trial did not see can reach them.
"""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusedtp import plan
from fusedtp._core.schemes import Scheme
from fusedtp.derive.candidates import deals_for
from fusedtp.derive.replay import TOKEN_SHARES, Choice, Replay
from fusedtp.derive.skeleton import Skeleton, ThinExperts, ThinLinear, apart
from fusedtp.derive.trace import BATCH, LENGTH, Call, Trace
from fusedtp.derive.unseen import Unseen
from fusedtp.hf import entries, experts
from fusedtp.hf.entries import Deal
from fusedtp.nn.probe import NormForm, norm_form


class Derived(NamedTuple):
    """See `Family`."""

    entries: list[tuple[nn.Module, Any]]
    sequence_parallel: bool
    readers: list[tuple[nn.Module, nn.Module]]
    outputs: list[str]
    warning: str


class Search:
    def __init__(self, base: Any, scheme: Scheme) -> None:
        self.base, self.scheme, self.op = base, scheme, f"parallelize ({type(base).__name__})"
        self.parts = scheme.comm.topology.size(*scheme.inner.features)
        self.one_axis = scheme.comm.topology.names in ((), ("y",))
        self.styles = dict(getattr(base.config, "base_model_tp_plan", None) or {})
        self.skeleton = skeleton = Skeleton(base, scheme.device, lambda name, _: self.style_of(name))
        self.trace = trace = Trace(skeleton)
        self.options: dict[nn.Module, list[Deal]] = {}
        stacked: list[nn.Module] = [module for module in trace.calls if isinstance(module, ThinExperts)]
        blocks = set(stacked)
        for module in reversed(trace.calls):  # children first: a block has no other inside it
            if not self._holds(module, blocks):
                deals = deals_for(trace.calls[module][0], skeleton, self.style_of, self.parts)
                deals = [deal for deal in deals if self.one_axis or not (deal.gathers or deal.flat)]
                if deals:
                    self.options[module] = deals
                    blocks.add(module)
        self.unseen = unseen = Unseen(skeleton, trace)
        self.options = {module: deals for module, deals in self.options.items() if not unseen.reaches(module)}
        self.experts = {m for m in stacked if experts.splits(self.op, skeleton.originals[m], self.parts)}
        self.experts = {module for module in self.experts if not unseen.reaches(module)}
        self.layers = self._layers(trace.calls[skeleton.root][0], blocks)
        self.children = [call for layer in self.layers for call in layer.children]
        self.forms: dict[nn.Module, NormForm] = {}
        self.last = self.layers[-1].module if self.layers else None
        self._find_norms()
        self.cause = self._against_split_tokens(stacked)

    def style_of(self, name: str) -> str:
        return next((style for pattern, style in self.styles.items() if fnmatch.fnmatchcase(name, pattern)), "")

    def _holds(self, module: nn.Module, others: Container[nn.Module]) -> bool:
        return any(part in others for part in module.modules())

    def _layers(self, call: Call, blocks: set[nn.Module]) -> list[Call]:
        """The calls of the items of the outermost lists that hold blocks."""
        lists = [each for each in call.module.children() if isinstance(each, nn.ModuleList | nn.ModuleDict)]
        items = {item for each in lists if self._holds(each, blocks) for item in each.children()}
        return [
            found
            for child in call.children
            for found in ([child] if child.module in items else self._layers(child, blocks))
        ]

    def _find_norms(self) -> None:
        if not self.layers:
            return
        siblings = self.layers[-1].caller.children  # type: ignore[union-attr]
        following = siblings[siblings.index(self.layers[-1]) + 1 :][:1]
        following = [c for c in following if c.inputs[0] is not None and c.inputs[0].equal(self.layers[-1].output)]
        following = [call for call in following if len(self.trace.calls[call.module]) == 1]
        for call in self.children + following:
            x, original = call.inputs[0], self.skeleton.originals[call.module]
            if (
                x is not None
                and x.dim() > 2
                and x.shape[:2] == (BATCH, LENGTH)
                and (form := norm_form(original, x.shape[-1]))
            ):
                self.forms[call.module] = form
        if following and following[0].module in self.forms:
            self.last = following[0].module

    def _against_split_tokens(self, stacked: list[nn.Module]) -> str:
        trace, names = self.trace, self.skeleton.names
        if not self.layers:
            return "no list of layers with attention or an MLP was found"
        if any(len(trace.calls[end]) > 1 for end in (self.layers[0].module, self.last)):  # type: ignore[index]
            return "it runs its layers several times"
        if unseen := self.unseen.among(self.layers):
            return unseen
        if self.unseen.inputs and self.one_axis:  # the other grids refuse a call that has one: see `check_call`
            return f"a trial on text cannot supply its inputs {', '.join(self.unseen.inputs)}"
        early = set(self.layers[:-1])
        if any(done > 0 and call.children[done - 1] in early for call, done in trace.drawers):
            return "it draws random numbers between its layers"
        within = {names[module] for call in self.layers for module in call.module.modules() if module in names}
        if updated := [name for name in trace.updated if name in within]:
            return f"training changes a buffer of {updated[0]}"
        routed = {
            module for module in self.experts if self.one_axis and experts.routes(self.skeleton.originals[module])
        }
        if unsplit := [module for module in stacked if module not in routed]:
            return f"{names[unsplit[0]]} does not take split activations"
        return ""

    def _kind(self, module: nn.Module) -> Any:
        return type(module), tuple((name, p.shape) for name, p in module.named_parameters())

    def run(self) -> tuple[Choice, Replay]:
        """The split, and one of the replays that passed."""
        self.rejected: dict[Any, int] = {}  # how many deals of each kind of module
        self.whole: set[Any] = set()
        kinds = {module: self._kind(module) for module in [*self.options, *(call.module for call in self.children)]}
        while True:
            if self.cause and not self.one_axis:
                raise ValueError(f"{self.op}: expected Grid('1d') for this model, since {self.cause}")
            splits = not self.cause and bool(self.scheme.outer.axes)
            choice = Choice(
                (self.layers[0].module, self.last) if splits else None,  # type: ignore[arg-type]
                {call.module for call in self.layers},
                set(self.forms),
                self.experts,
                {
                    m: deals[at]
                    for m, deals in self.options.items()
                    if (at := self.rejected.get(kinds[m], 0)) < len(deals)
                },
                {call.module for call in self.children if splits and kinds[call.module] in self.whole},
            )
            used = None
            places = self._distinct_places(choice)
            for turn in range(max(len(places), len(TOKEN_SHARES) if splits and self.scheme.outer.sequence else 1)):
                replay = Replay(self.skeleton, self.trace, self.scheme, choice, turn, places[turn % len(places)])
                try:
                    replay.run()
                    if used != (used := self._layouts(replay)) and turn:
                        raise ValueError("which parameters it uses depends on the tokens")
                except Exception as error:
                    self._give_way(choice, replay.path, kinds, error)
                    break
            else:
                return choice, replay

    def _distinct_places(self, choice: Choice) -> list[int]:
        """The first rank of each shape of share, and the last rank."""
        deals, places = set(choice.deals.values()), {}  # type: set[Deal], dict[Any, int]
        for place in range(self.parts):
            shares = [deal.spans(name, place) for deal in deals for name, _, _ in deal.columns]
            places.setdefault(tuple(tuple(length for _, length in spans) for spans in shares), place)
        return sorted({*places.values(), self.parts - 1})

    def _layouts(self, replay: Replay) -> dict[nn.Module, bool]:
        """For each module whose parameters were used, whether they met parts."""
        found: dict[nn.Module, bool] = {}
        for module, name in self.skeleton.names.items():
            uses = {replay.varies[p] for p in module.parameters(recurse=False) if p in replay.varies}
            if len(uses) > 1:
                raise ValueError(f"{name} uses some parameters whole and others on parts")
            found |= {module: uses.pop()} if uses else {}
            if module in replay.linears and module in found:
                replay.path += [block for block in replay.choice.deals if self._holds(block, [module])]
                raise ValueError(f"other code reads the weight of {name}")
        return found

    def _give_way(self, choice: Choice, path: list[nn.Module], kinds: dict[nn.Module, Any], error: Exception) -> None:
        where = next((self.skeleton.names[m] for m in path if m in kinds or m in choice.layers), "") or "the model"
        child = next((m for m in path if any(call.module is m for call in self.children)), None)
        free = child and child not in choice.whole and not self._holds(child, {*choice.deals, *choice.experts})
        if block := next((module for module in path if module in choice.deals), None):
            self.rejected[kinds[block]] = self.rejected.get(kinds[block], 0) + 1
        elif choice.ends and free and child not in choice.norms and self.one_axis:
            self.whole.add(kinds[child])  # type: ignore[index]
        elif choice.ends:
            self.cause, self.rejected = f"{where} does not work on split activations", {}
        elif relatives := [m for m in choice.deals if any(type(m) is type(each) for each in path)]:
            self.rejected |= {kinds[module]: len(self.options[module]) for module in relatives}  # they share state
        else:
            raise ValueError(f"{self.op}: cannot be split: {where} fails on a rank's part ({_brief(error)})") from error

    def result(self, others: Iterable[str]) -> Derived:
        choice, replay = self.run()
        names, originals, layouts = self.skeleton.names, self.skeleton.originals, self._layouts(replay)
        if not (choice.deals or choice.experts or self.styles):
            raise ValueError(f"{self.op}: there is no built-in plan for it. Pass plan= (see fusedtp.plan).")
        found: list[tuple[nn.Module, Any]] = []
        draws = self.trace.drawers or any(isinstance(m, nn.Dropout) and m.p for m in self.base.modules())

        def add(module: Any, *more: Any) -> None:
            found.extend((originals[module], entry) for entry in more)

        for module, deal in choice.deals.items():
            add(module, deal)
            for name, column, _ in deal.columns:
                add(module.get_submodule(name), entries.LocalColumn(**vars(column)) if deal.gathers else column)
            add(module.get_submodule(deal.row[0]), deal.row[1])
            for name, source in deal.wide_norms:
                norm, width = module.get_submodule(name), module.get_submodule(source).out_features
                spans = tuple(deal.spans(source, place) for place in range(deal.parts))
                add(norm, entries.AnyNorm(norm_form(originals[norm], width), spans))  # type: ignore[arg-type]
        for module in names:
            original = originals[module]
            if module in self.forms:
                add(module, plan.Norm() if self.forms[module].stock else entries.AnyNorm(self.forms[module]))
            elif module in choice.experts and self.parts > 1:
                add(module, entries.Experts())
            elif module in choice.whole:
                add(module, entries.Whole())
            elif layouts.get(module) is False and _plain_table(original) and not self._takes_scalars(module):
                stock = type(original).forward is nn.Embedding.forward
                add(module, plan.Embed("whole") if stock else entries.OwnEmbedding())
            elif layouts.get(module) is False and self._gathered(module, replay.varies):
                add(module, entries.GatheredLinear())
            # A parameter that the replay did not use is taken to be used as the code around it.
            layout = "inner" if module in choice.deals else "outer" if module in choice.layers else None
            layout = "whole" if module in choice.whole else layout
            if module in layouts or layout:
                add(module, plan.Copied(("inner" if layouts[module] else "whole") if module in layouts else layout))  # type: ignore[arg-type]
            if draws and choice.ends and (module in choice.layers or module in choice.whole):
                add(module, entries.Seeded("outer" if module in choice.layers else "whole"))
        within = {module for layer in choice.layers for module in layer.modules()}
        if draws and not (choice.ends and all(call.module in within for call, _ in self.trace.drawers)):
            add(self.skeleton.root, entries.Seeded("whole"))
        if choice.ends:
            add(choice.ends[0], plan.Split())
            add(choice.ends[1], plan.Gather())

        # A module that runs whole may read its children's parameters on paths that no replay takes, as with a cache.
        split = {*choice.deals, *choice.experts}
        unsplit = [call.module for call in self.children if not self._holds(call.module, split)]
        unsplit += self.unseen.idle_parts(self.layers)
        readers = self.skeleton.readers | {
            (child, m) for m in unsplit + self.unseen.patched for child in m.modules() if child is not m
        }
        return Derived(
            found,
            bool(choice.ends) or not self.scheme.outer.axes,
            [(originals[owner], originals[reader]) for owner, reader in readers],
            [key for key in self.trace.recordable if key not in replay.refused],
            self._warning(unsplit, others) if self.parts > 1 else "",
        )

    def _takes_scalars(self, table: nn.Module) -> bool:
        """A sharded table needs ids with a dimension."""
        return any(getattr(call.inputs[0], "ndim", 1) == 0 for call in self.trace.calls.get(table, ()))

    def _gathered(self, module: nn.Module, used: dict[Tensor, bool]) -> bool:
        original = self.skeleton.originals[module]
        named = isinstance(module, ThinLinear) and "wise" in self.style_of(self.skeleton.names[module])
        seen = module in self.trace.calls and module not in self.unseen.in_patched
        return named and seen and module.weight not in used and type(original) is nn.Linear

    def _warning(self, unsplit: list[nn.Module], others: Iterable[str]) -> str:
        skeleton, notes = self.skeleton, []

        def listed(modules: Iterable[nn.Module], *more: str) -> str:
            return ", ".join(dict.fromkeys([*(re.sub(r"\.\d+\b", ".*", skeleton.names[m]) for m in modules), *more]))

        inside = {module for each in unsplit for module in each.modules()}
        large = [m for m in unsplit if any(p.dim() > 1 for p in skeleton.originals[m].parameters())]
        large += [m for m in skeleton.names if isinstance(m, ThinExperts) and m not in self.experts]
        large += [m for m in skeleton.names if m not in inside and any(p.dim() == 3 for p in m.parameters(False))]
        if names := listed(large, *others) or (not self.layers and "all its layers"):
            notes += [f"these modules are not split, and run whole on every rank: {names}."]
        if self.cause and self.scheme.outer.axes:
            notes += [f"it runs without sequence parallelism, since {self.cause}."]
        return f"{self.op}: {' And '.join(notes)}" if notes else ""


def _plain_table(module: Any) -> bool:
    own = [name for name, _ in module.named_parameters()] == ["weight"] and not list(module.children())
    if not (isinstance(module, nn.Embedding) and own and not module.sparse and "forward" not in vars(module)):
        return False
    return type(module).forward is nn.Embedding.forward or "super" in type(module).forward.__code__.co_names


def _brief(error: Exception) -> str:
    return (str(error).splitlines() or [type(error).__name__])[0][:120]


def derive(base: Any, scheme: Scheme, others: Iterable[str]) -> Derived:
    """`others` names the modules outside `base` that run whole."""
    with apart(scheme.device, f"parallelize ({type(base).__name__})"):
        return Search(base, scheme).result(others)
