"""Finds the parameters that a kernel counts with, whose factors can matter to a candidate. A seed's cannot."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from cubec.compiler import types
from cubec.compiler.check.modules import Definition, Program
from cubec.compiler.limits import COMPILER_LOCK
from cubec.compiler.syntax import tree
from cubec.compiler.syntax.walk import children, walk
from cubec.runtime.arguments.signature import Signature


def parameters(signature: Signature, sizes: Collection[str]) -> list[str]:
    """Those that are stated as sizes, and other run-time integers that the kernel counts with."""
    with COMPILER_LOCK:
        counted = _Flow(signature.program).uses(signature.kernel).counted
    return [
        each.name
        for each in signature.function.parameters
        if each.name in sizes or (each.name in counted and not each.comptime and _may_be_integer(signature, each))
    ]


def _may_be_integer(signature: Signature, parameter: tree.Parameter) -> bool:
    """An alias, a generic or an `Option` may be one."""
    if not isinstance(parameter.type, tree.Path):
        return False
    name = parameter.type.name or ""
    if generic := signature.generics.get(name):
        return all(bound.name != "Float" for bound in generic.bounds)
    return name not in types.SCALARS or types.SCALARS[name].is_integer


class _Uses(NamedTuple):
    """The names that a function counts with, and those that reach its result."""

    counted: set[str]
    returned: set[str]


class _Flow:
    """Follows names through variables and calls, whatever the order of the statements. In doubt, a name counts."""

    def __init__(self, program: Program) -> None:
        self._program, self._seen = program, dict[Definition, _Uses]()

    def uses(self, function: Definition) -> _Uses:
        """A name is counted with if it reaches a range, a comparison, a division, an index or a method."""
        if function in self._seen:
            return self._seen[function]
        uses = self._seen[function] = _Uses(set(), set())
        assert isinstance(function.item, tree.Function)
        counts: list[Any] = []
        results: list[Any] = [function.item.body and function.item.body.result]
        # Each pattern or place, with the value that it gets.
        stores: list[tuple[Any, Any]] = []
        for node in walk(function.item):
            match node:
                case tree.Range() | tree.Binary(operator="<" | "<=" | ">" | ">=" | "==" | "!="):
                    counts.append(node)
                case tree.Binary(operator="/"):
                    counts.append(node.left)
                case tree.Index():
                    counts.append(node.indices)
                case tree.Call():
                    if callee := self._callee(function, node):
                        counts.append(_passed(node, callee, self.uses(callee).counted))
                    elif not (isinstance(node.callee, tree.Path) and node.callee.name):
                        counts.append(node)
                case tree.Jump(keyword="return"):
                    results.append(node.value)
                case tree.Let():
                    stores.append((node.pattern, node.value))
                case tree.For():
                    stores.append((node.pattern, node.values))
                case tree.Match():
                    stores += [(arm.pattern, node.subject) for arm in node.arms]
                case tree.Assign() if node.operator != "^" and not isinstance(node.place, tree.Index):
                    stores.append((node.place, node.value))
                    if node.operator == "/":
                        counts.append(node.place)
        flows = [(self._terms(function, place), self._terms(function, value)) for place, value in stores]
        for names, values in (uses.counted, counts), (uses.returned, results):
            names |= self._terms(function, tuple(values))
            while more := {name for bound, terms in flows if bound & names for name in terms} - names:
                names |= more
        return uses

    def _callee(self, function: Definition, call: tree.Call) -> Definition | None:
        name = call.callee.name if isinstance(call.callee, tree.Path) else None
        found = name and self._program.find(function.module, name)
        return found if isinstance(found, Definition) and isinstance(found.item, tree.Function) else None

    def _terms(self, function: Definition, value: Any) -> set[str]:
        """The names whose factors can show in a value. None survive the `^` of a hash, or a read from an array."""

        def sources(node: tree.Node) -> Any:
            match node:
                case tree.Binary(operator="^"):
                    return ()
                case tree.Index():
                    return node.base
                case tree.Call() if callee := self._callee(function, node):
                    return _passed(node, callee, self.uses(callee).returned)
            return children(node)

        return {each.name for each in walk(value, sources) if isinstance(each, tree.Path) and each.name}


def _passed(call: tree.Call, callee: Definition, names: set[str]) -> tuple[tree.Expression, ...]:
    """The arguments of the parameters that bind any of these names."""
    assert isinstance(callee.item, tree.Function)
    return tuple(
        argument
        for parameter, argument in zip(callee.item.parameters, call.arguments, strict=False)
        if any(isinstance(each, tree.Path) and each.name in names for each in walk(parameter.pattern))
    )
