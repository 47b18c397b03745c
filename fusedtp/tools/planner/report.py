"""Prints the result of a search, as a table or as JSON."""

from __future__ import annotations

import dataclasses
import json

from fusedtp.tools.planner import recipe
from fusedtp.tools.planner.search import GIB, Layout, Prediction, Search

MOST_ROWS = 12  # in the table


@dataclasses.dataclass
class Answer:
    search: Search
    dtype: str
    source: str  # says where the hardware's rates come from
    rows: list[Prediction]
    left_out: dict[str, str]
    would_fit: list[str]  # if there are no rows, options that would give some

    def _workload(self) -> str:
        search, lora = self.search, self.search.reader.lora
        model = f"{search.reader.source} with LoRA of rank {lora.rank}" if lora else search.reader.source
        return f"{model}, {search.batch} x {search.length} tokens in {self.dtype} on each grid of {search.gpus} GPUs"

    def failure(self) -> str:
        if self.would_fit:
            return f"no grid fits. One would with {', or with '.join(self.would_fit)}."
        return "no grid fits, nor would one with only more GPUs, LoRA, a smaller batch or a shorter length."

    def _notes(self, row: Prediction) -> list[str]:
        """What a user must know or do, besides running the Python."""
        job, reader = row.job, self.search.reader
        in_float32 = job.stream_size > job.element_size and any(layer.experts for _, layer in job.model.kinds)
        notes = {
            job.model.warning: job.model.warning,
            "each rank has whole experts, and needs more time and memory if more than its share of tokens go to them": (
                job.experts_layout == "whole"
            ),
            "each rank has a part of every expert's width": job.experts_layout == "split",
            "attention is not fused by default in this model, so the memory includes its scores": (
                not job.model.fused_attention
            ),
            "from_pretrained refuses these quantized files, so give it a copy of the model that is not quantized": (
                reader.values.get("quantization_config") and not recipe.dequantizer(reader)
            ),
            f"put the model's name or folder in place of {recipe.UNKNOWN_FOLDER}": (
                recipe.name_of(reader.source) == recipe.UNKNOWN_FOLDER
            ),
            f"run the forward pass under torch.autocast('cuda', torch.{self.dtype})": job.autocast,
            "the experts ignore autocast, so on a single grid they compute in float32": in_float32,
        }
        return [note for note, applies in notes.items() if applies]

    def json(self) -> str:
        def flat(row: Prediction) -> dict[str, object]:
            costs = ("grid", "seconds", "sent_bytes", "memory_bytes", "allowance_bytes", "tokens_per_second")
            choices = ("ranks", "replicas", "shards", "recompute", "fused_loss", "experts_layout")
            values = {name: getattr(row, name) for name in costs} | {name: getattr(row.job, name) for name in choices}
            python = recipe.python(search.reader, row.grid, row.job, self.dtype)
            return values | {"data_parallel": row.job.grids, "notes": self._notes(row), "python": python}

        search = self.search
        hardware = {"source": self.source, "flops": search.machine.flops, "memory_bytes": search.memory_bytes}
        report = {"workload": self._workload(), "hardware": hardware | dataclasses.asdict(search.nodes)}
        results = {"predicted": list(map(flat, self.rows)), "left_out": self.left_out, "would_fit": self.would_fit}
        return json.dumps(report | results, indent=1)

    def _advice(self, row: Prediction) -> list[str]:
        job = row.job
        grids = f"{job.grids} data-parallel grids" if job.grids > 1 else "one grid"
        each = f"{job.ranks} ranks, {row.grid}" if job.ranks > 1 else "one rank, so no tensor parallelism"
        lines = [f"fully_shard on a mesh of {job.replicas} to replicate x {job.shards} to shard"] * job.fully_shard
        lines += ["recompute every layer" if job.recompute else "no recomputation", *self._notes(row)]
        python = recipe.python(self.search.reader, row.grid, row.job, self.dtype)
        return [f"Fastest: {grids} of {each}", *(f"  {line}" for line in lines), "", *python]

    def table(self) -> str:
        search, rows, left_out = self.search, self.rows, self.left_out
        links = {"inside": search.nodes.inside, "between": search.nodes.between}
        figures = [f"{search.machine.flops / 1e12:.3g} TFLOP/s", f"{search.nodes.ranks_each} ranks a node"]
        figures += [f"{rate / 1e9:.3g} GB/s {link} nodes" for link, rate in links.items() if rate]
        figures += [f"{search.memory_bytes / GIB:.3g} GiB a rank"]
        lines = [f"Predicted, not measured: a training step of {self._workload()}"]
        lines.append(f"Hardware, {self.source}: {', '.join(figures)}\n")
        if not rows:
            width = max(map(len, left_out), default=0) + 2
            return "\n".join(lines + [f"{name:{width}}left out: {why}" for name, why in left_out.items()])

        names = [
            f"{Layout(r.grid, r.job.axes, r.job.replicas, r.job.shards)} of {r.job.ranks}" for r in rows[:MOST_ROWS]
        ]
        width = max(30, *map(len, names)) + 2
        titles = (
            f"{'step, ms':>12}{'sent, GiB':>12}{'memory, GiB':>14}{'allowance':>11}{'tokens/s':>12}{'recompute':>11}"
        )
        lines.append(f"{'predicted, for one rank':{width}}{titles}")
        for name, row in zip(names, rows, strict=False):
            sizes = f"{row.sent_bytes / GIB:12.2f}{row.memory_bytes / GIB:14.2f}{row.allowance_bytes / GIB:11.2f}"
            recompute = "yes" if row.job.recompute else "no"
            lines.append(f"{name:{width}}{row.seconds * 1e3:12.1f}{sizes}{row.tokens_per_second:12.0f}{recompute:>11}")
        lines.append(f"{len(rows)} fit, and {len(left_out)} are left out. --json lists them all, with the reasons.\n")
        lines.append("Time covers the matmuls, attention and the transfers. Memory assumes AdamW, and batches of text.")
        lines.append("The allowance comes on top, for CUDA, NCCL, the peer buffers and fragmentation.\n")
        return "\n".join(lines + self._advice(max(rows, key=lambda row: row.tokens_per_second)))
