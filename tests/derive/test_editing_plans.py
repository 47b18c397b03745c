"""`derive_plan`: what a plan prints, which edits `parallelize` takes, and how often a kind of layer is tried."""

import collections
import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fusedtp as tp
from fusedtp._core.wrappers import wrappers_of
from fusedtp.plan import Block, Column, Copied, Gather, Norm, Row, Split, Verify, Whole

from support import DEVICE, on_grids, raises_everywhere
from support.families import same_step, small, tokens, transformers, twin, two_steps

pytestmark = pytest.mark.filterwarnings("ignore:parallelize")
LAYERS = "model.layers.*"


def deep(family, layers, **overrides):
    config = small(family, **overrides).config.to_dict()
    if kinds := config.get("layer_types"):
        config["layer_types"] = (kinds * layers)[:layers]
    config = transformers.AutoConfig.for_model(**config | {"num_hidden_layers": layers})
    return transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).eval()


def without(plan, *words):
    return {pattern: entry for pattern, entry in plan.items() if not any(word in pattern for word in words)}


def outline(model):
    """All that a conversion does to each module."""
    return [
        (
            type(module).__name__,
            [type(each).__name__ for each in wrappers_of(module)],
            len(module._forward_pre_hooks),
            [parameter.placements for parameter in module.parameters(recurse=False)],
        )
        for module in model.modules()
    ]


@on_grids("1d-2")
@pytest.mark.parametrize("family", ["llama", "gpt2", "olmo2", "deepseek_v3", "gpt_oss", "llama4_text", "opt"])
def test_a_plan_given_back_does_what_no_plan_does(grid, family):
    dense = small(family)
    pasted = eval(repr(tp.derive_plan(dense, grid)), vars(tp.plan))
    model = twin(dense, grid, plan=pasted, fused_loss=True)
    assert outline(model) == outline(twin(dense, grid, fused_loss=True))
    same_step(model, dense, tokens(3, 7), logits=False)
    raises_everywhere(ValueError, "output_attentions=False", lambda: model(**tokens(), output_attentions=True))


@on_grids("1d-2")
def test_a_plan_prints_its_entries_and_a_summary(grid):
    model = deep("llama", 12).to("meta")
    if dist.get_rank() == 0:  # one rank may ask alone
        plan = tp.derive_plan(model, grid)
        lines = str(plan).splitlines()
        assert len(lines) < 20 and "'model.layers.*.mlp.up_proj': Column()" in lines
        assert lines[-3].startswith("Not split: only vectors") and "are split" in lines[-2] and "(50." in lines[-1]
        for pattern in [pattern for pattern in plan if ".mlp" in pattern or pattern == "model.layers.0"]:
            del plan[pattern]
        assert "Not split: model.layers.*.mlp.\n" in str(plan) and "whole, since the plan has no Split" in str(plan)
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())
    assert "'model.layers.*.mamba': Whole()" in str(tp.derive_plan(small("jamba"), grid))
    assert "experts does not take split activations" in str(tp.derive_plan(small("llama4_text"), grid))
    mixed = tp.derive_plan(deep("deepseek_v3", 4), grid)
    assert isinstance(mixed["model.layers.0.mlp"], Block) and f"{LAYERS}.mlp.experts" in mixed


def one_mlp_less(plan):
    mlps = {pattern.replace("*", "0|1|3"): entry for pattern, entry in plan.items() if ".mlp" in pattern}
    return without(plan, ".mlp") | mlps


EDITS = {
    "regather": lambda plan: plan | {f"{LAYERS}.mlp.up_proj": Column(regather=True)},
    "no MLPs": lambda plan: without(plan, ".mlp"),
    "one MLP less": one_mlp_less,
    "whole attention": lambda plan: without(plan, "self_attn") | {f"{LAYERS}.self_attn": Whole()},
    "stock norms": lambda plan: without(plan, "norm") | {"model.norm": Gather()},
    "whole tables": lambda plan: without(plan, "embed_tokens", "lm_head"),
    "whole activations": lambda plan: without(plan, "layers.0") | {"model.norm": Norm()},
    "not verified": lambda plan: {pattern: entry for pattern, entry in plan.items() if pattern},
}


@on_grids("1d-2")
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_is_followed(grid, edit):
    dense = deep("llama", 4)
    model = twin(dense, grid, plan=EDITS[edit](tp.derive_plan(dense, grid)))
    layer = model.model.layers[2]
    assert isinstance(layer.mlp.up_proj, tp.ColumnLinear) == ("MLP" not in edit)
    assert getattr(layer.mlp.up_proj, "regather", False) == (edit == "regather")
    assert isinstance(layer.self_attn.o_proj, tp.RowLinear) == (edit != "whole attention")
    assert isinstance(layer.input_layernorm, tp.RMSNorm) == (edit != "stock norms")
    assert isinstance(model.lm_head, tp.ColumnLinear) == (edit != "whole tables")
    two_steps(model, dense, [tokens(), tokens(3, 7)])


@on_grids("1d-2")
def test_an_edit_that_would_be_wrong_is_refused(grid):
    model = deep("llama", 3)
    plan, attention = tp.derive_plan(model, grid), f"{LAYERS}.self_attn"
    for edited, message in [
        (without(plan, "self_attn"), r"expected Whole\(\) for 'model.layers.0.self_attn'.*got no entry"),
        (without(plan, "up_proj"), r"expected Column\(\) for 'model.layers.0.mlp.up_proj'"),
        (without(plan, "layers.0"), r"expected Norm\(\) for 'model.norm'.*the plan has no Split"),
        (without(plan, "layers.0") | {"model.layers.1": Split()}, "expected no entry for 'model.layers.1'"),
        (plan | {f"{attention}.o_proj": Row(head_dim=1)}, r"expected Row\(head_dim=8\)"),
        (plan | {attention: dataclasses.replace(plan[attention], per_sample=())}, "expected Block.*attention_mask"),
        (plan | {f"{LAYERS}.mlp.act_fn": Copied("whole")}, r"expected no entry .* got Copied"),
        (plan | {"model": Verify()}, "expected no entry for 'model'"),
    ]:
        raises_everywhere(ValueError, message, lambda: tp.parallelize(model, grid, edited))
    edited = EDITS["regather"](plan) if dist.get_rank() else plan
    raises_everywhere(ValueError, "disagree on the digest of the plan", lambda: tp.parallelize(model, grid, edited))
    model.model.layers[2].mlp.act_fn = nn.Softmax(-1)  # the plan was derived for another model
    raises_everywhere(ValueError, r"expected .* for 'model.layers.\d.mlp'", lambda: tp.parallelize(model, grid, plan))
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())


@on_grids("1d-2")
def test_without_verify_what_needs_a_trial_is_refused(grid):
    for family in ("mixtral", "olmo2", "deepseek_v3"):
        plan = EDITS["not verified"](tp.derive_plan(model := small(family), grid))
        raises_everywhere(ValueError, r"only in a plan with Verify\(\)", lambda: tp.parallelize(model, grid, plan))
    plan = EDITS["whole activations"](tp.derive_plan(dense := small("llama"), grid))
    model = twin(dense, grid, plan=EDITS["not verified"](without(plan, "self_attn")))
    raises_everywhere(ValueError, "got the same whole tensor on every rank", lambda: model(**tokens()))


@on_grids("2d-4")
def test_a_plan_for_another_grid_works_or_is_refused(grid):
    line = tp.Grid("1d")
    same_step(twin(dense := small("llama"), grid, plan=tp.derive_plan(dense, line)), dense, tokens())
    plan = tp.derive_plan(model := small("mixtral"), line)
    raises_everywhere(ValueError, r"expected Grid\('1d'\)", lambda: tp.parallelize(model, grid, plan))


@on_grids("1d-2")
@pytest.mark.parametrize(("family", "kinds"), [("llama", 1), ("gemma2", 2), ("mixtral", 1)])
def test_each_kind_of_layer_is_tried_once(grid, family, kinds):
    model, runs = deep(family, 8), collections.Counter()
    attention = type(model.model.layers[0].self_attn)

    class Counted(attention):
        def forward(self, hidden_states, *args, **kwargs):
            runs[self.layer_idx] += 1
            return super().forward(hidden_states, *args, **kwargs)

    for layer in model.model.layers:
        layer.self_attn.__class__ = Counted
    tp.derive_plan(model, grid)
    # Each layer runs once in training mode and once in evaluation mode, which shows its kind.
    assert [runs[index] > 2 for index in range(8)] == [index < kinds for index in range(8)]


class MixesInOneLayer(transformers.models.llama.modeling_llama.LlamaMLP):
    def forward(self, x):
        return super().forward(x.cumsum(1) if self.layer_idx == 3 else x)


@on_grids("1d-2")
def test_a_layer_that_differs_only_by_its_index_is_tried(grid):
    dense = deep("llama", 5)
    for index, layer in enumerate(dense.model.layers):
        layer.mlp.__class__, layer.mlp.layer_idx = MixesInOneLayer, index
    same_step(twin(dense, grid), dense, tokens())


class DropsBetweenLayers(transformers.LlamaModel):
    def forward(self, input_ids, **options):
        x = self.embed_tokens(input_ids)
        angles = self.rotary_emb(x, torch.arange(x.shape[1], device=x.device)[None])
        for layer in self.layers:
            x = nn.functional.dropout(layer(x, position_embeddings=angles), 0.1, self.training)
        return transformers.modeling_outputs.BaseModelOutput(self.norm(x))


@on_grids("1d-2")
def test_dropout_between_the_layers_keeps_activations_whole(grid):
    model = DropsBetweenLayers(copy.deepcopy(small("llama").config))
    assert "whole, since it draws random numbers between its layers" in str(tp.derive_plan(model, grid))
