import builtins
import copy
import gc
import inspect
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.testing import assert_close

import aot_glue
from support.compiled import TORCH, frames_of, paths, run_on, warm
from support.programs import run_code

X = torch.arange(4.0)
SCALE = 2


def test_a_rebound_global_or_closure_is_noticed(monkeypatch):
    shift = 1
    compiled = warm(lambda x: x * SCALE + shift, X)
    assert_close(run_on("direct", lambda: compiled(X)), X * 2 + 1)
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert_close(compiled(X), X * 3 + 1)
    shift = 5
    assert_close(compiled(X), X * 3 + 5)
    assert_close(run_on("direct", lambda: compiled(X)), X * 3 + 5)


def test_any_signature():
    def function(x, /, y=2.0, *rest, check=1.0, **more):
        return x * y + sum(rest) + check + sum(more.values())

    compiled = aot_glue.compile(backend="aot_eager")(function)
    for args, kwargs in [((X,), {}), ((X, X, X), {"check": X}), ((X,), {"y": X, "x": X, "args": X})]:
        compiled(*args, **kwargs)
        assert_close(run_on("direct", lambda: compiled(*args, **kwargs)), function(*args, **kwargs))  # noqa: B023
    function.__defaults__ = (7.0,)
    assert_close(compiled(X), function(X))
    with pytest.raises(TypeError, match=r"function\(\) missing 1 required"):
        compiled()


@pytest.mark.parametrize(
    "function",
    [
        lambda: X * 2,
        lambda *args: args[0] * len(args),
        lambda cache, *door: cache + sum(door),
        lambda value1, value0=X + 1, **kwargs: value1 - value0 * (2 + len(kwargs)),
        lambda *args, bind=3: args[0] * bind,
    ],
)
def test_signatures_with_names_that_the_entry_uses(function):
    args = (X, X + 2)[: min(2, function.__code__.co_argcount + bool(function.__code__.co_flags & inspect.CO_VARARGS))]
    compiled = warm(function, *args)
    assert_close(run_on("direct", lambda: compiled(*args)), function(*args))


def test_replaced_code_with_other_parameters():
    def function(x):
        return x * 2

    compiled = warm(function, X)
    function.__code__ = (lambda y, z: y - z).__code__
    compiled(X, X + 1)
    assert_close(run_on("direct", lambda: compiled(X, X + 1)), X - (X + 1))
    assert "direct" in paths(compiled)


def test_methods():
    class Scaler:
        def __init__(self, factor):
            self.factor = factor

        def plain(self, x):
            return x * self.factor

        decorated = aot_glue.compile(plain, backend="aot_eager")

    two, three = Scaler(X + 2), Scaler(X + 3)
    bound = warm(three.plain, X)
    two.decorated(X)
    for method, owner in ((two.decorated, two), (three.decorated, three), (bound, three)):
        assert_close(run_on("direct", lambda: method(X)), owner.plain(X))  # noqa: B023
    assert paths(two.decorated) == ["direct"] and counters["stats"]["unique_graphs"] == 1


class Model(nn.Linear):
    def forward(self, x, *, scale=1.0, split=False):
        y = super().forward(x)
        if split:
            torch._dynamo.graph_break()
        return y * scale


@pytest.mark.parametrize("kind", [Model, nn.Linear])
def test_modules_keep_their_hooks_and_keys(kind):
    module = kind(4, 4)
    compiled = warm(module, X)
    assert list(compiled.state_dict()) == list(torch.compile(module).state_dict())
    assert_close(run_on("direct", lambda: compiled(X)), module(X))
    outer = compiled.register_forward_pre_hook(lambda _, args: args[0] * 2)
    assert_close(compiled(X), module(X * 2))
    outer.remove()
    assert_close(copy.deepcopy(compiled)(X), module(X))


def test_a_hook_added_to_a_warm_module_runs():
    module = Model(4, 4)
    compiled = warm(module, X)
    with module.register_forward_hook(lambda _, args, result: result + 1):
        assert_close(compiled(X), module(X))
        assert set(paths(compiled)) == {"specialised"} and "hooks" in aot_glue.explain(compiled)[0].reason
    assert_close(run_on("direct", lambda: compiled(X)), module(X))


def test_keywords_and_a_graph_break():
    module = Model(4, 4)
    compiled = aot_glue.compile(module, backend="aot_eager")
    compiled(X, scale=3.0, split=True)
    assert_close(run_on("specialised", lambda: compiled(X, scale=3.0, split=True)), module(X, scale=3.0))
    assert paths(compiled) == ["specialised"] * 2


def test_dynamic_shapes_compile_once():
    compiled = warm(lambda x: (x.sin() * x.shape[0], x[1:]), torch.ones(3, 2), dynamic=True)
    for rows in (4, 9):
        x = torch.randn(rows, 2)
        assert_close(run_on("direct", lambda: compiled(x)), (x.sin() * rows, x[1:]))  # noqa: B023
    assert counters["stats"]["unique_graphs"] == 1


def test_a_warm_call_imports_nothing(monkeypatch):
    x = X.clone().requires_grad_()
    compiled = warm(lambda x: (x.sin(), x[1]), x, backend="inductor")
    for _ in range(2):
        compiled(x)[0].sum().backward()
    with monkeypatch.context() as patch:
        patch.setattr(builtins, "__import__", None)
        (result, _), frames = frames_of(lambda: compiled(x))
        node = result.grad_fn
        with torch.no_grad():
            _, backward_frames = frames_of(
                lambda: node.apply_boxed([X, None]) if TORCH >= (2, 13) else node.apply(X, None)
            )
    assert not [file for file, _ in frames if "eval_frame" in file or "importlib" in file]
    assert "_backward_impl" not in {name for _, name in backward_frames}


def test_stances_reset_and_the_profiler():
    compiled = warm(lambda x: x + torch.compiler.is_compiling(), X)
    with torch.compiler.set_stance("force_eager"):
        assert_close(compiled(X), X)
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(RuntimeError, match="recompile"):
        compiled(X.double())
    with torch.profiler.profile() as profile:
        run_on("stock", lambda: compiled(X))
    assert any("Torch-Compiled Region" in event.name for event in profile.events())
    assert_close(run_on("direct", lambda: compiled(X)), X + 1)
    torch._dynamo.reset()
    assert paths(compiled) == []
    compiled(X)
    assert counters["stats"]["unique_graphs"] == 2 and paths(compiled) == ["direct"]


def test_other_users_of_torch_compile_are_left_alone():
    def function(x):
        return x.cos()

    ours, theirs = warm(function, X), torch.compile(function, backend="aot_eager")
    theirs(X)
    run_on("stock", lambda: theirs(X))
    run_on("direct", lambda: ours(X))
    outer = torch.compile(lambda x: ours(x) + 1, backend="eager", fullgraph=True)
    assert_close(outer(X), X.cos() + 1)


def test_threads():
    compiled = aot_glue.compile(lambda x: (x * 2, x[0]), backend="aot_eager", dynamic=False)

    def work(index):
        x = torch.full((2 + index % 2,), float(index))
        with torch.set_grad_enabled(index % 3 > 0):
            for _ in range(300):
                assert compiled(x)[0][0] == 2 * index and torch.is_grad_enabled() == (index % 3 > 0)

    if TORCH < (2, 13):  # torch.compile takes another thread's compilation for FX tracing, and raises
        list(map(work, range(6)))
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert set(paths(compiled)) == {"direct"}


def test_nothing_outlives_the_call_or_the_module():
    module, x = Model(4, 4), X.clone()
    compiled = warm(module, x)
    compiled(x)
    reference = weakref.ref(x)
    del x
    assert reference() is None
    reference = weakref.ref(module)
    del module, compiled
    gc.collect()
    assert reference() is None


def test_bad_input_is_named_at_once():
    with pytest.raises(RuntimeError, match="no_such_option"):
        aot_glue.compile(torch.sin, options={"no_such_option": 1})
    with pytest.raises(TypeError, match="explain needs"):
        aot_glue.explain(len)


def test_an_untested_torch_warns_once_and_is_torch_compile():
    code = """
        import torch, aot_glue
        torch.__version__ = "2.99.0"
        for _ in range(2):
            compiled = aot_glue.compile(lambda x: x + 1, backend="eager")
            print(compiled(torch.ones(())).item(), aot_glue.explain(compiled)[0].path)
    """
    done = run_code(code, PYTHONWARNINGS="always::RuntimeWarning")
    assert done.stdout.split() == ["2.0", "stock"] * 2 and done.stderr.count("untested on torch 2.99.0") == 1


def test_guards_that_import_from_c_such_as_a_jagged_tensors():
    compiled = aot_glue.compile(lambda x: x.sin(), backend="aot_eager")
    for scale in (1.0, 2.0, 3.0):
        x = torch.nested.nested_tensor_from_jagged(torch.full((8, 4), scale), torch.tensor([0, 3, 8]))
        assert torch.equal(compiled(x).values(), x.values().sin())
    assert paths(compiled) == ["direct"]
