"""Reads a model as `parallelize` would: it builds the model on the meta device, and derives and checks its plans."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedtp import _compat, plan
from fusedtp.convert.parallelize import Conversion
from fusedtp.derive.skeleton import isolated
from fusedtp.derive.trace import Trace
from fusedtp.grid import scheme_of
from fusedtp.hf import compat, experts, families
from fusedtp.hf.adapters import rules, support
from fusedtp.hf.hints import LENGTH, TransformersSkeleton
from fusedtp.hf.lm.causal import Logits
from fusedtp.tools.planner import configs
from fusedtp.tools.planner.job import AxisSizes, Job, head_parts
from fusedtp.tools.planner.layers import Split
from fusedtp.tools.planner.paper_grid import PaperGrid
from fusedtp.tools.planner.recording import CPU, Record, Recorder, sample
from fusedtp.tools.planner.sizes import Head, Sizes

_SHORT_CHUNK = 8
_DTYPES = {2: torch.bfloat16, 4: torch.float32, 8: torch.float64}  # by size, since nothing else changes the memory


class Lora(NamedTuple):
    rank: int
    targets: tuple[str, ...] = ()  # if empty, the reader chooses them

    def arguments(self, generates: bool) -> dict[str, Any]:
        """The arguments of PEFT's `LoraConfig`. PEFT takes "all-linear" only as a string."""
        targets = self.targets[0] if self.targets == ("all-linear",) else list(self.targets)
        return {"r": self.rank, "target_modules": targets} | ({"task_type": "CAUSAL_LM"} if generates else {})


class _Repeat(nn.Module):
    """Takes the place of a layer that repeats an earlier one. It has that layer's attributes, and does nothing."""

    def __init__(self, layer: nn.Module, nones: tuple[None, ...] | None) -> None:
        super().__init__()
        self.nones = nones  # what follows the output, if the layer returns a tuple
        vars(self).update({key: value for key, value in vars(layer).items() if key not in _compat.MODULE_STATE})

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return hidden_states.clone() if self.nones is None else (hidden_states.clone(), *self.nones)


def _layer_lists(module: nn.Module) -> Iterator[nn.ModuleList]:
    """The outermost lists whose items have modules inside."""
    if isinstance(module, nn.ModuleList) and any(list(item.children()) for item in module):
        yield module
    else:
        for child in module.children():
            yield from _layer_lists(child)


def _brief(error: Exception) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silences the libraries' advice on running the model, such as to install faster kernels."""
    with compat.logging_only_errors(), warnings.catch_warnings(action="ignore"):
        yield


@contextlib.contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        with _quiet():
            yield
    except ImportError as error:
        raise ValueError(f"reading {source} needs a library that is not installed: {_brief(error)}") from None
    except Exception as error:  # Transformers raises many different classes of error for a bad config
        raise ValueError(f"cannot read the model in {source}: {_brief(error)}{compat.untested()}") from error


@contextlib.contextmanager
def _short_chunks(model: nn.Module) -> Iterator[None]:
    """A recurrence such as Mamba's pads a trial's few tokens to a whole chunk. A short one is quicker, and equal."""
    with contextlib.ExitStack() as changes:
        for module in model.modules():
            if type(size := vars(module).get("chunk_size")) is int and size > _SHORT_CHUNK:
                changes.callback(setattr, module, "chunk_size", size)
                vars(module)["chunk_size"] = _SHORT_CHUNK
        yield


class Reader:
    """`source` is a config.json, its folder, or a model's name on the Hub. Raises ValueError for a bad config, and for
    a model that `parallelize` refuses."""

    lora: Lora | None = None

    def __init__(self, source: str) -> None:
        self.source = source
        try:
            self.values = configs.load(source)
        except (OSError, ValueError, RecursionError) as error:
            raise ValueError(
                f"expected --config to be a config.json, its folder or a model's name: {source}: {error}"
            ) from None
        with _reading(source):
            self.model, self.class_name = configs.meta_model(self.values)
            self.parameters = sum(p.numel() for p in self.model.parameters())
            self.generates, self.recomputes = self.model.can_generate(), self.model.supports_gradient_checkpointing
            self.output = self.model.get_output_embeddings()
            self.base = self.model.get_submodule(families.base_names(self.model)[-1])
            if self.model.config.is_encoder_decoder:
                raise ValueError("expected a model with one stack of layers, got an encoder-decoder")
            with _short_chunks(self.model):
                self._drop_repeats()
            self._start()

    def with_lora(self, adapters: Lora) -> Reader:
        """Returns a reader of the same model with these adapters. This one must have none."""
        twin = copy.copy(self)
        with _reading(self.source):
            import peft

            model, twin.base, twin.output, twin.counts = copy.deepcopy(
                (self.model, self.base, self.output, self.counts)
            )
            twin.lora = Lora(adapters.rank, adapters.targets or self._default_targets())
            with torch.device("meta"):
                twin.model = peft.get_peft_model(model, peft.LoraConfig(**twin.lora.arguments(self.generates)))
            twin._start()
        return twin

    def _start(self) -> None:
        """Derives the plan on one rank."""
        self._splits: dict[object, Split | str] = {}
        self._records: dict[object, tuple[int, dict[nn.Module, Record]]] = {}
        self._sizes: dict[object, Sizes] = {}
        self._refusals: dict[tuple[bool, bool], str] = {}
        self._conversion = self._convert(1, 1, 1)
        self.alone = alone = Split(self._conversion)
        widths = [m.down_proj.shape[experts.dimensions(m)["down_proj"]] for m in alone.modules(plan.Experts)]
        self.units = sorted({*map(alone.units, alone.modules(plan.Column | plan.Row)), *widths})
        self.heads = min([*map(alone.units, alone.modules(plan.Row)), *widths], default=1)

    def _drop_repeats(self) -> None:
        """Leaves one layer of each kind in the model, so that deriving a plan is quick. Counts each kind's layers."""
        lists = list(_layer_lists(self.base))
        if not lists:
            raise ValueError(f"expected a model with a list of layers, got a {type(self.base).__name__} with none")
        with isolated(CPU, "reading the model"):
            skeleton = TransformersSkeleton(self.base, CPU, ())
            inputs = skeleton.tokens() if skeleton.takes("input_ids") else sample(skeleton, LENGTH)
            same_as = Trace(skeleton, inputs, lambda module: None).same_as
        nones = {skeleton.originals[twin]: rest for twin, rest in skeleton.skipped_tuples.items()}
        skipped = (*skeleton.skipped, *skeleton.skipped_tuples)
        firsts = {skeleton.originals[twin]: skeleton.originals[same_as[twin]] for twin in skipped}
        self.counts = collections.Counter(firsts.get(layer, layer) for each in lists for layer in dict.fromkeys(each))
        for each in lists:
            for index, layer in enumerate(each):
                each[index] = _Repeat(layer, nones.get(layer)) if layer in firsts else layer
        # All but the first of the placeholders at a list's end can go too, unless the model's code counts on them.
        ends = {each: 2 + max(at for at, layer in enumerate(each) if layer in self.counts) for each in lists}
        tails = {each: each[end:] for each, end in ends.items()}
        for each, end in ends.items():
            del each[end:]
        try:
            with isolated(CPU, "reading the model"), torch.no_grad():
                TransformersSkeleton(self.base, CPU, ()).run(lambda _, call, a, k: call(*a, **k), **inputs)
        except ValueError:
            for each, tail in tails.items():
                each.extend(tail)

    def _default_targets(self) -> tuple[str, ...]:
        """The names of the linears that the plan splits. Beside stacked experts only those of attention, since PEFT
        takes the name of an MLP's linear to mean the experts too, whose adapters take far more memory."""
        split = self.alone
        routed = any(experts.stacked(module) for module in self.base.modules())
        linears = set(split.modules(plan.Column | plan.Row))
        if routed:
            blocks = {split.parents[m] for m in split.modules(plan.Row) if (split.entry(m, plan.Row).head_dim or 1) > 1}
            linears = {module for module in linears if split.parents[module] in blocks}
        names = [name.rpartition(".")[2] for name, module in self.base.named_modules() if module in linears]
        if not names:
            raise ValueError("expected --lora-targets, since the plan splits no linear that LoRA could adapt")
        return tuple(dict.fromkeys(names))

    def _convert(self, x: int, y: int, z: int) -> Conversion:
        grid = PaperGrid(x, y, z)
        support.check_model("parallelize", self.model, scheme_of(grid))
        with _short_chunks(self.model):
            return Conversion(self.model, grid, families.derive(self.model, scheme_of(grid), None), rules.expand)

    def _refusal(self, stay_split: bool, fused_loss: bool) -> str:
        if (options := (stay_split, fused_loss)) not in self._refusals:
            self._refusals[options] = ""
            try:
                with _quiet(), _short_chunks(self.model):
                    Logits(self._conversion, *options)
            except ValueError as error:
                self._refusals[options] = _brief(error)
        return self._refusals[options]

    @property
    def against_fused_loss(self) -> str:
        """The error with which `parallelize` refuses `fused_loss=True`, or ""."""
        return self._refusal(stay_split=False, fused_loss=True)

    @property
    def splits_logits(self) -> bool:
        """Whether `parallelize` takes `gather_logits="dtensor"`."""
        return not self._refusal(stay_split=True, fused_loss=False)

    def _split(self, axes: AxisSizes) -> Split | str:
        """Returns the plan on such a grid, or why there is none. Grids share a plan if they split the same dimensions
        of the activations, and if the same numbers of heads and features divide evenly among their ranks."""
        parts, features = head_parts(axes), (axes.get("col") or axes.get("z", 1)) > 1
        one_axis = all(size == 1 for axis, size in axes.items() if axis != "y")
        if one_axis and parts == 1:
            return self.alone
        evenly = tuple("divides" if n % parts == 0 else parts if parts % n else "is shared" for n in self.units)
        if (key := (one_axis, features, parts > 1, evenly)) not in self._splits:
            try:
                with _quiet():
                    self._splits[key] = Split(self._convert(2 - one_axis, parts, 1 + features))
            except ValueError as error:
                self._splits[key] = _brief(error)
        return self._splits[key]

    def sizes(self, axes: AxisSizes, stream_size: int, element_size: int, autocast: bool) -> Sizes | str:
        """Returns the model's sizes on such a grid and in such a precision, or why `parallelize` refuses the grid."""
        if isinstance(split := self._split(axes), str):
            return split
        precision, fused = (stream_size, element_size, autocast), compat.fuses_attention(self.base)
        if precision not in self._records:
            linears = set(self.alone.modules(plan.Column | plan.Row))
            recorder = Recorder(self.base, linears, _DTYPES[stream_size], _DTYPES[element_size])
            with _reading(self.source):
                records = recorder.run(self.counts, fused, autocast)
            self._records[precision] = recorder.hidden, records
        if (split, precision) not in self._sizes:
            hidden, records = self._records[precision]
            kinds: collections.Counter[Any] = collections.Counter()
            for layer, count in self.counts.items():
                kinds[split.layer(records.get(layer, Record(layer)), element_size, autocast)] += count
            inside = {p for layer in self.counts for p in layer.parameters()}
            self._sizes[split, precision] = Sizes(
                hidden,
                tuple((count, layer) for layer, count in kinds.items()),
                split.weights(p for p in self.model.parameters() if p not in inside),
                self._head(split),
                self.generates,
                fused,
                bool(split.modules(plan.Split)),
                split.family.warning.partition(": ")[2],
            )
        return self._sizes[split, precision]

    def _head(self, split: Split) -> Head | None:
        if not isinstance(self.output, nn.Linear):
            return None
        weight = self.output.weight
        tied = any(module.weight is weight for module in self.base.modules() if isinstance(module, nn.Embedding))
        return Head(weight.shape[1], len(weight), weight in split.sharded, tied, weight.requires_grad)

    def job(self, axes: AxisSizes, batch: int, length: int, element_size: int, **choices: Any) -> Job | str:
        """Returns the job that trains this model with these fields of `Job`, or why `parallelize` refuses the grid."""
        job = Job(Sizes(0, (), (), None), axes, batch, length, element_size, lora=bool(self.lora), **choices)
        sizes = self.sizes(axes, job.stream_size, element_size, job.autocast)
        if isinstance(sizes, str):
            return sizes
        job = dataclasses.replace(job, model=sizes)
        if job.experts_layout and "whole_experts" not in choices:
            routed = self.alone.modules(plan.Experts)
            whole = all(experts.prefers_whole(each, job.ranks, job.tokens, job.shards) for each in routed)
            job = dataclasses.replace(job, whole_experts=whole)
        return dataclasses.replace(job, whole_logits=not (job.fused_loss or self.splits_logits))


def plain_sizes(source: str) -> Sizes:
    """The sizes of a model on one rank."""
    sizes = Reader(source).sizes({"y": 1}, 4, 4, False)
    assert isinstance(sizes, Sizes)  # the constructor has derived this plan
    return sizes
