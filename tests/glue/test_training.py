"""The lean forward and backward, against torch's autograd function."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.output_code import CompiledFxGraph
from torch.testing._internal.two_tensor import TwoTensor

import aot_glue
from support.compiled import run_lean_backward, run_on, same_as_stock
from support.dtensors import describe


def leaf(*shape):
    return torch.linspace(1, 2, torch.Size(shape).numel()).view(shape).clone().requires_grad_()


def trained(compile, function, make_input, **options):
    compiled = compile(function, **{"backend": "aot_eager", **options})
    for _ in range(2):
        compiled(make_input()).sum().backward()
    return compiled


@pytest.mark.parametrize("dynamic", [False, True])
def test_outputs_of_every_kind(dynamic):
    def function(x, buffer):
        middle = x.sin()
        buffer.add_(x)
        return x.argmax(), (x * 2).view(-1), 3, middle[0], middle.t(), x[1], x.cos().detach(), x.exp()

    def step(compiled, run=lambda call: call()):
        x = leaf(3, 5)
        results = compiled(x, buffer := x * 1)
        loss = sum(result.sum() for result in (*results, buffer) if getattr(result, "requires_grad", False))
        return describe([results, buffer, run(lambda: torch.autograd.grad(loss, x))])

    ours, theirs = (make(function, backend="aot_eager", dynamic=dynamic) for make in (aot_glue.compile, torch.compile))
    step(ours)
    assert run_on("direct", lambda: step(ours)) == step(ours, run_lean_backward) == step(theirs)


def test_saved_tensors_are_marked_as_dynamic():
    @same_as_stock
    def marks(compile, run_direct):
        compiled = trained(compile, lambda x: x.sin().exp().cos(), lambda: leaf(3, 5), dynamic=True)
        result = run_direct(lambda: compiled(leaf(4, 6)))
        return [vars(saved) for saved in result.grad_fn.saved_tensors]

    assert any(marks)


@pytest.mark.parametrize("dynamic", [False, True])
def test_nested_tensor_subclasses(dynamic):
    def step(compiled, run=lambda call: call()):
        parts = [leaf(3, 5).detach() * scale for scale in range(4)]
        x = TwoTensor(TwoTensor(*parts[:2]), TwoTensor(*parts[2:])).requires_grad_()
        result = compiled(x)
        [grad] = run(lambda: torch.autograd.grad(result, x, result.detach()))
        return [(t.shape, t.stride(), describe([t.a.a, t.a.b, t.b.a, t.b.b])) for t in (result, grad)]

    ours, theirs = (
        make(lambda x: x.sin() * 2, backend="aot_eager", dynamic=dynamic) for make in (aot_glue.compile, torch.compile)
    )
    step(ours)
    assert run_on("direct", lambda: step(ours)) == step(ours, run_lean_backward) == step(theirs)


def test_a_graph_with_effect_tokens(capfd):
    def function(x):
        torch.ops.aten._print("effect")
        return x.sin()

    @same_as_stock
    def found(compile, run_direct):
        compiled, x = trained(compile, function, lambda: leaf(4)), leaf(4)
        result = run_direct(lambda: compiled(x))
        return result, torch.autograd.grad(result.sum(), x), capfd.readouterr().out.count("effect")

    assert found[2] == 3


def test_determinism_cannot_be_asked_for_after_the_forward():
    @same_as_stock
    def message(compile, run_direct):
        compiled = trained(compile, lambda x: x.sin(), lambda: leaf(4))
        loss = run_direct(lambda: compiled(leaf(4))).sum()
        torch.use_deterministic_algorithms(True)
        try:
            with pytest.raises(RuntimeError) as error:
                loss.backward()
        finally:
            torch.use_deterministic_algorithms(False)
        return str(error.value)

    assert "use_deterministic_algorithms" in message


def test_the_backward_graph_can_free_what_was_saved():
    """Peak memory depends on this, and so does the reuse of memory between CUDA graphs."""

    def backward_compiler(graph, _):
        def run(args):
            copies, references = [arg.clone() for arg in args], [*map(weakref.ref, args)]
            args.clear()
            freed[:] = [reference() is None for reference in references]
            return graph(*copies)

        run._boxed_call = True
        return run

    freed = []

    @same_as_stock
    def found(compile, run_direct):
        backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=backward_compiler)
        compiled = trained(compile, lambda x: x.sin().cos().sin(), lambda: leaf(4), backend=backend)
        loss = run_direct(lambda: compiled(leaf(4) * 1)).sum()
        run_lean_backward(loss.backward) if compile is aot_glue.compile else loss.backward()
        return [*freed]

    assert len(found) > 2 and all(found[:-1])


def test_a_backward_on_another_thread():
    compiled, x = trained(aot_glue.compile, lambda x: x.sin(), lambda: leaf(4)), leaf(4)
    loss = run_on("direct", lambda: compiled(x)).sum()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(run_lean_backward, loss.backward).result()
    assert x.grad.equal(x.cos())


def test_what_inductor_puts_around_its_function_gets_every_call(monkeypatch):
    """CUDA graphs are added at this place, and tell steps apart by Dynamo's generation."""
    post_compile, calls = CompiledFxGraph.post_compile, []

    def post_compile_and_watch(graph, *args):
        post_compile(graph, *args)
        call = graph.current_callable

        def watched(inputs):
            generation = torch._dynamo.mutation_guard.GenerationTracker.generation
            calls.append((generation, graph.fx_kwargs["is_backward"], type(inputs), torch.is_grad_enabled()))
            return call(inputs)

        graph.current_callable = watched

    monkeypatch.setattr(CompiledFxGraph, "post_compile", post_compile_and_watch)

    @same_as_stock
    def found(compile, run_direct):
        compiled = trained(compile, lambda x: x * x, lambda: leaf(4), backend="inductor", mode="reduce-overhead")
        calls.clear()
        for _ in range(2):
            run_direct(lambda: compiled(leaf(4))).sum().backward()
        return [(generation - calls[0][0], *rest) for generation, *rest in calls]

    assert found == [(step, is_backward, list, False) for step in (0, 1) for is_backward in (False, True)]
