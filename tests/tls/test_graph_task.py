"""Hooks in a compiled backward learn from the engine what they learn under torch's own compiled autograd."""

import pytest
import torch
from torch.autograd.graph import get_gradient_edge, register_multi_grad_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.module_tracker import ModuleTracker

import compiled_autograd_tls as tls
from support.backwards import Spy

grad = torch.autograd.grad


@pytest.fixture(autouse=True)
def uninstalled_afterwards():
    yield
    tls.uninstall()
    torch._dynamo.reset()


def assert_same_as_stock(run, make_compiler=Spy, dynamic=True):
    """Each side runs twice, since a graph from the cache takes another path."""

    def results(switch):
        torch._dynamo.reset()
        with switch(make_compiler(), dynamic=dynamic):
            return run(), run()

    expected = results(torch._dynamo.compiled_autograd._enable)
    assert results(tls.enable) == expected
    return expected[0]


class Graph:
    def __init__(self):
        self.x, self.y, self.z, self.unused = (torch.full((2,), i + 1.0, requires_grad=True) for i in range(4))
        self.left, self.right = self.x * self.y, self.z.sin()
        self.joined = torch.cat([self.z, self.left, self.x, self.y, self.right, self.left])
        self.aside, self.loss = self.left.cos(), self.joined.sum()
        self.tensors = dict(vars(self))
        self.names = {get_gradient_edge(tensor).node: name for name, tensor in self.tensors.items()}


CALLS = {
    "backward": lambda g: g.loss.backward(),
    "retain_graph": lambda g: g.loss.backward(retain_graph=True),
    "leaf input": lambda g: g.loss.backward(inputs=[g.x]),
    "inner input": lambda g: g.loss.backward(inputs=[g.left]),
    "grad": lambda g: grad(g.loss, g.left),
    "grad of leaves": lambda g: grad(g.loss, (g.y, g.unused), allow_unused=True),
    "create_graph": lambda g: grad(g.loss, g.left, create_graph=True),
    "edges": lambda g: grad([get_gradient_edge(g.loss)], [get_gradient_edge(g.left)], [torch.ones(())]),
    "many roots": lambda g: torch.autograd.backward([g.loss, g.aside, g.left, g.x], [None, *torch.ones(3, 2)]),
}


def will_execute(node):
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError as error:
        assert "A leaf node was passed" in str(error)
        return "refused"


@pytest.mark.parametrize("dynamic", [True, False])
@pytest.mark.parametrize("call", CALLS)
def test_the_engine_describes_the_users_graph(call, dynamic):
    def run():
        g, seen = Graph(), []

        def ask(_):
            seen.append({name: will_execute(node) for node, name in g.names.items()})
            seen.append([g.names[node] for node in torch._C._current_graph_task_execution_order()])
            seen.append((torch._C._current_autograd_node(), torch._C._current_graph_task_id() >= 0))
            seen.append((torch._C._autograd._get_current_graph_task_keep_graph(), torch.is_grad_enabled()))
            seen.append(torch.autograd._is_checkpoint_valid())

        g.joined.register_hook(ask)
        CALLS[call](g)
        return seen

    assert assert_same_as_stock(run, dynamic=dynamic)[0]["left"] is True


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager"])
@pytest.mark.parametrize("call", ["backward", "leaf input", "grad", "many roots"])
def test_multi_grad_hooks_fire(call, backend):
    def run():
        g, seen = Graph(), []
        watched = [g.left, g.right, g.aside, g.x]
        register_multi_grad_hook(watched, lambda grads: seen.append([t if t is None else t.tolist() for t in grads]))
        register_multi_grad_hook(watched, lambda first: seen.append(first.tolist()), mode="any")
        CALLS[call](g)
        return seen

    assert len(assert_same_as_stock(run, lambda: torch.compile(backend=backend) if backend else Spy())) == 2


def test_a_hook_that_dynamo_traces_gets_the_same_answers():
    def run():
        g, answers = Graph(), []
        for node in (g.right.grad_fn, g.left.grad_fn):
            g.joined.register_hook(lambda _, node=node: answers.append(torch._C._will_engine_execute_node(node)))
        g.loss.backward(inputs=[g.x])
        return answers

    assert assert_same_as_stock(run, lambda: torch.compile(backend="eager")) == [False, True]


def test_a_queued_callback_still_gets_answers_about_the_users_graph():
    def run():
        g, answers = Graph(), []
        queue = torch.autograd.Variable._execution_engine.queue_callback
        g.left.register_hook(lambda _: queue(lambda: answers.extend(map(will_execute, g.names))))
        g.loss.backward(inputs=[g.x])
        return answers[:-1]  # a lone root is the one node on which stock's eager and compiled answers differ

    expected = run()
    with tls.enable(Spy()):
        assert run() == expected and any(expected)


def test_a_module_tracker_follows_the_backward():
    def run():
        model, seen = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)), []
        x = torch.ones(2, 2, requires_grad=True).sin()
        with ModuleTracker() as tracker:
            for layer in model:
                layer.bias.register_post_accumulate_grad_hook(lambda _: seen.append(sorted(tracker.parents)))
            model(x).sum().backward()
        return seen

    assert "Sequential.1" in assert_same_as_stock(run)[0]


def test_module_hooks_and_checkpointing_share_one_graph_task():
    def run():
        layer, ids, seen = torch.nn.Linear(2, 2), set(), []
        x = torch.ones(2, 2, requires_grad=True)

        def note(*_):
            ids.add(torch._C._current_graph_task_id())
            seen.append(will_execute(get_gradient_edge(x).node))

        layer.register_full_backward_pre_hook(note)
        layer.register_full_backward_hook(note)
        layer.weight.register_post_accumulate_grad_hook(note)
        checkpoint(lambda a: layer(a).sin(), x, use_reentrant=False).sum().backward()
        return seen, len(ids)

    assert assert_same_as_stock(run) == ([True] * 3, 1)


def test_a_backward_inside_a_hook_has_answers_of_its_own():
    def run():
        outer, seen = Graph(), []

        def ask(graphs):
            seen.append([*(will_execute(g.left.grad_fn) for g in graphs), torch.autograd._is_checkpoint_valid()])

        def nested(_):
            with torch.enable_grad():
                inner = Graph()
            inner.left.register_hook(lambda _: ask([outer, inner]))
            inner.loss.backward()
            ask([outer, inner])

        outer.joined.register_hook(nested)
        grad(outer.loss, outer.left)
        return seen

    assert assert_same_as_stock(run) == [[False, True, False], [True, False, False]]


def test_anomaly_mode_adds_nothing_to_the_error_of_a_hook(recwarn):
    def run():
        recwarn.clear()
        with torch.autograd.set_detect_anomaly(True), pytest.raises(KeyError) as error:
            g = Graph()
            g.left.register_hook(lambda _: {}["from a hook"])
            g.loss.backward()
        blamed = [str(warning.message) for warning in recwarn if "Error detected" in str(warning.message)]
        return error.value.args, getattr(error.value, "__notes__", []), blamed

    assert assert_same_as_stock(run) == (("from a hook",), [], [])


def test_uninstall_restores_the_engines_own_answers():
    def functions():
        return torch._C._will_engine_execute_node, torch._C._current_graph_task_execution_order

    before = functions()
    tls.install()
    assert set(functions()).isdisjoint(before)
    tls.uninstall()
    assert functions() == before
