"""What it costs that the ranks compare their values: the same calls with those comparisons, and without them."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import fusedtp as tp
from fusedtp._core.communicator import ALIKE, Communicator
from fusedtp._core.comparisons import Comparisons
from fusedtp.tools.launch import say

from . import modelled
from .harness import OURS, Bench, Call, Samples
from .model import LLAMA_8B, SMALL, Model

UNCHECKED, NEW_TOKENS = "no checks", 8
# The vision tower, which is as deep as the decoder. On GPUs it has the widths of CLIP ViT-L/14, as in LLaVA 1.5.
CPU_TOWER = {"image_size": 112, "hidden_size": 256, "intermediate_size": 1024}
GPU_TOWER = {"image_size": 336, "hidden_size": 1024, "intermediate_size": 4096}
PATCH, IMAGE_TOKEN = 14, 1


@contextlib.contextmanager
def _unchecked() -> Iterator[None]:
    """No fingerprints, no digest of the generators, and each rank keeps its own gradients of replicated modules."""
    copied = Communicator.replicated

    def own(comm: Communicator, parameters: Any, axes: Any, *more: Any) -> Any:
        return copied(comm, parameters, () if axes == ALIKE else axes, *more)

    with (
        mock.patch.object(Comparisons, "possible", lambda self: False),
        mock.patch("fusedtp._core.random.Tracker.digest", lambda self: 0),
        mock.patch.object(Communicator, "replicated", own),
    ):
        yield


class _Job:
    def __init__(self, bench: Bench, sizes: Model) -> None:
        import transformers

        self.bench, self.sizes, self.transformers, self.grid = bench, sizes, transformers, tp.Grid()
        self.vocabulary = sizes.vocabulary or (128_256 if bench.on_gpu else 8192)
        self.tower = (GPU_TOWER if bench.on_gpu else CPU_TOWER) | {"patch_size": PATCH, "num_attention_heads": 16}
        self.image_tokens = (self.tower["image_size"] // PATCH) ** 2
        torch.manual_seed(0)
        self.ids = torch.randint(IMAGE_TOKEN + 1, self.vocabulary, (sizes.batch, sizes.length)).to(bench.device)

    def _config(self, depth: int) -> Any:
        sizes = self.sizes
        return self.transformers.LlamaConfig(
            hidden_size=sizes.hidden,
            intermediate_size=sizes.inner,
            num_attention_heads=sizes.queries // sizes.head_dim,
            num_key_value_heads=sizes.keys // sizes.head_dim,
            head_dim=sizes.head_dim,
            num_hidden_layers=depth,
            vocab_size=self.vocabulary,
            eos_token_id=None,
        )

    def _model(self, kind: Any, config: Any, **options: Any) -> Any:
        with torch.device("meta"):
            model = kind(config).to(self.bench.dtype)
        with modelled.clock_off() if self.bench.modelled else contextlib.nullcontext():
            tp.parallelize(model, self.grid, **options)
        model.to_empty(device=self.bench.device)
        if self.bench.modelled:
            for buffer in model.buffers():  # some hold indices
                buffer.zero_()
        else:
            model.init_weights()
        return model

    def _step(self, model: Any, **inputs: Tensor) -> Call:
        """The optimizer holds one norm. Its step makes the ranks compare their parameters, and takes no time itself."""
        optimizer = torch.optim.SGD(model.get_decoder().norm.parameters(), lr=0)

        def step() -> None:
            result = model(**inputs, use_cache=False)[0]
            result.backward(result.detach())
            optimizer.step()
            model.zero_grad()

        return step

    def fused_loss(self, depth: int) -> Call:
        model = self._model(self.transformers.LlamaForCausalLM, self._config(depth), fused_loss=True)
        return self._step(model, input_ids=self.ids, labels=self.ids)

    def whole_logits(self, depth: int) -> Call:
        return self._step(self._model(self.transformers.LlamaForCausalLM, self._config(depth)), input_ids=self.ids)

    def with_images(self, depth: int) -> Call:
        vision, side = (
            self.transformers.CLIPVisionConfig(**self.tower, num_hidden_layers=depth),
            self.tower["image_size"],
        )
        config = self.transformers.LlavaConfig(
            vision_config=vision,
            text_config=self._config(depth),
            image_token_index=IMAGE_TOKEN,
            vision_feature_layer=-1,
        )
        model = self._model(self.transformers.LlavaForConditionalGeneration, config, fused_loss=True)
        ids = self.ids.clone()
        ids[:, : self.image_tokens] = IMAGE_TOKEN
        return self._step(model, input_ids=ids, labels=self.ids, pixel_values=self.bench.randn(len(ids), 3, side, side))

    def generation(self, depth: int) -> Call:
        model = self._model(self.transformers.LlamaForCausalLM, self._config(depth)).eval()
        return partial(model.generate, self.ids[:, :16], max_new_tokens=NEW_TOKENS, do_sample=False)

    def _time(self, call: Call) -> Samples:
        def unchecked() -> None:
            with _unchecked():
                call()

        gc.collect()  # the model before this one has reference cycles
        torch.cuda.empty_cache()
        call()  # the first pass has no buckets yet
        return self.bench.time({UNCHECKED: unchecked, OURS: call}, burst=1)

    def report(self, title: str, make: Callable[[int], Call]) -> None:
        layers = self.sizes.layers
        if self.bench.modelled:  # the emulator has room for few layers, and its times grow linearly with them
            one, two = self._time(make(1)), self._time(make(2))
            samples = {name: 2 * [one[name][0] + (layers - 1) * (two[name][0] - one[name][0])] for name in one}
        else:
            samples = self._time(make(layers))
        row = self.bench.report(title, str(self.sizes), list(samples), samples)
        say(f"  the checks add {1 / row['speed_up'][UNCHECKED] - 1:.2%}")


def checks(bench: Bench) -> None:
    if not bench.has("transformers", "the checks"):
        return
    job = _Job(bench, bench.model or (LLAMA_8B.on(1, 8192) if bench.on_gpu else SMALL.on(2, 512)))
    with modelled.whole_models() if bench.modelled else contextlib.nullcontext():
        job.report("a step with the fused loss", job.fused_loss)
        job.report("a step from whole logits", job.whole_logits)
        if job.sizes.length > job.image_tokens:
            job.report("a step with an image", job.with_images)
        else:
            bench.skip("a step with an image", f"it needs more than {job.image_tokens} tokens in a sample")
        job.report(f"generate, {NEW_TOKENS} tokens", job.generation)
