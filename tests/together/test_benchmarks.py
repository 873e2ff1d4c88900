import torch

from support.ranks import on_ranks
from support.training import import_benchmark


@on_ranks(2)
def test_the_gpu_benchmarks_hand_written_model_does_the_same_work(mesh):
    llama3 = import_benchmark("llama3")
    vars(llama3).update(LAYERS=2, WIDTH=32, HEAD_WIDTH=4, FEED_FORWARD=32, CONTEXT=4)
    sharded, by_hand = (llama3.filled(make(mesh), "cpu").float() for make in (llama3.with_dtensor, llama3.by_hand))
    with torch.no_grad():
        for source, target in zip(*([*m.parameters(), *m.buffers()] for m in (sharded, by_hand)), strict=True):
            target.copy_(getattr(source, "_local_tensor", source).normal_())
    x, results = torch.randn(1, 4, 32, requires_grad=True), []
    for model in (sharded, by_hand):
        hidden = model(inputs_embeds=x, use_cache=False).last_hidden_state
        results.append((hidden, *torch.autograd.grad(hidden.sin().sum(), x)))
        llama3.training(model, 4)()
        llama3.token(model)()
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


@on_ranks(2)
def test_the_hand_written_models_of_the_step_rows_do_the_same_work(mesh):
    by_hand, llama = map(import_benchmark, ("by_hand", "llama"))
    tokens = torch.arange(9)[None]
    for name in ("tensor_parallel", "sequence_parallel"):
        sharded = getattr(llama, name)(llama.Llama(32, layers=2), mesh)
        rewritten = getattr(by_hand, name)(llama.Llama(32, layers=2, share=2), mesh)
        with torch.no_grad():
            for source, target in zip(sharded.parameters(), rewritten.parameters(), strict=True):
                is_whole = hasattr(source, "full_tensor") and source.shape == target.shape
                target.copy_(source.full_tensor() if is_whole else getattr(source, "_local_tensor", source))
        losses = [llama.next_token_loss(model, tokens) for model in (sharded, rewritten)]
        torch.autograd.backward(losses)
        grads = [model.layers[0].attention.query.weight.grad for model in (sharded, rewritten)]
        torch.testing.assert_close((losses[0], grads[0].to_local()), (losses[1], grads[1]))
