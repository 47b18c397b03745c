"""Each forward pass has its own state, and recomputation finds the state of the pass that it repeats."""

import copy
import gc
import weakref
from unittest import mock

import pytest
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedtp as tp
from fusedtp._core import headers

from support import on_grids, randn, same, same_gradients
from support.models import batch, tiny, twins
from support.networks import Network


def loss_of(model, inputs):
    return model(**inputs).logits.square().mean()


def headers_in(step):
    with mock.patch.object(headers, "_write", wraps=headers._write) as write:
        step()
    return write.call_count


def checkpointed(grid, reentrant):
    pair = twins(tiny("llama"), grid)
    for model in pair:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return pair


@on_grids("1d-2")
@pytest.mark.parametrize("reentrant", [False, True])
def test_an_uneven_batch_costs_headers_only_until_its_graph_is_freed(grid, reentrant):
    model, even, uneven = checkpointed(grid, reentrant)[0], batch(2, 6), batch(2, 7)

    def step():
        loss_of(model, even).backward()

    step()
    steady, held = headers_in(step), loss_of(model, uneven)
    assert headers_in(step) > steady
    held.backward(retain_graph=True)
    assert headers_in(step) > steady
    held.backward()
    assert headers_in(step) == steady


@on_grids("1d-2")
@pytest.mark.parametrize("lengths", [(7, 6), (6, 7), (7, 6, 5)])
@pytest.mark.parametrize("together", [False, True])
def test_passes_of_different_lengths_are_recomputed_in_any_order(grid, lengths, together):
    model, dense = checkpointed(grid, reentrant=False)
    batches = [batch(2, length) for length in lengths]
    for each in (model, dense):
        losses = [loss_of(each, inputs) for inputs in batches]
        for loss in [sum(losses)] if together else losses:
            loss.backward()
    same_gradients(model, dense, 1e-6)


@on_grids("1d-2")
def test_backward_may_enter_an_uneven_pass_by_a_tensor_that_is_no_output(grid):
    model, dense = checkpointed(grid, reentrant=False)
    uneven, even = batch(2, 7), batch(2, 6)
    for each in (model, dense):
        kept = kept_output(each.model.layers[1])
        each(**uneven)
        loss_of(each, even).backward()
        kept[0].square().mean().backward()
    same_gradients(model, dense, 1e-6)


def kept_output(module):
    kept = []
    module.register_forward_hook(lambda module, args, output: kept.append(output))
    return kept


@on_grids("1d-2")
def test_one_rank_may_keep_an_uneven_graph(grid):
    model, dense = checkpointed(grid, reentrant=False)
    uneven, even = batch(2, 7), batch(2, 6)
    for each in (model, dense):
        loss_of(each, uneven).backward(retain_graph=dist.get_rank() == 0)
        loss_of(each, even).backward()
    same_gradients(model, dense, 1e-6)


@on_grids("1d-2")
def test_passes_inside_a_recomputation_may_be_uneven(grid):
    model, dense = checkpointed(grid, reentrant=True)
    uneven, even, weight = batch(2, 7), batch(2, 6), randn(1, grad=True)
    for each in (model, dense):
        kept = kept_output(each.model.layers[1])

        def both(weight):
            each(**uneven)
            return weight * (kept[-1].square().mean() + loss_of(each, even))

        checkpoint(both, weight, use_reentrant=True).backward()
    same_gradients(model, dense, 1e-6)


@on_grids("1d-2")
def test_a_part_of_a_model_may_be_called_on_uneven_tokens(grid):
    body = Network(lambda m, _, x: m.last(checkpoint(m.mlp, m.first(x), use_reentrant=True)))
    body.first, body.last = nn.Identity(), nn.Identity()
    dense = nn.Sequential(body)
    plan = {"0.first": tp.plan.Split(), "0.up": tp.plan.Column(), "0.down": tp.plan.Row(), "0.last": tp.plan.Gather()}
    model = tp.parallelize(copy.deepcopy(dense), grid, plan)
    uneven, even = randn(2, 7, 8, grad=True), randn(2, 6, 8, grad=True)
    for each in (model, dense):
        each(uneven).square().sum().backward()
        (each[0](uneven).square().sum() + each(even).square().sum()).backward()
    same_gradients(model, dense)


@on_grids("1d-2")
def test_the_backward_of_a_model_leaves_the_hooks_of_its_copy_alone(grid):
    inputs, copies = batch(2, 6), []
    for first in checkpointed(grid, reentrant=True):
        copies.append(second := copy.deepcopy(first))
        second.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output.cumsum(1))
        kept = kept_output(second.model.layers[1])
        loss = loss_of(first, inputs)
        second(**inputs)
        loss.backward()
        kept[0].square().mean().backward()
    same_gradients(*copies, 1e-6)


@on_grids("1d-2")
def test_a_pass_that_raises_leaves_no_state_behind(grid):
    model, dense = twins(tiny("llama"), grid)
    inputs = batch(2, 6)
    failing = tp.local_hook(lambda module, args: 1 / 0)
    with model.model.layers[1].self_attn.v_proj.register_forward_pre_hook(failing), pytest.raises(ZeroDivisionError):
        model(**inputs)
    current = model.lm_head.scheme.current
    assert not (current.running or current.is_split or current.projected or current.masked or current.buckets)
    same(loss_of(model, inputs), loss_of(dense, inputs), 1e-6)


@on_grids("1d-2")
def test_the_grid_keeps_no_model_alive(grid):
    model = tp.parallelize(tiny("llama"), grid)
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: None)
    loss_of(model, batch(2, 6)).backward()
    scheme, weight = model.lm_head.scheme, weakref.ref(model.model.layers[0].mlp.up_proj.weight)
    del model
    gc.collect()
    assert scheme.current.tokens == (2, 6) and weight() is None
