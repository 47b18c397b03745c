"""Fills a model straight from Hugging Face's safetensors files."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fusedtp.checkpoint.full import check_fit, fill, own_state
from fusedtp.hf import compat as hf

# Buffers that older releases of Transformers saved.
_OBSOLETE = [r"attn\.(masked_)?bias$", r"rotary_emb\.inv_freq$"]


def files_in(path: Path) -> list[Path]:
    if path.suffix == ".safetensors" and path.is_file():
        return [path]
    if (index := path / "model.safetensors.index.json").is_file():
        return [path / name for name in sorted(set(json.loads(index.read_text())["weight_map"].values()))]
    return [single] if (single := path / "model.safetensors").is_file() else []


class _Experts:
    """Reads as the stack of the experts' matrices. `parts` has them by expert, and by their place among its rows."""

    def __init__(self, name: str) -> None:
        self.name, self.parts = name, dict[tuple[int, int], Any]()

    def get_shape(self) -> list[int]:
        experts, places = (1 + max(each) for each in zip(*self.parts, strict=True))
        shapes = {tuple(part.get_shape()) for part in self.parts.values()}
        if len(self.parts) != experts * places or len(shapes) != 1:
            raise ValueError(
                f"load: expected {experts * places} parts of one shape for {self.name}, "
                f"got {len(self.parts)} of {shapes}"
            )
        rows, *others = shapes.pop()
        return [experts, places * rows, *others]

    def __getitem__(self, block: tuple[slice, ...]) -> Tensor:
        (experts, rows, *others), size = block, self.parts[0, 0].get_shape()[0]
        places = range(rows.start // size, -(-rows.stop // size))
        spans = {at: slice(max(rows.start - at * size, 0), min(rows.stop - at * size, size)) for at in places}
        return torch.stack(
            [
                torch.cat([self.parts[expert, at][span, *others] for at, span in spans.items()])
                for expert in range(experts.start, experts.stop)
            ]
        )


def prepare(files: list[Path], model: nn.Module, stack: contextlib.ExitStack) -> Callable[[], None]:
    """Opens the files on `stack`, and checks that they fit. The result loads them."""
    import safetensors

    op, state = f"load: {files[0].parent}", own_state(model)
    rename = hf.key_renamer(model, state)
    slices: dict[str, Any] = {}
    for file in files:
        try:
            opened: Any = stack.enter_context(safetensors.safe_open(file, "pt"))
        except safetensors.SafetensorError as error:
            raise ValueError(f"load: {file} is truncated or damaged: {error}") from None
        for key in opened.keys():  # noqa: SIM118
            name, place = rename(key)
            if place is None:
                slices[name] = opened.get_slice(key)
            else:
                expert = int(re.findall(r"\.(\d+)\.", key)[-1])
                slices.setdefault(name, _Experts(name)).parts[expert, place] = opened.get_slice(key)
    patterns = [*_OBSOLETE, *hf.ignored_keys(model)]
    spare = [key for key in slices if any(re.search(pattern, key) for pattern in patterns)]
    shapes = {key: part.get_shape() for key, part in slices.items()}
    check_fit(op, state, shapes, spare)
    return lambda: fill(op, model, shapes, lambda key, block: slices[key][block or ...], spare)
