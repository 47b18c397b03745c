"""What the search for a plan is told about a Transformers model: how to copy it, and what to call it with."""

from __future__ import annotations

import contextlib
import copy
import fnmatch
import functools
import inspect
import logging
import re
import sys
from collections.abc import Callable, Container
from typing import Any

import torch
from torch import nn

from fusedtp import _compat
from fusedtp._core.libraries import adapted, transposed_class
from fusedtp._core.schemes import Scheme
from fusedtp.convert.patterns import names_of
from fusedtp.derive import mixers
from fusedtp.derive.search import Entries, Findings, Hints, Search
from fusedtp.derive.skeleton import Observer, Skeleton, ThinExperts, ThinLinear, isolated
from fusedtp.hf import compat, experts, side_inputs
from fusedtp.hf.adapters import tokens

BATCH, LENGTH = 2, 5  # of the text in a trial
# The arguments that every trial covers: those of text, what only the embeddings read, the cache, and switches.
SUPPLIED = re.compile(
    r"(input|position|token_type)_ids|attention_mask|inputs_embeds|bool_masked_pos"
    r"|cache(_position|_params)?|past_key_values?|layer_past|(use|output|return)_\w+"
)
_NO_TENSOR = re.compile(r"(bool|int|float|str|None|class|typing|Optional|Union|\W)+")


@functools.cache
def unseen_inputs(forward: Any) -> tuple[str, ...]:
    """Returns the arguments of a class's forward that may hold tensors, and that a trial does not supply."""
    return tuple(
        each.name
        for each in list(inspect.signature(forward).parameters.values())[1:]
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        if not (SUPPLIED.fullmatch(each.name) or _NO_TENSOR.fullmatch(str(each.annotation)))
        if not isinstance(each.default, bool | int | float | str)
    )


def _has_stock_mixers(model: nn.Module) -> bool:
    return any(type(m).__module__.startswith("transformers.") and mixers.convolutions(m) for m in model.modules())


def trial_device(model: nn.Module, device: torch.device) -> torch.device:
    """Transformers' mixers are tried on the CPU, where they run plain code. Their kernels for GPUs refuse float32, or
    round it to TF32, or hide the row linear's call. Older releases call an installed kernel on any device."""
    release = re.findall(r"\d+", sys.modules["transformers"].__version__) if _has_stock_mixers(model) else []
    return torch.device("cpu") if tuple(map(int, release[:2])) >= (5, 27) else device


class TransformersSkeleton(Skeleton):
    """Runs plain attention without checkpointing, on configs of its own. LoRA and trainable tokens are left out."""

    root: Any

    def __init__(self, model: nn.Module, device: torch.device, converted: Container[nn.Module]) -> None:
        super().__init__(model, device, converted)
        for twin in self.names:
            vars(twin).pop(compat.HAS_RECORDING_HOOKS, None)
            vars(twin).update({"gradient_checkpointing": False} if hasattr(twin, "gradient_checkpointing") else {})
        # The config may count fewer layers than the model holds. The user can raise that count later, so all are tried.
        config: Any = getattr(self.root, "config", None)
        layers = len(getattr(self.root, "layers", ()))
        types = getattr(config, "layer_types", None)
        is_stock = isinstance(config, compat.pretrained_config())
        if is_stock and getattr(config, "num_hidden_layers", layers) < layers and (not types or len(types) == layers):
            config.num_hidden_layers = layers

    def run(self, observer: Observer, **inputs: Any) -> Any:
        """Transformers warns once when a mixer runs plain code. That warning is kept for the real model's calls."""
        with contextlib.ExitStack() as stack:
            if _has_stock_mixers(self.root):
                stack.enter_context(compat.logging_only_errors())
                stack.callback(vars(logging.Logger)["warning_once"].cache_clear)
            return super().run(observer, **inputs)

    def core(self, module: nn.Module) -> nn.Module:
        return tokens.table_in(super().core(module))

    def thin(self, module: nn.Module) -> nn.Module | None:
        core = module.get_base_layer() if isinstance(module, compat.lora_layer()) else module
        if transposed_class(core):
            return ThinLinear(core, self.noise, transposed=True)
        return ThinExperts() if experts.stacked(core) else super().thin(core)

    def watches(self, module: nn.Module) -> bool:
        return super().watches(module) and not type(module).__module__.startswith("transformers.")

    def patch_of(self, module: nn.Module) -> Any:
        return None if compat.only_moves(patch := super().patch_of(module)) else patch

    def copy_attribute(self, value: Any) -> Any:
        if not isinstance(value, compat.pretrained_config()):
            return super().copy_attribute(value)
        if id(value) not in self.copies:
            self.copies[id(value)] = copy.deepcopy(value)
            compat.use_plain_code(self.copies[id(value)])
        return self.copies[id(value)]

    def takes(self, argument: str) -> bool:
        return argument in inspect.signature(self.root.forward).parameters

    def tokens(self) -> dict[str, Any]:
        """Returns a batch whose samples differ in their padding and positions, as a real batch's may."""
        rows = self.root.config.get_text_config().vocab_size
        with contextlib.suppress(AttributeError, NotImplementedError):
            rows = min(rows, self.root.get_input_embeddings().num_embeddings)
        ids = torch.arange(1, BATCH * LENGTH + 1).view(BATCH, LENGTH) * 7 % rows
        mask = torch.ones_like(ids)
        mask[-1, -1] = 0
        inputs = {"input_ids": ids, "attention_mask": mask, "use_cache": False, "return_dict": True}
        positions = torch.arange(LENGTH) + torch.arange(BATCH)[:, None]
        return inputs | ({"position_ids": positions} if self.takes("position_ids") else {})


def search(op: str, base: Any, scheme: Scheme, given: Entries | None, found: Findings, example: Any = None) -> None:
    """Adds the plan of a base model to `found`, with its config's `base_model_tp_plan` as a hint. `example` has the
    arguments of a call, and is None for a model of Transformers whose inputs can be made up."""
    config, parts = getattr(base, "config", None), scheme.comm.topology.size(*scheme.inner.features)
    stated = getattr(config, "base_model_tp_plan", None) or {}
    styles: dict[nn.Module, str] = {}
    for key, name in names_of(base).items():
        for pattern in [pattern for pattern in stated if fnmatch.fnmatchcase(".".join(key), pattern)][:1]:
            styles.setdefault(base.get_submodule(name), stated[pattern])

    def attempt(make: Callable[[TransformersSkeleton], Hints]) -> None:
        skeleton = TransformersSkeleton(base, device, set(map(adapted, styles)))
        mixers.shorten_chunks(skeleton)
        hints = make(skeleton)
        hints.styles, hints.splits_experts, hints.cause = styles, lambda m: experts.splits(m, parts), found.cause
        Search(op, skeleton, scheme, hints, given).run(found)

    with isolated(device := trial_device(base, scheme.device), op):
        if example is not None:
            return attempt(lambda _: Hints(_compat.map_tensors(lambda x: x.to(device), example), is_example=True))
        if scheme.comm.topology.names in ((), ("y",)) and unseen_inputs(type(base).forward):
            with contextlib.suppress(Exception):  # its encoder's output may have other shapes, and then stays unseen
                return attempt(functools.partial(_made_up, with_encoder=True))
        return attempt(functools.partial(_made_up, with_encoder=False))


def _made_up(skeleton: TransformersSkeleton, with_encoder: bool) -> Hints:
    base, noise = skeleton.originals[skeleton.root], skeleton.noise
    if skeleton.takes("input_ids"):
        inputs = skeleton.tokens()
    else:
        inputs = side_inputs.medium(next(filter(skeleton.takes, side_inputs.MEDIA)), base, noise, BATCH)
    if skeleton.takes("token_type_ids"):
        inputs["token_type_ids"] = inputs["input_ids"] % min(getattr(base.config, "type_vocab_size", None) or 2, 2)
    unseen = unseen_inputs(type(base).forward)
    if getattr(base.config, "add_cross_attention", None) is False:  # the model has no use for an encoder's output
        unseen = tuple(name for name in unseen if not name.startswith("encoder_"))
    if with_encoder:
        inputs |= {k: v for k, v in side_inputs.from_encoder(base.config, noise, BATCH, LENGTH).items() if k in unseen}
    recordable = getattr(base, compat.RECORDABLE, None) or ["hidden_states"]
    recorded = {key: key == "router_logits" for key in recordable if "attentions" not in key}
    inputs |= {f"output_{key}": True for key in recorded} | {"output_attentions": False, "return_dict": True}
    unseen = tuple(name for name in unseen if name not in inputs)
    return Hints(inputs, unseen, SUPPLIED.fullmatch, recorded, side_inputs.own_inputs)


def reads_any(model: nn.Module, modules: Container[nn.Module], scheme: Scheme) -> bool:
    """Whether other code of the model reads the parameters of these modules. It is assumed to if text cannot tell."""
    try:
        with isolated(scheme.device, "parallelize"), torch.no_grad():
            skeleton = TransformersSkeleton(model, scheme.device, ())
            skeleton.run(lambda module, forward, args, kwargs: forward(*args, **kwargs), **skeleton.tokens())
    except ValueError:
        return True
    return any(skeleton.originals[owner] in modules for owner, _ in skeleton.readers)
