"""Finds the parameters that a kernel counts with, whose factors can matter to a candidate. A seed's cannot."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from cubec.compiler import types
from cubec.compiler.check.modules import Definition, Program
from cubec.compiler.syntax import tree
from cubec.runtime.signature import COMPILER_LOCK, Signature

_COMPARISONS = "<", "<=", ">", ">="
_ARITHMETIC = "+", "-", "*", "/", "%", ">>", "&"


def parameters(signature: Signature, sizes: Collection[str]) -> list[str]:
    """Those that are stated as sizes, and other run-time integers that the kernel counts with."""
    with COMPILER_LOCK:
        counted = _counted_with(signature.program, signature.kernel, {})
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


def _counted_with(program: Program, function: Definition, seen: dict[Definition, set[str]]) -> set[str]:
    """The names that reach a range, a comparison or a division: as they are, or through arithmetic, `let` and calls."""
    if function in seen:
        return seen[function]
    names, lets = seen.setdefault(function, set()), []
    for node in _walk(function.item):
        match node:
            case tree.Range():
                names.update(_terms(node.start), _terms(node.end))
            case tree.Binary() if node.operator in _COMPARISONS:
                names.update(_terms(node.left), _terms(node.right))
            case tree.Binary(operator="/"):
                names.update(_terms(node.left))
            case tree.Let():
                bound = {each.path.name for each in _walk(node.pattern) if isinstance(each, tree.NamePattern)}
                lets.append((bound, node.value))
            case tree.Call(callee=tree.Path(name=str(name))):
                callee = program.find(function.module, name)
                if isinstance(callee, Definition) and isinstance(callee.item, tree.Function):
                    inner = _counted_with(program, callee, seen)
                    pairs = zip(callee.item.parameters, node.arguments, strict=False)
                    names.update(*(_terms(argument) for parameter, argument in pairs if parameter.name in inner))
    for bound, value in reversed(lets):
        if names & bound:
            names.update(_terms(value))
    return names


def _walk(root: tree.Node) -> Iterator[tree.Node]:
    """In the order of the text."""
    waiting: list[Any] = [root]
    while waiting:
        if isinstance(value := waiting.pop(), tree.Node):
            yield value
            waiting += reversed([each for name, each in vars(value).items() if name != "span"])
        elif isinstance(value, tuple):
            waiting += reversed(value)


def _terms(root: tree.Expression | None) -> Iterator[str]:
    waiting = [root]
    while waiting:
        match value := waiting.pop():
            case tree.Path(name=str(name)):
                yield name
            case tree.Cast():
                waiting.append(value.operand)
            case tree.Binary() if value.operator in _ARITHMETIC:
                waiting += value.left, value.right
            case tree.TupleLiteral():
                waiting += value.items
            case tree.Call(callee=tree.Path(name="min" | "max" | "clamp" | "div_ceil")):
                waiting += value.arguments
