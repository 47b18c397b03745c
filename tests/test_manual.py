"""The manual's examples run, its commands parse, and its links lead somewhere."""

import contextlib
import re
import shlex
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import fusedtp as tp
from fusedtp.tools import make_parser

from support import DEVICE, from_all, on_grids, on_ranks, same

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


class OwnModel(nn.Module):
    """Has the names that the plan in converting.md uses."""

    def __init__(self):
        super().__init__()
        self.tokens, self.norm, self.head = nn.Embedding(9, 8), nn.LayerNorm(8), nn.Linear(8, 9)
        sizes = {"qkv": (8, 384), "out": (128, 8), "up": (8, 6), "down": (6, 8)}
        layers = {name: nn.Linear(*size) for name, size in sizes.items()}
        self.blocks = nn.ModuleList([nn.ModuleDict({"norm1": nn.LayerNorm(8), "norm2": nn.LayerNorm(8), **layers})])

    def forward(self, ids):
        x, block = self.tokens(ids), self.blocks[0]
        q, k, v = block.qkv(block.norm1(x)).chunk(3, -1)
        x = x + block.out(q * k * v)
        return self.head(self.norm(x + block.down(block.up(block.norm2(x)))))


@on_ranks(2)
def test_python_examples(group, tmp_path):
    from support import models

    folder = from_all(tmp_path)[0]
    pretrained = models.tiny("llama")
    if group.rank() == 0:
        pretrained.save_pretrained(folder / "tiny")
    torch.distributed.barrier()
    auto = models.transformers.AutoModelForCausalLM
    load, ran = auto.from_pretrained, 0
    # What the pages take for granted. As on a page, each example sees the names that earlier ones made.
    names = {"torch": torch, "tp": tp, "AutoModelForCausalLM": auto, "name": "any", "config": pretrained.config}
    names["folder_with_safetensors"] = folder / "tiny"
    with contextlib.chdir(folder), mock.patch.object(auto, "from_pretrained", lambda _: load(folder / "tiny")):
        for page in (page for page in PAGES if page.name != "trainer.md"):  # test_trainer.py runs that one
            for source in blocks(page, "python"):
                ids = torch.arange(8, device=DEVICE).view(2, 4)
                own = {"model": OwnModel().to(DEVICE), "batch": ids} if "plan = {" in source else {}
                expected = own and own["model"](ids)
                exec(compile(source, page.name, "exec"), names | own if own else names)
                if own:
                    same(own["model"](ids), expected, 1e-5)
                ran += 1
    torch.distributed.barrier()
    assert ran >= 5
    same(load(folder / "export").lm_head.weight.double(), pretrained.lm_head.weight, 1e-6)


def test_commands_parse():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line.partition("-m fusedtp ")[2], comments=True) for line in lines if "-m fusedtp " in line]
    assert {command[0] for command in commands} == {"check", "tune", "plan", "bench"}
    for command in commands:
        make_parser().parse_args(command)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_make_targets_exist(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        headings = re.findall(r"^#+ (.+)", target.read_text(), re.M)
        assert not anchor or anchor in [heading.lower().replace(" ", "-").replace("'", "") for heading in headings], (
            anchor
        )
    for target in re.findall(r"`make ([\w-]+)", page.read_text()):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()


@on_grids("1d-2", "2d-4")
def test_the_ways_round_torchs_limits(grid):
    from support import networks

    names = {"torch": torch}
    exec(blocks(ROOT / "docs" / "limits.md", "python")[0], names)
    dense = networks.Network(lambda m, o, x: m.head(o.gather(m.mlp(o.split(x)))), head=nn.Linear(8, 1))
    model = networks.converted(dense, grid, {"head": tp.plan.Head()})
    optimizers = names["Adafactor"](model.parameters()), torch.optim.Adafactor(dense.parameters())
    for _ in range(3):
        networks.compare(model, dense)
        expected = nn.utils.clip_grad_norm_(dense.parameters(), 0.1, torch.inf)
        same(names["clip_largest_gradient_"](model.parameters(), 0.1), expected)
        for each, optimizer in zip((model, dense), optimizers):
            optimizer.step()
            each.zero_grad()
