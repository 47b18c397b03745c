"""`Grid(ranks=)` divides the job into grids, and says what data parallelism needs to know about them."""

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import fusedtp as tp
from fusedtp._compat import timeout_of

from support import DEVICE, on_ranks, raises_everywhere


@on_ranks(4)
def test_neighbouring_ranks_form_a_grid(group):
    rank = dist.get_rank()
    for ranks in (1, 2, 4):
        grid = tp.Grid("1d", ranks=ranks)
        assert (grid.index, grid.count) == (rank // ranks, 4 // ranks)
        assert grid.mesh.mesh.tolist() == list(range(grid.index * ranks, (grid.index + 1) * ranks))
        if ranks == 4:
            assert grid.data_mesh is None
        else:
            assert grid.data_mesh.mesh.tolist() == list(range(rank % ranks, 4, ranks))
            assert timeout_of(grid.data_mesh.get_group()) == timeout_of(group)
            assert tp.Grid("1d", ranks=ranks).data_mesh.get_group() is grid.data_mesh.get_group()


@on_ranks(4)
def test_replicas_make_a_mesh_for_hsdp(group):
    for ranks, replicas, shape in [(1, 2, (2, 2)), (2, 2, (2, 1))]:
        grid = tp.Grid("1d", ranks=ranks, replicas=replicas)
        assert (grid.data_mesh.shape, grid.index, grid.count) == (shape, dist.get_rank() // ranks, 4 // ranks)


@on_ranks(4)
def test_a_slice_of_a_mesh_counts_its_other_dimensions(group):
    mesh = init_device_mesh(DEVICE, (2, 2), mesh_dim_names=("tp", "dp"))
    grid = tp.Grid(mesh=mesh["tp"])
    assert (grid.index, grid.count, grid.data_mesh) == (dist.get_rank() % 2, 2, mesh["dp"])
    raises_everywhere(ValueError, "either mesh, or ranks", lambda: tp.Grid(mesh=mesh["tp"], ranks=2))


@on_ranks(4)
def test_sizes_that_do_not_fit_are_refused_on_every_rank(group):
    for ranks in (0, 3, 8, 2.0, "2", True):
        raises_everywhere(ValueError, "expected ranks to divide the job's 4", lambda: tp.Grid(ranks=ranks))
    raises_everywhere(ValueError, "replicas to divide the 2 grids, got 4", lambda: tp.Grid(ranks=2, replicas=4))
    raises_everywhere(ValueError, "ranks", lambda: tp.Grid(ranks=1 if dist.get_rank() == 3 else 2))
    raises_everywhere(ValueError, "2 ranks do not form", lambda: tp.Grid("2d", ranks=2))
