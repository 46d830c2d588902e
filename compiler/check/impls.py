"""Traits and impls: which types meet a bound, and where a method or an associated item is defined."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from cubec.compiler import ops, types
from cubec.compiler.check import declared, paths
from cubec.compiler.check.context import Checker, Meaning, Promise, Scope
from cubec.compiler.check.inference import Bindings, is_unbound, unify
from cubec.compiler.check.modules import Definition, is_abstract
from cubec.compiler.errors import CompileError, Span, counted, did_you_mean
from cubec.compiler.syntax import tree
from cubec.compiler.types import Known, Type


def _scalars_in(domain: ops.Domain) -> Callable[[Type], bool]:
    return lambda type_: isinstance(type_, types.Scalar) and ops.accepts(domain, type_)


BUILTIN_TRAITS: dict[str, Callable[[Type], bool]] = {
    "Float": _scalars_in("float"),
    "Int": _scalars_in("integer"),
    "Numeric": _scalars_in("number"),
    "Scalar": _scalars_in("any"),
    **dict.fromkeys(("Copy", "Clone", "Sized"), lambda type_: type_.is_value),
    **dict.fromkeys(("PartialEq", "Eq"), lambda type_: type_.is_value and not type_.holds_reference),
    "PartialOrd": _scalars_in("number"),
    "Tuple": lambda type_: isinstance(type_, types.Tuple),
}


class Bound(NamedTuple):
    """An item, with those of its generics that are known so far."""

    definition: Definition
    bindings: Bindings


def _trait_of(checker: Checker, impl: Definition) -> Definition | None:
    assert isinstance(impl.item, tree.Impl)
    if impl.item.trait is None:
        return None
    trait = paths.resolve_trait(checker, Scope(impl.module), impl.item.trait)
    if isinstance(trait, str):
        raise CompileError(f"`{trait}` is built in, and cannot be implemented", impl.item.trait.span)
    return trait


def _applied(checker: Checker, impl: Definition, subject: Type, span: Span) -> Bindings | None:
    """The impl's generics, if it is for this type."""

    def match() -> Bindings | None:
        assert isinstance(impl.item, tree.Impl)
        found: Bindings = {}
        pattern = declared.resolve(checker, declared.item_scope(checker, impl, {}), impl.item.subject)
        if not unify(pattern, subject, found) or unmet_bound(checker, impl, found):
            return None
        # A size that is computed from the generics could not be compared the first time.
        pattern = declared.resolve(checker, declared.item_scope(checker, impl, found), impl.item.subject)
        return found if unify(pattern, subject) else None

    key = "impl", impl, subject
    return None if key in checker.active else checker.once(key, "impl", span, match)


def _trait_bindings(checker: Checker, impl: Definition, found: Bindings, trait: Definition) -> Bindings:
    assert isinstance(impl.item, tree.Impl) and impl.item.trait
    last = impl.item.trait.segments[-1]
    scope = declared.item_scope(checker, impl, found)
    return declared.explicit_arguments(checker, scope, trait, last.arguments, {}, last.span)


def _implementations(checker: Checker, subject: Type, trait: Definition, span: Span) -> Iterator[Bound]:
    for impl in list(checker.program.impls):
        if _trait_of(checker, impl) is trait and (found := _applied(checker, impl, subject, span)) is not None:
            yield Bound(impl, found)


def trait_arguments(checker: Checker, subject: Type, trait: Definition, span: Span) -> Bindings | None:
    """With which the type first implements the trait, or None if it does not."""
    found = next(_implementations(checker, subject, trait, span), None)
    return found and _trait_bindings(checker, *found, trait)


def _bound_arguments(checker: Checker, scope: Scope, trait: Definition, bound: tree.Path) -> Bindings:
    positional = [each for each in bound.segments[-1].arguments if not isinstance(each, tree.AssociatedBinding)]
    return declared.explicit_arguments(checker, scope, trait, positional, {}, bound.span)


def satisfies(checker: Checker, scope: Scope, subject: Type, bound: tree.Path, found: Bindings) -> bool:
    """Whether the type meets the bound. Holes in the bound's arguments are recorded in `found`."""
    trait = paths.resolve_trait(checker, scope, bound)
    if isinstance(trait, str):
        return BUILTIN_TRAITS[trait](subject)
    written = bound.segments[-1].arguments
    wanted = _bound_arguments(checker, scope, trait, bound)
    for impl, bindings in _implementations(checker, subject, trait, bound.span):
        given, trial = _trait_bindings(checker, impl, bindings, trait), dict(found)
        pairs = [(wanted[name], given[name]) for name in wanted if name in given]
        for argument in written:
            if isinstance(argument, tree.AssociatedBinding):
                actual = paths.associated_type(checker, subject, tree.Segment(argument.name, argument.span))
                pairs.append((declared.resolve(checker, scope, argument.type), actual))
        if all(unify(pattern, actual, trial) for pattern, actual in pairs):
            found |= trial
            return True
    return False


def unmet_bound(checker: Checker, definition: Definition, bindings: Bindings) -> tuple[tree.Generic, tree.Path] | None:
    """Also infers the generics that appear only in bounds, adding them to `bindings`."""
    waiting = [generic for generic in definition.item.generics if generic.bounds]
    while ready := [each for each in waiting if each.name in bindings and not is_unbound(bindings[each.name])]:
        for generic in ready:
            waiting.remove(generic)
            subject = bindings[generic.name]
            scope = declared.item_scope(checker, definition, bindings)
            for bound in generic.bounds:
                if isinstance(subject, Known) or not satisfies(checker, scope, subject, bound, bindings):
                    return generic, bound
    return None


def check_bounds(checker: Checker, definition: Definition, bindings: Bindings, span: Span) -> None:
    for each in filter(None, (definition.owner, definition)):
        if unmet := unmet_bound(checker, each, bindings):
            generic, bound = unmet
            message = f"`{generic.name}` of `{definition.name}` must be `{bound.span.text}`"
            raise CompileError(f"{message}, and `{bindings[generic.name]}` is not", span)


def _candidates(checker: Checker, subject: Type, name: str | None, span: Span) -> Iterator[tuple[Definition, Bound]]:
    """Each member, with the impl that brings it. Without a name, all of them."""
    for impl in list(checker.program.impls):
        trait = _trait_of(checker, impl)
        members = (trait.members if trait else {}) | impl.members
        if (name is None or name in members) and (found := _applied(checker, impl, subject, span)) is not None:
            for member in members.values() if name is None else [members[name]]:
                if trait and member.owner is trait:
                    yield impl, Bound(member, {"Self": subject} | _trait_bindings(checker, impl, found, trait))
                else:
                    yield impl, Bound(member, found)


def promises(checker: Checker, scope: Scope, function: Definition, given: Sequence[Type]) -> tuple[Promise, ...]:
    """What a function's bounds, its `impl Trait` parameters and its own trait say, supertraits included."""
    item, owner = function.item, function.owner
    assert isinstance(item, tree.Function)
    found: list[Promise] = []

    def add(subject: Meaning, trait: Definition, arguments: Bindings) -> None:
        assert isinstance(trait.item, tree.Trait)
        if isinstance(subject, Type) and (promise := Promise(subject, trait, arguments)) not in found:
            checker.count(1 + len(found), item.span)
            found.append(promise)
            for supertrait in trait.item.supertraits:
                add_bound(declared.item_scope(checker, trait, {"Self": subject} | arguments), subject, supertrait)

    def add_bound(within: Scope, subject: Meaning, bound: tree.Path) -> None:
        if isinstance(trait := paths.resolve_trait(checker, within, bound), Definition):
            add(subject, trait, _bound_arguments(checker, within, trait, bound))

    for generic in (*(owner.item.generics if owner else ()), *item.generics):
        for bound in generic.bounds:
            add_bound(scope, scope.names[generic.name], bound)
    if owner and isinstance(owner.item, tree.Trait):
        own = {generic.name: scope.names[generic.name] for generic in owner.item.generics}
        add(scope.names["Self"], owner, {name: each for name, each in own.items() if isinstance(each, Type | Known)})
    for parameter, type_ in zip([each for each in item.parameters if not each.comptime], given, strict=True):
        written = parameter.type.target if isinstance(parameter.type, tree.ReferenceType) else parameter.type
        if isinstance(written, tree.OpaqueType):
            add_bound(scope, type_.target if isinstance(type_, types.Reference) else type_, written.bound)
    return tuple(found)


def _keeps(checker: Checker, impl: Definition, promise: Promise, span: Span) -> bool:
    if _trait_of(checker, impl) is not promise.trait:
        return False
    given = _trait_bindings(checker, impl, _applied(checker, impl, promise.subject, span) or {}, promise.trait)
    return all(unify(wanted, given[name]) for name, wanted in promise.arguments.items() if name in given)


def promised(scope: Scope, subject: Type, name: str) -> list[Promise]:
    return [each for each in scope.promises if name in each.trait.members and each.subject == subject]


def find_member(
    checker: Checker, scope: Scope, subject: Type, name: tree.Segment, trait: Definition | None = None
) -> Bound | None:
    """As in Rust, a bound's trait comes first, then the type's own members, then any other trait's."""
    everything = list(_candidates(checker, subject, name.name, name.span))
    own = [each for each in everything if _trait_of(checker, each[0]) is None]
    others = [each for each in everything if each not in own]
    if trait:
        own, others = [], [each for each in others if _trait_of(checker, each[0]) is trait]
    bounds = promised(scope, subject, name.name)
    candidates = (
        [each for each in others if any(_keeps(checker, each[0], bound, name.span) for bound in bounds)]
        or [each for each in own if each[1].definition.item.public or each[0].module.source is scope.module.source]
        # The library's traits and a user's may use one name for different things.
        or [each for each in others if each[0].module.is_library == scope.module.is_library]
        or others
    )
    if own and not candidates:
        raise CompileError(f"`{name.name}` is private to {own[0][0].module.source.name}", name.span, "declare it `pub`")
    if len(candidates) > 1:
        traits = [_trait_of(checker, impl) for impl, _ in candidates]
        hint = (
            f"name the trait, as in `{traits[0].name}::{name.name}(...)`"
            if traits[0] and len(set(traits)) > 1
            else None
        )
        error = CompileError(f"more than one impl gives `{subject}` a `{name.name}`", name.span, hint)
        error.notes += [("one is here", impl.item.span) for impl, _ in candidates]
        raise error
    if candidates and is_abstract(candidates[0][1].definition.item):
        validate(checker, candidates[0][0])
    return candidates[0][1] if candidates else None


def member_names(checker: Checker, subject: Type, span: Span) -> list[str]:
    return [member.definition.name for _, member in _candidates(checker, subject, None, span)]


def implementors(checker: Checker, trait: Definition) -> list[Type]:
    """The types that have an impl of their own for the trait."""
    subjects = [
        declared.resolve(checker, declared.item_scope(checker, impl, {}), impl.item.subject)
        for impl in list(checker.program.impls)
        if isinstance(impl.item, tree.Impl) and _trait_of(checker, impl) is trait
    ]
    return [subject for subject in subjects if not is_unbound(subject)]


def validate(checker: Checker, impl: Definition) -> None:
    """Checks that an impl has exactly what its trait declares."""
    assert isinstance(impl.item, tree.Impl)
    subject = declared.resolve(checker, declared.item_scope(checker, impl, {}), impl.item.subject)
    trait = _trait_of(checker, impl)
    if trait is None:
        return
    assert isinstance(trait.item, tree.Trait)
    for name, member in impl.members.items():
        wanted = trait.members.get(name)
        if wanted is None or type(wanted.item) is not type(member.item):
            hint = did_you_mean(name, set(trait.members) - {name})
            raise CompileError(f"the trait `{trait.name}` declares no such `{name}`", member.item.span, hint)
    for name, member in trait.members.items():
        if is_abstract(member.item) and name not in impl.members:
            raise CompileError(f"this impl of `{trait.name}` lacks `{name}`", impl.item.subject.span)
    for name, member in impl.members.items():
        _compare_signatures(checker, member, trait.members[name], subject)
    for supertrait in trait.item.supertraits:
        scope = declared.item_scope(checker, trait, {"Self": subject} | _trait_bindings(checker, impl, {}, trait))
        if not is_unbound(subject) and not satisfies(checker, scope, subject, supertrait, {}):
            message = f"`{trait.name}` needs `{subject}` to be `{supertrait.span.text}` too"
            raise CompileError(message, impl.item.subject.span)


def _compare_signatures(checker: Checker, member: Definition, wanted: Definition, subject: Type) -> None:
    ours, theirs = member.item, wanted.item
    if not (isinstance(ours, tree.Function) and isinstance(theirs, tree.Function)):
        return
    assert member.owner and wanted.owner
    if len(ours.parameters) != len(theirs.parameters):
        message = f"in `{wanted.owner.name}`, `{ours.name}` takes {counted(len(theirs.parameters), 'parameter')}"
        raise CompileError(message, ours.span)
    for one, other in zip(ours.parameters, theirs.parameters, strict=True):
        if one.comptime != other.comptime:
            message = f"in `{wanted.owner.name}`, this parameter is {'' if other.comptime else 'not '}`comptime`"
            raise CompileError(message, one.pattern.span)
    bindings = {"Self": subject} | _trait_bindings(checker, member.owner, {}, wanted.owner)
    scopes = declared.item_scope(checker, member, {}), declared.item_scope(checker, wanted, bindings)
    pairs = [(one.type, other.type) for one, other in zip(ours.parameters, theirs.parameters, strict=True)]
    nothing = tree.TupleType(ours.span, ())
    for written, model in [*pairs, (ours.result or nothing, theirs.result or nothing)]:
        given, expected = declared.resolve(checker, scopes[0], written), declared.resolve(checker, scopes[1], model)
        if not unify(expected, given):
            raise CompileError(f"`{wanted.owner.name}` declares `{expected}` here, not `{given}`", written.span)
