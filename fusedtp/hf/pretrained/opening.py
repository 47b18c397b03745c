"""Has Transformers' own `from_pretrained` build a dense model whose weights are still in their files.

Everything else about that model is real: its config, its buffers, its ties, and the new weights of a head that the
files lack. So we have no copy of how Transformers finds files, renames keys, chooses dtypes or initializes."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import json
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils import logging

from fusedtp.checkpoint.files import parsing
from fusedtp.checkpoint.model_state import first_five
from fusedtp.checkpoint.stored_tensors import StoredTensor
from fusedtp.hf import compat
from fusedtp.hf.methods import generation_config
from fusedtp.hf.pretrained.conversions import without_reading
from fusedtp.hf.rebinding import names_in, rebound

OP = "from_pretrained"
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

    def load(kind: Any, model: Any, state: Any, files: list[str], settings: Any) -> Any:
        generation_config.prepare(model, Path(files[0]).with_name(generation_config.FILE), OP)  # only checks it
        mapped = {key: each for file in files for key, each in _mapped(Path(file), settings.weights_only).items()}
        _check_quantization(name, model.config, mapped, settings.hf_quantizer)
        opened.digest = _digest(mapped)
        stored = {key: StoredTensor.of(tensor) for key, tensor in mapped.items()}
        with without_reading(settings.weight_mapping), _no_progress_bar():
            info, offloaded = getattr(kind, compat.LOAD_WEIGHTS)(model, stored, None, settings)
        _check_fit(name, model, info, strict, settings.ignore_mismatched_sizes)
        return info, offloaded

    def with_our_step(kind: Any) -> Any:
        """Returns a subclass whose `from_pretrained` calls `load` to move the files' tensors into the model. Its
        `__new__` makes a model of the class `kind`, so that nothing of the subclass stays with the model."""
        members = {
            compat.LOAD_WEIGHTS: staticmethod(functools.partial(load, kind)),
            "__new__": lambda _, *args, **kwargs: kind(*args, **kwargs),
            "__module__": kind.__module__,
        }
        return type(kind.__name__, (kind,), members)

    method = _method_of(model_class or transformers.AutoModelForCausalLM, with_our_step)
    fixed = {"output_loading_info": True, "use_kernels": False}  # `parallelize` would turn the kernels off
    with _naming(name), contextlib.nullcontext() if reports else compat.logging_only_errors():
        opened.model, opened.info = method(name, **{**options, **fixed})
    if opened.digest is None:
        raise ValueError(f"{OP}: expected {name} to hold safetensors or .bin files, got weights in another format")
    if strict and getattr(opened.model, "peft_config", None) and (missing := sorted(opened.info["missing_keys"])):
        raise ValueError(
            f"{OP}: the adapter {name} lacks {first_five(missing)}. To draw those anew, pass strict=False."
        )
    return opened


def _method_of(model_class: Any, changed: Callable[[Any], Any]) -> Callable[..., Any]:
    """Returns `from_pretrained` of `changed(model_class)`. An auto class runs its own method, which applies `changed`
    to the class that it chooses."""
    if isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel):
        return changed(model_class).from_pretrained
    bound = getattr(model_class, "from_pretrained", None)
    method = inspect.unwrap(bound.__func__) if inspect.ismethod(bound) else None
    if method is None or not names_in(method).issuperset(compat.CLASS_CHOOSERS):
        raise TypeError(f"{OP}: expected model_class to be a model or auto class of Transformers, got {model_class!r}")

    def choosing(stock: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: changed(stock(*args))

    names = {name: choosing(method.__globals__[name]) for name in compat.CLASS_CHOOSERS}
    return functools.partial(rebound(method, names), model_class)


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


def _check_quantization(name: str, config: Any, tensors: Mapping[str, Tensor], quantizer: Any) -> None:
    """The config of a model's text part does not say that the whole model is quantized, so the dtypes count too."""
    dequantizes = quantizer and quantizer.pre_quantized and getattr(quantizer.quantization_config, "dequantize", False)
    narrow = any(key.endswith("weight") and tensor.itemsize == 1 for key, tensor in tensors.items())
    if (quantizer or narrow or getattr(config, "quantization_config", None)) and not dequantizes:
        raise ValueError(
            f"{OP}: expected weights that are not quantized, got quantized ones in {name}. For FP8 or MXFP4 files, "
            "pass quantization_config=FineGrainedFP8Config(dequantize=True) or Mxfp4Config(dequantize=True), and an "
            "auto class."
        )


def _check_fit(name: str, model: Any, info: Any, strict: bool, ignores_shapes: bool) -> None:
    """Transformers only warns of a missing weight, and draws it at random. We allow that only for a new head, such as a
    classifier. This check runs before the drawing, which for the wrong files would make a whole model on every rank."""
    getattr(model, compat.DROP_IGNORED_KEYS)(info := copy.deepcopy(info))
    missing = set(info.missing_keys)
    for pair in model.all_tied_weights_keys.items():
        if not info.missing_keys.issuperset(pair):  # one key is enough for a tied weight
            missing -= set(pair)
    if type(model).__name__ not in (model.config.architectures or ()):  # the files are of a model with another head
        base = "" if model.base_model is model else f"{model.base_model_prefix}."
        missing = {
            key
            for key in missing
            if (key.startswith(base) and not key.startswith(f"{base}pooler."))
            or model.get_submodule(key.rpartition(".")[0]) is model.get_output_embeddings()
        }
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
def _no_progress_bar() -> Iterator[None]:
    earlier = logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(earlier)
