"""What most tests share: the decorators that put a test on ranks, and comparisons with a dense result."""

import itertools
import resource
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from fusedtp.tools.launch import default_device

DEVICE = default_device()
DEFAULT_TRANSPORT, OTHER_TRANSPORT = ("c10d", "peer") if DEVICE == "cuda" else ("peer", "c10d")
ROOT = Path(__file__).parents[2]
FIXTURES_FOLDER = ROOT / "tests" / "fixtures"

# Each grid that a test may name, with its number of ranks and the arguments of tp.Grid.
GRIDS = {
    "one": (1, {}),
    "1d-2": (2, {}),
    "1d-3": (3, {}),
    "1d-4": (4, {}),
    "1d-2-whole": (2, {"sequence_parallel": False}),
    "1d-3-whole": (3, {"sequence_parallel": False}),
    "1d-2-even": (2, {"even": True}),
    "2d-1": (1, {"scheme": "2d"}),
    "2.5d-1": (1, {"scheme": "2.5d"}),
    "3d-1": (1, {"scheme": "3d"}),
    "2.5d-1x1x3": (3, {"scheme": "2.5d", "depth": 3}),
    "2d-4": (4, {"scheme": "2d"}),
    "2d-4-even": (4, {"scheme": "2d", "even": True}),
    "2d-9": (9, {"scheme": "2d"}),
    "2.5d-2x2x2": (8, {"scheme": "2.5d", "depth": 2}),
    "3d-2x2x2": (8, {"scheme": "3d"}),
    "3d-1x2x2": (4, {"scheme": "3d", "shape": (1, 2, 2)}),
    "3d-1x2x2-even": (4, {"scheme": "3d", "shape": (1, 2, 2), "even": True}),
    "3d-2x3x1": (6, {"scheme": "3d", "shape": (2, 3, 1)}),
}
# Between them, the smaller grids split along every axis that the larger ones do.
SMALLER_GRIDS = ("one", "1d-2", "1d-3", "1d-3-whole", "2d-4", "2.5d-1x1x3", "3d-1x2x2", "3d-2x3x1")
LARGER_GRIDS = ("2d-9", "2.5d-2x2x2", "3d-2x2x2")
ALL_GRIDS = SMALLER_GRIDS + LARGER_GRIDS


def soak(*values):
    """One case of a parametrized test, which CI leaves to `make soak`."""
    return pytest.param(*values, marks=pytest.mark.soak)


def on_ranks(*counts):
    """Runs the test on each of these numbers of ranks. Its `group` argument is their process group."""
    return pytest.mark.parametrize("group", counts, ids=[f"{count}ranks" for count in counts])


def on_grids(*names):
    """Runs the test on each of these GRIDS. With no names it runs on ALL_GRIDS, the larger ones in `make soak`."""
    return pytest.mark.parametrize("grid", names or [*SMALLER_GRIDS, *map(soak, LARGER_GRIDS)])


# Without this decorator, a test on ranks has the cases DEFAULT_TRANSPORT and soak(OTHER_TRANSPORT).
on_both_transports = pytest.mark.parametrize("transport", ["c10d", "peer"])


def combinations(in_soak, **arguments):
    """Runs the test with every combination of the arguments' values. CI leaves those in `in_soak` to `make soak`."""
    cases = list(itertools.product(*arguments.values()))
    assert set(in_soak) <= set(cases), set(in_soak) - set(cases)
    return pytest.mark.parametrize(tuple(arguments), [soak(*case) if case in in_soak else case for case in cases])


def randn(*shape, dtype=torch.float64, grad=False):
    """Random values that are equal on all ranks, because the pool seeds every rank alike before each test."""
    return torch.randn(shape, dtype=torch.float64).to(DEVICE, dtype).requires_grad_(grad)


def block(whole, dim, parts, index):
    """Shard `index` of `parts` along `dim`, as torch.chunk cuts it. With `dim=None` the tensor is replicated."""
    if dim is None:
        return whole
    chunks = whole.chunk(parts, dim)
    return chunks[index] if index < len(chunks) else whole.narrow(dim, 0, 0)


def own(whole, dim, group=None):
    """This rank's shard of the tensor."""
    return block(whole, dim, dist.get_world_size(group), dist.get_rank(group))


def leaf(tensor, dtype=None):
    """A copy that collects a gradient of its own."""
    return tensor.detach().to(dtype or tensor.dtype, copy=True).requires_grad_()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def same(actual, expected, tolerance=1e-11):
    torch.testing.assert_close(whole(actual), expected, rtol=tolerance, atol=tolerance, check_device=False)


def backward_both(actual, expected):
    """Compares two results, and runs backward from both with one random gradient."""
    same(actual, expected)
    upstream = randn(*expected.shape)
    actual.backward(upstream)
    expected.backward(upstream)


def same_gradients(model, dense, tolerance=1e-11):
    ours, theirs = dict(model.named_parameters()), dict(dense.named_parameters())
    assert list(ours) == list(theirs)
    for name, parameter in ours.items():
        assert (parameter.grad is None) == (theirs[name].grad is None), name
        if parameter.grad is not None:
            try:
                same(parameter.grad, theirs[name].grad, tolerance)
            except AssertionError as error:
                raise AssertionError(f"gradient of {name}: {error}") from None


def from_all(value):
    """Every rank's `value`, in the order of the ranks."""
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def on_rank_0(action):
    """Runs `action` on rank 0, while the others wait."""
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


def raises_everywhere(kind, match, call):
    """Asserts that `call` raises on every rank, with the same message on all."""
    with pytest.raises(kind, match=match) as caught:
        call()
    assert len(set(from_all(str(caught.value)))) == 1


def randomized(module):
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter)
    return module


def held_bytes():
    """The bytes of this process's resident memory plus those of its tensors on the GPU."""
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    return resident + (torch.cuda.memory_allocated() if DEVICE == "cuda" else 0)
