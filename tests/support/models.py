"""Tiny Transformers models in float64, and the means to compare a parallelized one with its dense original."""

import copy

import pytest
import torch
from torch import nn

import fusedtp as tp

from support import DEVICE, randn, same, same_gradients

transformers = pytest.importorskip("transformers")

VOCABULARY = 37


def configuration(family, heads=6, kv_heads=2, **overrides):
    sizes = {"hidden_size": 4 * heads, "num_hidden_layers": 2, "num_attention_heads": heads, "initializer_range": 0.2}
    if family == "vit":
        sizes |= {"image_size": 8, "patch_size": 4, "intermediate_size": 22, "num_labels": 5}
    else:
        sizes |= {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
        sizes |= {"max_position_embeddings": 32, "tie_word_embeddings": family != "mistral"}
    if family == "gpt2":
        sizes |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    elif family != "vit":
        sizes |= {"intermediate_size": 22, "num_key_value_heads": kv_heads, "head_dim": 4}
    if family == "mistral":
        sizes["sliding_window"] = 3
    return transformers.AutoConfig.for_model(family, **sizes | overrides)


def auto_class(family):
    return transformers.AutoModelForImageClassification if family == "vit" else transformers.AutoModelForCausalLM


def tiny(family, **overrides):
    model = auto_class(family).from_config(configuration(family, **overrides), dtype=torch.float64)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # biases and norms start at 0 or 1, which would hide mistakes
            parameter.data.add_(0.2 * torch.randn_like(parameter))
    return model.to(DEVICE)


def in_full_precision(model):
    """Swaps in torch's RMSNorm. Transformers' own computes in float32, which would blur a float64 comparison."""
    for name, module in list(model.named_modules()):
        if hasattr(module, "variance_epsilon"):
            exact = nn.RMSNorm(module.weight.shape, module.variance_epsilon)
            exact.weight = module.weight
            model.set_submodule(name, exact)
    return model


def twins(dense, grid, **options):
    """Returns a parallelized copy of the model, and the dense model."""
    dense = in_full_precision(dense)
    return tp.parallelize(copy.deepcopy(dense), grid, **options), dense


def batch(size=4, length=6, padded=False):
    ids = torch.randint(1, VOCABULARY, (size, length)).to(DEVICE)
    if not padded:
        return {"input_ids": ids, "labels": ids}
    mask = (torch.arange(length) < torch.randint(2, length + 1, (size, 1))).to(DEVICE)
    return {"input_ids": ids * mask, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def images(size):
    return {"pixel_values": randn(size, 3, 8, 8), "labels": torch.randint(5, (size,)).to(DEVICE)}


def compare_step(model, dense, inputs):
    """Compares logits, loss and gradients. Backward starts at the logits, because Transformers' loss is float32."""
    actual, expected = model(**inputs), dense(**inputs)
    same(actual.logits, expected.logits, 1e-10)
    same(actual.loss, expected.loss, 1e-6)
    upstream = torch.randn(expected.logits.shape, dtype=torch.float64).to(DEVICE)
    actual.logits.backward(upstream)
    expected.logits.backward(upstream)
    same_gradients(model, dense, 1e-9)


def train_together(model, dense, batches, **options):
    optimizers = [
        torch.optim.AdamW([p for p in m.parameters() if p.requires_grad], 1e-2, eps=1e-4, **options)
        for m in (model, dense)
    ]
    for inputs in batches:
        compare_step(model, dense, inputs)
        same(*[nn.utils.clip_grad_norm_(m.parameters(), 1.0) for m in (model, dense)], 1e-9)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
