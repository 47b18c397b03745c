"""Generation with vLLM, through TRL's `VLLMGeneration`. That class hands the weights over one whole tensor at a time.

It keeps counting ranks, because it places vLLM's engines and its weight transfer by rank.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fusedtp._core.hosts import Hosts
from fusedtp._core.wrappers import replaced
from fusedtp.checkpoint.model_state import reshard
from fusedtp.hf import compat
from fusedtp.hf.trainer.replicas import Replicas

if TYPE_CHECKING:
    _Stock = Any
else:
    _Stock = object


@functools.cache
def on_grid(stock: type) -> type:
    return type(f"{stock.__name__}OnGrid", (_Generation, stock), {})


class _Generation(_Stock):
    def __init__(self, replicas: Replicas, **options: Any) -> None:
        self.grid_hosts = Hosts(replicas.grid)
        super().__init__(**options)

    def sync_weights(self) -> None:
        reshard(self.model)
        with replaced(getattr(self, compat.GATHERING_BACKEND), "gather_params", _Gathering(self.model)):
            super().sync_weights()

    def generate(self, prompts: list[Any], images: list[Any] | None, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Each prompt of the grid goes to vLLM from one rank, and every rank gets all the results."""
        hosts = self.grid_hosts
        if self.mode == "colocate":  # every rank has an engine, or a part of one
            own = slice(hosts.rank * len(prompts) // hosts.size, (hosts.rank + 1) * len(prompts) // hosts.size)
        else:  # a prompt's repeats must stay together, since TRL sends only the first of them to the server
            own = slice(None if hosts.rank == 0 else 0)
        result = super().generate(prompts[own], images and images[own], *args, **kwargs)
        parts = hosts.all_gather("vLLM: sharing the completions", result if prompts[own] else None)
        columns = zip(*filter(None, parts), strict=True)
        return tuple(None if None in column else [row for part in column for row in part] for column in columns)


class _Gathering:
    """TRL's hook around its reading of one weight. It passes that weight, which it gathers itself, and then the
    parameters of the LoRA layer that it will merge into it. Within the block, that layer shows whole tensors."""

    def __init__(self, model: nn.Module) -> None:
        self.owners: dict[Tensor, tuple[nn.Module, str]] = {
            p: (m, name) for m in model.modules() for name, p in m.named_parameters(recurse=False)
        }
        variants = [m for m in model.modules() if isinstance(m, compat.lora_layer()) and m.lora_variant]
        self.read_again = {layer.get_base_layer().weight for layer in variants}  # DoRA takes the norms of their rows

    @contextlib.contextmanager
    def __call__(self, parameters: Sequence[Tensor]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for parameter in parameters if parameters[0] in self.read_again else parameters[1:]:
                if isinstance(parameter, DTensor):
                    stack.enter_context(replaced(*self.owners[parameter], parameter.full_tensor().detach()))
            yield
