"""Splits Transformers' experts, whose weights are stacked in tensors of three dimensions, in 1D.

Each rank has either some *whole* experts, or a part of every expert's width. In both layouts the router runs on the
rank's own tokens, the ranks gather all tokens, and each runs the module's own forward on its part of the weights.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedtp import _compat, plan
from fusedtp._core import random, token_transfers
from fusedtp._core.autograd import Partition
from fusedtp._core.schemes import Scheme
from fusedtp._core.sharding import Ragged, Sharding, Span, chunk, share
from fusedtp._core.wrappers import Call, GridWrapper
from fusedtp.convert.regions import rows_by_rank
from fusedtp.convert.replicated_parameters import Part
from fusedtp.convert.rules import Rule
from fusedtp.derive.shares import LocalConfig
from fusedtp.hf import compat
from fusedtp.native import C
from fusedtp.nn.probe import cpu_noise, run_with

ALIGNMENT = 8  # in elements, since grouped matmuls need rows that are multiples of 16 bytes
LAYOUTS = "auto", "whole", "split"
_CHOSEN = "num_experts_per_tok", "moe_topk", "top_k_experts"  # what configs call the number of a token's experts
_NEEDS_SPLIT = (
    "fusedtp: with whole experts on each rank, the host reads the number of a rank's rows, which a captured or "
    'compiled graph cannot hold. Pass experts="split" to parallelize or from_pretrained.'
)


class Form(NamedTuple):
    """The attributes by which Transformers' experts state how their weights are laid out."""

    has_gate: bool = True
    has_bias: bool = False
    is_transposed: bool = True
    is_concatenated: bool = True


def routes(module: Any) -> bool:
    """Whether the experts take the router's choices. Llama 4's do not: each takes a copy of every token."""
    return all(hasattr(module, name) for name in Form.__annotations__)


def _form(module: Any) -> Form:
    return Form(*(getattr(module, name) for name in Form.__annotations__)) if routes(module) else Form()


def stacked(module: Any) -> bool:
    own = {name: parameter.dim() for name, parameter in module.named_parameters(recurse=False)}
    if routes(module):
        return "down_proj" in own
    return own == {"gate_up_proj": 3, "down_proj": 3} and len(inspect.signature(module.forward).parameters) == 1


def dimensions(module: Any) -> dict[str, int | None]:
    """Returns each parameter's dimension that holds the experts' width, or None for the down projection's bias."""
    gated, biased, flip, _ = _form(module)
    up = "gate_up_proj" if gated else "up_proj"
    found: dict[str, int | None] = {up: 2 if flip else 1, "down_proj": 1 if flip else 2}
    return found | ({f"{up}_bias": 1, "down_proj_bias": None} if biased else {})


def spans(module: Any, name: str, width: int, parts: int, rank: int) -> tuple[Span, ...]:
    """Returns what a rank computes with, along the dimension of this parameter that holds the width."""
    start, count = chunk(width, parts, rank)
    if width % ALIGNMENT == 0 and width >= ALIGNMENT * parts:
        start, count = (ALIGNMENT * each for each in share(width // ALIGNMENT, parts, rank))
    if name == "down_proj" or not _form(module).has_gate:
        return ((start, count),)
    return ((start, count), (width + start, count)) if _form(module).is_concatenated else ((2 * start, 2 * count),)


def _trial(module: Any, results: Callable[[Callable[..., Tensor], list[Tensor]], tuple[Tensor, Tensor]]) -> bool:
    """Whether the two tensors that `results(run, inputs)` returns agree. `run(inputs, parts, rank, count)` runs the
    module's own forward on one rank's part of the width of `count` experts, which all have one small random weight."""
    dims, width, draw = dimensions(module), 6, torch.Generator().manual_seed(0)
    wholes = {}
    for name, dim in dims.items():
        shape = list(getattr(module, name).shape)
        if dim:
            shape[dim] = sum(count for _, count in spans(module, name, width, 1, 0))
        wholes[name] = cpu_noise(draw, 1, *shape[1:]) / 4
    count, hidden = len(module.down_proj), module.down_proj.shape[1 if dims["down_proj"] == 2 else 2]
    probe, inputs = copy.copy(module), [cpu_noise(draw, 3 if routes(module) else count, hidden)]
    if routes(module):
        inputs += [torch.tensor([[0, -1], [1, 0], [-1, 1]], device="cpu") % count, cpu_noise(draw, 3, 2)]
        probe.config = copy.copy(module.config)
        compat.use_plain_code(probe.config)

    def run(inputs: list[Tensor], parts: int = 1, rank: int = 0, count: int = count) -> Tensor:
        weights, probe.num_experts = {}, count
        for name, dim in dims.items():
            own = [wholes[name].narrow(dim, *span) for span in spans(module, name, width, parts, rank)] if dim else []
            one = torch.cat(own, dim) if dim else wholes[name] * (rank == 0)
            weights[name] = one.expand(count, *one.shape[1:])
        return run_with(probe, weights, *inputs)

    try:
        actual, expected = results(run, inputs)
        return bool((actual - expected).norm() <= 1e-4 * expected.norm())
    except (RuntimeError, IndexError):
        return False


def splits(module: Any, parts: int) -> bool:
    """Whether the experts' results for two halves of the width add up to the whole result."""
    dims = dimensions(module)
    if {name for name, _ in module.named_parameters()} != set(dims):
        return False
    if chunk(module.down_proj.shape[dims["down_proj"]], parts, parts - 1)[1] == 0:
        return False
    return _trial(module, lambda run, inputs: (run(inputs, 2, 0) + run(inputs, 2, 1), run(inputs)))


def runs_whole(module: Any) -> bool:
    """Whether the experts' code gives the same result if it has only one expert, and takes each choice as a token."""

    def results(run: Callable[..., Tensor], inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
        x, choices, weights = inputs
        first, second = (run([x, 0 * choices[:, :1], each], count=1) for each in weights.split(1, 1))
        return first + second, run(inputs)

    return routes(module) and _trial(module, results)


def prefers_whole(module: Any, ranks: int, tokens: int, shards: int = 1) -> bool:
    """What `experts="auto"` chooses for a grid of `ranks` ranks that takes `tokens` tokens in a batch.

    `fully_shard` pads a rank's experts to a multiple of its `shards`. Whole experts are not chosen if that would make
    them a quarter larger than split ones."""
    down, dim = module.down_proj, dimensions(module)["down_proj"]
    held, held_if_split = (chunk(count, shards, 0)[1] for count in (chunk(len(down), ranks, 0)[1], len(down)))
    if not routes(module) or held * ranks > 1.25 * held_if_split:
        return False
    stated = next(filter(None, (getattr(module.config, name, None) for name in _CHOSEN)), 1)
    chosen = max(stated) if isinstance(stated, list) else stated  # Hunyuan has a number for each layer
    sizes = C.ExpertSizes(tokens, len(down), chosen, down.shape[1 if dim == 2 else 2], down.shape[dim], module.has_gate)
    return C.whole_experts_are_faster(sizes, ranks) and runs_whole(module)


def lay_out(rules: Iterable[Rule], layout: str, tokens: int, shards: int) -> None:
    """Fixes the layout of the experts among a plan's rules. The arguments are those of `parallelize`."""
    for rule in [rule for rule in rules if isinstance(rule, ExpertsRule) and rule.scheme.inner.features]:
        ranks = rule.scheme.comm.group.size()
        rule.whole = prefers_whole(rule.module, ranks, tokens, shards) if layout == "auto" else layout == "whole"
        if layout == "whole" and not runs_whole(rule.module):
            raise ValueError(
                f"{rule.op}: expected experts='split' or 'auto', got 'whole'. The code of {type(rule.module).__name__} "
                "does not run on some of its experts, with the router's choices for those."
            )


class ExpertsRule(Rule, entries=[plan.Experts]):
    whole = False  # whether each rank gets whole experts
    cards_differ = False  # whether the ranks have different kinds of GPU

    def check(self, replacements: Mapping[nn.Module, Rule]) -> None:
        self.expect_verified()

    def parts(self) -> dict[tuple[nn.Module, str], Part]:
        stored = storage(self.scheme, self.module, self.whole) if self.scheme.inner.features else {}
        return {(self.module, name): Part(stored=sharding) for name, sharding in stored.items()}

    def apply(self, module: nn.Module) -> None:
        if self.whole:
            WholeExperts(self.scheme, module)
        elif self.scheme.inner.features:
            SplitWidths(self.scheme, module, self.cards_differ)


def storage(scheme: Scheme, module: Any, whole: bool) -> dict[str, Sharding]:
    """Returns how each parameter is stored: in plain chunks of the experts or of their width, as checkpoints and
    `fully_shard` need."""
    dims = dict.fromkeys(dimensions(module), 0) if whole else dimensions(module)
    return {
        name: tuple(scheme.inner.features if each == dim else () for each in range(getattr(module, name).dim()))
        for name, dim in dims.items()
    }


class ExpertsForward(GridWrapper):
    """What both layouts share. Their inputs are the tokens, the router's choices and the weights of those."""

    hides_children = True

    def __init__(self, scheme: Scheme, module: Any, whole: bool) -> None:
        self.stored, self.axis = storage(scheme, module, whole), scheme.inner.features[0]
        super().__init__(scheme, module)

    def inputs(self, call: Call) -> tuple[list[Tensor], Partition]:
        """Returns the inputs, and how the ranks hold their tokens. Without sequence parallelism each has all."""
        comm, inputs = self.scheme.comm, [self.arguments.get(call, name) for name in self.arguments.names[:3]]
        if self.scheme.outer.axes:
            return inputs, Partition(comm.name, 0, rows_by_rank(self.scheme, self.op, inputs[0]))
        return list(comm.replicated(inputs, (self.axis,))), Partition()

    def local(self, name: str) -> Tensor:
        parameter = _compat.parameter_table(self.module)[name]
        is_split = any(self.stored[name])
        return parameter.to_local() if is_split else self.scheme.comm.replicated([parameter], (self.axis,))[0]

    def run(self, call: Call, inputs: Sequence[Tensor], shown: dict[str, Any]) -> Tensor:
        """Runs the module's own forward on these inputs, with the attributes `shown` in place of its own."""
        for name, value in zip(self.arguments.names, inputs, strict=False):
            call = self.arguments.put(call, name, value)
        attributes = self.module.__dict__
        before = {name: attributes[name] for name in shown if name in attributes}
        attributes.update(shown)
        try:
            return self.proceed(*call)
        finally:
            for name in shown:
                attributes.pop(name)
            attributes.update(before)


class WholeExperts(ExpertsForward):
    """The module's own forward gets only the rows of this rank's experts, each as a token with one choice."""

    def __init__(self, scheme: Scheme, module: Any) -> None:
        self.span = scheme.comm.span(scheme.inner.features, len(module.down_proj))
        super().__init__(scheme, module, whole=True)

    @torch.compiler.disable(reason=_NEEDS_SPLIT)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if random.capturing(self.scheme.device):
            raise RuntimeError(_NEEDS_SPLIT)
        inputs, tokens = self.inputs((args, kwargs))
        picked = token_transfers.PickRows.apply(*inputs, self.span, tokens)
        shown: dict[str, Any] = {name: self.local(name) for name in self.stored}
        if not self.span[1]:  # a rank without experts runs one of zeros, so that it takes part in backward
            shown = {name: F.pad(empty, (0, 0) * (empty.dim() - 1) + (0, 1)) for name, empty in shown.items()}
        y = self.run((args, kwargs), picked[:3], shown | {"num_experts": self.span[1] or 1})
        y = token_transfers.SumRows.apply(y, picked[3:], tokens)
        return y if tokens.group else self.scheme.comm.all_reduce(y, (self.axis,))


class SplitWidths(ExpertsForward):
    """Where gates and values are stored one after the other, a stored chunk does not hold matching parts of both.
    The ranks then exchange the first matmul's result, or the weights if the module's code has no hook for that."""

    def __init__(self, scheme: Scheme, module: Any, cards_differ: bool) -> None:
        super().__init__(scheme, module, whole=False)
        self.cards_differ, self.dims, parts = cards_differ, dimensions(module), scheme.comm.group.size()
        self.width = width = module.down_proj.shape[self.dims["down_proj"]]
        self.shapes = {name: getattr(module, name).shape for name in self.dims}
        self.cuts: dict[str, Ragged] = {}  # the parts that the ranks use, where they differ from the stored chunks
        for name, dim in self.dims.items():
            used = tuple(spans(module, name, width, parts, rank) for rank in range(parts))
            if dim and used != tuple((chunk(self.shapes[name][dim], parts, at),) for at in range(parts)):
                self.cuts[name] = Ragged(self.axis, used)
        self.may_swap = routes(module) and "gate_up_proj" in self.cuts and 2 * width % (ALIGNMENT * parts) == 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs, tokens = self.inputs((args, kwargs))
        if tokens.group:
            inputs = [token_transfers.gather(each, tokens) for each in inputs]
        kernel = getattr(self.module.config, compat.EXPERTS_KERNEL) if self.may_swap else None
        swaps = kernel in ("auto", "grouped_mm", "batched_mm")  # these kernels call APPLY_GATE
        shown: dict[str, Any] = {name: self._parameter(name, swaps) for name in self.dims}
        if swaps:
            gate = getattr(self.module, compat.APPLY_GATE)
            shown[compat.APPLY_GATE] = lambda product: gate(self._swap(product))
        if kernel == "auto":
            shown["config"] = LocalConfig(self.module.config, {compat.EXPERTS_KERNEL: self._kernel(shown, inputs)})
        y = self.run((args, kwargs), inputs, shown)
        return token_transfers.scatter(y, tokens) if tokens.group else self.scheme.comm.all_reduce(y, (self.axis,))

    def _kernel(self, shown: dict[str, Any], inputs: list[Tensor]) -> str:
        """Kernels order the rows of the first matmul's result differently, so ranks that exchange it need one kernel.
        The kernel is chosen from what all ranks have in common: the size of a stored chunk, and the kind of GPU."""
        if self.cards_differ:
            return "grouped_mm"
        from transformers.integrations.moe import get_best_experts_implementation

        weight = shown["gate_up_proj"]
        alike = SimpleNamespace(has_gate=True, gate_up_proj=weight, down_proj=weight[:, : weight.shape[1] // 2])
        return get_best_experts_implementation(alike, inputs[0], inputs[1])

    def _parameter(self, name: str, swaps: bool) -> Tensor:
        comm, value, dim = self.scheme.comm, self.local(name), self.dims[name]
        if dim is None:  # the ranks' results are summed, so only rank 0 adds the last bias
            return value * (comm.rank == 0)
        if name not in self.cuts or (swaps and name != "down_proj"):
            return value
        old = self.stored[name]
        return comm.redistribute(value, self.shapes[name], old, (*old[:dim], self.cuts[name], *old[dim + 1 :]))

    def _swap(self, product: Tensor) -> Tensor:
        shape, new = (product.shape[0], 2 * self.width), ((), self.cuts["gate_up_proj"])
        return self.scheme.comm.redistribute(product, shape, ((), (self.axis,)), new)
