"""The hand-written examples on every scheme, and the traffic formulas of the docs."""

import common
import pytest
import torch
import transformer
import vit

from bench import traffic
from fusedtp.grid import scheme_of, variant

from support import DEVICE, on_grids, soak


@on_grids("1d-3", "2d-4", "2.5d-1x1x3", "3d-1x2x2", soak("2.5d-2x2x2"), soak("3d-2x3x1"), soak("3d-2x2x2"))
@pytest.mark.parametrize("name", ["transformer", "vit"])
def test_examples_train_with_the_dense_losses(grid, name):
    build, batch = (
        (transformer.LanguageModel, transformer.batch) if name == "transformer" else (vit.VisionTransformer, vit.batch)
    )
    common.train(build, batch, grid, steps=3)  # asserts at each step


@on_grids()
def test_traffic_and_saved_activations_follow_the_formulas(grid):
    even = variant(grid, even=True)  # headers would count as traffic
    sizes = (6, 12, 36) if DEVICE == "cpu" else (18, 180, 216)  # on NCCL a small sum sends more, to save a round
    formulas = traffic.mlp_formulas(scheme_of(grid).sizes, 12 * sizes[0], *sizes[1:])
    assert traffic.measure_mlp(even, 12, *sizes, torch.float32) == {name: 4 * count for name, count in formulas.items()}
