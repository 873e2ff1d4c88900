# A mesh's process groups, and this process's rank in them. Groups come and go, so each is looked up afresh in
# torch's own tables. All that is kept is which dimension an argument means, once torch's answer has confirmed it.
# Removable once a mesh holds its groups and ranks.

cdef object TorchWorld, resolve_group
cdef dict c10d_globals, compiler_globals
cdef str COMPILING  # of `compiler_globals`
cdef str GROUP_NAMES = "_dim_group_names", DEFAULT_GROUP = "_default_pg"  # of a mesh, and of a `TorchWorld`
cdef str WORLD = "_world", RANKS_BY_GROUP = "_pg_group_ranks"  # of `c10d_globals`


cdef inline bint is_traced() except -1:
    """A tracer gets its groups from elsewhere, and may want to record the read."""
    return observed() or compiler_globals.get(COMPILING, True)


cdef object default_group():
    """None if there is none, or if each thread has its own, as in torch's tests."""
    world = c10d_globals.get(WORLD)
    return getattr(world, DEFAULT_GROUP, None) if type(world) is TorchWorld else None


cdef object root_of(mesh):
    """None if it is not an ordinary mesh."""
    root = getattr(mesh, ROOT_MESH, False)
    return mesh if root is None else root if type(root) is TorchMesh else None


cdef object position_of(KnownGrid known, dim):
    """The position of the dimension that `dim` should mean, or None."""
    if type(dim) is not str:
        return dim or 0
    return known.names.index(dim) if known.names is not None and dim in known.names else None


cdef object group_at(mesh, dim, position):
    """None if torch must be asked. Raises what torch would if the group has been destroyed."""
    root, names = root_of(mesh), getattr(mesh, GROUP_NAMES, None)
    if position is None or root is None or type(names) is not list:
        return None
    flattened = getattr(root, FLATTENED_MESHES, None)
    if type(flattened) is not dict or dim in <dict>flattened or not 0 <= position < len(<list>names):
        return None
    return resolve_group((<list>names)[position])


cdef object rank_in(group):
    """None if torch must be asked."""
    default, ranks_by_group = default_group(), c10d_globals.get(RANKS_BY_GROUP)
    if group is None or default is None or type(ranks_by_group) is not dict:
        return None
    if group is default:
        return default.rank()
    ranks = (<dict>ranks_by_group).get(group)
    return (<dict>ranks).get(default.rank()) if type(ranks) is dict else None


cdef object answer_group(Shortcut shortcut, mesh, dim, ReadCall& call):
    cdef KnownGrid known = known_grid_of(shortcut, mesh) if is_mesh_dim(dim) and not is_traced() else None
    if known is None:
        return call.on_stock()
    group = group_at(mesh, dim, known.group_dims.get(dim))
    if group is None:
        group, position = call.on_stock(), position_of(known, dim)
        if group_at(mesh, dim, position) is group:
            remember(known.group_dims, dim, position)
    return group


cdef object answer_local_rank(Shortcut shortcut, mesh, dim, ReadCall& call):
    cdef KnownGrid known = known_grid_of(shortcut, mesh) if is_mesh_dim(dim) and not is_traced() else None
    if known is None:
        return call.on_stock()
    rank = rank_in(group_at(mesh, dim, known.rank_dims.get(dim)))
    if rank is None:
        rank, position = call.on_stock(), position_of(known, dim)
        if rank_in(group_at(mesh, dim, position)) == rank:
            remember(known.rank_dims, dim, position)
    return rank


cdef bint rank_is_confirmed = False


cdef object answer_rank(Shortcut shortcut, mesh, _, ReadCall& call):
    global rank_is_confirmed
    default = default_group() if is_stock_mesh(shortcut, mesh) else None
    if default is None:
        return call.on_stock()
    if rank_is_confirmed:
        return default.rank()
    rank = call.on_stock()
    rank_is_confirmed = default.rank() == rank
    return rank
