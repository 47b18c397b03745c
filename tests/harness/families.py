"""Small models of any decoder family, with the real ones' structure."""

import copy
import math

import pytest
import torch

import fusedtp as tp
from fusedtp.hf import shrink

from harness import DEVICE, whole

transformers = pytest.importorskip("transformers")

# What a family's default config leaves open, or sets to something that cannot be shrunk.
SETTINGS = {
    "bailing_hybrid": {"n_group": 1},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "falcon_h1": {"mamba_n_heads": 8},
    "gemma3n_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
}


def small(family, **overrides):
    config = transformers.AutoConfig.for_model(family, **SETTINGS.get(family, {}) | overrides)
    return shrink.small_model(config).to(DEVICE).eval()


def tokens(size=2, length=8):
    ids = torch.randint(1, shrink.VOCABULARY - 1, (size, length)).to(DEVICE)
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def near(actual, expected, name, floor=0.0):
    """In float32, which Transformers' norms, routers and grouped matmuls do not go beyond."""
    actual = whole(actual)
    assert actual.shape == expected.shape, name
    error, size = [t.detach().norm().item() / math.sqrt(t.numel()) for t in (actual - expected, expected)]
    assert error <= 2e-4 * max(size, floor), f"{name} is off by {error:.1e}, and its size is {size:.1e}"


def same_step(model, dense, inputs, logits=True):
    actual, expected = model(**inputs), dense(**inputs)
    for key in expected:
        if key in ("loss", "aux_loss") or (key == "logits" and logits):
            near(actual[key], expected[key], key)
    actual.loss.backward()
    expected.loss.backward()
    largest = max(p.grad.square().mean().sqrt().item() for p in dense.parameters() if p.grad is not None)
    for (name, ours), theirs in zip(model.named_parameters(), dense.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if ours.grad is not None:  # a gradient that should be 0, as of a key's bias, is all rounding
            near(ours.grad, theirs.grad, f"the gradient of {name}", 1e-2 * largest)


def two_steps(model, dense, **options):
    """The second batch does not divide, and is padded."""
    optimizers = [torch.optim.SGD(each.parameters(), 0.02, momentum=0.9) for each in (model, dense)]
    uneven = tokens(3, 7)
    uneven["attention_mask"] = (torch.arange(7) < torch.tensor([[7], [5], [7]])).long().to(DEVICE)
    for inputs in (tokens(), uneven):
        same_step(model, dense, inputs | options)
        near(*[torch.nn.utils.clip_grad_norm_(each.parameters(), 1.0) for each in (model, dense)], "the norm")
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for (name, ours), theirs in zip(model.named_parameters(), dense.parameters(), strict=True):
        near(ours, theirs, name)


def twin(dense, grid, **options):
    return tp.parallelize(copy.deepcopy(dense), grid, **options)


def matmul_flops(model, inputs):
    """Of a forward and backward pass on a CPU. The profiler also sees the matmuls inside our operators."""
    operands = {"aten::mm": 0, "aten::bmm": 0, "aten::addmm": 1, "aten::addmm_": 1, "aten::baddbmm": 1}
    model.set_attn_implementation("eager")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        model(**inputs).loss.backward()

    events = [event for event in profile.profiler.kineto_results.events() if event.name() in operands]
    total = end = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        if event.start_ns() >= end:  # or it is a part of the last one
            a, b = event.shapes()[operands[event.name()] :][:2]
            total, end = total + 2 * math.prod(a) * b[-1], event.end_ns()
    return total
