"""The manual's recipe for a large model, run small, and the memory that loading takes."""

import contextlib
import json
import os
import shutil
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fusedtp as tp

from support import DEVICE, models, on_grids, on_rank_0, on_ranks, soak
from support.manual import DOCS, run
from support.memory import peak_growth
from support.trainers import isolated, texts, tokenizer, transformers

datasets = pytest.importorskip("datasets")
CAUSAL = transformers.AutoModelForCausalLM


@on_ranks(4)
@pytest.mark.parametrize(("lora", "ranks"), [(True, 2), (False, 2), soak(True, 4), soak(False, 4)])
@isolated
def test_the_recipe_trains_resumes_and_exports(group, lora, ranks, tmp_path):
    def prepare():
        models.tiny("llama").bfloat16().save_pretrained("base")
        tokenizer().save_pretrained("base")
        rows = [" ".join(map(str, row["input_ids"])) for row in texts(24)]
        (tmp_path / "train.jsonl").write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))

    def exported():
        names = run(
            DOCS / "large-models.md", {"name": "base", "ranks": ranks, "lora": lora, "steps": 4, "save_steps": 2}
        )
        dist.barrier()
        weights = CAUSAL.from_pretrained("export").state_dict()
        torch.testing.assert_close(weights, tp.full_state_dict(names["model"]), rtol=0, atol=0)
        assert transformers.AutoTokenizer.from_pretrained("export").eos_token == "<eos>"
        return {key: value.clone() for key, value in weights.items()}, names["trainer"]

    offline = {"HF_DATASETS_CACHE": tmp_path / "cache", "HF_UPDATE_DOWNLOAD_COUNTS": False}
    with contextlib.chdir(tmp_path), mock.patch.multiple(datasets.config, **offline):
        on_rank_0(prepare)
        uninterrupted, _ = exported()
        base = CAUSAL.from_pretrained("base").state_dict()
        assert any(not torch.equal(uninterrupted[key], base[key]) for key in base)
        assert os.path.exists("adapter/adapter_model.safetensors") == lora

        on_rank_0(lambda: [shutil.rmtree(folder) for folder in ("run/checkpoint-4", "export")])
        step = tp.hf.TrainerMixin.training_step
        with mock.patch.object(tp.hf.TrainerMixin, "training_step", autospec=True, side_effect=step) as steps:
            resumed, _ = exported()
        assert steps.call_count == 2
        torch.testing.assert_close(resumed, uninterrupted, rtol=0, atol=0)


def stored_in_bfloat16(folder, family, **sizes):
    usual = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 32000}
    with torch.device("meta"):
        model = CAUSAL.from_config(transformers.AutoConfig.for_model(family, **usual | sizes), dtype=torch.bfloat16)
    on_rank_0(lambda: model.to_empty(device="cpu").save_pretrained(folder, max_shard_size="100MB"))
    return folder


@on_grids("1d-2")
@pytest.mark.soak
@pytest.mark.skipif(DEVICE != "cpu", reason="measures host memory")
@pytest.mark.parametrize(
    "sizes",
    [
        {"family": "llama", "num_hidden_layers": 15, "intermediate_size": 3072},
        {"family": "mixtral", "num_hidden_layers": 4, "intermediate_size": 1792},
        {"family": "llama", "num_hidden_layers": 150, "intermediate_size": 1024, "hidden_size": 512},
    ],
    ids=["llama", "mixtral", "deep"],
)
def test_loading_takes_little_more_than_a_ranks_share(grid, sizes, tmp_path):
    from fusedtp.hf.pretrained import opening  # noqa: F401 (imports are not counted)

    folder = stored_in_bfloat16(tmp_path, **sizes)
    with peak_growth() as growth:
        model = tp.from_pretrained(folder, grid, dtype=torch.float32)
    size = 4 * model.num_parameters()
    print(f"{growth.bytes / size:.1%} of {size / 1e9:.2f} GB")
    assert size > 1e9 and 0.45 * size < growth.bytes < 0.6 * size
