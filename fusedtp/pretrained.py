"""`from_pretrained`. It opens a model with `hf/pretrained/`, parallelizes it, and then reads each rank's blocks."""

from __future__ import annotations

import os
import socket
import zlib
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist

from fusedtp._core import libraries
from fusedtp._core.hosts import Hosts
from fusedtp.grid import Grid
from fusedtp.hf import compat
from fusedtp.models import parallelize
from fusedtp.plan import Plan

T = TypeVar("T")
OP = "from_pretrained"
PATIENCE = timedelta(hours=6)  # a download, or a read from a slow disk, outlasts the process group's timeout


@torch.inference_mode(False)
def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    grid: Grid,
    model_class: type | None = None,
    peft_config: Any = None,
    gather_logits: Literal[True, "dtensor"] = True,
    fused_loss: bool = False,
    *,
    plan: Plan | None = None,
    experts: Literal["auto", "whole", "split"] = "auto",
    tokens: int = 16384,
    mp_policy: Any = None,
    new_num_tokens: int | None = None,
    strict: bool = True,
    **options: Any,
) -> Any:
    """Returns the model that Transformers' `from_pretrained` would, parallelized over `grid`, and under `fully_shard`
    if the job has several grids. Every rank of the job calls it, and reads only its own blocks.

    Args:
        model_class: a model class or an auto class of Transformers. By default `AutoModelForCausalLM`.
        peft_config: adds this adapter, as `peft.get_peft_model` does. New weights are drawn from rank 0's seed. For
            several adapters, pass a dict of configs by name. The first is the active one.
        gather_logits, fused_loss, plan, experts, tokens: as for `parallelize`.
        mp_policy: the `MixedPrecisionPolicy` for `fully_shard`.
        new_num_tokens: resizes the embedding and the head, as `resize_token_embeddings` does.
        strict: refuses files that lack any weight other than a new head's.
        options: for Transformers' `from_pretrained`, such as `dtype`, `revision` or `num_labels`.
    """
    from fusedtp.hf.pretrained import additions, data_parallel, opening, values  # they import Transformers

    job = Hosts.of_job()
    adapters = {} if peft_config is None else peft_config if isinstance(peft_config, dict) else {"default": peft_config}

    def together(action: Callable[[], T]) -> T:
        with torch.device("cpu"):  # under another default device, Transformers would read the whole model onto it
            return job.on_all(OP, action, patience=PATIENCE)

    def check() -> None:
        if not isinstance(name_or_folder, str | os.PathLike) or not isinstance(grid, Grid):
            given = f"{type(name_or_folder).__name__} and {type(grid).__name__}"
            raise TypeError(f"{OP}: expected a name or a folder, and a Grid, got {given}")
        if not all(isinstance(config, compat.peft_config()) for config in adapters.values()):
            raise TypeError(f"{OP}: expected peft_config to be a PeftConfig or a dict of them, got {peft_config!r:.80}")
        if new_num_tokens is not None and (type(new_num_tokens) is not int or new_num_tokens < 1):
            raise ValueError(f"{OP}: expected new_num_tokens to be a positive int or None, got {new_num_tokens!r:.80}")
        data_parallel.check_grid(OP, grid, mp_policy)

    def open_model(**changes: Any) -> opening.Opened:
        return opening.open_model(os.fspath(name_or_folder), model_class, strict, options | changes, job.rank == 0)

    together(check)
    with compat.naming_untested():
        # Opening downloads the files. So the first rank of each host opens them first, and the others find them cached.
        first_of_host = job.all_gather(OP, socket.gethostname()).index(socket.gethostname()) == job.rank
        early = together(lambda: open_model() if first_of_host else None)
        opened = together(lambda: early or open_model(force_download=False))
        model = together(lambda: additions.with_adapters(additions.resized(opened.model, new_num_tokens), adapters))
        listed = repr([(name, p.shape, p.dtype, p.requires_grad) for name, p in model.named_parameters()]).encode()
        digests = {"the digest of the files": opened.digest, "the digest of the parameters' shapes": zlib.crc32(listed)}
        how: dict[str, Any] = {"gather_logits": gather_logits, "fused_loss": bool(fused_loss)}
        how |= {"experts": experts, "tokens": tokens}
        job.agree(OP, lambda: (digests | how, []))

        taken = values.Values(model)
        job.on_all(
            OP,
            lambda: parallelize(model, grid, plan, **how),
            at_once=(torch.OutOfMemoryError, dist.DistError),
        )
        if grid.data_mesh is not None:
            data_parallel.shard(OP, model, grid, mp_policy)
        together(lambda: taken.read_stored(shows_progress=job.rank == 0))
        taken.share_new(OP, job)
        if grid.data_mesh is not None:
            data_parallel.settle_dtypes(model)
    return (model, opened.info) if options.get("output_loading_info") else model


libraries.FROM_PRETRAINED.append(from_pretrained)
