"""The specialised wrapper, against torch.compile."""

import contextlib
import random
import sys
import weakref

import pytest
import torch
from torch._dynamo.utils import counters
from torch.testing import assert_close

import aot_glue
from support.compiled import TORCH, paths, run_on, warm
from support.dtensors import describe
from support.programs import run_code

VIEWS = ["[1]", "[:, 1:3]", "[..., ::2]", ".t()", ".view(-1)", ".unsqueeze(1)", ".permute(1, 0)", ".transpose(0, 1)"]
VIEWS += [".diagonal()", ".detach()", "[:1].expand(3, 4)", "[:1].squeeze()", ".chunk(2)[1]", ".view(2, 8)[1]", ""]
# By version and seed, the errors of torch.compile itself.
STOCK_FAULTS = {
    ((2, 11), 29): "does not require grad",  # it cannot trace the backward
    ((2, 12), 36): "refers to a single memory location",  # it copies a gradient into the strides of an expanded output
}


def generated_source(rng):
    lines = ["def function(x, y, z):", "    middle = x * y"]
    lines += rng.sample(["    z.mul_(2)", "    z[0].add_(1)", "    z.add_(middle)", "    pass", "    pass"], 1)
    if rng.random() < 0.2:
        lines.append(f"    torch.set_grad_enabled({rng.random() < 0.5})")
    outputs = [rng.choice(["x", "y", "z", "middle", "middle"]) + rng.choice(VIEWS) for _ in range(rng.randint(1, 4))]
    return "\n".join([*lines, f"    return (middle + z).sin(), {', '.join(outputs)}"])


def observe(compiled, needs_grad, mode, path=None):
    torch.manual_seed(1)
    leaves = [torch.randn(8, 4, requires_grad=flag) for flag in needs_grad]
    inputs = [leaves[0][4:], leaves[1][:4], leaves[2][:4].clone()]
    with mode():
        outputs = run_on(path, lambda: compiled(*inputs)) if path else compiled(*inputs)
        grad_mode = torch.is_grad_enabled()
    tensors = [*leaves, *inputs, *outputs]
    aliasing = [[a is b or a._base is b or torch._C._is_alias_of(a, b) * 2 for b in tensors] for a in outputs]
    facts = describe([outputs, inputs]), aliasing, grad_mode, [t.is_inference() or t._version for t in tensors]
    if recorded := [output.sum() for output in outputs if output.grad_fn and mode is torch.enable_grad]:
        sum(recorded).backward()
    return facts, describe([leaf.grad for leaf in leaves])


@pytest.mark.parametrize(("seed", "backend"), [(seed, "aot_eager" if seed > 3 else "inductor") for seed in range(40)])
def test_mixes_of_views_mutations_and_grad_modes(seed, backend):
    rng = random.Random(seed)
    source, needs_grad = generated_source(rng), [rng.random() < 0.5 for _ in range(3)]
    mode = rng.choice([torch.enable_grad] * 3 + [torch.no_grad, torch.inference_mode])
    print(source, needs_grad, mode)

    def build(compiler):
        exec(source, scope := {"torch": torch})
        return compiler(scope["function"], backend=backend, dynamic=seed % 5 == 4)

    if fault := STOCK_FAULTS.get((TORCH, seed)):
        ours = build(aot_glue.compile)
        for compiled in (build(torch.compile), ours, ours):
            with pytest.raises(RuntimeError, match=fault):
                observe(compiled, needs_grad, mode)
        return
    expected, ours = observe(build(torch.compile), needs_grad, mode), build(aot_glue.compile)
    for path in (None, "direct", "direct"):
        assert observe(ours, needs_grad, mode, path) == expected


def test_a_view_of_an_input_at_another_offset():
    compiled = warm(lambda x: (x * 2, x[1], x.t()[2:]), torch.zeros(4, 4), backend="inductor")
    base = torch.randn(8, 4)
    _, row, columns = run_on("direct", lambda: compiled(base[4:]))
    base.add_(1)
    assert row._base is columns._base is base and row._version == 1
    assert_close((row, columns), (base[5], base[4:].t()[2:]))


@pytest.mark.parametrize("needs_grad", [False, True])
def test_an_error_in_the_graph_comes_through_and_restores_the_modes(needs_grad):
    table = torch.ones(4, 2, requires_grad=needs_grad)
    compiled = warm(lambda ids: table[ids] + 1, torch.tensor([1, 2]))
    with pytest.raises(IndexError, match="index 99 is out of bounds"):
        compiled(torch.tensor([1, 99]))
    assert torch.is_grad_enabled() and not torch._C._is_view_replay_enabled()
    run_on("direct", lambda: compiled(torch.tensor([0, 3])))


def test_what_cannot_be_specialised_runs_on_stock_and_says_why():
    compiled = warm(lambda x: x + 1, torch.ones(2), backend="eager")
    assert_close(compiled(torch.ones(2)), torch.full((2,), 2.0))
    assert "stock (the backend does not use AOTAutograd)" in str(aot_glue.explain(compiled)[0])


def test_mutated_inputs_that_alias_each_other():
    def function(a, b):
        return a.add_(1) + b

    compiled = aot_glue.compile(function, backend="aot_eager")
    for _ in range(3):
        ours, theirs = torch.zeros(4), torch.zeros(4)
        assert_close((compiled(ours[:3], ours[1:]), ours), (function(theirs[:3], theirs[1:]), theirs))
    run_on("stock", lambda: compiled(ours[:3], ours[1:]))
    assert paths(compiled) == ["stock"]


def test_autocast():
    x = torch.randn(4, 4, requires_grad=True)

    def step(compiled):
        with torch.autocast("cpu"):
            result = compiled(x)
        return result, torch.autograd.grad(result.sum(), x)

    theirs = torch.compile(lambda x: (x @ x).float().softmax(0) @ x, backend="aot_eager")
    ours = aot_glue.compile(lambda x: (x @ x).float().softmax(0) @ x, backend="aot_eager")
    step(ours)
    assert describe(run_on("direct", lambda: step(ours))) == describe(step(theirs))


@pytest.fixture
def trained():
    x = torch.randn(4, requires_grad=True)
    compiled = aot_glue.compile(lambda x: x.sin().exp(), backend="aot_eager")
    for _ in range(2):
        compiled(x * 1).sum().backward()
    return lambda x: run_on("direct", lambda: compiled(x)), x


def test_retain_graph_and_a_second_backward(trained):
    compiled, x = trained
    loss = compiled(x * 1).sum()
    assert_close(torch.autograd.grad(loss, x, retain_graph=True), torch.autograd.grad(loss, x))
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_version_checks_and_saved_tensor_hooks(trained):
    compiled, x = trained
    loss = compiled(middle := x * 1).sum()
    middle.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.shape, torch.zeros):
        loss = compiled(x * 1).sum()
    assert not torch.autograd.grad(loss, x)[0].any()


def test_backward_frees_what_was_saved_and_refuses_double_backward(trained):
    compiled, x = trained
    saved = weakref.ref(middle := x * 1)
    loss = compiled(middle).sum()
    del middle
    loss.backward()
    assert saved() is None
    with pytest.raises(RuntimeError, match="double backward"):
        torch.autograd.grad(compiled(x * 1).sum(), x, create_graph=True)[0].sum().backward()


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad])
def test_a_transformers_model(mode):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=32, num_attention_heads=2, num_hidden_layers=1
    )
    model, tokens = LlamaForCausalLM(config), torch.randint(32, (2, 5))

    def step(compiled):
        with mode():
            output = compiled(tokens, labels=tokens, use_cache=False)
        return output.logits, output.loss.requires_grad and torch.autograd.grad(output.loss, list(model.parameters()))

    ours, theirs = (make(model, backend="aot_eager", fullgraph=True) for make in (aot_glue.compile, torch.compile))
    step(ours)
    assert describe(run_on("direct", lambda: step(ours))) == describe(step(theirs))
    assert counters["stats"]["unique_graphs"] == 2


def test_the_backend_by_name_on_a_cold_and_a_warm_cache(tmp_path):
    code = """
        import torch
        x = torch.ones(4, 4, requires_grad=True)
        compiled = torch.compile(lambda x: (x @ x, x[1]), backend="aot_glue", mode="default")
        for _ in range(3):
            sum(result.sum() for result in compiled(x)).backward()
        import aot_glue
        hits = torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]
        print(aot_glue.explain(compiled)[0].path, x.grad.sum().item(), hits)
    """
    runs = [run_code(code, TORCHINDUCTOR_CACHE_DIR=tmp_path).stdout.split() for _ in range(2)]
    assert runs == [["specialised", "396.0", "0"], ["specialised", "396.0", "1"]]


@pytest.mark.parametrize("function, switches", [(lambda x: x * x + 1, False), (lambda x: (x @ x).sin(), True)])
def test_grad_mode_is_switched_off_only_for_a_graph_that_could_tell(function, switches):
    x, called = torch.randn(4, 4), set()
    compiled = warm(function, x, backend="inductor")
    expected = torch.compile(function)(x)
    sys.setprofile(lambda _, event, callee: event == "c_call" and called.add(callee.__name__))
    try:
        result = compiled(x)
    finally:
        sys.setprofile(None)
    assert ("_set_grad_enabled" in called) == switches and result.equal(expected) and torch.is_grad_enabled()


@pytest.mark.parametrize("hooked", [False, True])
def test_explain_says_when_the_lean_backward_is_off(hooked):
    def function(x):
        y = x.sin()
        if hooked:
            y.register_hook(lambda grad: seen.append(1) or grad * 2)
        return y.cos()

    x, seen = torch.ones(3, requires_grad=True), []
    compiled = aot_glue.compile(function, backend="aot_eager", fullgraph=True)
    with torch._dynamo.compiled_autograd._enable(lambda graph: graph) if hooked else contextlib.nullcontext():
        for _ in range(2):
            compiled(x).sum().backward()
    reasons = [explanation.reason for explanation in aot_glue.explain(compiled)]
    assert any("the lean backward is off, as the graph has hooks" in reason for reason in reasons) == hooked
    assert_close(x.grad, -(2 + 2 * hooked) * x.sin().sin() * x.cos())
