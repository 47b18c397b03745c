"""The options and the model that sft.py, dpo.py and grpo.py share, and the tiny data set of the first two."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

import datasets
import peft
import torch
import torch.distributed as dist
import transformers

import fusedtp as tp

# A question, the right answer and a wrong one.
QUESTIONS = [
    ("How many ranks does a 2 by 2 grid have?", "It has four ranks.", "It has two ranks."),
    ("Which batch does each rank of a grid get?", "They all get the same batch.", "Each gets its own batch."),
    ("What does a column linear split?", "It splits the output features.", "It splits the input features."),
    ("What does a row linear split?", "It splits the input features.", "It splits the output features."),
    ("When is the optimizer made?", "After the model is parallelized.", "Before the model is loaded."),
    ("Which ranks save the model?", "Every rank takes part.", "Only the last rank does."),
    ("What hides the communication?", "The matmuls hide it.", "Nothing hides it."),
    ("What does an all-gather return?", "The shards of all ranks, joined.", "The sum of all shards."),
]


def dataset(tokenizer: Any, right: str, wrong: str | None = None) -> Any:
    """The questions as chats if the model has a chat template, else as text. `right` and `wrong` name the columns."""

    def turn(role: str, text: str) -> Any:
        if tokenizer.chat_template:
            return [{"role": role, "content": text}]
        return f"Question: {text}\nAnswer:" if role == "user" else f" {text}"

    columns = {"prompt": [turn("user", row[0]) for row in QUESTIONS]}
    for index, name in enumerate([right, wrong] if wrong else [right], 1):
        columns[name] = [turn("assistant", row[index]) for row in QUESTIONS]
    return datasets.Dataset.from_dict(columns)


def load(options: argparse.Namespace) -> tuple[tp.Grid, Any, Any]:
    """Returns the grid, the parallelized model, with LoRA adapters if --lora asks for them, and its tokenizer."""
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    torch.manual_seed(0)
    grid = tp.Grid(options.grid, ranks=options.ranks, depth=options.depth)
    lora = peft.LoraConfig(r=options.lora, target_modules="all-linear", task_type="CAUSAL_LM") if options.lora else None
    model = tp.from_pretrained(options.model, grid, peft_config=lora, dtype=torch.float32)
    return grid, model, transformers.AutoTokenizer.from_pretrained(options.model)


def arguments(options: argparse.Namespace, grid: tp.Grid) -> dict[str, Any]:
    return {
        "output_dir": options.output or ".",
        "use_cpu": grid.device.type == "cpu",
        "per_device_train_batch_size": options.batch,  # all ranks of the grid work on this one batch
        "max_steps": options.steps,
        "learning_rate": options.lr,
        "bf16": options.dtype == "bfloat16",
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": grid.device.type == "cuda",
    }


def main(description: str | None, train: Callable[[argparse.Namespace], Any], **defaults: Any) -> None:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--output", help="a folder for the trained model (default: it is not saved)")
    parser.add_argument("--grid", default="1d", choices=("1d", "2d", "2.5d", "3d"))
    parser.add_argument("--ranks", type=int, help="of one grid (default: all). A larger job has several grids")
    parser.add_argument("--depth", type=int, default=1, help="for --grid 2.5d")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--lora", type=int, default=0, metavar="RANK", help="train only LoRA adapters of this rank")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"), help="bfloat16 uses autocast")
    parser.set_defaults(**defaults)
    options = parser.parse_args()
    if min(options.steps, options.batch, options.lora + 1) < 1:
        parser.error("expected --steps and --batch of 1 or more, and --lora of 0 or more")
    train(options)
    dist.barrier()
    dist.destroy_process_group()
