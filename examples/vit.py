"""A small vision transformer, written once for every grid. It learns which colour of a noisy image is brightest.

torchrun --nproc-per-node 4 examples/vit.py --grid 2d
torchrun --nproc-per-node 8 examples/vit.py --grid 3d
"""

from __future__ import annotations

import common
import torch
from torch import Tensor, nn

import fusedtp as tp

SIZE, PATCH, WIDTH, HEAD_DIM = (16, 24), 8, 64, 8


class DensePatches(nn.Conv2d):
    def __init__(self) -> None:
        super().__init__(3, WIDTH, PATCH, PATCH)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.pos_embed = nn.Parameter(torch.zeros(1, 1 + SIZE[0] * SIZE[1] // PATCH**2, WIDTH))

    def forward(self, images: Tensor) -> Tensor:
        patches = super().forward(images).flatten(2).transpose(1, 2)
        return torch.cat([self.cls_token.expand(len(images), 1, WIDTH), patches], 1) + self.pos_embed


class VisionTransformer(nn.Module):
    def __init__(self, grid: tp.Grid | None) -> None:
        super().__init__()
        self.patches = tp.PatchEmbedding(SIZE, PATCH, 3, WIDTH, grid=grid) if grid else DensePatches()
        self.blocks = nn.Sequential(*[common.Block(WIDTH, HEAD_DIM, False, grid) for _ in range(2)])
        self.norm = tp.LayerNorm(WIDTH, grid=grid) if grid else nn.LayerNorm(WIDTH)
        self.head = tp.Classifier(WIDTH, 3, grid=grid) if grid else nn.Linear(WIDTH, 3)

    def forward(self, images: Tensor, labels: Tensor) -> Tensor:
        # The sequence may be sharded until the head, which returns full logits. So the class token is picked last.
        logits = self.head(self.norm(self.blocks(self.patches(images))))[:, 0]
        return nn.functional.cross_entropy(logits, labels)


def batch() -> tuple[Tensor, Tensor]:
    colours = torch.rand(8, 3)
    return colours[..., None, None] + 0.3 * torch.randn(8, 3, *SIZE), colours.argmax(1)


if __name__ == "__main__":
    common.main(__doc__, VisionTransformer, batch)
