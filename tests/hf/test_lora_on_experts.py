"""LoRA on stacked experts and on routers, which PEFT calls `target_parameters`."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode

import fusedtp as tp

from support import DEVICE, combinations, on_grids, on_rank_0, on_ranks, raises_everywhere, soak, whole
from support.adapters import lora, on_both, peft
from support.families import near, small, tokens, transformers, twin, two_batches
from support.trainers import in_one_process, isolated, outcome, same_outcome, trainer_for

pytestmark = pytest.mark.filterwarnings("ignore:parallelize")
LAYOUTS = pytest.mark.parametrize("layout", ["whole", "split"])
BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def qwen(experts=6, width=16):
    sizes = {"hidden_size": 24, "num_attention_heads": 6, "num_key_value_heads": 6, "head_dim": 4, "vocab_size": 96}
    sizes |= {"num_experts": experts, "moe_intermediate_size": width, "num_experts_per_tok": 2, "num_hidden_layers": 2}
    config = transformers.Qwen3MoeConfig(**sizes, initializer_range=0.1, experts_implementation="eager")
    return transformers.Qwen3MoeForCausalLM(config).to(DEVICE).eval()


def twins(grid, layout, config=None, base=None, **options):
    dense = peft.get_peft_model(base or qwen(), config or lora())
    return twin(dense, grid, experts=layout, **options), dense


def same_gradients(model, dense):
    """PEFT's forward changes the order of the dense model's parameters, so they are matched by name."""
    ours, theirs = dict(model.named_parameters()), dict(dense.named_parameters())
    assert set(ours) == set(theirs)
    for name, parameter in theirs.items():
        assert (ours[name].grad is None) == (parameter.grad is None), name
        if parameter.grad is not None:
            near(ours[name].grad, parameter.grad, name, 1e-5)
    assert any("lora_" in name and parameter.grad is not None for name, parameter in theirs.items())


def same_steps(model, dense, **options):
    for inputs in two_batches():
        for each in (model, dense):
            each.zero_grad()
            each(**inputs, **options).loss.backward()
        same_gradients(model, dense)


@torch.no_grad()
def same_logits(model, dense):
    inputs = tokens()
    near(model(**inputs).logits, dense(**inputs).logits, "the logits")


@combinations(
    grid=["1d-2", "1d-3", "1d-2-whole", "one"],
    layout=["whole", "split"],
    in_soak=[(grid, layout) for grid in ("1d-3", "1d-2-whole", "one") for layout in ("whole", "split")],
)
def test_all_linear_adapts_the_experts_and_the_router(grid, layout):
    model, dense = twins(grid, layout, base=qwen(experts=4, width=14))  # on 3 ranks, one has no expert
    assert {name.split(".")[-1] for name in dense.targeted_parameter_names} == {"weight", "gate_up_proj", "down_proj"}
    same_steps(model, dense, output_router_logits=True)
    experts, ranks = model.get_decoder().layers[0].mlp.experts, dist.get_world_size()
    for parameter in experts.parameters() if ranks == 2 else ():
        assert parameter.to_local().numel() == parameter.numel() // 2


@on_grids("1d-2")
@pytest.mark.parametrize("layout", [soak("whole"), "split"])
@pytest.mark.parametrize("family", ["gpt_oss", *map(soak, ["mixtral", "deepseek_v3", "nemotron_h", "qwen2_moe"])])
def test_other_families_with_patterns_and_a_base_that_trains(grid, layout, family):
    base = small(family)
    targets = {".".join(name.split(".")[-2:]) for name, p in base.named_parameters() if p.dim() > 1}
    targets = [name for name in targets if name.startswith(("experts.", "router.", "gate."))]
    config = lora(["o_proj"], target_parameters=targets, rank_pattern={"experts.down_proj": 2}, use_rslora=True)
    config.alpha_pattern = {"experts.down_proj": 3}
    models = twins(grid, layout, config, base)
    same_steps(*models)
    for each in models:
        each.requires_grad_()
    same_steps(*models)


@pytest.mark.soak
@on_grids("1d-2")
def test_experts_that_take_every_token(grid):
    same_steps(*twins(grid, "auto", lora([], target_parameters=[*BOTH, "router.weight"]), small("llama4_text")))


class Largest(TorchDispatchMode):
    """Finds the largest stack of matrices that an operator makes on this rank."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if type(result) is torch.Tensor:
            self.size = max(self.size, result.untyped_storage().nbytes() // result.itemsize)
        return result


@on_grids("1d-2")
@LAYOUTS
def test_no_rank_makes_a_whole_parameter(grid, layout):
    base = qwen(width=64)
    base.set_experts_implementation("grouped_mm")
    size = base.model.layers[0].mlp.experts.gate_up_proj.numel()
    model, dense = twins(grid, layout, base=base)
    same_steps(model, dense)
    with Largest() as largest:
        model(**tokens()).loss.backward()
        model.merge_adapter(safe_merge=True)
        model.unmerge_adapter()
    assert largest.size == size // 2


@on_grids("1d-2")
@LAYOUTS
@pytest.mark.parametrize("reentrant", [False, soak(True)])
def test_checkpointing(grid, layout, reentrant):
    model, dense = twins(grid, layout)
    model.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": reentrant})
    same_steps(model.train(), dense.train())


@on_grids("1d-2")
@pytest.mark.parametrize("layout", ["whole", soak("split")])
def test_later_adapters(grid, layout, tmp_path):
    """The first adapter leaves the experts alone, so the second one wraps them after `parallelize`."""
    models = model, dense = twins(grid, layout, lora(["q_proj"]))
    for name, rank in (("a", 2), ("b", 3)):
        on_both(models, lambda each: each.add_adapter(name, lora(r=rank)))
    for active in (["a"], ["a", "b"], ["default"]):
        on_both(models, lambda each: each.base_model.set_adapter(active))
        same_steps(*models)
    on_both(models, lambda each: each.set_adapter("b"))
    with model.disable_adapter(), dense.disable_adapter():
        same_logits(*models)

    model.save_pretrained(tmp_path)
    same_logits(model, peft.PeftModel.from_pretrained(copy.deepcopy(dense).unload(), tmp_path / "b"))
    on_both(models, lambda each: (each.load_adapter(tmp_path / "a", "c", is_trainable=True), each.set_adapter("c")))
    on_both(models, lambda each: each.delete_adapter("a"))
    same_steps(*models)


@on_grids("1d-2", soak("1d-3"))
@LAYOUTS
def test_merging(grid, layout):
    model, dense = twins(grid, layout, base=qwen(experts=4))
    model.merge_adapter()
    same_logits(model, dense)
    with model.disable_adapter(), dense.disable_adapter():  # PEFT unmerges inside the forward pass
        same_logits(model, dense)
    same_steps(model, dense)
    prompt = {"input_ids": tokens()["input_ids"], "max_new_tokens": 3}
    assert model.generate(**prompt).equal(dense.generate(**prompt))
    model, dense = model.merge_and_unload(safe_merge=True), dense.merge_and_unload()
    same_logits(model, dense)
    torch.testing.assert_close(tp.full_state_dict(model), dict(dense.cpu().state_dict()))


@on_grids("1d-2")
def test_a_merge_that_fails_on_one_rank_changes_nothing(grid):
    dense = peft.get_peft_model(qwen(), lora())
    dense.get_decoder().layers[0].mlp.experts.lora_A["default"].weight.data[-1] = torch.nan  # of the last expert
    layer = twin(dense, grid, experts="whole").get_decoder().layers[0].mlp.experts
    before = whole(layer.get_param()).clone()
    raises_everywhere(ValueError, "NaNs detected.*on rank 1", lambda: layer.merge(safe_merge=True))
    assert not layer.merged and whole(layer.get_param()).equal(before)


@on_ranks(4)
@pytest.mark.parametrize("layout", ["whole", soak("split")])
def test_from_pretrained_on_two_grids(group, layout, tmp_path):
    grid, base = tp.Grid(ranks=2), qwen(experts=4)
    on_rank_0(lambda: base.save_pretrained(tmp_path))
    options = {"experts": layout, "experts_implementation": "eager"}
    torch.manual_seed(dist.get_rank())
    model = tp.from_pretrained(tmp_path, grid, peft_config=lora(), **options)
    torch.manual_seed(0)
    dense, batches = peft.get_peft_model(base.cpu(), lora()).to(DEVICE), two_batches()
    for _ in range(2):
        model(**batches[grid.index]).loss.backward()
        (sum(dense(**each).loss for each in batches) / 2).backward()
        same_gradients(model, dense)
    raises_everywhere(ValueError, "on experts.*before fully_shard", lambda: model.add_adapter("other", lora()))
    model.save_pretrained(tmp_path / "adapter")
    same_logits(model, peft.PeftModel.from_pretrained(copy.deepcopy(dense).unload(), tmp_path / "adapter"))
    same_logits(model.merge_and_unload(), dense)

    policy = MixedPrecisionPolicy(torch.bfloat16)
    torch.manual_seed(0)
    model = tp.from_pretrained(tmp_path, grid, peft_config=lora(), mp_policy=policy, **options)
    (loss := model(**batches[0]).loss).backward()
    assert loss.item() == pytest.approx(dense(**batches[0]).loss.item(), rel=0.02)


@pytest.mark.soak
@on_grids("1d-2")
@LAYOUTS
@isolated
def test_trainer(grid, layout, tmp_path):
    dense = peft.get_peft_model(qwen(), lora())
    expected = in_one_process(
        lambda: outcome(trainer_for(copy.deepcopy(dense), tmp_path / "dense", transformers.Trainer))
    )
    options = {"save_strategy": "steps", "save_steps": 2}
    same_outcome(outcome(trainer_for(twin(dense, grid, experts=layout), tmp_path, **options)), expected, 1e-3)
    resumed = trainer_for(twin(dense, grid, experts={"whole": "split", "split": "whole"}[layout]), tmp_path / "again")
    logs, state = outcome(resumed, resume_from_checkpoint=tmp_path / "checkpoint-2")
    same_outcome((logs[:4], state), (expected[0][:4], expected[1]), 1e-3)


@on_grids("1d-2")
def test_half_precision_weights_with_float32_factors(grid):
    model, dense = twins(grid, "whole", base=qwen().bfloat16())
    losses = [each(**inputs).loss for inputs in [tokens()] for each in (model, dense)]
    losses[0].backward()
    assert losses[0].item() == pytest.approx(losses[1].item(), rel=0.02)
    merged = [each.merge_and_unload().model.layers[0].mlp.experts.down_proj for each in (model, dense)]
    torch.testing.assert_close(whole(merged[0]), merged[1], rtol=2**-8, atol=0)


@pytest.mark.soak
@on_grids("1d-2")
def test_a_plan_of_the_users_own_leaves_the_experts_whole(grid):
    plan = {"base_model.model.model.embed_tokens": tp.plan.Embed("whole")}
    model, dense = twins(grid, "auto", plan=plan)
    model.activation_checkpointing_enable()
    same_steps(model.train(), dense.train())


@on_grids("1d-2")
def test_a_derived_plan_and_a_hook(grid):
    dense, seen = peft.get_peft_model(qwen(), lora()), []
    model = twin(dense, grid, plan=tp.derive_plan(dense, grid))
    for each in (model, dense):
        each.get_decoder().layers[0].mlp.experts.register_forward_hook(lambda _, args, y: seen.append(y))
    same_steps(model, dense)
    near(*seen[-2:], "the experts' output")


@on_grids("1d-2")
@pytest.mark.parametrize("target", ["q_proj.weight", "embed_tokens.weight", "lm_head.weight"])
def test_the_parameter_of_a_sharded_layer_is_refused(grid, target):
    config = functools.partial(lora, [], target_parameters=[target])
    raises_everywhere(ValueError, "Name a linear .* in target_modules", lambda: twins(grid, "auto", config()))
    model, dense = twins(grid, "auto", lora(["k_proj"]))
    raises_everywhere(ValueError, "Name a linear .* in target_modules", lambda: model.add_adapter("other", config()))
    same_steps(model, dense)


@pytest.mark.soak
@on_ranks(4)
def test_a_unit_inside_the_wrapper_is_refused(group):
    model, _ = twins(grid := tp.Grid(ranks=2), "split")
    for unit in (model.get_decoder().layers[0].mlp.experts.get_base_layer(), model):
        fully_shard(unit, mesh=grid.data_mesh)
    raises_everywhere(ValueError, "got one inside", lambda: model(**tokens()))
