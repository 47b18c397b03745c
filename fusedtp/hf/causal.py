"""What Transformers does with a language model's logits: the loss, and generation."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Container
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedtp._core import checks, random
from fusedtp._core.headers import agree
from fusedtp._core.schemes import Scheme
from fusedtp._core.spread import for_loss
from fusedtp.hf import compat, families, trace
from fusedtp.hf.fused_loss import FusedForward
from fusedtp.hf.logit_probe import probe
from fusedtp.hf.skeleton import Skeleton, apart
from fusedtp.hf.stand_in import Transform
from fusedtp.nn.classifier import WholeHead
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


def has_stock_loss(model: Any, device: torch.device) -> bool:
    """Whether its `loss_function` is Transformers' own, or gives the next token's cross-entropy on a sample."""
    if getattr(model.loss_function, "__module__", "").startswith("transformers."):
        return True
    classes = model.config.get_text_config().vocab_size
    logits = torch.arange(6 * classes, device=device).float().sin().view(2, 3, classes) * 4
    labels = torch.arange(6, device=device).view(2, 3) * 5 % classes
    expected = F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    with contextlib.suppress(Exception):
        return model.loss_function(logits=logits, labels=labels, vocab_size=classes).allclose(expected, 1e-5)
    return False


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
    if fused_loss and isinstance(found, str):
        raise ValueError(f"parallelize: expected fused_loss=False, since {type(model).__name__} {found}")
    return found


def adapt(
    model: Any,
    scheme: Scheme,
    head: Any,
    gather_logits: bool | str,
    shards_loss: bool,
    transform: Any,
    fused_loss: bool,
) -> None:
    if head is not None and transform is not None:
        head.transform = transform
    if not gather_logits or gather_logits == "dtensor":
        head.gathers, head.wraps = False, bool(gather_logits)
    if shards_loss:
        model.loss_function = ShardedLoss(head)
    if fused_loss:
        FusedForward(model, head)
    if callable(getattr(model, "generate", None)) and not isinstance(model.generate, nn.Module):
        Generate(model, scheme, head)


class ShardedLoss:
    """Stands in for Transformers' causal language-model loss, on logits in the inner layout."""

    def __init__(self, head: WholeHead) -> None:
        self.head = head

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
        scheme, shape = self.head.scheme, self.head.logits_shape
        logits, labels = for_loss("the loss", scheme, logits, labels)
        target = F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
        target = target.to(logits.device)
        if list(target.shape) != shape[:-1]:
            raise ValueError(f"the loss: expected labels of shape {shape[:-1]}, got {list(target.shape)}")
        checks.indices("the loss", "labels", target, shape[-1], ignore_index)
        losses, weights = token_losses(scheme, logits, shape, target, None, ignore_index, 0)
        return (losses.sum() / (weights.sum() if num_items_in_batch is None else num_items_in_batch)).float()


def _refuse_beams(*args: Any) -> NoReturn:
    raise ValueError(
        "generate: beam search reorders the batch, and this grid splits the KV cache by batch. "
        "Expected num_beams=1, use_cache=False or a 1d grid."
    )


def _drop_early_allocation(cache: Any) -> None:
    """`early_initialization` is given the dense sizes. A cache that has served before keeps its memory."""
    if not getattr(cache, "fusedtp_served", False):
        for layer in getattr(cache, "layers", ()):
            if getattr(layer, "supports_early_init", False) and layer.is_initialized and layer.get_seq_length() == 0:
                layer.is_initialized = False
    cache.fusedtp_served = True


class Generate:
    """The model's own `generate`, with whole logits, and with every rank sampling the same tokens."""

    def __init__(self, model: Any, scheme: Scheme, head: WholeHead | None) -> None:
        self.inner, self.scheme, self.head = model.generate, scheme, head
        model.generate = self
        compat.allocate_caches_late(model)
        if scheme.inner.batch:
            compat.set_cache_reordering(model, _refuse_beams)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for cache in kwargs.values():
            if isinstance(cache, compat.cache()):
                _drop_early_allocation(cache)
        generator = random.default_generator(self.scheme.device)
        own = zlib.crc32(generator.get_state().numpy().tobytes())
        states = agree(self.scheme.comm.group, "generate", lambda: ({}, [own]))
        apart = any(state != states[0] for state in states)
        if apart:
            torch.rand((), device=self.scheme.device)  # so that the next call gets another seed
            resume = generator.get_state()
            generator.manual_seed(states[0][0])
        sharded = self.head if self.head is not None and not self.head.gathers else None
        try:
            if sharded is not None:
                sharded.gathers = True
            return self.inner(*args, **kwargs)
        finally:
            if sharded is not None:
                sharded.gathers = False
            if apart:
                generator.set_state(resume)
