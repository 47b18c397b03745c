"""A StoredTensor gives the values of the plain tensor, whatever was done to it, and refuses to be changed."""

import copy
import random

import pytest
import torch
from torch import nn

from fusedtp.checkpoint.stored_tensors import ChangesStoredTensor, StoredTensor

pytestmark = pytest.mark.cpu


def random_step(draw, shape):
    """One of the operations that need no reading, with random arguments."""
    dim, other = (draw.randrange(-len(shape), len(shape)) for _ in range(2))
    start, pieces = draw.randrange(shape[dim]), draw.randint(1, 3)
    dtype = draw.choice([torch.bfloat16, torch.float16, torch.float32, torch.float64])
    return draw.choice(
        [
            lambda x: x.to(dtype),
            lambda x: x.transpose(dim, other).contiguous(),
            lambda x: x.narrow(dim, start, shape[dim] - start),
            lambda x: x.chunk(pieces, dim)[-1],
            lambda x: torch.cat(x.split([start, shape[dim] - start], dim)[::-1], dim),
            lambda x: torch.cat([x, x.to(dtype)], dim),
            lambda x: torch.stack([x, x.bfloat16().to(x.dtype)], dim),
        ]
    )


@pytest.mark.parametrize("seed", range(40))
def test_any_block_after_any_operations(seed):
    draw, plain = random.Random(seed), torch.randn(5, 7, generator=torch.Generator().manual_seed(seed))
    stored = StoredTensor.of(plain)
    for _ in range(6):
        step = random_step(draw, plain.shape)
        plain, stored = step(plain), step(stored)
        block = tuple(slice(*sorted(draw.choices(range(size + 1), k=2))) for size in plain.shape)
        assert isinstance(stored[block], StoredTensor) and stored.dtype == plain.dtype
        assert torch.equal(stored.whole(), plain)
        assert torch.equal(torch.empty(plain[block].shape).double().copy_(stored[block]), plain[block].double())


def test_other_operators_read_the_tensor():
    stored = StoredTensor.of(plain := torch.randn(3000, 700))
    for operation in (lambda x: x.norm(dim=1), lambda x: x[[2, 0]], lambda x: x[::2], lambda x: x.view(-1)):
        assert type(operation(stored)) is torch.Tensor and torch.equal(operation(stored), operation(plain))
    changed = plain.clone()
    changed[-1, -1] += 1
    assert torch.equal(stored, stored.clone()) and not torch.equal(stored, StoredTensor.of(changed))


def test_a_module_can_be_copied_and_cast_but_not_changed():
    module, plain = nn.Linear(3, 2, bias=False), torch.randn(2, 3)
    module.weight = nn.Parameter(StoredTensor.of(plain))
    assert torch.equal(copy.deepcopy(module).bfloat16().double().weight.whole(), plain.bfloat16().double())
    assert torch.equal(module.weight.whole(), plain)
    for change in (
        lambda p: p.data.zero_(),
        lambda p: setattr(p, "data", plain),
        lambda p: p.data[:1].copy_(plain[:1]),
    ):
        with pytest.raises(ChangesStoredTensor):
            change(module.weight)
