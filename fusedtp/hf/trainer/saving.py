"""The steps by which Trainer saves and resumes. A checkpoint is Trainer's own folder, with a sharded checkpoint in
place of optimizer.pt."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from transformers.trainer import SCHEDULER_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from fusedtp._core.hosts import Hosts
from fusedtp._core.wrappers import replaced, unwrapped
from fusedtp.checkpoint.export import write_export
from fusedtp.checkpoint.model_state import own_state, reshard
from fusedtp.hf.compat import RUN_FOLDER, pretrained_model
from fusedtp.hf.methods.saving import MAX_SHARD_SIZE, write_whole
from fusedtp.hf.trainer import checkpoints, trained_state

if TYPE_CHECKING:
    from transformers import Trainer as _Stock
else:
    _Stock = object


class SavingMixin(_Stock):
    hosts: Hosts
    max_shard_size: int | str = MAX_SHARD_SIZE  # of the model's files, of which rank 0 holds one at a time

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        reshard(self.model)
        folder = self.args.output_dir if output_dir is None else output_dir
        model, save = unwrapped(self.model), super()._save

        def write(whole: dict[str, Any]) -> None:
            with contextlib.ExitStack() as stack:
                if isinstance(model, pretrained_model()):  # Trainer has no argument for the size of the files
                    sized = functools.partial(model.save_pretrained, max_shard_size=self.max_shard_size)
                    stack.enter_context(replaced(model, "save_pretrained", sized))
                write_export(folder, save, state_dict=whole)

        write_whole("save_model", own_state(self.model), folder, write, {})

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        """Trainer's last step deletes older checkpoints. So each step before raises on all ranks if it fails on one."""
        op = "Trainer: saving a checkpoint"
        state, best = self.state, self.state.best_model_checkpoint
        run = Path(getattr(self, RUN_FOLDER)(trial))
        folder = checkpoints.CheckpointFolder(run / f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}")

        def write() -> None:
            is_best = self.args.load_best_model_at_end and state.best_global_step == state.global_step
            if is_best and self.args.save_only_model:  # `_load_best_model` needs the sharded weights
                trained_state.save(folder.path, self.model, self.optimizer, with_optimizer=False)
            write_card = functools.partial(self._on_all, self.create_model_card)  # TRL writes a model card first
            write_state = state.save_to_json
            with (
                replaced(self, "create_model_card", write_card),
                replaced(state, "save_to_json", lambda path: folder.finish(write_state, self.hosts.size)),
            ):
                super(SavingMixin, self)._save_checkpoint(model, trial, *args, **kwargs)

        def undo() -> None:
            state.best_model_checkpoint = best
            if self.hosts.rank == 0:
                folder.undo()

        self.hosts.on_first(op, folder.begin)
        self.hosts.on_all(op, write, undo, at_once=(torch.OutOfMemoryError, dist.DistError))
        self.hosts.on_first(op, lambda: checkpoints.remove_earlier(folder.earlier, folder.path))

    def _on_all(self, write: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self.hosts.on_all("Trainer: saving a file of a checkpoint", lambda: write(*args, **kwargs))

    def _save_scaler(self, output_dir: str) -> None:
        self._on_all(super()._save_scaler, output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        self._on_all(super()._save_rng_state, output_dir)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        trained_state.save(Path(output_dir), self.model, self.optimizer, with_optimizer=True)
        write = functools.partial(torch.save, self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))
        self.hosts.on_first("Trainer: saving the scheduler", write)

    def _last_finished_checkpoint(self) -> str:
        run = Path(self.args.output_dir)
        last, unfinished = self.hosts.on_first("Trainer: finding a checkpoint", lambda: checkpoints.last_whole(run))
        names = ", ".join(unfinished)
        note = f" Saves that did not finish are now in {names}, which you may delete." if unfinished else ""
        if last is None:
            raise ValueError(f"Trainer: expected a finished checkpoint to resume from in {run}, got none.{note}")
        if unfinished:
            warnings.warn(f"Trainer: resuming from {last}, the last finished checkpoint.{note}", stacklevel=3)
        return last

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        """Only checks the folder. The weights are read later, together with the optimizer's state."""
        folder = Path(resume_from_checkpoint)
        self.hosts.on_all("Trainer: resuming", lambda: checkpoints.check(folder, self.hosts.rank, self.hosts.size))

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        trained_state.load(Path(checkpoint), self.model, self.optimizer, with_optimizer=True)
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True))

    def _load_best_model(self) -> None:
        trained_state.load(Path(self.state.best_model_checkpoint), self.model, self.optimizer, with_optimizer=False)
        self.hosts.agree("Trainer: loading the best model")
