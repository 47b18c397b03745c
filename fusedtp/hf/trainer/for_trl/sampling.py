"""The trainers that sample completions from the model. A grid samples as one process does."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any, ClassVar

import accelerate
from torch.distributed.fsdp import register_fsdp_forward_method

from fusedtp._core.hosts import Hosts
from fusedtp.hf import compat
from fusedtp.hf.rebinding import names_in
from fusedtp.hf.trainer.for_trl import vllm
from fusedtp.hf.trainer.for_trl.base import OnGrid

_EACH_RANK = "Each rank of a grid would run it, and might get another result."
_REFUSED_ARGUMENTS = {"tools": _EACH_RANK, "environment_factory": _EACH_RANK, "rollout_func": _EACH_RANK}
_GATHERS = {"gather": "gather", "gather_object": "gather_for_metrics"}


class Sampling(OnGrid):
    REBOUND: ClassVar[dict[str, str]] = OnGrid.REBOUND | {
        "gather": "_gathering_tensors",
        "gather_object": "_gathering_lists",
        "VLLMGeneration": "_generating_with_vllm",
    }

    def prepare_for_grid(self, given: dict[str, Any]) -> None:
        super().prepare_for_grid(given)
        op, model, args = self.stock.__name__, given["model"], given.get("args")
        if args is None:
            raise ValueError(f"{op}: expected args, got None. TRL's default batches would count ranks and not grids.")
        for name, reason in _REFUSED_ARGUMENTS.items():
            if given.get(name):
                raise ValueError(f"{op}: expected no {name} on a parallelized model, got {given[name]!r:.80}. {reason}")
        self._check_overrides()
        # The grids take their prompts from one shuffle, and TRL adds each grid's index to the seed for sampling.
        args.seed = Hosts.of_job().broadcast(op, args.seed)
        # PEFT's `generate` calls the inner model, and so would skip the hooks of the outermost fully_shard unit.
        if isinstance(model, compat.peft_model()):
            register_fsdp_forward_method(model, "generate")  # does nothing to a model that is no unit

    def _check_overrides(self) -> None:
        """A subclass that began as a copy of TRL's method would gather each grid's values once for each rank."""
        kinds = [kind for kind in type(self).__mro__ if kind.__module__.split(".")[0] not in ("fusedtp", "trl")]
        kinds = [kind for kind in kinds if issubclass(kind, self.stock)]
        for function in (value for kind in kinds for value in vars(kind).values() if isinstance(value, FunctionType)):
            scope = getattr(inspect.unwrap(function), "__globals__", {})
            for name, instead in _GATHERS.items():
                if scope.get(name) is getattr(accelerate.utils, name) and name in names_in(function):
                    raise ValueError(
                        f"{self.stock.__name__}: expected {function.__qualname__} to call self.accelerator.{instead}, "
                        f"which counts grids, got accelerate.utils.{name}, which counts ranks"
                    )

    def _gathering_tensors(self, stock: Any) -> Callable[[Any], Any]:
        return self.accelerator.gather

    def _gathering_lists(self, stock: Any) -> Callable[[Any], Any]:
        return self.replicas.gather_lists

    def _generating_with_vllm(self, stock: type) -> Callable[..., Any]:
        def make(accelerator: Any, **options: Any) -> Any:
            return vllm.on_grid(stock)(self.replicas, accelerator=accelerator.of_ranks, **options)

        return make
