"""Positions are unsigned, so `(i - 1) % n` is wrong at 0. This refuses such a use where an example of a launch shows
it, and lists the other places where it may happen, for the interpreter and `debug=True` to watch.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from cubec.compiler import ops, typed, types
from cubec.compiler.check.wrapping_flow import BOUNDS, REMAINDERS, Flow
from cubec.compiler.check.wrapping_values import Example, Guard, Origin, Suspect, Value, goes_below_zero
from cubec.compiler.errors import CompileError, brief
from cubec.compiler.syntax import tree


def watched(kernel: typed.Kernel, attributes: Iterable[tree.Attribute]) -> typed.Kernel:
    if any(each.name == "allow" and what.span.text == "wrapping" for each in attributes for _, what in each.arguments):
        return kernel
    flow, examples = Flow(kernel), [Example(is_last, flags) for is_last in (False, True) for flags in (True, False)]
    sources = {suspect: found for suspect in flow.suspects if (found := _sources(suspect))}
    exposed = set()
    for suspect, guards in flow.uses:
        if suspect not in sources:
            continue
        # A divisor of which nothing is known may be a power of two.
        is_misled = suspect.divisor is None or (examples[0][suspect.divisor] or 1).bit_count() != 1
        if is_misled and goes_below_zero(suspect.operand, guards, examples):
            raise _refusal(suspect, sources[suspect], examples)
        if not any(_may_protect(guard, suspect, examples[:2]) for guard in guards.difference(suspect.guards)):
            exposed.add(suspect)
    # An expression is watched in all the calls of its function, or in none.
    spared = {each.expression for each in sources.keys() - exposed} | flow.on_blocks
    watches: dict[typed.Expression, tuple[typed.Watch, ...]] = {}
    differences: set[typed.Expression] = set()
    for suspect, found in sources.items():
        if suspect.expression not in spared:
            differences.update(each.source for each in found if each.source and each.source not in flow.on_blocks)
            watch = typed.Watch(suspect.position, _problem(suspect, "has wrapped around below zero"), _remedy(suspect))
            watches[suspect.expression] = tuple(dict.fromkeys((*watches.get(suspect.expression, ()), watch)))
    return replace(kernel, watches=watches, differences=frozenset(differences))


def _sources(suspect: Suspect) -> list[Value]:
    """What may take the operand below zero by mistake. In a hash, or in other types' data, wrapping is usual."""
    terms = list(suspect.operand.closure("terms"))
    origins = {each.origin for each in terms if not each.terms}
    if Origin.HASH in origins:
        return []
    if origins == {Origin.CONSTANT} and (suspect.position or suspect.name not in (*REMAINDERS, "clamp")):
        # Such as `min(i, N - 1)` for an empty array. What is left is the counter of an unrolled loop.
        return []

    def counts(value: Value) -> bool:
        if value.operation != "sub":
            is_sum = any(each.operation in ("add", "sub") for each in terms)
            return is_sum and Origin.POSITION in origins and Origin.DATA not in origins
        is_position = value.scalar is not None and value.scalar.name == "usize"
        return is_position or (Origin.POSITION in origins and not origins & {Origin.ARGUMENT, Origin.DATA})

    return [each for each in terms if each.source and counts(each)]


def _may_protect(guard: Guard, suspect: Suspect, examples: list[Example]) -> bool:
    """Whether a guard that comes after the operation may be there to discard its wrong results."""
    return not all(each.passes(guard) for each in examples) or suspect.operand.leaves <= guard.condition.leaves


def _problem(suspect: Suspect, what: str) -> str:
    expression = suspect.expression
    operand = list(expression.children())[suspect.position]
    if suspect.name == "cast":
        use = f"as {types.scalar_of(expression.type)}"
    else:
        use = ops.OPERATORS[suspect.name].summary if suspect.name in ops.OPERATORS else suspect.name
    return f"`{brief(operand.span)}` is unsigned and {what}, which makes `{use}` wrong"


def _remedy(suspect: Suspect) -> str:
    if suspect.name in REMAINDERS and not suspect.position:
        remedy = "add the divisor first, as in `(i + n - 1) % n`"
    elif suspect.name in BOUNDS:
        remedy = "stop at zero with `saturating_sub(i, 1)`, or subtract as a signed number, as in `i as i32 - 1`"
    else:
        remedy = "rule it out with an `if`, or convert before you subtract, as in `i as i32 - 1`"
    return f"{remedy}; or write `wrapping_sub` if it is meant to wrap"


def _refusal(suspect: Suspect, sources: list[Value], examples: list[Example]) -> CompileError:
    error = CompileError(_problem(suspect, "wraps around below zero"), suspect.expression.span, _remedy(suspect))
    below = [each.source for each in sources if each.source and any((it[each] or 0) < 0 for it in examples)]
    if below and below[-1].span.line != error.line:
        error.notes.append(("it goes below zero here", below[-1].span))
    error.notes += [(f"in this call of `{call.function.name}`", call.span) for call in reversed(suspect.calls)]
    return error
