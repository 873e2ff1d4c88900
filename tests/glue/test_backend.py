"""torch reads from the backend of `aot_glue.compile` what it reads from that of `torch.compile`."""

import pytest
import torch
from torch import nn
from torch._dynamo.exc import BackendCompilerFailed

import aot_glue
from support.compiled import needs_torch, run_on, same_as_stock, warm

X = torch.arange(4.0)


@pytest.mark.parametrize("model", [torch.sin, nn.Tanh()], ids=["function", "module"])
def test_the_compiler_config(model):
    @same_as_stock
    def found(compile, _):
        config = compile(model, mode="reduce-overhead").get_compiler_config()
        return config["triton.cudagraphs"], compile(model, backend="aot_eager").get_compiler_config()

    assert found == (True, None)


def test_the_init_hook():
    @same_as_stock
    def calls(compile, _):
        def backend(graph, _):
            return graph

        seen = []
        backend._dynamo_backend_init = lambda: seen.append("init")
        compile(torch.sin, backend=backend)
        return seen

    assert len(calls) == hasattr(torch._dynamo.eval_frame, "_maybe_fire_backend_init")


def test_an_error_names_the_backend():
    def broken(graph, _):
        raise ValueError("no")

    @same_as_stock
    def message(compile, _):
        with pytest.raises(BackendCompilerFailed) as error:
            compile(lambda x: x + 1, backend=broken)(X)
        return str(error.value).splitlines()[0]

    assert "broken" in message


@needs_torch((2, 12), "the option `name`")
def test_a_named_region_is_entered_directly():
    compiled = warm(lambda x: x + 1, X, backend="inductor", name="region")
    assert run_on("direct", lambda: compiled(X)).equal(X + 1)


def test_parameters_can_be_swapped_after_compiling():
    @same_as_stock
    def weight(compile, _):
        module = nn.Linear(4, 1)
        with torch.no_grad():
            compile(module, backend="aot_eager")(X)
        torch.utils.swap_tensors(module.weight, nn.Parameter(torch.ones(1, 4)))
        return module.weight

    assert weight.sum() == 4


@pytest.mark.parametrize("model", [lambda x: x + 1, nn.Tanh()], ids=["function", "module"])
def test_a_disabled_compile_leaves_a_compiled_model_alone(model, monkeypatch):
    theirs = torch.compile(model, backend="aot_eager")
    kind = type(theirs)
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    assert aot_glue.compile(theirs) is theirs and type(theirs) is kind
    theirs(X)
    run_on("stock", lambda: theirs(X))
