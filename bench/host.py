"""What Python costs: a model so small that its step is all host work, beside the dense one."""

from __future__ import annotations

import copy
import sys
from functools import partial
from typing import Any

import torch

import fusedtp as tp
from fusedtp.tools.launch import say

from .harness import OURS, Bench, Call

LAYERS = 12


def _count_calls(call: Call) -> int:
    """Of Python functions, and of C functions from Python."""
    events: list[str] = []
    with torch.autograd.set_multithreading_enabled(False):
        sys.setprofile(lambda frame, event, argument: events.append(event))
        try:
            call()
        finally:
            sys.setprofile(None)
    return events.count("call") + events.count("c_call")


def _step(model: Any, parameters: list[Any], ids: torch.Tensor) -> torch.Tensor:
    for parameter in parameters:
        parameter.grad = None
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    return loss.detach()


def _steps(bench: Bench, grid: tp.Grid, layers: int) -> dict[str, Call]:
    import transformers

    ranks = grid.mesh.size()
    sizes = {"hidden_size": 16 * ranks, "intermediate_size": 32 * ranks, "vocab_size": 32 * ranks}
    config = transformers.LlamaConfig(num_hidden_layers=layers, num_attention_heads=2 * ranks, **sizes)
    torch.manual_seed(0)
    dense = transformers.LlamaForCausalLM(config).to(bench.device, bench.dtype)
    ids = torch.randint(config.vocab_size, (2, 4 * ranks)).to(bench.device)
    models = {"dense": dense, OURS: tp.parallelize(copy.deepcopy(dense), grid)}
    return {name: partial(_step, model, list(model.parameters()), ids) for name, model in models.items()}


def host(bench: Bench) -> None:
    if not bench.has("transformers", "the tiny Llama"):
        return
    grid = tp.Grid()
    steps, halves = _steps(bench, grid, LAYERS), _steps(bench, grid, LAYERS // 2)
    bench.verify(halves)
    row = bench.compare("forward and backward of a tiny Llama", f"{LAYERS} layers", steps, burst=5)
    # The difference between two depths leaves out the model's ends.
    calls = {name: 2 * (_count_calls(steps[name]) - _count_calls(halves[name])) // LAYERS for name in steps}
    row["calls_a_layer"], ratio = calls, 1 / row["speed_up"]["dense"]
    say(f"  a layer makes {calls[OURS]} calls, and the dense one {calls['dense']}; the step takes {ratio:.2f} times")
