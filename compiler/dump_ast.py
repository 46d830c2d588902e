"""Prints the typed AST as an indented tree, for people who work on the compiler or wonder what a generic became."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from cubec.compiler import typed, types


def dump(kernel: typed.Kernel) -> str:
    return "\n".join(_Printer().kernel(kernel)) + "\n"


class _Printer:
    def __init__(self) -> None:
        self.names: dict[object, str] = {}
        self.taken: Counter[str] = Counter()
        self.functions: list[typed.Function] = []

    def name(self, thing: typed.Variable | typed.Label | typed.Function) -> str:
        """Things that share a name are numbered."""
        if thing not in self.names:
            base = "'" * isinstance(thing, typed.Label) + thing.name
            self.taken[base] += 1
            self.names[thing] = base if self.taken[base] == 1 else f"{base}#{self.taken[base]}"
            if isinstance(thing, typed.Function):
                self.functions.append(thing)
        return self.names[thing]

    def kernel(self, kernel: typed.Kernel) -> Iterator[str]:
        for ours, theirs in zip(kernel.host_parameters, kernel.function.parameters, strict=True):
            self.names[ours] = self.name(theirs)
        sizes = f"block = {kernel.block}" if kernel.block else f"cube_dim = {kernel.cube_dim}"
        yield f"launch {kernel.mode}, {sizes}"
        for count in kernel.counts:
            yield from self.tree(count)
        for requirement in kernel.requirements:
            yield f"require {requirement.text}"
            yield from self.tree(requirement.condition)
        self.name(kernel.function)
        # The list grows as calls are printed.
        for function in self.functions:
            parameters = ", ".join(f"{self.name(each)}: {each.type}" for each in function.parameters)
            keyword = "#[fast_math] " * function.fast_math + "kernel " * (function is kernel.function) + "fn"
            result = f" -> {function.result}" * (function.result != types.UNIT)
            yield f"\n{keyword} {self.name(function)}({parameters}){result}"
            yield from self.tree(function.body)

    def tree(self, root: typed.Expression) -> Iterator[str]:
        waiting = [(1, root)]
        while waiting:
            depth, node = waiting.pop()
            heading = " ".join([type(node).__name__, *self.details(node)])
            yield "  " * depth + heading + f" : {node.type}" * (node.type != types.UNIT)
            waiting += [(depth + 1, child) for child in node.children()][::-1]

    def details(self, node: typed.Expression) -> Iterator[str]:
        if isinstance(node, typed.Constant):
            yield types.show_value(node.type, node.value)
            return
        for field, value in vars(node).items():
            if isinstance(value, typed.Variable | typed.Label | typed.Function):
                yield self.name(value)
            elif field == "parameters":
                yield from map(self.name, value)
            elif field in ("message", "texts") or isinstance(value, int):
                yield f"{field}={value!r}"
            elif isinstance(value, str):
                yield value
        if isinstance(node, typed.Shared):
            yield f": {node.variable.type}"
