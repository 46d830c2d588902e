"""Finds the helper functions that a WGSL kernel needs.

Each template renders to plain WGSL, with a blank line between definitions and none inside one. A definition needs
whichever others it names.
"""

import functools
import re
from collections.abc import Iterable

from cubec.compiler import types
from cubec.compiler.emit.templating import render

# The commonest first, since each is rendered only if those before it lack a name.
TEMPLATES = ("floats", "integers", "collectives", "arithmetic", "exponentials", "trigonometry", "special")
_DECLARED = re.compile(r"^(?:fn|const|override|var<\w+>) (\w+)", re.MULTILINE)
_NAMED = re.compile(r"\b(?:\w+_(?:[iuf](?:16|32|64)|bf16)|[A-Z][A-Z_]+|fma_is_fused)\b")


@functools.cache
def definitions_in(template: str) -> dict[str, str]:
    pieces = re.split(r"\n{2,}", render(f"wgsl/{template}.j2", scalars=types.SCALARS).strip())
    return {name: piece for piece in pieces for name in _DECLARED.findall(piece)}


def definitions(names: Iterable[str]) -> list[str]:
    """Of these helpers and all that they need, each after what it needs."""
    found: dict[str, str] = {}
    seen: set[str] = set()

    def add(name: str) -> None:
        if name not in seen:
            seen.add(name)
            definition = next(known[name] for known in map(definitions_in, TEMPLATES) if name in known)
            for needed in _NAMED.findall(re.sub("//.*", "", definition)):
                add(needed)
            found[name] = definition

    for name in names:
        add(name)
    return sorted(dict.fromkeys(found.values()), key=lambda definition: not definition.startswith("const"))
