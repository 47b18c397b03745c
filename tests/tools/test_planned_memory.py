"""The planner's memory against the peak of torch's CUDA allocator, in a real training step."""

import contextlib
import gc

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import fusedtp as tp
from bench.memory import peak_bytes
from fusedtp.grid import scheme_of
from fusedtp.tools.planner import memory, model_sizes
from fusedtp.tools.planner.job import Job, batch_parts, head_parts

from support import DEVICE, from_all
from support.models import auto_class, transformers

pytestmark = [pytest.mark.gpu, pytest.mark.soak]
WITHIN, LENGTH = 0.15, 4
SIZES = {"hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 4}
GATED = {"intermediate_size": 448, "num_key_value_heads": 4, "head_dim": 32, "vocab_size": 1024}
QWEN_EXPERTS = GATED | {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
FAMILIES = {
    "llama": GATED,
    "qwen3": GATED | {"tie_word_embeddings": True},
    "gpt2": {"vocab_size": 1024, "bos_token_id": 0, "eos_token_id": 0},
    "mixtral": GATED | {"num_local_experts": 4, "intermediate_size": 224},
    "qwen2_moe": QWEN_EXPERTS | {"shared_expert_intermediate_size": 256, "mlp_only_layers": [0]},
    "qwen3_moe": QWEN_EXPERTS,
    "olmoe": GATED | {"num_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 64},
}
CASES = {}


def case(name, ranks, family="llama", batch=256, grid=None, dtype=torch.bfloat16, sizes=None, **options):
    grids = options.get("replicas", 1) * options.get("shards", 1)
    CASES[name] = ranks * grids, family, batch, grid or {}, dtype, sizes or {}, options


LARGE_VOCABULARY, DEEP = {"vocab_size": 8192, "num_hidden_layers": 2}, {"num_hidden_layers": 8}
case("activations", 2)
case("optimizer", 2, batch=4)
case("float32", 2, dtype=torch.float32)
case("grouped-queries", 2, sizes={"num_key_value_heads": 1})
case("tied", 2, "qwen3")
case("gpt2", 2, "gpt2")
case("split-logits", 2, sizes=LARGE_VOCABULARY, recompute=True, batch=512)
case("fused-loss", 2, sizes=LARGE_VOCABULARY, fused_loss=True)
case("recompute", 2, batch=1024, sizes=DEEP, recompute=True, fused_loss=True)
case("shards-weights", 1, batch=4, shards=4, fused_loss=True)
case("shards-activations", 2, shards=2, fused_loss=True)
case("shards-recompute", 2, batch=512, sizes=DEEP, shards=2, recompute=True, fused_loss=True)
case("shards-ends", 1, batch=16, sizes=LARGE_VOCABULARY, shards=4, fused_loss=True)
case("replicas", 2, replicas=2, fused_loss=True)
case("replicas-of-shards", 1, batch=64, replicas=2, shards=2, fused_loss=True)
case("2d", 4, grid={"scheme": "2d"}, batch=512)
case("2.5d", 2, grid={"scheme": "2.5d", "depth": 2})
case("3d-1x2x2", 4, grid={"scheme": "3d", "shape": (1, 2, 2)}, batch=512)
case("3d-2x2x1", 4, grid={"scheme": "3d", "shape": (2, 2, 1)}, batch=512, recompute=True, fused_loss=True)
case("experts", 2, "mixtral", fused_loss=True)
case("experts-recompute", 2, "qwen3_moe", batch=512, recompute=True, fused_loss=True)
case("experts-shared", 2, "qwen2_moe", fused_loss=True)
case("experts-shards", 2, "olmoe", shards=2, fused_loss=True)
case("experts-padded", 1, "mixtral", batch=4, sizes={"num_local_experts": 2}, shards=4, fused_loss=True)


def held():
    while gc.collect():  # a model under fully_shard takes more than one pass
        pass
    peak_bytes(lambda: None, DEVICE)
    return torch.cuda.memory_stats()["active_bytes.all.current"]


@pytest.mark.parametrize(("group", "name"), [(each[0], name) for name, each in CASES.items()], ids=list(CASES))
def test_predicted_memory_is_the_allocators_peak(group, name, tmp_path):
    ranks, family, batch, arguments, dtype, sizes, options = CASES[name]
    replicas, shards = options.get("replicas", 1), options.get("shards", 1)
    shape = replicas, shards, ranks // (replicas * shards)
    mesh = dist.device_mesh.init_device_mesh(DEVICE, shape, mesh_dim_names=("replicate", "shard", "tp"))
    grid, file = tp.Grid(mesh=mesh["tp"], **arguments), tmp_path / f"{group.rank()}.json"
    settings = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | sizes)
    settings.to_json_file(file)
    job = Job(model_sizes.read(str(file)), scheme_of(grid).sizes, batch, LENGTH, dtype.itemsize, **options)

    before = held()
    # Plain attention saves what a fused kernel does, and its scores.
    model = auto_class(family).from_config(settings, attn_implementation="eager").to(DEVICE)
    tp.parallelize(model, grid, gather_logits="dtensor", fused_loss=job.fused_loss)
    if job.recompute:
        model.gradient_checkpointing_enable()
    if job.fully_shard:
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh["replicate", "shard"], mp_policy=policy)
    casts = torch.autocast(DEVICE, dtype) if job.element_size < 4 and not job.fully_shard else contextlib.nullcontext()
    optimizer = torch.optim.AdamW(model.parameters())
    ids = torch.randint(settings.vocab_size, (batch, LENGTH)).to(DEVICE)

    def step():
        with casts:
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()  # it makes the optimizer's moments
    measured = max(from_all(held() - before + peak_bytes(step, DEVICE)[0]))
    heads = batch / batch_parts(job.axes) * job.model.heads / head_parts(job.axes)
    scores = heads * LENGTH**2 * (4 + job.element_size) * (1 if job.recompute else job.model.layers)
    ratio = memory.peak_bytes(job) / measured
    if group.rank() == 0:
        print(f"\n{name}: {measured / 2**20:.1f} MiB measured, predicted {ratio:.3f}x, scores {scores / measured:.1%}")
    assert scores < 0.02 * measured
    assert abs(ratio - 1) <= WITHIN
