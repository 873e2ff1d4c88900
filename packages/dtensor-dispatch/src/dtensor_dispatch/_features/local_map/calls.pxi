# One call of a function under `local_map`, whose arguments are tensors and plain values with nothing around them.

cdef extern from "Python.h":
    PyObject** PySequence_Fast_ITEMS(object)


cdef Counters local_map_counters = counters_for("local_map")


def local_map_shortcut(function, tuple parameters, Watch watch not None):
    if len(parameters) not in (6, 7):
        raise ValueError(f"expected the parameters of torch's local_map, got {parameters}")
    cdef Shortcut shortcut = new_shortcut(answer_local_map, function, watch)
    shortcut.parameters = parameters
    return shortcut


cdef object answer_local_map(Shortcut shortcut, no_subject, no_argument, ReadCall& call):
    cdef Py_ssize_t i, count = PyVectorcall_NARGS(call.flagged_count), bound = len(shortcut.parameters)
    if count < bound:
        return call.on_stock()
    function, mesh = <object>call.arguments[0], <object>call.arguments[4]
    placements, grad_placements = <object>call.arguments[2], <object>call.arguments[3]
    cdef list args = [<object>call.arguments[i] for i in range(bound, count)]
    cdef dict kwargs = {}
    for i in range(len(<tuple>call.keywords) if call.keywords else 0):
        kwargs[(<tuple>call.keywords)[i]] = <object>call.arguments[count + i]

    cdef bint may_redistribute = <object>call.arguments[5] is True
    first, reason = None, reason_against_observers()
    if reason is None and shortcut.watch.objects():
        reason = PATCHED
    if reason is None and bound > 6 and <object>call.arguments[6] is not False:
        reason = SPMD_TYPES
    if reason is None and not (kwargs and kwargs.keys() & shortcut.parameters):
        first = first_dtensor_if_usual(args, placements, grad_placements, may_redistribute)
    if first is not None and not are_cut_evenly(args, placements):
        first, reason = None, UNEVEN_ARGUMENTS
    if first is None:
        local_map_counters.take_apart(reason or NESTED_ARGUMENTS)
        return call.on_stock()

    if mesh is None:
        mesh = (<object>slot(<PyObject*>first, SPEC_SLOT)).mesh
    unwrap_mapped(args, placements, grad_placements, may_redistribute)
    result = function(*args, **kwargs) if kwargs else function(*args)
    return wrap_mapped(result, <object>call.arguments[1], mesh, shortcut, call)


cdef inline bint is_sequence(value) noexcept:
    return type(value) is tuple or type(value) is list


cdef object first_dtensor_if_usual(list args, placements, grad_placements, bint may_redistribute):
    """None if there is none, or if torch would take an argument apart or reject it."""
    cdef Py_ssize_t i
    for given in (placements, grad_placements):
        if given is not None and not (is_sequence(given) and len(given) == len(args)):
            return None
    first = None
    for i, value in enumerate(args):
        if Py_TYPE(value) == shim.dtensor_type:
            if grad_placements is not None and not is_sequence(grad_placements[i]):
                return None
            if placements is not None and not (
                is_sequence(placements[i])
                and (may_redistribute or not differ(placements_of(value), tuple(placements[i])))
            ):
                return None
            first = value if first is None else first
        elif not is_ordinary(<PyObject*>value):
            is_leaf = value is None or type(value) in (bool, int, float, str)
            if not is_leaf or (placements is not None and placements[i] is not None):
                return None
    return first


@cython.final
cdef class EvenCut(CacheEntry):
    cdef object spec  # held so that its address is not reused


cdef bint are_cut_evenly(list args, placements) except -1:
    """As the function will get them. If not, _corrections/mapped_results.py must see the call."""
    cdef Py_ssize_t i
    cdef Ref spec, mesh
    cdef Key key
    cdef EvenCut known
    for i, value in enumerate(args):
        if Py_TYPE(value) != shim.dtensor_type:
            continue
        if identify(<PyObject*>value, &spec, &mesh) is not None:
            return False
        cuts = None if placements is None else placements[i]
        key.resize(0)
        write_pair(key, EVEN_CUT_KEY, <int64_t>spec.get())
        if not write_placements(key, cuts):
            return False
        if plans.get(key) is None:
            if call_python(for_corrections.uneven_along, (value, cuts or placements_of(value))):
                return False
            known = EvenCut.__new__(EvenCut)
            known.spec = <object>spec.get()
            plans.put(key, known)
    return True


cdef int unwrap_mapped(list args, placements, grad_placements, bint may_redistribute) except -1:
    cdef shim.OneCall one_call
    cdef Py_ssize_t i
    one_call.enter()
    local_map_counters.count(HIT)
    for i, value in enumerate(args):
        if Py_TYPE(value) != shim.dtensor_type:
            continue
        if may_redistribute and placements is not None:
            wanted = tuple(placements[i])
            if differ(placements_of(value), wanted):
                value = value.redistribute(placements=wanted)
        if grad_placements is None:
            local = value.to_local()
        else:
            local = value.to_local(grad_placements=tuple(grad_placements[i]))
        args[i] = local.wait() if PyObject_TypeCheck(local, shim.async_type) else local
    return 0


cdef object wrap_mapped(result, out_placements, mesh, Shortcut shortcut, ReadCall& call):
    cdef Py_ssize_t i, bound = len(shortcut.parameters)
    each = out_placements if isinstance(out_placements, tuple) else (out_placements,)
    if not shortcut.watch.objects():
        if is_ordinary(<PyObject*>result) and len(each) == 1:
            return made_dtensor_now(result, mesh, each[0], is_ours_alone(<PyObject*>result))
        if type(result) is tuple and len(result) == len(each) and all([is_ordinary(<PyObject*>one) for one in result]):
            return tuple([made_dtensor_now(result[i], mesh, each[i], False) for i in range(len(each))])
    # The function has run. torch wraps or rejects any other result, as that of a function that only returns it.
    arguments = (returning(result), out_placements, None, None, mesh) + (False,) * (bound - 5) + (NoDTensor(),)
    call.arguments, call.flagged_count = PySequence_Fast_ITEMS(arguments), len(arguments)
    call.keywords = NULL
    return call.on_stock()


cdef inline bint is_ours_alone(PyObject* result) noexcept:
    """Then no one could change it behind a DTensor, which is what the view in from_local guards against."""
    if result.ob_refcnt != 1 or Py_TYPE(<object>result) != shim.tensor_type:
        return False
    return tensor_of(result).use_count() == 1 and not tensor_of(result).requires_grad()


cdef inline object made_dtensor_now(local, mesh, placements, bint needs_no_view):
    cdef shim.OneCall one_call
    one_call.enter()
    made = made_dtensor(local, mesh, placements)
    if needs_no_view and type(made) is Unwrapped:
        (<Unwrapped>made).owes_view = False
    return wrapped(made)


class NoDTensor:
    """torch wraps results only if an argument is a DTensor. This passes for one, and has nothing to unwrap."""

    shape = placements = ()

    @property
    def __class__(self):
        return torch_names.DTensor

    def to_local(self):
        return None


def returning(result):
    return lambda _: result
