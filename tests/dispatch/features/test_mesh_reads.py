"""The shortcuts for reads of placements and meshes."""

import contextlib
import copy
import gc
import itertools
import operator
import pickle
import sys
import warnings
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.testing import CompileCounter
from torch._dynamo.utils import counters
from torch.distributed import device_mesh
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._ops._math_ops import _NormPartial
from torch.distributed.tensor.placement_types import _StridedShard
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import dtensor_dispatch
from dtensor_dispatch._features import mesh_reads
from support.dtensors import GRID, RELEASE, on_stock
from support.ranks import on_ranks

NAMES = ("pp", "dp", "tp")
MESH_READS = {
    # Python 3.11 would go past the shortcut of a method that Python code calls.
    "size": operator.methodcaller("size"),
    "size of one": operator.methodcaller("size", 1),
    "size by keyword": operator.methodcaller("size", mesh_dim=0),
    "group": operator.methodcaller("get_group", "tp"),
    "local rank": operator.methodcaller("get_local_rank", 1),
    "rank": operator.methodcaller("get_rank"),
    "shape": lambda mesh: mesh.shape,
    "submesh": operator.itemgetter("tp"),
    "submesh of two": operator.itemgetter(("pp", "tp")),
}
if sys.version_info[:2] != (3, 11):
    MESH_READS |= {"size from Python": lambda mesh: mesh.size(1), "group from Python": lambda mesh: mesh.get_group(1)}
    MESH_READS["submesh from Python"] = lambda mesh: mesh["tp"]


class OwnShard(Shard):
    def __eq__(self, other):
        return "own"


@pytest.fixture
def box(fake_world):
    """A mesh that a test may change."""
    return init_device_mesh("cpu", (1, 4, 2), mesh_dim_names=NAMES)


def answered():
    return sum(shortcut.answered for shortcut in mesh_reads.shortcuts.values())


def frames_of(read, *args):
    """The Python functions that `read` calls."""
    seen = []
    sys.setprofile(lambda frame, event, _: event == "call" and seen.append(frame.f_code.co_name))
    try:
        read(*args)
    finally:
        sys.setprofile(None)
    return [name for name in seen if name != "<lambda>"]


def described(value):
    if not isinstance(value, DeviceMesh):
        return type(value), value
    by_address = ("_root_mesh", "_rank_map")
    return type(value), [(name, id(item) if name in by_address else repr(item)) for name, item in vars(value).items()]


def result_of(read, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = described(read(*args))
        except Exception as error:
            result = type(error), str(error)
    return result, [str(warning.message) for warning in caught]


def assert_as_stock(calls):
    """Each call is a function and its arguments. Ours runs thrice, since the first asks torch."""
    ours = [[result_of(*call) for _ in range(3)] for call in calls]
    with on_stock():
        assert ours == [[result_of(*call)] * 3 for call in calls]


def assert_mesh_reads_as_stock(mesh):
    assert_as_stock([(read, mesh) for read in MESH_READS.values()])


@contextlib.contextmanager
def noticed(mesh):
    """Assert that the block changes the result of some read that was known, and as it does on stock."""
    assert_mesh_reads_as_stock(mesh)
    before = [result_of(read, mesh) for read in MESH_READS.values()]
    yield
    assert [result_of(read, mesh) for read in MESH_READS.values()] != before
    assert_mesh_reads_as_stock(mesh)


def test_placements_give_what_they_do_on_stock():
    ours = [Shard(0), Shard(0), Shard(-1), Replicate(), Replicate(), Partial(), Partial("sum"), Partial("max")]
    placements = [*ours, _StridedShard(0, split_factor=2), _NormPartial(2), OwnShard(0)]
    arguments = [None, 0, -1, True, 0.0, 2**70, "sum", "max", ()]
    pairs = list(itertools.product(placements, placements + arguments))
    calls = [(compare, *pair) for compare in (operator.eq, operator.ne, Shard.__eq__) for pair in pairs]
    calls += itertools.product([hash, *map(operator.attrgetter, ("dim", "reduce_op"))], placements)
    kinds = (Placement, Shard, Replicate, Partial, _StridedShard, OwnShard, DeviceMesh)
    calls += [(isinstance, value, kind) for value in placements + arguments for kind in kinds]
    for name, placement in itertools.product(("is_shard", "is_replicate", "is_partial"), placements):
        calls += [(operator.methodcaller(name), placement), (operator.methodcaller(name, 0, 0), placement)]
        calls += [(operator.methodcaller(name, argument), placement) for argument in arguments]
        calls += [(operator.methodcaller(name, **{word: None}), placement) for word in ("dim", "reduce_op", "")]
    calls += [(Shard.is_shard, Replicate()), (Shard.is_shard,), (Shard.dim.fget, Shard(0), None)]
    assert_as_stock(calls)


@pytest.mark.parametrize(
    "read",
    [
        lambda shard, replicate, partial: shard == replicate,
        lambda shard, replicate, partial: (replicate,) != (Replicate(),),
        lambda shard, replicate, partial: partial == Partial(),
        lambda shard, replicate, partial: shard.dim,
        lambda shard, replicate, partial: hash(partial),
        lambda shard, replicate, partial: shard.is_shard(dim=0),
        lambda shard, replicate, partial: replicate.is_shard(),
        lambda shard, replicate, partial: replicate.is_replicate(),
        lambda shard, replicate, partial: partial.is_partial(),
        lambda shard, replicate, partial: isinstance(replicate, Shard) if RELEASE >= (2, 12) else shard.dim,
    ],
)
def test_placements_are_read_without_torch_until_we_are_off(read):
    placements = Shard(0), Replicate(), Partial()
    for _ in range(100):  # Python specialises a call that it has seen often
        before = answered()
        read(*placements)
        assert answered() > before
    with on_stock():
        before = answered()
        read(*placements)
        assert answered() == before


def test_a_placement_without_a_value_is_left_to_torch():
    before = answered()
    with contextlib.suppress(TypeError):
        Shard.__eq__(Shard(0), Shard.__new__(Shard))
    assert answered() == before


def test_a_patch_of_a_placement_is_seen(monkeypatch):
    monkeypatch.setattr(Shard, "__eq__", lambda self, other: True)
    monkeypatch.setattr(Replicate, "is_shard", lambda self: "patched", raising=False)
    assert Replicate() == Shard(0) and Replicate().is_shard() == "patched"


def test_meshes_give_what_they_do_on_stock(box, cube, square, line):
    box["pp", "dp"]._flatten("flat")
    unnamed, without_us = init_device_mesh("cpu", (8,)), DeviceMesh("cpu", [[0, 1]], mesh_dim_names=("dp", "tp"))
    dims = [None, 0, 1, 2, 3, -1, True, 1.0, 2**70, slice(1), "tp", "dp", "flat", "other", ["tp"]]
    selections = [*dims, (), ("tp",), ("dp", "tp"), ("tp", "dp"), ("pp", "pp"), ("flat", "tp"), NAMES, ("tp", 0)]
    calls = []
    for mesh in (box, box["dp", "tp"], cube, square, line, unnamed, without_us):
        calls += [(read, mesh) for read in MESH_READS.values()]
        calls += [(operator.getitem, mesh, selection) for selection in selections]
        for name in ("size", "get_group", "get_local_rank", "get_rank"):
            calls += [(operator.methodcaller(name, dim), mesh) for dim in dims]
            calls += [(operator.methodcaller(name, dim=0), mesh), (operator.methodcaller(name, 0, mesh_dim=0), mesh)]
    assert_as_stock([*calls, (DeviceMesh.size, None), (DeviceMesh.size,), (DeviceMesh.shape.fget, line, None)])


@pytest.mark.parametrize("name", MESH_READS)
def test_a_mesh_is_read_without_python_until_we_are_off(box, name):
    if sys.version_info >= (3, 14) and "submesh" not in name:
        pytest.skip("has no shortcut on this Python")
    read = MESH_READS[name]
    with on_stock():
        for _ in range(100):  # Python specialises a call that it has seen often
            read(box)
    read(box)
    before = answered()
    for _ in range(100):
        read(box)
    assert answered() == before + 100 and frames_of(read, box) == []
    with on_stock():
        assert frames_of(read, box)


def test_each_submesh_is_a_new_one(box):
    _, first, second = box["dp", "tp"], box["dp", "tp"], box["dp", "tp"]
    mutable = [name for name, value in vars(first).items() if isinstance(value, list | dict)]
    assert first is not second and first == second and hash(first) == hash(second)
    assert mutable and not any(vars(first)[name] is vars(second)[name] for name in mutable)
    assert_mesh_reads_as_stock(first)


def test_copies_and_pickles_are_as_on_stock(box):
    def copies():
        held = box["dp", "tp"], Shard(1), Partial("max")
        meshes = [copy.copy(held[0]), copy.deepcopy(held[0]), pickle.loads(pickle.dumps(held))[0]]
        return [(repr(vars(mesh)), mesh.shape, mesh["tp"].get_group()) for mesh in meshes], pickle.dumps(held[1:])

    assert copies()  # or both sides might raise
    assert_as_stock([(copies,)])


@pytest.mark.parametrize("field", ["_layout", "_mesh_dim_names", "_dim_group_names", "_device_type", "_root_mesh"])
def test_a_replaced_field_is_noticed(box, cube, field):
    odd = {"_mesh_dim_names": NAMES[::-1], "_device_type": "meta", "_root_mesh": cube}
    with noticed(box):
        setattr(box, field, odd.get(field, getattr(cube, field)))


def test_changes_in_place_are_noticed(box):
    with noticed(box):
        box._dim_group_names.reverse()
    with noticed(box):
        box._rank_map.numpy()[:] = range(7, -1, -1)
    with noticed(box):
        box._flatten_mapping["tp"] = box["dp"]
    with noticed(box):
        del box._dim_group_names


def test_a_destroyed_group_is_noticed(box):
    with noticed(box):
        dist.destroy_process_group(box.get_group("dp"))
    with noticed(box):
        dist.destroy_process_group(box.get_group("tp"))


@on_ranks()
def test_a_new_world_is_noticed():
    dtensor_dispatch.enable(strict=True)
    dist.init_process_group("fake", rank=3, world_size=8, store=FakeStore())
    mesh = init_device_mesh("cpu", (1, 4, 2), mesh_dim_names=NAMES)
    with noticed(mesh):
        dist.destroy_process_group()
    with noticed(mesh):
        dist.init_process_group("fake", rank=4, world_size=8, store=FakeStore())
        init_device_mesh("cpu", (1, 4, 2), mesh_dim_names=NAMES)  # its groups get the old names
    dist.destroy_process_group()


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (lambda mesh: DeviceMesh, "size", lambda *_, **__: 7),
        (lambda mesh: DeviceMesh, "get_group", lambda *_: dist.group.WORLD),
        (lambda mesh: DeviceMesh, "_create_sub_mesh", lambda *_: 7),
        (lambda mesh: DeviceMesh.get_rank, "__code__", (lambda _: 7).__code__),
        (lambda mesh: mesh, "get_group", lambda *_: dist.group.WORLD),
        (lambda mesh: type(mesh._layout), "top_level_sizes", (1, 4, 2, 1)),
        (lambda mesh: device_mesh, "get_rank", lambda *_: 6),
        (lambda mesh: device_mesh, "_resolve_process_group", lambda _: dist.group.WORLD),
        (lambda mesh: dist.distributed_c10d, "get_group_rank", lambda *_: 7),
    ],
)
def test_a_patch_of_a_mesh_is_noticed(box, monkeypatch, owner, name, value):
    with noticed(box):
        monkeypatch.setattr(owner(box), name, value)


def test_a_subclass_is_left_to_torch(box):
    class OwnMesh(DeviceMesh):
        def get_group(self, mesh_dim=None):
            return dist.group.WORLD

    with noticed(box):
        box.__class__ = OwnMesh


def test_groups_come_from_the_mesh_while_torch_compiles(box):
    with contextlib.ExitStack() as stack, noticed(box):
        box._pg_registry.clear()
        if RELEASE >= (2, 16):
            stack.enter_context(torch.compiler._compile_session_context())
        else:
            stack.enter_context(mock.patch.object(torch.compiler, "_is_compiling_flag", True))


@pytest.mark.parametrize("kind", [TorchDispatchMode, TorchFunctionMode])
def test_a_mode_sees_the_ops_of_a_submesh(box, kind):
    def record(self, func, types, args=(), kwargs=None):
        seen.append(str(func))
        return func(*args, **(kwargs or {}))

    def ops():
        seen.clear()
        with type("Recording", (kind,), {"__torch_dispatch__": record, "__torch_function__": record})():
            box["tp"]
        return seen.copy()

    seen = []
    box["tp"]
    assert ops()
    assert_as_stock([(ops,)])


def test_reads_keep_no_mesh_group_or_tensor(fake_world):
    mesh = init_device_mesh("cpu", (1, 4, 2), mesh_dim_names=NAMES)
    for read in [*MESH_READS.values()] * 2:
        read(mesh)
    groups = mesh.get_all_groups()
    references = [weakref.ref(held) for held in (mesh, mesh["dp"], mesh._rank_map, *groups)]
    while groups:
        dist.destroy_process_group(groups.pop())
    del mesh
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)


def test_what_is_known_of_meshes_is_bounded(fake_world):
    limit = dtensor_dispatch.stats().limit
    dtensor_dispatch.set_cache_limit(4)
    try:
        meshes = [init_device_mesh("cpu", (8,)) for _ in range(10)]
        assert {mesh.shape for mesh in meshes} == {(8,)}
        grids = [weakref.ref(mesh._layout) for mesh in meshes]
        del meshes
        gc.collect()
        assert sum(grid() is not None for grid in grids) <= 4
    finally:
        dtensor_dispatch.set_cache_limit(limit)


@pytest.mark.parametrize("graph_break", [False, True])
def test_dynamo_traces_the_same_and_switching_recompiles_nothing(square, graph_break):
    def hook(x, mesh):
        scale = mesh.size() + mesh.size(1) + mesh.ndim + mesh.shape[0] + mesh.get_local_rank("tp") + mesh.get_rank()
        if graph_break:
            torch._dynamo.graph_break()
        first, second = x.placements
        if first != Replicate() and first.is_shard(0) and not isinstance(second, Shard):
            scale += first.dim + mesh["tp"].size() + mesh.get_group("tp").size()
        return x.to_local() * scale

    def compile_in(*blocks):
        torch._dynamo.reset()
        counters.clear()
        backend = CompileCounter()
        compiled = torch.compile(hook, backend=backend)
        for block in blocks:
            with block():
                assert torch.equal(compiled(x, square), hook(x, square))
        return backend.frame_count, backend.op_count, dict(counters["frames"]), sum(counters["graph_break"].values())

    x = DTensor.from_local(GRID, square, [Shard(0), Replicate()])
    expected, on = compile_in(on_stock), contextlib.nullcontext
    assert expected[0] > 0
    assert compile_in(on, on, on_stock) == compile_in(on_stock, on, on) == expected
