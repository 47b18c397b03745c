"""Adapts Transformers' Trainer, and the trainers built on it, to a parallelized model."""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from fusedtp._core.hosts import Hosts
from fusedtp._core.sharded_logits import plain
from fusedtp._core.wrappers import replaced
from fusedtp.checkpoint.model_state import reshard
from fusedtp.hf.compat import LAST_LOGGED_STEP, naming_untested
from fusedtp.hf.trainer import checks
from fusedtp.hf.trainer.accelerator import GridAccelerator
from fusedtp.hf.trainer.batches import SharedLoader
from fusedtp.hf.trainer.for_trl.rewards import Rewarding
from fusedtp.hf.trainer.for_trl.subclasses import bases_on_grid
from fusedtp.hf.trainer.optimizers import OptimizerMixin
from fusedtp.hf.trainer.replicas import Replicas
from fusedtp.hf.trainer.saving import SavingMixin
from fusedtp.nn.classifier import in_mode
from fusedtp.nn.embedding import Embedding

_DECISIONS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")


class TrainerMixin(SavingMixin, OptimizerMixin):
    """Makes a subclass of `transformers.Trainer` train a model from `fusedtp.parallelize`. It must come first:

        class SFTTrainer(fusedtp.hf.TrainerMixin, trl.SFTTrainer): ...

    A grid counts as one device: `per_device_train_batch_size` is the batch that all its ranks share. Every rank of
    the job makes the trainer and calls each of its methods, `save_model` too.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.__bases__ = bases_on_grid(cls)

    def __init__(self, model: Any = None, *args: Any, **kwargs: Any) -> None:
        checks.check_trainer(self, model)
        with naming_untested():
            super().__init__(model, *args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        checks.check_options(self.args, self.model)
        super().create_accelerator_and_postprocess()
        self.replicas = Replicas(checks.layer_in(self.model).scheme)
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

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        self.replicas.random.share("Trainer")
        return super().training_step(*args, **kwargs)

    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        result = super().compute_loss(*args, **kwargs)
        return (plain(result[0]), *result[1:]) if isinstance(result, tuple) else plain(result)

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if isinstance(self, Rewarding):
            self.resume_from(Path(checkpoint))

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, SharedLoader):
            return dataloader.skipping(num_batches)
        return super().get_resumed_dataloader(dataloader, num_batches)

    def get_total_train_batch_size(self, args: Any) -> int:
        return super().get_total_train_batch_size(args) // self.replicas.grid.size()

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

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        """Does nothing, because the model is on its grid's device already."""


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer` for a model from `fusedtp.parallelize`. See `TrainerMixin`."""
