"""A function's parameters, as pieces of source for its direct entry.

The pieces read `args`, `kwargs`, `owner` (a method's `self`) and `cells` (the closure). They hold the
parameters in variables named `value0`, `value1` and so on, which no name of the user's can clash with.
"""

import inspect
import types
from typing import NamedTuple


class Signature(NamedTuple):
    positional: tuple[str, ...]
    positional_only: int
    rest: tuple[str, ...]  # the name after `*`, if there is one
    keyword_only: tuple[str, ...]
    more: tuple[str, ...]  # the name after `**`, if there is one
    free: tuple[str, ...]
    bound: int  # 1 for a method, otherwise 0

    @classmethod
    def of(cls, code: types.CodeType, bound: int) -> "Signature":
        names = iter(code.co_varnames)

        def take(count: int) -> tuple[str, ...]:
            return tuple(next(names) for _ in range(count))

        positional, keyword_only = take(code.co_argcount), take(code.co_kwonlyargcount)
        rest = take(bool(code.co_flags & inspect.CO_VARARGS))
        more = take(bool(code.co_flags & inspect.CO_VARKEYWORDS))
        return cls(positional, code.co_posonlyargcount, rest, keyword_only, more, code.co_freevars, bound)

    def is_positional(self) -> str:
        """The condition under which `unpack` does the work of `binder`."""
        count = len(self.positional) - self.bound
        if self.keyword_only or count < 0:
            return "False"
        return f"not kwargs and len(args) {'>=' if self.rest else '=='} {count}"

    def unpack(self) -> str:
        count = len(self.positional) - self.bound
        sources = ["owner"] * self.bound + [f"args[{index}]" for index in range(count)]
        sources += [f"args[{count}:]" for _ in self.rest] + ["kwargs" for _ in self.more]
        return "; ".join(f"value{index} = {source}" for index, source in enumerate(sources)) or "pass"

    def binder(self) -> str:
        """A function of the same parameters, which returns their values."""
        parameters = list(self.positional)
        if self.positional_only:
            parameters.insert(self.positional_only, "/")
        if self.rest or self.keyword_only:
            parameters.append("*" + "".join(self.rest))
        parameters += [*self.keyword_only, *(f"**{name}" for name in self.more)]
        return f"def bind({', '.join(parameters)}): return ({''.join(f'{name}, ' for name in self._holders())})"

    def values(self) -> str:
        """A target for the result of `binder`."""
        return f"[{', '.join(self._holders().values())}]"

    def variables(self) -> str:
        """The frame's local variables, which guards look at."""
        items = [f"{name!r}: {holder}" for name, holder in self._holders().items()]
        items += [f"{name!r}: cells[{index}].cell_contents" for index, name in enumerate(self.free)]
        return f"{{{', '.join(items)}}}"

    def arguments(self) -> str:
        """For a call that gives every parameter, and so needs no defaults."""
        holders = self._holders()
        prefixes = {
            **dict.fromkeys(self.rest, "*"),
            **{name: f"{name}=" for name in self.keyword_only},
            **dict.fromkeys(self.more, "**"),
        }
        return ", ".join(prefixes.get(name, "") + holder for name, holder in holders.items())

    def _holders(self) -> dict[str, str]:
        names = (*self.positional, *self.rest, *self.keyword_only, *self.more)
        return {name: f"value{index}" for index, name in enumerate(names)}
