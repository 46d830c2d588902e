"""Patterns, and `match`: each becomes tests and bindings."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from cubec.compiler import ops, typed, types
from cubec.compiler.check import comptime, coverage, expressions, operators, paths, places
from cubec.compiler.check.context import Body
from cubec.compiler.check.inference import Pending, current, unify
from cubec.compiler.check.modules import Definition
from cubec.compiler.errors import CompileError, Span, counted, did_you_mean
from cubec.compiler.syntax import tree
from cubec.compiler.types import BOOL, NEVER, UNIT, Known, Type


class _BindingAlternatives(CompileError):
    pattern: tree.Alternatives


@dataclass
class _Case:
    tests: list[typed.Expression] = field(default_factory=list)
    bindings: list[tuple[tree.NamePattern, typed.Expression]] = field(default_factory=list)
    refutable: bool = True


def match(body: Body, written: tree.Match, hint: Type | None) -> typed.Expression:
    subject, span = expressions.value(body, written.subject), written.span
    if written.comptime:
        return _comptime_match(body, written, comptime.evaluate(body.checker, subject), hint)
    expressions.storable(subject.type, subject.span)
    let, held = places.hold(subject, "subject")
    label = typed.Label("match")
    steps: list[typed.Expression] = [let]
    shapes: list[coverage.Shape] = []
    type_: Type | None = None
    last = None
    arms = []
    for arm in [part for whole in written.arms for part in _separated(body, whole, held)]:
        shape = _analyse(body, arm.pattern, held, case := _Case())
        shapes += [] if arm.guard else [shape]
        arms += [] if _binds_absent_tile(case) else [(arm, case)]
    for arm, case in arms:
        with body.nested(branches=True):
            lets = _declare(body, case)
            guard = operators.condition(body, arm.guard) if arm.guard else None
            value = expressions.branch(body, arm.body, type_, hint)
        type_ = expressions.agreed(type_, value)
        # Coverage makes the last test needless.
        if arm is arms[-1][0] and not guard:
            last = typed.Block(value.type, arm.body.span, tuple(lets), value)
            break
        taken: typed.Expression = typed.Leave(NEVER, value.span, label, value)
        taken = typed.Block(UNIT, value.span, (*lets, typed.If(UNIT, guard.span, guard, taken) if guard else taken))
        steps.append(typed.If(UNIT, arm.pattern.span, operators.joined(case.tests, "and", arm.pattern.span), taken))
    if missing := coverage.uncovered(body.checker, shapes, current(subject.type), span):
        raise CompileError(f"this `match` does not cover `{missing}`", written.subject.span, "add an arm for it")
    result = expressions.chosen_type(type_, span)
    if last is None and result is not NEVER:
        last = typed.Block(result, span, (), places.zero(result, span))
    if last and (choice := _as_choice(steps[1:], last)):
        return typed.Block(result, span, (let,), choice)
    return typed.Block(result, span, tuple(steps), last, label)


def _as_choice(steps: Sequence[typed.Expression], last: typed.Block) -> typed.If | None:
    """Two arms that each only name a value, as in `unwrap_or`, are an `if`, which needs no jump."""
    match steps:
        case [typed.If(then=typed.Block(statements=(*lets, typed.Leave(value=value)))) as step] if value:
            if all(isinstance(each, typed.Local | typed.Constant) for each in (value, last.result)):
                first = typed.Block(value.type, value.span, tuple(lets), value)
                return typed.If(last.type, step.span, step.condition, first, last)
    return None


def _binds_absent_tile(case: _Case) -> bool:
    """A tile in a variant that the launch did not pass has no plan to compile for, and the case cannot run."""

    def is_absent(type_: Type) -> bool:
        if types.is_std(type_, "Tile"):
            return isinstance(type_.parts[0], types.Opaque)
        return not isinstance(type_, types.Enum) and any(map(is_absent, type_.parts))

    return any(is_absent(current(value.type)) for _, value in case.bindings)


def _separated(body: Body, arm: tree.Arm, subject: typed.Expression) -> list[tree.Arm]:
    """Alternatives that bind names, as in `A(x) | B(x)`, become an arm each."""
    if "|" not in arm.pattern.span.text:
        return [arm]
    try:
        _analyse(body, arm.pattern, subject, _Case())
    except _BindingAlternatives as error:
        found = error.pattern
    else:
        return [arm]
    patterns = [_with_option(arm.pattern, found, option) for option in found.options]
    return [each for pattern in patterns for each in _separated(body, arm._replace(pattern=pattern), subject)]


def _with_option(part: Any, found: tree.Alternatives, option: tree.Pattern) -> Any:
    """A pattern, or a field of one, with `option` in place of `found`."""
    if isinstance(part, tree.Pattern):
        fields = _with_option(tuple(vars(part).values()), found, option)
        return option if part is found else type(part)(*fields)
    return tuple([_with_option(each, found, option) for each in part]) if type(part) is tuple else part


def _comptime_match(body: Body, written: tree.Match, subject: Known, hint: Type | None) -> typed.Expression:
    constant = expressions.known(subject, written.subject.span)
    arms = [part for arm in written.arms for part in _separated(body, arm, constant)]
    cases = [_Case() for _ in arms]
    for arm, case in zip(arms, cases, strict=True):
        _analyse(body, arm.pattern, constant, case)
    for arm, case in zip(arms, cases, strict=True):
        if not all(comptime.evaluate(body.checker, test).value for test in case.tests):
            continue
        with body.nested():
            _declare_constants(body, case)
            if not arm.guard or comptime.evaluate(body.checker, operators.condition(body, arm.guard)).value:
                return expressions.value(body, arm.body, hint)
    raise CompileError(f"this `match` does not cover `{subject}`", written.subject.span, "add an arm for it")


def bind_irrefutable(body: Body, pattern: tree.Pattern, value: typed.Expression) -> list[typed.Expression]:
    if pattern.bare_name:
        return _declare(body, _irrefutable(body, pattern, value))
    let, held = places.hold(value, "items")
    return [let, *_declare(body, _irrefutable(body, pattern, held))]


def bind_or_leave(
    body: Body, pattern: tree.Pattern, value: typed.Expression, written: tree.Block
) -> list[typed.Expression]:
    """`let pattern = value else { ... };`"""
    (let, held), case, span = places.hold(value, "subject"), _Case(), pattern.span
    _analyse(body, pattern, held, case)
    if _binds_absent_tile(case):
        raise CompileError("this tile was not passed, so what follows cannot be compiled", span, "use `if let`")
    otherwise = expressions.branch(body, written, None, None)
    if otherwise.type is not NEVER:
        raise CompileError("this `else` must end in `return`, `break` or `continue`", written.span)
    fails = typed.Apply(BOOL, span, "not", (operators.joined(case.tests, "and", span),))
    return [let, typed.If(UNIT, span, fails, otherwise), *_declare(body, case)]


def bind_constant(body: Body, pattern: tree.Pattern, value: Known) -> None:
    _declare_constants(body, _irrefutable(body, pattern, expressions.known(value, pattern.span)))


def _irrefutable(body: Body, pattern: tree.Pattern, subject: typed.Expression) -> _Case:
    if isinstance(pattern, tree.NamePattern) and pattern.path.name:
        return _Case([], [(pattern, subject)])
    case = _Case(refutable=False)
    shape = _analyse(body, pattern, subject, case)
    if missing := coverage.uncovered(body.checker, [shape], current(subject.type), pattern.span):
        raise CompileError(f"this pattern does not cover `{missing}`", pattern.span, "use `match` or `if let`")
    return case


def _declare(body: Body, case: _Case) -> list[typed.Expression]:
    lets: list[typed.Expression] = []
    for pattern, value in case.bindings:
        name = pattern.path.segments[0].name
        body.scope.names[name] = variable = typed.Variable(name, current(value.type), pattern.mutable, pattern.span)
        lets.append(typed.Let(UNIT, pattern.span, variable, value))
    return lets


def _declare_constants(body: Body, case: _Case) -> None:
    for pattern, value in case.bindings:
        if pattern.mutable:
            raise CompileError("this name is a constant, so it cannot be `mut`", pattern.span)
        body.scope.names[pattern.path.segments[0].name] = comptime.evaluate(body.checker, value)


def _analyse(body: Body, pattern: tree.Pattern, subject: typed.Expression, case: _Case) -> coverage.Shape:
    """Adds the pattern's tests and bindings to `case`, and returns what it covers."""
    body.checker.count(1, pattern.span)
    if isinstance(pattern, tree.Wildcard):
        return None
    if isinstance(pattern, tree.NamePattern) and _binds(body, pattern, subject, case):
        _bind(pattern, subject, case)
        return None
    if isinstance(pattern, tree.NamingPattern):
        _bind(pattern.name, subject, case)
        return _analyse(body, pattern.inner, subject, case)
    if isinstance(pattern, tree.ReferencePattern):
        if not isinstance(subject.type, types.Reference):
            raise CompileError(f"`{subject.type}` is not a reference", pattern.span, "leave out the `&`")
        return _analyse(body, pattern.inner, places.copied(expressions.as_value(places.dereferenced(subject))), case)
    subject = places.dereferenced(subject)
    match pattern:
        case tree.Alternatives():
            cases = [_Case() for _ in pattern.options]
            shapes = [
                _analyse(body, option, subject, each) for option, each in zip(pattern.options, cases, strict=True)
            ]
            names = [{name.path.name for name, _ in each.bindings} for each in cases]
            for option, bound in zip(pattern.options, names, strict=True):
                if bound != names[0]:
                    raise CompileError("each alternative must bind the same names", option.span)
            if names[0]:
                error = _BindingAlternatives("alternatives can bind names only in `match` and `if let`", pattern.span)
                error.pattern = pattern
                raise error
            tests = [operators.joined(each.tests, "and", pattern.span) for each in cases]
            case.tests.append(operators.joined(tests, "or", pattern.span))
            return shapes
        case tree.RangePattern():
            low = _bound(body, pattern.low, subject.type) if pattern.low else _extreme(subject, -1, pattern.span)
            high = _bound(body, pattern.high, subject.type) if pattern.high else _extreme(subject, 1, pattern.span)
            return _range(body, subject, low, high, pattern.inclusive, pattern.span, case)
        case tree.NamePattern() | tree.StructPattern() | tree.SequencePattern() if pattern.path:
            return _named(body, pattern, pattern.path, subject, case)
        case tree.SequencePattern() if isinstance(subject.type, types.Tuple | types.Array):
            body.checker.count(getattr(subject.type, "length", 0), pattern.span)
            parts = places.parts(body, subject, pattern.span)
            return _parts(body, 0, _positional(pattern, len(parts), str(subject.type)), parts, case)
    raise CompileError(f"this pattern cannot match `{subject.type}`", pattern.span)


def _bind(pattern: tree.NamePattern, subject: typed.Expression, case: _Case) -> None:
    if any(other.path.name == pattern.path.name for other, _ in case.bindings):
        raise CompileError(f"`{pattern.path.name}` is bound twice in this pattern", pattern.span)
    # As in Rust, a name inside a borrowed value borrows its part.
    if isinstance(places.root_of(subject), typed.Deref) and not isinstance(subject.type, types.Reference):
        subject = places.borrow(subject, places.is_mutable(subject), pattern.span)
    case.bindings.append((pattern, subject))


def _binds(body: Body, pattern: tree.NamePattern, subject: typed.Expression, case: _Case) -> bool:
    name = pattern.path.name
    if name is None or name == "None":
        return False
    found = body.checker.program.find(body.scope.module, name)
    if case.refutable and isinstance(found, Definition) and isinstance(found.item, tree.Const | tree.Variant):
        return pattern.mutable
    enum = places.dereferenced(subject).type
    if isinstance(enum, types.Enum) and any(variant.name == name for variant in enum.variants):
        raise CompileError(f"`{name}` would match anything", pattern.span, f"write `{enum.declaration.name}::{name}`")
    if not name[0].isupper() or pattern.mutable:
        return True
    # In `match`, a misspelt constant would silently match everything, so a capital never binds there.
    return not (found or body.scope.find(name, skip_variables=True) or case.refutable)


def _extreme(subject: typed.Expression, sign: int, span: Span) -> Known:
    """The end that a range such as `5..` leaves out."""
    scalar = current(subject.type)
    if not isinstance(scalar, types.Scalar) or scalar is BOOL:
        raise CompileError(f"a range cannot match `{scalar}`", span)
    return Known(scalar, sign * math.inf if scalar.is_float else scalar.highest if sign > 0 else scalar.lowest)


def _bound(body: Body, written: tree.Expression, type_: Type) -> Known:
    return expressions.constant(body.checker, body.scope, written, type_)


def _range(
    body: Body, subject: typed.Expression, low: Known, high: Known, inclusive: bool, span: Span, case: _Case
) -> coverage.Shape:
    first, last = expressions.known(low, span), expressions.known(high, span)
    scalar = current(subject.type)
    if low == high and inclusive:
        case.tests.append(operators.equal(body, subject, first, span))
    elif isinstance(scalar, types.Scalar) and ops.accepts("number", scalar):
        if not isinstance(scalar, Pending) and (low.value > high.value or (low == high and not inclusive)):
            raise CompileError("this range is empty", span)
        case.tests.append(typed.Apply(BOOL, span, "ge", (subject, first)))
        case.tests.append(typed.Apply(BOOL, span, "le" if inclusive else "lt", (subject, last)))
    else:
        raise CompileError(f"a range cannot match `{scalar}`", span)
    if isinstance(scalar, types.Scalar) and not scalar.is_float:
        return range(int(low.value), int(high.value) + inclusive)
    return []


def _named(
    body: Body, pattern: tree.Pattern, path: tree.Path, subject: typed.Expression, case: _Case
) -> coverage.Shape:
    entity, span = paths.resolve(body.checker, body.scope, path, as_type=True), pattern.span
    if not isinstance(entity, paths.VariantOf | types.Struct):
        if not isinstance(pattern, tree.NamePattern):
            raise CompileError(f"`{path.span.text}` is not a struct or a variant", path.span)
        value = _bound(body, path, subject.type)
        return _range(body, subject, value, value, True, span, case)
    owner = entity if isinstance(entity, types.Struct) else entity.enum
    if not unify(owner, subject.type):
        raise expressions.mismatch(current(subject.type), owner, span)
    title, names, _ = paths.shape_of(entity)
    variant, parts = 0, places.fields(subject)
    if isinstance(entity, paths.VariantOf) and isinstance(subject.type, types.Enum):
        variant, items = entity.variant, subject.type.variants[entity.variant].items
        case.tests.append(typed.IsVariant(BOOL, span, subject, variant))
        parts = [typed.Payload(item, span, subject, variant, at) for at, item in enumerate(items)]
    if not isinstance(pattern, tree.StructPattern):
        return _parts(body, variant, _positional(pattern, len(parts), title), parts, case)
    given = {name.name: inner for name, inner in pattern.fields}
    for name, _ in pattern.fields:
        if name.name not in names:
            raise CompileError(f"`{title}` has no field `{name.name}`", name.span, did_you_mean(name.name, names))
    if len(given) < len(pattern.fields) or (len(given) < len(names) and not pattern.open):
        raise CompileError(f"this pattern must name each field of `{title}` once", span, "or end it with `..`")
    return _parts(body, variant, [given.get(name, tree.Wildcard(span)) for name in names], parts, case)


def _positional(pattern: tree.Pattern, count: int, title: str) -> list[tree.Pattern]:
    items = list(pattern.items) if isinstance(pattern, tree.SequencePattern) else []
    rest = next((at for at, item in enumerate(items) if isinstance(item, tree.Rest)), None)
    if rest is not None:
        items[rest : rest + 1] = [tree.Wildcard(pattern.span)] * (count - len(items) + 1)
    if len(items) != count:
        raise CompileError(f"`{title}` has {counted(count, 'item')}, not {len(items)}", pattern.span)
    return items


def _parts(
    body: Body, variant: int, patterns: Sequence[tree.Pattern], parts: Sequence[typed.Expression], case: _Case
) -> coverage.Shape:
    return coverage.Built(variant, [_analyse(body, *pair, case) for pair in zip(patterns, parts, strict=True)])
