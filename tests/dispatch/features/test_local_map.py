import collections
import functools
import importlib.util
import inspect
import random
from unittest import mock

import pytest
import torch
import torch.distributed._functional_collectives as funcol
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import local_map

import dtensor_dispatch
from support.dtensors import GRID, layouts, on_stock, put
from support.fused import assert_same_as_stock, hits, numbers, python_calls, reasons_taken_apart, same_as_stock
from support.ranks import on_ranks

S, R = [Shard(0)], [Replicate()]
Pair = collections.namedtuple("Pair", "first second")


def test_a_call_is_a_hit_with_no_python(line):
    with on_stock():
        mapped = local_map(torch.neg, S, (S,), device_mesh=line)
    x = put(GRID, line, *S)
    assert_same_as_stock(lambda: mapped(x))
    assert hits() == {"local_map": 1, "from_local": 1} and python_calls(lambda: mapped(x)) == []
    with on_stock():
        assert "_local_map_wrapped" in python_calls(lambda: mapped(x))


@on_ranks((2,), (2, 2))
def test_random_options_match_stock(mesh):
    dtensor_dispatch.enable(strict=True)
    chance, compared = random.Random(mesh.ndim), 0
    for case in range(25):
        given, wanted, out = (chance.choice(layouts(mesh, 2, partial)) for partial in (True, False, True))
        grad = chance.choice([None, (chance.choice([wanted, (Partial(),) * mesh.ndim]), None, None)])
        grad = grad if all(placement.is_replicate() for placement in wanted) else None
        mapped = local_map(
            lambda x, scale, shift, *, power: ((x * scale + shift) ** power, x + 1),
            (out, list(out)),
            (chance.choice([wanted, list(wanted)]), None, None),
            grad,
            chance.choice([None, mesh]),
            redistribute_inputs=True,
        )
        x = put(numbers(4, 8, seed=case), mesh, *given).requires_grad_()

        def run(mapped=mapped, x=x, wanted=wanted, is_async=chance.random() < 0.3):  # noqa: B008
            results = mapped(
                x.redistribute(mesh, wanted, async_op=True) if is_async else x, torch.tensor(2), 3, power=2
            )
            return results, torch.autograd.grad([one.to_local().sum() for one in results], x)

        if not same_as_stock(run, note=f"{given} as {wanted} to {out}, gradient {grad}"):
            compared += 1
            stats = dtensor_dispatch.stats()
            assert hits().get("local_map") == 1 and not stats.misses, (given, wanted, out, stats)
    assert compared >= 18, compared


@pytest.mark.parametrize(
    ("result", "out"),
    [
        (lambda x: [x, x + 1], (S, R)),
        (lambda x: {"a": x, "b": (3, x)}, (S, None, S)),
        (lambda x: Pair(x, None), (S, None)),
        (lambda x: 5, None),
        (lambda x: x + 1, None),
    ],
)
def test_any_result_is_wrapped_as_on_stock_after_one_call(line, result, out):
    function = mock.Mock(side_effect=result)
    mapped, x = local_map(function, out, (S,)), put(GRID, line, *S)
    with on_stock():
        expected = mapped(x)
    got = mapped(x)
    assert repr(got) == repr(expected) and function.call_count == 2 and hits()["local_map"] == 1


@pytest.mark.parametrize(
    ("options", "arguments", "keywords"),
    [
        ((S, (R,)), lambda x: (x,), {}),  # it would have to be redistributed
        ((S, (S, S)), lambda x: (x,), {}),
        ((S, (None,)), lambda x: (x,), {}),
        ((S, (S, S)), lambda x: (x, 2), {}),
        ((S, (S,), (None,)), lambda x: (x,), {}),
        (((S, S), (S,)), lambda x: (x,), {}),
        ((S, (S,)), lambda x: (x,), {"device_mesh": None}),
    ],
)
def test_bad_calls_raise_stocks_error(line, options, arguments, keywords):
    mapped = local_map(lambda x, *rest, **named: x, *options)
    call = functools.partial(mapped, *arguments(put(GRID, line, *S)), **keywords)
    with on_stock(), pytest.raises((AssertionError, TypeError, ValueError)) as expected:
        call()
    with pytest.raises(expected.type) as got:
        call()
    assert str(got.value) == str(expected.value)


def test_nested_arguments_and_patches_go_to_torchs_function(line):
    x = put(GRID, line, *S)
    assert_same_as_stock(lambda: local_map(lambda pair: pair[0] + pair[1], S, (S, S))([x, x]))
    assert "nested" in reasons_taken_apart() and "local_map" not in hits()
    with mock.patch.object(DTensor, "from_local", return_value="patched"):
        assert local_map(torch.neg, S)(x) == "patched"


@pytest.mark.skipif("spmd_types" not in inspect.signature(local_map).parameters, reason="this torch lacks the option")
def test_type_checking_is_left_to_torchs_function(line):
    x = put(GRID, line, *S)
    raised = same_as_stock(lambda: local_map(torch.neg, S, (S,), spmd_types=True)(x))
    assert raised is (None if importlib.util.find_spec("spmd_types") else RuntimeError)
    assert "spmd_types" in reasons_taken_apart() and "local_map" not in hits()


def test_the_profiler_sees_each_argument_unwrapped_once(line):
    mapped, x = local_map(lambda x: [x + 1], S, (S,)), put(GRID, line, *S)
    with torch.autograd.profiler.profile() as profile:
        mapped(x)
    assert [event.name for event in profile.function_events].count("_ToTorchTensor") == 1


def test_an_unusual_result_does_not_unwrap_an_argument_again(line):
    def waits():
        x = DTensor.from_local(funcol.all_reduce(GRID, "sum", line), line, S)
        with mock.patch.object(funcol, "wait_tensor", wraps=funcol.wait_tensor) as wait:
            local_map(lambda x: [x + 1], S)(x)
        return wait.call_count

    with on_stock():
        assert waits() == 1
    assert waits() == 1 and hits()["local_map"] == 1


def test_it_compiles(line):
    mapped, x = local_map(torch.neg, S, (S,), device_mesh=line), put(GRID, line, *S)
    compiled = torch.compile(lambda x: mapped(x) + 1, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(x).to_local(), mapped(x).to_local() + 1)


@pytest.mark.parametrize("kept", ["nothing", "the result", "a view of it"])
def test_only_a_result_that_no_one_else_holds_is_wrapped_without_a_view(line, kept):
    held = []

    def negate(x):
        result = -x
        held.append({"nothing": None, "the result": result, "a view of it": result.t()}[kept])
        return result

    mapped, x = local_map(negate, S, (S,)), put(GRID, line, *S)
    assert_same_as_stock(lambda: mapped(x))
    result = mapped(x)
    assert result._local_tensor._is_view() == (kept != "nothing")
    if kept == "the result":
        held[-1].unsqueeze_(0)
    assert torch.equal(result.to_local(), -x.to_local())
