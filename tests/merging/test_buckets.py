"""Partial gradients are reduced once a step, in buckets."""

import copy
import functools
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.utils import clip_grad_norm_  # bound before we are on

import dtensor_dispatch
from dtensor_dispatch._merging import choice
from support.merging import assert_close, merge, sending
from support.ranks import on_ranks
from support.truth import spread


class OldStyle(torch.optim.Optimizer):
    """It keeps an alias of each gradient until the next step."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            last, self.state[parameter]["last"] = self.state[parameter].get("last", 0), parameter.grad.data
            parameter.data.sub_(0.1 * (parameter.grad.data + last).tanh())


class Derived(torch.optim.AdamW):
    def step(self):
        super().step()


OPTIMIZERS = [
    functools.partial(torch.optim.AdamW, foreach=True),
    functools.partial(torch.optim.AdamW, foreach=False),
    functools.partial(torch.optim.AdamW, fused=True),
    functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    OldStyle,
    Derived,
]


def by_value(parameters):
    nn.utils.clip_grad_value_(parameters, 0.05)


def in_two_calls(parameters):
    parameters = list(parameters)
    norm = nn.utils.get_total_norm(tensors=[one.grad for one in parameters], foreach=True)
    nn.utils.clip_grads_with_norm_(parameters, 0.1, norm)


CLIPPINGS = [list, functools.partial(clip_grad_norm_, max_norm=0.1), in_two_calls, by_value]


def sides(mesh, make_optimizer):
    plain = nn.Sequential(nn.Linear(5, 3), nn.Tanh(), nn.Linear(3, 5)).double()
    ours = distribute_module(copy.deepcopy(plain), mesh)
    return [(model, make_optimizer(model.parameters())) for model in (ours, plain)]


def backward(mesh, ours, plain):
    x = torch.randn(2 * mesh.size(), 5, dtype=torch.float64)
    ours(spread(x, mesh, *[Shard(0)] * mesh.ndim)).square().sum().backward(), plain(x).square().sum().backward()


def assert_alike(ours, plain):
    assert_close(*([one for p in side.parameters() for one in (p.detach(), p.grad)] for side in (ours, plain)))


@pytest.mark.parametrize("has_compiler", [True, False])
@on_ranks((2,), (3,), (2, 2))
def test_any_optimizer_with_any_clipping_and_accumulation(mesh, has_compiler):
    merge(mesh, has_compiler)
    for number, make in enumerate(OPTIMIZERS):
        both, chance = sides(mesh, make), random.Random(number)
        for clip in CLIPPINGS:
            to_none = make is OldStyle or chance.random() < 0.5
            with sending(mesh.ndim, mesh):
                for model, _ in both:
                    model.zero_grad(set_to_none=to_none)
                for _ in range(chance.randint(1, 2)):
                    backward(mesh, both[0][0], both[1][0])
                for model, optimizer in both:
                    clip(model.parameters()), optimizer.step()
            assert_alike(both[0][0], both[1][0])


@on_ranks(2)
def test_a_closure_makes_the_gradients_inside_the_step(mesh):
    merge(mesh)
    x, both = torch.randn(4, 5, dtype=torch.float64), sides(mesh, torch.optim.AdamW)
    for (model, optimizer), batch in zip(both, (spread(x, mesh, Shard(0)), x), strict=True):

        def closure(model=model, batch=batch):
            model.zero_grad(set_to_none=False)
            model(batch).square().sum().backward()

        with sending(2 if batch is not x else 0, mesh):
            optimizer.step(closure), optimizer.step(closure=closure)
    assert_alike(both[0][0], both[1][0])


@on_ranks(2)
def test_gradients_keep_their_memory_and_their_aliases(mesh):
    merge(mesh)
    (ours, optimizer), (plain, reference) = sides(mesh, torch.optim.AdamW)
    backward(mesh, ours, plain)
    aliases = ours[0].weight.grad.detach(), plain[0].weight.grad
    local = ours[0].bias.grad.to_local() if mesh.get_rank() else None  # one rank alone holds it
    addresses = [one.grad.to_local().data_ptr() for one in ours.parameters()]
    for model in (ours, plain):
        clip_grad_norm_(model.parameters(), 0.1)
    assert_close(aliases[:1], aliases[1:])
    aliases[0].add_(aliases[0].sin()), aliases[1].add_(aliases[1].sin())
    optimizer.step(), reference.step()
    assert_alike(ours, plain)
    assert addresses == [one.grad.to_local().data_ptr() for one in ours.parameters()]
    assert all(one.grad.placements == (Partial(),) for one in ours.parameters())
    del local


@on_ranks(2)
def test_a_gradient_that_changes_after_clipping_is_reduced_again(mesh):
    merge(mesh)
    (ours, optimizer), (plain, reference) = sides(mesh, torch.optim.AdamW)
    for is_local in (False, True):
        backward(mesh, ours, plain)
        clip_grad_norm_(ours.parameters(), 0.1), clip_grad_norm_(plain.parameters(), 0.1)
        if is_local:
            ours[0].bias.grad.to_local().add_(mesh.get_rank()), plain[0].bias.grad.add_(1)
        else:
            backward(mesh, ours, plain)
        with sending(1, mesh):
            optimizer.step(), reference.step()
        assert_alike(ours, plain)


@on_ranks(2)
def test_a_step_that_raises_leaves_the_gradients_right(mesh):
    class Failing(torch.optim.SGD):
        def step(self):
            self.calls = getattr(self, "calls", -1) + 1
            return super().step() if self.calls else 1 / 0

    merge(mesh)
    (ours, optimizer), (plain, reference) = sides(mesh, Failing)
    backward(mesh, ours, plain)
    for one in (optimizer, reference):
        with pytest.raises(ZeroDivisionError):
            one.step()
    assert_alike(ours, plain)
    backward(mesh, ours, plain), optimizer.step(), reference.step()
    assert_alike(ours, plain)
    assert not optimizer._optimizer_step_pre_hooks and not optimizer._optimizer_step_post_hooks


@on_ranks(2)
def test_the_optimizers_own_hooks_see_partial_gradients(mesh):
    def by_hand(*_):
        dist.all_reduce(local := ours[0].bias.grad.to_local())
        ours[0].bias.grad = DTensor.from_local(local, mesh)

    merge(mesh)
    (ours, optimizer), (plain, reference) = sides(mesh, torch.optim.SGD)
    backward(mesh, ours, plain)
    alias = ours[0].weight.grad.detach()
    optimizer.register_step_pre_hook(by_hand), optimizer.register_step_post_hook(lambda *_: alias.zero_())
    with CommDebugMode() as seen:
        optimizer.step()
    reference.step(), plain[0].weight.grad.zero_()
    assert_alike(ours, plain)
    assert seen.get_total_counts() == 2


@on_ranks(2)
def test_a_flat_buffer_is_left_alone_and_another_lost_write_is_an_error(mesh):
    class Scaling(torch.optim.SGD):
        def step(self):
            buffer.div_(4), super().step()

    merge(mesh)
    parameters = [nn.Parameter(spread(torch.zeros(2), mesh, Replicate())) for _ in range(2)]
    buffer = spread(torch.ones(2, 2), mesh, Partial())
    parameters[0].grad, parameters[1].grad = buffer[0], buffer[1]
    Scaling(parameters, lr=1).step()
    assert_close(parameters, [torch.full((2,), -0.25)] * 2)
    with pytest.raises(RuntimeError, match="through an older alias"):
        Scaling(parameters[:1], lr=1).step()


@on_ranks(2)
def test_a_step_that_calls_another_is_reduced_once_and_put_back(mesh):
    class Passing(torch.optim.SGD):
        def step(self, closure=None):
            return super().step(closure)

    class EverySecond(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters := list(parameters), {})
            self.inner, self.calls = torch.optim.SGD(parameters), 0

        def step(self, closure):
            self.calls += 1
            return self.inner.step(closure) if self.calls % 2 else closure()

    merge(mesh)
    x = torch.randn(4, 5, dtype=torch.float64)
    for make, count in ((EverySecond, 2), (Passing, 4)):  # the first makes an SGD, whose step then has hooks too
        both = sides(mesh, make)
        with sending(count, mesh):
            for (model, optimizer), batch in list(zip(both, (spread(x, mesh, Shard(0)), x), strict=True)) * 4:
                optimizer.step(lambda model=model, batch=batch: model(batch).square().sum().backward())
        assert all(one.grad.placements == (Partial(),) for one in both[0][0].parameters())
        assert_alike(both[0][0], both[1][0])


@on_ranks(2)
def test_under_inference_mode_with_an_alias_on_one_rank(mesh):
    merge(mesh)
    (ours, optimizer), (plain, reference) = sides(mesh, torch.optim.SGD)
    aliases = []
    for _ in range(2):
        backward(mesh, ours, plain)
        aliases += [ours[0].bias.grad.detach()] * mesh.get_rank()
        with torch.inference_mode():
            clip_grad_norm_(ours.parameters(), 0.1), clip_grad_norm_(plain.parameters(), 0.1)
            optimizer.step(), reference.step()
        assert_alike(ours, plain)


@on_ranks(2)
def test_an_unseen_write_after_clipping_is_an_error(mesh):
    merge(mesh)
    (ours, optimizer), (plain, _) = sides(mesh, torch.optim.SGD)
    backward(mesh, ours, plain), clip_grad_norm_(ours.parameters(), 0.1)
    ours[0].bias.grad.to_local().data.add_(1)
    with pytest.raises(RuntimeError, match="changed after clipping"):
        optimizer.step()


@on_ranks(2)
def test_reading_keeps_the_least_values_of_float16(mesh):
    merge(mesh)
    whole = torch.tensor([6e-8, 1.8e-7, 3e-7], dtype=torch.float16)
    gradient = DTensor.from_local(whole * mesh.get_rank(), mesh, [Partial()])
    nn.utils.get_total_norm(gradient)
    assert torch.equal(gradient.full_tensor(), whole)


@on_ranks(2)
def test_an_argument_that_is_no_closure_and_a_plain_optimizer_are_left_alone(mesh):
    class Odd(torch.optim.SGD):
        __hash__ = None

        def step(self, model):
            return model

    merge(mesh)
    for model, optimizer in sides(mesh, Odd):
        assert optimizer.step(model) is model


@on_ranks(2, 2)
def test_buckets_are_bounded_and_hold_one_dtype_and_one_way_of_reducing(mesh):
    merge(mesh)
    choice.BUCKET_BYTES = 100
    rows, columns = (Partial(), Shard(0)), (Shard(1), Partial())
    cases = [(3, rows, torch.float32)] * 3 + [(40, rows, torch.float32), (3, rows, torch.bfloat16)]
    cases += [(3, columns, torch.float32), (3, (Partial("avg"), Replicate()), torch.float32)]
    parameters, expected = [], []
    for length, layout, dtype in cases:
        whole = torch.randint(9, (2 * length, 4)).to(dtype)
        expected.append(-whole)
        reduced = [Replicate() if one.is_partial() else one for one in layout]
        parameters.append(nn.Parameter(spread(whole * 0, mesh, *reduced)))
        parameters[-1].grad = spread(whole, mesh, *layout)
    with sending(6, mesh):  # two terms of 48 bytes fill the first, and an average is left to the op
        torch.optim.SGD(parameters, lr=1).step()
    assert_close(parameters, expected)


@on_ranks(2)
def test_a_compiled_step_is_left_as_it_is(mesh):
    merge(mesh)
    (ours, optimizer), (plain, reference) = sides(mesh, functools.partial(torch.optim.SGD, lr=0.1))
    clip = torch.compile(lambda: clip_grad_norm_(list(ours.parameters()), 0.1), backend="aot_eager", fullgraph=True)
    step = torch.compile(optimizer.step, backend="aot_eager")
    for _ in range(2):
        backward(mesh, ours, plain)
        clip(), step(), clip_grad_norm_(plain.parameters(), 0.1), reference.step()
        assert_alike(ours, plain)
    dtensor_dispatch.disable()
    assert "dtensor_dispatch" not in nn.utils.get_total_norm.__wrapped__.__code__.co_filename
