"""The planner's memory against the peak of torch's CUDA allocator, in a training step that its own Python sets up."""

import functools
import gc
import types

import pytest
import torch

import fusedtp as tp
from bench.memory import peak_bytes
from fusedtp.grid import axis_sizes, spell
from fusedtp.tools.planner import memory, recipe
from fusedtp.tools.planner.job import batch_parts, head_parts
from fusedtp.tools.planner.reader import Lora, Reader

from support import DEVICE, from_all
from support.models import transformers

pytestmark = [pytest.mark.gpu, pytest.mark.soak]
WITHIN, LENGTH = 0.15, 4
SIZES = {"hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 4}
GATED = {"intermediate_size": 448, "num_key_value_heads": 4, "head_dim": 32, "vocab_size": 1024}
QWEN_EXPERTS = GATED | {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
LATENT = {"q_lora_rank": 64, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
LATENT |= {"num_key_value_heads": 4, "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
LATENT |= {"n_group": 2, "topk_group": 1}
MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 64}
DELTANET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
FAMILIES = {
    "llama": GATED,
    "qwen3": GATED | {"tie_word_embeddings": True},
    "gpt2": {"vocab_size": 1024, "bos_token_id": 0, "eos_token_id": 0},
    "mixtral": GATED | {"num_local_experts": 4, "intermediate_size": 224},
    "qwen2_moe": QWEN_EXPERTS | {"shared_expert_intermediate_size": 256, "mlp_only_layers": [0]},
    "qwen3_moe": QWEN_EXPERTS,
    "olmoe": GATED | {"num_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 64},
    "gemma3": GATED | {"sliding_window": 2, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "gpt_oss": GATED | {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 128},
    "deepseek_v3": LATENT | {"intermediate_size": 448, "vocab_size": 1024, "first_k_dense_replace": 1},
    "bamba": GATED | MAMBA | {"attn_layer_indices": [3]},
    "qwen3_5_text": GATED | DELTANET,
    "lfm2": GATED | {"layer_types": ["conv", "conv", "conv", "full_attention"]},
    "diffllama": GATED,  # its attention runs whole
    "gemma4_text": GATED
    | {"global_head_dim": 32, "vocab_size_per_layer_input": 1024, "hidden_size_per_layer_input": 16},
}
TOWER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"image_size": 16, "patch_size": 4}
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
case("experts-whole", 4, "qwen3_moe", batch=512, whole_experts=True, fused_loss=True)
case("experts-whole-recompute", 2, "qwen3_moe", batch=512, whole_experts=True, recompute=True, fused_loss=True)
case(
    "experts-whole-padded", 2, "olmoe", batch=4, sizes={"num_experts": 6}, whole_experts=True, shards=2, fused_loss=True
)
case("experts-whole-lora", 2, "deepseek_v3", whole_experts=True, lora=8, fused_loss=True)
case("experts-adapted", 2, "qwen3_moe", batch=64, lora=8, targets=("all-linear",), fused_loss=True)
case("mamba", 2, "bamba", batch=8, length=64, fused_loss=True)
case("deltanet", 2, "qwen3_5_text", batch=8, length=64, fused_loss=True)
case("short-convolutions", 2, "lfm2", fused_loss=True)
case("gemma3", 2, "gemma3", fused_loss=True)
case("gemma3-shards", 2, "gemma3", shards=2, fused_loss=True)
case("gemma3-lora", 2, "gemma3", lora=8, fused_loss=True)
case("gpt-oss", 2, "gpt_oss", fused_loss=True)
case("gpt-oss-shards", 2, "gpt_oss", shards=2, fused_loss=True)
case("gpt-oss-scores", 2, "gpt_oss", batch=4, length=256, fused_loss=True)
case("gpt-oss-lora", 2, "gpt_oss", lora=8, fused_loss=True)
case("deepseek", 2, "deepseek_v3", fused_loss=True)
case("deepseek-shards", 2, "deepseek_v3", batch=512, shards=2, recompute=True, fused_loss=True)
case("deepseek-lora", 2, "deepseek_v3", shards=2, lora=8, fused_loss=True)
case("lora-activations", 2, lora=8, fused_loss=True)
case("lora-weights", 2, batch=4, lora=2, sizes={"hidden_size": 256}, fused_loss=True)
case("lora-recompute", 2, batch=1024, sizes=DEEP, lora=8, recompute=True, fused_loss=True)
case("lora-shards", 2, shards=2, lora=8, fused_loss=True)
case("lora-shards-weights", 1, batch=4, shards=4, lora=2, sizes={"hidden_size": 256}, fused_loss=True)
case("lora-replicas", 1, batch=4, replicas=2, lora=2, sizes={"hidden_size": 256}, fused_loss=True)
case("lora-split-logits", 2, sizes=LARGE_VOCABULARY, lora=8, targets=("q_proj", "v_proj"))
case("lora-whole-logits", 2, sizes=LARGE_VOCABULARY, lora=8, targets=("q_proj", "lm_head"))
case("lora-2d", 4, grid={"scheme": "2d"}, batch=512, lora=8)
case("whole-modules", 2, "diffllama", batch=128, fused_loss=True)
case("no-sequence-parallelism", 2, "gemma4_text", fused_loss=True)


def held():
    while gc.collect():  # a model under fully_shard takes more than one pass
        pass
    peak_bytes(lambda: None, DEVICE)
    return torch.cuda.memory_stats()["active_bytes.all.current"]


@pytest.mark.parametrize(("group", "name"), [(each[0], name) for name, each in CASES.items()], ids=list(CASES))
def test_predicted_memory_is_the_allocators_peak(group, name, tmp_path):
    ranks, family, batch, grid, dtype, sizes, options = CASES[name]
    options, grid, folder = dict(options), dict(grid), tmp_path
    length, lora, targets = options.pop("length", LENGTH), options.pop("lora", 0), options.pop("targets", ())
    text = SIZES | FAMILIES[family] | sizes
    settings = {"text_config": text, "vision_config": TOWER, "mm_tokens_per_image": 4} if family == "gemma3" else text
    dense = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    dense.save_pretrained(folder)  # only rank 0 writes
    torch.distributed.barrier()
    reader = Reader(str(folder)).with_lora(Lora(lora, targets)) if lora else Reader(str(folder))
    scheme, grids = grid.pop("scheme", "1d"), options.get("replicas", 1) * options.get("shards", 1)
    job = reader.job(axis_sizes(scheme, ranks // grids, **grid), batch, length, dtype.itemsize, **options)

    before, names = held(), {}
    *imports, make_grid, make_model = recipe.python(reader, spell(scheme, grid), job, str(dtype).removeprefix("torch."))
    exec("\n".join([*imports, make_grid]), names)
    # Plain attention saves what a fused kernel does, and its scores.
    names["tp"] = types.SimpleNamespace(
        from_pretrained=functools.partial(tp.from_pretrained, attn_implementation="eager")
    )
    exec(make_model, names)
    model = names.pop("model").train()
    optimizer = torch.optim.AdamW(model.parameters())
    ids = torch.randint(text["vocab_size"], (batch, length)).to(DEVICE)

    def step():
        with torch.autocast(DEVICE, dtype, enabled=job.autocast):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()  # it makes the optimizer's moments
    measured = max(from_all(held() - before + peak_bytes(step, DEVICE)[0]))
    heads = batch / batch_parts(job.axes) * text["num_attention_heads"] / head_parts(job.axes)
    attending = sum(count for count, layer in job.model.kinds if layer.attention)
    scores = heads * length**2 * (4 + job.element_size) * (1 if job.recompute else attending)
    ratio = memory.peak_bytes(job) / measured
    if group.rank() == 0:
        print(f"\n{name}: {measured / 2**20:.1f} MiB measured, predicted {ratio:.3f}x, scores {scores / measured:.1%}")
    assert scores < 0.02 * measured or not job.model.fused_attention
    assert abs(ratio - 1) <= WITHIN
