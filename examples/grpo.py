"""Builds a loss from each token's log-probability: group-relative policy gradients, with an entropy bonus.

The reward is the share of a sampled answer's tokens that are digits.

torchrun --nproc-per-node 2 examples/grpo.py --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

from __future__ import annotations

import argparse

import questions
import torch
import torch.distributed as dist

import fusedtp as tp

NEW_TOKENS, TEMPERATURE, ENTROPY_BONUS = 12, 1.2, 0.01


def train(options: argparse.Namespace) -> None:
    grid = tp.Grid(options.grid, depth=options.depth)
    model, tokenizer = questions.load(options)
    tp.parallelize(model, grid)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], options.lr)
    prompt = tokenizer("The answer is", return_tensors="pt").to(grid.device)
    sampling = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "num_return_sequences": 4 * options.batch}

    for step in range(options.steps):
        # Every rank samples the same answers.
        ids = model.generate(**prompt, **sampling, max_new_tokens=NEW_TOKENS, eos_token_id=[])
        answers = ids[:, -NEW_TOKENS:]
        digits = [[tokenizer.decode(token).strip().isdigit() for token in row] for row in answers.tolist()]
        rewards = torch.tensor(digits, device=grid.device).float().mean(1, keepdim=True)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)

        with torch.autocast(grid.device.type, torch.bfloat16, enabled=options.dtype == "bfloat16"):
            scores = tp.token_log_probs(
                model, ids[:, :-1], shift_labels=answers, logits_to_keep=NEW_TOKENS, temperature=TEMPERATURE
            )
        (-advantages * scores.log_probs - ENTROPY_BONUS * scores.entropy).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step + 1}  reward {rewards.mean():.3f}  entropy {scores.entropy.mean():.3f}", flush=True)
    if options.output:
        model.save_pretrained(options.output)  # every rank must call this


if __name__ == "__main__":
    questions.main(__doc__, train)
