"""Asks the checker for the types inside a function, even in one that has mistakes."""

from __future__ import annotations

from dataclasses import replace

from cubec.compiler import typed, types
from cubec.compiler.check import kernels
from cubec.compiler.check.inference import current
from cubec.compiler.check.modules import Definition, Program
from cubec.compiler.errors import Span
from cubec.compiler.samples.search import sample_function
from cubec.compiler.syntax import tree
from cubec.editor.mentions import Frame, Local, mentions

# A variable's name that cannot clash with a user's, since it has a space.
_PROBE = "the probe"

# A type, and what stood for the function's generics, in words.
Inferred = tuple[types.Type, str]


def type_of_local(program: Program, function: Definition, local: Local, frame: Frame) -> Inferred | None:
    """The whole function is tried first, since later statements may decide the type of a literal."""
    name = path(local.span, local.name)
    return _variable(program, function, local.name, local.span) or type_of(program, function, name, frame)


def type_of(program: Program, function: Definition, expression: tree.Expression, frame: Frame) -> Inferred | None:
    """Checks the function with a body that has only the expression and the declarations that it needs."""
    item, span = kernels.function_of(function), expression.span
    probe = tree.Let(span, tree.NamePattern(span, path(span, _PROBE), False), None, expression, None)
    # A loop that never ends suits any type of result.
    forever = tree.Loop(span, None, tree.Block(span, (), None))
    body = tree.Block(span, _with_declarations(probe, frame), forever)
    launches = tuple(attribute for attribute in item.attributes if attribute.name == "launch")
    try:
        for attributes in [launches] * bool(launches) + [()]:
            function.item = replace(item, body=body, attributes=attributes)
            if found := _variable(program, function, _PROBE, span):
                return found
        return None
    finally:
        function.item = item


def path(span: Span, *names: str) -> tree.Path:
    return tree.Path(span, tuple(tree.Segment(name, span) for name in names))


def _variable(program: Program, function: Definition, name: str, span: Span) -> Inferred | None:
    if checked := sample_function(program, function):
        for each in typed.walk(checked[0].body):
            if isinstance(each, typed.Let) and (each.variable.name, each.variable.span.end) == (name, span.end):
                return current(each.variable.type, settle=True), checked[1]
    return None


def _with_declarations(probe: tree.Let, innermost: Frame) -> tuple[tree.Node, ...]:
    span, needed = probe.span, _names(probe)
    statements: tuple[tree.Node, ...] = (probe,)
    for frame in innermost.outward():
        if frame.is_item:
            break
        node, rest = frame.node, tree.Block(span, statements, None)
        if isinstance(node, tree.Block):
            items = [each for each in node.statements if Frame(each, None).is_item]
            statements = (replace(rest, statements=(*items, *statements)),)
        if needed.isdisjoint(local.name for local in frame.locals):
            continue
        match node:
            case tree.For():
                needed |= _names(node.values)
                statements = (replace(node, body=rest),)
            case (
                tree.Match(subject=value, arms=[tree.Arm(pattern=pattern)])
                | tree.Let(pattern=pattern, value=tree.Expression() as value, otherwise=tree.Block())
            ):
                needed |= _names(value)
                arms = tree.Arm(pattern, None, rest), tree.Arm(tree.Wildcard(span), None, tree.Block(span, (), None))
                statements = (tree.Match(span, value, arms, False),)
            case _:
                needed |= _names(node)
                statements = (node, *statements)
    return statements


def _names(node: tree.Node) -> set[str]:
    """Those that may be of locals."""
    return {each.segment.name for each in mentions(node) if each.role in ("value", "type") and not each.before}
