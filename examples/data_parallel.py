"""Tensor parallelism inside data parallelism, with a checkpoint that a later run resumes on any mesh.

torchrun --nproc-per-node 4 examples/data_parallel.py --tp 2 --checkpoint run
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import fully_shard

import fusedtp as tp


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tp", type=int, default=2, help="ranks in each grid")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--checkpoint", type=Path)
    options = parser.parse_args()

    grid = tp.Grid("1d", ranks=options.tp)
    torch.manual_seed(0)  # fully_shard expects all its ranks to start from the same weights
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 16, "num_hidden_layers": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=256, **sizes))
    tp.parallelize(model, grid, fused_loss=True)
    if grid.data_mesh is not None:
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=grid.data_mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    if options.checkpoint and options.checkpoint.exists():
        tp.load(options.checkpoint, model, optimizer)

    data = torch.Generator().manual_seed(grid.index)  # the ranks of a grid share their batches
    for step in range(options.steps):
        ids = ((torch.randint(256, (4, 1), generator=data) + torch.arange(64)) % 256).to(grid.device)
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step + 1}  loss {loss.item():.4f}", flush=True)
    if options.checkpoint:
        tp.save(options.checkpoint, model, optimizer)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
