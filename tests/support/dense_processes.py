"""Runs a stock trainer of TRL in data-parallel processes on CPUs. torchrun starts it with a method and a folder."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

from support.models import transformers
from support.post_training import arguments_of
from support.trainers import history, trl_trainer

method, folder = sys.argv[1], Path(sys.argv[2])
model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
options = torch.load(folder / "options.pt") | {"use_cpu": True}
trainer = trl_trainer(method, model, folder / "dense", options, mixed=False, **arguments_of(method, folder))
trainer.train()
trainer.evaluate()
if dist.get_rank() == 0:
    torch.save((history(trainer), model.state_dict()), folder / "expected.pt")
dist.destroy_process_group()
