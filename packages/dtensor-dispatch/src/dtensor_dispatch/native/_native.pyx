# The loop that replays plans. Start at ops/serve.pxi, which takes one op from kernel entry to result.
#
# Everything here holds the GIL unless it says `nogil`, and that is the only lock. A call into
# Python may let another thread empty any table, so a caller owns what it still needs afterwards.

cimport cython
from cpython.dict cimport PyDict_Next, PyDict_Size
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.object cimport Py_TYPE, PyObject, PyObject_Call, PyObject_TypeCheck, PyTypeObject, ternaryfunc
from cpython.pystate cimport PyThreadState, PyThreadState_Get
from cpython.ref cimport Py_INCREF, Py_XDECREF
from cpython.weakref cimport PyWeakref_NewRef
from cython.operator cimport dereference
from libc.stdint cimport INT64_MAX, int64_t, uint64_t
from libc.string cimport memcmp, memcpy, memset
from libcpp.algorithm cimport find, sort
from libcpp.utility cimport move, pair
from libcpp.vector cimport vector

cimport fusing
cimport shim
from libtorch cimport (
    Digest, HashMap, Ints, IValue, Op, Partial, Shard, Stack, StridedShard, Tensor, Values, default_dtype, grad_mode,
    implicit_replication, inference_mode,
)
from shim cimport (
    FALLBACK, HIT, MISS, RESIZED, UNCOUNTED, WITH_MODE, Few, Key, Ref, Served, object_of, observed, slot, tensor_of,
)

# Each folder uses only those above it, but boundary/ does not use ops/, and reads/ uses only base/.
include "base/memory.pxi"
include "base/bindings.pxi"
include "base/keys.pxi"
include "base/tensors.pxi"
include "base/modes.pxi"
include "base/lines.pxi"
include "base/counters.pxi"
include "base/patched.pxi"
include "base/table.pxi"
include "base/caches.pxi"
include "base/specs.pxi"
include "base/outputs.pxi"
include "base/unwrapped.pxi"
include "base/module_classes.pxi"

include "collectives/async_tensors.pxi"
include "collectives/redistribute.pxi"
include "collectives/scripts.pxi"

include "ops/signatures.pxi"
include "ops/calls.pxi"
include "ops/keys.pxi"
include "ops/arguments.pxi"
include "ops/shape_classes.pxi"
include "ops/plans.pxi"
include "ops/corrections.pxi"
include "ops/tapes.pxi"
include "ops/recordings.pxi"
include "ops/serve.pxi"
include "ops/lists.pxi"
include "ops/handlers.pxi"
include "ops/async_ops.pxi"

include "boundary/keys.pxi"
include "boundary/inputs.pxi"
include "boundary/scripts.pxi"
include "boundary/plans.pxi"
include "boundary/forward.pxi"
include "boundary/backward.pxi"

include "composite/plans.pxi"
include "composite/histories.pxi"
include "composite/forward.pxi"
include "composite/backward.pxi"

include "reads/shortcuts.pxi"
include "reads/placements.pxi"
include "reads/meshes.pxi"
include "reads/groups.pxi"
include "reads/submeshes.pxi"
include "reads/answers.pxi"

include "layers/hooks.pxi"
include "layers/styles.pxi"
include "layers/calls.pxi"
include "layers/local_map.pxi"
include "layers/leaves.pxi"


@cython.final
cdef class Loop:
    """Python's handle on this module, whose state is the process's. _native.pyi describes it."""
    cdef readonly dict boundary
    cdef readonly object StaticFromLocal

    def __cinit__(self, torch_names, core, planner, layers, dict bypassed, is_patch, corrections):
        bind_torch(torch_names)
        bind_version_differences(torch_names)
        bind_dynamo(torch_names)
        bind_core(core)
        bind_planner(planner)
        bind_corrections(corrections)
        bind_reads(torch_names)
        watch_for_patches(bypassed, is_patch)
        shim.register_node_types()
        shim.serve_dtensors = serve_op
        shim.serve_async_tensors = serve_async_op
        shim.serve_wrapping = serve_wrapping
        shim.node_backward = backward
        shim.node_context = stock_context
        fusing.register_composite_node_type()
        fusing.serve_composite = serve_composite
        fusing.composite_backward = composite_backward
        fusing.composite_context = composite_context
        bind_modules(layers, Composite(torch_names.torch.ops.aten.linear.default))
        self.boundary = {
            "from_local": from_local, "to_local": to_local, "redistribute": redistribute, "full_tensor": full_tensor
        }
        self.StaticFromLocal = StaticFromLocal

    def install_kernel(self, str name, str overload):
        shim.install_kernel(name.encode(), overload.encode())

    def install_composite_kernel(self, op):
        cdef Composite composite = Composite(op)
        fusing.install_composite_kernel(composite.op[0], composite)

    def install_collective_kernels(self, op):
        shim.install_collective_kernels(handle_of(op)[0], op is torch_names.wrap_async)

    def take_over_calls(self, module_class, bint on):
        if not issubclass(module_class, TorchModule):
            raise TypeError(f"{module_class} is not a class of modules")
        take_over_calls(module_class, on)

    def remove_kernel(self, str name, str overload):
        shim.remove_kernel(name.encode(), overload.encode())

    def switch(self, bint on, bint verify):
        global verifying
        verifying = verify
        shim.switched_on = on
        shim.shorten_attribute_lookups(on)
        shim.shorten_freeing(on)

    def pass_over_files(self, tuple beginnings):
        global not_the_users
        not_the_users = beginnings

    def watch_for_termination(self):
        return shim.watch_for_termination()

    def wait_for_termination(self, int seconds_left):
        with nogil:
            shim.wait_for_termination(seconds_left)

    def shortcut(self, read, is_patch):
        return new_shortcut(answer_for(read.name), read, is_patch)

    def local_map_shortcut(self, function, tuple parameters):
        if len(parameters) not in (6, 7):
            raise ValueError(f"expected the parameters of torch's local_map, got {parameters}")
        return new_function_shortcut(answer_local_map, function, parameters)

    def leaf(self, ours, stock, list behind, is_patch, bint leaves_out_ops):
        return Leaf(ours, stock, behind, is_patch, leaves_out_ops)

    def set_dict_class(self, table, type kind):
        shim.set_dict_class(table, <PyTypeObject*>kind)

    def clear(self):
        clear_caches()

    def set_limit(self, Py_ssize_t limit):
        limit_caches(limit)

    def before_collection(self, str phase, dict info):
        # Native, because in Python code a signal's handler could run, and its exception would be lost.
        if info["generation"] == 2 and phase == "start":
            release_specs()

    @property
    def plan_count(self):
        return plans.size()

    @property
    def spec_count(self):
        return known_specs.size()

    @property
    def evictions(self):
        return plans.evictions

    @property
    def list_elements(self):
        return list_elements

    @property
    def leaf_calls(self):
        return leaf_calls

    def all_counters(self):
        return list(counters_by_name.values())

    def reset_counters(self):
        global list_elements, leaf_calls
        plans.evictions = list_elements = leaf_calls = 0
        for counters in self.all_counters():
            (<Counters>counters).reset()

    def counting_as_fallback(self, str name, str reason, function):
        return counted_as_fallback(name, reason, function)
