"""A module's forward is entered directly only while calling the module is just that."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close

import aot_glue
from support.compiled import paths, run_on, same_as_stock, warm

X = torch.arange(4.0)


def new_module():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.full((4,), 2.0))

        def forward(self, x):
            return x * self.weight

    return Scale()


def raised(result):
    """What applies to every module also applies to the graph's, which returns a tuple."""
    return result + 1 if isinstance(result, torch.Tensor) else result


def plus_one(method):
    return lambda *args, **kwargs: raised(method(*args, **kwargs))


def replacing(name, holder):
    def change(module, patch):
        patch.setattr(holder(module), name, plus_one(getattr(holder(module), name)))

    return change


def swapping_class(name):
    def change(module, patch):
        module.__class__ = type("Swapped", (type(module),), {name: plus_one(getattr(type(module), name))})

    return change


CHANGES = {
    **{
        f"{name} of {where}": replacing(name, holder)
        for name in ("forward", "_call_impl", "__call__")
        for where, holder in (("the instance", lambda module: module), ("its class", type))
    },
    **{f"{name} of a new class": swapping_class(name) for name in ("forward", "_call_impl", "__call__")},
    "_call_impl of nn.Module": replacing("_call_impl", lambda _: nn.Module),
    "another module's _call_impl": lambda module, patch: patch.setattr(module, "_call_impl", nn.Tanh()._call_impl),
    "parametrize": lambda module, _: parametrize.register_parametrization(module, "weight", nn.Tanh()),
    "compile": lambda module, _: module.compile(backend=lambda graph, _: lambda *args: [graph(*args)[0] + 1]),
    "a pre-hook": lambda module, _: module.register_forward_pre_hook(lambda _, args: args[0] + 1),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("when", ["before compiling", "after warming up"])
def test_a_change_to_how_a_module_is_called(change, when):
    @same_as_stock
    def results(compile, run_direct):
        module = new_module()
        with pytest.MonkeyPatch.context() as patch:
            if when == "before compiling":
                change(module, patch)
            compiled = compile(module, backend="aot_eager")
            compiled(X)
            if when == "after warming up":
                run_direct(lambda: compiled(X))
                change(module, patch)
            return compiled(X), compiled(X)

    assert_close(*results)


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_global_hooks():
    @same_as_stock
    def results(compile, run_direct):
        compiled = compile(new_module(), backend="aot_eager")
        compiled(X)
        with nn.modules.module.register_module_forward_hook(lambda _, args, result: raised(result)):
            hooked = compiled(X)
        return hooked, run_direct(lambda: compiled(X))

    assert_close(results, (X * 2 + 2, X * 2))


def test_a_class_swap_that_changes_nothing_stays_direct():
    module = new_module()
    compiled = warm(module, X)
    module.__class__ = type("Sharded", (type(module),), {})
    compiled(X)
    assert_close(run_on("direct", lambda: compiled(X)), X * 2)


def test_explain_names_a_changed_call():
    module = new_module()
    compiled = warm(module, X)
    module._call_impl = plus_one(module._call_impl)
    assert paths(compiled) == ["specialised"] and "called has changed" in aot_glue.explain(compiled)[0].reason


def test_a_lazy_module():
    module = nn.LazyLinear(3)
    compiled = warm(module, X)
    assert_close(run_on("specialised", lambda: compiled(X)), module(X))
    assert paths(compiled) == ["specialised"]
