# The loop that replays plans. Start at ops.pxi, which takes one op from kernel entry to result.
#
# Everything here holds the GIL unless it says `nogil`, and that is the only lock. A call into
# Python may let another thread empty any table, so a caller owns what it still needs afterwards.

cimport cython
from cpython.dict cimport PyDict_Next
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport Py_TYPE, PyObject, PyObject_TypeCheck, PyTypeObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from cpython.weakref cimport PyWeakref_NewRef
from cython.operator cimport dereference
from libc.stdint cimport int64_t
from libc.string cimport memcmp, memcpy, memset
from libcpp.algorithm cimport sort
from libcpp.utility cimport move, pair
from libcpp.vector cimport vector

cimport shim
from libtorch cimport (
    Digest, HashMap, Ints, IValue, Op, Partial, Shard, Stack, StridedShard, Tensor, Values, default_dtype, grad_mode,
    implicit_replication, inference_mode,
)
from shim cimport (
    ASKED, CACHED, DECLINED, RESIZED, UNCOUNTED, WITH_MODE, Few, Key, Ref, Served, object_of, observed, slot, tensor_of,
)

include "hooks.pxi"
include "memory.pxi"
include "tally.pxi"
include "patched.pxi"
include "table.pxi"
include "specs.pxi"
include "sites.pxi"
include "pending.pxi"
include "moves.pxi"
include "keys.pxi"
include "shape_classes.pxi"
include "plans.pxi"
include "ops.pxi"
include "crossings.pxi"
include "boundary.pxi"


def install(torch_names, planner):
    """Call only after `misread_memory` has found nothing."""
    bind(torch_names, planner)
    watch_for_patches()
    shim.register_node_types()
    shim.serve_dtensors = serve_op
    shim.serve_pending = serve_op_on_pending
    shim.node_backward = backward
    shim.node_context = stock_context


def install_kernel(str name, str overload):
    shim.install_kernel(name.encode(), overload.encode())


def remove_kernel(str name, str overload):
    shim.remove_kernel(name.encode(), overload.encode())


def switch(bint on, bint verify):
    global verifying
    verifying = verify
    shim.switched_on = on
    shim.shorten_attribute_lookups(on)


def set_dict_class(table, type kind):
    shim.set_dict_class(table, <PyTypeObject*>kind)


def clear():
    global epoch
    epoch += 1
    plans.clear()
    sightings.clear()
    release_specs()


def set_limit(Py_ssize_t limit):
    plans.set_limit(limit)
    sightings.set_limit(limit)


def occupancy():
    return plans.size(), sightings.size(), plans.evictions


def tallies():
    return list(tally_by_name.values())


def reset_tallies():
    plans.evictions = 0
    for tally in tallies():
        (<Tally>tally).reset()
