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

from fusedtp.checkpoint import _generation
from fusedtp.checkpoint.full import check_fit, equal_blocks, fill, keys_by_tensor, own_block, own_state
from fusedtp.hf import compat as hf

# Buffers that older releases of Transformers saved.
_OBSOLETE = [r"attn\.(masked_)?bias$", r"rotary_emb\.inv_freq$"]


def files_in(path: Path) -> list[Path]:
    """`path` is a file, an index or a folder. In a folder a single file comes first, as it does for Transformers."""
    if path.is_dir():
        path = single if (single := path / "model.safetensors").is_file() else path / "model.safetensors.index.json"
    if not path.is_file():
        return []
    if not path.name.endswith(".safetensors.index.json"):
        return [path] if path.suffix == ".safetensors" else []
    try:
        return [path.parent / name for name in sorted(set(json.loads(path.read_text())["weight_map"].values()))]
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"load: {path} is truncated or damaged: {type(error).__name__}: {error}") from None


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


def opened(file: Path, stack: contextlib.ExitStack) -> Any:
    import safetensors

    try:
        return stack.enter_context(safetensors.safe_open(file, "pt"))
    except safetensors.SafetensorError as error:
        raise ValueError(f"load: {file} is truncated or damaged: {error}") from None


def slices_in(
    files: list[Path], model: nn.Module, stack: contextlib.ExitStack, all_keys: bool = True
) -> dict[str, Any]:
    """The files' tensors under the model's keys, not yet read. Without `all_keys`, a tensor that Transformers would
    rearrange is left out instead of refused."""
    rename, slices = hf.key_renamer(model, own_state(model)), dict[str, Any]()
    for file in files:
        reader = opened(file, stack)
        for key in reader.keys():  # noqa: SIM118
            with contextlib.suppress(*([] if all_keys else [ValueError])):
                name, place = rename(key)
                if place is None:
                    slices[name] = reader.get_slice(key)
                else:
                    expert = int(re.findall(r"\.(\d+)\.", key)[-1])
                    slices.setdefault(name, _Experts(name)).parts[expert, place] = reader.get_slice(key)
    return slices


def _check_ties(op: str, state: dict[str, Any], slices: dict[str, Any]) -> None:
    """A tensor that the model ties can take only one value. Each rank compares its own block."""
    for tensor, keys in keys_by_tensor(state).items():
        if len(present := [key for key in keys if key in slices]) > 1:
            block, place = own_block(tensor.detach())
            parts = [slices[key][place or ...] for key in present] if block.numel() else []
            if not all(equal_blocks(parts[0], part) for part in parts[1:]):
                raise ValueError(
                    f"{op} has different values for {present}, which the model ties. Make the model without that "
                    "tie, as with config.tie_word_embeddings = False."
                )


def prepare(files: list[Path], model: nn.Module, stack: contextlib.ExitStack) -> Callable[[], None]:
    """Opens the files on `stack`, and checks that they fit. The result loads them."""
    op, state, slices = f"load: {files[0].parent}", own_state(model), slices_in(files, model, stack)
    patterns = [*_OBSOLETE, *hf.ignored_keys(model)]
    spare = [key for key in slices if any(re.search(pattern, key) for pattern in patterns)]
    shapes = {key: part.get_shape() for key, part in slices.items()}
    check_fit(op, state, shapes, spare)
    _check_ties(op, state, slices)
    set_generation = _generation.prepare(files[0].parent, model)

    def finish() -> None:
        fill(op, model, shapes, lambda key, block: slices[key][block or ...], spare)
        set_generation()

    return finish
