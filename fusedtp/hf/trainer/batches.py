"""Gives all ranks of a grid the same batch: one rank reads it and broadcasts it. Equal seeds would not be enough,
because a data set or a collator may take random numbers from any source."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from accelerate.data_loader import get_sampler, prepare_data_loader, skip_first_batches
from accelerate.utils import find_batch_size, recursively_apply
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from fusedtp._core.hosts import Hosts
from fusedtp.hf.trainer.replicas import Replicas


class SharedLoader:
    """Wraps a loader that Accelerate has prepared.

    An indexed data set is divided among the grids, and each grid's first rank reads its share. An `IterableDataset`
    cannot be divided before it is read, so rank 0 of the job reads it, in rounds of one batch for each grid.
    With `dispatch_batches=False`, as in TRL, each grid reads it too, and keeps the share that Accelerate gives it.
    """

    def __init__(self, loader: DataLoader[Any], replicas: Replicas, options: Any) -> None:
        self.replicas, iterable = replicas, isinstance(loader.dataset, IterableDataset)
        self.own_stream = iterable and replicas.count > 1 and options.dispatch_batches is False
        self.streams = iterable and not self.own_stream
        self.group: dist.ProcessGroup = replicas.job if self.streams else replicas.grid
        self.round = replicas.count if self.streams else 1
        own_seed = torch.initial_seed() if options.data_seed is None else options.data_seed
        self.seed = Hosts(replicas.job).broadcast("Trainer: making a loader", own_seed)
        self.non_blocking = options.non_blocking
        self.inner = prepare_data_loader(
            loader,
            num_processes=1 if self.streams else replicas.count,
            process_index=0 if self.streams else replicas.index,
            use_seedable_sampler=options.use_seedable_sampler,
            data_seed=self.seed,
        )
        self.sampler: Any = None if iterable else get_sampler(loader)

    def __getattr__(self, name: str) -> Any:
        if name == "inner":  # `copy.copy` looks up attributes before it has set any
            raise AttributeError(name)
        return getattr(self.inner, name)

    def __len__(self) -> int:
        return math.ceil(len(self.inner) / self.round)

    def skipping(self, count: int) -> SharedLoader:
        rest = copy.copy(self)
        rest.inner = skip_first_batches(self.inner, count * self.round)
        return rest

    def __iter__(self) -> Iterator[Any]:
        inner, hosts, reads = self.inner, Hosts(self.group), self.group.rank() == 0
        if hasattr(self.sampler, "seed") and hasattr(self.sampler, "set_epoch"):  # as TRL's RepeatSampler has
            self.sampler.set_epoch(inner.iteration)  # after a resume, Accelerate's wrappers do not pass the epoch on
        elif self.replicas.count > 1 and hasattr(self.sampler, "generator"):  # all grids must shuffle alike
            self.sampler.generator = torch.Generator().manual_seed(self.seed + inner.iteration)
        source = iter(inner)
        batches: list[Any] = []

        def read() -> tuple[list[Any], bool, int]:
            """Reads one round into `batches`. The result has only their shapes, as tensors on the meta device."""
            batches.clear()
            for batch in source:
                batches.append(batch)
                if len(batches) == self.round or inner.end_of_dataloader:
                    break
            stream_ends = self.streams and inner.end_of_dataloader
            samples = sum(map(_samples_in, batches)) if stream_ends else inner.remainder
            return recursively_apply(lambda tensor: tensor.to("meta"), batches), inner.end_of_dataloader, samples

        if not reads:
            inner.begin()
            if self.replicas.grid.rank() == 0:  # every dense process makes an iterator, which draws a random number
                iter(inner.base_dataloader)
        while True:
            # Accelerate reads these two attributes to drop the padding from the metrics of the last batch.
            shapes, inner.end_of_dataloader, inner.remainder = hosts.on_first("Trainer: reading a batch", read)
            if self.own_stream and len(set(Hosts.of_job().all_gather("Trainer: reading a batch", not shapes))) > 1:
                raise ValueError(
                    "Trainer: expected the IterableDataset's shards to give every grid the same number of batches, but "
                    f"some grids have run out. Stop earlier, or use fewer than {self.replicas.count} shards."
                )
            if not shapes:
                break
            arrived = recursively_apply(self._send, batches if reads else shapes)
            yield arrived[self.replicas.index % len(arrived)]  # if the last round is short, some grids repeat a batch
        if not reads:
            inner.end()
        self.replicas.random.share("Trainer")  # only the rank that read has advanced its random generators

    def _send(self, tensor: Tensor) -> Tensor:
        device = self.replicas.device
        if tensor.is_meta:
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        tensor = tensor.to(device, non_blocking=self.non_blocking).contiguous()
        if self.group.size() > 1 and tensor.numel():
            dist.broadcast(tensor.view(-1).view(torch.uint8), dist.get_global_rank(self.group, 0), self.group)
        return tensor


def _samples_in(batch: Any) -> int:
    """The trainers that sample completions have no collator, and their batch is a list of the data set's rows."""
    return len(batch) if isinstance(batch, list) and isinstance(batch[0], Mapping) else find_batch_size(batch)
