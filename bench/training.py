"""Times a whole training step of a real architecture, against DTensor's tensor parallelism."""

from __future__ import annotations

import contextlib
import copy
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as dtensor

import fusedtp as tp
from fusedtp.nn.module import local
from fusedtp.tools.launch import say

from . import contenders
from .harness import OURS, Balance, Bench
from .memory import peak_bytes

# The models have their published sizes and random weights, so nothing is downloaded.
FIELDS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
MODELS = {"SmolLM2-135M": (30, 576, 1536, 9, 3, 49152), "Llama-3.2-1B": (16, 2048, 8192, 32, 8, 128256)}


def _styles(sequence_parallel: bool) -> dict[str, Any]:
    """DTensor's fastest plan: one collective before and one after attention or an MLP, and sharded logits."""
    whole = Replicate()
    outer = Shard(1) if sequence_parallel else whole
    by_name: Any = {
        "input_kwarg_layouts": {"hidden_states": outer},
        "desired_input_kwarg_layouts": {"hidden_states": whole},
    }
    styles = {
        "model.embed_tokens": dtensor.RowwiseParallel(input_layouts=whole),
        "model.layers.*.self_attn": dtensor.PrepareModuleInput(**by_name),
        "model.layers.*.self_attn.[qkv]_proj": dtensor.ColwiseParallel(),
        "model.layers.*.self_attn.o_proj": dtensor.RowwiseParallel(output_layouts=outer),
        "model.layers.*.mlp": dtensor.PrepareModuleInput(input_layouts=outer, desired_input_layouts=whole),
        "model.layers.*.mlp.gate_proj": dtensor.ColwiseParallel(),
        "model.layers.*.mlp.up_proj": dtensor.ColwiseParallel(),
        "model.layers.*.mlp.down_proj": dtensor.RowwiseParallel(output_layouts=outer),
        "lm_head": dtensor.ColwiseParallel(input_layouts=outer, use_local_output=False),
    }
    if not sequence_parallel:
        return styles
    return styles | {
        "model.layers.0": dtensor.PrepareModuleInput(
            input_layouts=whole, desired_input_layouts=outer, use_local_output=True
        ),
        "model.layers.*.*_layernorm": dtensor.SequenceParallel(),
        "model.norm": dtensor.SequenceParallel(use_local_output=True),
    }


def with_dtensor(dense: Any, mesh: Any) -> dict[str, Any]:
    """Returns two DTensor copies of a Llama, with and without sequence parallelism, since either may be faster."""
    models = {"DTensor, sequence parallel": copy.deepcopy(dense), "DTensor": copy.deepcopy(dense)}
    for name, model in models.items():
        dtensor.parallelize_module(model, mesh, _styles(sequence_parallel=name != "DTensor"))
        if model.config.tie_word_embeddings:
            model.lm_head.weight = model.model.embed_tokens.weight
    return models


def _clip(parameters: list[Any]) -> Tensor:
    """Clips the gradients. `clip_grad_norm_` refuses the mix of DTensors and plain tensors that a rival may have."""
    kinds = [[p for p in parameters if isinstance(p, DTensor) == wanted] for wanted in (True, False)]
    norms: Any = [torch.nn.utils.get_total_norm([p.grad for p in kind]) for kind in kinds if kind]
    norm = torch.stack([each.full_tensor() if isinstance(each, DTensor) else each for each in norms]).norm()
    for kind in filter(None, kinds):
        torch.nn.utils.clip_grads_with_norm_(kind, 1.0, norm)
    return norm


def _step(model: Any, optimizer: torch.optim.Optimizer, ids: Tensor, context: Any) -> list[Tensor]:
    with context():
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
    norm = _clip(list(model.parameters()))
    optimizer.step()
    optimizer.zero_grad()
    return [value.full_tensor() if hasattr(value, "full_tensor") else value for value in (loss.detach(), norm)]


def _own_bytes(parameter: Tensor) -> int:
    return (local(parameter) if isinstance(parameter, DTensor) else parameter).nbytes


def _balance(bench: Bench, layer: Any, tokens: int) -> Balance:
    """Asks for a link on which a layer's four forward transfers last as long as its seven forward matmuls."""
    ranks, hidden = dist.get_world_size(), layer.hidden_size
    weights = [local(p.detach()) for p in layer.parameters() if p.dim() == 2]
    inputs, shard = (
        [bench.randn(tokens, weight.shape[1]) for weight in weights],
        bench.randn(1, tokens // ranks, hidden),
    )
    return Balance(
        lambda: list(map(F.linear, inputs, weights)),
        lambda: [contenders.gather(shard) for _ in range(4)],
        4 * shard.nbytes * ranks * (ranks - 1),
        matmuls=0,
    )


def _backward(model: Any, ids: Tensor, context: Any) -> Tensor:
    model.zero_grad()
    with context():
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
    return loss.detach().full_tensor() if hasattr(loss, "full_tensor") else loss.detach()


def three_layers(bench: Bench) -> None:
    """Times forward and backward of a model so shallow that its embedding and its head matter."""
    if not bench.emulated:
        return bench.skip("the step of 3 layers", "it needs the emulated link")
    if not bench.has("transformers", "the step of 3 layers"):
        return
    import transformers

    sizes, grid = dict(zip(FIELDS, (3, 512, 1376, 8, 8, 2048), strict=True)), tp.Grid()
    torch.manual_seed(0)
    dense = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, tie_word_embeddings=True)).to(bench.dtype)
    ids = torch.randint(sizes["vocab_size"], (2, 512))
    ours = tp.parallelize(copy.deepcopy(dense), grid, gather_logits="dtensor")
    rivals = with_dtensor(dense, grid.mesh)
    calls = {name: partial(_backward, model, ids, dtensor.loss_parallel) for name, model in rivals.items()}
    calls[OURS] = partial(_backward, ours, ids, contextlib.nullcontext)
    balance = _balance(bench, ours.model.layers[0], ids.numel())
    bench.compare("3 layers, forward and backward", "2 x 512 tokens", calls, balance=balance)


def step(bench: Bench, balanced: bool = False) -> None:
    if balanced and not bench.emulated:
        return bench.skip("the training step on a balanced link", "it needs the emulated link")
    if not bench.has("transformers", "the training step"):
        return
    import transformers

    grid, ranks = tp.Grid(), dist.get_world_size()
    name, length = ("Llama-3.2-1B", 4096) if bench.on_gpu else ("SmolLM2-135M", 1536)
    sizes = dict(zip(FIELDS, MODELS[name], strict=True))
    if (heads := sizes["num_key_value_heads"]) % ranks:
        return bench.skip("the training step", f"DTensor needs {name}'s {heads} KV heads to divide by {ranks}")
    if bench.quick:
        name, sizes["num_hidden_layers"] = f"2 layers of {name}", 2
    torch.manual_seed(0)
    with bench.device:
        dense = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, tie_word_embeddings=True)).to(
            bench.dtype
        )
        ids = torch.randint(sizes["vocab_size"], (1, length))
    entrants: dict[str, Any] = {
        key: (each, dtensor.loss_parallel) for key, each in with_dtensor(dense, grid.mesh).items()
    }
    ours = tp.parallelize(dense, grid, gather_logits="dtensor")
    entrants[OURS] = ours, contextlib.nullcontext
    calls = {
        key: partial(_step, model, torch.optim.AdamW(model.parameters(), 1e-6), ids, context)
        for key, (model, context) in entrants.items()
    }

    shape, repeats = f"{name}, {length} tokens", None if bench.on_gpu else 3
    if balanced:
        balance = _balance(bench, ours.model.layers[0], length)
        bench.compare("training step", shape, calls, balance=balance, repeats=repeats)
        return
    row = bench.compare("training step, no limit", shape, calls, burst=1, repeats=repeats)
    row["peak_bytes"] = {}
    for key, call in calls.items():
        resident = 3 * sum(map(_own_bytes, entrants[key][0].parameters()))  # with AdamW's two moments
        peak = torch.tensor(resident + peak_bytes(call, bench.device.type)[0], device=bench.device)
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        row["peak_bytes"][key] = peak.item()
        say(f"  {key:28}{peak.item() / 2**20:10.0f} MiB at the peak, on the fullest rank")
