"""Runs a model's own code once, on a copy with almost no weights, and records what each layer multiplies and saves.

Each tensor that depends on the tokens is labelled with its *sources*: the last linears that it went through. A plan
then tells how the tensor is split, since whatever comes out of a column-wise linear is split by heads or by features.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusedtp import _compat
from fusedtp.derive.skeleton import ThinExperts, ThinLinear, isolated
from fusedtp.derive.trace import leading
from fusedtp.hf.hints import TransformersSkeleton

CPU = torch.device("cpu")
_PRODUCTS = ("matmul", "__matmul__", "bmm", "baddbmm", "einsum")
# CUDA's autocast runs these in float32, and the CPU's does not.
_WIDENED = ("pow", "__pow__", "rsqrt", "exp", "log", "softplus", "softmax", "log_softmax", "layer_norm", "cumsum")
Sources = frozenset[nn.Module]


class Kept(NamedTuple):
    """A tensor that `owner` saved for backward or was called with. All modules here are those of the real model."""

    owner: Any
    sources: Sources
    address: int
    bytes: float  # for each token, or with `scores` for each pair of tokens
    element_size: int
    scores: bool


class Product(NamedTuple):
    """A call of a linear, or of stacked experts."""

    input: Kept
    k: int
    n: int
    rows: float  # for each token
    follows_attention: bool = False


@dataclass
class Scores:
    """A product of queries and keys."""

    queries: Kept
    heads: int
    key_dim: int
    value_dim: int = 0  # stays 0 if the scores weigh no values


@dataclass
class Record:
    """What `layer` did. It also stands for the later layers that are built alike."""

    layer: nn.Module
    saved: list[Kept] = field(default_factory=list)
    inputs: list[Kept] = field(default_factory=list)  # the first argument of each call of a module
    linears: list[Product] = field(default_factory=list)
    experts: list[Product] = field(default_factory=list)
    attention: list[Scores] = field(default_factory=list)


def sample(skeleton: TransformersSkeleton, length: int) -> dict[str, Any]:
    """Returns the model's arguments for one sample: an image, or `length` tokens."""
    config = skeleton.root.config
    if not skeleton.takes("input_ids"):
        sides = [config.image_size] * 2 if isinstance(config.image_size, int) else config.image_size
        return {"pixel_values": torch.zeros(1, config.num_channels, *sides)}
    tokens = skeleton.tokens()
    ids = tokens["input_ids"].flatten().repeat(length)[None, :length]
    own = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": torch.arange(length)[None]}
    return {name: own.get(name, value) for name, value in tokens.items()}


def _length(config: Any) -> int:
    """A number of tokens that is unlikely to equal another size, and that almost fills one chunk of a recurrence."""
    chunks = [n for key, n in vars(config).items() if key.endswith("chunk_size") and type(n) is int and n <= 256]
    return min(max([64, *chunks]), getattr(config, "max_position_embeddings", None) or 256) - 3


def _outline(layer: nn.Module) -> str:
    """Equal for layers that are built alike, apart from their indices. Such layers cost the same."""
    plain = [
        (name, key, value)
        for name, module in layer.named_modules()
        for key, value in (("class", type(module).__name__), *vars(module).items())
        if isinstance(value, int | str) and not key.endswith(("idx", "index"))
    ]
    return repr([plain, [(p.shape, p.requires_grad) for p in layer.parameters()]])


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Recorder(TorchFunctionMode):
    """`stream` is the dtype of the weights as forward sees them, and `compute` that of the matmuls. If attention is
    `fused`, its scores and operands are left out of what is saved."""

    def __init__(
        self, base: nn.Module, linears: Container[nn.Module], stream: torch.dtype, compute: torch.dtype
    ) -> None:
        super().__init__()
        self.base, self.linears, self.stream, self.compute = base, linears, stream, compute
        self.sources: dict[int, Sources] = {}  # by the address of each tensor that depends on the tokens
        self.constant: set[int] = set()
        self.alive: list[Any] = []  # so that no address is used twice
        self.packed: list[Tensor] = []
        self.record: Record | None = None
        self.length, self.hidden, self.attended = 0, 0, False

    def run(self, layers: Container[nn.Module], fused: bool, autocast: bool) -> dict[nn.Module, Record]:
        """Returns a record for each of the layers that ran."""
        self.layers, self.fused, self.autocast = layers, fused, autocast
        self.records: dict[nn.Module, Record] = {}
        self.firsts: dict[str, tuple[nn.Module, Any]] = {}  # for each outline, the first such layer and its output
        with isolated(CPU, "reading the model"):
            self.skeleton = skeleton = TransformersSkeleton(self.base, CPU, self.linears)
            for twin, original in skeleton.originals.items():
                for name, p in () if isinstance(twin, ThinLinear) else twin.named_parameters(recurse=False):
                    values = torch.empty(0).set_(p.untyped_storage()).to(self.stream)  # a large one is a strided view
                    p.data = values.as_strided(p.shape, p.stride())
                    p.requires_grad_(getattr(original, name).requires_grad)
            inputs = sample(skeleton, _length(skeleton.root.config))
            skeleton.root.eval()
            hooks = torch.autograd.graph.saved_tensors_hooks(self.packed.append, lambda _: torch.empty(0))
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast), hooks, self:
                skeleton.run(self._observe, **inputs)
        for record in self.records.values():
            kept = {each.address: each for each in reversed(record.saved)}
            record.saved = [each for at, each in kept.items() if at in self.sources or at not in self.constant]
        return self.records

    def _is_scores(self, value: Any) -> bool:
        lengths = self.length, self.length + 1  # attention sinks add a column
        return isinstance(value, Tensor) and value.dim() > 2 and all(size in lengths for size in value.shape[-2:])

    def _kept(self, tensor: Tensor, sources: Sources | None = None) -> Kept:
        self.alive.append(tensor)
        owner, address, scores = self.skeleton.stack[-1], _address(tensor), self._is_scores(tensor)
        size = tensor.untyped_storage().nbytes() / self.length ** (1 + scores)
        sources = self.sources.get(address, sources or frozenset())
        return Kept(self.skeleton.originals[owner], sources, address, size, tensor.element_size(), scores)

    def _made(self, shape: Any, dtype: torch.dtype, sources: Sources) -> Tensor:
        """A new result that needs a gradient."""
        result = torch.ones(shape, dtype=dtype, requires_grad=True).clone()
        self.alive.append(result)
        self.sources[_address(result)] = sources
        return result

    def _linear(self, record: Record, x: Tensor, n: int) -> Tensor:
        kept, k = self._kept(x), x.shape[-1]
        record.linears.append(Product(kept, k, n, x.numel() / k / self.length, self.attended))
        self.attended = False
        return self._made((*x.shape[:-1], n), self.compute if self.autocast else x.dtype, frozenset([kept.owner]))

    def _observe(self, module: nn.Module, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        (x, *routing), original, record = leading(module, args, kwargs), self.skeleton.originals[module], self.record
        if record is None and original in self.layers and isinstance(x, Tensor):
            outline = _outline(original)
            first, output = self.firsts.get(outline, (original, None))
            if first is not original:
                self.records[original] = self.records[first]
                return output
            self.length, self.hidden = x.shape[1] if len(x) == 1 else len(x), x.shape[-1]
            fresh = self._made(x.shape, x.dtype, frozenset())
            name = next(iter(inspect.signature(forward).parameters))
            args, kwargs = ((fresh, *args[1:]), kwargs) if args else (args, kwargs | {name: fresh})
            self.record = self.records.setdefault(original, Record(original))
            output, self.record = forward(*args, **kwargs), None
            self.firsts[outline] = original, output
            return output
        if isinstance(module, ThinLinear):
            if record is None:
                return self._made((*x.shape[:-1], module.out_features), self.compute, frozenset())
            return self._linear(record, x, module.out_features)
        if record is None or not isinstance(x, Tensor):
            return forward(*args, **kwargs)
        record.inputs.append(self._kept(x))
        if isinstance(module, ThinExperts):
            rows = x.numel() / x.shape[-1] if routing[0] is None else routing[0].numel()
            record.experts.append(Product(record.inputs[-1], x.shape[-1], x.shape[-1], rows / self.length))
            return self._made(x.shape, x.dtype, frozenset())
        return forward(*args, **kwargs)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        record, kwargs, name = self.record, kwargs or {}, getattr(function, "__name__", "")
        if record is None:
            return function(*args, **kwargs)
        operands = list(_compat.tensors_in((args, kwargs)))
        labels = [self.sources[at] for at in map(_address, operands) if at in self.sources]
        sources: Sources = frozenset().union(*labels)
        if labels and function is F.linear:
            return self._linear(record, operands[0], len(operands[1]))
        if self.autocast and name in _WIDENED and args[0].is_floating_point():
            args = args[0].float(), *args[1:]
        if labels and name in _PRODUCTS and all(each.dtype in (self.stream, self.compute) for each in operands):
            return self._multiply(record, functools.partial(function, **kwargs), args, sources)
        self.packed.clear()
        result = function(*args, **kwargs)
        results = args[:1] if name == "__setitem__" else list(_compat.tensors_in(result))
        self.alive += [*operands, *results]
        self.constant.update(map(_address, operands))
        if labels:
            self.sources |= {_address(each): sources for each in results}
            attends = name in _PRODUCTS and self._note_attention(record, operands, result)
            self._save(record, self.packed, sources, attends)
        return result

    def _save(self, record: Record, tensors: list[Tensor], sources: Sources, attends: bool) -> None:
        saved = [self._kept(each, sources) for each in tensors]
        record.saved += [each for each in saved if not (self.fused and (attends or each.scores))]

    def _multiply(self, record: Record, function: Any, args: Any, sources: Sources) -> Tensor:
        """Takes the place of a matmul, which would be slow in half precision on a CPU. It saves its two operands."""
        operands = list(_compat.tensors_in(args))
        dtype = self.compute if self.autocast else operands[-1].dtype
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            shape = function(*(each.float() if isinstance(each, Tensor) else each for each in args)).shape
        result = self._made(shape, dtype, sources)
        varying = [each.to(dtype).contiguous() for each in operands[-2:] if _address(each) in self.sources]
        self._save(record, varying, sources, self._note_attention(record, operands, result))
        return result

    def _note_attention(self, record: Record, operands: list[Tensor], result: Tensor) -> bool:
        """Whether this matmul is one of attention's two."""
        if record.attention and any(map(self._is_scores, operands[-2:])) and not self._is_scores(result):
            scores = record.attention[-1]
            scores.value_dim, self.attended = result.numel() // self.length // scores.heads, self.fused
        elif self._is_scores(result) and not any(map(self._is_scores, operands[-2:])):
            heads, queries = result.shape[:-2].numel(), operands[-2]
            record.attention.append(Scores(self._kept(queries), heads, queries.numel() // self.length // heads))
        else:
            return False
        return True
