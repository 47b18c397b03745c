"""The manual's programs run, its commands parse, its links resolve, and the README repeats its figures rightly.

A code block marked `python` is run. One marked `py` needs GPUs, many ranks or another library, and is only parsed.
"""

import ast
import contextlib
import re
import shlex
from unittest import mock

import pytest
import torch
from torch import nn

import fusedtp as tp
from fusedtp.tools import make_parser

from support import ROOT, from_all, on_grids, on_ranks, same
from support.manual import DOCS, blocks, run

README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
RUN_ELSEWHERE = ("own-model.md", "trainer.md", "large-models.md")  # below, and in tests/hf/


@on_ranks(2)
def test_python_examples(group, tmp_path):
    from support import models

    folder = from_all(tmp_path)[0]
    pretrained = models.tiny("llama")
    if group.rank() == 0:
        pretrained.save_pretrained(folder / "tiny")
        pretrained.save_pretrained(folder / "HuggingFaceTB/SmolLM2-135M-Instruct")  # the name in the README
    torch.distributed.barrier()
    auto = models.transformers.AutoModelForCausalLM
    # The names that a page may use without defining them.
    given = {"torch": torch, "tp": tp, "AutoModelForCausalLM": auto, "name": "tiny", "config": pretrained.config}
    given["folder_with_safetensors"] = folder / "tiny"
    pages = [page for page in PAGES if blocks(page, "python") and page.name not in RUN_ELSEWHERE]
    assert len(pages) >= 5
    with contextlib.chdir(folder):
        for page in pages:
            run(page, {} if page == README else dict(given))
    torch.distributed.barrier()
    same(auto.from_pretrained(folder / "export").lm_head.weight.double(), pretrained.lm_head.weight, 1e-6)


@on_grids("1d-2", "2d-4")
def test_the_ported_gpt(grid):
    """The program asserts that it equals the dense model. Only a grid that splits the batch needs its `per_sample`."""
    page = DOCS / "own-model.md"
    assert "assert tp.compare_with_dense(" in "".join(blocks(page, "python"))
    with mock.patch.object(tp, "Grid", lambda scheme: grid):
        names = run(page, {})
    assert names["model"].layers[0].attention.heads == 2
    assert names["loss"].isfinite()


@on_grids("1d-2")
def test_the_printed_plan(grid):
    from support.models import transformers

    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_key_value_heads": 8}
    with torch.device("meta"):
        llama_8b = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=128256, **sizes))
    assert blocks(DOCS / "models.md", "text") == [f"{tp.derive_plan(llama_8b, grid)}\n"]


def test_the_other_examples_parse():
    for page in PAGES:
        for source in blocks(page, "py"):
            ast.parse(source, page.name)


def test_commands_parse():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line.partition("-m fusedtp ")[2], comments=True) for line in lines if "-m fusedtp " in line]
    assert {command[0] for command in commands} == {"check", "tune", "plan", "bench", "build"}
    for command in commands:
        make_parser().parse_args(command)


def anchors(page):
    """The link targets that GitHub makes of the page's headings."""
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.M)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_make_targets_exist(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
    for target in re.findall(r"`make ([\w-]+)", page.read_text()):
        assert f"\n{target}:" in (ROOT / "Makefile").read_text()


def test_the_readme_lists_every_page_and_takes_its_figures_from_them():
    readme = README.read_text()
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in readme] == []
    decimal = r"\d+\.\d+(?![\dD])"  # but not the scheme 2.5D
    speed = readme.partition("## Speed")[2].partition("## Commands")[0]
    assert set(re.findall(decimal, speed)) <= set(re.findall(decimal, (DOCS / "benchmarks.md").read_text()))
    served = re.search(r"\| Served \| (\d+) \|", (DOCS / "families.md").read_text())[1]
    assert f"[{served} families" in readme


@on_grids("1d-2", "2d-4")
def test_the_ways_round_torchs_limits(grid):
    from support import networks

    names = run(DOCS / "limits.md", {})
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
