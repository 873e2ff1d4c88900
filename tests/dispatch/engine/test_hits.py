"""What makes a hit quick: unboxed kernels and versions of specs. Tensors are still freed as on stock."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import dtensor_dispatch
from support.dtensors import GRID, assert_as_stock, declined, on_stock, put, replayed
from support.programs import FAKE_MESH, run_code

# One call for each unboxed signature.
CALLS = {
    "detach": lambda x, y: x.detach(),
    "mul": lambda x, y: x * y,
    "pow": lambda x, y: x**3,
    "sub": lambda x, y: torch.sub(x, y, alpha=2),
    "addmm": lambda x, y: torch.addmm(x, x, y, beta=2, alpha=3),
    "div_": lambda x, y: x.clone().div_(y + 1),
    "sub_": lambda x, y: x.clone().sub_(y, alpha=2),
    "mul out": lambda x, y: torch.mul(x.detach(), y, out=y.clone()),
    "sub out": lambda x, y: torch.sub(x.detach(), y, alpha=2, out=y.clone()),
    "view": lambda x, y: x.view(2, -1),
    "expand": lambda x, y: x.expand(2, 4, 4),
    "permute": lambda x, y: x.permute(1, 0),
    "unsqueeze": lambda x, y: x.unsqueeze(1),
    "transpose": lambda x, y: x.transpose(0, 1),
    "select": lambda x, y: x.select(1, 2),
    "slice": lambda x, y: x[:, 1::2],
    "split": lambda x, y: x.split(3, 1),
    "chunk": lambda x, y: x.chunk(2, 1),
    "mean": lambda x, y: x.mean(1, keepdim=True, dtype=torch.float64),
    "log_softmax": lambda x, y: x.log_softmax(1),
    "clone": lambda x, y: x.t().clone(memory_format=torch.contiguous_format),
}


def owners(*dtensors):
    return [(sys.getrefcount(t), t._use_count()) for x in dtensors for t in (x, x._local_tensor)]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", CALLS)
def test_an_unboxed_call_is_as_stock_and_keeps_no_reference(line, name, mode):
    with mode():
        x, y = put(GRID, line, Replicate()).detach().requires_grad_(), put(GRID.t(), line, Replicate())
        assert_as_stock(lambda: CALLS[name](x, y))
        gc.collect()
        before = owners(x, y)
        with replayed():
            CALLS[name](x, y)
    assert owners(x, y) == before


def test_an_op_that_raises_keeps_no_reference(line):
    x = put(GRID.long(), line, Shard(0))
    before = owners(x)
    for call in (lambda: x.mul_(0.5), lambda: x.view(3, 3), lambda: x.softmax(5)):
        with pytest.raises((RuntimeError, IndexError)):
            call()
    gc.collect()
    assert owners(x) == before


@pytest.mark.parametrize("keep", [torch.sin, torch.t])
def test_an_argument_that_autograd_keeps_stays_the_same_object(line, keep):
    x = put(GRID, line, Shard(0)).detach().requires_grad_() * 2
    x.note, reference, result = "mine", weakref.ref(x), keep(x)
    del x
    gc.collect()
    assert (result._base if result._is_view() else result.grad_fn._saved_self).note == "mine"
    del result
    assert reference() is None


def test_threads_that_share_arguments_leave_their_counts_alone(line):
    x, y = put(GRID, line, Shard(0)).detach().requires_grad_(), put(GRID, line, Shard(0))

    def work(_):
        for _ in range(2000):
            (x * y + y).t(), y.t().softmax(0), y.chunk(2, 1)

    work(0)
    before = owners(x, y)
    with replayed(), ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert owners(x, y) == before


def test_an_op_while_python_exits_keeps_its_argument():
    code = """
        import os, sys, dtensor_dispatch
        dtensor_dispatch.enable(strict=True)

        class Late:
            def __del__(self, count=sys.getrefcount, write=os.write):
                before = count(self.x)
                self.x.zero_()
                write(1, b"kept" if count(self.x) >= before else b"lost")

        late = Late()
        late.x = x.clone().zero_()
    """
    assert "kept" in run_code(FAKE_MESH, code).stdout


@pytest.mark.parametrize("made_by_us", [True, False])
@pytest.mark.parametrize("write", [setattr, object.__setattr__, lambda spec, name, new: vars(spec).update({name: new})])
def test_a_warm_spec_that_changes_is_read_again(line, made_by_us, write):
    with on_stock():
        x = put(GRID, line, Replicate())
    x = x + 1 if made_by_us else x
    for _ in range(3):
        assert x.neg().placements == (Replicate(),)
    write(x._spec, "placements", (Partial(),))
    assert_as_stock(x.detach)
    assert x.detach().placements[0].is_partial()
    assert (put(GRID, line, Replicate()) + 1).placements == (Replicate(),)


def test_a_warm_spec_outlives_its_cache_entry(line):
    x, limit = put(GRID, line, Shard(0)), dtensor_dispatch.stats().limit
    dtensor_dispatch.set_cache_limit(4)
    try:
        for rows in range(1, 6):
            assert_as_stock(x.neg, times=3)
            for columns in range(1, 6):
                put(torch.ones(rows, columns), line, Replicate()).neg()
            gc.collect()
    finally:
        dtensor_dispatch.set_cache_limit(limit)


def test_a_handler_for_a_warm_op_is_noticed(line, monkeypatch):
    x, dispatcher = put(GRID, line, Shard(0)), DTensor._op_dispatcher
    for replaces in (False, True):
        with monkeypatch.context() as patch:
            x.neg(), x.neg()
            if replaces:
                patch.setattr(dispatcher, "_custom_op_handlers", dict(dispatcher._custom_op_handlers))
            patch.setitem(dispatcher._custom_op_handlers, torch.ops.aten.neg.default, lambda op, args, kwargs: args[0])
            with dtensor_dispatch.enabled(strict=False), declined("custom handler"):
                assert torch.equal(x.neg().to_local(), x.to_local())


def test_freeing_a_dtensor_frees_all_that_it_holds(line):
    class Held:
        def __call__(self, grad):
            return grad

    for hooked in (False, True):
        x, held, called = put(GRID, line, Shard(0)) + 1, Held(), []
        view = x.t()
        if hooked:
            x.requires_grad_().register_hook(held)
        else:
            x.note = held
        references = [weakref.ref(one, called.append) for one in (x, x._local_tensor, view, held)]
        del x, held
        assert not called
        del view
        assert len(called) == len(references)
