"""`parallelize(model, grid, example=batch)`, on models that are written in the ways that people write them."""

import copy
import dataclasses
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor

import fusedtp as tp

from support import DEVICE, combinations, from_all, on_grids, raises_everywhere, randn, same, same_gradients, soak
from support.families import flops_of

WIDTH, HEADS, WORDS = 24, 6, 31


class WidthFromInput(nn.Module):
    """Takes the width from its input, and the number of heads from an attribute."""

    def __init__(self):
        super().__init__()
        self.n_head, self.n_embd = HEADS, WIDTH
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        batch, length, width = x.shape
        parts = self.qkv(x).split(self.n_embd, 2)
        q, k, v = (each.view(batch, length, self.n_head, width // self.n_head).transpose(1, 2) for each in parts)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(y.transpose(1, 2).reshape(batch, length, width))


class ThreeArguments(nn.Module):
    def __init__(self):
        super().__init__()
        self.h = HEADS
        self.linears = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, query, key, value):
        q, k, v = (f(x).unflatten(-1, (self.h, -1)).transpose(1, 2) for f, x in zip(self.linears, (query, key, value)))
        return self.linears[3](F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, attention, extra=None):
        super().__init__()
        self.norm, self.attention, self.extra = nn.LayerNorm(WIDTH), attention, extra or nn.Identity()
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 50), nn.GELU(), nn.Linear(50, WIDTH))

    def forward(self, x):
        y = self.norm(x)
        if isinstance(self.attention, nn.MultiheadAttention):
            x = x + self.attention(y, y, y, need_weights=False)[0]
        else:
            x = x + (self.attention(y, y, y) if isinstance(self.attention, ThreeArguments) else self.attention(y))
        return self.extra(x + self.mlp(x))


class Gpt(nn.Module):
    def __init__(self, attention=WidthFromInput, extra=lambda: None):
        super().__init__()
        layers = nn.ModuleList(Layer(attention(), extra()) for _ in range(3))
        parts = {"words": nn.Embedding(WORDS, WIDTH), "places": nn.Embedding(16, WIDTH), "layers": layers}
        self.body = nn.ModuleDict(parts | {"norm": nn.LayerNorm(WIDTH)})
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.body.words.weight

    def forward(self, ids, shift=None, pooled=False):
        x = self.body.words(ids) + self.body.places(torch.arange(ids.shape[1], device=ids.device))
        for layer in self.body.layers:
            x = layer(x if shift is None else x + shift[:, None])
            x = x - x.mean(1, keepdim=True) if pooled else x
        return self.logits(self.body.norm(x))

    def logits(self, x):
        return self.head(x)


class TableAsHead(Gpt):
    def logits(self, x):
        return F.linear(x, self.body.words.weight)


class ReturnsEarly(Gpt):
    def forward(self, ids, depth):
        x = self.body.words(ids)
        for index, layer in enumerate(self.body.layers):
            if index == depth:
                return x.mean(1)
            x = layer(x)
        return self.head(self.body.norm(x))


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    penalty: torch.Tensor


class ReturnsADataclass(Gpt):
    def forward(self, ids):
        x, penalty = self.body.words(ids), 0
        for layer in self.body.layers:
            penalty = penalty + (x := layer(x)).square().mean()
        return Output(self.head(x), penalty)


class Stack(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.layers = nn.ModuleList(Layer(WidthFromInput()) for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class DropPath(nn.Module):
    def forward(self, x):
        return x * x.new_empty(len(x), 1, 1).bernoulli_(0.5) if self.training else x


class KeepsALoss(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.losses = {}

    def forward(self, x):
        if self.training:
            self.losses["balance"] = super().forward(x).softmax(-1).mean((0, 1)).square().sum()
        return F.dropout(x, 1e-30, self.training)


class MixesInEvaluation(nn.Linear):
    def forward(self, x):
        return super().forward(x if self.training else x.cumsum(1))


def sequential():
    layers = [Layer(WidthFromInput()) for _ in range(2)]
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), *layers, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS))


MODELS = {
    "width from input": Gpt,
    "three arguments": lambda: Gpt(ThreeArguments),
    "sequential": sequential,
    "nested sequential": lambda: nn.Sequential(nn.Embedding(WORDS, WIDTH), sequential()[1:3], nn.Linear(WIDTH, WORDS)),
    "one layer": lambda: nn.Sequential(nn.Embedding(WORDS, WIDTH), Stack(1), nn.Linear(WIDTH, WORDS)),
    "table as head": TableAsHead,
}


def ids(size=2, length=8):
    return torch.randint(WORDS, (size, length)).to(DEVICE)


def twins(dense, grid, example, warning=None):
    dense = dense.to(DEVICE, torch.float64)
    with pytest.warns(UserWarning, match=warning) if warning else warnings.catch_warnings(action="error"):
        return tp.parallelize(copy.deepcopy(dense), grid, example=example), dense


def same_step(model, dense, *args, loss=lambda model, output: output.square().mean(), tolerance=1e-9, **kwargs):
    losses = [loss(each, each(*args, **kwargs)) for each in (model, dense)]
    same(*losses, tolerance)
    torch.autograd.backward(losses)
    same_gradients(model, dense, tolerance)


def share(model, dense, step):
    return max(from_all(flops_of(lambda: step(model).backward()) / flops_of(lambda: step(dense).backward())))


@combinations(grid=["1d-2", "1d-4", "1d-2-whole"], kind=list(MODELS), in_soak=[("1d-4", "nested sequential")])
def test_a_gpt_of_one_s_own(grid, kind):
    model, dense = twins(MODELS[kind](), grid, ids())
    for batch in (ids(), ids(3, 7), ids(1, 1)):
        same_step(model, dense, batch)
    linears = [m for name, m in model.named_modules() if "attention." in name or ".mlp." in name]
    assert not any(type(module) is nn.Linear for module in linears)
    if DEVICE == "cpu" and dist.get_world_size() == 2:
        assert share(model, dense, lambda each: each(ids()).sum()) <= 0.65


@on_grids("2d-4", soak("3d-1x2x2"))
def test_on_a_grid_that_splits_the_features(grid):
    model, dense = twins(Gpt(), grid, ids())
    same_step(model, dense, ids(3, 7))
    raises_everywhere(ValueError, "several samples that differ", lambda: twins(Gpt(), grid, ids(1)))


@on_grids("1d-2")
def test_the_plan_can_be_printed_and_given_back(grid):
    dense = Gpt().to(DEVICE, torch.float64)
    example = ids()
    with torch.device("meta"):
        empty = Gpt()
    plan = tp.derive_plan(empty, grid, example)
    assert "split (sequence parallelism)" in str(plan) and "'head': Head()" in str(plan)
    same_step(tp.parallelize(copy.deepcopy(dense), grid, plan, example=example), dense, ids())


@on_grids("1d-2")
def test_torch_s_own_attention_runs_whole(grid):
    attention = lambda: nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)  # noqa: E731
    same_step(*twins(Gpt(attention), grid, ids(), "run whole on every rank: body.layers.*.attention"), ids(3, 7))


@on_grids("1d-2")
def test_code_that_mixes_tokens_between_the_layers_keeps_them_whole(grid):
    model, dense = twins(Gpt(), grid, {"ids": ids(), "pooled": True}, "without sequence parallelism")
    same_step(model, dense, ids(3, 7), pooled=True)


@on_grids("1d-2")
def test_an_input_that_meets_the_split_tokens_gets_its_whole_gradient(grid):
    shift = randn(2, WIDTH)
    model, dense = twins(Gpt(), grid, (ids(), shift), "without sequence parallelism")
    batch, shifts = ids(), [shift.clone().requires_grad_() for _ in range(2)]
    for each, own in zip((model, dense), shifts):
        each(batch, own).square().mean().backward()
    same(shifts[0].grad, shifts[1].grad)


@on_grids("1d-2")
def test_a_loss_that_a_module_keeps_covers_all_tokens(grid):
    model, dense = twins(Gpt(extra=lambda: KeepsALoss(WIDTH, 4)), grid, ids(), "body.layers.*.extra")
    same_step(
        model,
        dense,
        ids(3, 7),
        loss=lambda m, y: y.square().mean() + sum(a.extra.losses["balance"] for a in m.body.layers),
    )


@on_grids("1d-2")
def test_code_that_runs_only_in_evaluation_is_tried(grid):
    model, dense = twins(Gpt(extra=lambda: MixesInEvaluation(WIDTH, WIDTH)), grid, ids(), "body.layers.*.extra")
    same_step(model.eval(), dense.eval(), ids(3, 7))


@on_grids("1d-2")
def test_the_fields_of_a_dataclass_are_whole(grid):
    model, dense = twins(ReturnsADataclass(), grid, ids(), "without sequence parallelism")
    same_step(model, dense, ids(3, 7), loss=lambda _, output: output.logits.mean() + output.penalty)


@on_grids("1d-2")
def test_drop_path_drops_whole_samples(grid):
    model = twins(Gpt(extra=DropPath), grid, ids(), "without sequence parallelism")[0]
    assert len(set(from_all(model(ids(8)).sum().item()))) == 1


@on_grids("1d-2")
def test_a_call_unlike_the_example_is_refused(grid):
    model, batch = twins(Gpt(), grid, ids())[0], ids()
    raises_everywhere(ValueError, "expected shift to be None or False", lambda: model(batch, randn(2, WIDTH)))
    raises_everywhere(ValueError, "expected pooled to be None or False", lambda: model(batch, pooled=True))
    model = twins(ReturnsEarly(), grid, (ids(), 9))[0]
    raises_everywhere(ValueError, "returned before the activations were gathered", lambda: model(batch, 1))
    assert model(batch, 9).shape == (2, 8, WORDS)


@on_grids("1d-2")
def test_a_bad_example_is_refused(grid):
    model = sequential().to(DEVICE)
    for example, kind, message in [
        (None, ValueError, "expected example= or plan= for Sequential"),
        (ids() * 0, ValueError, "several tokens that differ"),
        (ids(2, 1), ValueError, "several tokens that differ"),
        ({"tokens": ids()}, TypeError, "arguments of the model's forward"),
        ("text", TypeError, "tensors with values"),
        (randn(2, 8), ValueError, "a trial of the model's code raised"),
    ]:
        raises_everywhere(kind, message, lambda: tp.parallelize(model, grid, example=example))
    assert not any(isinstance(parameter, DTensor) for parameter in model.parameters())


def diffusion_transformer(name):
    diffusers = pytest.importorskip("diffusers")
    sizes = {"num_attention_heads": 4, "attention_head_dim": 16, "in_channels": 4, "num_layers": 2, "sample_size": 16}
    if name == "dit":
        return diffusers.DiTTransformer2DModel(**sizes, num_embeds_ada_norm=10).eval()
    sizes |= {"cross_attention_dim": 64, "caption_channels": 12, "use_additional_conditions": False}
    return diffusers.PixArtTransformer2DModel(**sizes).eval()


def noised(name, size, side):
    inputs = {"hidden_states": randn(size, 4, side, side), "timestep": torch.randint(1000, (size,)).to(DEVICE)}
    if name == "dit":
        return inputs | {"class_labels": torch.randint(10, (size,)).to(DEVICE)}
    mask = (torch.arange(5) < torch.randint(2, 6, (size, 1))).to(DEVICE, torch.float64)
    return inputs | {"encoder_hidden_states": randn(size, 5, 12), "encoder_attention_mask": mask}


@combinations(grid=["1d-2", "1d-3"], name=["dit", "pixart"], in_soak=[("1d-3", "dit")])
def test_a_diffusion_transformer(grid, name):
    model, dense = twins(diffusion_transformer(name), grid, noised(name, 2, 8), "without sequence parallelism")
    for inputs in (noised(name, 2, 16), noised(name, 3, 6)):
        same_step(model, dense, **inputs, loss=lambda _, output: output.sample.square().mean())
    if DEVICE == "cpu" and dist.get_world_size() == 2:
        print(name, found := share(model, dense, lambda each: each(**noised(name, 2, 16)).sample.sum()))
        assert found <= 0.65
