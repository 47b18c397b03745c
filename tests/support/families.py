"""Small models of any family of Transformers, and comparisons with the dense model in float32."""

import copy
import inspect
import math
import re
from pathlib import Path

import pytest
import torch

import fusedtp as tp
from fusedtp.hf.side_inputs import MEDIA, TEXT
from fusedtp.tools.check import sample_inputs, small_models

from support import DEVICE, whole

transformers = pytest.importorskip("transformers")

AUTO = transformers.models.auto.modeling_auto
TYPES = sorted(
    {family for name, table in vars(AUTO).items() if re.fullmatch("MODEL.*_NAMES", name) for family in table}
)
MOST_PARAMETERS = 30_000_000

# The families that CI tests.
DENSE = ("gemma2", "gemma3_text", "phi3", "olmo2", "granite", "cohere", "glm4", "starcoder2", "smollm3", "gpt_neox")
MIXTURES = ("mixtral", "qwen3_moe")

# Values for the sizes that a family's default config lacks, or sets to something that cannot be shrunk.
SETTINGS = {
    "bailing_hybrid": {"n_group": 1, "linear_num_heads": 4},
    "aya_vision": {"vision_config": {"model_type": "siglip_vision_model", "vision_use_head": False}},
    "bamba": {"attn_layer_indices": [1]},
    "big_bird": {"attention_type": "original_full"},  # or a short batch would replace its attention modules
    "chameleon": {"vocabulary_map": {"<image>": 94}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "esm": {"vocab_size": 33, "pad_token_id": 1, "mask_token_id": 32},
    "falcon_h1": {"mamba_n_heads": 8},
    "gemma3n_text": {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "gemma4": {"vision_config": {}, "audio_config": {}},
    "gemma4_unified": {"vision_config": {}, "audio_config": {}},
    "glm4_moe": {"head_dim": 128},
    "glm4v_moe": {"text_config": {"head_dim": 128}},
    "glm4v_moe_text": {"head_dim": 128},
    "glm5_next": {"text_config": {"linear_num_heads": 4}},
    "glm5_next_text": {"linear_num_heads": 4},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 16},
    "hunyuan_vl": {"text_config": {"head_dim": 128}},
    "hunyuan_vl_text": {"head_dim": 128},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 8},
    "kimi_linear": {"linear_num_heads": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "llama4": {"vision_config": {"hidden_size": 1408, "projector_output_dim": 4096, "vision_output_dim": 4096}},
    "maskformer": {"fpn_feature_size": 128},  # at the default, rounding flips a ReLU. In float64 the default is equal
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 151652},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 151652, "text_config": {"head_dim": 128}},
    "sam2_hiera_det_model": {"image_size": [64, 64]},
}


def classes(family):
    """The class of the whole model, followed by its decoder's class if the decoder is a model of its own."""
    try:
        whole = small_models.model_class(type("Config", (), {"model_type": family}), (*TEXT, *MEDIA))
    except (ValueError, ImportError):
        return []
    decoder = getattr(transformers, AUTO.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(family, ""), whole)
    return [whole, decoder] if decoder is not whole and decoder.config_class is whole.config_class else [whole]


def configured(family, **overrides):
    """The family's default config, adjusted so that its text, vision and audio parts fit together."""
    config = transformers.AutoConfig.for_model(family, **SETTINGS.get(family, {}) | overrides)
    text, vision = config.get_text_config(decoder=True), getattr(config, "vision_config", None)
    for name in ("out_hidden_size", "text_hidden_size", *(["hidden_size"] if family == "qwen2_vl" else [])):
        if hasattr(vision, name):
            setattr(vision, name, text.hidden_size)
    for medium in ("image", "video", "audio"):
        if getattr(config, f"{medium}_token_id", 0) is None:
            setattr(config, f"{medium}_token_id", ord(medium[0]))
    source = Path(inspect.getfile(type(text)).replace("configuration_", "modeling_"))
    rope = getattr(text, "rope_parameters", None) or {}
    if "rope_theta" in rope and source.exists() and '"mrope_section"' in source.read_text():
        head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        pairs = int(head_dim * rope.get("partial_rotary_factor", 1)) // 2
        rope.setdefault("mrope_section", [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3])
    return config


def small(family, **overrides):
    return small_models.small_model(configured(family, **overrides)).to(DEVICE)


def sampled(dense, size=2, length=8):
    """A batch with every kind of input that could be made up for this model."""
    inputs = sample_inputs.sample(copy.deepcopy(dense).cpu() if DEVICE != "cpu" else dense, size, length).inputs
    return inputs | {
        k: x.detach().to(DEVICE).requires_grad_(x.requires_grad) for k, x in inputs.items() if torch.is_tensor(x)
    }


def tokens(size=2, length=8):
    ids = torch.randint(1, small_models.VOCABULARY - 1, (size, length)).to(DEVICE)
    return {"input_ids": ids, "labels": ids, "use_cache": False}


def near(actual, expected, name, floor=0.0):
    """Compares to float32's precision, the best that Transformers' norms, routers and grouped matmuls reach."""
    actual = whole(actual)
    assert actual.shape == expected.shape, name
    error, size = [t.detach().norm().item() / math.sqrt(t.numel() or 1) for t in (actual - expected, expected)]
    assert error <= 2e-4 * max(size, floor), f"{name} is off by {error:.1e}, and its size is {size:.1e}"


def floats(output):
    return {key: value for key, value in output.items() if torch.is_tensor(value) and value.is_floating_point()}


def loss_of(output):
    """The model's own loss or, if it has none, a weighted sum of all its outputs."""
    if output.get("loss") is not None:
        return output.loss.mean()
    weighted = [x.flatten() * torch.arange(x.numel(), device=x.device).sin() for x in floats(output).values()]
    return sum(x.nan_to_num(0, 0, 0).sum() / math.sqrt(len(x)) for x in weighted)


def same_step(model, dense, inputs, logits=True):
    ours, theirs = copy.deepcopy(inputs), copy.deepcopy(inputs)
    actual, expected = model(**ours), dense(**theirs)
    for key in floats(expected):
        if key != "logits" or logits:
            near(actual[key], expected[key], key)
    loss_of(actual).backward()
    loss_of(expected).backward()
    for name, value in floats(theirs).items():
        if value.grad is not None:
            near(ours[name].grad, value.grad, f"the gradient of {name}")
    largest = max(p.grad.square().mean().sqrt().item() for p in dense.parameters() if p.grad is not None)
    for (name, ours), theirs in zip(model.named_parameters(), dense.parameters(), strict=True):
        assert (ours.grad is None) == (theirs.grad is None), name
        if ours.grad is not None:  # a true gradient of 0, as for a key's bias, needs the floor
            near(ours.grad, theirs.grad, f"the gradient of {name}", 1e-2 * largest)


def two_batches():
    """One batch that divides between two ranks, and a padded one that does not."""
    uneven = tokens(3, 7)
    uneven["attention_mask"] = (torch.arange(7) < torch.tensor([[7], [5], [7]])).long().to(DEVICE)
    return tokens(), uneven


def two_steps(model, dense, batches=None, **options):
    optimizers = [torch.optim.SGD(each.parameters(), 0.02, momentum=0.9) for each in (model, dense)]
    for inputs in batches or two_batches():
        same_step(model, dense, inputs | options)
        near(*[torch.nn.utils.clip_grad_norm_(each.parameters(), 1.0) for each in (model, dense)], "the norm")
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for (name, ours), theirs in zip(model.named_parameters(), dense.parameters(), strict=True):
        near(ours, theirs, name)


def twin(dense, grid, **options):
    """A parallelized copy of the model."""
    return tp.parallelize(copy.deepcopy(dense), grid, **options)


def matmul_flops(model, inputs):
    """This rank's matmul FLOPs in a forward and backward pass of a Transformers model."""
    model.set_attn_implementation("eager")
    return flops_of(lambda: loss_of(model(**inputs)).backward())


def flops_of(step):
    """This rank's matmul FLOPs during `step()` on a CPU, including those inside our operators."""
    operands = {"aten::mm": 0, "aten::bmm": 0, "aten::addmm": 1, "aten::addmm_": 1, "aten::baddbmm": 1}
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        step()

    events = [event for event in profile.profiler.kineto_results.events() if event.name() in operands]
    total = end = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        if event.start_ns() >= end:  # a matmul that starts earlier is nested in the previous one
            a, b = event.shapes()[operands[event.name()] :][:2]
            total, end = total + 2 * math.prod(a) * b[-1], event.end_ns()
    return total
