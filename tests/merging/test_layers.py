"""Layers that read the same input share one gather, and one reduction of its gradient."""

import functools
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import dtensor_dispatch
from dtensor_dispatch._merging import choice, gathers
from support.dtensors import RELEASE, replayed
from support.merging import WIDTH, Pair, assert_close, merge, sending, sent_so_far
from support.ranks import on_ranks
from support.training import import_benchmark
from support.truth import spread

both_paths = pytest.mark.parametrize("has_compiler", [True, False], ids=["loop", "one rank on torch's path"])


def train(module, x, call=lambda module, x: module(x)):
    result = call(module, x)
    result.sin().sum().backward()
    return result.detach(), x.grad


def checkpointed(**options):
    return functools.partial(train, call=functools.partial(checkpoint, **options))


def saving(*words):
    def policy(_, op, *args, **kwargs):
        is_saved = any(word in op.name() for word in words)
        return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE

    return checkpointed(use_reentrant=False, context_fn=functools.partial(create_selective_checkpoint_contexts, policy))


def first_read_outside_a_checkpoint(module, x):
    def call(module, x):
        gate = module.gate(x)
        return module.down(gate * checkpoint(module.up, x, use_reentrant=False))

    return train(module, x, call)


def write_between(module, x):
    module.gate.requires_grad_(False)  # or it would save the input that is then written to
    return train(module, x, lambda module, x: module(x * 1, lambda x: x.mul_(2)))


def unrecorded_write_between(module, x):
    with torch.no_grad():
        return [module(x, lambda x: x.add_(1))]


def backward_twice(module, x):
    loss = module(x).sin().sum()
    loss.backward(retain_graph=True), loss.backward()
    return [x.grad]


def one_backward_for_each_reader(module, x):
    first, second = module.gate(x), module.up(x)
    first.sin().sum().backward(), second.cos().sum().backward()
    return [x.grad]


def unused_reader(module, x):
    unused, used = module.gate(x), module.up(x)
    used.sin().sum().backward()
    del unused
    return [x.grad]


class Blocking(torch.autograd.Function):
    forward, backward = staticmethod(lambda _, x: x.clone()), staticmethod(lambda _, grad: None)


def no_gradient_for_the_last_reader(module, x):
    (Blocking.apply(module.gate(x)) + module.up(x)).sin().sum().backward()
    module.gate.zero_grad()  # torch 2.11 makes zeros for it
    return [x.grad]


def one_read_without_grad(module, x):
    with torch.no_grad():
        gate = module.gate(x)
    return train(module, x, lambda module, x: module.down(gate * module.up(x)))


def only_the_weights(module, x):
    module(x).sin().sum().backward(inputs=list(module.parameters()))
    return []


def hook_on_the_input(module, x):
    seen, hidden = [], x * 1
    hidden.register_hook(lambda grad: seen.append(grad.clone()) or grad * 2)
    module(hidden).sin().sum().backward()
    return *seen, x.grad


def two_steps_on_one_input(module, x):
    kept = module(x)
    x.data.mul_(2)
    del kept
    return train(module, x)


# With the collectives that each makes on a replicated input, and on a sharded sequence.
PROGRAMS = {
    "a step": (train, 2, 4),
    "reentrant checkpoint": (checkpointed(use_reentrant=True), 3, 6),
    "checkpoint": (checkpointed(use_reentrant=False), 2, 5),
    "checkpoint that saves products": (saving("mm"), 2, 5),
    "checkpoint that saves gathers": (saving("all_gather"), 2, 4),
    "first read outside a checkpoint": (first_read_outside_a_checkpoint, 2, 6),
    "write between": (write_between, 3, 6),
    "unrecorded write between": (unrecorded_write_between, 1, 3),
    "backward twice": (backward_twice, 3, 6),
    "one backward for each reader": (one_backward_for_each_reader, 2, 3),
    "unused reader": (unused_reader, 1, 2),
    "no gradient for the last reader": (no_gradient_for_the_last_reader, 1, 2),
    "one read without grad": (one_read_without_grad, 2, 4),
    "only the weights": (only_the_weights, 1, 3),
    "hook on the input": (hook_on_the_input, 2, 4),
    "two steps on one input": (two_steps_on_one_input, 3, 6),
}


@both_paths
@on_ranks(2)
def test_each_program_gives_the_plain_answer_with_its_collectives(mesh, has_compiler):
    merge(mesh, has_compiler)
    for name, (program, *counts) in PROGRAMS.items():
        for sequence, count in enumerate(counts):
            try:
                Pair(mesh, sequence, bias=len(name) % 2).check(program, count)
            except Exception as error:
                raise AssertionError(f"{name}, {sequence=}") from error


@on_ranks(4)
def test_a_warm_step_is_replayed_in_each_dtype(mesh):
    merge(mesh)
    for dtype, sequence in ((torch.float32, False), (torch.bfloat16, True), (torch.float16, False)):
        pair = Pair(mesh, sequence, dtype)
        pair.check(train, 2 + 2 * sequence)
        with replayed(misses=None):
            train(pair.ours, torch.randn(2, 2 if sequence else 8, WIDTH, dtype=dtype, requires_grad=True))
        assert not dtensor_dispatch.stats().taken_apart


@both_paths
@on_ranks(2)
def test_each_reader_has_a_gradient_of_its_own(mesh, has_compiler):
    merge(mesh, has_compiler)
    x, weights = torch.randn(3, 4, requires_grad=True), [torch.randn(6, 4) for _ in range(3)]
    for _ in range(3):
        wrapped = [DTensor.from_local(x, mesh, [Replicate()]) for _ in weights]
        results = [F.linear(one, spread(weight, mesh, Shard(0))) for one, weight in zip(wrapped, weights, strict=True)]
        with sending(1, mesh):
            found = torch.autograd.grad(sum(result.to_local().sum() for result in results), [*wrapped, x])
        expected = [weight.sum(0).expand(3, 4) for weight in weights]
        assert_close(found, [*expected, sum(expected)])


@both_paths
@on_ranks(2)
def test_a_gradient_of_a_gradient(mesh, has_compiler):
    def penalised(module, x):
        [grad] = torch.autograd.grad(module(x).sin().sum(), x, create_graph=True)
        grad.square().sum().backward()
        return grad.detach(), x.grad

    merge(mesh, has_compiler)
    Pair(mesh, sequence=False).check(penalised, 4)
    Pair(mesh, sequence=True).check(penalised, 11 if RELEASE > (2, 11) else 8)


@both_paths
@on_ranks(2)
def test_redistributions_share_unless_they_take_a_weight_or_have_dtypes(mesh, has_compiler):
    def backward(x, **options):
        gathered = [x.redistribute(placements=[Replicate()], **one) for one in ({}, options)]
        sum(one.to_local(grad_placements=[Partial()]).sum() for one in gathered).backward()
        assert x.grad.to_local().eq(4).all()

    merge(mesh, has_compiler)
    for count, make, options in (
        (3, torch.Tensor.requires_grad_, {}),
        (4, nn.Parameter, {}),
        (4, torch.Tensor.requires_grad_, {"backward_dtype": torch.half}),
    ):
        with sending(count, mesh):
            backward(make(spread(torch.ones(4), mesh, Shard(0))), **options)


@on_ranks(2)
def test_one_rank_alone_may_make_calls_that_send_nothing(mesh):
    merge(mesh)
    if mesh.get_rank():
        x = DTensor.from_local(torch.ones(2, requires_grad=True), mesh)
        assert x.redistribute(placements=[Shard(0)]).to_local().tolist() == [1]
    torch.distributed.barrier()


@on_ranks(2)
def test_graphs_that_one_rank_keeps_change_nothing(mesh):
    merge(mesh)
    pair, kept = Pair(mesh, sequence=True), []

    def keeping(module, x):
        result = module(x)
        kept.extend([result] * mesh.get_rank())
        del result
        return train(module, x)

    pair.check(keeping, 6)


@on_ranks(2)
def test_a_layer_that_writes_to_its_input_gets_a_copy(mesh):
    def double(_, inputs):
        inputs[0].mul_(2)

    merge(mesh)
    for name in ("gate", "up"):
        pair, x = Pair(mesh, sequence=True), torch.randn(2, 4, WIDTH, dtype=torch.float64)
        pair.ours.get_submodule(name).register_forward_pre_hook(double)
        pair.plain.get_submodule(name).register_forward_pre_hook(lambda _, inputs: inputs[0] * 2)
        with torch.no_grad(), sending(2, mesh):
            got = pair.ours(pair.own(x)) + 0
        assert_close([got], [pair.own(pair.plain(x))])


@on_ranks(2)
def test_a_write_that_autograd_cannot_see_is_an_error(mesh):
    merge(mesh)
    with pytest.raises(RuntimeError, match=r"changed between them through `\.data`"):
        Pair(mesh, sequence=True).ours(torch.ones(2, 2, WIDTH, dtype=torch.float64), lambda x: x.data.add_(1))


@on_ranks(2)
def test_nothing_outlives_what_it_would_on_stock(mesh):
    merge(mesh)
    gc.disable()
    module = Pair(mesh, sequence=True).ours
    for is_leaf in (True, False, True, False):
        x = torch.ones(2, 2, WIDTH, dtype=torch.float64, requires_grad=True)
        x = x if is_leaf else x.exp()
        memory, result = weakref.ref(x.untyped_storage()), module(x)
        assert not gathers.latest.gathers
        result = module.gate(x)
        assert gathers.latest.gathers
        del x, result
        assert memory() is None and not gathers.latest.gathers


@on_ranks(2)
def test_without_a_backward_a_gather_larger_than_a_bucket_is_not_kept(mesh):
    merge(mesh)
    module = Pair(mesh, sequence=True, dtype=torch.float32).ours
    x = torch.ones(1, choice.BUCKET_BYTES // (2 * 4 * WIDTH) + 1, WIDTH)
    with torch.no_grad(), sending(3, mesh):
        module(x) + 0
    with sending(2, mesh):
        module(x) + 0


class Adapted(nn.Module):
    """As peft wraps a layer."""

    def __init__(self, base):
        super().__init__()
        self.base_layer = base.requires_grad_(False)
        self.lora_A = nn.Linear(base.in_features, 2, bias=False, dtype=base.weight.dtype)
        self.lora_B = nn.Linear(2, base.out_features, bias=False, dtype=base.weight.dtype)

    def forward(self, x):
        return self.base_layer(x) + self.lora_B(self.lora_A(x))


@on_ranks(2)
def test_readers_need_not_be_neighbours(mesh):
    merge(mesh)
    pair = Pair(mesh, sequence=False)
    for name in ("gate", "up"):
        ours, plain = (Adapted(side.get_submodule(name)) for side in (pair.ours, pair.plain))
        ours.lora_A.load_state_dict(plain.lora_A.state_dict()), ours.lora_B.load_state_dict(plain.lora_B.state_dict())
        parallelize_module(ours.lora_B, mesh, ColwiseParallel())
        setattr(pair.ours, name, ours), setattr(pair.plain, name, plain)
    pair.check(train, 4)  # one for the result, one for the input, and one inside each adapter


@both_paths
@on_ranks(2)
def test_the_llama_of_transformers_makes_at_most_19_collectives_a_step(mesh, has_compiler):
    llama = import_benchmark("transformers_llama")
    merge(mesh, has_compiler)
    ours, plain = llama.Training(llama.tensor_parallel(mesh)), llama.Training(llama.plain())
    for _ in range(4):
        before = sent_so_far(mesh)
        loss = ours()
        assert sent_so_far(mesh) - before <= 19
        assert_close([loss], [plain()], rtol=1e-4, atol=1e-4)
