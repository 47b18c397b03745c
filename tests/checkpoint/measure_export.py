"""Prints the peak anonymous memory and the time that each rank needs to export a float32 model. Start it with torchrun.

With the default sizes, the model has just over 1 GB."""

import argparse
import contextlib
import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers

import fusedtp as tp

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import from_all
from support.memory import peak_growth

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("kind", choices=["llama", "mixtral", "trainer"])
parser.add_argument("folder")
parser.add_argument("--layers", type=int, default=16)
parser.add_argument("--width", type=int, default=1024)
parser.add_argument("--file", default="100MB")
options = parser.parse_args()
measured = {}


@contextlib.contextmanager
def measuring():
    dist.barrier()
    with peak_growth() as growth:
        wall, cpu = time.perf_counter(), time.process_time()
        yield
        measured.update(seconds=time.perf_counter() - wall, cpu_seconds=time.process_time() - cpu)
    measured["peak_bytes"] = growth.bytes


class Trainer(tp.hf.Trainer):
    max_shard_size = options.file

    def _save_checkpoint(self, *args, **kwargs):
        with measuring():
            super()._save_checkpoint(*args, **kwargs)


grid, width = tp.Grid("1d"), options.width
sizes = {"hidden_size": width, "num_hidden_layers": options.layers, "vocab_size": 16 * width}
sizes |= {"num_attention_heads": 8, "num_key_value_heads": 8}
if options.kind == "mixtral":
    config = transformers.MixtralConfig(**sizes, intermediate_size=width * 7 // 16, num_local_experts=8)
else:
    config = transformers.LlamaConfig(**sizes, intermediate_size=width * 7 // 2)
torch.manual_seed(0)
model = tp.parallelize(transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32), grid)
if options.kind == "trainer":
    arguments = {"max_steps": 1, "per_device_train_batch_size": 2, "use_cpu": True, "disable_tqdm": True}
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.arange(16).view(2, 8)]
    Trainer(model, transformers.TrainingArguments(options.folder, **arguments), train_dataset=rows).train()
else:
    with measuring():
        model.save_pretrained(options.folder, max_shard_size=options.file)
by_rank = {name: from_all(round(value, 2)) for name, value in measured.items()}
if dist.get_rank() == 0:
    print("\n" + json.dumps({"model_bytes": sum(each.nbytes for each in model.parameters()), **by_rank}))
