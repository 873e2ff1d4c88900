"""Outputs that alias a tensor are made again from it, outside the graph, so that autograd knows their base."""

from typing import Any

from . import _torch
from ._torch import OutputType

_FRESH = (OutputType.non_alias, OutputType.unsafe_view_alias, OutputType.custom_function_view)
_OF_OUTPUT = OutputType.alias_of_intermediate_base_is_user_output

# torch's name for a view, the tensor method that takes it, and how many arguments end its record.
_METHODS = {
    "t": ("t", 0),
    "transpose_int": ("transpose", 2),
    "select_int": ("select", 2),
    "unsqueeze": ("unsqueeze", 1),
    "squeeze": ("squeeze", 0),
    "squeeze_dim": ("squeeze", 1),
    "squeeze_dims": ("squeeze", 1),
    "diagonal": ("diagonal", 3),
    "unfold": ("unfold", 3),
    "detach": ("detach", 0),
}


class Outputs:
    """Writes the lines that make a graph's outputs from `results` and the inputs."""

    def __init__(self, metadata: Any, training: bool, example_inputs: list[Any], static_count: int) -> None:
        self._metadata, self._training, self._inputs = metadata, training, example_inputs
        self._unguarded = {*range(static_count), *metadata.mutated_inp_runtime_indices}
        self.names: dict[str, Any] = {}  # that the lines refer to
        self.unread: set[int] = set()  # places in `results` that no line needs
        self.uses_torch = False

    def lines(self, index: int) -> list[str]:
        info, name = self._metadata.output_info[index], f"output{index}"
        if info.output_type in _FRESH:
            return [f"{name} = {self._result(index)}"]
        if info.output_type is OutputType.is_input:
            return [f"{name} = input{info.base_idx}"]
        of_input = info.output_type is OutputType.alias_of_input
        of_output = info.output_type is _OF_OUTPUT
        base = (
            f"input{info.base_idx}"
            if of_input
            else self._result(info.base_idx + (0 if of_output else self._metadata.num_outputs))
        )

        replays = _torch.aot_config.view_replay_for_aliased_outputs
        steps = info.view_meta_sequence.sequence if replays and info.view_meta_sequence is not None else None
        if steps is None or any(step.has_symbolic_inputs for step in steps):
            self.uses_torch, self.names[f"views{index}"] = True, info.view_meta_sequence
            arguments = f"{base}, {self._result(index)}, {info.requires_grad}, views{index}, replay_views={replays}"
            return [f"{name} = gen_alias_from_base({arguments})"]

        view = base
        for position, step in enumerate(steps):
            self.names[f"step{index}_{position}"] = [step]
            method = _method_call(step)
            view = f"{view}{method}" if method else f"replay_views({view}, step{index}_{position})"
        fix = f"{name}.requires_grad_(True)" if info.requires_grad else f"{name} = {name}.detach()"
        if of_input and not any(
            other.base_idx == index and other.output_type is _OF_OUTPUT for other in self._metadata.output_info
        ):
            self.unread.add(self._metadata.num_mutated_inp_runtime_indices + index)
        # Dynamo guards whether an input requires grad, unless it is static. A mutation may change it too.
        if not of_input or info.base_idx in self._unguarded:
            return [f"{name} = {view}", f"if {base}.requires_grad is not {info.requires_grad}: {fix}"]
        return [f"{name} = {view}"] + [fix] * (self._inputs[info.base_idx].requires_grad != info.requires_grad)

    def _result(self, index: int) -> str:
        # The autograd function hides views in a box, so that autograd does not take them for its outputs.
        boxed = self._training and index in self._metadata.aliased_out_indices
        return f"results[{self._metadata.num_mutated_inp_runtime_indices + index}]{'.alias' if boxed else ''}"


def _method_call(step: Any) -> str | None:
    kind, record = type(step).__name__.removesuffix("_ViewMeta"), step.as_tuple()
    # Indexing, and sizes that are not in a list, take the shortest way through torch's argument parser.
    if kind == "select_int" and record[-2] == 0:
        return f"[{record[-1]}]"
    if kind in ("view", "permute", "expand"):
        sizes = record[-2] if kind == "expand" else record[-1]
        return f".{kind}({', '.join(map(str, sizes)) or '()'})"
    if kind in _METHODS:
        method, count = _METHODS[kind]
        return f".{method}({', '.join(map(repr, record[len(record) - count :]))})"
    if kind == "slice_Tensor":
        dim, start, end, stride = record[-4:]
        before, after = (":, " * dim, "") if dim >= 0 else ("..., ", ", :" * (-1 - dim))
        return f"[{before}{start}:{end}:{stride}{after}]"
    return None
