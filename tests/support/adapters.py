"""Tiny models with PEFT's adapters, and the means to change them alike on a parallelized model and its dense twin."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import fusedtp as tp

from support import DEVICE, same
from support.models import batch, compare_step, in_full_precision, tiny

peft = pytest.importorskip("peft")

UNEVEN = {"heads": 9, "kv_heads": 3}  # on 2 ranks, one key head serves queries of both
EVEN = {"heads": 4, "kv_heads": 2, "vocab_size": 40, "intermediate_size": 24}  # `fully_shard` can divide its weights


def lora(targets="all-linear", **options):
    options = {"r": 4, "init_lora_weights": False, "task_type": "CAUSAL_LM"} | options
    return peft.LoraConfig(target_modules=targets, **options)


def adapted(config, family="llama", sizes=UNEVEN, **overrides):
    dense = peft.get_peft_model(in_full_precision(tiny(family, **sizes | overrides)), config)
    return dense.double()  # PEFT makes a prompt's encoder in float32


def perturbed(model):
    """Moves the parameters that train away from their start values, at which some mistakes would not show."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(0.1 * torch.randn(parameter.shape).to(parameter))
    return model


def sharded_twins(group, dense, scheme="1d", policies=None, **options):
    """Returns a copy of the model on two grids under `fully_shard`, and the dense model."""
    mesh = dist.device_mesh.init_device_mesh(DEVICE, (2, group.size() // 2), mesh_dim_names=("dp", "tp"))
    model = tp.parallelize(copy.deepcopy(dense), tp.Grid(scheme, mesh=mesh["tp"]), **options)
    for module in (*model.get_decoder().layers, model):
        fully_shard(module, mesh=mesh["dp"], **policies or {})
    return model, dense


def on_both(models, change):
    """Calls `change` on both models with one seed, which on the parallelized one only rank 0 has."""
    seed = int(torch.randint(1000, ()))
    for model, offset in zip(models, (dist.get_rank(), 0), strict=True):
        torch.manual_seed(seed + offset)
        change(model)
    torch.manual_seed(seed)


def same_state(model, dense, tolerance=1e-12):
    ours, theirs = model.state_dict(), dense.state_dict()
    assert list(ours) == list(theirs)
    for key, value in theirs.items():
        same(ours[key], value, tolerance)
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in dense.parameters()]


def same_logits(model, dense):
    inputs = batch()
    with torch.no_grad():
        same(model(**inputs).logits, dense(**inputs).logits, 1e-10)


def same_steps(model, dense):
    """Compares the loss and all gradients, on tokens that divide evenly and on tokens that do not."""
    for inputs in (batch(), batch(3, 5, padded=True)):
        model.zero_grad(), dense.zero_grad()
        compare_step(model, dense, inputs)
    assert any(parameter.grad is not None for parameter in dense.parameters())
