"""`compare_with_dense`."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fusedtp as tp
from fusedtp.plan import Column, Copied, Gather, Row, Split

from support import from_all, on_grids, raises_everywhere, randn
from support.families import small, tokens, twin

PLAN = {"up": [Split(), Column()], "down": [Row(), Gather()]}


class Net(nn.Module):
    def __init__(self, act=nn.GELU):
        super().__init__()
        self.first, self.up, self.act, self.down = nn.Linear(8, 8), nn.Linear(8, 12), act(), nn.Linear(12, 8)

    def forward(self, x):
        return self.down(self.act(self.up(self.first(x)))).tanh()


@on_grids("1d-2", "2d-4")
def test_a_right_plan_passes_and_the_model_is_left_alone(grid):
    x = randn(4, 6, 8, dtype=torch.bfloat16)
    torch.manual_seed(dist.get_rank())
    model = Net().bfloat16()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    report = tp.compare_with_dense(model, grid, x, PLAN)
    assert report.ok and report.first_difference is None and str(report).splitlines()[-1].startswith("PASS")
    assert list(report.outputs) == ["output"] and list(report.gradients) == list(before)
    assert 0 < max(report.gradients.values()) < 1e-5 and from_all(report).count(report) == dist.get_world_size()
    assert model.training and all(p.grad is None and p.equal(before[name]) for name, p in model.named_parameters())
    assert tp.compare_with_dense(model, grid, (x,), PLAN | {"down": Row()}).ok  # the output stays split


@on_grids("1d-2")
def test_a_wrong_value_is_traced_to_its_module(grid):
    report = tp.compare_with_dense(Net(lambda: nn.Softmax(-1)), grid, {"x": randn(4, 6, 8).float()}, PLAN)
    assert not report.ok and report.outputs["output"] > 0.01 and report.first_difference == "down"
    assert str(report).endswith("FAIL: the first module that differs is down.")
    model = nn.Sequential(nn.Linear(8, 8), nn.Softmax(1), nn.Linear(8, 8))
    assert (
        tp.compare_with_dense(model, grid, randn(4, 6, 8).float(), {"0": Split(), "2": Gather()}).first_difference
        == "1"
    )


@on_grids("1d-2")
def test_a_wrong_gradient_is_traced_to_its_module(grid):
    report = tp.compare_with_dense(Net(), grid, randn(4, 6, 8).float(), PLAN | {"first": Copied("outer")})
    assert report.outputs["output"] < 1e-5 and report.gradients["first.weight"] == pytest.approx(1)
    assert not report.ok and report.first_difference == "first"


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("tokens", torch.zeros(()))

    def forward(self, x):
        self.tokens += x.shape[1] * self.training
        return x


def between_split_and_gather(grid, module):
    model = nn.Sequential(nn.Linear(8, 8), module, nn.Linear(8, 8)).eval()
    return tp.compare_with_dense(model, grid, randn(4, 6, 8).float(), {"0": Split(), "2": Gather()})


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean((0, 1)) if self.training else x


@on_grids("1d-2")
def test_it_runs_in_training_mode(grid):
    report = between_split_and_gather(grid, Centred())
    assert not report.ok and report.first_difference == "1"
    report = between_split_and_gather(grid, Counting())
    assert report.outputs["output"] < 1e-5 and report.buffers == {"1.tokens": pytest.approx(0.5)}
    assert not report.ok and report.first_difference == "1" and "buffer 1.tokens" in str(report)


@on_grids("1d-2")
def test_modules_that_draw_are_left_in_evaluation_mode(grid):
    rates = {"embedding_dropout": 0.2, "attention_dropout": 0.2, "residual_dropout": 0.2}
    assert tp.compare_with_dense(small("starcoder2", **rates), grid, tokens(2, 7)).ok
    model = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(), Net(nn.Dropout))
    report = tp.compare_with_dense(model, grid, randn(4, 6, 8).float(), {f"2.{key}": PLAN[key] for key in PLAN})
    assert report.ok and set(report.buffers) == {"0.running_mean", "0.running_var", "0.num_batches_tracked"}


@on_grids("1d-2")
def test_the_gradients_of_inputs_are_compared(grid):
    report = tp.compare_with_dense(Net(), grid, {"x": randn(4, 6, 8, dtype=torch.float32, grad=True)}, PLAN)
    assert report.ok and "input.x" in report.gradients


@on_grids("1d-2")
def test_a_derived_plan(grid):
    model = small("mixtral")
    report = tp.compare_with_dense(model, grid, tokens(2, 7) | {"output_router_logits": True})
    assert report.ok and {"output.loss", "output.logits", "output.router_logits.1"} <= set(report.outputs)
    model = twin(model, grid)
    raises_everywhere(ValueError, "expected a dense model", lambda: tp.compare_with_dense(model, grid, tokens()))
