"""Finds doc comments, which the parser drops with all other comments."""

from __future__ import annotations

import functools
import re
import textwrap
from collections.abc import Iterator

from cubec.compiler.errors import Span

_TOKEN = re.compile(r'//[^\n]*|/\*|"(?:[^"\\\n]|\\.)*"?|pub\s*\(\s*\w+\s*\)|\w+|\S')
# What may stand between a doc comment and the name that it is for.
_MODIFIER = re.compile(r"pub(\s*\(.*)?|kernel|fn|const|type|struct|enum|trait|let|shared|comptime|mut", re.DOTALL)
# The key of the comment on the whole file.
FILE = -1


@functools.lru_cache(maxsize=128)
def doc_comments(text: str) -> dict[int, str]:
    """By where the name that each is for starts."""
    found: dict[int, str] = {}
    waiting: list[str] = []
    of_file: list[str] = []
    brackets = braces = 0
    in_attribute = False
    for start, token in tokens(text):
        if token.startswith(("//", "/*")):
            if re.match(r"///(?!/)|/\*\*(?![*/])", token):
                waiting += _lines(token)
            elif token[2:3] == "!" and not braces:
                of_file += _lines(token)
        elif token == "#" or in_attribute:
            brackets += (token == "[") - (token == "]")
            in_attribute = token == "#" or brackets > 0
        else:
            braces += (token == "{") - (token == "}")
            if waiting:
                found[start] = _joined(waiting)
                waiting = waiting if _MODIFIER.fullmatch(token) else []
    return found | {FILE: _joined(of_file)}


def doc_of(name: Span) -> str:
    return doc_comments(name.source.text).get(name.start, "")


def tokens(text: str) -> Iterator[tuple[int, str]]:
    """Each comment, string, word and sign, with its start. A comment or a string may be unfinished."""
    end = 0
    while token := _TOKEN.search(text, end):
        end, depth = token.end(), int(token[0] == "/*")
        while depth and (mark := re.compile(r"/\*|\*/|\Z").search(text, end)):
            end, depth = mark.end(), depth + (1 if mark[0] == "/*" else -1)
        yield token.start(), text[token.start() : end]


def _lines(comment: str) -> list[str]:
    if comment.startswith("//"):
        return [comment[3:]]
    first, *rest = comment[3:-2].split("\n")
    has_stars = all(line.lstrip().startswith("*") for line in rest if line.strip())
    return [first, *(line.lstrip()[1:] if has_stars else line for line in rest)]


def _joined(lines: list[str]) -> str:
    return textwrap.dedent("\n".join(line.rstrip() for line in lines)).strip()
