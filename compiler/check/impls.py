"""Traits and impls: which types meet a bound, and where a method or an associated item is defined."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from cubec.compiler import ops, types
from cubec.compiler.check import declared
from cubec.compiler.check.context import Assumption, Checker, Meaning, Scope
from cubec.compiler.check.inference import Bindings, is_unbound, unify
from cubec.compiler.check.modules import LIBRARY, PRELUDE, Definition, ImplIndex, Module, is_abstract
from cubec.compiler.errors import IN_LIBRARY, CompileError, Span, counted, did_you_mean, keep_out_of_library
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


def _index(checker: Checker) -> ImplIndex:
    program, index = checker.program, checker.program.index
    while len(index.traits) < len(program.impls):
        impl = program.impls[len(index.traits)]
        index.traits[impl] = trait = _trait_of(checker, impl)
        index.by_trait.setdefault(trait, []).append(impl)
        for name in (trait.members if trait else {}) | impl.members:
            index.by_member.setdefault(name, []).append(impl)
    return index


def _trait_of(checker: Checker, impl: Definition) -> Definition | None:
    if impl in checker.program.index.traits:
        return checker.program.index.traits[impl]
    assert isinstance(impl.item, tree.Impl)
    if impl.item.trait is None:
        return None
    trait = resolve_trait(checker, Scope(impl.module), impl.item.trait)
    if isinstance(trait, str):
        raise CompileError(f"`{trait}` is built in, and cannot be implemented", impl.item.trait.span)
    return trait


def _subject(checker: Checker, impl: Definition, bindings: Bindings) -> Type:
    assert isinstance(impl.item, tree.Impl)
    return declared.resolve(checker, declared.item_scope(checker, impl, bindings), impl.item.subject)


def _applied(checker: Checker, impl: Definition, subject: Type, span: Span) -> Bindings | None:
    """The impl's generics, if it is for this type."""

    def match() -> Bindings | None:
        found: Bindings = {}
        if (general := ("subject", impl)) not in checker.memo:
            checker.memo[general] = _subject(checker, impl, {})
        if not unify(checker.memo[general], subject, found) or unmet_bound(checker, impl, found):
            return None
        # A size that is computed from the generics could not be compared the first time.
        return found if unify(_subject(checker, impl, found), subject) else None

    key = "impl", impl, subject
    return None if key in checker.active else checker.once(key, "impl", span, match)


def _trait_bindings(checker: Checker, impl: Definition, found: Bindings, trait: Definition) -> Bindings:
    assert isinstance(impl.item, tree.Impl) and impl.item.trait
    last = impl.item.trait.segments[-1]
    if not (last.arguments or trait.item.generics):
        return {}
    scope = declared.item_scope(checker, impl, found)
    scope.names["Self"] = subject = declared.resolve(checker, scope, impl.item.subject)
    return _with_defaults(checker, scope, trait, last.arguments, subject, last.span)


def _with_defaults(
    checker: Checker, scope: Scope, trait: Definition, written: Sequence[tree.Node], subject: Type, span: Span
) -> Bindings:
    bindings = declared.explicit_arguments(checker, scope, trait, written, {"Self": subject}, span, defaults=True)
    return {name: value for name, value in bindings.items() if name != "Self"}


def _implementations(checker: Checker, subject: Type, trait: Definition, span: Span) -> Iterator[Bound]:
    for impl in _index(checker).by_trait.get(trait, [])[:]:
        if (found := _applied(checker, impl, subject, span)) is not None:
            yield Bound(impl, found)


def is_overloaded(checker: Checker, subject: Type, trait: Definition, span: Span) -> bool:
    """Whether it has an impl besides those that the trait's own module gives to plain numbers."""
    found = _implementations(checker, subject, trait, span)
    return any(impl.module is not trait.module for impl, _ in found)


def takes(checker: Checker, subject: Type, trait: Definition, operand: Type, span: Span) -> bool:
    """Whether it has an operator's trait for this right operand."""
    found = (_trait_bindings(checker, *each, trait) for each in _implementations(checker, subject, trait, span))
    return any(unify(wanted, operand) for bindings in found for wanted in bindings.values())


def implements(checker: Checker, subject: Type, module: str, name: str, span: Span) -> list[Type] | None:
    """The generic arguments with which the type first has this trait of the library, or None if it lacks it."""
    trait = checker.program.library_item(module, name)
    found = next(_implementations(checker, subject, trait, span), None)
    return found and [each for each in _trait_bindings(checker, *found, trait).values() if isinstance(each, Type)]


def _bound_arguments(checker: Checker, scope: Scope, subject: Type, trait: Definition, bound: tree.Path) -> Bindings:
    positional = [each for each in bound.segments[-1].arguments if not isinstance(each, tree.AssociatedBinding)]
    return _with_defaults(checker, scope, trait, positional, subject, bound.span)


def satisfies(checker: Checker, scope: Scope, subject: Type, bound: tree.Path, found: Bindings) -> bool:
    """Whether the type meets the bound. Holes in the bound's arguments are recorded in `found`."""
    # By identity, since a large type is slow to hash. The memo keeps the type alive.
    if (key := ("meets", bound, id(subject))) in checker.memo:
        return True
    trait = resolve_trait(checker, scope, bound)
    if isinstance(trait, str):
        return BUILTIN_TRAITS[trait](subject)
    written = bound.segments[-1].arguments
    wanted = _bound_arguments(checker, scope, subject, trait, bound)
    for impl, bindings in _implementations(checker, subject, trait, bound.span):
        given, trial = _trait_bindings(checker, impl, bindings, trait), dict(found)
        pairs = [(wanted[name], given[name]) for name in wanted if name in given]
        for argument in written:
            if isinstance(argument, tree.AssociatedBinding):
                name, within = tree.Segment(argument.name, argument.span), Scope(impl.module, item=impl)
                actual = checker.associated_type(subject, name, within)
                pairs.append((declared.resolve(checker, scope, argument.type), actual))
        if all(unify(pattern, actual, trial) for pattern, actual in pairs):
            found |= trial
            if not written:
                checker.memo[key] = subject
            return True
    return False


def admits(checker: Checker, scope: Scope, actual: Type, bound: tree.Path) -> bool:
    """Whether a value can stand for `impl Trait`. A reference has the methods of its target, so it can too."""
    sees_through = isinstance(actual, types.Reference) and not isinstance(resolve_trait(checker, scope, bound), str)
    subjects = (*actual.parts, actual) if sees_through else (actual,)
    return any(satisfies(checker, scope, subject, bound, {}) for subject in subjects)


def unmet_bound(checker: Checker, definition: Definition, bindings: Bindings) -> tuple[str, Meaning, tree.Path] | None:
    """Also infers the generics that appear only in bounds, adding them to `bindings`."""
    waiting = [generic for generic in definition.item.generics if generic.bounds]
    while ready := [each for each in waiting if each.name in bindings and not is_unbound(bindings[each.name])]:
        for generic in ready:
            waiting.remove(generic)
            subject = bindings[generic.name]
            scope = declared.item_scope(checker, definition, bindings)
            for bound in generic.bounds:
                if isinstance(subject, Known) or not satisfies(checker, scope, subject, bound, bindings):
                    return generic.name, subject, bound
    for written, bounds in definition.item.predicates:
        scope = declared.item_scope(checker, definition, bindings)
        subject = declared.resolve(checker, scope, written)
        for bound in bounds:
            if not is_unbound(subject) and not satisfies(checker, scope, subject, bound, bindings):
                return written.span.text, subject, bound
    return None


def check_bounds(checker: Checker, definition: Definition, bindings: Bindings, span: Span) -> None:
    for each in filter(None, (definition.owner, definition)):
        if unmet := unmet_bound(checker, each, bindings):
            name, subject, bound = unmet
            message = f"`{name}` of `{definition.name}` must be `{bound.span.text}`, and `{subject}` is not"
            error = CompileError(message, span)
            if bound.span.in_library and not span.in_library:
                error.notes.append((IN_LIBRARY, bound.span))
            raise error


def _candidates(checker: Checker, subject: Type, name: str | None, span: Span) -> Iterator[tuple[Definition, Bound]]:
    """Each member, with the impl that brings it. Without a name, all of them."""
    index = _index(checker)
    for impl in list(index.traits if name is None else index.by_member.get(name, ())):
        if (found := _applied(checker, impl, subject, span)) is not None:
            trait = index.traits[impl]
            members = (trait.members if trait else {}) | impl.members
            for member in members.values() if name is None else [members[name]]:
                if trait and member.owner is trait:
                    yield impl, Bound(member, {"Self": subject} | _trait_bindings(checker, impl, found, trait))
                else:
                    yield impl, Bound(member, found)


def assumptions(
    checker: Checker, scope: Scope, definition: Definition, given: Sequence[Type]
) -> tuple[Assumption, ...]:
    """What an item's bounds, its `impl Trait` parameters and its own trait say, supertraits included."""
    item, owner = definition.item, definition.owner
    found: list[Assumption] = []

    def add(subject: Meaning | None, trait: Definition, arguments: Bindings) -> None:
        assert isinstance(trait.item, tree.Trait)
        if isinstance(subject, Type) and (assumption := Assumption(subject, trait, arguments)) not in found:
            checker.count(1 + len(found), item.span)
            found.append(assumption)
            for supertrait in trait.item.supertraits:
                add_bound(declared.item_scope(checker, trait, {"Self": subject} | arguments), subject, supertrait)

    def add_bound(within: Scope, subject: Meaning | None, bound: tree.Path) -> None:
        if isinstance(trait := resolve_trait(checker, within, bound), Definition) and isinstance(subject, Type):
            add(subject, trait, _bound_arguments(checker, within, subject, trait, bound))

    for generic in (*(owner.item.generics if owner else ()), *item.generics):
        for bound in generic.bounds:
            add_bound(scope, scope.find(generic.name, skip_variables=True), bound)
    if owner and isinstance(owner.item, tree.Trait):
        own = {generic.name: scope.find(generic.name, skip_variables=True) for generic in owner.item.generics}
        add(scope.find("Self"), owner, {name: each for name, each in own.items() if isinstance(each, Type | Known)})
    parameters = [each for each in item.parameters if not each.comptime] if isinstance(item, tree.Function) else []
    for parameter, type_ in zip(parameters, given, strict=False):
        written = parameter.type.target if isinstance(parameter.type, tree.ReferenceType) else parameter.type
        if isinstance(written, tree.OpaqueType):
            add_bound(scope, type_.target if isinstance(type_, types.Reference) else type_, written.bound)
    return tuple(found)


def _fulfils(checker: Checker, impl: Definition, assumption: Assumption, span: Span) -> bool:
    if _trait_of(checker, impl) is not assumption.trait:
        return False
    given = _trait_bindings(checker, impl, _applied(checker, impl, assumption.subject, span) or {}, assumption.trait)
    return all(unify(wanted, given[name]) for name, wanted in assumption.arguments.items() if name in given)


def assumed(scope: Scope, subject: Type, name: str) -> list[Assumption]:
    return [each for each in scope.assumptions if name in each.trait.members and each.subject == subject]


def find_member(
    checker: Checker,
    scope: Scope,
    subject: Type,
    name: tree.Segment,
    trait: Definition | None = None,
    fit: Callable[[Bound], int] | None = None,
) -> Bound | None:
    """As in Rust, a bound's trait comes first, then the type's own members, then any other trait's.

    `fit` rates a method against a call's arguments, to tell apart impls such as `Mul<f32>` and `Mul<Complex>`.
    """
    everything = list(_candidates(checker, subject, name.name, name.span))
    own = [each for each in everything if _trait_of(checker, each[0]) is None]
    others = [each for each in everything if _trait_of(checker, each[0])]
    if trait:
        own, others = [], [each for each in others if _trait_of(checker, each[0]) is trait]
    if trait and fit and len(others) > 1:
        others = [each for each in others if fit(each[1])] or others[:1]
    bounds = assumed(scope, subject, name.name)
    candidates = (
        _nearest(checker, scope, subject, name, others)
        or [each for each in others if any(_fulfils(checker, each[0], bound, name.span) for bound in bounds)]
        or [each for each in own if each[1].definition.item.public or each[0].module.source is scope.module.source]
        # The library's traits and a user's may use one name for different things.
        or [each for each in others if each[0].module.is_library == scope.module.is_library]
        or others
    )
    if own and not candidates:
        raise CompileError(f"`{name.name}` is private to {own[0][0].module.source.name}", name.span, "declare it `pub`")
    if fit and len(candidates) > 1 and all(impl.module.is_library for impl, _ in candidates):
        # `Combine` and `Reduction` both give `Sum` an `identity`, and the arguments say which is meant.
        candidates = [each for each in candidates if fit(each[1])] or candidates
    traits = [_trait_of(checker, impl) for impl, _ in candidates]
    if fit and len(candidates) > 1 and traits[0] and len(set(traits)) == 1:
        best = max(fit(member) for _, member in candidates)
        # If none fits, the call of the first says why.
        candidates = [each for each in candidates if fit(each[1]) == best] if best else candidates[:1]
    if len(candidates) > 1 and is_unbound(subject) and isinstance(candidates[0][1].definition.item, tree.TypeAlias):
        return None
    if len(candidates) > 1:
        hint = (
            f"name the trait, as in `{traits[0].name}::{name.name}(...)`"
            if traits[0] and len(set(traits)) > 1 and getattr(candidates[0][1].definition.item, "has_receiver", False)
            else None
        )
        error = CompileError(f"more than one impl gives `{subject}` a `{name.name}`", name.span, hint)
        error.notes += [("one is here", impl.item.span) for impl, _ in candidates]
        raise error
    if candidates and is_abstract(candidates[0][1].definition.item):
        validate(checker, candidates[0][0])
    return candidates[0][1] if candidates else None


def _nearest(
    checker: Checker, scope: Scope, subject: Type, name: tree.Segment, candidates: list[tuple[Definition, Bound]]
) -> list[tuple[Definition, Bound]]:
    """What `Self::Output` or `T::SIZE` means where several traits have one: the enclosing impl's, or the bound's."""
    item = scope.item
    if item is None or len(candidates) < 2:
        return []
    is_type = isinstance(candidates[0][1].definition.item, tree.TypeAlias)
    # A function's scope holds its bounds already. That of a constant or a type does not.
    if not is_type and scope.assumptions:
        return []
    if is_type and (enclosing := [each for each in candidates if each[0] in (item, item.owner)]):
        return enclosing
    # Without an item, so that a bound which is itself ambiguous does not come back here.
    bounds = [each for each in assumptions(checker, replace(scope, item=None), item, ()) if each.subject == subject]
    return [each for each in candidates if any(_fulfils(checker, each[0], bound, name.span) for bound in bounds)]


def user_defines(checker: Checker, subject: Type, name: tree.Segment) -> bool:
    """Whether an impl outside the library gives the type a member of this name."""
    named = [impl for impl in _index(checker).by_member.get(name.name, ()) if not impl.module.is_library]
    return any(_applied(checker, impl, subject, name.span) is not None for impl in named)


def member_names(checker: Checker, subject: Type, span: Span) -> list[str]:
    return [member.definition.name for _, member in _candidates(checker, subject, None, span)]


def implementors(checker: Checker, trait: Definition) -> list[Type]:
    """The types that have an impl of their own for the trait."""
    subjects = [_subject(checker, impl, {}) for impl in _index(checker).by_trait.get(trait, [])[:]]
    return [subject for subject in subjects if not is_unbound(subject)]


def validate(checker: Checker, impl: Definition) -> None:
    """Checks that an impl has exactly what its trait declares."""
    assert isinstance(impl.item, tree.Impl)
    subject = _subject(checker, impl, {})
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
        try:
            _compare_signatures(checker, member, trait.members[name], subject)
        except CompileError as error:
            keep_out_of_library(error, member.item.span)
            raise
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


def resolve_trait(checker: Checker, scope: Scope, path: tree.Path) -> Definition | str:
    """It looks only through modules, since a look inside a type needs the traits of all impls."""
    (first, *rest), program = path.segments, checker.program
    found = program.library_at(rest) if first.name == "std" and rest else program.find(scope.module, first.name)
    while rest and isinstance(found, Module):
        found = program.exported(found, rest.pop(0))
    if isinstance(found, Definition) and isinstance(found.item, tree.Trait) and not rest:
        return found
    if found is None and first.name in BUILTIN_TRAITS and not rest:
        return first.name
    if found is None and first.name not in declared.TYPE_NAMES:
        hint = where_in_library(first.name) or did_you_mean(
            first.name, [*program.names(scope.module), *PRELUDE, *BUILTIN_TRAITS]
        )
        raise CompileError(f"cannot find the trait `{first.name}`", first.span, hint)
    raise CompileError(f"`{path.span.text}` is not a trait", path.span)


def where_in_library(name: str) -> str | None:
    for file in sorted(LIBRARY.rglob("*.cube")):
        if re.search(rf"(?m)^pub \w+ {re.escape(name)}\b", file.read_text(encoding="utf-8")):
            return f"write `use std::{'::'.join(file.relative_to(LIBRARY).with_suffix('').parts)}::{name};`"
    return None
