# `mesh["tp"]`. torch builds a new mesh each time, with a dozen tensor ops. We too give a new mesh each time, but
# fill it from the first one that torch built. Removable once torch slices a mesh without tensors.

cdef str RANK_MAP = "_rank_map", DEVICE_TYPE = "_device_type", THREAD = "_thread_id"
cdef str KEEPS_RANK_ORDER = "_preserve_rank_order"  # from 2.15
# The fields of a new submesh that are immutable, and those that start as empty dicts.
cdef tuple SUBMESH_VALUES = (
    GRID, DIM_NAMES, DEVICE_TYPE, THREAD, KEEPS_RANK_ORDER, "_flatten_rank_map", "_rank", "_coordinate_on_dim", "_hash"
)
cdef tuple SUBMESH_TABLES = (FLATTENED_MESHES, "_pg_registry")


@cython.final
cdef class SubmeshPlan:
    cdef tuple circumstances  # see `circumstances_of`
    cdef dict fields  # in torch's order, with None for each that is mutable or could keep a mesh alive
    cdef list positions  # of its dimensions, among the parent's
    cdef Py_ssize_t parent_ndim

    cdef object build(self, parent):
        """None if the parent has no group for some dimension."""
        root, group_names = root_of(parent), getattr(parent, GROUP_NAMES, None)
        if root is None or type(group_names) is not list or len(group_names) != self.parent_ndim:
            return None
        cdef dict fields = self.fields.copy()
        fields[ROOT_MESH], fields[RANK_MAP] = root, getattr(root, RANK_MAP)
        fields[GROUP_NAMES] = [group_names[position] for position in self.positions]
        for name in SUBMESH_TABLES:
            fields[name] = {}
        submesh = shim.PyType_GenericAlloc(<PyTypeObject*>TorchMesh, 0)
        shim.PyObject_GenericSetAttr(submesh, "__dict__", fields)
        return submesh


cdef tuple circumstances_of(mesh):
    """All that a submesh's values depend on, besides the parent's grid and names. None if any of it is odd."""
    root, default = root_of(mesh), default_group()
    if root is None or default is None:
        return None
    rank_map, device_type = getattr(root, RANK_MAP, None), getattr(mesh, DEVICE_TYPE, None)
    keeps_order = getattr(root, KEEPS_RANK_ORDER, False)
    if not is_plain(<PyObject*>rank_map) or type(device_type) is not str or type(keeps_order) is not bool:
        return None
    cdef const Tensor* ranks = &tensor_of(<PyObject*>rank_map)
    if not (ranks.is_cpu() and ranks.dim() == 1 and ranks.is_contiguous() and has_all_its_data(ranks[0])):
        return None
    # By value, since the tensor may share its memory with the one that the user made the mesh from.
    data = (<const char*>ranks.const_data_ptr())[:ranks.numel() * ranks.itemsize()]
    dtype = <int64_t>ranks.scalar_type()
    return data, dtype, device_type, keeps_order, PyWeakref_NewRef(default, None), default.rank()


cdef SubmeshPlan plan_submesh(parent, tuple parent_names, tuple names, tuple circumstances, submesh):
    """None unless the plan would build just what torch has."""
    # Another name is that of a flattened mesh, for which torch warns.
    if type(submesh) is not TorchMesh or parent_names is None or not set(names) <= set(parent_names):
        return None
    cdef dict stock = vars(submesh)
    if stock.get(THREAD) is not None:
        return None
    cdef SubmeshPlan plan = SubmeshPlan.__new__(SubmeshPlan)
    plan.circumstances = circumstances
    plan.fields = {name: value if name in SUBMESH_VALUES else None for name, value in stock.items()}
    plan.positions, plan.parent_ndim = [parent_names.index(name) for name in names], len(parent_names)
    built = plan.build(parent)
    if built is None or vars(built).keys() != stock.keys():
        return None
    for name, value in vars(built).items():
        if value is not stock[name] and not (type(value) in (list, dict) and value == stock[name]):
            return None
    return plan


cdef tuple as_dim_names(selection):
    if type(selection) is str:
        return (selection,)
    if type(selection) is not tuple:
        return None
    for name in <tuple>selection:
        if type(name) is not str:
            return None
    return <tuple>selection


cdef object answer_submesh(Shortcut shortcut, mesh, selection, ReadCall& call):
    cdef tuple names = as_dim_names(selection)
    if not names or type(mesh) is not TorchMesh:
        return call.on_stock()
    if names == getattr(mesh, DIM_NAMES, None):
        return mesh
    cdef KnownGrid known = None if is_traced() or shim.has_torch_function_mode() else known_grid_of(shortcut, mesh)
    cdef tuple circumstances = None if known is None else circumstances_of(mesh)
    if circumstances is None:
        return call.on_stock()
    cdef SubmeshPlan plan = known.submeshes.get(names)
    submesh = plan.build(mesh) if plan is not None and plan.circumstances == circumstances else None
    if submesh is None:
        submesh = call.on_stock()
        plan = plan_submesh(mesh, known.names, names, circumstances, submesh)
        if plan is not None:
            remember(known.submeshes, names, plan)
            return plan.build(mesh) or submesh  # torch's own has been slowed by our look at its `__dict__`
    return submesh
