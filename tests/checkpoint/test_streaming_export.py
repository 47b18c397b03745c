"""An export holds one file's weights at a time, and its files equal the dense model's byte for byte."""

import copy
import functools
import gc
import json
import os
import time
import weakref
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial
from torch.utils._python_dispatch import TorchDispatchMode

import fusedtp as tp
from fusedtp import _compat
from fusedtp._core.headers import host_group
from fusedtp.checkpoint import collecting, tensor_files
from fusedtp.checkpoint.deferred import deferred
from fusedtp.hf.methods import saving

from support import DEVICE, ROOT, commands, families, from_all, on_grids, on_ranks, raises_everywhere, soak
from support.checkpoints import adamw, contents, identical, on_first_rank
from support.models import batch, configuration, tiny, transformers
from support.trainers import isolated, trainer_for, with_lora

load_file = pytest.importorskip("safetensors.torch").load_file
FILE, PIECE = 30_000, 1_000


class Allocations(TorchDispatchMode):
    """Counts the bytes of the storages that are made in the block and are alive. `peak` is their maximum."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # the subclass then calls the operators that allocate
        result = function(*args, **kwargs or {})
        given = {each.untyped_storage() for each in _compat.tensors_in((args, kwargs))}
        for each in _compat.tensors_in(result):
            if function.namespace == "aten" and not each.is_meta and each.untyped_storage() not in given:
                self.alive[each.untyped_storage()] = each.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.alive.values()))
        return result


def check_memory(save, model, folder):
    """Rank 0 may hold the largest file and one more tensor, and every rank one piece. A GPU holds only the piece."""
    largest = max(each.nbytes for each in model.parameters())
    piece = max(PIECE, *(each.nbytes // len(each) for each in model.parameters()))
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    with mock.patch.object(collecting, "PIECE_BYTES", PIECE), Allocations() as counted:
        save()
    files = [path.stat().st_size for path in folder.glob("*.safetensors")]
    slack = 4096  # the messages between the hosts
    assert max(files) + largest + piece + slack < sum(files) / 2
    if dist.get_rank() == 0:
        assert 0.9 * max(files) < counted.peak <= max(files) + largest + piece + slack
    else:
        assert counted.peak <= piece + slack
    assert DEVICE == "cpu" or torch.cuda.max_memory_allocated() - before <= piece + 512  # the allocator rounds up


def streams_the_dense_files(model, dense, folder, **options):
    options["max_shard_size"] = FILE
    on_first_rank(lambda: dense.save_pretrained(folder / "dense", **options))
    check_memory(lambda: model.save_pretrained(folder / "ours", **options), model, folder / "ours")
    assert contents(folder / "ours") == contents(folder / "dense")


def llava():
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = transformers.CLIPVisionConfig(**vision, image_size=8, patch_size=4)
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=configuration("llama", num_hidden_layers=6), image_token_index=1
    )
    return transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float64).to(DEVICE)


MODELS = {
    "llama": lambda: tiny("llama", num_hidden_layers=6),
    "gpt2": lambda: tiny("gpt2", num_hidden_layers=6),
    "mixtral": lambda: tiny("mixtral", num_hidden_layers=4, num_local_experts=3),
    "llava": llava,
}
KEYS = {  # as the files have them, and not the model
    "mixtral": "model.layers.3.block_sparse_moe.experts.2.w3.weight",
    "llava": "language_model.model.norm.weight",
}


@pytest.mark.parametrize(
    ("grid", "name"),
    [
        *[("1d-2", name) for name in ("llama", "mixtral", "llava")],
        *[soak(grid, name) for grid in ("1d-3", "2d-4", "2.5d-2x2x2", "3d-2x3x1") for name in ("llama", "gpt2")],
        soak("1d-3", "mixtral"),
    ],
)
def test_an_export_holds_one_file_at_a_time(grid, name, tmp_path):
    dense = MODELS[name]()
    streams_the_dense_files(tp.parallelize(copy.deepcopy(dense), grid), dense, tmp_path, variant="new")
    index = json.loads((tmp_path / "ours" / "model.safetensors.index.new.json").read_text())
    assert name not in KEYS or KEYS[name] in index["weight_map"]


@pytest.mark.soak
@pytest.mark.cpu
@pytest.mark.parametrize(
    "family",  # between them, they have nearly every kind of conversion that Transformers reverts
    ["bailing_hybrid", "ergo", "inkling2_loop_text", "inkling_mm_model", "kimi_k25", "mistral_large4", "param2moe"],
)
def test_no_conversion_reads_a_weight_before_its_file_is_written(family, tmp_path):
    def read(tensor):
        files_written.append(len(list(tmp_path.glob("ours/*.safetensors"))))
        return tensor.detach().clone()

    dense, files_written = families.small(family), []
    state = dense.state_dict(keep_vars=True)
    lazy = {tensor: deferred(tensor, functools.partial(read, tensor)) for tensor in state.values()}
    dense.save_pretrained(tmp_path / "dense", max_shard_size=FILE)
    dense.save_pretrained(tmp_path / "ours", max_shard_size=FILE, state_dict={key: lazy[state[key]] for key in state})
    assert contents(tmp_path / "ours") == contents(tmp_path / "dense")
    first = load_file(min(tmp_path.glob("ours/*.safetensors")))
    assert 0 < files_written.count(0) <= len(first) + len(state) - len(lazy)  # Transformers compares the tied ones


@on_ranks(4)
def test_a_merged_model_under_fully_shard_holds_one_file_at_a_time(group, tmp_path):
    grid, dense = tp.Grid("1d", ranks=2), with_lora(MODELS["llama"]())
    model = tp.parallelize(copy.deepcopy(dense), grid)
    for module in (*model.get_decoder().layers, model):
        fully_shard(module, mesh=grid.data_mesh)
    streams_the_dense_files(model.merge_and_unload(), dense.merge_and_unload(), tmp_path)


@on_ranks(4)
def test_the_other_grids_send_nothing(group, tmp_path):
    dense = MODELS["llama"]()
    model = tp.parallelize(copy.deepcopy(dense), tp.Grid("1d", ranks=2))
    with mock.patch.object(dist, "reduce", wraps=dist.reduce) as reduce:
        streams_the_dense_files(model, dense, tmp_path)
    assert from_all(reduce.called) == [True, True, False, False]


@on_grids("1d-2")
@isolated
def test_a_trainer_holds_one_file_at_a_time(grid, tmp_path):
    model = tp.parallelize(MODELS["llama"](), grid)
    options = {"max_steps": 1, "save_strategy": "steps", "gradient_accumulation_steps": 1}
    trainer = trainer_for(model, tmp_path, **options)
    trainer.max_shard_size = FILE
    trainer.train()
    check_memory(lambda: trainer.save_model(tmp_path / "final"), model, tmp_path / "final")
    for name in ("checkpoint-1", "final"):
        assert len(list((tmp_path / name).glob("*.safetensors"))) > 4
        loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        identical(loaded.state_dict(), tp.full_state_dict(model))


@on_grids("1d-2")
def test_the_files_are_smaller_than_transformers_would_make_them(grid, tmp_path):
    model = tp.parallelize(tiny("llama"), grid)
    with mock.patch.object(saving, "MAX_SHARD_SIZE", FILE):
        model.save_pretrained(tmp_path / "default")
        model.save_pretrained(tmp_path / "given", True, None, False, "1GB")
    assert [len(list((tmp_path / name).glob("*.safetensors"))) for name in ("default", "given")] == [3, 1]


@on_grids("1d-2")
def test_a_sharded_checkpoint_is_written_in_files_of_a_bounded_size(grid, tmp_path):
    """On a GPU, torch holds a host copy of all that it writes to one file."""
    model, other = (tp.parallelize(tiny("llama"), grid) for _ in range(2))
    model(**batch()).loss.backward()
    (optimizer := adamw(model)).step()
    stock, sizes = tensor_files.dcp.FileSystemWriter.write_data, []

    def write_data(writer, plan, planner):
        sizes.append(sum(planner.resolve_data(item).nbytes for item in plan.items))
        return stock(writer, plan, planner)

    with (
        mock.patch.object(tensor_files, "FILE_BYTES", 10_000),
        mock.patch.object(tensor_files.dcp.FileSystemWriter, "write_data", write_data),
    ):
        tp.save(tmp_path, model, optimizer)
    assert max(sizes) <= 10_000 and len(list(tmp_path.glob("*/*.distcp"))) == sum(from_all(len(sizes))) > 10
    tp.load(tmp_path, other, loaded := adamw(other))
    identical(tp.full_state_dict(other), tp.full_state_dict(model))
    for ours, theirs in zip(other.parameters(), model.parameters(), strict=True):
        identical(loaded.state[ours]["exp_avg"].to_local(), optimizer.state[theirs]["exp_avg"].to_local())


@on_grids("1d-2")
def test_other_ways_to_save_get_the_values(grid, tmp_path):
    dense = with_lora(tiny("llama"))
    model = tp.parallelize(copy.deepcopy(dense), grid)
    on_first_rank(lambda: dense.save_pretrained(tmp_path / "dense", safe_serialization=False))
    with torch.inference_mode():
        model.save_pretrained(tmp_path / "ours", safe_serialization=False)
    identical(*(torch.load(tmp_path / name / "adapter_model.bin", "cpu") for name in ("ours", "dense")))

    term = DTensor.from_local(torch.full((3,), 1.5, device=DEVICE), model.lm_head.weight.device_mesh, [Partial()])
    model.get_base_model().save_pretrained(tmp_path / "sum", state_dict={"sum": term})
    assert load_file(tmp_path / "sum" / "model.safetensors")["sum"].tolist() == [3] * 3


@on_grids("1d-2")
def test_a_weight_that_is_read_after_the_save_raises(grid, tmp_path):
    kept, state = {}, tp.parallelize(tiny("llama"), grid).state_dict()
    saving.write_whole("save_pretrained", state, tmp_path, kept.update, {})
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match=r"lm_head\.weight|embed_tokens\.weight to be read during the save"):
            kept["lm_head.weight"].tolist()


def before_the_third_file(action):
    def save_file(tensors, name, **options):
        stock(tensors, name, **options)
        if "-00002-of-" in name:
            action()

    stock = transformers.modeling_utils.safe_save_file
    return mock.patch("transformers.modeling_utils.safe_save_file", save_file)


@on_grids("1d-2")
def test_a_failure_between_two_files_reaches_every_rank(grid, tmp_path):
    model = tp.parallelize(tiny("llama"), grid)
    model.save_pretrained(tmp_path)
    before = contents(tmp_path)
    dist.barrier()
    with before_the_third_file(mock.Mock(side_effect=OSError("unplugged"))):
        raises_everywhere(OSError, "unplugged", lambda: model.save_pretrained(tmp_path, max_shard_size="20KB"))
    assert contents(tmp_path) == before
    dist.barrier()
    with mock.patch.object(collecting, "_row_bytes", return_value=2**62 if dist.get_rank() else 8):
        raises_everywhere(RuntimeError, "on rank 1", lambda: model.save_pretrained(tmp_path))
    assert contents(tmp_path) == before


@on_grids("1d-2")
def test_one_file_may_take_longer_than_the_groups_timeout(grid, tmp_path):
    model = tp.parallelize(tiny("llama"), grid)
    model.save_pretrained(tmp_path / "first", max_shard_size="20KB")  # imports what it needs
    groups = {dist.group.WORLD, host_group(dist.group.WORLD), *model.lm_head.weight.device_mesh.get_all_groups()}
    timeouts = {each: _compat.timeout_of(each) for each in groups}
    try:
        for each in groups:
            each.set_timeout(timedelta(seconds=2))
        with before_the_third_file(lambda: time.sleep(3)):
            model.save_pretrained(tmp_path / "slow", max_shard_size="20KB")
    finally:
        for each, timeout in timeouts.items():
            each.set_timeout(timeout)
    assert contents(tmp_path / "slow") == contents(tmp_path / "first")


@pytest.mark.soak
@pytest.mark.cpu
@pytest.mark.parametrize("kind", ["llama", "mixtral", "trainer"])
def test_exporting_a_gigabyte_takes_under_a_third_of_it(kind, tmp_path):
    launcher = "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2
    program = ROOT / "tests" / "checkpoint" / "measure_export.py"
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        output = commands.python(*launcher, program, kind, tmp_path)
    (measured,) = [json.loads(line) for line in output.splitlines() if line.startswith('{"model_bytes"')]
    assert measured["model_bytes"] >= 10**9
    assert 0.05 * measured["model_bytes"] < max(measured["peak_bytes"]) <= 0.3 * measured["model_bytes"]
