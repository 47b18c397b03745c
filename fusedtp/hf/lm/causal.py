"""Checks and installs what a language model does with its logits: whether they stay split, its loss, and generation."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn

from fusedtp.convert.parallelize import Conversion
from fusedtp.hf import compat, families
from fusedtp.hf.lm import fused_loss as fused
from fusedtp.hf.lm.generation import Generate
from fusedtp.hf.lm.logit_probe import LogitProbe
from fusedtp.hf.lm.placeholder_logits import Transform
from fusedtp.nn.classifier import HeadMode


class Logits:
    """The constructor refuses options that the model's code rules out. `adapt` changes the converted model.

    `transform` is what the model does to its logits, or a phrase that says why that is not known.
    """

    def __init__(self, conversion: Conversion, stay_split: bool, fused_loss: bool) -> None:
        self.conversion, self.stay_split, self.fused_loss = conversion, stay_split, fused_loss
        self.model: Any = conversion.family.outer
        self.needs_head = stay_split or fused_loss
        self.probe = LogitProbe(conversion)
        name, verified = type(self.model).__name__, conversion.scheme.trusted
        if stay_split and (len(conversion.heads) != 1 or (verified and not _generates(self.model))):
            raise ValueError(
                "parallelize: gather_logits='dtensor' expects a causal language model with a plain "
                f"head, or a plan with one Head, got {name}"
            )
        if stay_split and verified and not self.probe.takes_shards():
            raise ValueError(
                f"parallelize ({name}): expected gather_logits=True, since this model's own code needs the whole logits"
            )
        self.transform = self._transform() if fused_loss or verified else None
        if fused_loss and isinstance(self.transform, str):
            raise ValueError(f"parallelize: expected fused_loss=False, since {name} {self.transform}")

    def _transform(self) -> Transform | str:
        if not _generates(self.model):
            return "is no causal language model of Transformers. See fusedtp.LinearCrossEntropyLoss"
        if len(self.conversion.heads) != 1:
            return "has no plain head that can be split, as when PEFT wraps it or a table that is tied to it"
        if not (self.fused_loss or families.has_stock_forward(self.model)):  # a probe would run the user's code unasked
            return "has a forward of its own, and was parallelized without fused_loss=True"
        found = self.probe.transform(with_loss=self.fused_loss)
        if self.fused_loss and not isinstance(found, str) and not _has_stock_loss(self.model):
            return "has another loss_function than Transformers' own for causal language models"
        return found

    def adapt(self) -> None:
        model = self.model
        head: Any = self.conversion.head
        if head is not None and self.transform is not None:
            head.transform = self.transform
        if self.needs_head:
            head.mode = HeadMode(gathers=not self.stay_split, fuses_loss=self.fused_loss)
        shards_loss = self.stay_split and _generates(model) and _has_stock_loss(model)
        if shards_loss or self.fused_loss:
            model.loss_function = fused.LossFunction(model, head, None if shards_loss else model.loss_function)
        if self.fused_loss:
            fused.FusedForward(model, model.loss_function)
        if callable(getattr(model, "generate", None)) and not isinstance(model.generate, nn.Module):
            Generate(model, self.conversion.scheme)


def _generates(model: Any) -> bool:
    return isinstance(model, compat.pretrained_model()) and model.can_generate() and not model.config.is_encoder_decoder


def _has_stock_loss(model: Any) -> bool:
    """Whether the model's `loss_function` is Transformers' own for causal language models. Agreeing with that on a
    sample is not enough, since another function may treat other labels differently."""
    from transformers.loss.loss_utils import ForCausalLMLoss

    function = model.loss_function
    while isinstance(function, functools.partial) and not (function.args or function.keywords):
        function = function.func
    return function is ForCausalLMLoss
