"""What every trainer of TRL needs on a grid: log-probabilities from the split head, and sharded reference models."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar

import transformers
from torch import nn
from torch.distributed.fsdp import FSDPModule

from fusedtp import _compat
from fusedtp._core import libraries
from fusedtp._core.hosts import Hosts
from fusedtp._core.wrappers import replaced
from fusedtp.checkpoint.model_state import reshard
from fusedtp.hf.lm.log_probs import probed_head, serve_trl
from fusedtp.hf.trainer import checks
from fusedtp.hf.trainer.replicas import Replicas
from fusedtp.nn.dropout import Dropout

if TYPE_CHECKING:
    _Stock = Any
else:
    _Stock = object


class OnGrid(_Stock):
    """`REBOUND` maps a global name in TRL's module to a method of this class. The method gets TRL's own value, and
    returns the one that TRL's methods see in its place."""

    REBOUND: ClassVar[dict[str, str]] = {
        "add_fused_lm_head": "_adding_split_head",
        "create_model_from_path": "_loading_sharded",
        "disable_dropout_in_model": "_disabling_dropout",
    }
    stock: ClassVar[Any]  # TRL's class
    hosts: Hosts
    replicas: Replicas

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(self.stock.__init__).bind(self, *args, **kwargs).arguments
        model = given["model"]
        self.grid = checks.layer_in(model).grid
        sharding = _compat.fully_shard_options(model) if isinstance(model, FSDPModule) else None
        self.mp_policy = sharding["mp_policy"] if sharding and self.grid.data_mesh is not None else None
        self.prepare_for_grid(given)
        # TRL may add an adapter named "ref" and copy the trained one into it. If the model has a "ref" already, TRL
        # copies into that one. Some adapters cannot be added after `fully_shard`.
        has_ref, check = "ref" in getattr(model, "peft_config", ()), functools.partial(_check_ref, self.stock, model)
        with replaced(model, "add_adapter", check) if has_ref else contextlib.nullcontext():
            super().__init__(*args, **kwargs)
        if getattr(self.args, "sync_ref_model", False):
            _check_synchronized(self.stock.__name__, self.model, self.ref_model)

    def prepare_for_grid(self, given: dict[str, Any]) -> None:
        """Checks the constructor's arguments, before TRL has changed the model."""
        model, op = given["model"], self.stock.__name__
        if given.get("peft_config") is not None:
            raise ValueError(
                f"{op}: expected peft_config=None, since adapters added now would not be sharded. Pass it to "
                "fusedtp.from_pretrained, or call peft.get_peft_model before fusedtp.parallelize."
            )
        if isinstance(model.get_output_embeddings(), FSDPModule) and isinstance(probed_head(model), str):
            raise ValueError(
                f"{op}: expected the head to belong to the whole model's fully_shard unit, got a unit of its own. "
                "TRL reads its weight without calling it, so its gradient would not be averaged."
            )

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        loss = super().training_step(*args, **kwargs)
        if getattr(self.args, "sync_ref_model", False):  # TRL is about to write to the reference's parameters
            reshard(self.ref_model)
        return loss

    def _adding_split_head(self, stock: Callable[..., None]) -> Callable[..., None]:
        def add(model: nn.Module, temperature: float = 1.0, **options: Any) -> None:
            stock(model, temperature, **options)
            serve_trl(model, temperature)

        return add

    def _disabling_dropout(self, stock: Callable[[nn.Module], None]) -> Callable[[nn.Module], None]:
        def disable(model: nn.Module) -> None:
            stock(model)  # knows only torch's own dropout modules
            for module in model.modules():
                if isinstance(module, Dropout):
                    module.p = 0

        return disable

    def _loading_sharded(self, stock: Callable[..., nn.Module]) -> Callable[..., nn.Module]:
        """TRL would load a reference model or a teacher that it knows by name whole on every rank."""
        return functools.partial(stock, architecture=self._sharding(None))

    def _sharding(self, model_class: Any) -> Any:
        """Returns a stand-in for a class of models, whose `from_pretrained` shards a model as the trained one is.
        Without a class it takes the one that the config names, as TRL does."""

        def from_pretrained(name: str, device_map: Any = None, **options: Any) -> nn.Module:
            kind = model_class
            if kind is None:
                source = {key: options[key] for key in ("revision", "trust_remote_code") if key in options}
                named = transformers.AutoConfig.from_pretrained(name, **source).architectures or [""]
                kind = getattr(transformers, named[0], transformers.AutoModelForCausalLM)
            (load,) = libraries.FROM_PRETRAINED
            return load(name, self.grid, model_class=kind, mp_policy=self.mp_policy, **options)

        return SimpleNamespace(from_pretrained=from_pretrained)


def _check_ref(trainer: type, model: Any, name: str, config: Any) -> None:
    """Takes the place of `add_adapter`. A copy of the weights computes the same only if the options are the same."""
    own, irrelevant = vars(model.peft_config[name]), ("init_lora_weights", "inference_mode", "base_model_name_or_path")
    if differing := [key for key, value in vars(config).items() if key not in irrelevant and own.get(key) != value]:
        raise ValueError(
            f"{trainer.__name__}: expected the adapter {name!r} to have the options of 'default', whose weights TRL "
            f"copies into it, got another {differing[0]}. Give that adapter another name."
        )


def _check_synchronized(op: str, model: nn.Module, ref_model: nn.Module) -> None:
    for (name, ours), theirs in zip(model.named_parameters(), ref_model.parameters(), strict=False):
        expected, actual = (getattr(parameter, "placements", "a dense tensor") for parameter in (ours, theirs))
        if expected != actual:
            raise ValueError(
                f"{op}: sync_ref_model expects a reference model that is sharded as the model is: {name} as "
                f"{expected}, got {actual}"
            )
