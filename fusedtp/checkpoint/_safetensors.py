"""Fills a model straight from Hugging Face's safetensors files."""

from __future__ import annotations

import contextlib
import json
import re
from pathlib import Path
from typing import Any

from torch import nn

from fusedtp.checkpoint.full import fill, own_state
from fusedtp.hf import compat as hf

# Buffers that older releases of Transformers saved.
_OBSOLETE = [r"attn\.(masked_)?bias$", r"rotary_emb\.inv_freq$"]


def files_in(path: Path) -> list[Path]:
    if path.suffix == ".safetensors" and path.is_file():
        return [path]
    if (index := path / "model.safetensors.index.json").is_file():
        return [path / name for name in sorted(set(json.loads(index.read_text())["weight_map"].values()))]
    return [single] if (single := path / "model.safetensors").is_file() else []


def load(files: list[Path], model: nn.Module) -> None:
    import safetensors

    rename = hf.key_renamer(model, own_state(model))
    slices: dict[str, Any] = {}
    with contextlib.ExitStack() as stack:
        for file in files:
            try:
                opened: Any = stack.enter_context(safetensors.safe_open(file, "pt"))
            except safetensors.SafetensorError as error:
                raise ValueError(f"load: {file} is truncated or damaged: {error}") from None
            slices |= {rename(key): opened.get_slice(key) for key in opened.keys()}  # noqa: SIM118
        patterns = [*_OBSOLETE, *hf.ignored_keys(model)]
        spare = [key for key in slices if any(re.search(pattern, key) for pattern in patterns)]
        shapes = {key: part.get_shape() for key, part in slices.items()}
        fill(f"load: {files[0].parent}", model, shapes, lambda key, block: slices[key][block or ...], spare)
