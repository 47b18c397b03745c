"""Fine-tunes a Transformers language model on a text file, and prints its losses beside the dense model's.

torchrun --nproc-per-node 2 examples/finetune.py --text my.txt --model HuggingFaceTB/SmolLM2-135M-Instruct
torchrun --nproc-per-node 2 examples/finetune.py --model tiny  # downloads nothing
torchrun --nproc-per-node 8 examples/finetune.py --no-dense
"""

from __future__ import annotations

import argparse
import copy
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor

import fusedtp as tp

# The relative difference allowed in the loss and the gradient norm. The ranks sum in another order than dense does.
TOLERANCES = {"float32": 1e-3, "bfloat16": 5e-2}


def load(name: str, text: str) -> tuple[Any, Tensor]:
    if name == "tiny":
        sizes = {"hidden_size": 192, "intermediate_size": 384, "num_attention_heads": 12, "num_key_value_heads": 6}
        config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes)
        return transformers.LlamaForCausalLM(config), torch.tensor(list(text.encode()))
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)


def step(model: Any, optimizer: torch.optim.Optimizer, ids: Tensor, dtype: str) -> tuple[float, float]:
    with torch.autocast(ids.device.type, torch.bfloat16, enabled=dtype == "bfloat16"):
        loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return loss.item(), norm.item()


def train(options: argparse.Namespace, text: str) -> bool:
    """Returns False on rank 0 if the losses or the gradient norms differ from the dense model's."""
    grid = tp.Grid(options.grid, depth=options.depth)  # joins the ranks that torchrun started
    first = dist.get_rank() == 0
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    model, tokens = load(options.model, text)
    size = options.batch * options.length
    if len(tokens) < size:
        raise SystemExit(f"expected a text of {size} tokens or more, got {len(tokens)}. Lower --batch or --length.")
    batches = tokens[: len(tokens) // size * size].view(-1, options.batch, options.length).to(grid.device)

    model.eval()  # no dropout, so that the two runs can be compared
    dense = copy.deepcopy(model).to(grid.device) if first and options.dense else None
    tp.parallelize(model, grid, fused_loss=True)
    optimizer = torch.optim.AdamW(model.parameters(), options.lr)
    dense_optimizer = torch.optim.AdamW(dense.parameters(), options.lr) if dense else None

    if first:
        print(f"{options.model} on {grid}, {grid.device.type}")
        print(
            f"{'step':>7}{'seconds':>9}{'loss':>11}{'grad norm':>11}"
            + f"{'dense loss':>12}{'dense norm':>12}" * options.dense
        )
    worst, tolerance = 0.0, TOLERANCES[options.dtype]
    for index in range(options.steps):
        ids, start = batches[index % len(batches)], time.perf_counter()
        ours = step(model, optimizer, ids, options.dtype)
        line = f"{f'{index + 1}/{options.steps}':>7}{time.perf_counter() - start:9.2f}{ours[0]:11.6f}{ours[1]:11.6f}"
        if dense_optimizer:
            theirs = step(dense, dense_optimizer, ids, options.dtype)
            line += f"{theirs[0]:12.6f}{theirs[1]:12.6f}"
            worst = max(worst, (torch.tensor(ours) / torch.tensor(theirs) - 1).abs().nan_to_num(1).max().item())
        if first:
            print(line, flush=True)
        dist.barrier()
    if dense:
        print(
            f"{'They match' if worst <= tolerance else 'They DIFFER'}: the largest relative difference is {worst:.1e}."
        )
    return worst <= tolerance


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name, a folder, or 'tiny'")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's language reference)")
    parser.add_argument("--grid", default="1d", choices=("1d", "2d", "2.5d", "3d"))
    parser.add_argument("--depth", type=int, default=1, help="for --grid 2.5d")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=96)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--dtype", default="float32", choices=TOLERANCES, help="bfloat16 uses autocast")
    parser.add_argument("--dense", action=argparse.BooleanOptionalAction, default=True, help="train a dense copy too")
    options = parser.parse_args()
    if min(options.steps, options.batch, options.length - 1) < 1:
        parser.error("expected --steps and --batch of 1 or more, and --length of 2 or more")
    try:
        text = options.text.read_text("utf-8-sig") if options.text else topics["types"] + topics["execmodel"]
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"expected --text to be a readable UTF-8 file: {error}")
    matches = train(options, text)
    dist.destroy_process_group()
    if not matches:
        raise SystemExit(1)


if __name__ == "__main__":
    main()
