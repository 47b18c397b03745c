"""Transformers' Trainer, and trainers built on it, for a parallelized model."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
import transformers
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from transformers.trainer import SCHEDULER_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from fusedtp._core.hosts import Hosts
from fusedtp._core.sharded_logits import plain
from fusedtp.checkpoint.export import staged
from fusedtp.checkpoint.full import own_state
from fusedtp.hf.compat import naming_untested
from fusedtp.hf.lm.fused_loss import keeping_logits
from fusedtp.hf.lm.log_probs import serve_trl
from fusedtp.hf.methods.saving import write_whole
from fusedtp.hf.trainer import checkpoints, checks
from fusedtp.hf.trainer.accelerator import GridAccelerator
from fusedtp.hf.trainer.batches import SharedLoader
from fusedtp.hf.trainer.compat import TrainerSteps
from fusedtp.hf.trainer.replicas import Replicas
from fusedtp.hf.trainer.trained_state import Trained, reshard
from fusedtp.nn.dropout import Dropout
from fusedtp.nn.embedding import Embedding
from fusedtp.nn.norm import LayerNorm
from fusedtp.storage import load, save

if TYPE_CHECKING:
    from transformers import Trainer as _Stock
else:
    _Stock = object

_DECISIONS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")


class TrainerMixin(TrainerSteps, _Stock):
    """Makes a subclass of `transformers.Trainer` train a model from `fusedtp.parallelize`. It must come first:

        class SFTTrainer(fusedtp.hf.TrainerMixin, trl.SFTTrainer): ...

    A grid counts as one device: `per_device_train_batch_size` is the batch that all its ranks share. Every rank of
    the job makes the trainer and calls each of its methods, `save_model` too.
    """

    def __init__(self, model: Any = None, *args: Any, **kwargs: Any) -> None:
        prefers = "DPOTrainer" in checks.of_trl(self)
        ref_model = args[0] if prefers and args else kwargs.get("ref_model")
        checks.check_arguments(self, model, ref_model, kwargs.get("peft_config"))
        with naming_untested(), _adapters_kept(model) if prefers else contextlib.nullcontext():
            super().__init__(model, *args, **kwargs)
        models = [each for each in (model, getattr(self, "ref_model", None)) if each is not None]
        for each in models if checks.of_trl(self) else ():
            serve_trl(each)
        if getattr(self.args, "sync_ref_model", False):
            checks.check_synchronized(model, self.ref_model)
        if getattr(self.args, "disable_dropout", False):  # TRL knows torch's dropout alone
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
        checks.check_on_grid(self.model, self.replicas.grid.size())
        checks.check_averaged(self.model, self.replicas.count)
        if resume_from_checkpoint is True:
            resume_from_checkpoint = self.last_whole_checkpoint()
        stock = self.callback_handler.on_substep_end
        with (
            naming_untested(),
            _replaced(self.callback_handler, "on_substep_end", lambda *call: self.decide(stock(*call))),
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
        """Trainer spares `nn.LayerNorm` by its class."""
        norms = {name for name, module in model.named_modules() if isinstance(module, LayerNorm)}
        return [name for name in super().get_decay_parameter_names(model) if name.rpartition(".")[0] not in norms]

    def floating_point_ops(self, inputs: Any) -> float:
        """This rank's share, since Trainer adds them up. It leaves embeddings out, which it knows by their class."""
        if not (operations := super().floating_point_ops(inputs)):
            return 0
        counted = self.model.num_parameters(exclude_embeddings=True)
        tables = {
            m.weight for m in self.model.modules() if isinstance(m, Embedding) and not isinstance(m, nn.Embedding)
        }
        return operations // counted * (counted - sum(table.numel() for table in tables)) / self.replicas.grid.size()

    # Decisions. A callback may ask for a stop, a save, an evaluation or a log on one rank alone, and all of those need
    # every rank. So the ranks share their flags before Trainer reads them. They do not share them at each event, since
    # a program may cause an event such as `on_log` on one rank.

    def decide(self, control: Any) -> Any:
        """Sets each flag of `control` that any rank of the job has set."""
        own = [int(bool(getattr(control, name))) for name in _DECISIONS]
        table = self.hosts.agree("Trainer: sharing the callbacks' decisions", lambda: ({}, own))
        for name, flags in zip(_DECISIONS, zip(*table, strict=True), strict=True):
            setattr(control, name, any(flags))
        return control

    def log_evaluate_and_save(self, stock: Callable[[], None], unlogged: bool) -> None:
        """Trainer takes these three steps in turn, and the callbacks of each may ask for a later one."""

        def log_and_decide(*args: Any, **kwargs: Any) -> None:
            first_call.close()
            self.log(*args, **kwargs)
            self.decide(self.control)

        self.decide(self.control)
        with contextlib.ExitStack() as first_call:
            if self.control.should_log and unlogged:  # the next call of `log` is then Trainer's own, on every rank
                first_call.enter_context(_replaced(self, "log", log_and_decide))
            stock()
        self.decide(self.control)

    def evaluate_in_training(self, stock: Callable[[], Any]) -> Any:
        """The metrics choose the best checkpoint and may steer the scheduler, so all ranks get the first rank's."""

        def shared(*args: Any, **kwargs: Any) -> Any:
            return self.hosts.broadcast("Trainer: sharing the metrics", evaluate(*args, **kwargs))

        evaluate = self.evaluate
        with _replaced(self, "evaluate", shared):
            metrics = stock()
        self.decide(self.control)
        return metrics

    # Evaluation

    def prediction_step(self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any) -> Any:
        self.replicas.random.share("Trainer")
        with contextlib.nullcontext() if prediction_loss_only else keeping_logits(self.model):
            return plain(super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs))

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        output = super().evaluation_loop(*args, **kwargs)
        reshard(self.model)
        return output

    # Saving and loading. A checkpoint is Trainer's own folder, with one from `fusedtp.save` in place of optimizer.pt.

    def write_model(self, folder: str | None, stock: Callable[..., None]) -> None:
        reshard(self.model)
        folder = self.args.output_dir if folder is None else folder

        def write(whole: dict[str, Any]) -> None:
            with staged(Path(folder)) as target:
                stock(target, whole)

        write_whole("save_model", self.model, own_state(self.model), folder, write, {})

    def write_checkpoint(self, run: str, stock: Callable[[], None]) -> None:
        """Trainer deletes older checkpoints in its last step, so the ranks compare notes after each earlier one."""
        args, state, best = self.args, self.state, self.state.best_model_checkpoint
        folder = checkpoints.CheckpointFolder(Path(run, f"{PREFIX_CHECKPOINT_DIR}-{state.global_step}"))
        op = "Trainer: saving a checkpoint"

        def write() -> None:
            if args.save_only_model and args.load_best_model_at_end and state.best_global_step == state.global_step:
                save(folder.path, Trained(self.model, self.optimizer))
            card = functools.partial(self.write_own_file, self.create_model_card)  # TRL writes one first
            write_state = state.save_to_json
            with (
                _replaced(self, "create_model_card", card),
                _replaced(state, "save_to_json", lambda path: folder.seal(write_state, self.hosts.size)),
            ):
                stock()

        def undo() -> None:
            state.best_model_checkpoint = best
            if self.hosts.rank == 0:
                folder.undo()

        self.hosts.on_first(op, folder.begin)
        self.hosts.on_all(op, write, undo, at_once=(torch.OutOfMemoryError, dist.DistError))
        self.hosts.on_first(op, folder.finish)

    def write_own_file(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        self.hosts.on_all("Trainer: saving a file of a checkpoint", lambda: stock(*args, **kwargs))

    def write_training_state(self, folder: str) -> None:
        save(folder, Trained(self.model, self.optimizer), _unwrapped(self.optimizer))
        write = functools.partial(torch.save, self.lr_scheduler.state_dict(), Path(folder, SCHEDULER_NAME))
        self.hosts.on_first("Trainer: saving the scheduler", write)

    def last_whole_checkpoint(self) -> str:
        run = Path(self.args.output_dir)
        last, unfinished = self.hosts.on_first("Trainer: finding a checkpoint", lambda: checkpoints.last_whole(run))
        note = f" Saves that did not finish are now in {', '.join(unfinished)}, which you may delete." * bool(
            unfinished
        )
        if last is None:
            raise ValueError(f"Trainer: expected a finished checkpoint to resume from in {run}, got none.{note}")
        if unfinished:
            warnings.warn(f"Trainer: resuming from {last}, the last finished checkpoint.{note}", stacklevel=3)
        return last

    def check_checkpoint(self, folder: str) -> None:
        """The weights are checked and read later, with the optimizer's state."""
        self.hosts.on_all(
            "Trainer: resuming", lambda: checkpoints.check(Path(folder), self.hosts.rank, self.hosts.size)
        )

    def read_training_state(self, folder: str) -> None:
        load(Path(folder, checkpoints.MANIFEST), Trained(self.model, self.optimizer), _unwrapped(self.optimizer))
        self.lr_scheduler.load_state_dict(torch.load(Path(folder, SCHEDULER_NAME), weights_only=True))

    def read_best_model(self) -> None:
        load(Path(self.state.best_model_checkpoint, checkpoints.MANIFEST), Trained(self.model, self.optimizer))
        self.hosts.agree("Trainer: loading the best model")


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer` for a model from `fusedtp.parallelize`. See `TrainerMixin`."""


def _unwrapped(optimizer: Any) -> torch.optim.Optimizer:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _adapters_kept(model: nn.Module) -> contextlib.AbstractContextManager[None]:
    """DPOTrainer adds the adapter "ref" and fills it. A new one would be dense, so it gets the one that is there."""
    return _replaced(model, "add_adapter", lambda *args, **kwargs: None)


@contextlib.contextmanager
def _replaced(owner: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    own = {name: vars(owner)[name]} if name in vars(owner) else {}
    vars(owner)[name] = method
    try:
        yield
    finally:
        del vars(owner)[name]
        vars(owner).update(own)
