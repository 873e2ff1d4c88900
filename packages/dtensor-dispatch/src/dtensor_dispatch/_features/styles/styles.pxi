# What the hooks of torch's parallel styles do, on values that may be Unwrapped.
#
# A step that has no plan goes to the DTensor's own method. A hook that is given anything unusual is called as it is,
# before any step has run.

cdef inline tuple run_input_hook(Hook hook, module, tuple args, dict kwargs):
    """Return the new `args`. `kwargs` is changed in place."""
    if hook.role < PREPARE_INPUT:
        if args and is_usual(args[0]) and not may_share_a_gather(hook):
            return (prepare_first_input(hook, args[0]),)
    elif suits_prepare_input(hook, args, kwargs):
        return prepare_inputs(hook, args, kwargs)
    args = all_wrapped(args)
    if hook.role != PREPARE_KEYWORDS:
        given = hook.function(module, args)
        return args if given is None else tuple(given) if isinstance(given, tuple) else (given,)
    given, keywords = hook.function(module, args, kwargs)
    kwargs.update(keywords)
    return tuple(given)


cdef inline bint may_share_a_gather(Hook hook) except -1:
    """_merging/layers.py knows such a layer by the frame of its hook."""
    return merging is not None and hook.role != SEQUENCE_INPUT and differ(hook.options[0], hook.options[1])


cdef inline object run_output_hook(Hook hook, module, result):
    if hook.role == PREPARE_OUTPUT:
        results = <tuple>result if type(result) is tuple else (result,)
        style = hook.options
        layouts, desired = style.output_layouts, style.desired_output_layouts
        if (results is result or is_usual(result)) and suits_layouts(results, layouts, desired):
            return prepare_outputs(hook, results, <tuple>layouts, <tuple>desired, style.use_local_output)
    elif is_dtensor(result):
        options = <tuple>hook.options
        if hook.role != SEQUENCE_OUTPUT and differ(placements_of(result), options[0]):
            return leave(result, options[0], True, options[1])
        return made_local(result) if options[len(options) - 1] else result
    result = wrapped(result)
    given = hook.function(module, (), result)  # no style reads the inputs here
    return result if given is None else given


cdef inline object prepare_first_input(Hook hook, value):
    options = <tuple>hook.options
    if hook.role != SEQUENCE_INPUT:
        value = made_dtensor(value, hook.mesh, options[0])
        return redistributed(value, options[1], True) if differ(options[0], options[1]) else value
    if not is_dtensor(value):
        return made_dtensor(value, hook.mesh, options[0])
    return redistributed(value, options[0], True) if differ(placements_of(value), options[0]) else value


cdef bint suits_prepare_input(Hook hook, tuple args, dict kwargs) except -1:
    style = hook.options
    if style.input_layouts is not None and not suits_layouts(args, style.input_layouts, style.desired_input_layouts):
        return False
    if hook.role == PREPARE_KEYWORDS:
        for name, value in kwargs.items():
            if style.input_kwarg_layouts.get(name) is not None and not is_usual(value):
                return False
    return True


cdef bint suits_layouts(tuple values, layouts, desired) except -1:
    cdef Py_ssize_t i
    if not (type(layouts) is type(desired) is tuple and len(values) == len(layouts) == len(desired)):
        return False
    for i in range(len(values)):
        if layouts[i] is not None and not is_usual(values[i]):
            return False
    return True


cdef tuple prepare_inputs(Hook hook, tuple args, dict kwargs):
    style = hook.options
    layouts, desired = style.input_layouts, style.desired_input_layouts
    if layouts is not None:
        args = tuple([prepare_input(hook, args[i], layouts[i], desired[i]) for i in range(len(args))])
    if hook.role == PREPARE_KEYWORDS:
        layouts, desired = style.input_kwarg_layouts, style.desired_input_kwarg_layouts
        for name, value in list(kwargs.items()):
            kwargs[name] = wrapped(prepare_input(hook, value, layouts.get(name), desired.get(name)))
    return args


cdef inline object prepare_input(Hook hook, value, layout, desired):
    if layout is None:
        return value
    return prepare(value, hook.mesh, layout, layout if desired is None else desired, hook.options.use_local_output)


cdef object prepare_outputs(Hook hook, tuple results, tuple layouts, tuple desired, bint as_local):
    results = tuple([
        results[i] if layouts[i] is None else prepare(results[i], hook.mesh, layouts[i], desired[i], as_local)
        for i in range(len(results))
    ])
    return results[0] if len(results) == 1 else all_wrapped(results)


cdef object prepare(value, mesh, layout, desired, bint as_local):
    value = made_dtensor(value, mesh, (layout,))
    if differ((layout,), (desired,)):
        return leave(value, (desired,), False, as_local)
    return made_local(value) if as_local else value


cdef inline object leave(value, placements, bint async_op, bint as_local):
    if as_local:
        return made_local(redistributed(value, placements, async_op))
    if type(value) is Unwrapped:  # its gradient may come in any layout, so the backward may communicate
        (<Unwrapped>value).later_plans = None
    return redistributed(value, placements, async_op)


cdef inline bint replaces_result(list hooks, Output output) except -1:
    """Whether the first of these hooks is sure to give another tensor for a result that is wrapped in this way."""
    if not hooks or (<Hook>hooks[0]).role not in (COLWISE_OUTPUT, ROWWISE_OUTPUT):
        return False
    placements, as_local = <tuple>(<Hook>hooks[0]).options
    return bool(as_local) or differ(output.attributes["placements"], placements)


cdef inline object made_dtensor(value, mesh, placements):
    if is_dtensor(value):
        return value
    made = try_from_local(value, mesh, placements, None, None, None)
    return torch_names.DTensor.from_local(value, mesh, placements) if made is None else made


cdef inline object redistributed(value, placements, bint async_op):
    result = try_redistribute(value, None, placements, async_op, None, None, merging is not None)
    return wrapped(value).redistribute(placements=placements, async_op=async_op) if result is None else result


cdef inline object made_local(value):
    local = None
    if type(value) is Unwrapped and (<Unwrapped>value).dtensor is None:
        local = unwrap_recording(value, None) if grad_mode() else (<Unwrapped>value).own_local()
    return wrapped(value).to_local() if local is None else local


cdef inline bint is_dtensor(value) noexcept:
    return type(value) is Unwrapped or Py_TYPE(value) == shim.dtensor_type


cdef inline bint is_usual(value) noexcept:
    return is_dtensor(value) or is_ordinary(<PyObject*>value)


cdef inline object placements_of(value):
    if type(value) is Unwrapped and (<Unwrapped>value).dtensor is None:
        return (<Unwrapped>value).output.attributes["placements"]
    value = wrapped(value)
    if Py_TYPE(value) == shim.dtensor_type and slot(<PyObject*>value, SPEC_SLOT):
        return (<object>slot(<PyObject*>value, SPEC_SLOT)).placements
    return torch_names.spec_of(value).placements


cdef inline bint differ(first, second) except -1:
    """`first != second`, for two sequences of placements."""
    cdef Key one, other
    if not (type(first) is type(second) and write_placements(one, first) and write_placements(other, second)):
        return first != second
    return one.size() != other.size() or memcmp(one.data(), other.data(), one.size() * sizeof(int64_t)) != 0


cdef inline tuple all_wrapped(tuple values):
    return tuple([wrapped(value) for value in values])
