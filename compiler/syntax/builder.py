"""Builds the syntax tree as Lark reduces: one method for each rule of grammar/cube.lark."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lark import Token, Transformer

from cubec.compiler.errors import CompileError, Source, Span
from cubec.compiler.syntax import literals, operators, tree
from cubec.compiler.syntax.hints import hint_at

# Lark lets a keyword be a name wherever the keyword would make no sense.
KEYWORDS = frozenset(
    """
    as break comptime const continue else enum false fn for if impl in let loop match mut pub return struct trait
    true type use where while
    """.split()
)

Children = list[Any]
Suffix = Callable[[tree.Expression], tree.Expression]


class TreeBuilder(Transformer[Token, Any]):
    source: Source

    # These rules only gather their children.
    start = attributes = visibility = parameters = generics = bounds = where = named_fields = tuple
    generic_arguments = let_test = tuple

    def span(self, first: Token, last: Token | None = None) -> Span:
        return Span(self.source, first.start_pos or 0, (last or first).end_pos or 0)

    def segment(self, name: Token, arguments: tuple[tree.Node, ...] = ()) -> tree.Segment:
        if name.value in KEYWORDS:
            span = self.span(name)
            raise CompileError(f"expected a name, found the keyword `{name}`", span, hint_at(span))
        return tree.Segment(name.value, self.span(name), arguments)

    def named(self, name: Token) -> tuple[Span, str]:
        segment = self.segment(name)
        return segment.span, segment.name

    def name_path(self, name: Token) -> tree.Path:
        return tree.Path(self.span(name), (self.segment(name),))

    def binding(self, name: Token, mutable: bool) -> tree.NamePattern:
        return tree.NamePattern(self.span(name), self.name_path(name), mutable)

    def prefixed(self, prefix: Token, operand: tree.Expression) -> tree.Expression:
        span = self.span(prefix).to(operand.span)
        # The sign belongs to the number, or `-128i8` would not fit.
        if prefix == "-" and isinstance(operand, tree.Number) and not operand.negative:
            return tree.Number(span, operand.magnitude, operand.suffix, negative=True)
        return tree.Unary(span, prefix.value, operand)

    # Items

    def item(self, children: Children) -> Any:
        return replace(children[2], attributes=children[0], public=children[1] is not None)

    def attribute(self, children: Children) -> tree.Attribute:
        return tree.Attribute(children[2].value, self.span(children[0], children[-1]), _without_tokens(children))

    def attribute_argument(self, children: Children) -> tuple[str | None, tree.Expression]:
        return children[0].value if len(children) == 2 else None, children[-1]

    def function(self, children: Children) -> tree.Item:
        modifier, _, name, generics, parameters, result, where, end = children
        body = end if isinstance(end, tree.Block) else None
        function = tree.Function(*self.named(name), generics, parameters, result, body, modifier == "kernel")
        return _with_predicates(function, where)

    def parameter(self, children: Children) -> tree.Parameter:
        comptime, pattern, _, type_, _, default = children
        return tree.Parameter(pattern, type_, bool(comptime), default)

    def receiver(self, children: Children) -> tree.Parameter:
        span, borrowed, mutable = self.span(children[0], children[-1]), children[0] == "&", "mut" in children
        own = tree.Path(span, (tree.Segment("Self", span),))
        pattern = tree.NamePattern(span, self.name_path(children[-1]), mutable and not borrowed)
        return tree.Parameter(pattern, tree.ReferenceType(span, own, mutable) if borrowed else own, False, None)

    def generic(self, children: Children) -> tree.Generic:
        return tree.Generic(*self.segment(children[0])[:2], children[1] or (), None, children[2])

    def predicate(self, children: Children) -> tree.Predicate:
        return tree.Predicate(*children)

    def const_generic(self, children: Children) -> tree.Generic:
        return tree.Generic(*self.segment(children[0])[:2], (), children[1], children[2])

    def constant(self, children: Children) -> tree.Const:
        return tree.Const(*self.named(children[0]), (), children[1], children[2])

    def type_alias(self, children: Children) -> tree.TypeAlias:
        return tree.TypeAlias(*self.named(children[0]), children[1], children[3])

    def struct(self, children: Children) -> tree.Item:
        name, generics, *rest = children
        struct = tree.Struct(*self.named(name), generics, rest[-1] if rest else ())
        return _with_predicates(struct, rest[0] if rest[1:] else None)

    def named_field(self, children: Children) -> tree.Field:
        return tree.Field(*self.segment(children[-2])[:2], children[-1])

    def numbered_fields(self, children: Children) -> tuple[tree.Field, ...]:
        return tuple(tree.Field(str(position), type_.span, type_) for position, type_ in enumerate(children))

    def enum(self, children: Children) -> tree.Enum:
        return tree.Enum(*self.named(children[0]), children[1], tuple(children[2:]))

    def variant(self, children: Children) -> tree.Variant:
        return tree.Variant(*self.named(children[0]), (), children[1] or (), children[2], public=True)

    def trait(self, children: Children) -> tree.Trait:
        return tree.Trait(*self.named(children[0]), children[1], children[2] or (), tuple(children[3:]))

    def impl(self, children: Children) -> tree.Item:
        keyword, generics, first, _, second, where, _, *members, _ = children
        if second is not None and not isinstance(first, tree.Path):
            raise CompileError("expected a trait's name", first.span)
        trait, subject = (None, first) if second is None else (first, second)
        return _with_predicates(tree.Impl(self.span(keyword), "impl", generics, trait, subject, tuple(members)), where)

    def use(self, children: Children) -> tree.Use:
        span = children[0][0].path[0].span if children[0] else Span(self.source, 0, 0)
        return tree.Use(span, "use", (), tuple(children[0]))

    def use_name(self, children: Children) -> list[tree.Import]:
        return [tree.Import((self.segment(children[0]),), self.segment(children[-1] or children[0]).name)]

    def use_inside(self, children: Children) -> list[tree.Import]:
        outer = self.segment(children[0])
        return [
            tree.Import((outer, *each.path), outer.name if each.name == "self" else each.name) for each in children[2]
        ]

    def use_group(self, children: Children) -> list[tree.Import]:
        return [each for group in _without_tokens(children) for each in group]

    # Types

    def reference_type(self, children: Children) -> tree.Node:
        return tree.ReferenceType(self.span(children[0]).to(children[2].span), children[2], children[1] is not None)

    def opaque_type(self, children: Children) -> tree.Node:
        return tree.OpaqueType(self.span(children[0]).to(children[1].span), children[1])

    def array_type(self, children: Children) -> tree.Node:
        return tree.ArrayType(self.span(children[0], children[-1]), children[1], children[3])

    def tuple_type(self, children: Children) -> Any:
        if len(children) == 3:
            return children[1]
        return tree.TupleType(self.span(children[0], children[-1]), _without_tokens(children))

    def path(self, children: Children) -> tree.Path:
        segments: list[tree.Segment] = []
        for child in children:
            if isinstance(child, Token):
                segments.append(self.segment(child))
                end = segments[-1].span
            else:
                segments[-1] = segments[-1]._replace(arguments=segments[-1].arguments + child[1:-1])
                end = self.span(child[-1])
        return tree.Path(segments[0].span.to(end), tuple(segments))

    def associated_binding(self, children: Children) -> tree.Node:
        return tree.AssociatedBinding(*self.named(children[0]), children[-1])

    def literal(self, children: Children) -> tree.Expression:
        token, span = children[0], self.span(children[0])
        if token.type == "NUMBER":
            return literals.number(span)
        return literals.string(span) if token.type == "STRING" else tree.Literal(span, token.type == "TRUE")

    def signed_literal(self, children: Children) -> tree.Expression:
        literal: tree.Expression = children[1]
        return self.prefixed(children[0], literal) if children[0] else literal

    # Statements

    def block(self, children: Children) -> tree.Block:
        # An expression is the block's value unless a `;` follows it.
        result = children.pop(-2) if isinstance(children[-2], tree.Expression) else None
        return tree.Block(self.span(children[0], children[-1]), _without_tokens(children), result)

    def let(self, children: Children) -> tree.Let:
        keyword, pattern, _, type_, _, value, _, otherwise, _ = children
        if otherwise and not value:
            raise CompileError("`let` needs a value before `else`", otherwise.span)
        return tree.Let(self.span(keyword).to(pattern.span), pattern, type_, value, otherwise)

    def shared(self, children: Children) -> tree.Shared:
        return tree.Shared(*self.named(children[1]), children[2])

    def assignment(self, children: Children) -> tree.Assign:
        place, operator, value = children
        return tree.Assign(place.span.to(value.span), place, operator.value[:-1] or None, value)

    def jump(self, children: Children) -> tree.Jump:
        label = next((child.value for child in children[1:] if isinstance(child, Token)), None)
        value = children[-1] if isinstance(children[-1], tree.Expression) else None
        return tree.Jump(self.span(children[0]), children[0].value, label, value)

    def if_(self, children: Children) -> tree.Expression:
        comptime, keyword, test, then, _, otherwise = children
        span = self.span(comptime or keyword).to((otherwise or then).span)
        if not isinstance(test, tree.Expression):
            return _match_or_else(span, test, then, otherwise or tree.Block(span, (), None), bool(comptime))
        return tree.If(span, test, then, otherwise, bool(comptime))

    def match(self, children: Children) -> tree.Match:
        comptime, keyword, subject, _, arms, close = children
        return tree.Match(self.span(comptime or keyword, close), subject, arms, bool(comptime))

    def arms(self, children: Children) -> tuple[tree.Arm, ...]:
        parts = _without_tokens(children)
        return tuple(map(tree.Arm, parts[::3], parts[1::3], parts[2::3]))

    def attributed(self, children: Children) -> tree.For:
        *attributes, loop = children
        for attribute in attributes:
            if attribute.name != "unroll" or attribute.arguments or not isinstance(loop, tree.For):
                raise CompileError("the only attribute on a statement is `#[unroll]`, before `for`", attribute.span)
        return replace(loop, unrolled=True)  # type: ignore[no-any-return]

    def attributed_item(self, children: Children) -> Any:
        return replace(children[-1], attributes=tuple(children[:-1]))

    def labelled_block(self, children: Children) -> tree.LabelledBlock:
        return tree.LabelledBlock(self.span(children[0]).to(children[2].span), children[0].value, children[2])

    def labelled(self, children: Children) -> Any:
        return replace(children[1], label=children[0].value)

    def loop(self, children: Children) -> tree.Loop:
        return tree.Loop(self.span(children[0]), None, children[1])

    def while_(self, children: Children) -> tree.Loop:
        span, test, body = self.span(children[0]), children[1], children[2]
        if isinstance(test, tree.Expression):
            return tree.Loop(span, test, body)
        step = _match_or_else(span, test, body, tree.Jump(span, "break", None, None), False)
        return tree.Loop(span, None, tree.Block(span, (step,), None))

    def for_(self, children: Children) -> tree.For:
        comptime, keyword, pattern, _, values, dots, end, body = children
        if dots:
            values = tree.Range(values.span.to(end.span), values, end, dots == "..=")
        return tree.For(self.span(comptime or keyword).to(values.span), pattern, values, body, bool(comptime))

    # Expressions

    def chain(self, children: Children) -> Any:
        if len(children) == 1:
            return children[0]
        for token, operand in zip(children[1::2], children[2::2], strict=True):
            # A literal cannot be dereferenced, so this is never Rust.
            is_power = isinstance(operand, tree.Unary) and isinstance(operand.operand, tree.Number)
            if is_power and self.source.text.startswith("**", token.start_pos):
                raise CompileError("there is no `**`", self.span(token), "write `pow(x, y)`")
        return operators.associate(children[::2], [token.value for token in children[1::2]])

    def operand(self, children: Children) -> Any:
        if len(children) == 1:
            return children[0]
        first = next(position for position, child in enumerate(children) if isinstance(child, tree.Expression))
        result = children[first]
        for suffix in filter(callable, children[first + 1 :]):
            result = suffix(result)
        for prefix in reversed(children[:first]):
            result = self.prefixed(prefix, result)
        for type_ in children[first + 1 :]:
            if isinstance(type_, tree.Path):
                result = tree.Cast(result.span.to(type_.span), result, type_)
        return result

    def prefix(self, children: Children) -> Any:
        return children[0].update(value="".join(children))

    def call_suffix(self, children: Children) -> Suffix:
        return lambda base: tree.Call(base.span.to(self.span(children[-1])), base, _without_tokens(children))

    def index_suffix(self, children: Children) -> Suffix:
        return lambda base: tree.Index(base.span.to(self.span(children[-1])), base, _without_tokens(children))

    def member_suffix(self, children: Children) -> Suffix:
        segment = self.segment(children[1], children[-1][1:-1] if children[2:] else ())
        return lambda base: tree.Member(base.span.to(segment.span), base, segment)

    def question_suffix(self, children: Children) -> Suffix:
        return lambda base: tree.Try(base.span.to(self.span(children[0])), base)

    def range(self, children: Children) -> tree.Range:
        start, dots, end = children
        span = (start.span if start else self.span(dots)).to(end.span if end else self.span(dots))
        if dots == "..=" and not end:
            raise CompileError("`..=` needs an end", span)
        return tree.Range(span, start, end, dots == "..=")

    def parenthesised(self, children: Children) -> Any:
        span = self.span(children[0], children[-1])
        if len(children) != 3:
            return tree.TupleLiteral(span, _without_tokens(children))
        children[1].span = span
        return children[1]

    def array_literal(self, children: Children) -> tree.ArrayLiteral:
        return tree.ArrayLiteral(self.span(children[0], children[-1]), _without_tokens(children))

    def repeat(self, children: Children) -> tree.Repeat:
        return tree.Repeat(self.span(children[0], children[-1]), *_without_tokens(children))

    def struct_literal(self, children: Children) -> tree.StructLiteral:
        path, *fields = _without_tokens(children)
        rest = next((value for name, value in fields if name is None), None)
        named = tuple(field for field in fields if field[0] is not None)
        return tree.StructLiteral(path.span.to(self.span(children[-1])), path, named, rest)

    def field_value(self, children: Children) -> tuple[tree.Segment | None, tree.Expression]:
        if children[0].type == "RANGE":
            return None, children[1]
        return self.segment(children[0]), children[1] or self.name_path(children[0])

    # Patterns

    def pattern(self, children: Children) -> tree.Pattern:
        return tree.Alternatives(children[0].span.to(children[-1].span), _without_tokens(children))

    def path_pattern(self, children: Children) -> tree.Pattern:
        path = children[0]
        return tree.Wildcard(path.span) if path.name == "_" else tree.NamePattern(path.span, path, False)

    def mutable_pattern(self, children: Children) -> tree.Pattern:
        return self.binding(children[1], True)

    def naming_pattern(self, children: Children) -> tree.Pattern:
        name, _, inner = children
        return tree.NamingPattern(self.span(name).to(inner.span), self.binding(name, False), inner)

    def reference_pattern(self, children: Children) -> tree.Pattern:
        return tree.ReferencePattern(self.span(children[0]).to(children[2].span), children[2])

    def literal_pattern(self, children: Children) -> tree.Pattern:
        return tree.RangePattern(children[0].span, children[0], children[0], True)

    def range_pattern(self, children: Children) -> tree.Pattern:
        written = self.range(children)
        span, low, high = written.span, written.start, written.end
        return tree.RangePattern(span, low, high, written.inclusive or not high) if low or high else tree.Rest(span)

    def tuple_pattern(self, children: Children) -> Any:
        path, *rest = children
        if path is None and len(rest) == 3 and not isinstance(rest[1], tree.Rest):
            return rest[1]
        span = (path.span if path else self.span(rest[0])).to(self.span(rest[-1]))
        return tree.SequencePattern(span, path, _without_tokens(rest))

    def array_pattern(self, children: Children) -> tree.Pattern:
        return tree.SequencePattern(self.span(children[0], children[-1]), None, _without_tokens(children))

    def struct_pattern(self, children: Children) -> tree.Pattern:
        path, *fields = _without_tokens(children)
        span = path.span.to(self.span(children[-1]))
        return tree.StructPattern(span, path, tuple(filter(None, fields)), None in fields)

    def field_pattern(self, children: Children) -> tuple[tree.Segment, tree.Pattern] | None:
        if len(children) == 1:
            return None
        mutable, name, _, pattern = children
        return self.segment(name), pattern or self.binding(name, bool(mutable))


def _with_predicates(item: tree.Item, where: tuple[tree.Predicate, ...] | None) -> tree.Item:
    for predicate in where or ():
        name = predicate.subject.name
        if all(generic.name != name for generic in item.generics):
            item.predicates += (predicate,)
        item.generics = tuple(
            generic._replace(bounds=generic.bounds + predicate.bounds) if generic.name == name else generic
            for generic in item.generics
        )
    return item


def _match_or_else(span: Span, test: Any, then: tree.Block, otherwise: tree.Expression, comptime: bool) -> tree.Match:
    """`test` holds the children of `let pattern = subject`."""
    _, pattern, _, subject = test
    arms = tree.Arm(pattern, None, then), tree.Arm(tree.Wildcard(span), None, otherwise)
    return tree.Match(span, subject, arms, comptime)


def _without_tokens(children: Children) -> tuple[Any, ...]:
    return tuple([child for child in children if not isinstance(child, Token)])
