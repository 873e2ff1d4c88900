"""One line on what to do about each reason for a fallback."""

_ELSE = "torch's own path gives the same result. If it takes much of a step, move the call out of the loop."
# The first whose words are in the reason applies.
_ADVICE = {
    "a bug in": "Run with verify, which raises the error, and report it.",
    "since its base": "Take the view after the write, or clone() it if the older values are what you want.",
    "a mean of": "Shard the batch evenly, or use reduction='sum' and divide.",
    "redistributed copy": "Write to the local tensor, or along a dimension that is not sharded.",
    "one rank's share": "Call full_tensor() on every rank before reading the number.",
    "a correction runs it": "Redistribute the operands to Replicate() first.",
    "mode": "Enter the mode only around what needs it. Tracing by torch.compile happens once, and needs no change.",
    "patched": "Take the patch of DTensor's internals away, or apply it only where it is needed.",
    "torch's own function": "Look the method up after enable(), or call enable() before importing what holds it.",
    "subclass": "Use plain local tensors here, or compile this part.",
    "run_check": "Pass run_check=False once the inputs are known to agree.",
    "ExplicitRedistributionContext": "Call redistribute() yourself, or keep that context for debugging.",
    "plain tensor": "Make it a DTensor with from_local(), or pass a Python number.",
    "random": "Draw on the local tensor if each rank may have numbers of its own, or compile this part.",
    "custom handler": "Call it on to_local() if each rank can do its part alone, or compile this part.",
    "cannot be keyed on": "Leave out the generator, or whatever else is not a tensor, a number, a dtype or a list.",
    "would become Partial": "Make the partial tensor with from_local().",
    "another mesh": "Keep the operands on one mesh.",
    "not on the mesh's device": "Move the tensor to the mesh's device first.",
    "not in the mesh": "Skip the call on ranks outside the mesh.",
    "being recorded": "Pass create_graph=True only to the backward that needs it.",
    "raises": "torch rejects the call, so avoid making it.",
}


def advice_for(reason: str) -> str:
    return next((advice for words, advice in _ADVICE.items() if words in reason), _ELSE)
