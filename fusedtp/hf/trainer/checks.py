"""Refuses the options and the models with which a trainer would fail or train wrongly on a grid."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from fusedtp._core.hosts import Hosts
from fusedtp.hf.refusal import of_trl, unsupported
from fusedtp.nn.module import GridModule

_USE_FULLY_SHARD = "For data parallelism, call fully_shard on the parallelized model."
_TURNED_OFF = {
    "deepspeed": _USE_FULLY_SHARD,
    "fsdp": _USE_FULLY_SHARD,
    "parallelism_config": _USE_FULLY_SHARD,
    "auto_find_batch_size": "One rank that ran out of memory would leave the others waiting.",
    "enable_jit_checkpoint": "A signal reaches the ranks at different steps, and they must save together.",
    "save_on_each_node": "Every rank writes to one checkpoint, so output_dir must be shared.",
    "torch_compile": "The ranks might compile different graphs.",
    "use_liger_kernel": "Its kernels would replace the parallelized layers.",
    "activation_offloading": "It does not wait for the parallelized layers' transfers.",
    "use_transformers_continuous_batching": "Its paged cache has the dense model's heads.",
    "cast_lm_head_to_fp32": "It would replace the split head's forward. Load the model in float32 instead.",
    "precompute_ref_log_probs": "TRL cannot hash a sharded model. A reference model is sharded too.",
}
_EQUAL_ON_ALL_RANKS = (
    *("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps", "learning_rate"),
    *("max_steps", "num_train_epochs", "logging_steps", "eval_steps", "save_steps", "max_grad_norm", "bf16", "fp16"),
)


def layer_in(model: Any) -> GridModule:
    """Returns one of our layers in the model, which knows its grid."""
    layers = [m for m in model.modules() if isinstance(m, GridModule)] if isinstance(model, nn.Module) else []
    if not layers:
        given = repr(model) if model is None or isinstance(model, str) else f"a dense {type(model).__name__}"
        raise ValueError(f"Trainer: expected model to have been through fusedtp.parallelize, got {given}")
    return layers[0]


def check_trainer(trainer: Any, model: Any) -> None:
    layer_in(model)
    if reason := unsupported(trainer):
        raise ValueError(f"TrainerMixin: expected a supported trainer, got {of_trl(trainer)[0]}. {reason}")


def check_options(args: Any, model: nn.Module) -> None:
    """Checks the TrainingArguments, and compares them between the ranks. A refusal on one rank raises on all."""
    scheme, job = layer_in(model).scheme, Hosts.of_job()

    def describe() -> tuple[dict[str, Any], list[int]]:
        for name, reason in _TURNED_OFF.items():
            if value := getattr(args, name, None):
                raise ValueError(f"Trainer: expected {name} to be off, got {value!r:.80}. {reason}")
        device = torch.device("cpu") if args.device.type == "cpu" else args.device  # Accelerate may say cpu:0
        if (args.world_size, device) != (job.size, scheme.device) or args.n_gpu > 1:
            raise ValueError(
                f"Trainer: expected arguments for {job.size} processes, with this one on {scheme.device}, got "
                f"{args.world_size} on {device} with n_gpu={args.n_gpu}. Start with torchrun, and on CPUs pass "
                "use_cpu=True."
            )
        if args.train_sampling_strategy == "batch_rebalance":
            raise ValueError(
                "Trainer: expected a train_sampling_strategy that gives a grid one batch, got 'batch_rebalance'"
            )
        config = args.accelerator_config
        if job.size > scheme.comm.group.size() and (config.split_batches or not config.even_batches):
            raise ValueError(
                "Trainer: with several grids, expected accelerator_config to have split_batches=False and "
                f"even_batches=True, got {config.split_batches} and {config.even_batches}"
            )
        shared = {name: getattr(args, name) for name in _EQUAL_ON_ALL_RANKS}
        return shared | {"output_dir": str(args.output_dir)[-200:], "the grid's size": scheme.comm.group.size()}, []

    job.agree("Trainer", describe)


def check_parameters(model: nn.Module, grid_size: int, grids: int) -> None:
    plain = [name for name, p in model.named_parameters() if p.requires_grad and not isinstance(p, DTensor)]
    if grid_size > 1 and plain:
        raise ValueError(
            f"Trainer: expected every parameter that trains to be on the grid, got the plain {', '.join(plain[:4])}. "
            "After adding to a parallelized model, call tp.parallelize(model, grid, plan={})."
        )
    for name, parameter in model.named_parameters() if grids > 1 else ():
        ranks = parameter.device_mesh.size() if isinstance(parameter, DTensor) else 1
        if parameter.requires_grad and ranks != dist.get_world_size():
            raise ValueError(
                f"Trainer: with {grids} grids, expected {name} to be spread over all {dist.get_world_size()} ranks, "
                f"got {ranks}, so each grid would train a model of its own. {_USE_FULLY_SHARD}"
            )
