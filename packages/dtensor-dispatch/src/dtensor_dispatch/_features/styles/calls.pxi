# One call of a layer: a module whose only hooks are those of torch's parallel styles.
#
# Nothing about the module is cached, so a hook, a patch or a new parameter takes effect at the next call.

from cpython.dict cimport PyDict_Size

cdef Watch styles_watch
cdef Composite linear_composite
cdef dict module_globals, functional_globals
cdef object stock_linear
cdef object generic_getattribute = object.__getattribute__

# torch's private attributes, of a module and then of `module_globals`. No style registers the other hooks.
cdef str PRE_HOOKS = "_forward_pre_hooks", PRE_HOOKS_WITH_KWARGS = "_forward_pre_hooks_with_kwargs"
cdef str HOOKS = "_forward_hooks", HOOKS_WITH_KWARGS = "_forward_hooks_with_kwargs"
cdef str PARAMETERS = "_parameters", CALL_IMPL = "_call_impl", COMPILED_CALL = "_compiled_call_impl"
cdef tuple OTHER_HOOKS = ("_backward_hooks", "_backward_pre_hooks", HOOKS_WITH_KWARGS, "_forward_hooks_always_called")
cdef str COMMON_HOOKS = "_global_forward_hooks", COMMON_HOOKS_WITH_KWARGS = "_global_forward_hooks_with_kwargs"
cdef tuple ALL_COMMON_HOOKS = (
    COMMON_HOOKS, "_global_forward_pre_hooks", "_global_backward_hooks", "_global_backward_pre_hooks"
)


def bind_styles(Watch watch not None, list known, any_callable, *classes):
    global styles_watch, linear_composite, module_globals, functional_globals, stock_linear
    global Bound, PrepareInput, PrepareOutput
    learn_roles(known)
    torch = torch_names.torch
    styles_watch, linear_composite = watch, Composite(torch.ops.aten.linear.default)
    module_globals, functional_globals = vars(torch.nn.modules.module), vars(torch.nn.functional)
    stock_linear = torch._C._nn.linear
    Bound, PrepareInput, PrepareOutput = classes
    shim.generic_call = (<PyTypeObject*>any_callable).tp_call


cdef object call_module(module, PyObject* args, PyObject* kwargs):
    cdef dict fields
    cdef list before, after
    if shim.switched_on:
        fields = shim.PyObject_GenericGetDict(module, NULL)
        pre_hooks, hooks = fields.get(PRE_HOOKS), fields.get(HOOKS)
        if isinstance(pre_hooks, dict) and isinstance(hooks, dict) and (PyDict_Size(pre_hooks) or PyDict_Size(hooks)):
            before = read_hooks(pre_hooks, fields.get(PRE_HOOKS_WITH_KWARGS), True)
            after = read_hooks(hooks, None, False)
            if is_layer(module, fields, before, after):
                keywords = (<dict>kwargs).copy() if kwargs else {}
                return call_layer(module, fields, before, after, <tuple>args, keywords)
    return shim.call_generically(module, args, kwargs)


cdef inline list read_hooks(hooks, with_kwargs, bint for_input):
    """A Hook for each of a style's, and None for any other."""
    cdef Py_ssize_t position = 0
    cdef PyObject* key
    cdef PyObject* function
    if PyDict_Size(hooks) == 1 and PyDict_Next(hooks, &position, &key, &function):
        return [read_entry(<object>key, <object>function, with_kwargs, for_input)]
    # An OrderedDict keeps its order apart from the dict's.
    return [read_entry(identifier, given, with_kwargs, for_input) for identifier, given in list(hooks.items())]


cdef inline Hook read_entry(identifier, function, with_kwargs, bint for_input):
    cdef Hook hook = read_hook(function)
    if hook is None or hook.is_for_input() != for_input:
        return None
    cdef bint takes_kwargs = with_kwargs is not None and identifier in with_kwargs
    return hook if takes_kwargs == (hook.role == PREPARE_KEYWORDS) else None


cdef inline bint is_layer(module, dict fields, list before, list after) except -1:
    cdef Hook hook, first = None
    cdef bint has_others = False
    for hook in before + after:
        has_others |= hook is None
        first = hook if first is None else first
    if first is None or (shim.frames_are_intercepted() and torch_names.eval_frame_callback() is not None):
        return False
    reason = MODULE_HOOKS if has_others else reason_against_layer(module, fields)
    if reason is not None:
        first.counters().take_apart(reason)
    return reason is None


cdef inline str reason_against_layer(module, dict fields):
    cdef PyTypeObject* kind = Py_TYPE(module)
    for name in OTHER_HOOKS:
        if fields.get(name, True):
            return MODULE_HOOKS
    for name in ALL_COMMON_HOOKS:
        if module_globals[name]:
            return GLOBAL_HOOKS
    if fields.get(COMPILED_CALL) is not None or shim.class_attribute(kind, COMPILED_CALL) != <PyObject*>None:
        return MODULE_COMPILED
    if (
        role_of(shim.class_attribute(kind, "__call__")) != MODULE_CALL
        or role_of(shim.class_attribute(kind, CALL_IMPL)) != MODULE_CALL_IMPL
        or CALL_IMPL in fields
        or shim.class_attribute(kind, "__getattribute__") != <PyObject*>generic_getattribute
        or shim.class_attribute(shim.dtensor_type, "__torch_function__") != <PyObject*>no_torch_function
        or styles_watch.objects()
    ):
        return PATCHED
    if function_modes_could_tell():
        return FUNCTION_MODE
    if shim.is_profiling():
        return PROFILED
    return reason_against_observers() or (GRAPH_IS_WATCHED if shim.nodes_are_watched() else None)


cdef object call_layer(module, dict fields, list before, list after, tuple args, dict kwargs):
    cdef shim.OneCall one_call
    cdef Hook hook
    if observed() or not is_stock_linear(module, fields):
        return call_other_layer(module, fields, before, after, args, kwargs)
    one_call.enter()
    (<Hook>(before or after)[0]).counters().count(HIT)
    for hook in before:
        args = run_input_hook(hook, module, args, kwargs)
    result = try_linear(fields[PARAMETERS], args[0], after) if len(args) == 1 and not kwargs else None
    if result is None:
        result = module.forward(*all_wrapped(args), **kwargs)
    for hook in after:
        result = run_output_hook(hook, module, result)
    return wrapped(result)


cdef inline bint is_stock_linear(module, dict fields) except -1:
    """Whether its forward would only call torch's `linear` with two of its parameters."""
    cdef PyTypeObject* kind = Py_TYPE(module)
    return (
        role_of(shim.class_attribute(kind, "forward")) == LINEAR_FORWARD
        and role_of(shim.class_attribute(kind, "__getattr__")) == MODULE_GETATTR
        and not (shim.class_attribute(kind, "weight") or shim.class_attribute(kind, "bias"))
        and not ("forward" in fields or "weight" in fields or "bias" in fields)
        and type(fields.get(PARAMETERS)) is dict
        and functional_globals.get("linear") is stock_linear
    )


cdef inline object try_linear(dict parameters, value, list after):
    """None if the op must go through the dispatcher, as it does to have its plan made."""
    cdef CompositeLookup lookup = look_up(linear_composite)
    lookup.add_tensor(value)
    lookup.add_tensor(parameters.get("weight"))
    bias = parameters.get("bias", UNSET)
    if bias is None:
        lookup.key.push_back(NONE)
    else:
        lookup.add_tensor(bias)
    cdef CompositePlan plan = lookup.find_plan()
    if plan is None:
        return None
    cdef Output output = <Output>plan.tape.outputs[plan.tape.results[0]]
    cdef shim.WithoutFunctionMode plainly
    leave_default_device(plainly)
    return replay_composite(plan, lookup.inputs, plan.view is not None and not replaces_result(after, output))


cdef object call_other_layer(module, dict fields, list before, list after, tuple args, dict kwargs):
    """Its forward is the user's, or a mode is shown it. The hooks before it count as a call, as do those after."""
    hooks = fields[HOOKS]
    cdef uint64_t version = shim.dict_version(<PyObject*>hooks)
    forward = module.forward
    args = run_input_hooks(before, module, args, kwargs)
    result = forward(*args, **kwargs)
    is_unchanged = fields.get(HOOKS) is hooks and shim.dict_version(<PyObject*>hooks) == version
    if is_unchanged and not module_globals[COMMON_HOOKS] and shim.switched_on and not styles_watch.objects():
        return run_output_hooks(after, module, result)
    # The forward has changed what comes after it.
    for identifier, hook in [*module_globals[COMMON_HOOKS].items(), *fields[HOOKS].items()]:
        takes_kwargs = identifier in fields[HOOKS_WITH_KWARGS] or identifier in module_globals[COMMON_HOOKS_WITH_KWARGS]
        given = hook(module, args, kwargs, result) if takes_kwargs else hook(module, args, result)
        result = result if given is None else given
    return result


cdef tuple run_input_hooks(list hooks, module, tuple args, dict kwargs):
    cdef shim.OneCall one_call
    cdef Hook hook
    one_call.enter()
    for hook in hooks:
        hook.counters().count(HIT)
        args = run_input_hook(hook, module, args, kwargs)
    return all_wrapped(args)


cdef object run_output_hooks(list hooks, module, result):
    cdef shim.OneCall one_call
    cdef Hook hook
    one_call.enter()
    for hook in hooks:
        hook.counters().count(HIT)
        result = run_output_hook(hook, module, result)
    return wrapped(result)
