"""A small model to save and load, and the means to inspect and damage the folders that hold it."""

import torch
import torch.distributed as dist
from torch import nn

import fusedtp as tp

from support import DEVICE, FIXTURES_FOLDER, from_all

FIXTURES = {number: FIXTURES_FOLDER / f"checkpoint-format-{number}" for number in (1, 2)}


def adamw(model, lr=1e-2):
    return torch.optim.AdamW(model.parameters(), lr, eps=1e-4)


def small(grid=None, width=3):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(width, 5), nn.Linear(5, 3), nn.LayerNorm(3)).to(DEVICE)
    return (
        tp.parallelize(model, grid, {"0": tp.plan.Column(), "1": tp.plan.Row(), "2": tp.plan.Norm()}) if grid else model
    )


def on_first_rank(action):
    dist.barrier()
    return from_all(action() if dist.get_rank() == 0 else None)[0]


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def flip(file, bit):
    with file.open("r+b") as stream:
        stream.seek(bit // 8)
        (byte,) = stream.read(1)
        stream.seek(bit // 8)
        stream.write(bytes([byte ^ 1 << bit % 8]))


def state_of(dense):
    return {key: value.cpu() for key, value in dense.state_dict().items()}
