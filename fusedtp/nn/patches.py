"""The first layer of a vision transformer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusedtp._core import checks
from fusedtp._core.claims import claims_grid
from fusedtp._core.sharding import unsplit
from fusedtp.grid import Grid
from fusedtp.nn import dense
from fusedtp.nn.module import Device, GridModule, Initializer, uniform

_OP = "PatchEmbedding"


def _pair(name: str, value: int | Sequence[int]) -> tuple[int, ...]:
    pair = (value, value) if isinstance(value, int) else tuple(value)
    if len(pair) != 2 or min(pair) < 1:
        raise ValueError(f"{_OP}: expected {name} to be a positive int or a (height, width) pair, got {value}")
    return pair


class PatchEmbedding(GridModule):
    """From whole images `[B, C, H, W]` to tokens `[B, patches, embed_dim]` in the outer layout.

    `weight` and `bias` are those of a Conv2d whose stride is its kernel. `cls_token` and `pos_embed` start at zero.

    Args:
        image_size: may be None without `positions`, to take any size.
        class_token: puts `cls_token` in front of the patches.
        positions: adds `pos_embed`, which has an entry for every token.
        flatten: if False, the result is `[B, rows, columns, embed_dim]`, with its rows as the sequence.
    """

    bias: nn.Parameter | None
    cls_token: nn.Parameter | None
    pos_embed: nn.Parameter | None

    def __init__(
        self,
        image_size: int | Sequence[int] | None,
        patch_size: int | Sequence[int],
        in_channels: int,
        embed_dim: int,
        *,
        grid: Grid,
        class_token: bool = True,
        positions: bool = True,
        flatten: bool = True,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        weight_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        position_init: Initializer | None = None,
    ) -> None:
        super().__init__(grid)
        if class_token and not flatten:
            raise ValueError(f"{_OP}: flatten=False leaves no place for a class token. Expected class_token=False.")
        if positions and image_size is None:
            raise ValueError(f"{_OP}: positions=True expects an image_size, got None")
        self.image_size = None if image_size is None else _pair("image_size", image_size)
        self.patch_size = _pair("patch_size", patch_size)
        self.in_channels, self.embed_dim, self.flatten = in_channels, embed_dim, flatten
        self._initializers = weight_init, bias_init, position_init

        features = self.scheme.outer.features
        self.weight = self._empty((embed_dim, in_channels, *self.patch_size), (features, (), (), ()), device, dtype)
        rows, columns = self._patches(self.image_size or self.patch_size)
        tokens = (1, rows * columns + class_token) if flatten else (1, rows, columns)

        def by_feature(*leading: int) -> nn.Parameter:
            return self._empty((*leading, embed_dim), (*unsplit(len(leading)), features), device, dtype)

        self.register_parameter("bias", by_feature() if bias else None)
        self.register_parameter("cls_token", by_feature(1, 1) if class_token else None)
        self.register_parameter("pos_embed", by_feature(*tokens) if positions else None)
        self.reset_parameters()

    def _patches(self, size: Sequence[int]) -> tuple[int, int]:
        if size[0] < self.patch_size[0] or size[1] < self.patch_size[1]:
            raise ValueError(f"{_OP}: expected images of at least one patch of {self.patch_size}, got {tuple(size)}")
        return size[0] // self.patch_size[0], size[1] // self.patch_size[1]

    def reset_parameters(self) -> None:
        default = uniform(self.in_channels * self.patch_size[0] * self.patch_size[1])
        self._fill(self.weight, self._initializers[0], default)
        self._fill(self.bias, self._initializers[1], default)
        self._fill(self.cls_token, None, nn.init.zeros_)
        self._fill(self.pos_embed, self._initializers[2], nn.init.zeros_)

    @classmethod
    def from_dense(
        cls, module: nn.Conv2d, grid: Grid, image_size: int | Sequence[int] | None = None, **options: Any
    ) -> Self:
        dense.expect(f"{_OP}.from_dense", module, nn.Conv2d)
        m = module
        if (m.stride, m.dilation, m.groups) != (m.kernel_size, (1, 1), 1) or m.padding not in ((0, 0), "valid"):
            raise ValueError(f"{_OP}.from_dense: expected a plain Conv2d whose stride is its kernel size, got {m}")
        options |= {"bias": m.bias is not None, "device": "meta" if m.weight.is_meta else None, "dtype": m.weight.dtype}
        layer = cls(image_size, m.kernel_size, m.in_channels, m.out_channels, grid=grid, **options)
        return layer._take(module)

    @claims_grid
    def forward(self, images: Tensor) -> Tensor:
        """Each rank cuts out the patches of its own tokens, and projects them onto its own features."""
        comm, outer, (height, width) = self.scheme.comm, self.scheme.outer, self.patch_size
        parameters, images = [self.weight, self.bias, self.cls_token, self.pos_embed], checks.autocast(images)

        def check() -> dict[str, Any]:
            if images.dim() != 4 or images.shape[1:] != (self.in_channels, *(self.image_size or images.shape[2:])):
                size = self.image_size or ("H", "W")
                raise ValueError(
                    f"{_OP}: expected images [B, {self.in_channels}, {size[0]}, {size[1]}], got {list(images.shape)}"
                )
            self._check_input(images)
            return {"the layer": [self.embed_dim, self._patches(images.shape[2:]), checks.gradients(parameters)]}

        self.scheme.whole.enter(_OP, images, check=check)
        patches = images.unfold(2, height, height).unfold(3, width, width).permute(0, 2, 3, 1, 4, 5).flatten(3)
        patches = patches.flatten(1, 2) if self.flatten else patches
        if self.cls_token is not None:
            patches = F.pad(patches, (0, 0, 1, 0))
        shape, dims = patches.shape, patches.dim()
        self.scheme.note_split(shape)
        if not outer.divides(shape):
            self.scheme.saw_uneven(_OP, shape, outer)
        patches = comm.redistribute(patches, shape, unsplit(dims), outer.sharding(dims, ()), diverges=outer.features)

        weight, bias, token, positions = comm.replicated(parameters, outer.tokens)
        y = F.linear(patches, weight.flatten(1), bias)
        first, count = comm.span(outer.sequence, shape[1])
        if token is not None:  # every rank uses the token, so that all of them reach its gradient's all-reduce
            y = torch.where(torch.arange(first, first + count, device=y.device).unsqueeze(-1) == 0, token, y)
        return outer.leave(y if positions is None else y + positions.narrow(1, first, count))

    def extra_repr(self) -> str:
        return f"{self.image_size}, {self.patch_size}, {self.in_channels}, {self.embed_dim}, grid={self.grid}"
