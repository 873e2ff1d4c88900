# Every cache that native code owns. Each has the same bound, and drops what has gone unused for longest.

cdef Table plans = Table()  # the first word of a key says which kind of plan it finds
cdef Table known_specs = Table()  # see specs.pxi
cdef Table templates = Table()  # by shape class; see shapes/
cdef Table known_grids = Table()  # see _features/mesh_reads/meshes.pxi

# A DTensorSpec holds its mesh, which a plan must not. So plans refer to them weakly, and this list
# keeps them between calls. Every full garbage collection empties it.
cdef list kept_specs = []

# How often the caches have been cleared. Each op's kernel keeps its Signature, which is stale once this moves on.
cdef int64_t epoch = 0


def clear():
    global epoch
    epoch += 1
    plans.clear()
    known_specs.clear()
    templates.clear()
    known_grids.clear()
    release_specs()


def set_limit(Py_ssize_t limit):
    plans.set_limit(limit)
    known_specs.set_limit(limit)
    known_grids.set_limit(limit)
    templates.set_limit(limit)


def cache_sizes():
    """The plans, the specs, and the plans that were evicted."""
    return plans.size(), known_specs.size(), plans.evictions


def before_collection(str phase, dict info):
    """For `gc.callbacks`. In Python code a signal's handler could run, and its exception would be lost."""
    if info["generation"] == 2 and phase == "start":
        release_specs()


cdef int release_specs() except -1:
    global kept_specs
    kept_specs = []
    return 0
