"""The functions of torch's that each feature replaces or mirrors. One that a release lacks is locked as absent."""

from ._patching.feature import Feature
from ._patching.fingerprint import places

_AOT = "torch._functorch._aot_autograd"
_FRAMES, _WRAPPERS = "torch._dynamo.eval_frame", f"{_AOT}.runtime_wrappers"
_DTENSOR, _SPEC = "torch.distributed.tensor._api", "torch.distributed.tensor._dtensor_spec"
_MODULE = "torch.nn.modules.module"
_DISABLING = places(_FRAMES, "DisableContext.__call__")  # makes the layer that turns frame evaluation off
_FLATTEN = places(_DTENSOR, "DTensor.__tensor_flatten__")
_FAKE_INPUTS = places("torch._functorch.aot_autograd", "process_inputs")

DIRECT_ENTRY = Feature(
    "the direct entry",
    replaces=places(_FRAMES, "_TorchDynamoContext.__call__"),
    mirrors=(
        *_DISABLING,
        *places(_FRAMES, "_TorchDynamoContext.__init__ OptimizeContext.__init__ OptimizeContext.__call__"),
        *places(_FRAMES, "OptimizedModule._initialize OptimizedModule.__reduce__"),
        *places(_FRAMES, "_callback_from_stance _is_skip_guard_eval_unsafe_stance"),
        *places("torch._dynamo.convert_frame", "CatchErrorsWrapper.__call__"),
        *places("torch._dynamo.decorators", "skip"),
        *places("torch._dynamo.guards", "CheckFunctionManager.invalidate"),
        *places("torch._dynamo.mutation_guard", "install_generation_tagging_init"),
        *places("torch._dynamo.utils", "record_pregraph_bytecode_enter record_pregraph_bytecode_exit"),
        *places("torch._guards", "TracingContext.try_get"),
        *places("torch.fx._symbolic_trace", "is_fx_symbolic_tracing"),
    ),
)
# Not `Module.__call__`, which is another name for the first, and which FX replaces while it traces.
MODULE_ENTRY = Feature(
    "the direct entry of modules", replaces=places(_MODULE, "Module._wrapped_call_impl Module._call_impl")
)
IN_PLACE = Feature("compiling in place", replaces=places(_MODULE, "Module.compile"))
WRAPPER = Feature(
    "the specialised wrapper",
    replaces=places(_WRAPPERS, "_create_runtime_wrapper"),
    mirrors=(
        *_DISABLING,
        *places(
            _WRAPPERS,
            """RuntimeWrapper.post_compile EffectTokensWrapper.post_compile FunctionalizedRngRuntimeWrapper.post_compile
            SerializableCompiledFunction.__call__ _FirstInvocationContext.__call__ make_output_handler
            NoopAliasHandler.__call__ IsInputHandler.__init__ IsInputHandler.__call__
            AliasOfInputHandler.__init__ AliasOfInputHandler.__call__
            AliasOfIntermediateHandler.__init__ AliasOfIntermediateHandler.__call__
            _RuntimeCompiledFnInvoker.__post_init__ _RuntimeCompiledFnInvoker.run _RuntimeForwardEpilogue.__post_init__
            _RuntimeForwardEpilogue.capture_orig_inputs _RuntimeForwardEpilogue.increment_mutation_versions
            _RuntimeForwardEpilogue.finalize _RuntimeForwardEpilogue._split_mutated_inputs
            _RuntimeForwardEpilogue._apply_input_mutations _RuntimeForwardEpilogue._replay_output_aliases
            _codegen_capture_orig_inputs _codegen_increment_mutation_versions _codegen_normalize_as_list
            _codegen_compiled_fn_invocation _codegen_epilogue""",
        ),
        *places(f"{_AOT}.functional_utils", "gen_alias_from_base"),
        *places(f"{_AOT}.utils", "call_func_at_runtime_with_args"),
        *places("torch._functorch.aot_autograd", "aot_module_simplified"),
        *places("torch.autograd.graph", "increment_version"),
    ),
)
TRAINING = Feature(
    "the lean training function",
    replaces=places("torch.autograd.function", "Function.apply BackwardCFunction.apply BackwardCFunction.apply_boxed"),
    mirrors=places(
        _WRAPPERS,
        """AOTDispatchAutograd.post_compile AOTDispatchAutograd.process_runtime_tangent coerce_to_expected_memory_format
        _AOTDispatchAutogradFunctionFactory.build _AutogradSavedState.save_from_forward
        _AutogradForwardEpilogue.finalize _AutogradBackwardCompiler.get_or_compile
        _AutogradRngStateTracker.add_forward_args _AutogradRngStateTracker.add_backward_args
        _backward_prologue_functional _backward_epilogue_functional
        _codegen_backward_prologue _codegen_backward_epilogue _codegen_compiled_forward _codegen_compiled_backward
        _codegen_save_from_forward _snapshot_external_objects""",
    ),
)
SUBCLASSES = Feature(
    "the lean wrapping of subclasses",
    replaces=places(_DTENSOR, "DTensor.__tensor_unflatten__"),
    mirrors=(
        *_FLATTEN,
        *places(_DTENSOR, "DTensor.__new__ DTensor.device_mesh DTensor.__coerce_same_metadata_as_tangent__"),
        *places(_SPEC, "DTensorSpec.__post_init__ DTensorSpec.__setattr__"),
        *places(_WRAPPERS, "AOTDispatchSubclassWrapper.post_compile"),
        *places(f"{_AOT}.schemas", "SubclassCreationMeta.creation_fn"),
        *places(f"{_AOT}.subclass_utils", "runtime_unwrap_tensor_subclasses wrap_tensor_subclasses"),
        *places(
            f"{_AOT}.subclass_codegen",
            """codegen_subclass_wrapper codegen_backward_subclass_fns _codegen_subclass_wrapper_source
            _codegen_subclass_wrap_source _codegen_unwrap_subclass _codegen_wrap_subclass _emit_input_unwrapping
            _emit_output_wrapping""",
        ),
    ),
    may_be_wrapped=_FLATTEN,
)
INDUCTOR_CODE = Feature(
    "editing Inductor's code",
    replaces=places("torch._inductor.output_code", "CompiledFxGraph.__call__"),
    mirrors=places(
        "torch._inductor.codegen.wrapper",
        """PythonWrapperCodegen.write_args PythonWrapperCodegen.codegen_input_size_asserts
        PythonWrapperCodegen.generate_return""",
    ),
)
DTENSOR_GUARDS = Feature(
    "the lean DTensor guard",
    replaces=places("torch._dynamo.guards", "GuardBuilder.DTENSOR_SPEC_MATCH"),
    mirrors=(
        *places("torch._dynamo.guards", "check_dtensor_spec GuardBuilder.OPAQUE_OBJ_GUARD_FN_MATCH"),
        *places(_SPEC, "DTensorSpec._check_equals"),
    ),
)
DTENSOR_VIEWS = Feature(
    "taking DTensor views after the graph", mirrors=places("torch._dynamo.utils", "set_example_value")
)
ASYNC_INPUTS = Feature("the repair of async inputs' gradients", mirrors=_FAKE_INPUTS, may_be_wrapped=_FAKE_INPUTS)

FEATURES = tuple(value for value in list(globals().values()) if isinstance(value, Feature))


def locked_places() -> dict[str, list[str]]:
    """Each place, and the names of the features that name it."""
    found: dict[str, list[str]] = {}
    for feature in FEATURES:
        for place in (*feature.replaces, *feature.mirrors):
            found.setdefault(place, []).append(feature.name)
    return found
