"""A small language model, written once for every grid. It learns to count in steps of three.

torchrun --nproc-per-node 2 examples/transformer.py
torchrun --nproc-per-node 8 examples/transformer.py --grid 2.5d --depth 2
"""

from __future__ import annotations

import common
import torch
from torch import Tensor, nn

import fusedtp as tp

VOCABULARY, LENGTH, WIDTH, HEAD_DIM = 101, 16, 64, 8


class LanguageModel(nn.Module):
    def __init__(self, grid: tp.Grid | None) -> None:
        super().__init__()
        self.tokens = tp.VocabEmbedding(VOCABULARY, WIDTH, grid=grid) if grid else nn.Embedding(VOCABULARY, WIDTH)
        self.positions = tp.Embedding(LENGTH, WIDTH, grid=grid) if grid else nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*[common.Block(WIDTH, HEAD_DIM, True, grid) for _ in range(2)])
        self.norm = tp.RMSNorm(WIDTH, grid=grid) if grid else nn.RMSNorm(WIDTH)
        self.head = tp.VocabClassifier(WIDTH, VOCABULARY, grid=grid) if grid else nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.tokens.weight
        self.loss = tp.CrossEntropyLoss(grid=grid) if grid else _dense_loss

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device)[None])
        return self.loss(self.head(self.norm(self.blocks(x)) / WIDTH**0.5), targets)


def _dense_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def batch() -> tuple[Tensor, Tensor]:
    ids = (torch.randint(VOCABULARY, (8, 1)) + 3 * torch.arange(LENGTH + 1)) % VOCABULARY
    return ids[:, :-1], ids[:, 1:]


if __name__ == "__main__":
    common.main(__doc__, LanguageModel, batch)
