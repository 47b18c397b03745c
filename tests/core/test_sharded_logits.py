"""DTensor logits, whole logits in the sharded loss, and `F.linear` on a sharded weight."""

import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.experimental import implicit_replication
from torch.utils.checkpoint import checkpoint

import fusedtp as tp
from fusedtp._core.communicator import Communicator
from fusedtp.plan import Head

from support import (
    ALL_GRIDS,
    DEVICE,
    from_all,
    leaf,
    models,
    on_grids,
    raises_everywhere,
    randn,
    same,
    same_gradients,
    soak,
    trainers,
    whole,
)


def grids(*names):
    """Runs the test on ALL_GRIDS. CI takes the named ones, and leaves the others to `make soak`."""
    others = [soak(name) for name in ALL_GRIDS if name not in names]
    return pytest.mark.parametrize("grid", [*names, *others])


def heads(grid, classes=11, gather_logits="dtensor"):
    dense = nn.Sequential(nn.Linear(6, classes)).to(DEVICE, torch.float64)
    return tp.parallelize(copy.deepcopy(dense), grid, {"0": Head()}, gather_logits=gather_logits), dense


def written(x, y):
    x = x.clone()
    x /= 2
    x[..., 0] = -1.0
    x.masked_fill_((y > 1)[..., None], 0.5)
    total = x.sum()
    total += x.mean()
    return x, total


def masked(x):
    """The first rank's classes are all masked out."""
    return x.masked_fill(torch.arange(x.shape[-1], device=DEVICE) < x.shape[-1] - 2, -torch.inf)


def rows(x):
    return x.reshape(-1, x.shape[-1])


# Of logits and whole labels. These never hold whole logits, unless a rank has too few classes.
ON_SHARDS = {
    "argmax": lambda x, y: (x.argmax(-1), torch.argmax(x, dim=2, keepdim=True), x.argmax(-1) == y),
    "ties": lambda x, y: ((x * 0).argmax(-1), *x.clamp(max=0.1).max(-1)),
    "topk": lambda x, y: (*x.topk(2), x.topk(3, dim=-1, largest=False).indices),
    "max": lambda x, y: (*x.max(-1), torch.max(x, dim=-1, keepdim=True).values),
    "softmax": lambda x, y: (x.softmax(-1), F.log_softmax(x, dim=-1), x.logsumexp(-1), torch.logsumexp(x, 2, True)),
    "masked": lambda x, y: (masked(x).softmax(-1), masked(x).logsumexp(-1)),
    "sums": lambda x, y: (x.mean(), x.sum(), x.mean(-1), x.mean(0), x.sum((0, 2), keepdim=True), torch.mean(x, dim=1)),
    "slices": lambda x, y: (x[:, :-1], x[..., 1:, :], x[:, -1], x[-1], x[0, 1], x[1:], x[None], x[y > 0], x[:, None]),
    "views": lambda x, y: (x.view(-1, x.size(-1)), x[:, :-1].flatten(0, 1), x.unsqueeze(0), rows(x).view(x.shape)),
    "arithmetic": lambda x, y: (torch.tanh(x / 3) * 3, 1 - x, 2 / x.exp(), -x * x, y[..., None] * x, x - x[:1]),
    "casts": lambda x, y: (x.float().double(), x.to(torch.float32), x.contiguous(), x.detach()),
    "entropy": lambda x, y: -(x.softmax(-1) * x.log_softmax(-1)).sum(-1),
    "kl_div": lambda x, y: F.kl_div(x.log_softmax(-1), (x * x).softmax(-1), reduction="batchmean"),
    "gather": lambda x, y: (x.log_softmax(-1).gather(-1, y[..., None]), x.gather(2, x.argmax(-1, keepdim=True))),
    "cross_entropy": lambda x, y: (
        F.cross_entropy(rows(x[:, :-1]), y[:, 1:].flatten(), ignore_index=1),
        F.cross_entropy(rows(x), y.flatten(), reduction="none", label_smoothing=0.1),
        nn.CrossEntropyLoss(torch.arange(1.0, x.shape[-1] + 1).to(DEVICE, x.dtype))(rows(x), y.flatten()),
    ),
}
ON_WHOLE = {
    "other dimensions": lambda x, y: (x.argmax(), x.argmax(0), x.softmax(1), x.max(), x.amax(-1), x.topk(4).values),
    "classes": lambda x, y: (x[..., 1:3], x[..., -1], x[..., None], x.flatten(), x.mT, x.sort(-1).values, x.var(-1)),
    "losses": lambda x, y: (F.cross_entropy(x.transpose(1, 2), y), F.cross_entropy(rows(x), rows(x).softmax(-1))),
    "lists": lambda x, y: (torch.cat([x, x]), *x.chunk(2, -1), x + x[None], torch.where(y[..., None] > 0, x, 0)),
    "writes": written,
    "checkpoint": lambda x, y: tuple(checkpoint(torch.softmax, x, -1, use_reentrant=each) for each in (False, True)),
}


def compare_operators(grid, operators, size, classes):
    (model, dense), hidden = heads(grid, classes), randn(size, 5, 6)
    labels = torch.randint(classes, (size, 5)).to(DEVICE)
    for name, operator in operators.items():
        results = [operator(each(hidden), labels) for each in (model, dense)]
        results = [each if isinstance(each, tuple) else (each,) for each in results]
        try:
            for actual, expected in zip(*results, strict=True):
                same(actual, expected)
            weights = [randn(*each.shape) for each in results[1]]
            for each in results:
                terms = [(a * w).sum() for a, w in zip(each, weights, strict=True) if a.requires_grad]
                sum(terms).backward() if terms else None
            same_gradients(model, dense)
        except Exception as error:
            raise AssertionError(f"{name}: {error}") from error
        model.zero_grad()
        dense.zero_grad()


@grids("one", "1d-3", "2d-4")
def test_stock_operators_give_the_dense_result(grid):
    compare_operators(grid, ON_SHARDS | ON_WHOLE, 3, 11)


@pytest.mark.soak
@on_grids()
@pytest.mark.parametrize(("size", "classes"), [(1, 4), (4, 12)])
def test_stock_operators_on_empty_and_even_shards(grid, size, classes):
    compare_operators(grid, ON_SHARDS | ON_WHOLE, size, classes)


@on_grids("1d-2")
def test_common_operators_gather_no_logits(grid):
    logits, labels = heads(grid, 23)[0](randn(3, 5, 6)), torch.randint(23, (3, 5)).to(DEVICE)
    stock = Communicator.redistribute

    def watched(self, x, shape, old, new, *args, **kwargs):
        assert list(shape) != [3, 5, 23] or new[-1], name
        return stock(self, x, shape, old, new, *args, **kwargs)

    with mock.patch.object(Communicator, "redistribute", watched):
        for name in ON_SHARDS:
            ON_SHARDS[name](logits, labels)


@grids("1d-2", "3d-1x2x2")
def test_the_logits_are_a_sound_dtensor(grid):
    (model, dense), hidden = heads(grid), randn(3, 5, 6)
    logits, expected = model(hidden), dense(hidden)
    assert isinstance(logits, DTensor)
    assert logits.shape == expected.shape
    assert sum(from_all(logits.to_local().numel())) == expected.numel()
    same(logits.redistribute(placements=[Replicate()] * logits.device_mesh.ndim).to_local(), expected)
    assert logits.argmax(-1).tolist() == expected.argmax(-1).tolist()
    assert f"{logits.mean():.6f}" == f"{expected.mean():.6f}"

    scales, grads = [leaf(torch.tensor(2.0).to(hidden)) for _ in range(2)], []
    for x, scale in zip((logits, expected), scales, strict=True):
        x.register_hook(lambda grad: grad * 3)
        x.retain_grad()
        loss = (x / scale).logsumexp(-1).mean() + x.square().mean()
        grads.append(torch.autograd.grad(loss, x, retain_graph=True)[0])
        loss.backward()
    same(*grads)
    same(logits.grad, expected.grad)
    same(scales[0].grad, scales[1].grad)
    same_gradients(model, dense)

    raises_everywhere(RuntimeError, "shares no memory", lambda: logits[:, -1].zero_())
    raises_everywhere(RuntimeError, "shares no memory", lambda: logits.mul_(2))
    if DEVICE == "cpu" and dist.get_world_size() > 1:
        raises_everywhere(IndexError, "from 0 to 10", lambda: logits.gather(-1, torch.full((3, 5, 1), 11)))


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.temperature = nn.Linear(6, 11), nn.Parameter(torch.tensor(1.5))
        self.shift = nn.Parameter(torch.randn(11))

    def forward(self, x):
        logits = self.head(x) / self.temperature + self.shift
        return logits, logits.logsumexp(-1).mean() * self.temperature


@grids("1d-3")
def test_a_models_own_parameters_may_meet_the_logits(grid):
    dense, hidden = Tempered().to(DEVICE, torch.float64), randn(3, 5, 6)
    model = tp.parallelize(copy.deepcopy(dense), grid, {"head": Head()}, gather_logits="dtensor")
    for each in (model, dense):
        logits, loss = each(hidden)
        (logits.square().mean() + loss).backward()
    same_gradients(model, dense)


@grids("1d-2", "2d-4")
def test_a_language_model(grid):
    model, dense = models.twins(models.tiny("llama"), grid, gather_logits="dtensor")
    inputs = models.batch(3, 5)
    models.compare_step(model, dense, inputs)
    ids, losses = inputs["input_ids"], []
    for each, loss in ((model, tp.CrossEntropyLoss(grid=grid)), (dense, nn.CrossEntropyLoss())):
        each.zero_grad()
        output = each(**inputs)
        assert type(output.loss) is torch.Tensor
        losses.append(loss(output.logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()))
        (losses[-1] + output.loss).backward()
    same(*losses)
    same_gradients(model, dense, 1e-6)  # Transformers takes its loss in float32
    assert model.generate(ids, max_new_tokens=2).equal(dense.generate(ids, max_new_tokens=2))
    with torch.inference_mode():
        logits = model(ids).logits
        assert isinstance(logits, DTensor)
        same(logits[:, -1].argmax(-1), dense(ids).logits[:, -1].argmax(-1))


@pytest.mark.soak
@on_grids("1d-2-even")
def test_compiled_code_keeps_the_gradients(grid):
    def step(model, inputs):
        output = model(**inputs)
        logits = output.logits
        return output.loss + (logits.log_softmax(-1) * 2).mean() + whole(logits).square().mean()

    model, dense = models.twins(models.tiny("llama", num_hidden_layers=1), grid, gather_logits="dtensor")
    inputs = models.batch()
    losses = torch.compile(step, backend="aot_eager")(model, inputs), step(dense, inputs)
    same(*losses, 1e-6)  # Transformers takes its loss in float32
    for loss in losses:
        loss.backward()
    same_gradients(model, dense, 1e-6)


@on_grids("1d-2")
def test_other_strings_are_refused(grid):
    value = "dtensor" if dist.get_rank() else "DTensor"
    raises_everywhere(
        ValueError, "or 'dtensor' for split logits, got 'DTensor'", lambda: heads(grid, gather_logits=value)
    )
    raises_everywhere(
        ValueError, "one Head", lambda: tp.parallelize(nn.Linear(2, 2), grid, {}, gather_logits="dtensor")
    )
    logits = heads(grid, 12, 1)[0](randn(2, 6))
    assert (type(logits), logits.shape) == (torch.Tensor, (2, 12))
    for value in (0, None, ""):
        raises_everywhere(ValueError, f"'dtensor' for split logits, got {value!r}", lambda: heads(grid, 12, value))


def own_loss(outputs, labels, num_items_in_batch):
    return F.cross_entropy(rows(outputs.logits[:, :-1]), labels[:, 1:].flatten(), reduction="sum") / num_items_in_batch


@on_grids("1d-2")
@pytest.mark.parametrize("reader", ["label_smoothing_factor", soak("loss")])
def test_trainer(grid, reader, tmp_path):
    @trainers.isolated
    def run(tmp_path):
        def outcome(model, **options):
            options |= {} if reader == "loss" else {reader: 0.1}
            trainer = trainers.trainer_for(model, tmp_path, max_steps=2, **options)
            trainer.compute_loss_func = own_loss if reader == "loss" else None
            return trainers.outcome(trainer), torch.tensor(trainer.predict(trainers.texts(4)).predictions)

        model, dense = models.twins(models.tiny("llama"), grid, gather_logits="dtensor")
        expected = trainers.in_one_process(lambda: outcome(dense.cpu(), kind=models.transformers.Trainer, use_cpu=True))
        actual = outcome(model)
        trainers.same_outcome(actual[0], expected[0])
        same(actual[1], expected[1], 1e-5)

    run(tmp_path=tmp_path)


# Whole logits in the sharded loss


@pytest.mark.parametrize("grid", ["1d-2", "2d-4", soak("3d-1x2x2")])
def test_whole_logits_are_refused_by_the_sharded_loss(grid):
    hidden, loss = randn(4, 4, 6, grad=True), tp.CrossEntropyLoss(grid=grid)
    head, classifier = heads(grid, 8, True)[0], tp.Classifier(6, 8, dtype=torch.float64, grid=grid)
    sources = (
        lambda: head(hidden),
        lambda: classifier(grid.outer.split(hidden)),
        lambda: grid.inner.gather(grid.inner.split(hidden)),
    )
    views = [lambda x: x, lambda x: x[:, :-1], lambda x: x.flatten(0, 1), lambda x: x.detach()]
    copies = [lambda x: x[:, :-1].flatten(0, 1).float(), lambda x: torch.tanh(x / 2) * 2]
    for mode, changes in ((torch.enable_grad, views + copies), (torch.no_grad, views), (torch.inference_mode, views)):
        for source, change in itertools.product(sources, changes):
            with mode():
                logits = change(source())
                target = torch.zeros(logits.shape[:-1], dtype=torch.long, device=DEVICE)
                with pytest.raises(ValueError, match="got whole ones"):
                    loss(logits, target)


@on_grids("1d-2")
def test_true_shards_are_not_taken_for_whole_logits(grid):
    target = torch.arange(4, device=DEVICE)
    logits, alike, weight = heads(grid, 8, True)[0](randn(4, 6)), randn(4, 8), randn(8, 8)
    for shard, expected in (
        (alike * 0, alike.repeat(1, 2) * 0),
        (alike, alike.repeat(1, 2)),
        (grid.inner.split(logits), logits),
        (logits.chunk(2, -1)[dist.get_rank()], logits),
        (logits @ weight, (logits @ weight).repeat(1, 2)),
    ):
        loss = tp.CrossEntropyLoss(grid=grid)
        if shard.any() and len(set(from_all(str(shard.tolist())))) == 1:  # they may as well be whole logits
            raises_everywhere(ValueError, "equal on all ranks.*num_classes=", lambda: loss(shard, target))
            loss = tp.CrossEntropyLoss(grid=grid, num_classes=16)
        same(loss(shard, target), F.cross_entropy(expected, target))


# F.linear under intercept


@grids("one", "1d-3", "2d-4", "3d-1x2x2")
def test_stock_linear_calls_under_intercept(grid):
    kinds = (tp.VocabClassifier, tp.RowLinear, tp.Classifier)
    for kind, (shape, classes) in itertools.product(kinds, [((3, 5, 7), 11), ((2,), 1)]):
        dense = nn.Linear(shape[-1], classes).to(DEVICE, torch.float64)
        dense.weight.requires_grad_(kind is not tp.RowLinear)
        layer, x, upstream = kind.from_dense(dense, grid), randn(*shape, grad=True), randn(*shape[:-1], classes)
        twin = leaf(x)
        with tp.intercept():
            actual = F.linear(x, layer.weight, bias=layer.bias)
        assert type(actual) is torch.Tensor
        same(actual, expected := dense(twin))
        actual.backward(upstream)
        expected.backward(upstream)
        same(x.grad, twin.grad)
        same_gradients(layer, dense)
    with tp.intercept(), pytest.raises(ValueError, match="a whole input of 2 features"):
        F.linear(randn(3 if dist.get_rank() == 0 else 2), layer.weight)


@grids("1d-2")
def test_a_tied_heads_weight_under_intercept(grid):
    (model, dense), ids = models.twins(models.tiny("llama"), grid), models.batch(3, 5)["input_ids"]
    with tp.intercept():
        results = [F.linear(m.model(ids).last_hidden_state, m.lm_head.weight) + m(ids).logits for m in (model, dense)]
    same(*results, 1e-10)
    for each in results:
        each.square().mean().backward()
    same_gradients(model, dense, 1e-9)


@on_grids("1d-2")
def test_intercept_under_autocast_and_with_dtensor_inputs(grid):
    dense, x = nn.Linear(6, 8).to(DEVICE), randn(4, 6, dtype=torch.float32)
    layer = tp.VocabClassifier.from_dense(dense, grid)
    with tp.intercept():
        with torch.autocast(DEVICE, torch.bfloat16):
            actual, expected = F.linear(x, layer.weight, layer.bias), dense(x)
        assert F.linear(DTensor.from_local(x, grid.mesh), layer.weight).placements == (Shard(1),)
        with implicit_replication():
            assert isinstance(F.linear(x, layer.weight), DTensor)
    same(actual, expected, 2**-7)
    actual.sum().backward()
    expected.sum().backward()
    same_gradients(layer, dense, 2**-7)
