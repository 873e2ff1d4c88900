"""The steps of which programs are made. Each field in braces is a property of `generation.Draw`.

A step may be one that plain tensors refuse for some operands, and is then drawn again.
"""

STEPS = {
    "view": [
        "{new} = {x}[{index}]",
        "{new} = {x}[{index}]",
        "{new} = {x}.narrow({dim}, 1, {x}.size({dim}) - 1)",
        "{new} = {x}.select({dim}, -1)",
        "{new} = {x}.chunk(2, {dim})[-1]",
        "{new} = {x}.transpose({dim}, -1)",
        "{new} = {x}.view({shape})",
        "{new} = {x}.unsqueeze({dim})",
        "{new} = {x}.squeeze({dims})",
        "{new} = {x}.detach()",
        "{new} = {x}.data",
        "{new} = {x}.data[{index}]",
        "{new} = {x}[{index}].detach()",
        "with torch.inference_mode(): {new} = {x}[{index}]",
    ],
    "write": [
        "{written}.mul_({number})",
        "{written}.add_({y})",
        "{written}.copy_({y})",
        "{written}.fill_({number})",
        "{written}.zero_()",
        "{written}.clamp_(-999, 999)",
        "{written}.data.mul_({number})",
        "{written}[{index}] = {number}",
        "{written}[{index}] = {part}",
        "{written}[{index}].mul_({number})",
        "torch._foreach_mul_([{written}], {number})",
        "torch._foreach_add_([{written}, {also_written}], {number})",
        "torch.mul({y}, {number}, out={written})",
        "with torch.no_grad(): {written}.sub_({y})",
        "with torch.inference_mode(): {written}.mul_({number})",
    ],
    "pointwise": ["{new} = {x} * {number}", "{new} = {x} + {y}", "{new} = {x} * {y}", "{new} = {x}.clone()"],
    "reduction": [
        "{new} = {x}.sum()",
        "{new} = {x}.mean()",
        "{new} = {x}.sum({dim})",
        "{new} = {x}.mean({dim}, keepdim=True)",
        "{new} = {x}.amax({dim})",
        "{new} = {x}.norm()",
    ],
    "loss": [
        "{new} = F.mse_loss({x}, {y})",
        "{new} = F.mse_loss({x}, {y}, reduction={reduction})",
        "{new} = F.cross_entropy({x}, {classes})",
        "{new} = F.nll_loss({x}, {classes}, reduction={reduction})",
    ],
    "product": ["{new} = {x} @ {matrix}", "{new} = {vector} @ {x}", "{new} = F.linear({x}, {matrix}.t())"],
    "lookup": ["{new} = F.embedding({rows}, {table})", "{new} = {x}.gather({dim}, {places})"],
    "autograd": [
        "[{new}] = torch.autograd.grad({result}.sum(), {leaf}, retain_graph=True)",
        "{result}.square().mean().backward(inputs=[{leaf}], retain_graph=True); {new} = {leaf}.grad.clone()",
        "[{new}] = torch.autograd.grad({result}.sum() * 1e-6, {leaf}, retain_graph=True)",
    ],
    "optimizer": [
        "{weight}.grad = {new} = {gradient}.clone(); torch.optim.SGD([{weight}], 0.5, 0.5, {manner}).step()",
        "{weight}.grad = {new} = {gradient}.clone(); torch.optim.AdamW([{weight}], 0.5, {manner}).step()",
    ],
    "read": ["read({x})"],
}

# A program has one step for each entry of one of these, of any of the kinds that the entry names.
PLOTS = [
    ["view", "view write", "write", "write read view", "write pointwise"],
    ["view", "write", "write", "read reduction"],
    ["pointwise", "view", "write", "pointwise reduction", "autograd"],
    ["pointwise product view", "loss", "autograd read", "optimizer pointwise"],
    ["loss", "autograd"],
    ["product", "reduction view", "write pointwise", "autograd read"],
    ["lookup", "read lookup", "lookup", "read pointwise", "autograd"],
    ["lookup product", "autograd", "optimizer", "read view"],
    [" ".join(STEPS)] * 5,
]
