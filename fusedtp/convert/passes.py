"""What a parallelized model does at the start and at the end of each forward pass."""

from __future__ import annotations

import zlib
from collections.abc import Collection, Container, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fusedtp import _compat
from fusedtp._core import dtensors, headers, whole_results
from fusedtp._core.buckets import Buckets
from fusedtp._core.comparisons import BATCH, comparable
from fusedtp._core.schemes import Scheme
from fusedtp._core.wrappers import Arguments, Call, Wrapper
from fusedtp.convert.structure import Structure
from fusedtp.convert.user_hooks import UserHooks, against_compiling, is_of_a_library
from fusedtp.hf import families, recorded_outputs

_SPELLED_INPUTS = 5  # a header lists the shapes of this many inputs, and carries a digest of the rest


class ModelForward(Wrapper):
    """The forward of the module that holds the base model and its head. While it runs, replicated parameters share
    buckets for their gradients' sums.

    `ends` holds a flag and a list of modules for the embedding and for the last norm. The flag skips the all-gather,
    unless one of the modules has a user's hook.
    """

    def __init__(self, base: BaseForward, module: nn.Module, buckets: Buckets, draws_first: bool) -> None:
        """With `draws_first`, the module may draw random numbers before it calls the base model, as in an encoder."""
        self.base, self.scheme, self.buckets, self.draws_first = base, base.scheme, buckets, draws_first
        self.ends: list[tuple[Any, Sequence[nn.Module]]] = []
        self.arguments = Arguments(module)
        self.call: Call | None = None  # while it runs
        base.top = self
        super().__init__(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self.call is not None:
            return self.proceed(args, kwargs)
        scheme = self.scheme
        if self.draws_first and self.module.training:
            scheme.random.share(type(self.module).__name__)
        self.call = args, kwargs
        self.buckets.open(scheme.comm)
        try:
            with scheme.changed(inputs_compared=scheme.trusted), scheme.comparisons.one_call():
                output = self.proceed(args, kwargs)
            return output if self.module is self.base.module else self.base.end(output)
        finally:
            self.buckets.close()
            self.call, scheme.is_split = None, False
            for flag, _ in self.ends:
                flag[0] = False

    def unwatched(self) -> list[int]:
        """For each end, whether no hook, wrapper or compiled graph of the user's would see it."""
        base = self.base.module
        lists = [child for child in base.children() if isinstance(child, nn.ModuleList)]
        bare = {child for parent in (self.module, base, *lists) for child in _compat.tables(parent)[2].values()}

        def plain(module: nn.Module) -> bool:
            ours = all([is_of_a_library(hook, only_records=True) for hook in _compat.call_hooks(module)])
            return ours and module in bare and not _compat.is_compiled(module)

        return [int(all(map(plain, end))) for _, end in self.ends]


class BaseForward(Wrapper):
    """The forward of the base model. Its one header settles all that the ranks must have in common for the pass.

    Args:
        converted: the modules that an earlier `parallelize` looks after.
        whole_inputs: whether every rank gets the same inputs. A model that is built by hand may be given shards.
        even: the promise of the user's grid, under which a compiled graph needs no header.
        recordable: the outputs, such as "hidden_states", that can be put together.
    """

    top: ModelForward

    def __init__(
        self,
        scheme: Scheme,
        module: nn.Module,
        structure: Structure,
        converted: Collection[nn.Module],
        whole_inputs: bool,
        even: bool,
        recordable: Container[str],
    ) -> None:
        self.scheme, self.arguments, self.op = scheme, Arguments(module), type(module).__name__
        self.structure, self.whole_inputs, self.even, self.recordable = structure, whole_inputs, even, recordable
        self.hooks = UserHooks(scheme, structure, module, converted)
        super().__init__(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        scheme, named = self.scheme, self.arguments.named((args, kwargs))
        if not torch.compiler.is_compiling():
            with (
                scheme.changed(inputs_compared=scheme.trusted, in_hook=None, is_split=False),
                scheme.comparisons.one_call(),
            ):
                self._begin(named, compiled=False)
                with self.hooks.running():
                    return self.end(self._run(args, kwargs))
        if self.even or not scheme.comm.name:
            self._check_call(named)
            if refusal := against_compiling(id(self.hooks)):
                _compat.graph_break(refusal)
                _refuse(refusal)
            scheme.begin_forward()
            return self._run(args, kwargs)
        _compat.graph_break(headers.NEEDS_EVEN)
        _begin_outside_graph(self, named, compiled=True)
        return _end_outside_graph(self, self._run(args, kwargs))

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output = self.proceed(args, kwargs)
        return (
            recorded_outputs.gathered(self.scheme, self.op, output, self.recordable)
            if self.scheme.outer.axes
            else output
        )

    def _check_call(self, named: dict[str, Any]) -> None:
        if self.scheme.in_model and self.scheme.comm.name:
            families.check_call(self.op, self.module, named, self.recordable)

    def _begin(self, named: dict[str, Any], compiled: bool) -> None:
        scheme, op, top, structure = self.scheme, self.op, self.top, self.structure
        if not scheme.comm.name:  # one rank has no shards, so any change to the model is harmless
            dtensors.check(op, structure.model.parameters())
            scheme.begin_forward()
            return
        scheme.comm.passes += 1
        if scheme.in_model:  # it will split its own input
            scheme.comm.tokens = ()
        records = families.asks_for(self.module, named, "hidden_states")
        # A hook may be on one rank alone, so the ranks must agree on what their hooks need.
        ends = [] if top.call is None else [0] * len(top.ends) if records else top.unwatched()
        inputs = _tensors(named) if self.whole_inputs else {}
        further = _tensors(top.arguments.named(top.call)) if top.call is not None and self.whole_inputs else {}

        def describe() -> tuple[dict[str, Any], list[int]]:
            self._check_call(named)
            shared = structure.check(op)
            kinds = [(name, [list(t.shape), t.dtype]) for name, t in (inputs | further).items()]
            shared |= {f"the shape and dtype of {name}": kind for name, kind in kinds[:_SPELLED_INPUTS]}
            shared["the shapes and dtypes of its other inputs"] = zlib.crc32(repr(kinds[_SPELLED_INPUTS:]).encode())
            modes = [self.module.training, torch.is_grad_enabled(), torch.is_autocast_enabled(scheme.device.type)]
            shared |= {"[training, gradients, autocast]": modes, "output_hidden_states": records}
            generators = scheme.random.digest() if scheme.trusted else 0
            return shared, [generators, self.hooks.digest(), int(structure.copies_changed()), *ends]

        generators, hooks, changed, *unwatched = zip(*headers.agree(scheme.comm.group, op, describe), strict=True)
        for (flag, _), of_ranks in zip(top.ends, unwatched, strict=False):
            flag[0] = all(of_ranks)
        structure.confirm(op, compare_copies=any(changed))
        scheme.comparisons.compare(op, BATCH, inputs | further)
        scheme.random.share(op, generators)
        self.hooks.agree(op, hooks, layers=records and torch.is_grad_enabled(), compiled=compiled)
        scheme.begin_forward()

    def end(self, output: Any) -> Any:
        """Prepares the backward pass that may start from these outputs."""
        if torch.is_grad_enabled() and self.scheme.comm.name:
            values = output.items() if isinstance(output, Mapping) else [("output", output)]
            for name, tensor in [(name, each) for name, value in values for each in _flat(value)]:
                self.hooks.restore_in_backward(tensor)
                if self.scheme.trusted and comparable(tensor):  # in any other model, `gather` sees to this
                    gathered = tensor.dim() == 0 or whole_results.is_whole(tensor)
                    self.scheme.comparisons.compare_gradient(self.op, f"its {name}", tensor, gathered)
        return output


_begin_outside_graph = _compat.disable_compiler(BaseForward._begin)
_end_outside_graph = _compat.disable_compiler(BaseForward.end)


@_compat.disable_compiler
def _refuse(message: str) -> NoReturn:
    """Raises outside the compiled graph. Inside it, the compiler would swallow the error and run the code eagerly."""
    raise ValueError(message)


def _tensors(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    return {name: arguments[name] for name in sorted(arguments) if isinstance(arguments[name], Tensor)}


def _flat(value: Any) -> list[Tensor]:
    """It does not look into a cache, whose tensors are this rank's own."""
    if isinstance(value, tuple | list):
        return [tensor for each in value for tensor in _flat(each)]
    return [value] if isinstance(value, Tensor) else []
