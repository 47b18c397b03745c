"""Runs TRL's own GRPOTrainer in data-parallel processes on CPUs. torchrun starts it with the folder of a job."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

from support.models import transformers
from support.trainers import history, noisy_reward, trl_trainer

folder = Path(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
options = torch.load(folder / "options.pt") | {"use_cpu": True}
trainer = trl_trainer("GRPO", model, folder / "dense", options, mixed=False, reward_funcs=noisy_reward)
trainer.train()
trainer.evaluate()
if dist.get_rank() == 0:
    torch.save((history(trainer), model.state_dict()), folder / "expected.pt")
dist.destroy_process_group()
