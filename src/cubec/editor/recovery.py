"""Parses a half-typed file with the compiler's grammar, by supplying the tokens that it lacks and skipping strays."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import lark

from cubec.compiler.errors import CompileError, Source
from cubec.compiler.syntax import comments, parser, tree
from cubec.compiler.syntax.builder import KEYWORDS
from cubec.editor.vocabulary import ITEM_KEYWORDS

# The first that the parser takes leads out of whatever it is in. `_` stands for a name.
_ENDINGS = (")", "]", ";", "}", "_", "{", ">", "in", "=>", "=", "(", "[", ":", "fn", "if", "for")
_LONGEST_ENDING = 200
_MOST_RETRIES = 8
_ITEM_START = re.compile(rf"^(?:#|(?:{'|'.join(ITEM_KEYWORDS)})\b)", re.MULTILINE)


@functools.cache
def _terminals() -> dict[str, str]:
    """Their names, by their text."""
    return {each.pattern.value: each.name for each in parser.grammar().terminals} | {"_": "NAME"}


@functools.lru_cache(maxsize=64)
def code_of(text: str) -> str:
    """With spaces for the comments and for what strings hold, so that every position stays."""
    letters = list(text)
    for start, token in comments.tokens(text):
        if token.startswith(("//", "/*")) or token == '"':
            letters[start : start + len(token)] = re.sub(".", " ", token)
        elif token[0] == '"':
            letters[start : start + len(token)] = f'"{" " * (len(token) - 2)}"'
    return "".join(letters)


def parse_leniently(source: Source) -> tuple[tree.Item, ...]:
    try:
        return parser.parse(source)
    except CompileError:
        code = code_of(source.text)
    # An item at the margin ends the one before, so that an unclosed bracket spoils no other.
    starts = [0, *(each.start() for each in _ITEM_START.finditer(code))]
    cuts = [0, *(start for before, start in pairwise(starts) if code[before:start].lstrip()[:1] != "#"), len(code)]
    with parser.reading(source):
        return tuple(item for start, end in pairwise(cuts) for item in _items(" " * start + code[start:end]))


def _items(code: str) -> tuple[tree.Item, ...]:
    for _ in range(_MOST_RETRIES):
        try:
            machine: Any = parser.grammar().parse_interactive(code)
            for token in _tokens(machine):
                _feed(machine, token)
            return _feed(machine, lark.Token("$END", "", len(code), end_pos=len(code))) or ()
        except CompileError as error:
            # The builder refused something, such as half a number, and a name will do in its place.
            _, start, end = error.span
            code = code[:start] + "_" * (end - start) + code[end:]
    return ()


def _tokens(machine: Any) -> Iterator[lark.Token]:
    while True:
        try:
            yield from machine.lexer_thread.lex(machine.parser_state)
            return
        except lark.UnexpectedToken as error:
            yield error.token
        except lark.UnexpectedCharacters as error:
            machine.lexer_thread.state.line_ctr.feed(error.char)


def _feed(machine: Any, token: lark.Token) -> Any:
    """Feeds the token, after those that must come before it. If no ending leads to it, it is left out."""
    # The lexer chose between a keyword and a name by a state that may now change.
    kinds = [_terminals()[token]] if token in KEYWORDS else [token.type] + ["NAME"] * token.isidentifier()
    rules, stack = machine.parser_state.parse_conf, machine.parser_state.state_stack
    supplied: list[str] = []
    while not (kind := next((each for each in kinds if parser.stack_after(rules, stack, each)), None)):
        # A signature gets a body, since only a trait's function may end with `;`.
        endings = ("{", *_ENDINGS) if parser.stack_after(rules, stack, "WHERE") else _ENDINGS
        taken = (each for each in endings if parser.stack_after(rules, stack, _terminals()[each]))
        # A block would take empty statements for ever.
        ending = next((each for each in taken if each != ";" or supplied[-1:] != [";"]), None)
        if ending is None or parser.stack_after(rules, stack, "$END") or len(supplied) > _LONGEST_ENDING:
            return None
        supplied.append(ending)
        stack = parser.stack_after(rules, stack, _terminals()[ending])
    for text in supplied:
        machine.feed_token(lark.Token(_terminals()[text], text, token.start_pos, end_pos=token.start_pos))
    return machine.feed_token(lark.Token(kind, token.value, token.start_pos, end_pos=token.end_pos))
