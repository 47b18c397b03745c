"""Searches for the best split of a model that its own code supports.

The search starts with sequence parallelism, and with the likeliest candidate for each attention and MLP. When a replay
fails, the module at fault falls back by one step: to its next candidate, and then to running whole. If no such module
is at fault, or if code that the trial did not see can reach the activations, the search gives up sequence parallelism.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from fusedtp import plan
from fusedtp._core.schemes import Scheme
from fusedtp.derive.candidates import Candidate, candidates_for
from fusedtp.derive.mixers import convolutions, fuses_linears, mixer_candidates
from fusedtp.derive.replay import TURNS, Choice, OwnInputs, Replay
from fusedtp.derive.skeleton import Skeleton, ThinExperts, ThinLinear
from fusedtp.derive.stack import Stack, holds, split_modules
from fusedtp.derive.trace import Trace
from fusedtp.derive.unseen import Unseen
from fusedtp.nn.probe import extends_embedding, width_of

Entries = dict[nn.Module, list[plan.Entry]]


@dataclass
class Hints:
    """What the search must be told about a model."""

    inputs: dict[str, Any]  # the arguments of one call, the first of which has the batch as its first dimension
    unseen: tuple[str, ...] = ()  # the model's other arguments that may hold tensors
    supplied: Callable[[str], object] = bool  # whether `inputs` covers a module's argument with this name
    # The outputs that the model collects from its layers, and whether its loss may need each.
    recorded: Mapping[str, bool] = field(default_factory=dict)
    own_inputs: OwnInputs = lambda arguments, tokens, summed: {}
    # "colwise", "rowwise" and so on, for the linears that its authors would split.
    styles: Mapping[nn.Module, str] = field(default_factory=dict)
    splits_experts: Callable[[nn.Module], bool] = bool  # whether these stacked experts work on a part of their width
    is_example: bool = False  # the inputs are the user's, and the model is a whole one, which holds its head
    cause: str = ""  # a reason against sequence parallelism from outside this model


@dataclass
class Findings:
    """A plan by module, and what else the conversion needs to know of the model's code."""

    entries: Entries = field(default_factory=lambda: collections.defaultdict(list))
    layouts: dict[nn.Module, str] = field(default_factory=dict)  # the layout that a module's parameters are used on
    seeded: dict[nn.Module, str] = field(default_factory=dict)  # the layout of a module's random draws
    readers: list[tuple[nn.Module, nn.Module]] = field(default_factory=list)  # see `Skeleton.readers`
    unfused: list[nn.Module] = field(default_factory=list)  # the split mixers that must avoid their fused kernel
    # Linears with no Block around them both: the module that holds them, the last to run before the row, and the row.
    pairs: list[tuple[nn.Module, nn.Module, nn.Module]] = field(default_factory=list)
    stacks: list[nn.Module] = field(default_factory=list)  # the containers of the layers
    outputs: dict[nn.Module, list[str]] = field(default_factory=dict)  # each model's records that can be gathered
    tried: dict[nn.Module, list[str]] = field(default_factory=dict)  # the arguments that each model's trial passed
    unsplit: list[str] = field(default_factory=list)  # the names of the large modules that every rank runs whole
    cause: str = ""  # why there is no sequence parallelism, on a grid that asks for it


class Search:
    """With `given`, the entries of a user's plan, the search splits only what that plan splits."""

    def __init__(self, op: str, skeleton: Skeleton, scheme: Scheme, hints: Hints, given: Entries | None) -> None:
        self.op, self.skeleton, self.scheme, self.hints, self.given = op, skeleton, scheme, hints, given
        self.parts = scheme.comm.topology.size(*scheme.inner.features)
        self.one_axis = scheme.comm.topology.names in ((), ("y",))
        self.trace = trace = Trace(skeleton, hints.inputs, lambda m: (hints.styles.get(m), given and given.get(m)))
        self.unseen = Unseen(skeleton, trace, hints.unseen, hints.supplied)
        self.options: dict[nn.Module, list[Candidate]] = {}
        self.stacked: list[nn.Module] = [module for module in trace.calls if isinstance(module, ThinExperts)]
        self.experts = {m for m in self.stacked if hints.splits_experts(skeleton.originals[m])}
        self.experts = {m for m in self.experts if self._may_split(m, plan.Experts)}
        self.stack = Stack(op, trace, self._find_blocks(), self.one_axis)
        self.whole = {call.module for call in self.stack.children if given and self._asks(call.module, plan.Whole)}
        self.rejected: dict[object, int] = {}  # for each kind of module, how many of its candidates have failed
        self.cause = self._against_split_tokens() or hints.cause

    def _asks(self, module: nn.Module, kind: type) -> bool:
        """Whether the user's plan has such an entry for the module. Without a plan, the search may choose any."""
        given = self.given
        return given is None or any(isinstance(each, kind) for each in given.get(self.skeleton.originals[module], ()))

    def _may_split(self, module: nn.Module, kind: type) -> bool:
        return self._asks(module, kind) and not self.unseen.reaches(module)

    def _find_blocks(self) -> set[nn.Module]:
        """Fills `options`. Returns all attentions, MLPs and experts, also those that must not be split."""
        blocks = set(self.stacked)
        for module, calls in reversed(self.trace.calls.items()):  # children first, since they take their own linears
            found = [] if holds(module, blocks) else mixer_candidates(calls[0], self.skeleton, self.parts)
            found += candidates_for(calls[0], self.skeleton, self.hints.styles, self.parts, blocks)
            found = [c for c in found if self.one_axis or not (c.block and _needs_one_axis(c.block))]
            blocks |= {module} if found else set()
            asked = [c for c in found if self._asks(module.get_submodule(list(c.linears)[-1]), plan.Row)]
            if asked and not self.unseen.reaches(module):
                self.options[module] = asked
        return blocks

    def _against_split_tokens(self) -> str:
        """Returns a reason against sequence parallelism that needs no replay, or ""."""
        trace, names, ends = self.trace, self.skeleton.names, self.stack.ends
        if reason := self.stack.against_splitting() or self.unseen.among(self.stack.layers):
            return reason
        if self.unseen.inputs and self.one_axis:  # on the other grids, a call that passes such an input is refused
            return f"its trial cannot supply the inputs {', '.join(self.unseen.inputs)}"
        if self.hints.is_example and not trace.training:
            return "its trial cannot repeat a pass in training mode, which draws random numbers or changes buffers"
        for module in self.stacked:
            routed = trace.calls[module][0].inputs[1] is not None  # they are given the router's choices
            if not (routed and self.one_axis and module in self.experts):
                return f"{names[module]} does not take split activations"
        return (
            "the plan has no Split" if ends and self.scheme.outer.axes and not self._asks(ends[0], plan.Split) else ""
        )

    def _passing_replay(self) -> Replay:
        """Tries splits until one passes all its replays, and returns the last of those."""
        while True:
            if self.cause and not self.one_axis:
                raise ValueError(f"{self.op}: expected Grid('1d') for this model, since {self.cause}")
            ends = self.stack.ends if self.scheme.outer.axes and not self.cause else None
            left = {module: options[self.rejected.get(_kind(module), 0) :] for module, options in self.options.items()}
            blocks = {module: options[0] for module, options in left.items() if options}
            whole = {
                m for m in self.whole if ends and self.one_axis and not holds(m, split_modules(blocks, self.experts))
            }
            layers = {call.module for call in self.stack.layers}
            norms = {norm for norm in self.stack.norms(blocks) if self._asks(norm, plan.Norm)}
            choice = Choice(ends, layers, norms, self.experts, blocks, whole, self.stack.shape)
            ranks, layouts = self._distinct_ranks(choice), []
            turns = range(max(len(ranks), TURNS if ends and self.scheme.outer.sequence else 1))
            for trace, turn in [(self.trace.in_evaluation, 0), *((self.trace, turn) for turn in turns)]:
                replay = Replay(self.skeleton, trace, self.scheme, choice, turn, ranks[turn % len(ranks)])
                try:
                    replay.run(self.hints.recorded, self.hints.own_inputs)
                    layouts += [self._layouts(replay)] if trace is self.trace else []
                    if layouts[-1:] != layouts[:1]:
                        raise ValueError("which parameters it uses depends on the tokens")
                except Exception as error:
                    self._fall_back(replay, error)
                    break
            else:
                return replay

    def _distinct_ranks(self, choice: Choice) -> list[int]:
        """Returns the first rank with each shape of shards, and the last rank."""
        ranks: dict[str, int] = {}
        for rank in range(self.parts):
            shards = [spans for each in choice.blocks.values() for spans in each.spans(self.parts, rank).values()]
            ranks.setdefault(repr([[length for _, length in spans] for spans in shards]), rank)
        return sorted({*ranks.values(), self.parts - 1})

    def _layouts(self, replay: Replay) -> dict[nn.Module, bool]:
        """Tells for each module whose parameters were used whether they met shards."""
        found: dict[nn.Module, bool] = {}
        for module, name in self.skeleton.names.items():
            uses = {replay.varies[p] for p in module.parameters(recurse=False) if p in replay.varies}
            if len(uses) > 1:
                raise ValueError(f"{name} uses some parameters whole and others on parts")
            found |= {module: uses.pop()} if uses else {}
            if module in replay.linears and module in found:
                replay.open = next(m for m in replay.choice.blocks if holds(m, [module]))
                raise ValueError(f"other code reads the weight of {name}")
        return found

    def _fall_back(self, replay: Replay, error: Exception) -> None:
        """Weakens the split by one step, after this replay has failed."""
        choice, path, children = replay.choice, replay.path, {call.module for call in self.stack.children}
        known = [module for module in path if module in children or module in self.options or module in choice.layers]
        where = self.skeleton.names[known[0]] if known else "the model"
        child = next((module for module in path if module in children), None)
        free = child not in {*choice.whole, *choice.norms} and choice.ends and self.one_axis
        # A layer that has linears of its own is at fault only between them.
        running = [m for m in path if m in choice.blocks and (m not in choice.layers or choice.blocks[m].at == "")]
        if block := next(filter(None, [replay.open, *running]), None):
            self.rejected[_kind(block)] = self.rejected.get(_kind(block), 0) + 1
        elif child and free and not holds(child, split_modules(choice.blocks, choice.experts)):
            self.whole |= {module for module in children if _kind(module) == _kind(child)}
        elif choice.ends:
            self.cause, self.rejected = f"{where} does not work on split activations", {}
        elif relatives := [m for m in choice.blocks if any(type(m) is type(each) for each in path)]:
            # Blocks of one class may share state, such as keys and values, so an unsplit one keeps the others unsplit.
            self.rejected |= {_kind(module): len(self.options[module]) for module in relatives}
        else:
            brief = (str(error).splitlines() or [type(error).__name__])[0][:120]
            raise ValueError(f"{self.op}: cannot be split: {where} fails on a rank's part ({brief})") from error

    def run(self, found: Findings) -> None:
        """Adds this model's plan to `found`, which may hold another's, such as an encoder's."""
        replay, skeleton, same_as = self._passing_replay(), self.skeleton, self.trace.same_as
        choice, originals, layouts = replay.choice, skeleton.originals, self._layouts(replay)
        entries = self._entries(choice, layouts, replay.varies)
        found.cause = found.cause or (self.cause if self.scheme.outer.axes else "")
        draws = self.trace.draws or any(isinstance(m, nn.Dropout) and m.p for m in originals[skeleton.root].modules())
        for twin, original in originals.items():
            module = same_as.get(twin, twin)
            found.entries[original] += entries[module]
            found.unfused += [original] if module in choice.blocks and fuses_linears(module, skeleton) else []
            region = "whole" if module in choice.whole else "outer" if module in choice.layers else ""
            if draws and choice.ends and region:
                found.seeded[original] = region
            if module in layouts:
                found.layouts[original] = "inner" if layouts[module] else "whole"
            elif module in replay.openers or region:  # a parameter that no replay used takes its region's layout
                found.layouts[original] = "inner" if module in replay.openers else region
            if draws and not choice.ends and module in choice.blocks and (pair := choice.blocks[module]).at != "":
                *_, column, row = pair.linears
                found.pairs.append((original, *(originals[twin.get_submodule(n)] for n in (pair.at or column, row))))
        within = {module for layer in choice.layers for module in layer.modules()}
        if draws and not (choice.ends and all(call.module in within for call, _ in self.trace.draws)):
            found.seeded[originals[skeleton.root]] = "whole"
        if choice.ends:
            found.entries[originals[choice.ends[0]]].append(plan.Split())
            found.entries[originals[choice.ends[1]]].append(plan.Gather())

        split = split_modules(choice.blocks, choice.experts)
        unsplit = [call.module for call in self.stack.children if not holds(call.module, split)]
        unsplit += self.unseen.idle_parts(self.stack.layers)
        unsplit += [twin for twin, module in same_as.items() if module in unsplit]
        # A module that runs whole may read its children's parameters on paths that no replay takes, as with a cache.
        readers = {(child, m) for m in unsplit + self.unseen.patched for child in m.modules() if child is not m}
        found.readers += [(originals[owner], originals[reader]) for owner, reader in skeleton.readers | readers]
        found.outputs[originals[skeleton.root]] = [key for key in self.hints.recorded if key not in replay.refused]
        found.tried[originals[skeleton.root]] = list(self.hints.inputs)
        found.stacks += [originals[each] for each in self.stack.containers if holds(each, split)]
        found.unsplit += self._large(unsplit) if self.stack.layers or choice.blocks else ["all its layers"]

    def _entries(self, choice: Choice, layouts: dict[nn.Module, bool], used: Container[Tensor]) -> Entries:
        """Returns the entries of the skeleton's modules, apart from those in skipped layers."""
        found: Entries = collections.defaultdict(list)
        widths = {norm: self.trace.calls[norm][0].inputs[0].shape[-1] for norm in choice.norms}
        columns: dict[nn.Module, Any] = {}  # for a norm over all heads, the Column before it
        for module, (block, linears, norms, at) in choice.blocks.items():
            if at is not None:
                found[module.get_submodule(at)].append(block)
            for name, (entry, _) in linears.items():
                found[module.get_submodule(name)].append(entry)
            for norm, column in zip(map(module.get_submodule, norms), norms.values(), strict=True):
                entry, widths[norm] = linears[column]
                columns[norm] = plan.Column(head_dim=entry.head_dim) if isinstance(entry, plan.Row) else entry
        last = [module for module in self.trace.calls if isinstance(module, ThinLinear) and self.hints.is_example][-1:]
        heads = [module for module in last if module.out_features >= module.in_features]
        read = self.unseen.read if self.hints.is_example else ()  # other code may use a table as the head
        for module, original in self.skeleton.originals.items():
            calls = self.trace.calls.get(module, [])
            if module in widths:
                found[module].append(plan.Norm(None if width_of(original) else widths[module], columns.get(module)))
            elif module in choice.experts:
                found[module].append(plan.Experts())
            elif module in choice.whole:
                found[module].append(plan.Whole())
            elif layouts.get(module) is not False or not calls or module in read:
                continue  # the rest is for modules that are only called, and on whole tensors
            elif is_plain_table(original) and all(getattr(call.inputs[0], "ndim", 1) for call in calls):
                found[module].append(plan.Embed("whole"))  # a sharded table needs ids with a dimension
            elif (module in heads or "wise" in self.hints.styles.get(original, "")) and type(original) is nn.Linear:
                only_called = module.weight not in used and module not in self.unseen.in_patched
                found[module] += [plan.Head()] if only_called else []
        return found

    def _large(self, unsplit: list[nn.Module]) -> list[str]:
        """Names the unsplit modules that hold matrices, and the layers' other modules with stacks of them."""
        names, inside = self.skeleton.names, {module for each in unsplit for module in each.modules()}
        large = [m for m in unsplit if any(p.dim() > 1 for p in self.skeleton.originals[m].parameters())]
        large += [m for m in names if isinstance(m, ThinExperts) and self.trace.same_as.get(m, m) not in self.experts]
        split = {module for stack in self.stack.containers for module in stack.modules()} - inside
        split -= {conv for module in names for conv in convolutions(module)}  # they are cut with their mixers
        large += [m for m in names if m in split and any(p.dim() == 3 for p in m.parameters(False))]
        return [names[module] for module in large]


def _needs_one_axis(block: plan.Block) -> bool:
    return bool(block.gather_input or block.flat or block.context)


def _kind(module: nn.Module) -> object:
    """Modules with the same class and the same shapes fall back together."""
    return type(module), tuple((name, p.shape) for name, p in module.named_parameters())


def is_plain_table(module: nn.Module) -> bool:
    if not isinstance(module, nn.Embedding) or module.sparse or "forward" in vars(module) or list(module.children()):
        return False
    stock = type(module).forward is nn.Embedding.forward
    return [name for name, _ in module.named_parameters()] == ["weight"] and (stock or extends_embedding(module))
