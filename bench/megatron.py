"""megatron-core's own linear layers, with sequence parallelism. Activations are [tokens, 1, features]."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

NAME, PACKAGE = "megatron-core", "megatron.core"


@contextlib.contextmanager
def started(device: torch.device) -> Iterator[None]:
    """Puts all ranks in one tensor-parallel group. Megatron allocates on CUDA's current device, so CPUs patch that."""
    state = importlib.import_module(PACKAGE).parallel_state
    on_cpu = mock.patch.object(torch.cuda, "current_device", lambda: "cpu")
    with on_cpu if device.type == "cpu" else contextlib.nullcontext():
        state.initialize_model_parallel(
            dist.get_world_size(),
            create_gloo_process_groups=False,
            high_priority_stream_groups=["tp"] if device.type == "cuda" else None,  # as the other contenders have
        )
        yield
        state.destroy_model_parallel()


def linear(weight: Tensor, column: bool) -> Any:
    """Makes a Megatron linear whose parameter shares memory with `weight`, which is this rank's shard."""
    core, ranks = importlib.import_module(PACKAGE), dist.get_world_size()
    config = core.ModelParallelConfig(
        tensor_model_parallel_size=ranks,
        sequence_parallel=ranks > 1,
        params_dtype=weight.dtype,
        use_cpu_initialization=weight.is_cpu,
        perform_initialization=False,
    )
    (n, k), shared = weight.shape, {"config": config, "init_method": None, "bias": False, "skip_bias_add": False}
    if column:
        layer = core.tensor_parallel.ColumnParallelLinear(k, n * ranks, **shared)
    else:
        layer = core.tensor_parallel.RowParallelLinear(k * ranks, n, input_is_parallel=True, **shared)
    layer.weight = nn.Parameter(weight.detach())
    return layer


def on_tokens(weight: Tensor, column: bool) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """Returns a Megatron linear as a function of [tokens, features], and the linear's parameter."""
    layer = linear(weight, column)
    return lambda x: layer(x.unsqueeze(1))[0].squeeze(1), layer.weight
