"""Stands in for vLLM at the names by which TRL's `VLLMGeneration` reaches it. It opens no socket.

The engine is a dense model whose weights start as NaN, so it can sample only after all of them have been handed over.
"""

import contextlib
import os
import weakref
import zlib
from types import SimpleNamespace
from unittest import mock

import torch
from packaging.version import Version

from support.models import transformers


class Engine:
    """Has the methods of both vLLM's `LLM` and TRL's `VLLMClient`."""

    base_url, _preserved = "", ()

    def __init__(self, name, serves_lora):
        self.name, self.serves_lora, self.prompts, self.ranks = name, serves_lora, [], []
        self.dense = transformers.AutoModelForCausalLM.from_pretrained(name)
        for parameter in self.dense.parameters():
            parameter.data.fill_(torch.nan)
        runner = SimpleNamespace(reload_weights=lambda weights_iterator, **options: self.take(weights_iterator))
        executor = SimpleNamespace(driver_worker=SimpleNamespace(model_runner=runner))
        self.llm_engine = SimpleNamespace(model_executor=executor, reset_encoder_cache=self.ignore)

    def ignore(self, *args, **kwargs):
        return 1

    init_communicator = close_communicator = _check_weight_transfer = get_world_size = ignore
    reset_prefix_cache = reset_encoder_cache = unload_lora_adapter = ignore

    def get_server_info(self):
        return {
            "model_config": {"logprobs_mode": "processed_logprobs"},
            "lora_config": {"max_lora_rank": 8, "max_loras": 2} if self.serves_lora else None,
            "parallel_config": {"data_parallel_size": 1},
        }

    def take(self, weights):
        """Checks that the weights come whole and plain, and that the sender keeps no earlier one alive."""
        names, earlier = [], []
        for name, weight in weights:
            assert type(weight) is torch.Tensor and weight.shape == self.dense.get_parameter(name).shape, name
            self.dense.get_parameter(name).data.copy_(weight)
            names.append(name)
            assert not any(each() is not None for each in earlier[:-1]), name
            earlier.append(weakref.ref(weight))
        assert sorted(names) == sorted(dict(self.dense.named_parameters()))

    def update_named_params(self, metadata, weights):
        self.take(weights)

    def load_lora_adapter(self, name, folder):
        import peft

        with torch.random.fork_rng([]):
            base = transformers.AutoModelForCausalLM.from_pretrained(self.name)
            self.dense = peft.PeftModel.from_pretrained(base, folder, torch_device="cpu").merge_and_unload()

    @torch.no_grad()
    def sample(self, prompts, max_tokens, temperature, **others):
        """Each completion depends on the weights, on its prompt, and on how often that prompt came before it."""
        self.prompts += prompts
        for index, prompt in enumerate(prompts):
            generator = torch.Generator().manual_seed(zlib.crc32(bytes([*prompt, prompts[:index].count(prompt)])))
            ids, log_probs = [], []
            while len(ids) < max_tokens and 1 not in ids:
                scores = (self.dense(torch.tensor([prompt + ids])).logits[0, -1] / temperature).log_softmax(-1)
                ids.append(int((scores - torch.rand(len(scores), generator=generator).log().neg().log()).argmax()))
                log_probs.append(scores[ids[-1]].item())
            yield ids, log_probs

    def generate(self, prompts, sampling_params=None, n=1, **options):
        if sampling_params is None:  # as the server's client
            results = list(self.sample([prompt for prompt in prompts for _ in range(n)], **options))
            log_probs = [[[value] for value in values] for _, values in results]
            return {"prompt_ids": prompts, "completion_ids": [ids for ids, _ in results], "logprobs": log_probs}
        prompts, outputs = [row["prompt_token_ids"] for row in prompts], []
        for prompt, (ids, values) in zip(prompts, self.sample(prompts, **sampling_params), strict=True):
            log_probs = [{id_: SimpleNamespace(rank=1, logprob=value)} for id_, value in zip(ids, values, strict=True)]
            output = SimpleNamespace(token_ids=ids, logprobs=log_probs)
            outputs.append(SimpleNamespace(prompt_token_ids=prompt, outputs=[output]))
        return outputs


@contextlib.contextmanager
def vllm_stand_in(name, version="0.27.0", serves_lora=False):
    """Yields this rank's engine. From 0.36 on, TRL gives the weights to one of vLLM's transfer engines."""
    engine = Engine(name, serves_lora)

    def transfer(info, client, source):
        engine.ranks.append(info["rank"])
        return SimpleNamespace(send_weights=lambda: engine.take(source()), model_update_group=None)

    def available(min_version="0"):
        return Version(version) >= Version(min_version)

    names = dict.fromkeys(["LLM", "VLLMClient"], lambda **options: engine)
    names |= dict.fromkeys(["SamplingParams", "InprocTrainerInitInfo", "NCCLTrainerInitInfo"], dict)
    names |= dict.fromkeys(["LLMWeightSyncClient", "HTTPVLLMWeightSyncClient", "get_ip"], engine.ignore)
    for kind in ("Inproc", "NCCL"):
        names[f"{kind}TrainerWeightTransferEngine"] = SimpleNamespace(trainer_init=transfer)
    names |= {"_TrainerWeightSource": lambda weights, preserved: weights, "ensure_master_addr_port": engine.ignore}
    with (
        mock.patch.multiple("trl.generation.vllm_generation", create=True, is_vllm_available=available, **names),
        mock.patch("trl.trainer.distillation_trainer.is_vllm_available", available),
        mock.patch.dict(os.environ),
    ):
        yield engine
