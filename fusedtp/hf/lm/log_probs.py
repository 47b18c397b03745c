"""Each token's log-probability and entropy with no whole logits: for users' own losses, and for TRL's."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedtp._core import softmax
from fusedtp._core.buckets import fsdp_unit
from fusedtp._core.comparisons import BATCH
from fusedtp._core.head import GridHead, Options
from fusedtp._core.headers import agree
from fusedtp._core.wrappers import Wrapper
from fusedtp.hf.adapters.tokens import table_in
from fusedtp.hf.lm.fused_loss import LabelReader, options_of
from fusedtp.nn.classifier import WholeHead
from fusedtp.nn.fused_loss import is_bare

_BEYOND_US = "a hook, a wrapper or a forward on the head, support_ids or score_ids"


def probed_head(model: nn.Module) -> WholeHead | str:
    """The model's head, if it can score tokens without making logits. Otherwise a phrase that says why the model
    cannot."""
    heads = [module for module in model.modules() if isinstance(module, WholeHead)]
    if len(heads) != 1:
        return "has no head that fusedtp.parallelize has split, or several"
    return heads[0].transform if isinstance(heads[0].transform, str) else heads[0]


def _statistics(
    op: str, head: WholeHead, forward: Callable[[], Any], labels: Any, shifted: bool, options: Options
) -> tuple[Tensor, Tensor, Any]:
    """Runs `forward`, and returns each label's statistics (see _core/softmax.py), a mask of the labels that count, and
    the model's other outputs. The statistics of ignored labels are 0."""
    reader = LabelReader(op, head, labels, shifted, options, GridHead.statistics)
    head.scheme.comparisons.compare(op, BATCH, {reader.name: reader.target})
    with reader:
        output = forward()
    rows, counted = reader.result(output.logits), reader.target != options.ignore_index
    rows = torch.where(counted.unsqueeze(-1), rows, 0)
    kept = slice(None if shifted else -1)
    return rows[:, kept], counted[:, kept], reader.without_logits(output)


class TokenLogProbs(NamedTuple):
    """Each tensor is whole on every rank, and is 0 or False where the label is ignored."""

    log_probs: Tensor  # of each label
    entropy: Tensor
    is_top1: Tensor  # whether the label is the `argmax` of the logits
    mask: Tensor  # whether the label counts
    output: Any  # the model's own, without logits


def token_log_probs(
    model: nn.Module,
    input_ids: Tensor | None = None,
    *,
    labels: Tensor | None = None,
    shift_labels: Tensor | None = None,
    temperature: float = 1.0,
    ignore_index: int = -100,
    **inputs: Any,
) -> TokenLogProbs:
    """Runs a parallelized language model on `input_ids` and `inputs`, and scores each next token with no whole logits.

    `log_probs` and `entropy` are differentiable, and in float32 or better.

    Args:
        labels: as for the model's loss; by default `input_ids` but for padding. Results are `[batch, length - 1]`.
        shift_labels: each position's own target instead, with results of that shape. With `logits_to_keep`, of the
            positions that are kept.
        temperature: divides the logits.
    """
    op, head = "token_log_probs", probed_head(model) if isinstance(model, nn.Module) else "is no module"
    if isinstance(head, str):
        raise ValueError(
            f"{op}: expected a parallelized causal language model with a plain head, but {type(model).__name__} {head}"
        )
    if not (isinstance(temperature, int | float) and 0 < temperature < math.inf):
        raise ValueError(f"{op}: expected temperature to be a positive number, got {temperature!r}")
    given, padding = labels if shift_labels is None else shift_labels, inputs.get("attention_mask")
    if given is None and isinstance(input_ids, Tensor):
        is_padded = isinstance(padding, Tensor) and padding.shape == input_ids.shape
        given = input_ids.masked_fill(padding == 0, ignore_index) if is_padded else input_ids  # type: ignore[arg-type]
    inputs = {"use_cache": False, **inputs, "input_ids": input_ids, "return_dict": True}
    options = options_of(head, ignore_index, temperature)
    rows, mask, output = _statistics(op, head, lambda: model(**inputs), given, shift_labels is not None, options)
    return TokenLogProbs(
        rows[..., softmax.LOG_PROB], rows[..., softmax.ENTROPY], rows[..., softmax.IS_TOP] != 0, mask, output
    )


class ForTrl(Wrapper):
    """Serves TRL's calls with `fused_lm_head=True`. TRL's own forward, which this one wraps, would gather the head's
    weight on every rank."""

    module: Any

    def __init__(self, model: Any, head: WholeHead, temperature: float) -> None:
        self.head, self.config, self.temperature = head, model.config.get_text_config(), temperature
        super().__init__(model)

    def _leaves_it_to_trl(self, kwargs: dict[str, Any]) -> bool:
        """Whether any rank's call needs TRL's own forward. That never calls the head, so it also works if the head has
        hooks."""
        scoring = any(kwargs.get(name) is not None for name in ("support_ids", "score_ids"))
        own = int(scoring or table_in(self.module.get_output_embeddings()) is not self.head or not is_bare(self.head))
        if not any(flag for (flag,) in agree(self.head.scheme.comm.group, "TRL's loss", lambda: ({}, [own]))):
            return False
        if isinstance(self.head, fsdp_unit()):
            raise ValueError(f"TRL's loss: expected a head that is a fully_shard unit to have none of {_BEYOND_US}")
        warnings.warn(f"TRL gathers the head's weight on every rank, because of {_BEYOND_US}.", stacklevel=3)
        return True

    def __call__(self, *args: Any, fused_lm_head: bool = False, **kwargs: Any) -> Any:
        if not fused_lm_head or self._leaves_it_to_trl(kwargs):
            return self.proceed(args, kwargs | {"fused_lm_head": fused_lm_head})
        from trl.trainer.utils import FusedCausalLMOutput

        names = ("labels", "shift_labels", "num_items_in_batch", "router_aux_loss_coef")
        labels, shifted, items, coefficient = (kwargs.pop(name, None) for name in names)
        kwargs |= {"use_cache": False, "return_dict": True}
        given, options = labels if shifted is None else shifted, options_of(self.head, -100, self.temperature)
        op, forward = type(self.module).__name__, functools.partial(self.proceed, args, kwargs)
        rows, mask, output = _statistics(op, self.head, forward, given, shifted is not None, options)
        rows, constant = rows.float(), rows.detach().float()
        loss = -rows[..., softmax.LOG_PROB].sum() / (mask.sum().clamp(min=1) if items is None else items)
        config, aux_loss = self.config, None
        if kwargs.get("output_router_logits", getattr(config, "output_router_logits", False)):
            aux_loss = _balancing_loss(output.get("router_logits"), config, kwargs.get("attention_mask"), loss)
            coefficient = getattr(config, "router_aux_loss_coef", 0) if coefficient is None else coefficient
            loss = loss + aux_loss * coefficient
        return FusedCausalLMOutput(
            loss=loss,
            log_probs=rows[..., softmax.LOG_PROB].clone(),  # fully_shard warns of outputs that are views
            entropy=rows[..., softmax.ENTROPY].clone(),
            log_sum_sq_probs=constant[..., softmax.LOG_SUM_SQUARES],
            mean_logits=constant[..., softmax.MEAN_LOG_PROB]
            + constant[..., softmax.LOG_TOTAL]
            + constant[..., softmax.TOP],
            is_top1=constant[..., softmax.IS_TOP] != 0,
            label_mask=mask,
            aux_loss=aux_loss,
        )


def _balancing_loss(logits: Any, config: Any, attention_mask: Any, like: Tensor) -> Tensor:
    """Computes the routers' load-balancing loss as TRL does: with Mixtral's function, for every family."""
    if not logits:
        return like.new_zeros(())
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    return load_balancing_loss_func(logits, logits[0].shape[-1], config.num_experts_per_tok, attention_mask)


def serve_trl(model: Any, temperature: float) -> None:
    """Call this after TRL has put its own forward on the model."""
    if isinstance(head := probed_head(model), WholeHead):
        ForTrl(model, head, temperature)
    elif any(isinstance(module, WholeHead) for module in model.modules()):
        warnings.warn(
            f"TRL will gather the head's weight on every rank, since {type(model).__name__} {head}.", stacklevel=3
        )
