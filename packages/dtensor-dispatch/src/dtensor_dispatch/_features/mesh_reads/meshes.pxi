# A mesh's sizes. They follow from its grid (torch's `_MeshLayout`) and the names of its dimensions, which are both
# immutable. So torch's answers are kept under the addresses of those two, and a mesh that was changed looks like
# another. Removable once the grid keeps its own sizes.

cdef enum:
    MOST_ANSWERS = 64  # of each kind, for one grid

cdef object TorchGrid
cdef str GRID = "_layout", DIM_NAMES = "_mesh_dim_names"


@cython.final
cdef class KnownGrid(CacheEntry):
    """Each dict is keyed by the argument of a read. Nothing here refers to a mesh or a group."""
    cdef object grid, names  # held so that their addresses are not reused
    cdef object shape
    cdef dict sizes
    cdef dict group_dims, rank_dims  # see groups.pxi
    cdef dict submeshes  # see submeshes.pxi

    def __cinit__(self, grid, names):
        self.grid, self.names = grid, names
        self.sizes, self.group_dims, self.rank_dims, self.submeshes = {}, {}, {}, {}


def bind_meshes(grids, c10d):
    global TorchPlacement, TorchGrid, TorchWorld, resolve_group, c10d_globals, compiler_globals, COMPILING
    TorchGrid, TorchWorld, resolve_group = grids._MeshLayout, c10d._World, c10d._resolve_process_group
    TorchPlacement, c10d_globals = torch_names.Placement, vars(c10d)
    compiler_globals = vars(torch_names.torch.compiler)
    COMPILING = "_SESSIONS_ACTIVE" if torch_names.RELEASE >= (2, 16) else "_is_compiling_flag"


def read_shortcut(function, owner, str name, str parameter, Watch watch not None, tuple mirrored_methods):
    """For the method of this name."""
    cdef size_t answer = {
        "size": <size_t>answer_size, "shape": <size_t>answer_shape, "__getitem__": <size_t>answer_submesh,
        "get_group": <size_t>answer_group, "get_local_rank": <size_t>answer_local_rank, "get_rank": <size_t>answer_rank,
        "__eq__": <size_t>answer_equal, "dim": <size_t>answer_dim, "reduce_op": <size_t>answer_reduce_op,
        "is_shard": <size_t>answer_is_shard, "is_replicate": <size_t>answer_is_replicate,
        "is_partial": <size_t>answer_is_partial, "__instancecheck__": <size_t>answer_isinstance,
    }[name]
    cdef Shortcut shortcut = new_shortcut(<Answer>answer, function, watch)
    shortcut.owner, shortcut.parameter, shortcut.mirrored_methods = owner, parameter, mirrored_methods
    return shortcut


cdef inline bint is_stock_mesh(Shortcut shortcut, mesh) except -1:
    """Whether torch's function would run nothing but torch's own code for this mesh."""
    if type(mesh) is not TorchMesh or shortcut.watch.objects():
        return False
    for name in shortcut.mirrored_methods:
        if hides_method(mesh, name):
            return False
    return True


cdef KnownGrid known_grid_of(Shortcut shortcut, mesh):
    """None if the read must go to stock."""
    cdef Key key
    if not is_stock_mesh(shortcut, mesh):
        return None
    grid, names = getattr(mesh, GRID, None), getattr(mesh, DIM_NAMES, False)
    if type(grid) is not TorchGrid or (names is not None and type(names) is not tuple):
        return None
    write_pair(key, <int64_t><PyObject*>grid, <int64_t><PyObject*>names)
    cdef KnownGrid known = <KnownGrid>known_grids.get(key)
    if known is None:
        known = KnownGrid(grid, names)
        known_grids.put(key, known)
    return known


cdef inline bint is_mesh_dim(dim) noexcept:
    """Other types may equal one of these, as `True` and `1.0` do, and yet mean something else to torch."""
    return dim is None or type(dim) is int or type(dim) is str


cdef inline int remember(dict answers, argument, answer) except -1:
    if len(answers) < MOST_ANSWERS:
        answers[argument] = answer
    return 0


cdef object answer_size(Shortcut shortcut, mesh, dim, ReadCall& call):
    cdef KnownGrid known = known_grid_of(shortcut, mesh) if is_mesh_dim(dim) else None
    if known is None:
        return call.on_stock()
    size = known.sizes.get(dim)
    if size is None:
        size = call.on_stock()
        remember(known.sizes, dim, size)
    return size


cdef object answer_shape(Shortcut shortcut, mesh, _, ReadCall& call):
    cdef KnownGrid known = known_grid_of(shortcut, mesh)
    if known is None:
        return call.on_stock()
    if known.shape is None:
        known.shape = call.on_stock()
    return known.shape
