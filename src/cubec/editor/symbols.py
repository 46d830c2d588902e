"""What an editor shows of something that has a name: its declaration, its doc comment and its place."""

from __future__ import annotations

import re
import textwrap
from typing import Any, Literal, NamedTuple

from cubec.compiler.check.modules import Definition, Module
from cubec.compiler.errors import Span
from cubec.compiler.syntax import tree
from cubec.compiler.syntax.comments import FILE, doc_comments, doc_of
from cubec.editor.mentions import Frame, Local
from cubec.editor.recovery import code_of
from cubec.editor.vocabulary import by_name

# As the protocol names the kinds of a completion.
Kind = Literal[
    "Constant", "Enum", "EnumMember", "Field", "Function", "Interface", "Keyword", "Method", "Module", "Struct",
    "TypeParameter", "Variable",
]  # fmt: skip
_ITEMS: dict[type, tuple[str, Kind]] = {
    tree.Function: ("fn ", "Function"),
    tree.Const: ("const ", "Constant"),
    tree.TypeAlias: ("type ", "Struct"),
    tree.Struct: ("struct ", "Struct"),
    tree.Enum: ("enum ", "Enum"),
    tree.Trait: ("trait ", "Interface"),
}
_MOST_LINES = 24


class Symbol(NamedTuple):
    name: str
    kind: Kind
    signature: str
    summary: str = ""
    span: Span | None = None
    meaning: Definition | Module | tuple[Local, Frame] | None = None


def _declared(span: Span, name: str, kind: Kind, signature: str) -> Symbol:
    return Symbol(name, kind, signature, doc_of(span), span)


def of_entries(entries: dict[str, str], kind: Kind) -> list[Symbol]:
    keyword = {"Function": "fn ", "Method": "fn ", "Interface": "trait "}.get(kind, "")
    return [Symbol(name, kind, keyword + signature, summary) for name, (signature, summary) in by_name(entries).items()]


def of_found(name: str, found: Definition | Module) -> Symbol:
    """`name` is what it is called here, which `use` may have changed."""
    if isinstance(found, Module):
        summary = doc_comments(found.source.text)[FILE]
        return Symbol(name, "Module", f"mod {name}", summary, Span(found.source, 0, 0), found)
    return of_declaration(found.item)._replace(name=name, meaning=found)


def of_declaration(node: Any) -> Symbol:
    """Of an item, a variant, a generic, or a field."""
    match node:
        case tree.Variant():
            return _declared(node.span, node.name, "EnumMember", _text_until(node.span, ","))
        case tree.Item():
            keyword, kind = _ITEMS[type(node)]
            lines = [attribute.span.text for attribute in node.attributes]
            modifiers = "pub " * node.public + "kernel " * getattr(node, "is_kernel", False)
            ends = "{;" if kind in ("Function", "Interface") else ";" if keyword in ("const ", "type ") else "};"
            lines.append(modifiers + keyword + _text_until(node.span, ends))
            kind = "Method" if getattr(node, "has_receiver", False) else kind
            return _declared(node.span, node.name, kind, "\n".join(lines))
        case tree.Generic(const_type=None):
            bounds = " + ".join(bound.span.text for bound in node.bounds)
            return _declared(node.span, node.name, "TypeParameter", node.name + f": {bounds}" * bool(bounds))
        case tree.Generic(const_type=tree.Node(span=written)):
            return _declared(node.span, node.name, "Constant", f"const {node.name}: {written.text}")
    return _declared(node.span, node.name, "Field", f"{node.name}: {node.type.span.text}")


def of_local(local: Local, frame: Frame) -> Symbol:
    name, span, declaration = local
    if isinstance(declaration, tree.Trait | tree.Impl):
        subject = span.text if isinstance(declaration, tree.Impl) else f"impl {declaration.name}"
        symbol = Symbol(name, "Struct", f"type Self = {subject}", "", span)
    elif isinstance(declaration, tree.Generic | tree.Item):
        symbol = of_declaration(declaration)
    else:
        pattern, written = getattr(declaration, "pattern", None), declared_type(local)
        signature = "mut " * getattr(pattern, "mutable", False) + name
        if isinstance(declaration, tree.Parameter):
            signature = "comptime " * declaration.comptime + signature
        else:
            signature = ("shared " if isinstance(declaration, tree.Shared) else "let ") + signature
        if written:
            signature = written.span.text if written.span.end == span.end else f"{signature}: {written.span.text}"
        if default := getattr(declaration, "default", None):
            signature += f" = {default.span.text}"
        symbol = _declared(span, name, "Variable", signature)
    return symbol._replace(meaning=(local, frame))


def declared_type(local: Local) -> tree.Node | None:
    """A variable's type, where the source gives it."""
    match local.declaration:
        case tree.Shared(type=written):
            return written
        case tree.Parameter(pattern=tree.NamePattern(), type=whole) | tree.Let(pattern=tree.NamePattern(), type=whole):
            return whole
    return None


def _text_until(name: Span, ends: str) -> str:
    """From the name to the first of `ends` outside brackets. A `}` among them is kept."""
    text, depth = name.source.text, 0
    end = len(text)
    # A line at the margin starts another item, however unfinished this one is.
    for mark in re.compile(r"[][(){};,]|\n(?!where\b)(?=[\w#])").finditer(code_of(text), name.start):
        if (mark[0] in ends and not depth and mark[0] != "}") or mark[0] == "\n":
            end = mark.start()
            break
        depth += (mark[0] in "([{") - (mark[0] in ")]}")
        if depth < 0 or (mark[0] == "}" and "}" in ends and not depth):
            end = mark.start() + (not depth)
            break
    first, _, rest = text[name.start : end].rstrip().partition("\n")
    lines = [first, *textwrap.dedent(rest).split("\n")] if rest else [first]
    return "\n".join(lines if len(lines) <= _MOST_LINES else [*lines[:_MOST_LINES], "    ..."])
