"""`check --model`: compares a shrunken, parallelized copy of a model with dense. Only the config is read."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

import fusedtp as tp
from fusedtp.hf import compat
from fusedtp.native.hardware import hardware
from fusedtp.tools import launch
from fusedtp.tools.check import sample_inputs, small_models
from fusedtp.tools.planner import configs


def _model(source: str) -> tuple[Any, list[str]]:
    """Returns the small model, and the names of the image or audio towers that had to be left out of it."""
    whole = configs.parse(configs.load(source))
    try:
        return small_models.small_model(whole), []
    except Exception:  # a tower may need another library, or may not work at a smaller size
        if whole.get_text_config() is whole:
            raise
        towers = [name for name in whole.sub_configs if "text" not in name]
        return small_models.small_model(whole.get_text_config()), towers


def run(source: str) -> None:
    grid, ranks = tp.Grid(), dist.get_world_size()
    torch.manual_seed(0)
    try:
        model, towers = _model(source)
        inputs, missing = sample_inputs.sample(model, 2, 4 * ranks + 1)
    except Exception as error:  # Transformers raises many different classes of error for a bad config
        cause = f"{type(error).__name__}: {str(error).strip()[:300]}{compat.untested()}"
        launch.stop(f"check: expected --model to name the config of a transformer, got {source!r}: {cause}")
    count = sum(p.numel() for p in model.parameters())
    launch.say(f"{type(model).__name__}, shrunk to {count:,} parameters, on {ranks} ranks of {hardware(grid.device)}")
    launch.say(f"Inputs: {', '.join(name for name, value in inputs.items() if isinstance(value, torch.Tensor))}")
    if untried := ", ".join(towers + missing):
        launch.say(f"NOT TRIED, for want of a small one: {untried}. Give compare_with_dense the real model and batch.")
    try:
        report = tp.compare_with_dense(model, grid, inputs)
    except (ValueError, TypeError) as error:
        launch.stop(f"check: {error}")
    if not report.ok:
        raise SystemExit(1)
