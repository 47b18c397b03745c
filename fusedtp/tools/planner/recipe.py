"""Writes the Python that sets a planned layout up."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from fusedtp.tools.planner.job import Job
from fusedtp.tools.planner.reader import Reader

UNKNOWN_FOLDER = "path/to/the/weights"
_DEQUANTIZING = {"fp8": "FineGrainedFP8Config", "mxfp4": "Mxfp4Config"}  # the methods that `from_pretrained` can undo


def dequantizer(reader: Reader) -> str | None:
    """The name of the class of Transformers that makes the model's quantized files load as plain weights."""
    settings = reader.values.get("quantization_config")
    return _DEQUANTIZING.get(str(settings.get("quant_method"))) if isinstance(settings, dict) else None


def name_of(source: str) -> str:
    """The name that `from_pretrained` takes. A config.json stands for its folder, and any other file for none."""
    path = Path(source)
    if path.is_dir() or not path.exists():
        return source
    return str(path.parent) if path.name == "config.json" else UNKNOWN_FOLDER


def _call(function: str, *arguments: str, **keywords: Any) -> str:
    given = [f"{name}={value}" for name, value in keywords.items() if value]
    return f"{function}({', '.join([*arguments, *given])})"


def python(reader: Reader, grid: str, job: Job, dtype: str) -> list[str]:
    """Returns the lines of imports, and then the line that makes the grid and the one that makes the model.
    `grid` is the call of `Grid` with the scheme's arguments."""
    lora, undoes = reader.lora, dequantizer(reader)
    casts = job.fully_shard and job.element_size < job.master_size
    libraries = [
        *["peft"] * bool(lora),
        "torch",
        *["transformers"] * bool(reader.class_name or undoes),
        "fusedtp as tp",
    ]
    imports = [f"import {', '.join(libraries)}", *["from torch.distributed.fsdp import MixedPrecisionPolicy"] * casts]

    replicas = f", replicas={job.replicas}" * (job.replicas > 1)
    adapters = {name: repr(value) for name, value in lora.arguments(reader.generates).items()} if lora else {}
    model = _call(
        "tp.from_pretrained",
        repr(name_of(reader.source)),
        "grid",
        model_class=reader.class_name and f"transformers.{reader.class_name}",
        peft_config=lora and _call("peft.LoraConfig", **adapters),
        gather_logits=not (job.fused_loss or job.whole_logits) and repr("dtensor"),
        fused_loss=job.fused_loss,
        experts=job.experts_layout and repr(job.experts_layout),
        dtype=f"torch.{dtype if lora or job.element_size == job.master_size else 'float32'}",
        quantization_config=undoes and f"transformers.{undoes}(dequantize=True)",
        mp_policy=casts and _call("MixedPrecisionPolicy", param_dtype=f"torch.{dtype}", reduce_dtype="torch.float32"),
    )
    kind = "activation" if hasattr(reader.base, "activation_checkpointing_enable") else "gradient"  # its older name
    recompute = f".train(); model.{kind}_checkpointing_enable()" * job.recompute  # it has no effect in eval mode
    return [*imports, f"grid = tp.{grid[:-1]}, ranks={job.ranks}{replicas})", f"model = {model}{recompute}"]
