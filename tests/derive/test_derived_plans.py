"""Plans that are derived from a family's config and code."""

import contextlib
import copy
import functools
import sys
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fusedtp as tp
from fusedtp.hf import compat, families
from fusedtp.nn.norm import ProbedNorm

from support import DEVICE, combinations, from_all, on_grids, raises_everywhere
from support.families import (
    DENSE,
    MIXTURES,
    matmul_flops,
    near,
    same_step,
    small,
    tokens,
    transformers,
    twin,
    two_steps,
)

pytestmark = pytest.mark.filterwarnings("error:parallelize")
may_warn = pytest.mark.filterwarnings("ignore:parallelize")


def routed(family):
    return {"output_router_logits": True} if family in (*MIXTURES, "gpt_oss", "qwen2_moe") else {}


@on_grids("1d-2")
@pytest.mark.parametrize("family", DENSE + MIXTURES)
def test_a_familys_plan_equals_dense_and_splits_its_work(grid, family):
    model = twin(dense := small(family), grid, plan=tp.derive_plan(dense, grid))
    two_steps(model, dense, **routed(family))
    if DEVICE == "cpu":
        inputs = tokens()
        assert 0.45 < matmul_flops(model, inputs) / matmul_flops(dense, inputs) <= 0.6


@on_grids("1d-3", "1d-2-whole")
@pytest.mark.parametrize("family", ["olmo2", "gpt_oss", "deepseek_v3", "qwen2_moe", "phi"])
def test_wide_norms_sinks_latent_attention_and_shared_experts(grid, family):
    two_steps(twin(dense := small(family), grid), dense, **routed(family))


@on_grids("1d-3", "2d-4")
@pytest.mark.parametrize("keys", [1, 5])
def test_fused_keys_and_values_follow_their_queries(grid, keys):
    dense = small("phi3", hidden_size=1280, num_attention_heads=10, num_key_value_heads=keys)
    two_steps(model := twin(dense, grid), dense)
    same_tokens(model, dense)


@on_grids("1d-2")
def test_experts_that_take_every_token(grid):
    dense = small("llama4_text")
    with pytest.warns(UserWarning, match=r"\): it runs without sequence parallelism"):
        model = twin(dense, grid)
    assert model.model.layers[0].feed_forward.experts.down_proj.placements[0].is_shard(1)
    two_steps(model, dense)


@on_grids("1d-3")
@pytest.mark.parametrize("family", ["gemma2", "qwen2_moe"])
def test_a_rank_may_have_no_token(grid, family):
    same_step(twin(dense := small(family), grid), dense, tokens(2, 2) | routed(family))


@combinations(
    grid=["2d-4", "3d-1x2x2"],
    family=["gemma2", "olmo2", "gpt_neox", "phi3"],
    in_soak=[("2d-4", "gpt_neox"), ("3d-1x2x2", "gpt_neox"), ("3d-1x2x2", "olmo2")],
)
def test_other_grids(grid, family):
    two_steps(twin(dense := small(family), grid), dense)


@on_grids("2d-4")
@pytest.mark.parametrize("family", ["mixtral", "lfm2"])
def test_other_grids_refuse_what_they_cannot_split(grid, family):
    model = small(family, **{"layer_types": ["conv", "full_attention"] * 16} if family == "lfm2" else {})
    raises_everywhere(ValueError, r"expected Grid\('1d'\) for this model, since", lambda: tp.parallelize(model, grid))
    assert all(type(p) is nn.Parameter for p in model.parameters())


@may_warn
@on_grids("1d-2")
def test_ranks_may_find_the_readers_of_parameters_in_different_orders(grid):
    """The search keeps them in a set of modules, whose order follows their addresses."""
    dense, derive = small("jamba"), families.derive

    def in_the_ranks_own_order(model, *others):
        family, places = derive(model, *others), {module: place for place, module in enumerate(model.modules())}
        family.findings.readers.sort(key=lambda pair: places[pair[0]], reverse=dist.get_rank() == 1)
        return family

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(families, "derive", in_the_ranks_own_order)
        two_steps(twin(dense, grid), dense)


@on_grids("1d-2")
@pytest.mark.parametrize(("family", "name"), [("minimax", "self_attn"), ("jamba", "mamba")])
def test_what_cannot_be_split_runs_whole_and_is_named(grid, family, name):
    dense = small(family)
    with pytest.warns(UserWarning, match=rf"run whole on every rank: layers\.\*\.{name}\."):
        model = twin(dense, grid)
    two_steps(model, dense)
    same_tokens(model, dense)


def same_tokens(model, dense):
    ids = tokens(2, 5)["input_ids"]
    options = {"max_new_tokens": 3, "do_sample": False, "attention_mask": torch.ones_like(ids)}
    assert torch.equal(model.generate(ids, **options), dense.generate(ids, **options))


@on_grids("1d-2")
@pytest.mark.parametrize("family", ["gemma2", "deepseek_v3", "gpt_oss"])
def test_generation(grid, family):
    same_tokens(twin(dense := small(family), grid), dense)


@on_grids("1d-2")
@pytest.mark.parametrize("reentrant", [False, True])
def test_split_experts_under_checkpointing(grid, reentrant):
    dense = small("qwen3_moe").train()
    dense.gradient_checkpointing_enable({"use_reentrant": reentrant})
    two_steps(twin(dense, grid, experts="split"), dense, **routed("qwen3_moe"))


@on_grids("1d-3")
@pytest.mark.parametrize("family", ["gemma2", "mixtral"])
def test_a_meta_model_loads_from_files(grid, family, tmp_path):
    dense = small(family)
    if dist.get_rank() == 0:
        with pytest.MonkeyPatch.context() as alone:
            alone.setattr(dist, "is_initialized", lambda: False)
            dense.save_pretrained(tmp_path)
    dist.barrier()
    with torch.device("meta"):
        model = tp.parallelize(transformers.AutoModelForCausalLM.from_config(dense.config), grid).eval()
    tp.load(tmp_path, model)
    same_step(model, dense, tokens())


@on_grids("1d-2")
@pytest.mark.parametrize("family", ["gemma2", "mixtral"])
def test_resizing_and_saving(grid, family, tmp_path):
    model, inputs = twin(dense := small(family), grid), tokens()
    model.resize_token_embeddings(101, mean_resizing=False)
    near(model(**inputs).logits[..., :96], dense(**inputs).logits, "the logits")
    model.save_pretrained(tmp_path)
    same_step(model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=False).to(DEVICE), inputs)


@on_grids("1d-2", "1d-2-whole")
@pytest.mark.parametrize("family", ["phi3", "deepseek_v3"])
def test_lora(grid, family):
    peft = pytest.importorskip("peft")
    base = small(family)
    targets = [name for name, module in base.model.layers[0].self_attn.named_children() if type(module) is nn.Linear]
    dense = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    same_step(model := twin(dense, grid), dense, inputs := tokens(2, 7))
    near(model.merge_and_unload()(**inputs).logits, dense(**inputs).logits, "the merged model's logits")


@on_grids("1d-2")
@pytest.mark.parametrize("family", ["gemma2", "cohere"])
def test_capped_and_scaled_logits_may_stay_split(grid, family):
    model, inputs = twin(dense := small(family), grid, gather_logits="dtensor"), tokens()
    actual, expected = model(**inputs), dense(**inputs)
    near(actual.loss, expected.loss, "the loss")
    near(actual.logits.full_tensor(), expected.logits, "the logits")


class Normalised(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, labels=None, **options):
        output = super().forward(input_ids, labels=labels, **options)
        output.logits = output.logits.log_softmax(-1)
        return output


@on_grids("1d-2")
def test_logits_that_the_model_needs_whole_may_not(grid):
    model = Normalised(small("llama").config)
    raises_everywhere(ValueError, "expected gather_logits=True", lambda: twin(model, grid, gather_logits="dtensor"))


@on_grids("1d-2", "1d-2-whole")
def test_dropout_keeps_copies_equal_and_is_recomputed(grid):
    """StarCoder2 draws before its first layer, inside attention, and after each row linear."""
    rates = {"embedding_dropout": 0.2, "attention_dropout": 0.2, "residual_dropout": 0.2}
    model, inputs, results = twin(small("starcoder2", **rates).train(), grid), tokens(2, 7), []
    for recompute in (False, True):
        torch.manual_seed(dist.get_rank())
        if recompute:
            model.gradient_checkpointing_enable()
        model.zero_grad()
        (output := model(**inputs)).loss.backward()
        results.append([output.logits.detach(), *(p.grad.to_local() for p in model.model.norm.parameters())])
        assert all(torch.equal(each, results[-1][1].cpu()) for each in from_all(results[-1][1].cpu()))
        results[-1].append(model.model.embed_tokens.weight.grad.full_tensor())
    torch.testing.assert_close(*results)
    assert not torch.allclose(model(**inputs).logits, results[0][0])


@on_grids("1d-2", "1d-3-whole", "2d-4")
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_hidden_states(grid, family):
    model, inputs = twin(dense := small(family), grid), tokens(3, 7) | {"output_hidden_states": True}
    states = [each(**inputs).hidden_states for each in (model, dense)]
    for actual, expected in zip(*states, strict=True):
        near(actual, expected, "a hidden state")
    for each in states:
        each[1].square().mean().backward()
    near(*[each.get_input_embeddings().weight.grad for each in (model, dense)], "the table's gradient")
    for actual, expected in zip(
        model.base_model(inputs["input_ids"], output_hidden_states=True, return_dict=False)[-1], states[1], strict=True
    ):
        near(actual, expected, "a hidden state")
    assert model(**inputs, output_attentions=0).attentions is None
    raises_everywhere(ValueError, "output_attentions=False", lambda: model(**inputs, output_attentions=True))


class Running(nn.Module):
    """It is named and shaped as a norm, and mixes tokens."""

    def __init__(self, width):
        super().__init__()
        self.weight, self.variance_epsilon = nn.Parameter(torch.rand(width) + 0.5), 1e-6

    def forward(self, x):
        return x.cumsum(1) * self.weight


@may_warn
@on_grids("1d-2")
def test_a_norm_is_known_by_its_numbers(grid):
    dense = small("gemma2")
    dense.model.layers[1].post_attention_layernorm = Running(dense.config.hidden_size).to(DEVICE)
    model = twin(dense, grid)
    assert [type(layer.post_attention_layernorm) for layer in model.model.layers] == [ProbedNorm, Running]
    two_steps(model, dense)


@on_grids("1d-2")
def test_a_plan_that_the_code_contradicts_is_not_followed(grid):
    dense = small("llama")
    dense.model.layers[0].mlp.act_fn = nn.Softmax(-1)
    with pytest.warns(UserWarning, match=r"run whole on every rank: layers\.\*\.mlp\."):
        model = twin(dense, grid)
    two_steps(model, dense)


def patched(kind):
    torch.manual_seed(0)
    model = small("llama")
    for layer in model.model.layers:
        mlp, layer.old = layer.mlp, layer.forward
        if kind == "mixes":
            mlp.forward = functools.partial(lambda m, x: m.down_proj(m.up_proj(x).softmax(-1) * m.gate_proj(x)), mlp)
        elif kind == "closure":
            mlp.forward = types.MethodType(lambda m, x, old=mlp.forward: 2 * old(x), mlp)
        elif kind == "closure that mixes":
            mlp.forward = lambda x, m=mlp: m.down_proj(m.up_proj(x).softmax(-1) * m.gate_proj(x)).cumsum(1)
        elif kind == "activation":
            mlp.act_fn.forward = lambda x: x.softmax(-1)
        elif kind == "layer":
            layer.forward = lambda x, m=layer, **options: m.old(x, **options) + x @ m.self_attn.o_proj.weight.flip(0)
        else:
            layer.forward = types.MethodType(lambda m, x, **options: m.old(x, **options), layer)
    return model


@on_grids("1d-2")
@pytest.mark.parametrize(
    ("kind", "said"),
    [
        ("mixes", "run whole"),
        ("kept", ""),
        *((kind, "run whole.*could not be tried") for kind in ("closure", "closure that mixes", "activation", "layer")),
    ],
)
def test_a_forward_that_was_set_on_a_module(grid, kind, said):
    with pytest.warns(UserWarning, match=said) if said else contextlib.nullcontext():
        model = tp.parallelize(patched(kind), grid)
    assert isinstance(model.model.layers[0].mlp.down_proj, tp.RowLinear) == (kind == "kept")
    same_step(model, patched(kind), tokens())


@on_grids("1d-2")
def test_a_module_that_only_a_hook_calls(grid):
    dense = small("llama")
    dense.model.steer = nn.Linear(*[dense.config.hidden_size] * 2, device=DEVICE)
    for each in (model := twin(dense, grid)), dense:
        each.model.layers[0].register_forward_hook(lambda _, args, y, steer=each.model.steer: y + steer(y))
    two_steps(model, dense)


@on_grids("1d-2")
def test_a_config_that_understates_the_layers_and_overstates_the_table(grid):
    dense = small("llama")
    dense.config.num_hidden_layers, dense.model.embed_tokens = 1, nn.Embedding(9, dense.config.hidden_size).to(DEVICE)
    model, ids = twin(dense, grid), torch.arange(8, device=DEVICE).view(2, 4)
    model.config.num_hidden_layers = dense.config.num_hidden_layers = 2
    same_step(model, dense, {"input_ids": ids, "labels": ids})


@may_warn
@on_grids("1d-2")
def test_a_family_that_flattens_its_tokens_and_has_no_plan(grid):
    two_steps(twin(dense := small("opt"), grid), dense)


@on_grids("1d-2")
def test_reduced_precision_is_left_as_it_was(grid):
    torch.set_float32_matmul_precision("high")
    try:
        assert tp.compare_with_dense(small("llama"), grid, tokens()).ok
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


@may_warn
@on_grids("1d-2")
def test_a_language_model_beside_a_vision_tower(grid):
    text = small("gemma3_text").config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 4, "vision_use_head": False}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=1, image_token_index=95
    )
    dense, inputs = transformers.Gemma3ForConditionalGeneration(config).to(DEVICE).eval(), tokens()
    nn.init.normal_(dense.model.multi_modal_projector.mm_input_projection_weight)
    inputs["input_ids"][:, 1], inputs["pixel_values"] = 95, torch.randn(2, 3, 8, 8).to(DEVICE)
    same_step(twin(dense, grid), dense, inputs)


@on_grids("1d-2")
def test_a_copy_is_a_model_of_its_own(grid):
    model = twin(dense := small("gpt_oss"), grid)
    clone = copy.deepcopy(model)
    same_step(clone, dense, tokens())
    assert all(p.grad is None for p in model.parameters())


@on_grids("1d-2")
def test_a_failure_names_an_untested_version(grid):
    model = small("llama")
    model.model.rotary_emb.inv_freq = None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys.modules["transformers"], "__version__", "9.1.0.dev0")
        tested = ".".join(map(str, compat.TESTED["transformers"]))
        message = f"no plan could be derived.*\n.*transformers 9.1.0.dev0 is newer than the tested {tested}"
        raises_everywhere(ValueError, message, lambda: tp.parallelize(model, grid))
