from collections.abc import Callable
from types import ModuleType
from typing import Any, final

from .._planning.planner import Planner

def misread_memory(names: ModuleType) -> str | None:
    """The first kind of object that native code would misread, or None. `names` is the `_torch` module."""

@final
class Cost:
    """Of the fallbacks of one op, for one reason."""

    seconds: float
    line: str | None  # of the user's, the first time

@final
class Counters:
    """The counts of one op or boundary function."""

    name: str
    aliases: bool  # the op writes, or returns a view
    hits: int
    resized: int
    misses: int
    fallbacks: dict[str, int]  # by reason
    costs: dict[str, Cost]  # by reason
    taken_apart: dict[str, int]  # by reason
    # By the placements before and after.
    redistributions: dict[tuple[str, str], int]
    redistributed_bytes: dict[tuple[str, str], int]
    redistribution_lines: dict[tuple[str, str], str | None]

@final
class Shortcut:
    """Answers one read in place of torch's function."""

    answered: int  # calls, without torch

    def switch(self, on: bool) -> None: ...

@final
class Leaf:
    """Runs our function for one of FSDP2's, or torch's if anyone could tell the difference."""

    stands_aside: bool
    served: int  # calls that did not go to torch

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...

@final
class Loop:
    """Made once for each process, and only after `misread_memory` has found nothing."""

    boundary: dict[str, Callable[..., Any]]  # our functions, by the names of DTensor's
    StaticFromLocal: type[staticmethod[..., Any]]
    plan_count: int
    spec_count: int
    evictions: int
    list_elements: int  # in the replays of ops on lists
    leaf_calls: int

    def __init__(
        self,
        torch_names: ModuleType,
        core: ModuleType,
        planner: Planner,
        layers: ModuleType,
        bypassed: dict[str, list[tuple[object, str]]],
        is_patch: Callable[[str, Any], bool],
        corrections: Any,
    ) -> None: ...
    def install_kernel(self, name: str, overload: str) -> None: ...
    def install_composite_kernel(self, op: Any) -> None: ...
    def install_collective_kernels(self, op: Any) -> None: ...
    def take_over_calls(self, module_class: type, on: bool) -> None:
        """Have the instances of a class, and of its present subclasses, called through the loop, or no longer."""

    def remove_kernel(self, name: str, overload: str) -> None:
        """Does nothing while the op is still defined."""

    def switch(self, on: bool, verify: bool) -> None: ...
    def pass_over_files(self, beginnings: tuple[str, ...]) -> None:
        """When looking for the user's line."""

    def watch_for_termination(self) -> bool:
        """Whether SIGTERM now wakes `wait_for_termination`, in place of ending the process."""

    def wait_for_termination(self, seconds_left: int) -> None: ...
    def shortcut(self, read: Any, is_patch: Callable[[str, Any], bool]) -> Shortcut:
        """For a `Read` of `_runtime/reads.py`. It starts off."""

    def local_map_shortcut(self, function: Callable[..., Any], parameters: tuple[str, ...]) -> Shortcut:
        """For the function that `local_map` binds its options to. It starts off."""

    def leaf(
        self,
        ours: Callable[..., Any],
        stock: Callable[..., Any],
        behind: list[tuple[object, str]],
        is_patch: Callable[[str, Any], bool],
        leaves_out_ops: bool,
    ) -> Leaf: ...
    def set_dict_class(self, table: dict[Any, Any], kind: type) -> None: ...
    def clear(self) -> None: ...
    def set_limit(self, limit: int) -> None: ...
    def before_collection(self, phase: str, info: dict[str, int]) -> None:
        """For `gc.callbacks`."""

    def all_counters(self) -> list[Counters]: ...
    def reset_counters(self) -> None: ...
    def counting_as_fallback(self, name: str, reason: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """`function`, with each call counted under `name`."""
