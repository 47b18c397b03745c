"""The private names and the classes of Transformers, PEFT, TRL and Accelerate that we rely on, in one place. Only the
private steps of Trainer are elsewhere: the mixins in `trainer/` override them. No library is imported until needed."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

TESTED = {"transformers": (5, 27), "peft": (0, 22), "trl": (1, 21), "accelerate": (1, 16)}

# Private attributes of a model
INIT_WEIGHTS = "_init_weights"  # the method that initializes one of its modules
IGNORED_KEYS = "_keys_to_ignore_on_load_unexpected"  # patterns of keys that its files may hold although it lacks them
LOAD_WEIGHTS = "_load_pretrained_model"  # the step of `from_pretrained` that moves the files' tensors into the model
DROP_IGNORED_KEYS = "_adjust_missing_and_unexpected_keys"  # the step that drops the keys that it does not report
PREPARED = "_is_accelerate_prepared"  # `Accelerator.prepare_model` tests this flag before it changes the model
RECORDABLE = "_can_record_outputs"  # has each X for which its forward takes `output_X=True`
HAS_RECORDING_HOOKS = "_output_capturing_hooks_installed"  # it has hooked the layers whose outputs it can return
STOPPING_CRITERIA = "_get_stopping_criteria"  # the method that makes the list of criteria for one `generate`
REORDER_CACHE = "_reorder_cache"  # the method by which beam search reorders the KV cache
STATIC_CACHE_SHAPE = "_get_static_cache_init_shape"  # the method that reads a static cache's heads from the config
# The functions from which an auto class gets the model's class, for local code and for remote code
CLASS_CHOOSERS = ("_get_model_class", "add_generation_mixin_to_remote_model")
# Of other objects
EXPERTS_KERNEL = "_experts_implementation"  # of a config. With "auto", Transformers chooses anew at each call
APPLY_GATE = "_apply_gate"  # the experts' activation, which some kernels call on the result of their first matmul
MIXED_BATCH_FORWARD = "_mixed_batch_forward"  # the method of a LoRA layer that serves `adapter_names=`
ACTIVATE_LORA = "_activate_lora"  # the context in which LoRA on a bare parameter adds its update to that parameter
CHECK_TOKENS = "_check_overlapping_tokens"  # of a layer with trainable tokens. It refuses adapters that share one
RUN_FOLDER = "_get_output_dir"  # a trainer's method. It returns `output_dir`, or the subfolder for one trial
LAST_LOGGED_STEP = "_globalstep_last_logged"  # of a trainer
# Of TRL
PENDING_LOGS = ("_pending_extra_logs", "_pending_metrics")  # of a trainer: what its reward functions have logged
ENTROPY_FILE = "entropy_ctrl_state.json"  # in a checkpoint of GRPO. It has these attributes, less the underscore
ENTROPY_STATE = ("entropy_coef", "_last_world_entropy")
DIVERGENCE_LOSS = "_chunked_divergence_loss"  # the function that computes DistillationTrainer's loss from both heads
GATHERING_BACKEND = "_dist"  # of VLLMGeneration. Its `gather_params` surrounds the reading of each weight


def untested() -> str:
    """Returns a sentence to append to an error if a library in use is newer than the tested version."""
    newer = []
    for name, tested in TESTED.items():
        version = getattr(sys.modules.get(name), "__version__", "0")
        if tuple(map(int, re.findall(r"\d+", version)[:2])) > tested:
            newer.append(f"{name} {version} is newer than the tested {tested[0]}.{tested[1]}")
    return f" Note that {', and '.join(newer)}." if newer else ""


@contextlib.contextmanager
def naming_untested() -> Iterator[None]:
    """Adds the sentence of `untested` as a note to any exception that leaves the block."""
    try:
        yield
    except Exception as error:
        if note := untested():
            error.add_note(note.strip())
        raise


@contextlib.contextmanager
def logging_only_errors() -> Iterator[None]:
    """Turns off Transformers' warnings and reports for the length of the block."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)


def _loaded(module: str, name: str) -> Callable[[], Any]:
    """Makes a function that returns a class for `isinstance`, without importing the class's module. While that module
    is not imported, the function returns `()`, which matches nothing."""
    return lambda: getattr(sys.modules.get(module), name, ())


cache = _loaded("transformers.cache_utils", "Cache")
decoder_layer = _loaded("transformers.modeling_layers", "GradientCheckpointingLayer")
pretrained_config = _loaded("transformers.configuration_utils", "PreTrainedConfig")
pretrained_model = _loaded("transformers.modeling_utils", "PreTrainedModel")
lora_layer = _loaded("peft.tuners.lora.layer", "LoraLayer")
peft_config = _loaded("peft.config", "PeftConfig")
lora_linear = _loaded("peft.tuners.lora.layer", "Linear")
lora_parameter = _loaded("peft.tuners.lora.layer", "ParamWrapper")  # for one of `target_parameters`. Several may nest
saved_copies = _loaded("peft.utils.other", "ModulesToSaveWrapper")  # holds the copies for `modules_to_save`
tokens_layer = _loaded("peft.tuners.trainable_tokens.layer", "TrainableTokensLayer")
tokens_wrapper = _loaded("peft.utils.other", "TrainableTokensWrapper")  # holds one of those for another method
peft_model = _loaded("peft.peft_model", "PeftModel")
tuner = _loaded("peft.tuners.tuners_utils", "BaseTuner")  # lies between a PeftModel and the model that it adapts
tuner_layer = _loaded("peft.tuners.tuners_utils", "BaseTunerLayer")


# The functions that iterate over a model's modules to replace some, each with its library.
_REWRITERS = {
    ("peft", "inject_adapter"),
    ("peft", "_setup_prompt_encoder"),
    ("torchao", "quantize_"),
    ("torchao", "_replace_with_custom_fn_if_matches_filter"),
    ("torchao", "post_order_traversal"),
}


def rewriting_library() -> str:
    """Returns "peft" or "torchao" if the caller was called by such a function of theirs, and otherwise ""."""
    frame = sys._getframe(2)
    library = frame.f_globals.get("__name__", "").partition(".")[0]
    return library if (library, frame.f_code.co_name) in _REWRITERS else ""


def use_plain_code(config: Any) -> None:
    """Selects eager attention and eager experts, which run on any device in any dtype. Sub-configs do not change."""
    vars(config).update(_attn_implementation_internal="eager", _experts_implementation_internal="eager")


def uses_flash(module: Any) -> bool:
    return "flash" in (getattr(getattr(module, "config", None), "_attn_implementation", None) or "")


def fuses_attention(model: Any) -> bool:
    """Whether the model's attention runs in a kernel that keeps no scores."""
    return model.config._attn_implementation != "eager"


def only_requires_grad(hook: Any) -> bool:
    """Whether this is the hook of `enable_input_require_grads`, which makes an embedding's output a leaf."""
    return getattr(hook, "__qualname__", "").endswith("enable_input_require_grads.<locals>.make_inputs_require_grads")


def only_moves(forward: Any) -> bool:
    """Whether `forward` is Accelerate's wrapper, which only moves tensors between devices around the module's own."""
    return getattr(getattr(forward, "func", None), "__globals__", {}).get("__name__") == "accelerate.hooks"
