"""The ways that real models are compiled: in place, under FSDP2, and with an optimizer."""

import copy
import functools
import gc
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.testing import assert_close

import aot_glue
from support.compiled import frames_of, needs_torch, paths, run_on, same_as_stock, warm
from support.dtensors import GRID, put
from support.ranks import on_ranks
from support.training import import_benchmark


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, *, scale=2.0):
        return self.linear(x).sin() * scale


def test_a_module_compiled_in_place_is_entered_directly_until_it_has_a_hook():
    block = Block()
    plain = copy.deepcopy(block)
    assert aot_glue.compile_in_place(block, backend="aot_eager") is None
    block(GRID)
    assert_close(run_on("direct", lambda: block(GRID)), plain(GRID))
    assert paths(block) == ["direct"] and block.state_dict().keys() == plain.state_dict().keys()
    with block.register_forward_hook(lambda _, args, result: result + 1):
        assert_close(block(GRID), plain(GRID) + 1)
        assert set(paths(block)) == {"specialised"}
    block.forward = lambda x: -x
    assert_close(block(GRID), -GRID)
    with pytest.raises(TypeError, match="needs an nn"):
        aot_glue.compile_in_place(torch.sin)


def test_explain_takes_a_module_that_torch_compiled_in_place():
    block = Block()
    with pytest.raises(TypeError, match="explain needs"):
        aot_glue.explain(block)
    block.compile(backend="aot_glue")
    block(GRID)
    assert paths(block) == ["specialised"]


@on_ranks(2)
def test_blocks_under_fsdp_are_entered_directly_and_train_as_on_stock(mesh):
    def train(compile_in_place, run):
        torch.manual_seed(0), torch._dynamo.reset()
        model = nn.Sequential(Block(), Block())
        for block in model:
            compile_in_place(block, backend="aot_eager")
            fully_shard(block, mesh=mesh)
        optimizer, x = torch.optim.SGD(fully_shard(model, mesh=mesh).parameters(), lr=0.1), GRID + mesh.get_rank()
        for step in range(5):
            if step == 4:
                model[0].register_forward_hook(lambda _, args, result: result + 1)
            (run(lambda: model(x)) if step in (2, 3) else model(x)).sum().backward()
            optimizer.step(), optimizer.zero_grad()
        return model, [parameter.to_local().tolist() for parameter in model.parameters()]

    _, expected = train(nn.Module.compile, lambda call: call())
    model, trained = train(aot_glue.compile_in_place, lambda call: run_on("direct", call))
    assert trained == expected and set(paths(model[0])) == {"specialised"} and set(paths(model[1])) == {"direct"}


@pytest.mark.parametrize("shards_first", [False, True])
@on_ranks(2)
def test_so_are_those_of_transformers_whose_class_under_fsdp_has_another_forward(mesh, shards_first):
    def train(compile_in_place, run):
        torch._dynamo.reset()
        model = llama.plain()
        for block in (layers := model.model.layers[:2]):
            steps = functools.partial(compile_in_place, backend="aot_eager"), functools.partial(fully_shard, mesh=mesh)
            for step in steps[:: -1 if shards_first else 1]:
                step(block)
        model.model.layers = layers
        training = llama.Training(fully_shard(model, mesh=mesh))
        return layers, [float(run(training) if step > 1 else training()) for step in range(4)]

    llama = import_benchmark("transformers_llama")
    _, expected = train(nn.Module.compile, lambda call: call())
    layers, losses = train(aot_glue.compile_in_place, lambda call: run_on("direct", call))
    assert losses == expected and all(set(paths(block)) == {"direct"} for block in layers)


@on_ranks(1)
def test_explain_blames_hooks_only_if_they_are_not_fsdps(mesh):
    model = nn.Sequential(Block(), Block())
    for block in model:
        aot_glue.compile_in_place(block, backend="aot_eager")
    fully_shard(list(model), mesh=mesh), fully_shard(model, mesh=mesh)
    warm(lambda: model(GRID))
    assert all("FSDP2 shards the module in a list" in one.reason for one in aot_glue.explain(model[0]))
    model[0].register_forward_hook(lambda *_: None)
    assert {one.reason for one in aot_glue.explain(model[0])} == {"the module has hooks, which Dynamo must see"}


@on_ranks(1)
def test_a_hook_that_a_sharded_block_gains_during_its_forward_runs_in_that_call(mesh):
    class Growing(nn.Module):
        def forward(self, x, grows=False):
            if grows:
                add_hooks(self)
            return x * 2

    @torch.compiler.disable
    def add_hooks(block):
        nn.modules.module.register_module_forward_hook(lambda one, args, result: result * 5 if one is block else None)
        block.register_forward_hook(lambda _, args, result: result + 1)
        block.register_forward_hook(lambda _, args, kwargs, result: result * len(kwargs) * 3, with_kwargs=True)

    block = Growing()
    aot_glue.compile_in_place(block, backend="aot_eager")
    fully_shard(block, mesh=mesh)(GRID)
    run_on("direct", lambda: block(GRID))
    try:
        assert_close(block(GRID, grows=True), (GRID * 2 * 5 + 1) * 3)
    finally:
        nn.modules.module._global_forward_hooks.clear()


def test_an_optimizers_step_is_specialised():
    def train(compiler):
        weights = [nn.Parameter(GRID.clone()) for _ in range(2)]
        optimizer = torch.optim.AdamW(weights, foreach=True)
        step = compiler(lambda: optimizer.step())
        for scale in range(3):
            for weight in weights:
                weight.grad = GRID.sin() + scale
            _, frames = frames_of(step)
        return weights, step, {name for _, name in frames}

    weights, step, ran = train(lambda function: aot_glue.compile(function, backend="aot_eager"))
    assert_close(weights, train(lambda function: function)[0])
    assert set(paths(step)) == {"specialised"} and "run" in ran and "runtime_wrapper" not in ran


def test_an_optimizers_state_is_freed_with_it_and_needs_no_garbage_collection():
    @same_as_stock
    def is_freed(compile, _):
        weight = nn.Parameter(GRID.clone())
        weight.grad, optimizer = GRID.sin(), torch.optim.Adam([weight], foreach=True)
        step = compile(lambda optimizer: optimizer.step(), backend="aot_eager")
        step(optimizer), step(optimizer)
        assert compile is torch.compile or set(paths(step)) == {"specialised"}
        state = weakref.ref(optimizer.state[weight]["exp_avg"])
        gc.disable()
        try:
            del optimizer
            return state() is None
        finally:
            gc.enable()

    assert is_freed


def test_a_static_tensor_is_read_written_and_viewed():
    total = torch.zeros(4, 4)
    torch._dynamo.mark_static_address(total, guard=True)
    compiled = warm(lambda x: (total.add_(x) * 2, total[1]), GRID)
    doubled, row = run_on("direct", lambda: compiled(GRID))
    assert_close((total, doubled, row), (GRID * 2, GRID * 4, GRID[1] * 2))
    assert row._base is total


@needs_torch((2, 13), "a generated function that unwraps")
def test_many_dtensors_are_unwrapped_and_checked_at_once_and_a_changed_one_is_still_refused(line):
    tensors = [put(GRID, line, Shard(0)) for _ in range(16)]
    for tensor in tensors:
        torch._dynamo.mark_static_address(tensor, guard=True)
    compiled = warm(lambda: torch._foreach_add_(tensors, 1) and None, backend="inductor")
    for _ in range(2):
        _, frames = frames_of(compiled)
    ran = {(file.rpartition("/")[2], name) for file, name in frames}
    assert {("_input_checks.py", "run"), ("<aot-glue subclasses>", "unwrap")} <= ran
    assert_close([tensor.to_local() for tensor in tensors], [GRID[2:] + 3] * 16)
    tensors[5]._local_tensor = torch.ones(1, 4)
    with pytest.raises(AssertionError, match="expected size"):
        compiled()


@needs_torch((2, 13), "a generated function that unwraps")
def test_a_graph_is_not_given_the_inputs_that_it_never_reads(line):
    tensors = [put(GRID, line, Shard(0)) for _ in range(2)]
    compiled = warm(lambda x, y: x.add_(y) is None, *tensors, backend="inductor")
    given = []

    def note_arguments(frame, event, _):
        if event == "call" and frame.f_code.co_name == "call" and "args" in frame.f_locals:
            given.append([type(one) for one in frame.f_locals["args"]])

    before = tensors[0].to_local().clone()
    sys.setprofile(note_arguments)
    try:
        compiled(*tensors)
    finally:
        sys.setprofile(None)
    assert given == [[torch.Tensor] * 2]
    assert_close(tensors[0].to_local(), before + GRID[2:])


class Tagged(DTensor):
    @staticmethod
    def __tensor_unflatten__(*parts):
        made = DTensor.__tensor_unflatten__(*parts)
        return Tagged(made._local_tensor, made._spec, requires_grad=made.requires_grad)


@pytest.mark.parametrize("kind", ["a subclass", "nested"])
def test_an_input_that_only_looks_like_a_plain_dtensor_is_unwrapped_too(line, kind):
    x = put(GRID, line, Shard(0))
    y = (
        DTensor(x, x._spec, requires_grad=False)
        if kind == "nested"
        else Tagged(-GRID[2:], x._spec, requires_grad=False)
    )

    def innermost(tensor):
        return innermost(tensor.to_local()) if isinstance(tensor, DTensor) else tensor

    compiled = warm(lambda x, y: innermost(x) * innermost(y), x, y)
    assert_close(run_on("direct", lambda: compiled(x, y)), innermost(x) * innermost(y))


def test_a_view_of_a_static_tensor_that_was_frozen_later_is_as_on_stock():
    @same_as_stock
    def _(compile, run_direct):
        weight = GRID.clone().requires_grad_()
        torch._dynamo.mark_static_address(weight, guard=True)
        compiled = compile(lambda x: (x * weight, weight[0]), backend="aot_eager")
        compiled(GRID)
        weight.requires_grad_(False)
        return [one.requires_grad for one in compiled(GRID)]
