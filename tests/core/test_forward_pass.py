"""Each forward pass has its own state, and recomputation finds the state of the pass that it repeats."""

import gc
import weakref
from unittest import mock

import pytest

import fusedtp as tp
from fusedtp._core import headers

from support import on_grids, same, same_gradients
from support.models import batch, tiny, twins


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
        kept = []
        each.model.layers[1].register_forward_hook(lambda module, args, output: kept.append(output))
        each(**uneven)
        loss_of(each, even).backward()
        kept[0].square().mean().backward()
    same_gradients(model, dense, 1e-6)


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
    assert scheme.current.hooked and weight() is None
