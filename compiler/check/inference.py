"""Matching types against each other: infers generics, and the types of unsuffixed literals."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field, replace

from cubec.compiler import types
from cubec.compiler.types import Hole, Known, OpenSize, Scalar, Type

Bindings = dict[str, Type | Known]


@dataclass(eq=False)
class _Link:
    to: Scalar | None = None
    # Whether it got its default, because the type was needed before any use had fixed it.
    is_default: bool = False


class Pending(Scalar, eq=False):
    """The type of a literal that no use has fixed yet. Until one does, it acts as `i32` or `f32`."""

    link: _Link = field(default_factory=_Link)
    age: int = field(default_factory=itertools.count().__next__)

    @property
    def leader(self) -> Pending:
        """The oldest of the literals that must have the same type. It holds the link to that type."""
        leader = self
        while isinstance(leader.link.to, Pending):
            leader = leader.link.to
        if leader is not self:
            self.link.to = leader
        return leader

    @property
    def is_unclaimed(self) -> bool:
        return self.leader.link.to is None or self.leader.link.is_default


def _followed(type_: Type) -> Type:
    if not isinstance(type_, Pending):
        return type_
    leader = type_.leader
    return leader.link.to or leader


def _settled(type_: Type) -> Type:
    type_ = _followed(type_)
    if isinstance(type_, Pending):
        type_.link.to, type_.link.is_default = types.SCALARS[type_.name], True
    return _followed(type_)


def at_defaults(type_: Type) -> Type:
    """With each pending type shown as its default. Unlike settling, this leaves them pending."""
    if not _has_pending(type_ := current(type_)):
        return type_
    return types.rebuild(type_, lambda part: types.SCALARS[part.name] if isinstance(part, Pending) else part)


def current(type_: Type, settle: bool = False) -> Type:
    """With all that is known of pending types put in. `settle` gives the rest their defaults."""
    change = _settled if settle else _followed
    if isinstance(type_, Scalar):
        return change(type_)
    return types.rebuild(type_, change) if _has_pending(type_) else type_


def _has_pending(type_: Type) -> bool:
    # Generic arguments are settled when they are bound, so a struct or an enum has none.
    if isinstance(type_, Scalar):
        return isinstance(type_, Pending)
    return not isinstance(type_, types.Nominal) and any([_has_pending(part) for part in type_.parts])


def settled(argument: Type | Known) -> Type | Known:
    if isinstance(argument, Known):
        type_ = current(argument.type, settle=True)
        return argument if type_ is argument.type else Known(type_, argument.value)
    return current(argument, settle=True)


def is_open(argument: Type | Known, known_size: str | None = None) -> bool:
    """Whether it mentions a generic that is not known yet."""
    if isinstance(argument, Scalar):
        return False
    match argument:
        case Known(_, size) | types.Line(_, size) | types.Array(_, size):
            if isinstance(size, OpenSize) and size.name != known_size:
                return True
        case types.Block() if any(isinstance(size, OpenSize) and size.name != known_size for size in argument.shape):
            return True
        case Hole():
            return True
        case types.Nominal():
            return any([is_open(each, known_size) for each in argument.arguments])
    return isinstance(argument, Type) and any([is_open(part, known_size) for part in argument.parts])


def needs_value(type_: Type) -> bool:
    """Whether a declared type leaves something for the value to decide."""
    return any(
        isinstance(part, types.Opaque | Hole) or (isinstance(part, types.Tensor) and part.rank is None)
        for part in type_.walk()
    )


def unify(pattern: Type | Known, actual: Type | Known, found: Bindings | None = None) -> bool:
    """Whether the two can be one type. Named holes in `pattern` are recorded in `found`."""
    if pattern is actual:
        return True
    if isinstance(pattern, Hole):
        return _bind(pattern.name, actual, found)
    if isinstance(actual, Hole | types.Opaque):
        return True
    if isinstance(pattern, Known) or isinstance(actual, Known):
        if not (isinstance(pattern, Known) and isinstance(actual, Known)):
            return False
        if types.scalar_or_none(pattern.type) and types.scalar_or_none(actual.type):
            return pattern.bits == actual.bits or is_open(pattern) or is_open(actual)
        return pattern == actual
    if isinstance(pattern, types.Opaque):
        return pattern.admits(current(actual, settle=True))
    if isinstance(pattern, Scalar) and isinstance(actual, Scalar):
        return _unify_scalars(types.scalar_of(_followed(pattern)), types.scalar_of(_followed(actual)))
    match pattern, actual:
        case (types.Line(_, wanted), types.Line(_, given)) | (types.Array(_, wanted), types.Array(_, given)):
            agree = _unify_sizes(wanted, given, found)
        case types.Block(_, rows, columns), types.Block(_, given_rows, given_columns):
            agree = _unify_sizes(rows, given_rows, found) and _unify_sizes(columns, given_columns, found)
        case types.Tensor(_, rank), types.Tensor(_, other):
            agree = rank is None or other is None or rank == other
        case types.Reference(_, mutable), types.Reference(_, other_mutable):
            agree = mutable == other_mutable
        case types.Nominal(one, ours), types.Nominal(two, theirs):
            agree = one is two and all([unify(a, b, found) for a, b in zip(ours, theirs, strict=True)])
        case types.Special(), types.Special():
            agree = pattern == actual
        case _:
            agree = type(pattern) is type(actual) and len(pattern.parts) == len(actual.parts)
    return agree and all([unify(a, b, found) for a, b in zip(pattern.parts, actual.parts, strict=True)])


def closeness(wanted: Type, given: Type) -> int:
    """0 if a value cannot be passed, 1 if it can, 2 if it can with literals at their defaults. It fixes no type."""
    if isinstance(wanted, types.Reference) and isinstance(given, types.Reference):
        wanted, given = wanted.target, given.target
    if unify(wanted, at_defaults(given)):
        return 2
    fresh = types.rebuild(
        current(given), lambda part: replace(part, link=_Link()) if isinstance(part, Pending) else part
    )
    return int(unify(wanted, fresh))


def _bind(name: str, actual: Type | Known, found: Bindings | None) -> bool:
    if found is None or name == "_" or actual is types.NEVER:
        return True
    if name in found:
        return unify(found[name], actual)
    if not isinstance(actual, Hole | types.Opaque) and not is_unbound(actual):
        found[name] = actual
    return True


def is_unbound(argument: Type | Known) -> bool:
    """Like `is_open`, but an open LINE_SIZE counts as known: a launch binds generics before it picks the width."""
    return is_open(argument, "LINE_SIZE")


def _unify_sizes(wanted: int, given: int, found: Bindings | None) -> bool:
    if isinstance(wanted, OpenSize):
        return wanted.name == "LINE_SIZE" or _bind(wanted.name, Known(types.USIZE[32], given), found)
    return isinstance(given, OpenSize) or wanted == given


def _unify_scalars(first: Scalar, second: Scalar) -> bool:
    if first is second:
        return True
    if isinstance(first, Pending) and isinstance(second, Pending) and first.age < second.age:
        first, second = second, first
    for one, other in (first, second), (second, first):
        if isinstance(one, Pending) and one.is_float == other.is_float and other is not types.BOOL:
            one.link.to = other
            return True
    return False
