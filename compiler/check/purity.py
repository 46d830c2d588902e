"""What a function that runs for each element of a block may not do: hold a block, or change anything outside it."""

from __future__ import annotations

from collections.abc import Iterable

from cubec.compiler import typed, types
from cubec.compiler.check import places
from cubec.compiler.errors import CompileError, blame_caller


def require_pure(call: typed.Expression, arguments: Iterable[typed.Variable]) -> None:
    """`arguments` are all that the call can reach of what is around it."""
    _search(call, set(arguments), set())


def _can_write(type_: types.Type) -> bool:
    """A `&mut` behind a `&` counts, since it can be copied out."""
    return type_.holds_reference and any(isinstance(part, types.Reference) and part.mutable for part in type_.walk())


def _search(root: typed.Expression, outer: set[typed.Variable], seen: set[object]) -> None:
    """`outer` holds the variables that may lead outside. A reference is never reassigned, so one pass finds them."""

    def leads_out(value: typed.Expression) -> bool:
        locals_ = (part.variable for part in typed.walk(value) if isinstance(part, typed.Local))
        return _can_write(value.type) and any(each in outer and _can_write(each.type) for each in locals_)

    def visit(node: typed.Expression) -> None:
        for child in node.children():
            visit(child)
        if node.type.holds_block:
            raise CompileError("a function that `map` calls works on scalars, and cannot hold a block", node.span)
        match node:
            case typed.Let() if leads_out(node.value):
                outer.add(node.variable)
            case typed.Assign() | typed.AtomicAccess() if node.operation != "load":
                if isinstance(start := places.root_of(node.place), typed.Deref) and leads_out(start.reference):
                    message = "a function that `map` calls cannot write a buffer, or change a variable of its caller"
                    raise CompileError(message, node.span, "give the value back, and `store` the block")
            case typed.Call(function=function) if hasattr(function, "body"):
                pairs = zip(function.parameters, node.arguments, strict=True)
                passed = frozenset(parameter for parameter, argument in pairs if leads_out(argument))
                if (function, passed) not in seen:
                    seen.add((function, passed))
                    try:
                        _search(function.body, set(passed), seen)
                    except CompileError as error:
                        blame_caller(error, node.span)
                        raise

    visit(root)
