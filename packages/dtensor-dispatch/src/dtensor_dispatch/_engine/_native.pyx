# The loop that replays plans. Start at ops/serve.pxi, which takes one op from kernel entry to result.
#
# Everything here holds the GIL unless it says `nogil`, and that is the only lock. A call into
# Python may let another thread empty any table, so a caller owns what it still needs afterwards.

cimport cython
from cpython.dict cimport PyDict_Next
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport Py_TYPE, PyObject, PyObject_TypeCheck, PyTypeObject
from cpython.pystate cimport PyThreadState, PyThreadState_Get
from cpython.ref cimport Py_INCREF, Py_XDECREF
from cpython.weakref cimport PyWeakref_NewRef
from cython.operator cimport dereference
from libc.stdint cimport INT64_MAX, int64_t, uint64_t
from libc.string cimport memcmp, memcpy, memset
from libcpp.algorithm cimport find, sort
from libcpp.unordered_set cimport unordered_set
from libcpp.utility cimport move, pair
from libcpp.vector cimport vector

cimport shim
from libtorch cimport (
    Digest, HashMap, Ints, IValue, Op, Partial, Shard, Stack, StridedShard, Tensor, Values, default_dtype, grad_mode,
    implicit_replication, inference_mode,
)
from shim cimport (
    FALLBACK, HIT, MISS, RESIZED, UNCOUNTED, WITH_MODE, Few, Key, Ref, Served, object_of, observed, slot, tensor_of,
)

# The build writes the first and the last. Each folder uses only those above it, but boundary/ does not use ops/.
include "reasons.pxi"

include "base/memory.pxi"
include "base/bindings.pxi"
include "base/keys.pxi"
include "base/tensors.pxi"
include "base/modes.pxi"
include "base/lines.pxi"
include "base/counters.pxi"
include "base/watches.pxi"
include "base/table.pxi"
include "base/caches.pxi"
include "base/specs.pxi"
include "base/outputs.pxi"
include "base/unwrapped.pxi"
include "base/programs.pxi"
include "base/shortcuts.pxi"

include "collectives/traffic.pxi"
include "collectives/async_tensors.pxi"
include "collectives/redistribute.pxi"
include "collectives/heard.pxi"

include "ops/signatures.pxi"
include "ops/calls.pxi"
include "ops/keys.pxi"
include "ops/arguments.pxi"
include "shapes/shape_classes.pxi"
include "ops/plans.pxi"
include "ops/corrections.pxi"
include "ops/draws.pxi"
include "ops/extensions.pxi"
include "ops/serve.pxi"
include "ops/lists.pxi"
include "ops/async_ops.pxi"

include "boundary/keys.pxi"
include "boundary/inputs.pxi"
include "boundary/plans.pxi"
include "boundary/nodes.pxi"
include "boundary/readers.pxi"
include "boundary/forward.pxi"
include "boundary/backward.pxi"

include "features.pxi"


def start(names, core, planner_module, features, corrections, tuple files_in_between):
    """Once for each process, and only after `misread_memory` has found nothing."""
    global planner, not_the_users
    planner, not_the_users = planner_module, files_in_between
    planner.verify.rehearsal.run_steps = run_steps
    bind_torch(names)
    bind_core(core)
    bind_corrections(corrections)
    bind_watches(features)
    shim.register_node_types()
    shim.serve_dtensors = serve_op
    shim.serve_async_tensors = serve_async_op
    shim.serve_wrapping = serve_wrapping
    shim.count_sent = count_sent
    shim.node_backward = backward
    shim.node_context = traced_context


def switch(bint on, bint verify):
    global verifying
    verifying = verify
    shim.switched_on = on
    shim.shorten_attribute_lookups(on)


def install_kernel(str name, str overload):
    shim.install_kernel(name.encode(), overload.encode())


def install_collective_kernels(op):
    shim.install_collective_kernels(handle_of(op)[0], op is torch_names.wrap_async)


def install_counting_kernels(op, str kind):
    shim.install_counting_kernels(handle_of(op)[0], kind)


def remove_kernel(str name, str overload):
    """Does nothing while the op is still defined."""
    shim.remove_kernel(name.encode(), overload.encode())


def set_dict_class(table, type kind):
    shim.set_dict_class(table, <PyTypeObject*>kind)


def watch_for_termination():
    """Whether SIGTERM now wakes `wait_for_termination`, in place of ending the process."""
    return shim.watch_for_termination()


def wait_for_termination(int seconds_left):
    with nogil:
        shim.wait_for_termination(seconds_left)
