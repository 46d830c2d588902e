"""What is at a place in a file, and what could be written there."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from cubec.compiler import limits
from cubec.compiler.errors import Span
from cubec.compiler.syntax import comments, tree
from cubec.compiler.syntax.walk import walk
from cubec.editor import symbols, vocabulary
from cubec.editor.documents import Documents
from cubec.editor.lookup import Lookup
from cubec.editor.mentions import Mention, mention_at
from cubec.editor.symbols import Symbol

# Takes the place of the word being typed, which may be empty or look like a keyword.
_CURSOR = "_cursor_"
_BEFORE_LAUNCH_KEY = re.compile(r"#\s*\[\s*launch\s*\((?:(?:[^()]|\((?:[^()]|\([^()]*\))*\))*,)?\s*$")
_SYMBOL = re.compile(r"\w+|@")
_PRODUCT = Symbol(
    "@", "Keyword", "Block<T, R, K> @ Block<T, K, C> -> Block<S, R, C>",
    "The matrix product. `S` is `f32`, or `i32` for integers, or `f64` for `f64`",
)  # fmt: skip


def _find(documents: Documents, path: Path, offset: int) -> tuple[Lookup, Mention] | None:
    loaded = documents.load_leniently(path)
    mention = loaded and mention_at(documents.items(loaded[1].source), offset)
    return (Lookup(documents, *loaded), mention) if loaded and mention else None


def symbol_at(documents: Documents, path: Path, offset: int, with_type: bool = False) -> tuple[Symbol, Span] | None:
    """What the name at the offset means, and where that name is."""
    with limits.deep_recursion():
        if not (found := _find(documents, path, offset)):
            return _unnamed(documents, path, offset)
        lookup, mention = found
        symbol = lookup.symbol(mention)
        return symbol and (lookup.described(symbol) if with_type else symbol, mention.segment.span)


def _unnamed(documents: Documents, path: Path, offset: int) -> tuple[Symbol, Span] | None:
    """A key of `#[launch]`, or `@`."""
    source = documents.read(path)
    line_start = source.text.rfind("\n", 0, offset) + 1
    word = next((each for each in _SYMBOL.finditer(source.text, line_start) if each.end() >= offset), None)
    if word is None or word.start() > offset:
        return None
    span = Span(source, *word.span())
    if word[0] == "@":
        nodes = walk(tuple(documents.items(source)))
        products = (each for each in nodes if isinstance(each, tree.Binary) and each.operator == "@")
        is_product = any(each.left.span.end <= span.start < each.right.span.start for each in products)
        return (_PRODUCT, span) if is_product else None
    keys = symbols.of_entries(vocabulary.LAUNCH_KEYS, "Keyword")
    is_key = _BEFORE_LAUNCH_KEY.search(source.text[line_start : span.start])
    return next(((each, span) for each in keys if is_key and each.name == word[0]), None)


def completions(documents: Documents, path: Path, offset: int) -> list[Symbol]:
    """All that may stand at the offset, the nearest first. The editor filters them by what is typed."""
    text = documents.read(path).text
    for start, token in comments.tokens(text):
        is_closed = len(token) > 1 and token.endswith(("*/", '"')) and not token.startswith("//")
        if token.startswith(("//", "/*", '"')) and start < offset <= start + len(token) - is_closed:
            return []
    # Searched from the line's start, which bounds the work.
    line_start = text.rfind("\n", 0, offset) + 1
    word = next(each for each in re.compile(r"\w*").finditer(text, line_start) if each.end() >= offset)
    before, line = text[: word.start()], text[line_start : word.start()]
    if word[0][:1].isdigit():
        return []
    if re.search(r"#\s*\[\s*$", line):
        return symbols.of_entries(vocabulary.ATTRIBUTES, "Keyword")
    if _BEFORE_LAUNCH_KEY.search(line):
        return symbols.of_entries(vocabulary.LAUNCH_KEYS, "Keyword")
    marked = Documents({**documents.texts, path.resolve(): before + _CURSOR + text[word.end() :]})
    with limits.deep_recursion():
        found_at = _find(marked, path, word.start() + 1)
        offered = _offered(*found_at) if found_at else _keywords(vocabulary.ITEM_KEYWORDS)
    nearest: dict[str, Symbol] = {}
    for symbol in offered:
        nearest.setdefault(symbol.name, symbol)
    return [symbol for name, symbol in nearest.items() if name not in (_CURSOR, "_")]


def _offered(lookup: Lookup, mention: Mention) -> list[Symbol]:
    role, found = mention.role, lookup.candidates(mention)
    if role == "binding" and isinstance(mention.frame.node, tree.Match):
        return [each for each in found if each.kind in ("Enum", "EnumMember", "Struct", "Constant")]
    # A new name is the user's to choose, and `1.` starts a float.
    if role in ("binding", "declaration") or isinstance(mention.subject, tree.Number):
        return []
    if role == "type":
        return [each for each in found if each.kind not in ("Function", "Method")]
    is_expression = role == "value" and not mention.before
    return list(found) + _keywords(sorted(vocabulary.KEYWORDS - {"kernel", "mod", "self"})) * is_expression


def _keywords(words: Iterable[str]) -> list[Symbol]:
    return [Symbol(word, "Keyword", "") for word in words]
