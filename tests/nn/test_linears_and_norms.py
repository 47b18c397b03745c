"""Linear layers, norms and layouts on every grid, against dense float64."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusedtp as tp

from support import (
    DEVICE,
    LARGER_GRIDS,
    backward_both,
    from_all,
    leaf,
    on_both_transports,
    on_grids,
    on_ranks,
    raises_everywhere,
    randn,
    randomized,
    same,
    same_gradients,
    whole,
)
from support.networks import mlp

F64 = {"device": DEVICE, "dtype": torch.float64}
SIZES = [((12, 6), 12, 24), ((5, 7), 11, 13), ((1, 1), 2, 3), ((7,), 5, 4), ((3, 4, 2), 6, 5)]  # tokens, in, out


def against_dense(ours, dense, source, target, shape, into=None, out_of=None):
    x = randn(*shape, grad=True)
    mine = leaf(x)
    expected, actual = dense(x), target.gather(ours(source.split(mine, **into or {})), **out_of or {})
    backward_both(actual, expected)
    same(mine.grad, x.grad)
    same_gradients(ours, dense)


def check_linears(grid, options):
    for index, (tokens, k, n) in enumerate(SIZES):
        for kind, layouts in ((tp.ColumnLinear, (grid.outer, grid.inner)), (tp.RowLinear, (grid.inner, grid.outer))):
            dense = nn.Linear(k, n, bias=index != 3, **F64)
            against_dense(kind.from_dense(dense, grid, **options), dense, *layouts, (*tokens, k))


@pytest.mark.smoke
@on_grids("one", "1d-2", "1d-3", "1d-3-whole", "2d-4", "2.5d-1x1x3", "3d-1x2x2")
@pytest.mark.parametrize("options", [{}, {"pieces": 2, "regather": True}], ids=["default", "pieces-regather"])
@on_both_transports
def test_linears(grid, options):
    check_linears(grid, options)


@pytest.mark.smoke
@on_grids("3d-2x3x1", *LARGER_GRIDS)
@pytest.mark.parametrize("options", [{}, {"pieces": 2, "regather": True}], ids=["default", "pieces-regather"])
def test_linears_on_many_ranks(grid, options):
    check_linears(grid, options)


@on_grids()
def test_norms(grid):
    for tokens, width, _ in SIZES:
        for kind, dense in [
            (tp.LayerNorm, nn.LayerNorm(width)),
            (tp.LayerNorm, nn.LayerNorm(width, 1e-3, bias=False)),
            (tp.LayerNorm, nn.LayerNorm(width, elementwise_affine=False)),
            (tp.RMSNorm, nn.RMSNorm(width)),
            (tp.RMSNorm, nn.RMSNorm(width, 1e-3, elementwise_affine=False)),
        ]:
            dense = randomized(dense.to(**F64))
            against_dense(kind.from_dense(dense, grid), dense, grid.outer, grid.outer, (*tokens, width))


@on_grids()
def test_heads_and_sections(grid):
    for options in ({"head_dim": 3}, {"sections": (5, 3, 7)}, {"sections": 3, "head_dim": 1}):
        dense = nn.Linear(7, 15, **F64)
        against_dense(
            tp.ColumnLinear.from_dense(dense, grid, **options), dense, grid.outer, grid.inner, (3, 5, 7), out_of=options
        )
    dense = nn.Linear(15, 7, **F64)
    against_dense(
        tp.RowLinear.from_dense(dense, grid, head_dim=3),
        dense,
        grid.inner,
        grid.outer,
        (3, 5, 15),
        into={"head_dim": 3},
    )


@on_grids("1d-2")
def test_a_fused_projection_is_cut_by_section(grid):
    dense = nn.Linear(1, 16, bias=False, **F64)
    dense.weight.data[:, 0] = torch.arange(16)
    layer = tp.ColumnLinear.from_dense(dense, grid, sections=(8, 4, 4))
    rows = layer(torch.ones(1, 1, **F64))[0].tolist()
    assert rows == [[0, 1, 2, 3, 8, 9, 12, 13], [4, 5, 6, 7, 10, 11, 14, 15]][dist.get_rank()]
    same(tp.full_state_dict(layer)["weight"], dense.weight)


@on_grids()
def test_skip_bias_add(grid):
    for kind, layouts in ((tp.ColumnLinear, (grid.outer, grid.inner)), (tp.RowLinear, (grid.inner, grid.outer))):
        dense = nn.Linear(5, 7, **F64)
        layer = kind.from_dense(dense, grid, skip_bias_add=True)
        layer.register_forward_hook(lambda module, args, output: output[0] + output[1])
        against_dense(layer, dense, *layouts, (3, 5, 5))


@on_grids()
def test_bias_is_added_once(grid):
    layer = tp.RowLinear(
        4, 3, grid=grid, weight_init=nn.init.zeros_, bias_init=lambda b: b.copy_(torch.tensor([100, 200, 300]))
    )
    assert grid.outer.gather(layer(grid.inner.split(torch.ones(2, 4, device=DEVICE)))).tolist() == [[100, 200, 300]] * 2


@on_grids()
def test_one_layer_takes_changing_token_counts(grid):
    ours, dense = mlp(grid)
    for tokens in (8, 2, 30, 7, 1, 8):
        against_dense(ours, dense, grid.outer, grid.outer, (tokens, 6))


@on_grids("1d-2")
def test_norm_gradients_are_summed_by_a_bare_backward(grid):
    original = tp.LayerNorm(4, grid=grid)
    again = copy.deepcopy(original)
    again.reset_parameters()
    for layer in (copy.deepcopy(original), copy.deepcopy(original).to(torch.float64), again, original):
        layer(grid.outer.split(randn(8, 4, dtype=layer.bias.dtype))).sum().backward()
        assert whole(layer.bias.grad).tolist() == [8] * 4


@on_grids()
def test_one_seed_gives_the_dense_weights(grid):
    for kind, sizes in ((tp.RowLinear, (1024, 64)), (tp.ColumnLinear, (5, 2100))):
        torch.manual_seed(1)
        dense = nn.Linear(*sizes, device=DEVICE)
        torch.manual_seed(1)
        state = tp.full_state_dict(kind(*sizes, grid=grid))
        assert all(torch.equal(state[key], value.cpu()) for key, value in dense.state_dict().items())
    torch.manual_seed(2)
    expected = nn.init.xavier_normal_(torch.empty(9, 30, device=DEVICE))
    torch.manual_seed(2)
    same(tp.RowLinear(30, 9, grid=grid, weight_init=nn.init.xavier_normal_).weight, expected, 0)


@on_grids("1d-3")
def test_ranks_seeded_apart_still_make_one_model(grid):
    torch.manual_seed(dist.get_rank())
    assert len(set(from_all(str(tp.RowLinear(6, 4, grid=grid).bias.to_local().tolist())))) == 1
    dense = nn.Linear(4, 5, **F64).requires_grad_(False)
    layer = tp.ColumnLinear.from_dense(dense, grid)
    same(layer.weight, from_all(dense.weight.cpu())[0], 0)
    assert not layer.weight.requires_grad


@on_grids()
def test_meta_device(grid):
    layer = tp.ColumnLinear(6, 5, device="meta", grid=grid)
    assert layer.weight.is_meta and layer.weight.shape == (5, 6)
    layer.to_empty(device=grid.device)
    torch.manual_seed(3)
    layer.reset_parameters()
    torch.manual_seed(3)
    same(layer.weight, nn.Linear(6, 5, device=DEVICE).weight, 0)


@on_grids()
def test_layout_sum_and_parameter(grid):
    for layout in (grid.outer, grid.inner):
        x, scale = randn(3, 5, 7), randn(7, grad=True)
        expected = (x * scale).square().sum()
        expected.backward()
        parameter = layout.parameter(scale.detach())
        squares = (layout.split(x) * layout.local(parameter)).square()
        same(layout.sum(torch.tensor(squares.shape[0] * squares.shape[1], device=DEVICE)), torch.tensor(15))
        actual = layout.sum(squares.sum(), features=True)
        actual.backward()
        same(actual, expected)
        same(parameter.grad, scale.grad)


@on_grids("1d-2")
def test_stock_clipping(grid):
    parameters = [grid.outer.parameter(randn(1)), grid.inner.parameter(randn(2))]
    for parameter, layout, grad in zip(parameters, (grid.outer, grid.inner), ([3.0], [4.0, 12.0])):
        parameter.grad = layout.parameter(torch.tensor(grad, **F64)).detach()
    same(nn.utils.clip_grad_norm_(parameters, 1.0), torch.tensor(13, **F64))


@on_grids()
@pytest.mark.parametrize("flavour", ["foreach", "fused"])
def test_optimizers(grid, flavour):
    ours, dense = mlp(grid)
    optimizers = [torch.optim.AdamW(model.parameters(), 0.1, **{flavour: True}) for model in (ours, dense)]
    for _ in range(5):
        against_dense(ours, dense, grid.outer, grid.outer, (4, 3, 6))
        norms = [nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True) for model in (ours, dense)]
        same(*norms)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for key, value in tp.full_state_dict(ours).items():
        same(value, dense.state_dict()[key])
    for parameter in ours.parameters():  # copies have the same bits
        assert torch.equal(whole(parameter).cpu(), from_all(whole(parameter).detach().cpu())[0])


@on_grids("1d-2")
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_leaks_nothing(grid, reentrant):
    model, counts = mlp(grid)[0], []
    gc.collect()
    gc.disable()
    try:
        for step in range(50):
            checkpoint(model, grid.outer.split(randn(2, 8, 6, grad=True)), use_reentrant=reentrant).sum().backward()
            if step in (5, 49):
                counts.append(sum(issubclass(type(item), torch.Tensor) for item in gc.get_objects()))
    finally:
        gc.enable()
    assert counts[0] == counts[1]


@on_grids("1d-2")
def test_state_dict_on_one_rank_does_not_communicate(grid):
    model, dense = mlp(grid)
    if dist.get_rank() == 0:
        assert list(model.state_dict()) == list(dense.state_dict())
    against_dense(model, dense, grid.outer, grid.outer, (4, 6))


@on_grids("1d-2")
def test_bad_input(grid):
    rank, x = dist.get_rank(), randn(2, 4, 6)
    column, row = tp.ColumnLinear(6, 8, grid=grid, **F64), tp.RowLinear(6, 8, grid=grid, **F64)
    for case in [
        (ValueError, r"inner layout \[B, S, F:y\].*outer layout \[B, S:y, F\]", lambda: row(grid.outer.split(x))),
        (ValueError, "outer layout.*inner layout", lambda: column(grid.inner.split(x))),
        (ValueError, r"got \[1, 4, 6\] on rank 0; \[2, 4, 6\] on rank 1", lambda: column(x[: rank + 1])),
        (ValueError, "same whole tensor", lambda: grid.outer.split(x[rank:])),
        (ValueError, "disagree on weight", lambda: tp.RowLinear.from_dense(nn.Linear(6 + 2 * rank, 4), grid)),
        (ValueError, "one head for each of 2 ranks, got 1", lambda: tp.ColumnLinear(6, 8, grid=grid, head_dim=8)),
        (ValueError, "add up to 8", lambda: tp.ColumnLinear(6, 8, grid=grid, sections=(4, 3))),
        (
            ValueError,
            "part queries from their keys",
            lambda: tp.ColumnLinear(6, 15, grid=grid, sections=(9, 3, 3), head_dim=1),
        ),
        (TypeError, "dtype torch.float64, got torch.float32", lambda: column(x.float())),
        (TypeError, "expected an nn.Linear", lambda: tp.ColumnLinear.from_dense(nn.ReLU(), grid)),
    ]:
        raises_everywhere(*case)
    column.weight = row.weight
    raises_everywhere(ValueError, "tied to the wrong kind", lambda: column(x))


@on_grids("1d-2-even")
def test_even_grid_keeps_its_promise(grid):
    against_dense(*mlp(grid, 5, 9), grid.outer, grid.outer, (3, 4, 5))
    raises_everywhere(ValueError, "even=True expects tokens that divide", lambda: grid.outer.split(randn(2, 3, 4)))


@on_ranks(4)
def test_grids_on_slices_of_a_mesh(group):
    mesh = dist.device_mesh.init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("tp", "dp"))
    grid = tp.Grid(mesh=mesh["tp"])  # ranks {0, 2} and {1, 3}
    torch.manual_seed(group.rank() % 2)
    against_dense(*mlp(grid), grid.outer, grid.outer, (2, 7, 6))
    raises_everywhere(ValueError, "sequence_parallel", lambda: tp.Grid(sequence_parallel=group.rank() == 0))


@on_grids("2d-1", "2.5d-1", "3d-1", "2.5d-1x1x3", "2d-4-even", "3d-1x2x2-even")
def test_degenerate_and_even_grids(grid):
    against_dense(*mlp(grid, 5, 9), grid.outer, grid.outer, (4, 6, 5))


@on_grids("3d-2x2x2")
def test_layouts_do_not_depend_on_the_order_of_construction(grid):
    dense = nn.ModuleList(nn.Linear(6, 6, **F64) for _ in range(5))
    unused, q, k, v = (tp.ColumnLinear.from_dense(layer, grid) for layer in dense[:4])
    ours = nn.ModuleList([unused, q, k, v, tp.RowLinear.from_dense(dense[4], grid)])
    for model in (ours, dense):
        model.forward = lambda x, m=model: m[4](m[3](x) * m[1](x) + m[2](x))
    against_dense(ours, dense, grid.outer, grid.outer, (4, 5, 6))


@on_grids("3d-1x2x2")
def test_uneven_features_do_not_split_the_choice_of_pieces(grid):
    dense = nn.Linear(257, 3, **F64)
    against_dense(tp.ColumnLinear.from_dense(dense, grid), dense, grid.outer, grid.inner, (8, 4096, 257))


@on_grids("3d-1x2x2", "2d-4")
def test_a_wrong_layout_names_both(grid):
    row = tp.RowLinear(6, 6, grid=grid, **F64)
    raises_everywhere(ValueError, r"inner layout \[B:.*outer layout \[B", lambda: row(randn(4, 4, 6)))


@on_ranks(6)
def test_a_rank_count_that_does_not_fit_lists_those_that_do(group):
    raises_everywhere(ValueError, r"6 ranks do not form Grid\('2d'\).*'1d'.*shape=\(1, 2, 3\)", lambda: tp.Grid("2d"))
    raises_everywhere(ValueError, r"do not form Grid\('3d', shape=\(2, 2, 2\)", lambda: tp.Grid("3d", shape=(2, 2, 2)))
    raises_everywhere(ValueError, "expected scheme", lambda: tp.Grid("4d"))
