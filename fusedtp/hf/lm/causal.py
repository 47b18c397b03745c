"""What Transformers does with a language model's logits: the loss, and generation."""

from __future__ import annotations

import functools
from collections.abc import Container
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedtp._core import checks
from fusedtp._core.schemes import Scheme
from fusedtp._core.sharded_logits import ShardedLogits, for_loss, from_block
from fusedtp.derive import trace
from fusedtp.derive.skeleton import Skeleton, apart
from fusedtp.hf import compat, families
from fusedtp.hf.lm.fused_loss import FusedForward, LossType
from fusedtp.hf.lm.generation import Generate
from fusedtp.hf.lm.logit_probe import probe
from fusedtp.hf.lm.placeholder_logits import Transform
from fusedtp.nn.loss import token_losses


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
    if stay_split:
        head.gathers = False
    if shards_loss:
        model.loss_function = ShardedLoss(model, scheme)
    if fused_loss:
        FusedForward(model, head)
    if callable(getattr(model, "generate", None)) and not isinstance(model.generate, nn.Module):
        Generate(model, scheme, head)


class ShardedLoss:
    """Stands in for Transformers' causal language-model loss, on DTensor logits, of which it makes no float32 copy."""

    def __init__(self, model: Any, scheme: Scheme) -> None:
        self.scheme, self.loss_type = scheme, LossType(model)

    def __call__(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int | None = None,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **unused: Any,
    ) -> Tensor:
        self.loss_type.check()
        scheme, shape = self.scheme, list(logits.shape)
        logits = logits if isinstance(logits, ShardedLogits) else from_block(scheme, logits, shape, ((),) * len(shape))
        logits, labels = for_loss("the loss", scheme, logits, labels)
        target = F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
        target = target.to(logits.device)
        if list(target.shape) != shape[:-1]:
            raise ValueError(f"the loss: expected labels of shape {shape[:-1]}, got {list(target.shape)}")
        checks.indices("the loss", "labels", target, shape[-1], ignore_index)
        losses, weights = token_losses(scheme, logits, shape, target, None, ignore_index, 0)
        return (losses.sum() / (weights.sum() if num_items_in_batch is None else num_items_in_batch)).float()
