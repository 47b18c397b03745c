"""What Transformers does with a language model's logits: the loss, and generation."""

from __future__ import annotations

import functools
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn

from fusedtp._core.schemes import Scheme
from fusedtp.derive import trace
from fusedtp.derive.skeleton import Skeleton, apart
from fusedtp.hf import compat, families
from fusedtp.hf.lm import fused_loss as fused
from fusedtp.hf.lm.generation import Generate
from fusedtp.hf.lm.logit_probe import probe
from fusedtp.hf.lm.placeholder_logits import Transform
from fusedtp.nn.classifier import HeadMode


def generates(model: Any) -> bool:
    return isinstance(model, compat.pretrained_model()) and model.can_generate() and not model.config.is_encoder_decoder


def check_logits(model: nn.Module, head: nn.Module, converted: Container[nn.Module], device: torch.device) -> None:
    """Whether the model's own code after its head works on a part of the logits, and leaves the loss to us."""
    op, seen = f"parallelize ({type(model).__name__})", []

    def loss(logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        seen.append(logits)
        return logits.sum()

    def run(*part: slice) -> Tensor:
        def observe(module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
            output = forward(*args, **kwargs)
            return output[part].clone() if skeleton.originals[module] is head else output

        return skeleton.run(observe, **inputs, labels=inputs["input_ids"]).logits

    with apart(device, op), torch.no_grad():
        skeleton = Skeleton(model, device, lambda _, linear: linear in converted)
        inputs, part = trace.tokens(skeleton), (slice(1, None), slice(None), slice(1, None))
        skeleton.root.eval().loss_function = loss
        skeleton.settle_patches(**inputs)
        whole = run(slice(None))
        try:
            ours = run(*part)
            fits = len(seen) == 2 and seen[1].equal(ours) and ours.allclose(whole[part], 1e-4, 1e-5)
        except (RuntimeError, ValueError, IndexError):
            fits = False
    if not fits:
        raise ValueError(f"{op}: expected gather_logits=True, since this model's own code needs the whole logits")


def has_stock_loss(model: Any) -> bool:
    """Whether its `loss_function` is Transformers' own for causal language models. Agreeing with that on a sample is
    not enough, since another function may treat other labels differently."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    function = model.loss_function
    while isinstance(function, functools.partial) and not (function.args or function.keywords):
        function = function.func
    return function is ForCausalLMLoss


def may_draw_before(outer: nn.Module, base: nn.Module) -> bool:
    """Whether `outer` may draw random numbers before it calls `base`: in an encoder, or in code of the user's own."""
    beside = [module for module in outer.children() if module is not base and list(module.children())]
    return outer is not base and bool(beside or not families.has_stock_forward(outer))


def transform_of(
    model: nn.Module, heads: list[nn.Module], converted: Container[nn.Module], device: torch.device, fused_loss: bool
) -> Transform | str:
    """What the model does to its logits, or why that is not known."""
    if not generates(model):
        found: Transform | str = "is no causal language model of Transformers. See fusedtp.LinearCrossEntropyLoss"
    elif len(heads) != 1:
        found = "has no plain head that can be split, as when PEFT wraps it or a table that is tied to it"
    elif not (fused_loss or families.has_stock_forward(model)):  # a trial would run the user's code unasked
        found = "has a forward of its own, and was parallelized without fused_loss=True"
    else:
        found = probe(model, heads[0], converted, device, with_loss=fused_loss)
        if fused_loss and not isinstance(found, str) and not has_stock_loss(model):
            found = "has another loss_function than Transformers' own for causal language models"
    if fused_loss and isinstance(found, str):
        raise ValueError(f"parallelize: expected fused_loss=False, since {type(model).__name__} {found}")
    return found


def adapt(
    model: Any,
    scheme: Scheme,
    head: Any,
    stay_split: bool,
    shards_loss: bool,
    transform: Any,
    fused_loss: bool,
) -> None:
    if head is not None and transform is not None:
        head.transform = transform
    if stay_split or fused_loss:
        head.mode = HeadMode(gathers=not stay_split, fuses_loss=fused_loss)
    if shards_loss or fused_loss:
        fused.adapt_loss(model, head, shards_loss)
    if callable(getattr(model, "generate", None)) and not isinstance(model.generate, nn.Module):
        Generate(model, scheme)
