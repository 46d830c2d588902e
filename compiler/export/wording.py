"""Carries a user's names and doc comments into C++ and JavaScript, where they must stay names and comments."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable

from cubec.compiler.check.modules import Definition
from cubec.compiler.emit.names import plain


def documentation(definition: object) -> tuple[str, ...]:
    """The `///` lines above an item and its attributes."""
    assert isinstance(definition, Definition)
    item = definition.item
    start = min([item.span.start, *(attribute.span.start for attribute in item.attributes)])
    *above, own = item.span.source.text[:start].split("\n")
    # An item that shares its line with an earlier one leaves the comment to that.
    if re.search("[;}]", own):
        return ()
    lines = list(itertools.takewhile(lambda line: re.match("///(?!/)", line), map(str.strip, reversed(above))))
    return tuple(line[3:].removeprefix(" ") for line in reversed(lines))


def comment(lines: Iterable[str], indent: str = "") -> str:
    """A `/** */` comment and its line end, or nothing. Nothing in the lines can close it, nest in it or splice it."""
    printable = ("".join(each if each.isprintable() else " " for each in line) for line in lines)
    safe = [re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?\?)(?=/)", " ", line).rstrip() for line in printable]
    if len(safe) < 2:
        return "".join(f"{indent}/** {line} */\n" for line in safe)
    return "".join(f"{indent}{line}".rstrip() + "\n" for line in ["/**", *(f" * {line}" for line in safe), " */"])


class Identifiers:
    """Names in one scope, as near to the user's as the language allows."""

    def __init__(self, is_reserved: Callable[[str], bool], taken: Iterable[str] = ()) -> None:
        self.is_reserved, self.taken = is_reserved, set(taken)

    def fresh(self, wanted: str) -> str:
        stem = f"_{wanted}" if wanted.isdecimal() else plain(wanted)
        candidates = itertools.chain([stem], (f"{stem}_{count}" for count in itertools.count(2)))
        allowed = (f"{each}_" if self.is_reserved(each) else each for each in candidates)
        name = next(each for each in allowed if each not in self.taken)
        self.taken.add(name)
        return name
