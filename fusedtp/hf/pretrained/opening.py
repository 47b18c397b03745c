"""Has Transformers' own `from_pretrained` build a dense model whose weights are still in their files.

Everything else about that model is real: its config, its buffers, its ties, and the new weights of a head that the
files lack. So we have no copy of how Transformers finds files, renames keys, chooses dtypes or initializes."""

from __future__ import annotations

import contextlib
import copy
import json
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils import find_adapter_config_file, logging

from fusedtp.checkpoint.files import parsing
from fusedtp.checkpoint.model_state import first_five
from fusedtp.checkpoint.stored_tensors import StoredTensor
from fusedtp.hf import compat
from fusedtp.hf.methods import generation_config
from fusedtp.hf.pretrained.conversions import without_reading

OP = "from_pretrained"
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_REFUSED = {
    **dict.fromkeys(
        ["device_map", "tp_plan", "tp_size", "distributed_config", "device_mesh"], "The grid places the model."
    ),
    **dict.fromkeys(["gguf_file", "state_dict", "disable_mmap"], "Each rank reads its blocks from mapped files."),
}
_SAMPLED = 64  # elements of each tensor, by which the ranks tell whether they found the same weights


@dataclass
class Opened:
    model: Any = None
    info: dict[str, Any] = field(default_factory=dict)  # Transformers' lists of missing and unexpected keys
    digest: int | None = None  # of the files' keys and shapes, and of the first values of each tensor


def open_model(name: str, model_class: Any, strict: bool, options: Mapping[str, Any], reports: bool) -> Opened:
    """`options` are for Transformers' `from_pretrained`. It logs its warnings only with `reports`."""
    for option, reason in _REFUSED.items():
        if options.get(option) not in (None, False):
            raise ValueError(f"{OP}: expected no {option}, got {options[option]!r:.80}. {reason}")
    opened = Opened()
    with _naming(name), contextlib.nullcontext() if reports else _only_errors():
        kind, quantized = _resolve(name, model_class or transformers.AutoModelForCausalLM, options)

        def load(model: Any, state: Any, files: list[str], settings: Any) -> Any:
            _check_quantization(name, settings.hf_quantizer, quantized)
            generation_config.prepare(model, Path(files[0]).with_name(generation_config.FILE), OP)  # only checks it
            mapped = {key: each for file in files for key, each in _mapped(Path(file), settings.weights_only).items()}
            opened.digest = _digest(mapped)
            stored = {key: StoredTensor.of(tensor) for key, tensor in mapped.items()}
            with without_reading(settings.weight_mapping), _no_progress_bar():
                info, offloaded = getattr(kind, compat.LOAD_WEIGHTS)(model, stored, None, settings)
            _check_fit(name, model, info, strict, settings.ignore_mismatched_sizes)
            return info, offloaded

        # The subclass changes one step of the class method. The model that it makes is of the original class.
        members = {compat.LOAD_WEIGHTS: staticmethod(load), "__new__": lambda _, *args, **kwargs: kind(*args, **kwargs)}
        loader: Any = type(kind.__name__, (kind,), members | {"__module__": kind.__module__})
        fixed = {"output_loading_info": True, "use_kernels": False}  # `parallelize` would turn the kernels off
        opened.model, opened.info = loader.from_pretrained(name, **{**options, **fixed})
    if opened.digest is None:
        raise ValueError(f"{OP}: expected {name} to hold safetensors or .bin files, got weights in another format")
    return opened


def _resolve(name: str, model_class: Any, options: Mapping[str, Any]) -> tuple[Any, bool]:
    """Returns the class that an auto class chooses for `name`, and whether the config says that it is quantized."""
    if hasattr(model_class, compat.LOAD_WEIGHTS):
        return model_class, False
    if not hasattr(model_class, "from_config"):
        raise TypeError(f"{OP}: expected model_class to be a model or auto class of Transformers, got {model_class!r}")
    hub = {option: options[option] for option in _HUB_OPTIONS if option in options}
    code = {option: options[option] for option in ("trust_remote_code", "code_revision") if option in options}
    if not isinstance(config := options.get("config"), transformers.PreTrainedConfig):
        if (
            config is None
            and not Path(name, "config.json").exists()
            and (adapter := find_adapter_config_file(name, **hub))
        ):
            config = json.loads(Path(adapter).read_text())["base_model_name_or_path"]
        config = transformers.AutoConfig.from_pretrained(config or name, **hub, **code)
    with torch.device("meta"), _only_errors():
        kind = type(model_class.from_config(copy.deepcopy(config), **code))
    return kind, getattr(config, "quantization_config", None) is not None


def _mapped(file: Path, weights_only: bool) -> dict[str, Tensor]:
    """Returns the file's tensors, whose memory is the mapped file."""
    if not file.is_file():
        raise FileNotFoundError(f"{OP}: expected the file {file}, which the model's index names")
    if file.suffix != ".safetensors" and not zipfile.is_zipfile(file):
        raise ValueError(
            f"{OP}: {file} is damaged, or in the format of torch before 1.6, which cannot be read in parts. Load such "
            "a file once with Transformers, and write safetensors with save_pretrained."
        )
    with parsing(OP, file, Exception):  # a damaged pickle can raise nearly anything
        return dict(load_state_dict(file, weights_only=weights_only, disable_mmap=False))


def _digest(tensors: Mapping[str, Tensor]) -> int:
    digest = 0
    for key, tensor in sorted(tensors.items()):
        row = tensor[(0,) * (tensor.dim() - 1)] if tensor.numel() else tensor
        sample = row.reshape(-1)[:_SAMPLED].contiguous().view(torch.uint8)
        digest = zlib.crc32(f"{key}{tensor.shape}".encode() + sample.numpy().tobytes(), digest)
    return digest


def _check_quantization(name: str, quantizer: Any, config_says_so: bool) -> None:
    dequantizes = quantizer and quantizer.pre_quantized and getattr(quantizer.quantization_config, "dequantize", False)
    if (quantizer or config_says_so) and not dequantizes:
        raise ValueError(
            f"{OP}: expected weights that are not quantized, got a quantization_config for {name}. For FP8 or MXFP4 "
            "files, pass quantization_config=FineGrainedFP8Config(dequantize=True) or Mxfp4Config(dequantize=True)."
        )


def _check_fit(name: str, model: Any, info: Any, strict: bool, ignores_shapes: bool) -> None:
    """Transformers only warns of a missing weight, and draws it at random. That is right for a new head alone. This
    runs before the drawing, which for the wrong files would fill every rank's memory with a whole model."""
    getattr(model, compat.DROP_IGNORED_KEYS)(info := copy.deepcopy(info))
    missing = set(info.missing_keys)
    for pair in model.all_tied_weights_keys.items():
        missing -= set() if info.missing_keys.issuperset(pair) else set(pair)
    if type(model).__name__ not in (model.config.architectures or ()):  # the files are of a model with another head
        base = "" if model.base_model is model else f"{model.base_model_prefix}."
        missing = {key for key in missing if key.startswith(base) and not key.startswith(f"{base}pooler.")}
    shapes = [f"{key} is {list(got)}, expected {list(expected)}" for key, got, expected in sorted(info.mismatched_keys)]
    problems = []
    if info.conversion_errors:
        problems.append(
            f"They lack parts of {first_five(sorted(info.conversion_errors))}, or the parts differ in shape."
        )
    if shapes and not ignores_shapes:
        problems.append(f"{first_five(shapes)}. To draw those weights anew, pass ignore_mismatched_sizes=True.")
    if strict and missing and not info.conversion_errors:
        problems.append(f"They lack {first_five(sorted(missing))}. To draw those weights anew, pass strict=False.")
    if problems:
        raise ValueError(f"{OP}: the files of {name} do not fit {type(model).__name__}. {' '.join(problems)}")


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    """Adds the operation and the model's name to Transformers' errors."""
    try:
        yield
    except Exception as error:
        if OP + ":" in str(error):
            raise
        kind = next((kind for kind in (OSError, TypeError) if isinstance(error, kind)), ValueError)
        index = "its index of files is damaged: " if isinstance(error, json.JSONDecodeError) else ""
        raise kind(f"{OP}: could not open {name}: {index}{type(error).__name__}: {error}") from error


@contextlib.contextmanager
def _only_errors() -> Iterator[None]:
    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


@contextlib.contextmanager
def _no_progress_bar() -> Iterator[None]:
    earlier = logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(earlier)
