"""Adapters that are added to a parallelized model, loaded into it, or deleted from it."""

import copy
import functools
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

import fusedtp as tp

from support import DEVICE, combinations, from_all, on_grids, on_ranks, raises_everywhere, randn, same, soak, whole
from support.adapters import (
    EVEN,
    UNEVEN,
    adapted,
    lora,
    on_both,
    peft,
    perturbed,
    same_logits,
    same_state,
    same_steps,
    sharded_twins,
)
from support.models import (
    batch,
    compare_step,
    configuration,
    in_full_precision,
    tiny,
    train_together,
    transformers,
    twins,
)

# The first adapter, and the one that is added later.
PAIRS = {
    "same": lambda: (lora(), lora(r=2)),
    "more": lambda: (lora(["q_proj"]), lora(bias="all", lora_bias=True)),
    "dora": lambda: (lora(["q_proj", "o_proj"]), lora(use_dora=True)),
    "tables": lambda: (lora(["q_proj"]), lora(["embed_tokens", "lm_head", "up_proj"])),
    "copies": lambda: (lora(["q_proj"]), lora(["q_proj"], modules_to_save=["lm_head", "embed_tokens"])),
    "second copy": lambda: (lora(["q_proj"], modules_to_save=["lm_head"]), lora(modules_to_save=["lm_head"])),
    "tokens": lambda: (lora(["q_proj"]), lora(["v_proj"], trainable_token_indices=[3, 36, 20])),
    "more tokens": lambda: (lora(trainable_token_indices=[1, 30]), lora(trainable_token_indices=[3, 36, 20])),
    "whole dora": lambda: (lora(["embed_tokens"]), lora(["embed_tokens", "lm_head"], use_dora=True)),
}
GRIDS = ["1d-2", "1d-3-whole", "2d-4", "3d-1x2x2", "one"]
IN_CI = [("1d-2", "more"), ("1d-2", "copies"), ("1d-2", "tokens"), ("2d-4", "dora")]


def on_cases(test):
    in_soak = [(grid, pair) for grid in GRIDS for pair in PAIRS if (grid, pair) not in IN_CI]
    return combinations(grid=GRIDS, pair=list(PAIRS), in_soak=in_soak)(test)


def saved(dense, folder):
    if dist.get_rank() == 0:
        dense.save_pretrained(folder)
    dist.barrier()
    return folder


@on_cases
def test_adding_switching_and_deleting(grid, pair):
    first, second = PAIRS[pair]()
    models = twins(adapted(first, attention_bias=True, mlp_bias=True), grid)
    same_steps(*models)
    on_both(models, lambda model: model.add_adapter("other", copy.deepcopy(second)))
    same_state(*models)
    assert all(isinstance(parameter, DTensor) for parameter in models[0].parameters())
    same_steps(*models)
    on_both(models, lambda model: model.set_adapter("other"))
    train_together(*models, [batch(), batch(3, 5)])
    with models[0].disable_adapter(), models[1].disable_adapter():
        same_logits(*models)
    same_logits(copy.deepcopy(models[0]), models[1])
    on_both(models, lambda model: model.delete_adapter("default"))
    same_state(*models, 1e-9)
    same_steps(*models)
    same_state(*[model.merge_and_unload() for model in models], 1e-9)


@on_cases
def test_loading(grid, pair, tmp_path):
    first, second = PAIRS[pair]()
    options = {"attention_bias": True, "mlp_bias": True}
    folder, models = saved(perturbed(adapted(second, **options)), tmp_path), twins(adapted(first, **options), grid)
    on_both(models, lambda model: model.load_adapter(folder, "other", is_trainable=True, torch_device="cpu"))
    on_both(models, lambda model: model.set_adapter("other"))
    same_state(*models)
    same_steps(*models)


@on_grids("1d-2")
def test_loading_into_an_adapter_that_is_there(grid, tmp_path):
    model, dense = twins(adapted(lora()), grid)
    before = list(model.parameters())
    model.load_adapter(saved(adapted(lora()), tmp_path), "default", low_cpu_mem_usage=True)
    dense.load_adapter(tmp_path, "default", torch_device="cpu")
    same_state(model, dense)
    assert all(old is new for old, new in zip(before, model.parameters(), strict=True))


@on_grids("1d-2", soak("2d-4"))
@pytest.mark.parametrize("family", ["llama", soak("gpt2")])
def test_the_methods_of_transformers(grid, family, tmp_path):
    options = {"fan_in_fan_out": family == "gpt2"}
    folder = saved(perturbed(adapted(lora(**options), family)), tmp_path)
    models = twins(tiny(family, **UNEVEN), grid)
    on_both(models, lambda model: model.add_adapter(lora(use_dora=True, **options), "added"))
    same_state(*models)
    same_steps(*models)
    on_both(models, lambda model: (model.load_adapter(str(folder), "loaded"), model.set_adapter("loaded")))
    same_state(*models)
    same_steps(*models)
    on_both(models, lambda model: model.delete_adapter("added"))
    same_state(*models)
    on_both(models, lambda model: model.disable_adapters())
    same_logits(*models)


@pytest.mark.soak
@on_grids("1d-2")
@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_linears_that_are_not_split(grid, family):
    """They are the MLPs that the plan leaves out, and the low-rank projections of latent attention."""
    latent = {"q_lora_rank": 6, "kv_lora_rank": 6, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
    sizes = {"heads": 4, "kv_heads": 4} | ({} if family == "llama" else latent | {"first_k_dense_replace": 2})
    dense = adapted(lora(["o_proj"]), family, sizes)
    plan = {pattern: entry for pattern, entry in tp.derive_plan(dense, grid).items() if ".mlp" not in pattern}
    models = twins(dense, grid, plan=plan)
    targets = r".*self_attn\.\w+_proj\w*" + (r"|.*mlp\.\w+_proj" if family == "llama" else "")
    on_both(models, lambda model: model.add_adapter("other", lora(targets, use_dora=True)))
    on_both(models, lambda model: model.set_adapter("other"))
    same_state(*models)
    same_steps(*models)


@on_ranks(4)
@pytest.mark.parametrize("pair", ["dora", soak("same"), soak("copies"), soak("second copy")])
@pytest.mark.parametrize("used", [True, soak(False)])
def test_under_fully_shard(group, pair, used, tmp_path):
    first, second = PAIRS[pair]()
    models = sharded_twins(group, adapted(first, sizes=EVEN, tie_word_embeddings=False))
    if used:
        same_logits(*models)  # leaves the root's parameters gathered
    on_both(models, lambda model: model.add_adapter("other", copy.deepcopy(second)))
    same_state(*models)
    assert all(parameter.device_mesh.ndim == 2 for parameter in models[0].parameters())
    train_together(*models, [batch()])
    on_both(models, lambda model: model.set_adapter("other"))
    train_together(*models, [batch(), batch()])
    folder = saved(perturbed(adapted(second, sizes=EVEN, tie_word_embeddings=False)), tmp_path)
    on_both(models, lambda model: model.load_adapter(folder, "third", torch_device="cpu"))
    on_both(models, lambda model: (model.set_adapter("third"), model.delete_adapter("other")))
    same_state(*models, 1e-9)
    same_steps(*models)
    tokens = lora(trainable_token_indices={"embed_tokens": [1]})
    if pair != "copies":
        raises_everywhere(ValueError, "before fully_shard", lambda: models[0].add_adapter("tokens", tokens))
    same_logits(*models)


@pytest.mark.soak
@on_ranks(4)
def test_new_units_average_over_the_grids_with_the_models_policy(group):
    policies = {"mp_policy": MixedPrecisionPolicy(torch.float32)}
    models = model, dense = sharded_twins(group, adapted(lora(), sizes=EVEN), policies=policies)
    on_both(models, lambda model: (model.add_adapter("other", lora(use_dora=True)), model.set_adapter("other")))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    ids = batch()["input_ids"]
    own = ids.chunk(2)[group.rank() // 2]
    output = model.train()(input_ids=own, labels=own)
    assert output.logits.dtype == torch.float32
    output.loss.backward()
    dense(input_ids=ids, labels=ids).loss.backward()
    for ours, theirs in zip(model.parameters(), dense.parameters(), strict=True):
        if theirs.requires_grad:
            same(ours.grad, theirs.grad, 1e-4)


@on_grids("1d-2")
def test_a_failure_is_raised_everywhere_and_changes_nothing(grid, tmp_path):
    model, dense = twins(adapted(lora(["q_proj"])), grid, fused_loss=True)
    folder, rank, before = saved(adapted(lora()), tmp_path / "good"), dist.get_rank(), repr(model)
    (folder / "alone").mkdir(exist_ok=True)
    (folder / "alone" / f"{rank}.json").write_text((folder / "adapter_config.json").read_text())
    wide = saved(adapted(lora(), sizes=EVEN), tmp_path / "wide")
    for kind, match, call in [
        (ValueError, "on rank 1", lambda: model.load_adapter(folder / "alone" if rank else folder, "x")),
        (RuntimeError, "size mismatch", lambda: model.load_adapter(wide, "x")),
        (RuntimeError, "size mismatch", lambda: model.load_adapter(wide, "default")),
        (ValueError, "same adapter on every rank", lambda: model.add_adapter("x", lora(r=1 + rank))),
        (ValueError, "not found", lambda: model.add_adapter("x", lora(["nothing"]))),
        (ValueError, "init_lora_weights='pissa'", lambda: model.add_adapter("x", lora(init_lora_weights="pissa"))),
        (ValueError, "fused_loss=True", lambda: model.add_adapter("x", lora(["lm_head", "k_proj"]))),
        (ValueError, "to leave out.*mlp", lambda: model.add_adapter("x", lora(["q_proj"], modules_to_save=["mlp"]))),
    ]:
        raises_everywhere(kind, match, call)
        assert (repr(model), list(model.peft_config)) == (before, ["default"])
    same_state(model, dense)
    torch.manual_seed(0)  # the ranks have drawn different adapters
    inputs = batch()
    same(model(**inputs).loss, dense(**inputs).loss, 1e-6)
    on_both((model, dense), lambda each: (each.add_adapter("x", lora()), each.set_adapter("x")))
    same(model(**inputs).loss, dense(**inputs).loss, 1e-6)


@on_grids("1d-2")
def test_a_deleted_adapter_is_freed(grid):
    model = tp.parallelize(adapted(lora(["q_proj"])), grid)
    model.add_adapter("other", lora(use_dora=True))
    model.set_adapter("other")
    model(**batch()).loss.backward()
    watched = [weakref.ref(p) for name, p in model.named_parameters() if ".other." in name]
    model.delete_adapter("other")
    model(**batch())
    gc.collect()
    assert watched and not any(each() is not None for each in watched)


@on_grids("1d-2")
def test_dropout_of_a_later_adapter_keeps_the_replicas_equal(grid):
    model = tp.parallelize(adapted(lora(["q_proj"])), grid).train()
    model.add_adapter("other", lora(["lm_head", "o_proj", "up_proj"], lora_dropout=0.5))
    model.set_adapter("other")
    inputs = batch(3, 5)
    losses = [model(**inputs).loss for _ in range(2)]
    losses[0].backward()
    assert losses[0] != losses[1] and len(set(from_all(losses[0].item()))) == 1
    gradients = [whole(p.grad).tolist() for p in model.parameters() if p.requires_grad]
    assert all(each == gradients for each in from_all(gradients))


@on_grids("1d-2")
def test_on_the_meta_device(grid):
    model = tp.parallelize(adapted(lora(["q_proj"])).to("meta"), grid)
    with torch.device("meta"):
        model.add_adapter("other", lora(use_dora=True, trainable_token_indices=[2]))
    assert all(isinstance(parameter, DTensor) and parameter.is_meta for parameter in model.parameters())


@pytest.mark.soak
@on_grids("1d-2")
@pytest.mark.parametrize("how", ["linear", "cat"])
def test_combining_adapters(grid, how):
    models = twins(adapted(lora()), grid)
    on_both(models, lambda model: model.add_adapter("other", lora(["q_proj", "down_proj"])))
    on_both(models, lambda model: model.add_weighted_adapter(["default", "other"], [0.3, 0.6], "both", how))
    on_both(models, lambda model: model.set_adapter("both"))
    same_state(*models)
    same_steps(*models)


@pytest.mark.soak
@on_ranks(4)
def test_an_encoder_of_images(group):
    """Only the grids whose batch has an image would call a new unit inside the encoder."""
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**vision, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=configuration("llama", **EVEN), image_token_index=39, vision_feature_layer=-1
    )
    dense = in_full_precision(transformers.LlavaForConditionalGeneration(config).double().to(DEVICE))
    dense, inputs = peft.get_peft_model(dense, lora(["down_proj"])), batch(2, 6)
    inputs["input_ids"][:, :4] = 39
    models = twins(dense, tp.Grid("1d"))
    sharded = sharded_twins(group, dense)[0]
    on_both(models, lambda model: (model.add_adapter("other", lora(use_dora=True)), model.set_adapter("other")))
    compare_step(*models, inputs | {"pixel_values": randn(2, 3, 8, 8)})
    for targets in (["fc1"], ["linear_1"]):
        raises_everywhere(ValueError, "encoders beside", functools.partial(sharded.add_adapter, "x", lora(targets)))
    sharded.add_adapter("x", lora(["up_proj"], modules_to_save=["lm_head"]))


@pytest.mark.soak
@on_grids("1d-2", "1d-2-whole")
def test_with_a_plan_that_no_trial_verifies(grid):
    dense = adapted(lora(["q_proj", "embed_tokens"]))
    plan = {
        pattern: entry for pattern, entry in tp.derive_plan(dense, grid).items() if pattern and ".mlp" not in pattern
    }
    models = twins(dense, grid, plan=plan)
    on_both(
        models, lambda model: model.add_adapter("other", lora(["embed_tokens", "k_proj", "up_proj"], use_dora=True))
    )
    same_steps(*models)
    on_both(models, lambda model: model.set_adapter("other"))
    same_steps(*models)
