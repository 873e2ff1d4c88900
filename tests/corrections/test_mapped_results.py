"""`local_map` over uneven shards."""

import itertools

import pytest
import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import local_map

import dtensor_dispatch
from support.dtensors import collectives, layouts
from support.ranks import on_ranks
from support.truth import difference, spread
from support.values import COLUMNS, ROWS, WHOLE, grid


@on_ranks((3,), (2, 2))
def test_results_have_their_true_shapes(mesh):
    dtensor_dispatch.enable(strict=True)
    for layout, shape in itertools.product(layouts(mesh, 2, partial=False), [(5, 2), (12, 7), (12, 12)]):
        mapped = local_map(lambda x: (x.sin(), x.unsqueeze(-1)), (layout, layout), (layout,), redistribute_inputs=True)
        with collectives() as issued:
            results = mapped(spread(grid(*shape), mesh, *[WHOLE] * mesh.ndim))
        assert not difference(results, (grid(*shape).sin(), grid(*shape, 1))), (layout, shape)
        assert not issued or shape != (12, 12)


@on_ranks(2, 2)
def test_each_row_of_the_mesh_may_have_its_own_number_of_tokens(mesh):
    dtensor_dispatch.enable(strict=True)
    own = grid(3 + mesh.get_local_rank("dp"), 2)
    mapped = local_map(torch.sin, [ROWS, ROWS], ([ROWS, ROWS],), redistribute_inputs=True)
    result = mapped(DTensor.from_local(own, mesh, [ROWS, WHOLE]))
    assert torch.equal(result.to_local(), own.sin().chunk(2)[mesh.get_local_rank("tp")])


@on_ranks(2)
def test_a_view_stays_one(mesh):
    dtensor_dispatch.enable(strict=True)
    x = spread(grid(5, 2), mesh, ROWS)
    result = local_map(torch.t, [COLUMNS], ([ROWS],))(x).mul_(2)
    assert result.stride() == (1, 2) and not difference(x, grid(5, 2) * 2)


@on_ranks(2)
def test_shards_that_no_tensor_has_raise_on_every_rank(mesh):
    dtensor_dispatch.enable(strict=True)
    with pytest.raises(ValueError, match=r"shapes \[\[6\], \[4\]\]"):
        local_map(torch.flatten, [ROWS], ([ROWS],))(spread(grid(5, 2), mesh, ROWS))


@on_ranks(2)
def test_even_shards_still_make_one_graph(mesh):
    dtensor_dispatch.enable(strict=True)
    mapped = local_map(lambda x, scale: x * scale, [ROWS], ([ROWS],))
    compiled = torch.compile(lambda x: mapped(x, scale=2), backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (4, 6):
        assert not difference(compiled(spread(grid(rows, 3), mesh, ROWS)), grid(rows, 3) * 2)
    with pytest.raises(Exception, match="shards are uneven"):
        compiled(spread(grid(5, 3), mesh, ROWS))
