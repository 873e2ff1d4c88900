import re

import torch

import aot_glue
import compiled_autograd_tls
import dtensor_dispatch
from llama import Llama, next_token_loss, sequence_parallel
from support.backwards import Spy
from support.compiled import paths
from support.programs import ROOT, python
from support.ranks import on_ranks

TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node", 2)


@on_ranks(2)
def test_training_with_all_four_packages_on(mesh):
    def train(compile_function):
        torch.manual_seed(0)
        model = sequence_parallel(Llama(width=32, layers=1), mesh)
        feed_forward = model.layers[0].feed_forward
        feed_forward.forward = compile_function(feed_forward.forward)
        optimizer, losses = torch.optim.AdamW(model.parameters(), foreach=True), []
        for _ in range(3):
            loss = next_token_loss(model, torch.randint(256, (1, 9)))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses, feed_forward.forward

    expected, _ = train(lambda function: function)
    dtensor_dispatch.enable(strict=True)
    with compiled_autograd_tls.enable(spy := Spy()):
        losses, compiled = train(lambda function: aot_glue.compile(function, backend="aot_eager"))
    torch.testing.assert_close(losses, expected)
    assert dtensor_dispatch.stats().hits > 100 and paths(compiled) == ["direct"] and len(spy.threads) == 3


def test_the_readmes_example(tmp_path):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    (tmp_path / "example.py").write_text(example)
    printed = python(*TORCHRUN, tmp_path / "example.py").stdout
    assert "a rough estimate" in printed and re.search(r" [1-9]\d* hits, \d+ misses, 0 fallbacks", printed)


def test_the_demo():
    output = python(*TORCHRUN, ROOT / "examples" / "train_llama.py", "--steps", 5).stdout
    assert "losses identical  yes" in output and "100.0%" in output
    assert "with 16 collectives in place of 28" in output
