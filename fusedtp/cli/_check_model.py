"""`check --model`: holds a shrunken copy of a language model against dense. No weights are read."""

from __future__ import annotations

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

import fusedtp as tp
from fusedtp.cli import launch
from fusedtp.hf import compat, shrink
from fusedtp.tuning import config


def _model(source: str) -> Any:
    import transformers

    with tempfile.TemporaryDirectory() as folder:  # Transformers itself reads nothing but plain UTF-8
        Path(folder, "config.json").write_text(json.dumps(config.load(source)))
        return shrink.small_model(transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False))


def run(source: str) -> None:
    grid = tp.Grid()
    torch.manual_seed(0)
    try:
        model = _model(source)
    except Exception as error:  # a config may be wrong in any way, and Transformers has a class for each
        cause = f"{type(error).__name__}: {str(error).strip()[:300]}{compat.untested()}"
        launch.stop(f"check: expected --model to name the config of a causal language model, got {source!r}: {cause}")
    ranks, count = dist.get_world_size(), sum(p.numel() for p in model.parameters())
    launch.say(
        f"{type(model).__name__}, shrunk to {count:,} parameters, on {ranks} ranks of {launch.hardware(grid.device)}"
    )
    ids = torch.randint(1, shrink.VOCABULARY - 1, (2, 4 * ranks + 1))
    try:
        report = tp.compare_with_dense(model, grid, {"input_ids": ids, "labels": ids, "use_cache": False})
    except (ValueError, TypeError) as error:
        launch.stop(f"check: {error}")
    if not report.ok:
        raise SystemExit(1)
