"""A function of torch's that has changed turns off the features that name it, and no others."""

import functools
import re

import pytest
import torch
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing import assert_close

import aot_glue
from aot_glue import _torch_places as declared
from aot_glue._patching import fingerprint
from support.compiled import frames_of, paths, run_on, warm
from support.dtensors import GRID, put
from support.edits import put_edited_copy
from support.programs import FAKE_MESH, ROOT, run_code

X = torch.arange(4.0)


@pytest.fixture
def edit(monkeypatch, tmp_path):
    return functools.partial(put_edited_copy, monkeypatch, tmp_path)


@pytest.fixture
def change(edit):
    """Edit the feature's function of this name, see that no other feature is off, and return the reason."""

    def change(feature, name):
        [place] = [place for place in declared.locked_places() if place.endswith(f":{name}")]
        edit(place)
        assert features_that_are_off() == [feature.name]
        return f"{feature.name} is off, as torch has changed {place}"

    return change


def features_that_are_off():
    return [feature.name for feature in declared.FEATURES if feature.why_off()]


def reasons(compiled):
    return " ".join(explanation.reason for explanation in aot_glue.explain(compiled))


def ran(name, call):
    return name in {name for _, name in frames_of(call)[1]}


def test_no_feature_is_off_and_each_place_is_in_some_release():
    assert features_that_are_off() == []
    _, *rows = (line.split("\t") for line in fingerprint.LOCK.read_text().splitlines())
    assert [row[0] for row in rows if set(row[1:]) == {"-"}] == []


def test_comments_change_nothing(edit):
    for feature in (declared.DIRECT_ENTRY, declared.WRAPPER, declared.SUBCLASSES, declared.INDUCTOR_CODE):
        edit(feature.replaces[0], "# a comment")
    compiled = warm(lambda x: x * 2, X)
    assert features_that_are_off() == []
    assert_close(run_on("direct", lambda: compiled(X)), X * 2)


def test_the_direct_entry(change):
    reason = change(declared.DIRECT_ENTRY, "_TorchDynamoContext.__call__")
    for model in (lambda x: x * 2, nn.Linear(4, 4)):
        compiled = warm(model, X)
        assert_close(run_on("specialised", functools.partial(compiled, X)), model(X))
        assert reason in reasons(compiled)


class Double(nn.Module):
    def forward(self, x):
        return x * 2


def test_the_direct_entry_of_modules(change):
    reason = change(declared.MODULE_ENTRY, "Module._call_impl")
    in_place = Double()
    aot_glue.compile_in_place(in_place, backend="aot_eager")
    for compiled in (aot_glue.compile(Double(), backend="aot_eager"), in_place):
        torch._dynamo.reset()
        compiled(X)
        assert_close(run_on("specialised", functools.partial(compiled, X)), X * 2)
        assert reason in reasons(compiled)
    assert paths(warm(lambda x: x * 2, X)) == ["direct"]


def test_compiling_in_place(change):
    reason, module = change(declared.IN_PLACE, "Module.compile"), Double()
    aot_glue.compile_in_place(module, backend="aot_eager")
    module(X)
    assert_close(run_on("stock", lambda: module(X)), X * 2)
    assert paths(module) == ["stock"] and reason in reasons(module)


def test_the_specialised_wrapper(change):
    reason = change(declared.WRAPPER, "_create_runtime_wrapper")
    compiled = warm(lambda x: x * 2, X)
    assert_close(run_on("stock", lambda: compiled(X)), X * 2)
    assert paths(compiled) == ["stock"] and reason in reasons(compiled)


def test_a_function_that_two_features_name(edit):
    edit("torch._dynamo.eval_frame:DisableContext.__call__")
    assert features_that_are_off() == [declared.DIRECT_ENTRY.name, declared.WRAPPER.name]


def test_the_lean_training_function(change):
    reason, x = change(declared.TRAINING, "BackwardCFunction.apply"), X.clone().requires_grad_()
    compiled = warm(lambda x: x.sin(), x)
    for _ in range(2):
        result = run_on("direct", lambda: compiled(x)).sum()
        assert ran("_backward_impl", result.backward)
    assert_close(x.grad, 2 * X.cos())
    assert reason in reasons(compiled)


@pytest.mark.parametrize("needs_grad", [False, True])
def test_the_lean_wrapping_of_subclasses(change, line, needs_grad):
    reason = change(declared.SUBCLASSES, "DTensor.__tensor_unflatten__")
    x = put(GRID, line, Replicate()).requires_grad_(needs_grad)
    compiled = warm(lambda x: x * 2, x)
    for _ in range(3):
        result = run_on("direct", lambda: compiled(x))
        assert_close(result.to_local(), GRID * 2)
        assert ran("__post_init__", lambda: compiled(x))
        if needs_grad:
            grads, frames = frames_of(functools.partial(torch.autograd.grad, result, x, x.detach()))
            assert "_backward_impl" in {name for _, name in frames}
            assert_close(grads[0].to_local(), GRID * 2)
    assert reason in reasons(compiled) and "is off" not in reasons(warm(lambda x: x + 1, X))


def test_editing_inductors_code(change):
    reason = change(declared.INDUCTOR_CODE, "CompiledFxGraph.__call__")
    square = X.view(2, 2)
    compiled = warm(lambda x: x @ x, square, backend="inductor")  # which needs no C++ build
    assert_close(run_on("direct", lambda: compiled(square)), square @ square)
    assert any(file.endswith("__call__.py") for file, _ in frames_of(lambda: compiled(square))[1])
    assert reason in reasons(compiled)


def test_the_lean_dtensor_guard(change, line):
    reason = change(declared.DTENSOR_GUARDS, "GuardBuilder.DTENSOR_SPEC_MATCH")
    compiled = aot_glue.compile(lambda x: x / x.shape[0], backend="aot_eager", dynamic=False)
    for rows in (12, 13):  # this rank has six either way
        x = DTensor.from_local(torch.ones(6), line, [Shard(0)], shape=torch.Size([rows]), stride=(1,))
        assert_close(compiled(x).to_local(), torch.ones(6) / rows)
    assert ran("guard_fn", lambda: compiled(x)) and reason in reasons(compiled)


def test_taking_dtensor_views_after_the_graph(change, line):
    def outcome(compiled):
        try:
            return compiled(x).to_local().tolist()
        except RuntimeError as error:
            return str(error)

    reason, x = change(declared.DTENSOR_VIEWS, "set_example_value"), put(GRID, line, Replicate())
    ours, theirs = (make(lambda x: x[:, :2], backend="aot_eager") for make in (aot_glue.compile, torch.compile))
    assert outcome(ours) == outcome(theirs) and reason in reasons(ours)


def async_input():
    return AsyncCollectiveTensor(X.clone()).requires_grad_()


def test_the_repair_of_async_inputs(edit, monkeypatch):
    edit("torch._functorch._aot_autograd.frontend_utils:process_inputs")
    edited = torch._functorch._aot_autograd.frontend_utils.process_inputs
    monkeypatch.setattr("torch._functorch.aot_autograd.process_inputs", functools.wraps(edited)(plain_wrapper(edited)))
    assert features_that_are_off() == [declared.ASYNC_INPUTS.name]
    compiled = aot_glue.compile(lambda x: x * 2, backend="aot_eager")
    with pytest.warns(RuntimeWarning, match="process_inputs.*may drop the gradient"):
        assert_close(compiled(async_input()), X * 2)
    assert "process_inputs" in reasons(compiled)


def plain_wrapper(function):
    return lambda *args, **kwargs: function(*args, **kwargs)


@pytest.mark.parametrize("says_what_it_wraps", [False, True])
def test_wrappers_are_welcome_where_they_do_no_harm(monkeypatch, says_what_it_wraps):
    for place in (*declared.ASYNC_INPUTS.may_be_wrapped, *declared.SUBCLASSES.may_be_wrapped):
        wrapper = plain_wrapper(stock := fingerprint.stored_at(place))
        monkeypatch.setattr(
            *fingerprint.locate(place), functools.wraps(stock)(wrapper) if says_what_it_wraps else wrapper
        )
    assert features_that_are_off() == []
    assert aot_glue.compile(lambda x: x * 2, backend="aot_eager")(async_input()).requires_grad


def test_no_feature_is_off_while_we_compile_or_fx_traces():
    found = []

    def backend(graph, _):
        found.append(features_that_are_off())
        return graph

    warm(lambda x: x * 2, async_input(), backend=backend)
    torch.fx.symbolic_trace(lambda x: found.append(features_that_are_off()) or x)
    assert found == [[], []]


def test_no_feature_is_off_beside_the_sibling_packages():
    code = """
        import compiled_autograd_tls, dtensor_dispatch
        from aot_glue._torch_places import FEATURES
        dtensor_dispatch.enable(strict=True)
        compiled_autograd_tls.install()
        print([reason for feature in FEATURES if (reason := feature.why_off())])
    """
    assert run_code(FAKE_MESH, code).stdout.strip() == "[]"


def test_a_torch_that_lacks_a_name_is_an_untested_one():
    code = """
        import torch, torch._dynamo, aot_glue
        del torch._dynamo.types.FrameExecStrategy  # torch's own modules have imported it already
        compiled = aot_glue.compile(lambda x: x * 2, backend="aot_eager")
        print(*aot_glue.explain(compiled))
    """
    done = run_code(code)
    assert "stock" in done.stdout and "FrameExecStrategy" in done.stdout and "leaves the work" in done.stderr


def test_the_readme_says_what_each_feature_replaces():
    section = (ROOT / "packages/aot-glue/README.md").read_text().partition("## When torch changes")[2]
    rows = re.findall(r"^\| (.+?) \|(.*?)\|", section.partition("\n## ")[0], re.MULTILINE)[1:]
    assert {name.lower(): re.findall("`(.+?)`", cell) for name, cell in rows} == {
        feature.name.lower(): [place.partition(":")[2] for place in feature.replaces] for feature in declared.FEATURES
    }
