"""The methods of Transformers and PEFT that read or change a parallelized model's weights, and heads added to one."""

import copy
import json
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import fusedtp as tp
from fusedtp.checkpoint.collecting import Collector
from fusedtp.hf.methods import saving

from support import DEVICE, on_grids, on_ranks, raises_everywhere, randn, same, same_gradients, soak
from support.models import VOCABULARY, batch, compare_step, in_full_precision, tiny, train_together, transformers, twins

peft = pytest.importorskip("peft")
load_file = pytest.importorskip("safetensors.torch").load_file
GRIDS = ("1d-2", "1d-2-whole", "1d-3", "2d-4", "3d-1x2x2", "one", "2.5d-2x2x2", "3d-2x3x1")


def cases(name, usual):
    """Each kind on every grid. `usual` has the grids that every run takes for it."""
    listed = [(grid, kind) if grid in grids else soak(grid, kind) for kind, grids in usual.items() for grid in GRIDS]
    return pytest.mark.parametrize(("grid", name), listed)


def same_state(model, dense, tolerance=0):
    ours, theirs = model.state_dict(), dense.state_dict()
    assert list(ours) == list(theirs)
    for key, value in theirs.items():
        same(ours[key], value, tolerance)


def same_logits(model, dense, inputs=None):
    inputs = inputs or batch()
    with torch.no_grad():
        same(model(**inputs).logits, dense(**inputs).logits, 1e-10)


def with_lora(family="llama", sizes=None, **options):
    options = {"r": 3, "target_modules": "all-linear", "fan_in_fan_out": family == "gpt2"} | options
    dense = in_full_precision(tiny(family, **sizes or {"heads": 9, "kv_heads": 3}))
    return peft.get_peft_model(dense, peft.LoraConfig(init_lora_weights=False, **options))


ADAPTED = {
    "llama": with_lora,
    "gpt2": lambda: with_lora("gpt2", lora_bias=True),
    "some": lambda: with_lora(r=1, target_modules=["q_proj", "v_proj"]),
    "table": lambda: with_lora(target_modules=["embed_tokens", "k_proj"]),
    "head": lambda: with_lora(target_modules=["up_proj"], modules_to_save=["lm_head"]),
}


def data_parallel(group, dense, scheme="1d"):
    mesh = dist.device_mesh.init_device_mesh(DEVICE, (2, group.size() // 2), mesh_dim_names=("dp", "tp"))
    model, dense = twins(dense, tp.Grid(scheme, mesh=mesh["tp"]))
    for module in (*model.get_decoder().layers, model):
        fully_shard(module, mesh=mesh["dp"])
    return model, dense


# Merging


@cases("kind", {"llama": ["1d-2"], "gpt2": [], "some": ["1d-2-whole"], "table": ["1d-2"], "head": ["1d-2"]})
def test_merging_and_unloading(grid, kind):
    model, dense = models = twins(ADAPTED[kind](), grid)
    unloaded = [copy.deepcopy(each).unload() for each in models]
    for step in ("merge_adapter", "unmerge_adapter", "merge_adapter"):
        for each in models:
            getattr(each, step)()
        same_state(model, dense)
        same_logits(model, dense)
    with model.disable_adapter(), dense.disable_adapter():  # this unmerges inside the forward pass
        same_logits(model, dense)
    same_logits(*unloaded)
    model, dense = (each.merge_and_unload(safe_merge=True).requires_grad_() for each in models)
    assert model.config.tie_word_embeddings == dense.config.tie_word_embeddings == (kind != "head")
    compare_step(model, dense, batch(3, 5, padded=True))


@on_grids("1d-2")
def test_a_safe_merge_fails_everywhere_for_one_ranks_nan(grid):
    dense = ADAPTED["some"]()
    dense.get_decoder().layers[0].self_attn.q_proj.lora_B["default"].weight.data[-1] = torch.nan
    model, dense = twins(dense, grid)
    raises_everywhere(ValueError, "NaNs detected", lambda: model.merge_adapter(safe_merge=True))
    same_logits(model.unload(), dense.unload())


# Saving


def same_files(folder, expected):
    names = sorted(path.relative_to(folder) for path in folder.rglob("*.*"))
    assert names == sorted(path.relative_to(expected) for path in expected.rglob("*.*"))
    for name in names:
        if name.suffix == ".safetensors":
            torch.testing.assert_close(load_file(folder / name), load_file(expected / name), rtol=0, atol=0)
        elif name.name in ("config.json", "model.safetensors.index.json"):
            assert json.loads((folder / name).read_text()) == json.loads((expected / name).read_text())
    return [name for name in names if name.suffix == ".safetensors"]


def saves_as_dense(model, dense, folder, **options):
    """No barrier follows the call: the files must be whole when it returns."""
    if dist.get_rank() == 0:
        dense.save_pretrained(folder / "dense", **options)
    model.save_pretrained(folder / "ours", **options)
    return same_files(folder / "ours", folder / "dense")


@cases("family", {"llama": ["1d-2", "3d-1x2x2"], "gpt2": ["2d-4"], "mistral": [], "vit": []})
def test_a_bare_save_writes_the_dense_files(grid, family, tmp_path):
    model, dense = twins(tiny(family), grid)
    assert len(saves_as_dense(model, dense, tmp_path, max_shard_size="30KB")) > 1
    same_state(model, type(dense).from_pretrained(tmp_path / "ours"))
    assert len(saves_as_dense(model, dense, tmp_path / "one")) == 1


@on_grids("1d-2")
def test_experts_are_saved_under_their_files_keys(grid, tmp_path):
    dense = tiny("mixtral", num_local_experts=3)
    (file,) = saves_as_dense(tp.parallelize(copy.deepcopy(dense), grid), dense, tmp_path)
    assert "model.layers.1.block_sparse_moe.experts.2.w3.weight" in load_file(tmp_path / "ours" / file)


@cases("kind", {"llama": ["1d-2"], "table": ["1d-2"], "head": [], "gpt2": []})
def test_adapters_are_saved_alone(grid, kind, tmp_path):
    dense = ADAPTED[kind]()
    dense.add_adapter("other", peft.LoraConfig(r=2, target_modules=["c_fc", "o_proj"], init_lora_weights=False))
    model, dense = twins(dense, grid)
    with mock.patch.object(Collector, "collect", autospec=True, side_effect=Collector.collect) as gather:
        files = saves_as_dense(model, dense, tmp_path)
    assert len(files) == 2
    assert 0 < gather.call_count <= sum(len(load_file(tmp_path / "ours" / file)) for file in files)
    saves_as_dense(model.merge_and_unload(), dense.merge_and_unload(), tmp_path / "merged")


@on_grids("1d-2")
def test_an_adapter_that_transformers_added_is_saved(grid, tmp_path):
    dense = tiny("llama")
    dense.add_adapter(peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    assert [file.name for file in saves_as_dense(*twins(dense, grid), tmp_path)] == ["adapter_model.safetensors"]


@on_grids("1d-2")
def test_saving_a_given_state(grid, tmp_path):
    model, dense = twins(tiny("llama"), grid)
    state = tp.full_state_dict(model)
    if dist.get_rank() == 0:  # neither call may need the others
        assert list(model.state_dict()) == list(state)
        model.save_pretrained(tmp_path / "plain", True, state)
        dense.save_pretrained(tmp_path / "dense")
    model.save_pretrained(tmp_path / "shards", state_dict=model.state_dict(), is_main_process=dist.get_rank() == 0)
    for name in ("plain", "shards"):
        same_files(tmp_path / name, tmp_path / "dense")


@on_grids("1d-2")
def test_a_writer_that_is_left_waiting_says_so(grid, tmp_path):
    model = twins(tiny("llama"), grid)[0]
    dist.barrier()
    time.sleep(0.5 * dist.get_rank())
    with mock.patch.object(saving, "PATIENCE_SECONDS", 0.01), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.save_pretrained(tmp_path)
    assert any("on every rank" in str(each.message) for each in caught) == (dist.get_rank() == 0)


class OutOfHostMemory(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.empty and kwargs.get("device") == "cpu" and args[0] == (22, 24):  # of the first MLP
            raise MemoryError
        return function(*args, **kwargs or {})


@on_grids("1d-2")
def test_a_failed_save_is_an_error_on_every_rank(grid, tmp_path):
    model, dense = twins(tiny("llama"), grid)
    (tmp_path / "file").touch()
    (tmp_path / "taken" / "model.safetensors").mkdir(parents=True, exist_ok=True)
    raises_everywhere(OSError, "rank 0 could not write", lambda: model.save_pretrained(tmp_path / "file"))
    raises_everywhere(OSError, "could not write.*directory", lambda: model.save_pretrained(tmp_path / "taken"))
    with OutOfHostMemory():
        raises_everywhere(RuntimeError, "could not write.*MemoryError", lambda: model.save_pretrained(tmp_path))
    main = dist.get_rank() == 1
    raises_everywhere(ValueError, "True on rank 0", lambda: model.save_pretrained(tmp_path, is_main_process=main))
    raises_everywhere(
        ValueError, "fusedtp.save writes", lambda: model.save_pretrained(tmp_path, distributed_checkpoint=True)
    )
    shuffled = dict(sorted(model.state_dict().items(), reverse=main))
    raises_everywhere(ValueError, "keys and shapes", lambda: model.save_pretrained(tmp_path, state_dict=shuffled))
    empty = tp.parallelize(copy.deepcopy(dense).to("meta"), grid, {})
    raises_everywhere(ValueError, "on the meta device", lambda: empty.save_pretrained(tmp_path))
    saves_as_dense(model, dense, tmp_path)


@pytest.mark.parametrize(("group", "scheme"), [(4, "1d"), soak(8, "2d")])
def test_under_fully_shard(group, scheme, tmp_path):
    sizes = {"heads": 3, "kv_heads": 1, "vocab_size": 40, "intermediate_size": 24}
    model, dense = models = data_parallel(group, with_lora(sizes=sizes, r=4), scheme)
    same_logits(model, dense)  # leaves the root's parameters gathered
    saves_as_dense(model, dense, tmp_path / "adapter")
    raises_everywhere(ValueError, "before fully_shard", lambda: model.resize_token_embeddings(48))
    same_logits(model, dense)
    for each in models:
        each.merge_adapter()
    same_logits(model, dense)
    saves_as_dense(model.get_base_model(), dense.get_base_model(), tmp_path / "inner")
    with model.disable_adapter():
        raises_everywhere(RuntimeError, r"unmerge_adapter\(\) before", model.unmerge_adapter)
    saves_as_dense(model.merge_and_unload(), dense.merge_and_unload(), tmp_path / "merged")


@on_ranks(4)
def test_rows_that_fully_shard_cannot_divide(group, tmp_path):
    model, dense = data_parallel(group, with_lora(sizes={"heads": 3, "kv_heads": 1}))
    saves_as_dense(model, dense, tmp_path / "adapter")
    saves_as_dense(model.merge_and_unload(), dense.merge_and_unload(), tmp_path / "merged")


@on_grids("1d-2")
def test_hub_kernels_do_not_undo_the_conversion(grid):
    """Transformers puts back the class's own `forward` on a marked block, whenever the mode changes."""
    pytest.importorskip("kernels")
    dense = tiny("llama")
    model = copy.deepcopy(dense).cpu()
    with mock.patch.object(type(model.model.layers[0].mlp), "kernel_layer_name", "Unknown", create=True):
        model.set_use_kernels(True)
        tp.parallelize(model, grid)
        forwards = [vars(module).get("forward") for module in model.modules()]
        model.eval().train()
    assert isinstance(model.model.norm, tp.RMSNorm)
    assert forwards == [vars(module).get("forward") for module in model.modules()]
    compare_step(model, in_full_precision(dense), batch())


# Resizing


def resizable(kind, grid):
    dense = tiny({"untied": "mistral", "gpt2": "gpt2"}.get(kind, "llama"), pad_token_id=VOCABULARY - 1)
    if kind in ("biased", "untied"):
        dense.lm_head.bias = nn.Parameter(randn(VOCABULARY))
    return twins(dense, grid, plan={} if kind == "copies" else None)


@cases("kind", {"tied": ["1d-2"], "untied": ["1d-2-whole"], "biased": [], "gpt2": [], "copies": ["1d-2"]})
def test_resizing_gives_the_dense_model(grid, kind):
    original, dense = resizable(kind, grid)
    model = copy.deepcopy(original)
    compare_step(model, dense, batch())
    for size, arguments in [
        (37, {}),
        (42, {"new_num_tokens": 42}),
        (30, {"new_num_tokens": 30}),
        (32, {"pad_to_multiple_of": 8}),
        (45, {"new_num_tokens": 41, "pad_to_multiple_of": 5, "mean_resizing": False}),
    ]:
        for each, seed in ((model, dist.get_rank()), (dense, 0)):
            torch.manual_seed(seed)
            assert each.resize_token_embeddings(**arguments) is each.get_input_embeddings()
            each.zero_grad()
        table = model.get_input_embeddings()
        assert (model.config.vocab_size, table.num_embeddings, model.lm_head.out_features) == (size,) * 3
        assert table.padding_idx == dense.get_input_embeddings().padding_idx
        assert (model.lm_head.weight is table.weight) == (kind != "untied")
        same_state(model, dense)
    ids = torch.arange(21, 45, device=DEVICE).view(4, 6)
    train_together(model, dense, [{"input_ids": ids, "labels": ids}] * 2, foreach=True)
    assert len(original.lm_head.weight) == VOCABULARY


@on_grids("1d-2")
def test_resizing_under_lora_with_sharded_logits(grid):
    model, dense = twins(ADAPTED["some"](), grid, gather_logits="dtensor")
    for each in (model, dense):
        torch.manual_seed(0)
        each.resize_token_embeddings(50)
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in dense.parameters()]
    ids = torch.arange(26, 50, device=DEVICE).view(4, 6)
    same(model(ids, labels=ids).loss, dense(ids, labels=ids).loss, 1e-6)


@on_grids("1d-2")
def test_what_resizing_refuses(grid):
    model, dense = twins(tiny("llama"), grid)
    raises_everywhere(ValueError, "disagree on the arg", lambda: model.resize_token_embeddings(40 + dist.get_rank()))
    raises_everywhere(ValueError, "multiple of `0.5`", lambda: model.resize_token_embeddings(40, 0.5))
    compare_step(model, dense, batch())
    optimizer = torch.optim.SGD(model.parameters())
    model.resize_token_embeddings(40)
    raises_everywhere(RuntimeError, "optimizer after resize_token_embeddings", optimizer.step)


# Static caches


@cases("family", {"llama": ["1d-2", "2d-4"], "mistral": ["1d-2-whole"], "gpt2": []})
def test_static_caches(grid, family):
    model, dense = twins(tiny(family, heads=9, kv_heads=3).eval(), grid)
    inputs = batch(3, 5, padded=True)
    prompt = {key: inputs[key].flip(1) for key in ("input_ids", "attention_mask")}
    prompt |= {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    expected = dense.generate(**prompt)
    cache = transformers.StaticCache(dense.config, 8)
    cache.early_initialization(3, 9 if family == "gpt2" else 3, 4, torch.float64, torch.device(DEVICE))
    addresses = []
    for options in ({"cache_implementation": "static"}, {"past_key_values": cache}, {"past_key_values": cache}):
        actual = model.generate(**prompt, **options, prefill_chunk_size=2)
        assert torch.equal(actual.sequences, expected.sequences)
        same(torch.stack(actual.logits), torch.stack(expected.logits), 1e-6)  # generate makes them float32
        addresses.append(cache.layers[0].keys)
        cache.reset()
    assert addresses[1] is addresses[2]


# Heads that are added later


class WithValues(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.value = model, nn.Linear(model.config.hidden_size, 1, dtype=torch.float64, device=DEVICE)

    def forward(self, ids):
        hidden = self.model.base_model(ids).last_hidden_state
        return self.model.lm_head(hidden).sin().mean() + self.value(hidden).square().mean()


def with_values(model, kind):
    """The module that holds everything, and its loss."""
    if kind == "wrapper":
        return (WithValues(model),) * 2
    head = nn.Linear(model.config.hidden_size, 1, dtype=torch.float64, device=DEVICE)
    if kind == "replaced":
        model.lm_head = head
        return model, lambda ids: model(ids).logits.square().mean()
    model.value = head
    return model, lambda ids: model.value(model.base_model(ids).last_hidden_state).square().mean()


@cases("kind", {"wrapper": ["1d-2"], "attribute": ["1d-2-whole"], "replaced": ["1d-2"]})
def test_a_head_that_is_added_later(grid, kind):
    model, dense = twins(tiny("qwen3"), grid)
    compare_step(model, dense, batch())
    torch.manual_seed(dist.get_rank())
    model, loss = with_values(model, kind)
    torch.manual_seed(0)
    dense, dense_loss = with_values(dense, kind)
    batches = [batch(4, 6)["input_ids"], batch(3, 5)["input_ids"]]
    early = torch.optim.SGD(model.parameters(), 0, foreach=False)
    raises_everywhere(
        ValueError,
        r"differs.*tp.parallelize\(\w+, grid, plan={}\)",
        lambda: [loss(batches[0]).backward(), early.step()],
    )
    tp.parallelize(model, grid, plan={})
    optimizers = [torch.optim.AdamW(each.parameters(), 1e-2, eps=1e-4, foreach=True) for each in (model, dense)]
    for ids in batches:
        for optimizer, function in zip(optimizers, (loss, dense_loss)):
            optimizer.zero_grad()
            function(ids).backward()
        same_gradients(model, dense, 1e-9)
        same(*[nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (model, dense)], 1e-9)
        for optimizer in optimizers:
            optimizer.step()
    same_state(model, dense, 1e-9)


@on_grids("1d-2")
@pytest.mark.parametrize("trains", [False, True])
def test_a_plain_head_that_is_equal_on_all_ranks_trains(grid, trains):
    model, dense = twins(tiny("llama").requires_grad_(trains), grid)
    model, dense, ids = WithValues(model), WithValues(dense), batch()["input_ids"]
    model.value.load_state_dict(dense.value.state_dict())
    for _ in range(3):
        torch.autograd.backward([model(ids), dense(ids)])
    same_gradients(model, dense, 1e-9)


@on_grids("1d-2")
def test_a_second_conversion_keeps_the_methods(grid, tmp_path):
    model, dense = twins(tiny("mistral"), grid)
    tp.parallelize(WithValues(model), grid, plan={})
    for each in (model, dense):
        torch.manual_seed(0)
        each.resize_token_embeddings(40)
        each.apply(lambda module: vars(module).pop("_is_hf_initialized", None))
        each.init_weights()
    assert len(saves_as_dense(model, dense, tmp_path)) == 1
