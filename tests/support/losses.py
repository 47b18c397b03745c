"""The fused loss in plain torch, as a reference, and the options and targets to compare the two on."""

import torch
import torch.nn.functional as F

from support import DEVICE

OPTIONS = (
    {},
    {"reduction": "sum", "label_smoothing": 0.2, "chunk_tokens": 4},
    {"reduction": "none", "softcap": 1.5, "chunk_tokens": 7},
    {"logit_scale": 0.3, "softcap": 2.0, "label_smoothing": 0.1, "ignore_index": 2, "chunk_tokens": 1},
    {"reduction": "none", "logit_scale": -2.0, "label_smoothing": 1.0},
)


def dense_loss(x, weight, target, bias=None, *, softcap=None, logit_scale=1.0, chunk_tokens=None, **options):
    logits = F.linear(x, weight, bias) * logit_scale
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    loss = F.cross_entropy(logits.flatten(0, -2), target.flatten().long(), **options)
    return loss.view(target.shape) if loss.dim() else loss


def targets(shape, classes, ignore_index=-100):
    target = torch.randint(classes, shape)
    return target.masked_fill(torch.rand(shape) < 0.25, ignore_index).to(DEVICE)
