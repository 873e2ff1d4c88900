"""What is measured. Each case gives its work for the variants that it has, as functions to call."""

import functools
import importlib.util
import itertools
import types
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import aot_glue
import by_hand
from llama import Llama, next_token_loss, sequence_parallel, tensor_parallel

Work = Callable[[], object]


class Case(NamedTuple):
    name: str
    plain: Work | None  # one rank's arithmetic on plain tensors
    stock: Work  # timed with dtensor-dispatch off
    ours: Work | None = None  # timed with it on; by default the same work
    spmd_types: Work | None = None
    by_hand: Work | None = None  # plain tensors, with collectives written by hand
    calls: int | None = None  # time exactly this many, one by one, for work that is never the same twice
    merges: bool = False  # ours has `merge_collectives`


def sharded(local: torch.Tensor, mesh: DeviceMesh, placement: object = None) -> DTensor:
    return DTensor.from_local(local.clone(), mesh, [placement or Shard(0)])


def ops(mesh: DeviceMesh) -> Iterator[Case]:
    x, weight = torch.randn(8, 8), torch.randn(8, 8)
    wrapped = sharded(x, mesh), sharded(weight, mesh, Replicate())
    functions = {
        "add": lambda x, _: x + x,
        "multiply by a number": lambda x, _: x * 0.5,
        "matmul": torch.mm,
        "linear": F.linear,
        "view": lambda x, _: x.view(-1, 4, 2),
        "softmax": lambda x, _: x.softmax(1),
        "cat": lambda x, _: torch.cat([x, x], 1),
    }
    for name, function in functions.items():
        typed = _with_spmd_types(mesh, function, x, weight)
        yield Case(name, functools.partial(function, x, weight), functools.partial(function, *wrapped), None, typed)


def boundary(mesh: DeviceMesh) -> Iterator[Case]:
    x, group = torch.randn(8, 8), mesh.get_group()
    tracked, terms = sharded(x, mesh).requires_grad_(), sharded(x, mesh, Partial())
    yield Case("from_local", lambda: x.view_as(x), lambda: DTensor.from_local(x, mesh, [Shard(0)]))
    yield Case("to_local, with grad", lambda: x.view_as(x), lambda: tracked.to_local())

    def reduce() -> DTensor:
        return terms.redistribute(mesh, [Replicate()])

    yield Case("all-reduce", lambda: dist.all_reduce(x.clone(), group=group), reduce, None, _spmd_all_reduce(mesh, x))


def optimizers(mesh: DeviceMesh) -> Iterator[Case]:
    def step(wrap: Callable[[torch.Tensor], torch.Tensor], **options: bool) -> Work:
        parameters = [torch.nn.Parameter(wrap(torch.randn(8, 8 * (1 + index % 3)))) for index in range(100)]
        for parameter in parameters:
            parameter.grad = torch.ones_like(parameter)
        return torch.optim.AdamW(parameters, **options).step

    for name, options in (("loop", {"foreach": False}), ("foreach", {"foreach": True}), ("fused", {"fused": True})):
        yield Case(f"AdamW, {name}", step(torch.clone, **options), step(lambda x: sharded(x, mesh), **options))


def _training(model: torch.nn.Module, lengths: Iterator[int], batch: int = 1) -> Work:
    def step() -> None:
        model.zero_grad()
        next_token_loss(model, torch.zeros(batch, next(lengths) + 1, dtype=torch.long)).backward()

    return step


def _with_adamw(model: torch.nn.Module) -> Work:
    optimizer, backward = torch.optim.AdamW(model.parameters()), _training(model, itertools.repeat(64))
    return lambda: (backward(), optimizer.step())


def _decoding(model: torch.nn.Module) -> Work:
    return functools.partial(torch.no_grad()(model), torch.zeros(1, 1, dtype=torch.long))


def steps(mesh: DeviceMesh) -> Iterator[Case]:
    def case(name: str, shard: Callable[..., torch.nn.Module], width: int, length: int | None) -> Case:
        rewritten = getattr(by_hand, shard.__name__)(Llama(width, share=mesh.size()), mesh)
        models = Llama(width, share=mesh.size()), shard(Llama(width), mesh), rewritten
        works = [_training(model, itertools.repeat(length)) if length else _decoding(model) for model in models]
        return Case(name, plain=works[0], stock=works[1], by_hand=works[2])

    yield case("tensor parallel, width 64", tensor_parallel, 64, 16)
    yield case("the same, merged collectives", tensor_parallel, 64, 16)._replace(merges=True)
    yield case("sequence parallel, width 64", sequence_parallel, 64, 16)
    demos = _with_adamw(Llama(share=mesh.size())), _with_adamw(sequence_parallel(Llama(), mesh))
    yield Case("the demo: sequence parallel, AdamW", *demos)
    yield case("one token, width 64", tensor_parallel, 64, None)
    yield case("tensor parallel, width 256", tensor_parallel, 256, 64)
    yield case("tensor parallel, width 1024", tensor_parallel, 1024, 128)


def new_shapes(mesh: DeviceMesh) -> Iterator[Case]:
    weight = sharded(torch.randn(8, 8), mesh)
    inputs = iter([sharded(torch.randn(2 * rows, 8), mesh, Replicate()) for rows in range(20, 120)])
    plain = functools.partial(F.linear, torch.randn(140, 8), torch.randn(8, 8))
    yield Case("linear", plain, lambda: F.linear(next(inputs), weight), calls=40)
    model = sequence_parallel(Llama(), mesh)
    stock, ours = (_training(model, itertools.count(18, 4)) for _ in range(2))
    yield Case(
        "sequence parallel step", _training(Llama(share=mesh.size()), itertools.repeat(34)), stock, ours, calls=9
    )


def compiled_calls(mesh: DeviceMesh) -> Iterator[Case]:
    def case(name: str, function: Callable[..., object], *wrapped: torch.Tensor) -> Case:
        def own_copy() -> Callable[..., object]:  # Dynamo caches by code object
            return types.FunctionType(function.__code__.replace(), function.__globals__)

        plain = [x.to_local() if isinstance(x, DTensor) else x for x in wrapped]
        compiled = (functools.partial(compiler(own_copy()), *wrapped) for compiler in (torch.compile, aot_glue.compile))
        return Case(name, functools.partial(function, *plain), *compiled)

    x, y = torch.randn(8, 8), torch.randn(8, 8)
    yield case("plain tensors", lambda x, y: x * y + 1, x, y)
    yield case("four views", lambda x, y: (x + y, x[0], x.t(), y[2:], y.view(-1)), x, y)
    yield case("two DTensors", lambda x, y: x * y + 1, sharded(x, mesh), sharded(y, mesh))


def _with_spmd_types(
    mesh: DeviceMesh, function: Callable[..., object], x: torch.Tensor, weight: torch.Tensor
) -> Work | None:
    """With its checker off, which is how it is meant to run in production."""
    if importlib.util.find_spec("spmd_types") is None:
        return None
    import spmd_types as spmd

    x, weight = x.clone(), weight.clone()
    spmd.assert_type(x, {mesh.get_group(): spmd.V})
    spmd.assert_type(weight, {mesh.get_group(): spmd.R})
    return functools.partial(function, x, weight)


def _spmd_all_reduce(mesh: DeviceMesh, x: torch.Tensor) -> Work | None:
    if importlib.util.find_spec("spmd_types") is None:
        return None
    import spmd_types as spmd

    return functools.partial(spmd.all_reduce, x, mesh.get_group(), src=spmd.P, dst=spmd.R)


SUITES = {
    "ops": ops,
    "boundary": boundary,
    "optimizers": optimizers,
    "steps": steps,
    "new shapes": new_shapes,
    "compiled calls": compiled_calls,
}
