"""GRPO and RLOO, which sample groups of completions and score them. A grid scores as one process does."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fusedtp._core.communicator import Communicator
from fusedtp._core.hosts import Hosts
from fusedtp._core.wrappers import replaced
from fusedtp.hf import compat
from fusedtp.hf.trainer.for_trl.sampling import Sampling


class Rewarding(Sampling):
    REBOUND: ClassVar[dict[str, str]] = Sampling.REBOUND | {"AutoModelForSequenceClassification": "_sharding"}

    def prepare_for_grid(self, given: dict[str, Any]) -> None:
        super().prepare_for_grid(given)
        op, args, job = self.stock.__name__, given["args"], Hosts.of_job()
        grids = job.size // self.grid.mesh.size()

        def describe() -> tuple[dict[str, Any], list[int]]:
            _count_grids(op, args, grids)
            shared = ("generation_batch_size", "num_generations", "num_iterations", "temperature", "use_vllm")
            return {name: getattr(args, name) for name in shared}, []

        job.agree(op, describe)

    def _calculate_rewards(self, inputs: Any, prompts: Any, completions: Any, completion_ids_list: Any) -> Tensor:
        """All ranks run the sharded reward models. The first rank of each grid runs all other reward functions, which
        may be random or call a service. TRL's own method scores in both cases, with its gather turned off."""
        op, grid = f"{self.stock.__name__}: computing the rewards", Hosts(self.replicas.grid)
        functions = list(self.reward_funcs)
        score = functools.partial(super()._calculate_rewards, inputs, prompts, completions, completion_ids_list)

        def on_first() -> Any:
            with replaced(self, "reward_funcs", functions), _alone(op):
                rewards = score()
            if len(rewards) != len(prompts):
                raise RuntimeError(f"{op}: expected TRL to score this grid's {len(prompts)} rows, got {len(rewards)}")
            return rewards.cpu(), {name: getattr(self, name) for name in compat.PENDING_LOGS}

        with replaced(self, "_gathering_tensors", lambda stock: lambda own: own):
            for index, function in enumerate(functions):
                if isinstance(function, nn.Module) and any(isinstance(p, DTensor) for p in function.parameters()):
                    with self._only_reward(index):
                        functions[index] = _returning(score()[:, 0].tolist())
            action, patience = on_first if grid.rank == 0 else lambda: None, timedelta(seconds=self.args.ddp_timeout)
            result: Any = self.hosts.on_all(op, action, patience=patience)
        rewards, logs = grid.broadcast(op, result)
        for name, log in logs.items():
            setattr(self, name, log)
        self.replicas.random.share(op)  # the functions may have drawn from the first rank's generators
        return self.accelerator.gather(rewards.to(self.replicas.device))

    @contextlib.contextmanager
    def _only_reward(self, index: int) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name in ("reward_funcs", "reward_func_names", "reward_processing_classes"):
                stack.enter_context(replaced(self, name, [getattr(self, name)[index]]))
            yield

    def resume_from(self, checkpoint: Path) -> None:
        """Restores GRPO's adaptive entropy bonus. TRL reads it together with the optimizer, which we load ourselves."""
        if getattr(self, "use_adaptive_entropy", False) and (file := checkpoint / compat.ENTROPY_FILE).exists():
            state = json.loads(file.read_text())
            for name in compat.ENTROPY_STATE:
                setattr(self, name, state[name.lstrip("_")])


def _returning(rewards: list[float]) -> Callable[..., list[float]]:
    return lambda **batch: rewards


@contextlib.contextmanager
def _alone(op: str) -> Iterator[None]:
    """Makes a call of any parallelized model raise, where it would wait for ranks that never come."""

    class NoGroup:
        def __getattr__(self, name: str) -> NoReturn:
            raise ValueError(
                f"{op}: expected a reward function that calls no parallelized model, since it runs on one rank of the "
                "grid. Pass a parallelized reward model itself in reward_funcs, or have the function call a dense one."
            )

    with contextlib.ExitStack() as stack:
        for comm in [comm for comm in Communicator.alive if comm.name]:
            stack.enter_context(replaced(comm, "group", NoGroup()))
        yield


def _count_grids(op: str, args: Any, grids: int) -> None:
    """Works out `generation_batch_size` again. TRL's config has taken each rank for a data-parallel process, and does
    not record which of that size and `steps_per_generation` it was given."""
    batch, size, steps = args.per_device_train_batch_size * grids, args.generation_batch_size, args.steps_per_generation
    if steps is None:
        if size is not None and size % batch:
            raise ValueError(
                f"{op}: expected generation_batch_size to be a multiple of {batch}, which is "
                f"per_device_train_batch_size times {grids} grids, got {size}"
            )
        steps = args.gradient_accumulation_steps if size is None else size // batch
    elif size not in (None, batch * steps):
        if size != args.per_device_train_batch_size * args.world_size * steps:
            raise ValueError(
                f"{op}: expected generation_batch_size={batch * steps} for steps_per_generation={steps}, got {size}. "
                "If you change one of them on the config, set the other to None."
            )
        if steps != args.gradient_accumulation_steps:  # then one of the two was given
            raise ValueError(
                f"{op}: expected one of generation_batch_size={size} and steps_per_generation={steps} to be None. "
                f"TRL's config has derived one from the other for {args.world_size} processes, but a grid counts as "
                "one. After making the config, set the one that you did not give to None."
            )
    groups = [("per_device_train_batch_size * steps_per_generation", batch * steps, args.num_generations)]
    if args.eval_strategy != "no":
        evaluated = args.per_device_eval_batch_size * grids
        groups.append(("per_device_eval_batch_size", evaluated, args.num_generations_eval or args.num_generations))
    for name, completions, group in groups:
        if completions % group:
            raise ValueError(
                f"{op}: expected {name} * grids to be a multiple of the {group} generations of a prompt, got "
                f"{completions} with {grids} grids. All ranks of a grid share one batch."
            )
    args.steps_per_generation, args.generation_batch_size = steps, batch * steps
