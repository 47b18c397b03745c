"""A decoder of Transformers with a few layers and a batch, from which the whole-step suites get one layer's time.

A layer's time is the difference between steps of two depths, so the embedding and the head cancel out."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from . import modelled
from .harness import Bench, Samples
from .model import Model, share

SHALLOW, DEEP = 1, 3
CLASSES_A_RANK = 64  # the head is tiny here, because the suite `loss` times a real one

# Takes the number of layers and whether to checkpoint them. Returns a gradient by which contenders are compared.
Step = Callable[[int, bool], Tensor]


class Decoder:
    """A dense model and a batch. Sizes are rounded up, because the rivals support only even shards."""

    def __init__(self, bench: Bench, model: Model, family: str = "llama", **settings: Any) -> None:
        import transformers

        self.bench, self.transformers, ranks = bench, transformers, dist.get_world_size()
        keys = share(model.keys // model.head_dim, ranks)
        queries = share(share(model.queries // model.head_dim, ranks), keys) * keys
        self.config = transformers.AutoConfig.for_model(
            family,
            hidden_size=model.hidden,
            intermediate_size=share(model.inner, ranks) * ranks,
            num_attention_heads=1,
            num_hidden_layers=DEEP,
            head_dim=model.head_dim,
            vocab_size=CLASSES_A_RANK * ranks,
            use_cache=False,
            **settings,
        )
        self.config.num_attention_heads, self.config.num_key_value_heads = queries * ranks, keys * ranks
        shape = model.batch, share(model.length, ranks) * ranks
        torch.manual_seed(0)
        with torch.device("meta") if bench.modelled else bench.device:
            self.dense = transformers.AutoModelForCausalLM.from_config(self.config, dtype=bench.dtype)
        self.ids = torch.randint(self.config.vocab_size, shape).to(bench.device)
        self.upstream = bench.randn(*shape, self.config.vocab_size)

    def copy(self, convert: Callable[[Any], Any] = lambda model: model) -> Any:
        if not self.bench.modelled:
            return convert(copy.deepcopy(self.dense))
        with modelled.clock_off():
            model = convert(copy.deepcopy(self.dense))
        return model.to_empty(device=self.bench.device)

    def gradient(self, layer: Any) -> Tensor:
        """The gradient that a step returns."""
        raise NotImplementedError

    def of_transformers(self, model: Any, samples: slice = slice(None)) -> Step:
        kind = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"  # differs by version
        checkpointing = False

        def step(depth: int, checkpoints: bool) -> Tensor:
            nonlocal checkpointing
            model.config.num_hidden_layers = depth
            if checkpoints != checkpointing:
                getattr(model, f"{kind}_checkpointing_{'enable' if checkpoints else 'disable'}")()
                checkpointing = checkpoints
            logits = model(input_ids=self.ids[samples]).logits
            (logits.full_tensor() if isinstance(logits, DTensor) else logits).backward(self.upstream[samples])
            gradient = self.gradient(model.model.layers[0])
            model.zero_grad()
            return gradient

        return step

    def layer_times(self, steps: dict[str, Step], checkpoints: bool) -> Samples:
        calls: Any = {(name, n): partial(step, n, checkpoints) for name, step in steps.items() for n in (SHALLOW, DEEP)}
        if self.bench.modelled:
            calls = {key: partial(modelled.afresh, call) for key, call in calls.items()}
        samples: Any = self.bench.time(calls, burst=3 if self.bench.on_gpu else 1)

        def of_a_layer(shallow: float, deep: float) -> float:
            return max((deep - shallow) / (DEEP - SHALLOW), deep / DEEP / 4)  # noise could make the difference negative

        return {name: list(map(of_a_layer, samples[name, SHALLOW], samples[name, DEEP])) for name in steps}


def by_depth(make: Callable[[], Step]) -> Step:
    """Each depth gets its own model, since ours buckets the gradients of the norms that its last pass used."""
    steps = {depth: make() for depth in (SHALLOW, DEEP)}
    return lambda depth, checkpoints: steps[depth](depth, checkpoints)
