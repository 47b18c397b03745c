"""`tp.from_pretrained` gives the model that Transformers gives, and each rank reads only its blocks."""

import copy
import functools
import json
import shutil
import socket
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy

import fusedtp as tp
from fusedtp.checkpoint.stored_tensors import StoredTensor
from fusedtp.hf.pretrained import opening

from support import DEVICE, from_all, on_grids, on_rank_0, on_ranks, raises_everywhere, soak, whole
from support.families import DENSE, MIXTURES, near, same_step, sampled, small, tokens, transformers

peft = pytest.importorskip("peft")
safetensors = pytest.importorskip("safetensors.torch")
CAUSAL, WITH_IMAGES = transformers.AutoModelForCausalLM, transformers.AutoModelForImageTextToText


def stored(folder, family="llama", dtype=torch.float32, shard="20KB", **sizes):
    """Writes a small model with random weights, in several files."""
    model = small(family, **sizes).to("cpu", dtype)
    on_rank_0(lambda: model.save_pretrained(folder, max_shard_size=shard))
    return folder


def edit(file, change):
    """Lets `change` alter the content of a safetensors or JSON file."""

    def write():
        is_json = file.suffix == ".json"
        change(content := json.loads(file.read_text()) if is_json else safetensors.load(file.read_bytes()))
        file.write_bytes(json.dumps(content).encode() if is_json else safetensors.save(content))

    on_rank_0(write)


def both(folder, grid, model_class=CAUSAL, peft_config=None, ours=None, **options):
    """Our model, made with another seed on each rank, and the dense one, made with rank 0's seed."""
    torch.manual_seed(dist.get_rank())
    model = tp.from_pretrained(folder, grid, model_class, copy.deepcopy(peft_config), **options, **ours or {})
    torch.manual_seed(0)
    dense = model_class.from_pretrained(folder, **options)
    dense = (peft.get_peft_model(dense, peft_config) if peft_config else dense).to(DEVICE)
    same_model(model, dense)
    return model, dense


def same_model(model, dense):
    assert isinstance(model, type(dense))
    assert model.config.to_dict() == dense.config.to_dict()
    assert model.training == dense.training
    for listing in ("named_parameters", "named_buffers"):  # they list a tied tensor once
        ours, theirs = dict(getattr(model, listing)()), dict(getattr(dense, listing)())
        assert list(ours) == list(theirs)
        for name, expected in theirs.items():
            actual = whole(ours[name])
            assert type(actual) in (torch.Tensor, torch.nn.Parameter), name
            assert (actual.dtype, ours[name].requires_grad) == (expected.dtype, expected.requires_grad), name
            assert torch.equal(actual, expected), name


def lora(**options):
    return peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM", **options)


# The model is Transformers'


@on_grids("1d-2")
@pytest.mark.parametrize(
    "family", ["llama", "gpt2", *DENSE, *MIXTURES, *map(soak, ["gpt_oss", "deepseek_v3", "qwen2"])]
)
def test_a_family_has_the_dense_loss_and_gradients(grid, family, tmp_path):
    same_step(*both(stored(tmp_path, family), grid), tokens())


@on_grids("1d-3", "2d-4", soak("3d-2x3x1"), soak("2.5d-2x2x2"))
def test_blocks_of_other_grids(grid, tmp_path):
    same_step(*both(stored(tmp_path, "phi3"), grid), tokens())


@on_grids("1d-2")
@pytest.mark.parametrize("family", ["gemma3", "llava"])
def test_images(grid, family, tmp_path):
    model, dense = both(stored(tmp_path, family), grid, WITH_IMAGES)
    inputs = sampled(dense)
    assert "pixel_values" in inputs
    same_step(model, dense, inputs)


@on_grids("1d-2")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lora_starts_as_in_dense(grid, dtype, tmp_path):
    folder = stored(tmp_path, dtype=dtype)
    both(folder, grid, peft_config=lora())
    model, dense = both(folder, grid, peft_config=lora(init_lora_weights=False), dtype=torch.float32)
    same_step(model, dense, tokens())


PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 4}
ADAPTERS = {
    "dora": lora(use_dora=True, init_lora_weights=False),
    "tokens": lora(trainable_token_indices=[3, 90]),
    "saved head": lora(modules_to_save=["lm_head"]),
    "prompt": peft.PromptTuningConfig(**PROMPT, prompt_tuning_init="SAMPLE_VOCAB"),
    "prefix": peft.PrefixTuningConfig(**PROMPT),
    "vera": peft.VeraConfig(task_type="CAUSAL_LM", r=4, init_weights=False),
}


@on_ranks(soak(2), 4)
@pytest.mark.parametrize("kind", ["dora", "prompt", *map(soak, ["tokens", "saved head", "prefix", "vera"])])
@pytest.mark.filterwarnings("ignore:parallelize")
def test_other_adapters_start_as_in_dense(group, kind, tmp_path):
    grid, folder = tp.Grid(ranks=2), stored(tmp_path, dtype=torch.bfloat16, tie_word_embeddings=kind == "tokens")
    model, dense = both(folder, grid, peft_config=copy.deepcopy(ADAPTERS[kind]), dtype=torch.float32)
    same_step_on_own_batches(model, dense, grid, [tokens() for _ in range(grid.count)])


@on_grids("1d-2")
@pytest.mark.parametrize("adapter", [None, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)])
def test_a_new_head_starts_as_in_dense(grid, adapter, tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    model, dense = both(stored(tmp_path), grid, kind, adapter, num_labels=3, pad_token_id=0)
    same_step(model, dense, tokens() | {"labels": torch.tensor([2, 0], device=DEVICE)})


@on_grids("1d-2")
def test_the_dtype_and_the_generation_config(grid, tmp_path):
    folder = stored(tmp_path, "deepseek_v3", torch.bfloat16)  # its routers' biases stay in float32
    edit(folder / "generation_config.json", lambda settings: settings.update(eos_token_id=[2, 7, 9]))
    for dtype in ("auto", torch.float16, "float32"):
        model, dense = both(folder, grid, dtype=dtype)
        assert model.generation_config == dense.generation_config
        assert model.generation_config.eos_token_id == [2, 7, 9]
        assert type(model) is transformers.DeepseekV3ForCausalLM


@on_grids("1d-2")
@pytest.mark.parametrize("head", ["absent", "equal", "different"])
def test_ties(grid, head, tmp_path):
    folder = stored(tmp_path, shard="1GB", tie_word_embeddings=True)
    if head != "absent":
        table = "model.embed_tokens.weight"
        edit(folder / "model.safetensors", lambda all: all.update({"lm_head.weight": all[table] + (head != "equal")}))
    model, dense = both(folder, grid)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == (head != "different")
    same_step(model, dense, tokens())


@on_grids("1d-2")
def test_bin_files_variants_and_renamed_keys(grid, tmp_path):
    dense = small("llama", tie_word_embeddings=True).cpu()
    state = {key.replace("mlp", "ffn"): value for key, value in dense.state_dict().items()}
    on_rank_0(lambda: dense.config.save_pretrained(tmp_path / "part"))
    on_rank_0(lambda: torch.save(state, tmp_path / "part" / "pytorch_model.old.bin"))
    options = {"subfolder": "part", "variant": "old", "key_mapping": {"ffn": "mlp"}}
    both(tmp_path, grid, transformers.LlamaForCausalLM, **options)
    both(tmp_path, grid, **options)


@on_grids("1d-2")
def test_a_revision(grid, tmp_path):
    repository = tmp_path / "models--team--model"
    for branch, commit in {"main": "a" * 40, "older": "b" * 40}.items():
        stored(repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        on_rank_0(lambda: (repository / "refs" / branch).write_text(commit))
    options = {"cache_dir": tmp_path, "local_files_only": True}
    older, main = (both("team/model", grid, **options, **which)[1] for which in ({"revision": "older"}, {}))
    assert not torch.equal(older.lm_head.weight, main.lm_head.weight)


@on_grids("1d-2")
def test_the_folder_of_an_adapter(grid, tmp_path):
    base = CAUSAL.from_pretrained(stored(tmp_path / "base"))
    adapted = peft.get_peft_model(base, lora(init_lora_weights=False))
    on_rank_0(lambda: adapted.save_pretrained(tmp_path / "adapter"))
    model, _ = both(tmp_path / "adapter", grid)
    near(model(**(inputs := tokens())).logits, adapted.to(DEVICE)(**inputs).logits, "logits")
    edit(tmp_path / "adapter" / "adapter_model.safetensors", lambda tensors: tensors.popitem())
    raises_everywhere(
        ValueError, "the adapter .* lacks .*lora_", lambda: tp.from_pretrained(tmp_path / "adapter", grid)
    )


@on_grids("1d-2")
@pytest.mark.filterwarnings("ignore:parallelize")
def test_the_text_part_of_a_model_with_images(grid, tmp_path):
    folder, text_only = stored(tmp_path, "llama4", shard="1GB"), transformers.Llama4ForCausalLM
    edit(folder / "config.json", lambda config: config.update(attn_implementation="flash_attention_2"))
    options = {"attn_implementation": "eager", "code_revision": "main"}
    assert type(both(folder, grid, **options)[0]) is text_only
    both(folder, grid, config=transformers.AutoConfig.from_pretrained(folder), **options)
    edit(folder / "model.safetensors", lambda tensors: tensors.pop("language_model.lm_head.weight"))
    raises_everywhere(ValueError, "lack lm_head.weight", lambda: tp.from_pretrained(folder, grid, **options))
    edit(folder / "model.safetensors", as_fp8)
    load = functools.partial(tp.from_pretrained, folder, grid, text_only, attn_implementation="eager")
    raises_everywhere(ValueError, "not quantized", load)


REMOTE_CODE = """
import transformers
class OwnConfig(transformers.LlamaConfig):
    model_type = "own"
class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


@on_grids("1d-2")
@pytest.mark.soak
def test_remote_code(grid, tmp_path):
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    edit(stored(tmp_path) / "config.json", lambda config: config.update(model_type="own", auto_map=classes))
    on_rank_0(lambda: (tmp_path / "own.py").write_text(REMOTE_CODE))
    with mock.patch.object(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules")):
        raises_everywhere(
            ValueError, "custom code", lambda: tp.from_pretrained(tmp_path, grid, trust_remote_code=False)
        )
        model, dense = both(tmp_path, grid, trust_remote_code=True)
    assert type(model).__name__ == "OwnModel"
    same_step(model, dense, tokens())


def as_fp8(tensors):
    for key in [key for key in tensors if key.endswith("proj.weight")]:
        scales = torch.rand(*(size // 8 for size in tensors[key].shape))
        tensors |= {key: tensors[key].to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}


def as_mxfp4(tensors):
    for key in [key for key in tensors if key.endswith("_proj") and ".experts." in key]:
        experts, inputs, outputs = tensors.pop(key).shape
        tensors[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{key}_scales"] = torch.randint(120, 126, (experts, outputs, inputs // 32), dtype=torch.uint8)


@on_grids("1d-2")
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_quantized_files_are_dequantized_one_tensor_at_a_time(grid, family, tmp_path):
    fp8 = family != "gpt_oss"
    kind, sizes = (
        (transformers.FineGrainedFP8Config, {"weight_block_size": (8, 8)}) if fp8 else (transformers.Mxfp4Config, {})
    )
    config = small(family).config
    config.update({"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 16})
    on_rank_0(lambda: CAUSAL.from_config(config).save_pretrained(tmp_path))
    edit(tmp_path / "model.safetensors", as_fp8 if fp8 else as_mxfp4)
    edit(tmp_path / "config.json", lambda config: config.update(quantization_config=kind(**sizes).to_dict()))
    options = {"quantization_config": kind(dequantize=True, **sizes)}
    unread = opening.open_model(str(tmp_path), CAUSAL, True, options, reports=False).model
    assert all(isinstance(parameter, StoredTensor) for parameter in unread.parameters())
    same_step(*both(tmp_path, grid, **options), tokens())


@on_grids("1d-2")
def test_the_export_has_the_keys_of_the_files(grid, tmp_path):
    folder = stored(tmp_path / "in", "mixtral", shard="1GB")
    tp.from_pretrained(folder, grid).save_pretrained(tmp_path / "out")
    before, after = (safetensors.load_file(tmp_path / each / "model.safetensors") for each in ("in", "out"))
    torch.testing.assert_close(after, before, rtol=0, atol=0)


@on_grids("1d-3")
@pytest.mark.soak
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_a_real_model_loads_by_its_name(grid, name):
    model, dense = both(name, grid, dtype=torch.float32)
    same_step(model, dense, tokens())


# Several grids


def same_step_on_own_batches(model, dense, grid, batches):
    model(**batches[grid.index]).loss.backward()
    for batch in batches:
        (dense(**batch).loss / grid.count).backward()
    largest = max(p.grad.square().mean().sqrt().item() for p in dense.parameters() if p.grad is not None)
    for (name, ours), theirs in zip(model.named_parameters(), dense.parameters(), strict=True):
        if theirs.grad is not None:
            near(ours.grad, theirs.grad, name, 1e-2 * largest)
        else:
            assert ours.grad is None, name


@on_ranks(4, soak(6))
@pytest.mark.parametrize(
    ("family", "adapter"), [("llama", None), ("llama", lora(init_lora_weights=False)), ("qwen3_moe", None)]
)
def test_grids_of_two_ranks_come_back_under_fully_shard(group, family, adapter, tmp_path):
    grid = tp.Grid("1d", ranks=2)
    model, dense = both(stored(tmp_path, family), grid, peft_config=adapter, ours={"fused_loss": True})
    assert sum(isinstance(module, FSDPModule) for module in model.modules()) == 1 + dense.config.num_hidden_layers
    same_step_on_own_batches(model, dense, grid, [tokens() for _ in range(grid.count)])
    prompt = {"input_ids": tokens()["input_ids"], "max_new_tokens": 3, "min_new_tokens": 3}
    assert torch.equal(model.generate(**prompt), dense.generate(**prompt))


@on_ranks(4)
@pytest.mark.parametrize("layout", [{"ranks": 2, "replicas": 2}, {"ranks": 1, "replicas": 2}, soak({"ranks": 1})])
def test_replicas_have_one_new_head(group, layout, tmp_path):
    grid, kind = tp.Grid(**layout), transformers.AutoModelForSequenceClassification
    model, dense = both(stored(tmp_path), grid, kind, pad_token_id=0)
    labels = {"labels": torch.tensor([1, 0], device=DEVICE)}
    same_step_on_own_batches(model, dense, grid, [tokens() | labels for _ in range(grid.count)])


@on_ranks(8)
@pytest.mark.soak
@pytest.mark.parametrize("layout", [{"scheme": "2d"}, {"scheme": "3d", "shape": (1, 2, 2)}])
def test_grids_with_two_axes_under_fully_shard(group, layout, tmp_path):
    grid = tp.Grid(**layout, ranks=4)
    same_step_on_own_batches(*both(stored(tmp_path), grid), grid, [tokens(), tokens()])


@on_ranks(4)
@pytest.mark.skipif(not hasattr(FSDPModule, "set_reduce_scatter_unused_params"), reason="needs a newer torch")
def test_one_grid_has_images_and_the_other_none(group, tmp_path):
    grid = tp.Grid(ranks=2)
    model, dense = both(stored(tmp_path, "gemma3"), grid, WITH_IMAGES)
    text = tokens()
    text["input_ids"].masked_fill_(text["input_ids"] == dense.config.image_token_id, 1)
    text, images = text | {"token_type_ids": 0 * text["labels"]}, sampled(dense)
    # Each step accumulates two batches on each grid. Where no grid has had an image, the tower has no gradient.
    for first, second, reduces_each in [
        (text, images, True),
        (text, text, True),
        (images, text, False),
        (text, text, False),
    ]:
        model.set_requires_gradient_sync(reduces_each)
        model(**(text, first)[grid.index]).loss.backward()
        for batch in (text, first):
            (dense(**batch).loss / grid.count).backward()
        model.set_requires_gradient_sync(True)
        same_step_on_own_batches(model, dense, grid, [second, text])
        for each in (model, dense):
            each.zero_grad()
    (model(**images).loss + model(**text).loss).backward()  # two passes in one backward
    (dense(**images).loss + dense(**text).loss).backward()
    same_step_on_own_batches(model, dense, grid, [text, text])


@on_ranks(4)
def test_mixed_precision_over_float32_shards(group, tmp_path):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model, _ = both(folder := stored(tmp_path), tp.Grid(ranks=2), ours={"mp_policy": policy})
    assert model(tokens()["input_ids"]).logits.dtype == torch.bfloat16
    raises_everywhere(ValueError, "one grid", lambda: tp.from_pretrained(folder, tp.Grid(), mp_policy=policy))


@on_ranks(4)
@pytest.mark.parametrize("merged", [False, True])
def test_an_optimizer_made_after_a_forward_pass_trains_every_parameter(group, merged, tmp_path):
    grid = tp.Grid(ranks=2)
    pair = both(stored(tmp_path), grid, peft_config=lora(init_lora_weights=False) if merged else None)
    pair = [each.merge_and_unload().requires_grad_() for each in pair] if merged else pair
    inputs = tokens()
    assert torch.equal(*(each.generate(inputs["input_ids"], max_new_tokens=2, min_new_tokens=2) for each in pair))
    for each in pair:
        each(**inputs)
        optimizer = torch.optim.SGD(each.parameters(), 0.1)
        each(**inputs).loss.backward()
        optimizer.step()
    for (name, ours), theirs in zip(pair[0].named_parameters(), pair[1].parameters(), strict=True):
        near(ours, theirs, name)


@on_ranks(4)
@pytest.mark.parametrize("tied", [True, soak(False)])
def test_new_tokens(group, tied, tmp_path):
    folder, grid = stored(tmp_path, tie_word_embeddings=tied), tp.Grid(ranks=2)
    torch.manual_seed(dist.get_rank())
    model = tp.from_pretrained(folder, grid, new_num_tokens=131)
    torch.manual_seed(0)
    (dense := CAUSAL.from_pretrained(folder)).resize_token_embeddings(131)
    same_model(model, dense.to(DEVICE))
    same_step_on_own_batches(model, dense, grid, [tokens(), tokens()])


@on_ranks(4)
def test_a_reference_adapter_runs_before_the_one_that_trains(group, tmp_path):
    config, policy = lora(trainable_token_indices=[3]), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    folder, adapters = stored(tmp_path, dtype=torch.bfloat16), {"default": config, "ref": config}
    model = tp.from_pretrained(folder, tp.Grid(ranks=2), peft_config=adapters, mp_policy=policy)
    assert (list(model.peft_config), model.active_adapters) == (["default", "ref"], ["default"])
    with torch.no_grad(), model.disable_adapter():
        model(**tokens())
    model(**tokens()).loss.backward()
    for name, parameter in model.named_parameters():
        assert getattr(parameter.grad, "dtype", None) == (torch.float32 if ".default" in name else None), name


@on_ranks(4)
def test_an_error_on_one_grid_reaches_the_other(group, tmp_path):
    folder, grid = stored(tmp_path), tp.Grid(ranks=2)
    plan = {"no_such_module": tp.plan.Column()} if grid.index else None
    raises_everywhere(ValueError, "no_such_module.*on ranks 2, 3", lambda: tp.from_pretrained(folder, grid, plan=plan))
    raises_everywhere(ValueError, "fused_loss", lambda: tp.from_pretrained(folder, grid, fused_loss=grid.index))


# What a rank reads, and when


@on_ranks(2, 4)
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_rank_reads_only_its_blocks(group, family, tmp_path):
    folder, sizes, stock = stored(tmp_path, family, torch.bfloat16), [], tp.checkpoint.stored_tensors.block_of

    def counting(*args):
        sizes.append((block := stock(*args)).numel())
        return block

    with (
        mock.patch.object(tp.checkpoint.stored_tensors, "block_of", counting),
        torch.device(DEVICE),
        torch.inference_mode(),
    ):
        model = tp.from_pretrained(folder, tp.Grid(ranks=2), dtype=torch.float32)
    assert sum(sizes) == sum(parameter.to_local().numel() for parameter in model.parameters())
    assert sum(sizes) < 1.1 * model.num_parameters() / group.size()
    assert not any(isinstance(value, StoredTensor) for module in model.modules() for value in vars(module).values())


@on_ranks(4)
def test_the_first_rank_of_each_host_opens_the_files_before_the_others(group, tmp_path):
    folder, stock, seen = stored(tmp_path / "model"), opening.open_model, []

    def recording(name, model_class, strict, options, reports):
        seen.append(({file.name for file in tmp_path.glob("?")} & {"0", "2"}, options["force_download"]))
        opened = stock(name, model_class, strict, options, reports)
        (tmp_path / str(dist.get_rank())).touch()
        return opened

    with (
        mock.patch.object(opening, "open_model", recording),
        mock.patch.object(socket, "gethostname", lambda: f"host {dist.get_rank() // 2}"),
    ):
        tp.from_pretrained(folder, tp.Grid(), force_download=True)
    ((finished, forced),) = seen
    assert from_all(finished)[1::2] == [{"0", "2"}] * 2
    assert from_all(forced) == [True, False, True, False]


# Refusals


def cut_short(file):
    on_rank_0(lambda: file.write_bytes(file.read_bytes()[:-9]))


def second_shard(folder):
    return next(folder.glob("model-00002-*"))


def drop(key):
    return lambda folder: [
        edit(file, lambda tensors: tensors.pop(key, None)) for file in sorted(folder.glob("*.safetensors"))
    ]


def remove(pattern):
    return lambda folder: on_rank_0(lambda: [file.unlink() for file in folder.glob(pattern)])


def old_bin(folder):
    remove("model*")(folder)
    on_rank_0(lambda: torch.save({}, folder / "pytorch_model.bin", _use_new_zipfile_serialization=False))


FAULTS = {
    "no folder": (lambda folder: on_rank_0(lambda: shutil.rmtree(folder)), OSError, "could not open"),
    "no config": (remove("config.json"), ValueError, "config.json"),
    "no weights": (remove("model*"), OSError, "no file named model.safetensors"),
    "no shard": (remove("model-00002-*"), OSError, "model-00002"),
    "short shard": (lambda folder: cut_short(second_shard(folder)), ValueError, "model-00002.* truncated or damaged"),
    "short config": (lambda folder: cut_short(folder / "config.json"), OSError, "config.json"),
    "short index": (lambda folder: cut_short(folder / "model.safetensors.index.json"), ValueError, "index of files"),
    "short settings": (lambda folder: cut_short(folder / "generation_config.json"), ValueError, "generation_config"),
    "old bin": (old_bin, ValueError, "pytorch_model.bin is damaged, or in the format"),
    "no norm": (drop("model.norm.weight"), ValueError, "lack model.norm.weight"),
    "no head": (drop("lm_head.weight"), ValueError, "lack lm_head.weight"),
    "no expert": (
        drop("model.layers.1.block_sparse_moe.experts.1.w2.weight"),
        ValueError,
        "layers.1.mlp.experts.down_proj",
    ),
    "no gate": (drop("model.layers.1.block_sparse_moe.experts.1.w1.weight"), ValueError, "parts of .*gate_up_proj"),
    "other shapes": (
        lambda folder: edit(folder / "config.json", lambda config: config.update(vocab_size=50)),
        ValueError,
        r"lm_head.weight is \[\d+, \d+\], expected \[50, ",
    ),
}


@on_grids("1d-2")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_missing_damaged_or_unfit_file_is_refused_on_every_rank(grid, fault, tmp_path):
    damage, kind, message = FAULTS[fault]
    damage(folder := stored(tmp_path / "model", "mixtral", tie_word_embeddings=False))
    raises_everywhere(kind, f"(?s)from_pretrained: .*{message}", lambda: tp.from_pretrained(folder, grid))


@on_grids("1d-2")
def test_weights_may_be_drawn_anew_on_request(grid, tmp_path):
    drop("model.layers.0.mlp.up_proj.weight")(folder := stored(tmp_path))
    both(folder, grid, ours={"strict": False}, vocab_size=50, ignore_mismatched_sizes=True)
    _, info = tp.from_pretrained(folder, grid, strict=False, output_loading_info=True)
    assert info["missing_keys"] == {"model.layers.0.mlp.up_proj.weight"}


@on_grids("1d-2")
def test_ranks_that_see_different_files(grid, tmp_path):
    own = [stored(tmp_path / name) for name in "01"][dist.get_rank()]
    raises_everywhere(ValueError, "digest of the files", lambda: tp.from_pretrained(own, grid))
    dtype = [torch.float32, torch.bfloat16][dist.get_rank()]
    raises_everywhere(ValueError, "parameters' shapes", lambda: tp.from_pretrained(tmp_path / "0", grid, dtype=dtype))
    cut_short(second_shard(tmp_path / "1"))
    raises_everywhere(ValueError, r"model-00002.*\(on rank 1\)", lambda: tp.from_pretrained(own, grid))


@on_grids("1d-2")
def test_arguments_that_cannot_be_served(grid, tmp_path):
    folder = stored(tmp_path)
    for kind, message, options in [
        (ValueError, "expected no device_map, got 'auto'", {"device_map": "auto"}),
        (TypeError, "expected model_class", {"model_class": "AutoModel"}),
        (TypeError, "expected peft_config", {"peft_config": {"r": 4}}),
        (TypeError, "no_such_option", {"no_such_option": 1}),
        (ValueError, "init_lora_weights='pissa'", {"peft_config": lora(init_lora_weights="pissa")}),
    ]:
        raises_everywhere(kind, message, lambda: tp.from_pretrained(folder, grid, **options))
    raises_everywhere(TypeError, "and a Grid, got PosixPath and str", lambda: tp.from_pretrained(folder, "1d"))
    edit(folder / "config.json", lambda config: config.update(quantization_config={"quant_method": "unknown"}))
    raises_everywhere(ValueError, "not quantized.*dequantize=True", lambda: tp.from_pretrained(folder, grid))
