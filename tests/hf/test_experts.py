"""Mixtures of experts in both layouts: whole experts on each rank, and a part of every expert's width."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import fusedtp as tp
from fusedtp.hf import experts

from support import DEVICE, combinations, from_all, on_grids, on_ranks, raises_everywhere, soak, whole
from support.families import same_step, small, tokens, transformers, twin, two_steps

pytestmark = pytest.mark.filterwarnings("error:parallelize")
both_layouts = pytest.mark.parametrize("layout", ["whole", "split"])
ROUTED = {"output_router_logits": True}


def mixture(family="qwen3_moe", kernel=None, **sizes):
    """A small model with exactly these sizes. `small` would shrink them."""
    config = small(family).config
    config.update(sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation=kernel).to(DEVICE).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, 1.0 * (parameter.dim() == 1), 0.1)
    return model


def experts_of(model):
    return [module for module in model.modules() if experts.stacked(module)]


def layout_of(model):
    (found,) = {"whole" if each.down_proj.placements[-1].is_shard(0) else "split" for each in experts_of(model)}
    return found


def laid_out(dense, grid, layout):
    model = twin(dense, grid, experts=layout)
    assert layout_of(model) == layout
    return model


@combinations(
    grid=["1d-3", "1d-2-whole"],
    layout=["whole", "split"],
    family=["gpt_oss", "deepseek_v3", "longcat_flash"],
    in_soak=[("1d-2-whole", "split", "longcat_flash"), ("1d-2-whole", "whole", "longcat_flash")],
)
def test_biases_shared_experts_and_experts_that_compute_nothing(grid, layout, family):
    two_steps(laid_out(dense := small(family), grid, layout), dense, **ROUTED if family == "gpt_oss" else {})


@on_grids("1d-3", soak("1d-3-whole"))
@both_layouts
@pytest.mark.parametrize("kernel", ["eager", "grouped_mm", "batched_mm", soak("auto")])
def test_a_rank_may_have_no_row_and_no_token(grid, layout, kernel):
    dense = mixture(kernel=kernel, num_experts_per_tok=1, norm_topk_prob=False)
    same_step(model := laid_out(dense, grid, layout), dense, tokens(1, 2) | ROUTED)
    for each in experts_of(model):  # the two tokens have reached at most two of the three ranks
        assert 1 <= whole(each.down_proj.grad).flatten(1).any(1).sum() <= 2


@on_grids("1d-3", soak("1d-3-whole"))
@pytest.mark.parametrize(("family", "count"), [("qwen3_moe", 4), ("gpt_oss", 2)])
def test_a_rank_may_have_no_expert(grid, family, count):
    model = laid_out(dense := mixture(family, num_local_experts=count), grid, "whole")
    assert from_all(len(experts_of(model)[0].down_proj.to_local())) == [count // 2, count // 2, 0]
    two_steps(model, dense, **ROUTED)


def kept_bytes(model, inputs):
    """The bytes that a forward pass saves for backward, without the parameters."""
    parameters = {getattr(p, "_local_tensor", p).untyped_storage().data_ptr() for p in model.parameters()}
    kept = {}

    def note(tensor):
        storage = getattr(tensor, "_local_tensor", tensor).untyped_storage()
        kept[storage.data_ptr()] = storage
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(**inputs)
    return sum(storage.nbytes() for address, storage in kept.items() if address not in parameters)


def narrow_experts():
    return mixture(num_local_experts=32, moe_intermediate_size=32, num_experts_per_tok=8, hidden_size=128)


@on_grids("1d-4")
def test_a_rank_keeps_under_half_of_the_activations(grid):
    dense, inputs = narrow_experts(), tokens(2, 64)
    shares = [
        kept_bytes(each, inputs) / kept_bytes(dense, inputs)
        for each in (twin(dense, grid), laid_out(dense, grid, "split"))
    ]
    print(f"kept with whole experts: {shares[0]:.1%}, with split widths: {shares[1]:.1%}")
    assert shares[0] <= 0.45 < shares[1]


@on_grids("1d-4")
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_narrow_experts_have_the_dense_gradients(grid, reentrant):
    dense = narrow_experts().train()
    if reentrant is not None:
        dense.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model = twin(dense, grid)
    assert layout_of(model) == "whole"
    two_steps(model, dense, **ROUTED)


@on_ranks(4)
@pytest.mark.parametrize(
    ("layout", "count"), [("whole", 32), ("whole", 6), ("split", 32), soak("whole", 5), soak("whole", 2)]
)
def test_experts_under_fully_shard(group, layout, count):
    grid = tp.Grid("1d", ranks=2)
    dense = mixture(num_local_experts=count, moe_intermediate_size=32, num_experts_per_tok=min(count, 8)).train()
    dense.gradient_checkpointing_enable()
    model = laid_out(dense, grid, layout)
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=grid.data_mesh)
    two_steps(model, dense, **ROUTED)


@on_grids("1d-2")
@both_layouts
def test_a_copy_generates_the_dense_tokens(grid, layout):
    model, ids = copy.deepcopy(laid_out(dense := small("gpt_oss"), grid, layout)), tokens(2, 5)["input_ids"]
    options = {"max_new_tokens": 3, "do_sample": False, "attention_mask": torch.ones_like(ids)}
    assert torch.equal(model.generate(ids, **options), dense.generate(ids, **options))


@on_grids("1d-2")
def test_bad_arguments_are_refused(grid):
    dense = small("qwen3_moe")
    raises_everywhere(ValueError, "expected experts to be one of", lambda: twin(dense, grid, experts="all"))
    raises_everywhere(ValueError, "expected tokens to be a positive int, got 0", lambda: twin(dense, grid, tokens=0))
    raises_everywhere(ValueError, "tokens", lambda: twin(dense, grid, tokens=1 + dist.get_rank()))
    llama4 = small("llama4_text")
    raises_everywhere(ValueError, "expected experts='split' or 'auto'", lambda: twin(llama4, grid, experts="whole"))
