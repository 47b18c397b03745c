"""Stores a Transformers model's settings for `generate`, such as the tokens that end a turn, with its weights. They are
not in the state dict, and a model from `from_config` lacks them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from fusedtp.checkpoint.files import parsing
from fusedtp.hf import compat

FILE = "generation_config.json"


def _owner_in(model: nn.Module) -> Any:
    """Returns the outermost Transformers model that has a generation config, or None."""
    models = (module for module in model.modules() if isinstance(module, compat.pretrained_model()))
    return next((each for each in models if getattr(each, "generation_config", None) is not None), None)


def _changed_settings(model: Any) -> dict[str, Any]:
    """Returns the settings that differ from those that a new model with the same config would have."""
    config = model.generation_config
    fresh = type(config)()
    with contextlib.suppress(NotImplementedError):  # Transformers' constructor ignores this error too
        fresh = type(config).from_model_config(model.config)
    return {
        name: value
        for name, value in vars(config).items()
        if not (name.startswith("_") or name == "transformers_version" or value is None)
        if repr(value) != repr(getattr(fresh, name, None))
    }


def write(model: nn.Module, folder: Path) -> None:
    """Leaves the file out if Transformers cannot write it and read it back, so that the weights still load."""
    if (owner := _owner_in(model)) is not None:
        try:
            owner.generation_config.to_json_file(folder / FILE, keys_to_pop=["compile_config"])
            type(owner.generation_config).from_pretrained(folder)
        except (TypeError, ValueError, RuntimeError):
            (folder / FILE).unlink(missing_ok=True)


def prepare(model: nn.Module, file: Path, op: str = "load") -> Callable[[], None]:
    """Reads `file`, if it exists, and returns a function that gives the model its settings. Settings that were changed
    on the model take precedence over the file's."""
    if not file.is_file() or (owner := _owner_in(model)) is None:
        return lambda: None
    with parsing(op, file, OSError):
        config = type(owner.generation_config).from_pretrained(file.parent)
    vars(config).update(_changed_settings(owner))
    return lambda: setattr(owner, "generation_config", config)
