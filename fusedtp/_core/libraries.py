"""What the layers and `convert/` need to know about other libraries' classes and hooks. `fusedtp.hf` adds its own."""

from __future__ import annotations

import sys
from collections.abc import Callable

from torch import nn

# Linears whose weight is [in, out], each as the name of a Python module and that of a class in it.
TRANSPOSED_LINEARS: list[tuple[str, str]] = []
# The names under which an adapter, such as LoRA's, holds the layer that it adapts.
ADAPTED_CHILDREN: list[str] = []
# The Python modules, by prefix, whose hooks work as well on a rank's shard as on a whole tensor.
SHARD_SAFE_HOOKS = ["fusedtp.", "torch.distributed.", "torch.utils."]
# The Python modules whose hooks only record outputs, and only in the passes that ask for them.
RECORDING_HOOKS: list[str] = []
# Holds `fusedtp.from_pretrained`, with which a trainer loads the models that TRL knows only by name.
FROM_PRETRAINED: list[Callable[..., nn.Module]] = []


def transposed_class(module: object) -> type[nn.Module] | None:
    """Which of `TRANSPOSED_LINEARS` the module is an instance of. This imports no library."""
    classes = [getattr(sys.modules[path], name) for path, name in TRANSPOSED_LINEARS if path in sys.modules]
    return next((kind for kind in classes if isinstance(module, kind)), None)


def adapted(module: nn.Module) -> nn.Module:
    """The layer inside an adapter. Any other module is returned as it is."""
    return next((child for name, child in module.named_children() if name in ADAPTED_CHILDREN), module)
