"""Adapts Transformers' Trainer, and the trainers built on it, to a parallelized model."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import transformers
from torch import nn
from transformers.trainer import SCHEDULER_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from fusedtp._core.hosts import Hosts
from fusedtp._core.sharded_logits import plain
from fusedtp._core.wrappers import replaced
from fusedtp.checkpoint.export import write_export
from fusedtp.checkpoint.model_state import own_state
from fusedtp.hf.compat import LAST_LOGGED_STEP, RUN_FOLDER, naming_untested
from fusedtp.hf.lm.log_probs import serve_trl
from fusedtp.hf.methods.saving import write_whole
from fusedtp.hf.trainer import checkpoints, checks, trained_state
from fusedtp.hf.trainer.accelerator import GridAccelerator
from fusedtp.hf.trainer.batches import SharedLoader
from fusedtp.hf.trainer.replicas import Replicas
from fusedtp.hf.trainer.trained_state import reshard
from fusedtp.nn.classifier import in_mode
from fusedtp.nn.dropout import Dropout
from fusedtp.nn.embedding import Embedding
from fusedtp.nn.norm import LayerNorm

if TYPE_CHECKING:
    from transformers import Trainer as _Stock
else:
    _Stock = object

_DECISIONS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")


class TrainerMixin(_Stock):
    """Makes a subclass of `transformers.Trainer` train a model from `fusedtp.parallelize`. It must come first:

        class SFTTrainer(fusedtp.hf.TrainerMixin, trl.SFTTrainer): ...

    A grid counts as one device: `per_device_train_batch_size` is the batch that all its ranks share. Every rank of
    the job makes the trainer and calls each of its methods, `save_model` too.
    """

    def __init__(self, model: Any = None, *args: Any, **kwargs: Any) -> None:
        is_dpo = "DPOTrainer" in checks.of_trl(self)
        ref_model = args[0] if is_dpo and args else kwargs.get("ref_model")
        checks.check_arguments(self, model, ref_model, kwargs.get("peft_config"))
        # DPOTrainer adds the adapter "ref" and fills it. A new one would be dense, so it must fill the existing one.
        adapters_kept = replaced(model, "add_adapter", lambda *args, **kwargs: None)
        with naming_untested(), adapters_kept if is_dpo else contextlib.nullcontext():
            super().__init__(model, *args, **kwargs)
        models = [each for each in (model, getattr(self, "ref_model", None)) if each is not None]
        for each in models if checks.of_trl(self) else ():
            serve_trl(each)
        if getattr(self.args, "sync_ref_model", False):
            checks.check_synchronized(model, self.ref_model)
        if getattr(self.args, "disable_dropout", False):  # TRL turns off only torch's own dropout modules
            for each in models:
                for module in each.modules():
                    if isinstance(module, Dropout):
                        module.p = 0

    def create_accelerator_and_postprocess(self) -> None:
        checks.check_options(self.args, self.model)
        super().create_accelerator_and_postprocess()
        self.replicas = Replicas(checks.scheme_in(self.model))
        self.hosts = Hosts(self.replicas.job)
        self.accelerator: Any = GridAccelerator(self.accelerator, self.replicas)
        gather = self.accelerator.gather_for_metrics
        self.gather_function = functools.partial(gather, use_gather_object=self.args.eval_use_gather_object)

    # Training

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        reshard(self.model)
        checks.check_parameters(self.model, self.replicas.grid.size(), self.replicas.count)
        if resume_from_checkpoint is True:
            resume_from_checkpoint = self._last_finished_checkpoint()
        stock = self.callback_handler.on_substep_end
        with (
            naming_untested(),
            replaced(self.callback_handler, "on_substep_end", lambda *call: self._decide(stock(*call))),
        ):
            return super().train(resume_from_checkpoint, *args, **kwargs)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is None and self.optimizer_cls_and_kwargs is None:
            checks.check_optimizer(self.args.optim)
        return super().create_optimizer(*args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self.replicas.random.share("Trainer")
        return super().training_step(*args, **kwargs)

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        result = super().compute_loss(*args, **kwargs)
        return (plain(result[0]), *result[1:]) if isinstance(result, tuple) else plain(result)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, SharedLoader):
            return dataloader.skipping(num_batches)
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self.replicas.grid.size()

    def get_decay_parameter_names(self, model: nn.Module) -> list[str]:
        """Exempts our LayerNorm from weight decay. Trainer recognizes only `nn.LayerNorm`."""
        norms = {name for name, module in model.named_modules() if isinstance(module, LayerNorm)}
        return [name for name in super().get_decay_parameter_names(model) if name.rpartition(".")[0] not in norms]

    def floating_point_ops(self, inputs: Any) -> float:
        """Returns this rank's share of the operations, because Trainer sums over the ranks. Trainer's estimate leaves
        out `nn.Embedding`, so this also leaves out our Embedding."""
        if not (operations := super().floating_point_ops(inputs)):
            return 0
        counted = self.model.num_parameters(exclude_embeddings=True)
        ours = [m for m in self.model.modules() if isinstance(m, Embedding) and not isinstance(m, nn.Embedding)]
        tables = {embedding.weight for embedding in ours}
        return operations // counted * (counted - sum(table.numel() for table in tables)) / self.replicas.grid.size()

    # Decisions. A callback may ask for a stop, a save, an evaluation or a log on one rank alone, and each of those
    # needs every rank. So the ranks share their flags just before Trainer reads them. They cannot share them after
    # every event of the callbacks, because a program may cause an event such as `on_log` on one rank.

    def _decide(self, control: Any) -> Any:
        """Sets each flag of `control` that any rank of the job has set."""
        own = [int(bool(getattr(control, name))) for name in _DECISIONS]
        table = self.hosts.agree("Trainer: sharing the callbacks' decisions", lambda: ({}, own))
        for name, flags in zip(_DECISIONS, zip(*table, strict=True), strict=True):
            setattr(control, name, any(flags))
        return control

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        """Trainer logs, evaluates and saves in turn, and the callbacks of each step may ask for a later step."""

        def log_and_decide(*args: Any, **kwargs: Any) -> None:
            first_call.close()
            self.log(*args, **kwargs)
            self._decide(self.control)

        self._decide(self.control)
        with contextlib.ExitStack() as first_call:
            if self.control.should_log and self.state.global_step > getattr(self, LAST_LOGGED_STEP):
                first_call.enter_context(replaced(self, "log", log_and_decide))  # Trainer calls it first, on every rank
            super()._maybe_log_save_evaluate(*args, **kwargs)
        self._decide(self.control)

    def _evaluate(self, *args: Any, **kwargs: Any) -> Any:
        """The metrics choose the best checkpoint and may steer the scheduler, so all ranks get those of rank 0."""

        def shared(*args: Any, **kwargs: Any) -> Any:
            return self.hosts.broadcast("Trainer: sharing the metrics", evaluate(*args, **kwargs))

        evaluate = self.evaluate
        with replaced(self, "evaluate", shared):
            metrics = super()._evaluate(*args, **kwargs)
        self._decide(self.control)
        return metrics

    # Evaluation

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        self.replicas.random.share("Trainer")
        with contextlib.nullcontext() if prediction_loss_only else in_mode(self.model, fuses_loss=False):
            return plain(super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs))

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        output = super().evaluation_loop(*args, **kwargs)
        reshard(self.model)
        return output

    # Saving and loading. A checkpoint is Trainer's own folder, with a sharded checkpoint instead of optimizer.pt.

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        reshard(self.model)
        folder = self.args.output_dir if output_dir is None else output_dir
        write = functools.partial(write_export, folder, super()._save)
        write_whole("save_model", self.model, own_state(self.model), folder, lambda whole: write(state_dict=whole), {})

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
                super(TrainerMixin, self)._save_checkpoint(model, trial, *args, **kwargs)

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

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        """Does nothing, because the model is on its grid's device already."""


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer` for a model from `fusedtp.parallelize`. See `TrainerMixin`."""
