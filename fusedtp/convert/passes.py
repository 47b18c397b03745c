"""What a parallelized model does at the start and at the end of each forward pass.

A *base model* holds a stack of layers, so an encoder-decoder has two. The *outer* module holds the base models and the
head, and may be the base model itself.
"""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fusedtp import _compat
from fusedtp._core import dtensors, forward_pass, headers, whole_results
from fusedtp._core.buckets import Buckets
from fusedtp._core.comparisons import BATCH, comparable
from fusedtp._core.schemes import Scheme
from fusedtp._core.wrappers import Arguments, GridWrapper, Wrapper, wrappers_of
from fusedtp.convert.structure import Structure
from fusedtp.convert.user_hooks import Hooked, UserHooks, against_compiling, only_records

_SPELLED_INPUTS = 5  # a header lists the shapes of this many inputs, and carries a digest of the rest


class CallRules:
    """What a library of models knows about the calls of its base model. These defaults suit any module."""

    def check(self, op: str, base: nn.Module, arguments: dict[str, Any]) -> None:
        """Raises if the plan would get this call wrong."""

    def records_layers(self, base: nn.Module, arguments: dict[str, Any]) -> bool:
        """Whether this call returns the outputs of all layers."""
        return False

    def own_inputs(self, scheme: Scheme, arguments: dict[str, Any]) -> dict[str, Any]:
        """Returns this rank's part of the arguments that the layers apply to their tokens."""
        return {}

    def gather_records(self, scheme: Scheme, op: str, base: nn.Module, output: Any) -> Any:
        """Returns `output` with whole tensors in place of the shards that were recorded between the layers."""
        return output


@dataclass
class PassOptions:
    outer: nn.Module
    rules: CallRules
    whole_inputs: bool  # every rank gets the same inputs. A model that is built by hand may be given shards
    even: bool  # the user's grid promises even shapes, so a compiled graph needs no header
    draws_first: bool  # `outer` may draw random numbers before it calls a base model, as in an encoder
    # Each module that may leave its output ungathered, with the modules whose hooks would then see that output.
    lazy: dict[nn.Module, Sequence[nn.Module]]


def converted_earlier(model: nn.Module) -> set[nn.Module]:
    """The modules whose passes an earlier `parallelize` looks after."""
    tops = [module for module in model.modules() if any(type(each) is OuterForward for each in wrappers_of(module))]
    return {module for top in tops for module in top.modules()}


class OuterForward(Wrapper):
    """The forward of the outer module. It opens the pass, with the buckets for the replicated parameters' gradients."""

    def __init__(self, base: BaseForward, buckets: Buckets) -> None:
        self.base, self.buckets = base, buckets
        super().__init__(base.options.outer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.proceed(args, kwargs)
        scheme = self.base.scheme
        if self.base.options.draws_first and self.module.training:
            scheme.random.share(type(self.module).__name__)
        with forward_pass.running(scheme) as current:
            current.outer_call = self.module, (args, kwargs)
            current.buckets = self.buckets.open(scheme.comm)
            with contextlib.closing(current.buckets), scheme.comparisons.one_call():
                output = self.proceed(args, kwargs)
            return output if self.module is self.base.module else self.base.prepare_backward(output)


class BaseForward(GridWrapper):
    """The forward of the base model. Its one header settles all that the ranks must have in common for the pass."""

    def __init__(
        self, scheme: Scheme, base: nn.Module, structure: Structure, hooks: UserHooks, options: PassOptions
    ) -> None:
        self.structure, self.options, self.outer_arguments = structure, options, Arguments(options.outer)
        self.hooks = hooks
        super().__init__(scheme, base)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        scheme, named = self.scheme, self.arguments.named((args, kwargs))
        if not torch.compiler.is_compiling():
            # The first call inside the outer module continues that module's pass. Any other call is a pass of its own.
            outer, continues = scheme.current.outer_call, not scheme.current.in_hook
            call = outer[1] if continues and outer and outer[0] is self.options.outer else None
            with forward_pass.running(scheme) if call is None else contextlib.nullcontext():
                scheme.current.outer_call = None
                scheme.current.will_backward |= torch.is_grad_enabled()
                with scheme.comparisons.one_call():
                    self._agree(named, call and self.outer_arguments.named(call), compiled=False)
                    with self.hooks.showing_whole_tensors():
                        output = self._run(args, kwargs)
                    if scheme.trusted and scheme.current.is_split:
                        raise ValueError(
                            f"{self.op}: expected it to run all its layers, as in the plan's trial, but it returned "
                            "before the activations were gathered. Use Grid('1d', sequence_parallel=False)."
                        )
                    scheme.current.is_split = False
                    return self.prepare_backward(output)
        if self.options.even or not scheme.comm.name:
            self._check_call(named)
            if refusal := against_compiling(id(self.hooks)):
                _compat.graph_break(refusal)
                _refuse(refusal)
            if scheme.in_model:
                forward_pass.begin(scheme)
            return self._run(args, kwargs)
        _compat.graph_break(headers.NEEDS_EVEN)
        _begin_outside_graph(self, named)
        return _prepare_outside_graph(self, self._run(args, kwargs))

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        rules, call = self.options.rules, (args, kwargs)
        if not self.scheme.outer.axes:
            return self.proceed(*call)
        for name, value in rules.own_inputs(self.scheme, self.arguments.named(call)).items():
            call = self.arguments.put(call, name, value)
        return rules.gather_records(self.scheme, self.op, self.module, self.proceed(*call))

    def _check_call(self, named: dict[str, Any]) -> None:
        if self.scheme.in_model and self.scheme.comm.name:
            self.options.rules.check(self.op, self.module, named)

    def _agree(self, named: dict[str, Any], of_outer: dict[str, Any] | None, compiled: bool) -> None:
        """Exchanges the pass's header. `of_outer` has the outer module's arguments, if that module is the caller."""
        scheme, op, options, structure = self.scheme, self.op, self.options, self.structure
        if not scheme.comm.name:  # one rank has no shards, so any change to the model is harmless
            dtensors.check(op, structure.model.parameters())
            return
        scheme.comm.passes += 1
        records = options.rules.records_layers(self.module, named)
        inputs = _tensors(named) | _tensors(of_outer or {}) if options.whole_inputs else {}
        # A hook may be on one rank alone, so an output stays ungathered only if no rank would look at it.
        unwatched = [int(of_outer is not None and not records and self._unwatched(m)) for m in options.lazy.values()]

        def describe() -> tuple[dict[str, Any], list[int]]:
            self._check_call(named)
            shared = structure.check(op)
            kinds = [(name, [list(t.shape), t.dtype]) for name, t in inputs.items()]
            shared |= {f"the shape and dtype of {name}": kind for name, kind in kinds[:_SPELLED_INPUTS]}
            shared["the shapes and dtypes of its other inputs"] = zlib.crc32(repr(kinds[_SPELLED_INPUTS:]).encode())
            modes = [self.module.training, torch.is_grad_enabled(), torch.is_autocast_enabled(scheme.device.type)]
            shared |= {"[training, gradients, autocast]": modes, "output_hidden_states": records}
            generators = scheme.random.digest() if scheme.trusted else 0
            flags = structure.replicas_changed(), scheme.uneven.count > 0
            return shared, [generators, self.hooks.digest(), *map(int, flags), *unwatched]

        generators, hooks, changed, uneven, *by_module = zip(
            *headers.agree(scheme.comm.group, op, describe), strict=True
        )
        scheme.uneven.exist = any(uneven)
        scheme.current.even = scheme.even and not scheme.uneven.exist
        scheme.current.lazy = tuple(module for module, flags in zip(options.lazy, by_module, strict=True) if all(flags))
        structure.confirm(op, compare_replicas=any(changed))
        scheme.comparisons.compare(op, BATCH, inputs)
        scheme.random.share(op, generators)
        self.hooks.agree(op, hooks, layers=records and torch.is_grad_enabled(), compiled=compiled)

    def _unwatched(self, modules: Sequence[nn.Module]) -> bool:
        """Whether none of these modules has a user's hook, is compiled, or has been put inside a wrapper."""
        lists = [child for child in self.module.children() if isinstance(child, nn.ModuleList)]
        bare = {m for parent in (self.options.outer, self.module, *lists) for m in _compat.tables(parent)[2].values()}
        return all(
            module in bare and not _compat.is_compiled(module) and all(map(only_records, _compat.call_hooks(module)))
            for module in modules
        )

    def prepare_backward(self, output: Any) -> Any:
        """Hooks the outputs' autograd nodes, so that backward restores this pass and compares the ranks' gradients."""
        scheme = self.scheme
        if torch.is_grad_enabled() and scheme.comm.name:
            values = output.items() if isinstance(output, Mapping) else [("output", output)]
            for name, tensor in [(name, each) for name, value in values for each in _flat(value)]:
                if tensor.grad_fn is not None:
                    tensor.grad_fn.register_prehook(
                        functools.partial(self._restore, scheme.current, self.hooks.current)
                    )
                if scheme.trusted and comparable(tensor):  # in any other model, `gather` compares them
                    gathered = tensor.dim() == 0 or whole_results.is_whole(tensor)
                    scheme.comparisons.compare_gradient(self.op, f"its {name}", tensor, gathered)
        return output

    def _restore(self, earlier: forward_pass.ForwardPass, hooked: Hooked, gradients: Any) -> None:
        forward_pass.restore(self.scheme, earlier)
        self.hooks.current = hooked


@_compat.disable_compiler
def _begin_outside_graph(base: BaseForward, named: dict[str, Any]) -> None:
    forward_pass.begin(base.scheme)
    base._agree(named, None, compiled=True)


_prepare_outside_graph = _compat.disable_compiler(BaseForward.prepare_backward)


@_compat.disable_compiler
def _refuse(message: str) -> NoReturn:
    """Raises outside the compiled graph. Inside it, the compiler would swallow the error and run the code eagerly."""
    raise ValueError(message)


def _tensors(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: arguments[name] for name in sorted(arguments) if isinstance(arguments[name], Tensor)}


def _flat(value: Any) -> list[Tensor]:
    """The tensors in nested tuples and lists. A KV cache is not searched, since its tensors are this rank's own."""
    if isinstance(value, tuple | list):
        return [tensor for each in value for tensor in _flat(each)]
    return [value] if isinstance(value, Tensor) else []
