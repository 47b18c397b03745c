"""A transformer block, and a loop that trains a parallel model and its dense copy, for transformer.py and vit.py."""

from __future__ import annotations

import argparse
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

import fusedtp as tp

TOLERANCE = 1e-4
Batch = Callable[[], tuple[Tensor, Tensor]]


class Block(nn.Module):
    """A transformer block that works on every kind of grid. With `grid=None` it is made of torch's dense layers."""

    def __init__(self, width: int, head_dim: int, causal: bool, grid: tp.Grid | None) -> None:
        super().__init__()
        self.head_dim, self.causal = head_dim, causal
        layers: list[nn.Module]
        if grid:
            layers = [tp.LayerNorm(width, grid=grid), tp.LayerNorm(width, grid=grid)]
            layers += [tp.ColumnLinear(width, 3 * width, grid=grid, sections=3, head_dim=head_dim)]
            layers += [tp.RowLinear(width, width, grid=grid, head_dim=head_dim)]
            layers += [tp.ColumnLinear(width, 4 * width, grid=grid), tp.RowLinear(4 * width, width, grid=grid)]
        else:
            layers = [nn.LayerNorm(width), nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)]
            layers += [nn.Linear(width, 4 * width), nn.Linear(4 * width, width)]
        self.first_norm, self.second_norm, self.qkv, self.out, self.up, self.down = layers

    def forward(self, x: Tensor) -> Tensor:
        # After a column linear, a rank has whole sequences of whole heads, so attention needs no communication.
        q, k, v = self.qkv(self.first_norm(x)).unflatten(-1, (3, -1, self.head_dim)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=self.causal).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.second_norm(x))))


def train(build: Callable[[tp.Grid | None], nn.Module], batch: Batch, grid: tp.Grid, steps: int) -> None:
    torch.manual_seed(0)
    model, dense = build(grid), build(None).to(grid.device)
    dense.load_state_dict(tp.full_state_dict(model))
    optimizers = [torch.optim.AdamW(m.parameters(), 1e-3) for m in (model, dense)]
    for step in range(1, steps + 1):
        inputs = [tensor.to(grid.device) for tensor in batch()]  # the shared seed gives every rank the same batch
        losses = [m(*inputs) for m in (model, dense)]
        for loss, optimizer in zip(losses, optimizers, strict=True):
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step:3}  loss {losses[0].item():.6f}  dense {losses[1].item():.6f}", flush=True)
        torch.testing.assert_close(*losses, rtol=TOLERANCE, atol=0)
    if dist.get_rank() == 0:
        print(f"The losses on {grid} match the dense model's.")


def main(description: str | None, build: Callable[[tp.Grid | None], nn.Module], batch: Batch) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--grid", default="1d", choices=("1d", "2d", "2.5d", "3d"))
    parser.add_argument("--depth", type=int, default=1, help="for --grid 2.5d")
    parser.add_argument("--shape", type=int, nargs=3, metavar=("X", "Y", "Z"), help="for --grid 3d")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    grid = tp.Grid(options.grid, depth=options.depth, shape=options.shape)  # joins the ranks that torchrun started
    train(build, batch, grid, options.steps)
    dist.barrier()
    dist.destroy_process_group()
