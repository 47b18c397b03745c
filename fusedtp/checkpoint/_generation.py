"""A Transformers model's settings for `generate`, such as the tokens that end a turn. They are in no state dict, and a
model from `from_config` lacks them, so they travel with the weights."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from fusedtp.hf import compat as hf

FILE = "generation_config.json"


def _generator_in(model: nn.Module) -> Any:
    """The outermost model that has such settings, or None."""
    models = (module for module in model.modules() if isinstance(module, hf.pretrained_model()))
    return next((each for each in models if getattr(each, "generation_config", None) is not None), None)


def _own_settings(model: Any) -> dict[str, Any]:
    """The settings that differ from those of a new model with its config."""
    config = model.generation_config
    fresh = type(config)()
    with contextlib.suppress(NotImplementedError):  # Transformers' constructor does the same
        fresh = type(config).from_model_config(model.config)
    return {
        name: value
        for name, value in vars(config).items()
        if not (name.startswith("_") or name == "transformers_version" or value is None)
        if repr(value) != repr(getattr(fresh, name, None))
    }


def write(folder: Path, model: nn.Module) -> None:
    """Settings that Transformers itself cannot write and read again are left out, so that the weights still load."""
    if (owner := _generator_in(model)) is not None:
        try:
            owner.generation_config.to_json_file(folder / FILE, keys_to_pop=["compile_config"])
            type(owner.generation_config).from_pretrained(folder)
        except (TypeError, ValueError, RuntimeError):
            (folder / FILE).unlink(missing_ok=True)


def prepare(folder: Path, model: nn.Module) -> Callable[[], None]:
    """Reads the folder's settings. The result gives them to the model, but for those that the model has set itself."""
    if not (folder / FILE).is_file() or (owner := _generator_in(model)) is None:
        return lambda: None
    try:
        config = type(owner.generation_config).from_pretrained(folder)
    except (OSError, ValueError, TypeError) as error:
        raise ValueError(f"load: {folder / FILE} is truncated or damaged: {error}") from None
    vars(config).update(_own_settings(owner))
    return lambda: setattr(owner, "generation_config", config)
