"""Reads a Transformers config, and builds its model on the meta device. It refuses sizes that would take too long."""

from __future__ import annotations

import itertools
import json
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from fusedtp.native.json_files import read_json
from fusedtp.tools.check import small_models

# The copy on which a plan is tried has a vector as long as each dimension of a weight, and all the buffers.
MOST_PARTS, MOST_FEATURES, MOST_TABLE_ROWS, MOST_BUFFER_ELEMENTS = 2**16, 2**20, 2**27, 2**28
_COUNT = re.compile(r"(^|_)(num|n)_.*(experts|heads?|labels|groups|codebooks|streams)$")


def load(source: str) -> Any:
    """Returns the values in a config.json, given as the file, its folder, or a model's name on the Hub."""
    path = Path(source, "config.json") if Path(source).is_dir() else Path(source)
    if path.exists() or path.suffix == ".json" or path.is_absolute() or source.startswith("."):
        return read_json(path)
    try:
        import transformers
    except ImportError:
        raise ValueError("there is no such file, and a model's name needs Transformers") from None
    return transformers.PretrainedConfig.get_config_dict(source)[0]


def parse(values: Any) -> Any:
    """Returns Transformers' config for the result of `load`. No code from the Hub runs."""
    small_models.check_depth(values)
    import transformers

    with tempfile.TemporaryDirectory() as folder:  # the config is rewritten, as Transformers reads only plain UTF-8
        Path(folder, "config.json").write_text(json.dumps(values))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _items(values: Any) -> Iterator[tuple[str, Any]]:
    for key, value in values.items() if isinstance(values, dict) else ():
        yield from itertools.chain([(key, value)], _items(value))


def _model_class(config: Any) -> Any:
    import transformers

    try:
        return small_models.model_class(config)
    except ValueError:
        if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            raise
        return transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING[type(config)]


def meta_model(values: Any) -> tuple[Any, str | None]:
    """Returns the model, and the name of its class unless that is the one that `AutoModelForCausalLM` builds."""
    import transformers

    family = values.get("model_type") if isinstance(values, dict) else None
    if not isinstance(family, str) or family not in transformers.CONFIG_MAPPING:
        raise ValueError(f"expected a model_type that Transformers {transformers.__version__} has, got {family!r}")
    for key, value in _items(values):
        if _COUNT.search(key) and isinstance(value, int | float) and value > MOST_PARTS:
            raise ValueError(f"expected {key} to be at most {MOST_PARTS}, got {value}")
        if key == "attention_types" and value:  # GPT-Neo's config expands these pairs of a pattern and a count
            small_models.check_depth({"layers": sum(len(pattern) * count for pattern, count in value)})
    config = parse(values)
    kind = _model_class(config)
    with torch.device("meta"):
        model = kind(config if isinstance(config, kind.config_class) else config.get_text_config())

    tables = {module.weight.shape[0] for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    for name, parameter in model.named_parameters():
        for size in parameter.shape:
            if size > (most := MOST_TABLE_ROWS if size in tables else MOST_FEATURES):
                raise ValueError(f"expected sizes of at most {most} in {name}, got {list(parameter.shape)}")
    if (elements := max([buffer.numel() for buffer in model.buffers()], default=0)) > MOST_BUFFER_ELEMENTS:
        raise ValueError(f"expected buffers of at most {MOST_BUFFER_ELEMENTS} elements, got one of {elements}")
    is_default = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None) is kind
    return model, None if is_default else kind.__name__
