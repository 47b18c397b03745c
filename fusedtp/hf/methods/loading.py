"""What loading needs to know of Transformers and PEFT: their safetensors files, and the buffers that no file holds."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from fusedtp.checkpoint import model_state
from fusedtp.checkpoint.files import parsing
from fusedtp.checkpoint.stored_tensors import StoredTensor
from fusedtp.hf import compat

_ADAPTER_FILE = "adapter_model.safetensors"
_OBSOLETE_BUFFERS = [r"attn\.(masked_)?bias$", r"rotary_emb\.inv_freq$"]  # older releases of Transformers saved them


def safetensors_at(path: Path) -> list[Path]:
    """Lists the files of weights at `path`, which is a file, an index of shards or a folder. In a folder, a single file
    takes precedence over an index, as it does for Transformers."""
    if path.is_dir():
        path = single if (single := path / "model.safetensors").is_file() else path / "model.safetensors.index.json"
    if not path.is_file():
        return []
    if not path.name.endswith(".safetensors.index.json"):
        return [path] if path.suffix == ".safetensors" else []
    with parsing("load", path):
        return [path.parent / name for name in sorted(set(json.loads(path.read_text())["weight_map"].values()))]


def _open(file: Path) -> dict[str, Tensor]:
    """Returns the file's tensors without reading their values. Each keeps the file mapped for as long as it lives."""
    import safetensors.torch

    with parsing("load", file, safetensors.SafetensorError):
        return {key: StoredTensor.of(tensor) for key, tensor in safetensors.torch.load_file(file).items()}


def _open_renamed(files: list[Path], model: nn.Module, state: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns the files' tensors under the model's keys. A file may spell its keys as an older Transformers did, leave
    out the base model's prefix, or hold a matrix for each expert."""
    stored = {key: tensor for file in files for key, tensor in _open(file).items()}
    if not hasattr(model, "base_model_prefix"):
        return stored
    from fusedtp.hf.pretrained.conversions import converted

    return converted(stored, model, state)


def open_checked(files: list[Path], model: nn.Module, state: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns the files' tensors under the model's keys, after checking that they fit the model and its ties."""
    op = f"load: {files[0].parent}"
    ignored = [*_OBSOLETE_BUFFERS, *(getattr(model, compat.IGNORED_KEYS, None) or ())]
    tensors = {
        key: tensor
        for key, tensor in _open_renamed(files, model, state).items()
        if key in state or not any(re.search(pattern, key) for pattern in ignored)
    }
    for tied, keys in model_state.match_keys(op, state, {key: tensors[key].shape for key in tensors}).items():
        if len(keys) > 1:
            block, index = model_state.own_block(tied)  # each rank compares its own block
            parts = [tensors[key][index] for key in keys] if block.numel() else []
            if not all(model_state.equal_blocks(parts[0], part) for part in parts[1:]):
                raise ValueError(
                    f"{op} has different values for {keys}, which the model ties. Make the model without that "
                    "tie, as with config.tie_word_embeddings = False."
                )
    return tensors


def open_export(folder: Path, model: nn.Module, state: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns the weights and the adapter that `save_pretrained` left in `folder`, under the model's keys."""
    files = safetensors_at(folder)
    tensors = _open_renamed(files, model, state) if files else {}
    if (folder / _ADAPTER_FILE).is_file():  # PEFT leaves the adapter's name out of the file's keys
        names = {key.replace(".modules_to_save.default", "").replace(".default", ""): key for key in state}
        tensors |= {names[key]: tensor for key, tensor in _open(folder / _ADAPTER_FILE).items() if key in names}
    return tensors


def fill_unsaved_buffers(op: str, model: nn.Module, state: Mapping[str, Any]) -> None:
    """No file holds a buffer that is not persistent, such as rotary frequencies. If one is on the meta device, this has
    Transformers' initializer compute it, and raises if that cannot be done.

    The buffer is filled with NaN first, which shows afterwards whether the initializer wrote it. A module whose
    parameters have values is not initialized, because it would lose them."""
    saved, device = model_state.keys_by_tensor(state), model_state.device_type_of(state)
    initialize = getattr(model, compat.INIT_WEIGHTS, None)
    for path, module in model.named_modules():
        lost = {name: b for name, b in module.named_buffers(recurse=False) if b.is_meta and b not in saved}
        harmless = lost and all(p.is_meta for p in module.parameters())
        if harmless and initialize and all(buffer.is_floating_point() for buffer in lost.values()):
            for name, buffer in lost.items():
                setattr(module, name, model_state.with_storage(buffer, device).fill_(float("nan")))
            initialize(module)
        for name, buffer in lost.items():
            if getattr(module, name).is_meta or getattr(module, name).isnan().any():
                setattr(module, name, buffer)
                raise ValueError(
                    f"{op}: the buffer {path}.{name} is on the meta device and is never saved. Fill it first."
                )
