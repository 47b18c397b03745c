"""Mixtures of experts in both layouts: whole experts on each rank, and a part of every expert's width."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import fusedtp as tp
from fusedtp.hf import experts

from support import (
    DEVICE,
    FIXTURES_FOLDER,
    combinations,
    emulator,
    from_all,
    on_grids,
    on_rank_0,
    on_ranks,
    raises_everywhere,
    randn,
    same,
    soak,
    whole,
)
from support.checkpoints import adamw
from support.families import near, same_step, small, tokens, transformers, twin, two_steps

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
    in_soak=[
        *[("1d-3", "split", family) for family in ("gpt_oss", "deepseek_v3", "longcat_flash")],
        *[("1d-2-whole", "split", family) for family in ("gpt_oss", "deepseek_v3", "longcat_flash")],
        *[("1d-2-whole", "whole", family) for family in ("deepseek_v3", "longcat_flash")],
    ],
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
@pytest.mark.parametrize("reentrant", [soak(None), False, True])
def test_narrow_experts_have_the_dense_gradients(grid, reentrant):
    dense = narrow_experts().train()
    if reentrant is not None:
        dense.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model = twin(dense, grid)
    assert layout_of(model) == "whole"
    two_steps(model, dense, **ROUTED)


@on_ranks(4)
@pytest.mark.parametrize(
    ("layout", "count"), [("whole", 32), soak("whole", 6), ("split", 32), soak("whole", 5), soak("whole", 2)]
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
@both_layouts
def test_a_hook_sees_the_dense_tensors_around_the_experts_but_not_inside(grid, layout):
    model, seen = laid_out(dense := mixture(kernel="eager"), grid, layout), []
    for each in (model, dense):
        experts_of(each)[0].register_forward_hook(lambda module, args, output: seen.append((*args, output)))
    same_step(model, dense, tokens())
    for ours, theirs in zip(*seen, strict=True):
        near(ours.float(), theirs.float(), "a hook's tensor")
    experts_of(model)[0].act_fn.register_forward_hook(lambda *_: None)
    raises_everywhere(ValueError, r"no hook on .*experts\.act_fn.*local_hook", lambda: model(**tokens()))


@on_grids("1d-2")
def test_bad_arguments_are_refused(grid):
    dense = small("qwen3_moe")
    raises_everywhere(ValueError, "expected experts to be one of", lambda: twin(dense, grid, experts="all"))
    raises_everywhere(ValueError, "expected tokens to be a positive int, got 0", lambda: twin(dense, grid, tokens=0))
    raises_everywhere(ValueError, "tokens", lambda: twin(dense, grid, tokens=1 + dist.get_rank()))
    llama4 = small("llama4_text")
    raises_everywhere(ValueError, "expected experts='split' or 'auto'", lambda: twin(llama4, grid, experts="whole"))


@on_grids("1d-2")
@both_layouts
def test_half_precision_and_autocast(grid, layout):
    """Every token takes every expert, so that rounding cannot change the routing."""
    exact, inputs = mixture(num_local_experts=4, num_experts_per_tok=4), tokens()
    exact(**inputs).loss.backward()
    expected = experts_of(exact)[0].down_proj.grad

    def error(model, autocast):
        model.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            loss = model(**inputs).loss
        loss.backward()
        return (whole(experts_of(model)[0].down_proj.grad) - expected).norm() / expected.norm()

    for dense, autocast in ((copy.deepcopy(exact), True), (copy.deepcopy(exact).bfloat16(), False)):
        assert 0 < error(laid_out(dense, grid, layout), autocast) < 1.5 * error(dense, autocast)


@on_grids("1d-2")
def test_a_choice_of_no_expert_is_dropped(grid):
    """Transformers' eager experts skip the number that follows their last one."""

    class Skipping(transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeTopKRouter):
        def forward(self, hidden_states):
            logits, weights, choices = super().forward(hidden_states)
            return logits, weights, choices.masked_fill(choices == 1, self.num_experts)

    dense = mixture(kernel="eager")
    for layer in dense.model.layers:
        layer.mlp.gate.__class__ = Skipping
    same_step(model := laid_out(dense, grid, "whole"), dense, tokens())
    assert not whole(experts_of(model)[0].down_proj.grad)[1].any()


@on_grids("1d-2")
@pytest.mark.parametrize("frozen", ["experts", "the rest"])
def test_either_the_experts_or_the_rest_may_be_frozen(grid, frozen):
    dense = mixture()
    for name, parameter in dense.named_parameters():
        parameter.requires_grad_((".experts." in name) != (frozen == "experts"))
    same_step(laid_out(dense, grid, "whole"), dense, tokens())


def on_paper(family, **sizes):
    config = transformers.AutoConfig.for_model(family, **sizes | {"num_hidden_layers": 1})
    with torch.device("meta"):
        return experts_of(transformers.AutoModel.from_config(config))[0]


def test_auto_takes_whole_experts_where_they_are_many_and_narrow():
    qwen3, mixtral = on_paper("qwen3_moe"), on_paper("mixtral")
    for module in (qwen3, on_paper("gpt_oss"), on_paper("deepseek_v3", first_k_dense_replace=0)):
        assert experts.prefers_whole(module, 8, 16384)
    assert not any(experts.prefers_whole(mixtral, ranks, 16384) for ranks in (2, 4, 8, 16))
    assert not experts.prefers_whole(qwen3, 8, tokens=1)  # the host's wait would cost more than the rows
    assert experts.prefers_whole(qwen3, 8, 16384, shards=16)
    assert not experts.prefers_whole(qwen3, 8, 16384, shards=32)  # fully_shard would pad 16 experts to 32


@on_grids("1d-2")
def test_experts_that_need_their_own_numbers_keep_split_widths(grid):
    dense = narrow_experts()

    class Scaled(type(experts_of(dense)[0])):
        def forward(self, hidden_states, top_k_index, top_k_weights):
            return super().forward(hidden_states, top_k_index, top_k_weights / (1 + top_k_index))

    for each in experts_of(dense):
        each.__class__ = Scaled
    same_step(model := twin(dense, grid), dense, tokens())
    assert layout_of(model) == "split"


@on_ranks(4)
@pytest.mark.parametrize(("first", "second"), [("whole", "split"), soak("split", "whole")])
def test_a_checkpoint_opens_on_the_other_layout(group, first, second, tmp_path):
    """It is saved under fully_shard, which cuts a rank's three experts in two."""
    dense, batches = mixture("gpt_oss", num_local_experts=6), [tokens(), tokens()]
    on_rank_0(lambda: dense.save_pretrained(tmp_path / "start"))
    model = tp.from_pretrained(tmp_path / "start", tp.Grid("1d", ranks=2), experts=first)
    resumed = laid_out(mixture("gpt_oss", num_local_experts=6), tp.Grid("1d"), second)
    assert layout_of(model) == first
    optimizers = {each: adamw(each) for each in (dense, model, resumed)}

    def step(ours, inputs):
        same_step(ours, dense, inputs)
        for each in (ours, dense):
            optimizers[each].step()
            optimizers[each].zero_grad()

    step(model, batches[0])
    tp.save(tmp_path / "saved", model, optimizers[model])
    model.save_pretrained(tmp_path / "exported")
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported").to(DEVICE)
    for (name, ours), theirs in zip(exported.named_parameters(), dense.parameters(), strict=True):
        near(ours, theirs, name)
    tp.load(tmp_path / "saved", resumed, optimizers[resumed])
    step(resumed, batches[1])
    for (name, ours), theirs in zip(resumed.named_parameters(), dense.parameters(), strict=True):
        near(ours, theirs, name)


@on_grids("1d-2")
@both_layouts
def test_a_released_checkpoint_of_split_experts_opens(grid, layout):
    """It was saved on 2 ranks, after one AdamW step at a rate of 0 whose gradients were the weights."""
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 1, "head_dim": 4}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 3, "num_experts_per_tok": 2}
    model = laid_out(transformers.GptOssForCausalLM(transformers.GptOssConfig(**sizes)), grid, layout)
    tp.load(FIXTURES_FOLDER / "checkpoint-format-2-experts", model, optimizer := adamw(model))
    for index, parameter in enumerate(model.parameters()):
        value = (index + torch.arange(parameter.numel()).view(parameter.shape)) / 64
        same(parameter, value, 0)
        same(optimizer.state[parameter]["exp_avg"], 0.1 * value, 1e-6)


@on_grids("1d-2-even")
def test_one_compiled_graph_needs_split_widths(grid):
    torch._dynamo.reset()
    dense = mixture(kernel="batched_mm", num_hidden_layers=1)
    model = laid_out(dense, grid, "whole")
    with pytest.raises(torch._dynamo.exc.Unsupported, match='Pass experts="split"'):
        torch.compile(model.model.layers[0].mlp, backend="eager", fullgraph=True)(
            randn(1, 4, dense.config.hidden_size).float()
        )


@pytest.mark.soak
@on_grids("1d-2-even")
@both_layouts
def test_a_compiled_mixture_with_latent_attention(grid, layout):
    torch._dynamo.reset()
    dense = mixture("deepseek_v3", "batched_mm", num_hidden_layers=1, first_k_dense_replace=0)
    (model := laid_out(dense, grid, layout)).compile(backend="aot_eager", fullgraph=layout == "split")
    same_step(model, dense, tokens())


@emulator.only
@on_grids("1d-2-even")
def test_graph_capture_needs_split_widths(grid):
    dense, inputs = mixture(kernel="batched_mm"), tokens()["input_ids"]
    models = [laid_out(dense, grid, layout) for layout in ("whole", "split")]
    for model in models:
        model(inputs)
    with emulator.pretended_capture():
        with pytest.raises(RuntimeError, match='Pass experts="split"'):
            models[0](inputs)
        logits = models[1](inputs).logits
    near(logits, dense(inputs).logits, "the logits")
