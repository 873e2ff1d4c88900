"""Every private name of torch's that the package uses, and what differs between its versions.

The public fields of objects reached through these, such as AOTAutograd's metadata, are read where they are used.
"""

# ruff: noqa: F401

from .cache import (
    BREAKPOINT_MARKER,
    DYNAMO_UTILS_GLOBAL,
    GRAPH_PREFIX,
    RESUME_PREFIX,
    CacheEntry,
    CacheWatch,
    cache_entries,
    compile_lock,
    is_precompiled,
    unprofiled_dynamo_utils,
)
from .compilers import (
    InductorCompiler,
    NamedCompiler,
    OptimizedModule,
    compile_id,
    compiled_forward,
    compiler_of,
    context_of,
    current_trace,
    default_backend,
    forward_replacer,
    inductor_compiler,
    innermost_fn,
    is_known_to_use_aot,
    region_of,
    stand_in_for,
    surrounds_calls,
    wrapped_by,
)
from .frames import (
    NEEDS_FRAME_EVALUATION,
    PROFILING,
    SKIP_MARK,
    SOURCE_NAMES,
    STANCE,
    START_STEP,
    guard_hooks,
    may_give_up,
    never_compile,
    plain_stance,
    profiler,
    set_eval_frame,
    stances,
)
from .functions import (
    EXTERNAL_OBJECTS,
    SAVED_UNCHECKED,
    TORCH_WITH_QUICK_CHECKS,
    Backward,
    FunctionParts,
    function_parts,
    native_apply,
    replace_backward,
)
from .modules import (
    IN_PLACE,
    ModuleCall,
    after_forward,
    has_hooks,
    has_hooks_but_fsdps,
    inner_call_of,
    module_call,
)
from .steps import PROCESS_TANGENT, WRAP_RESULTS
from .subclasses import SUBCLASS_TYPE_PREFIX, only_unwraps, unwrapping
from .tensors import (
    LOCAL_TENSOR,
    MESH_IS_A_VALUE,
    SPEC_HASH,
    AsyncCollectiveTensor,
    DTensor,
    HigherOrderOperator,
    TensorGuards,
    has_thread_object,
    increment_version,
    increment_version_publicly,
    is_view,
    keeps_graph,
    local_tensor_of,
    new_dtensor,
    placements_and_order,
    replay_views,
    root_of,
    set_grad_enabled,
    set_view_replay,
    shares_memory,
    spec_of,
    thread_object,
    transforms_active,
    view_replay_enabled,
    was_written,
    without_autocast,
)
from .wrappers import (
    FAKE_INPUT_FACTORY,
    RUNTIME_WRAPPER_FACTORY,
    OutputType,
    PlainTensorMeta,
    aot_config,
    bare_graph,
    gen_alias_from_base,
    generated_forward,
    mark_dynamic,
    runtime_wrapper_of,
    takes_a_list,
)
