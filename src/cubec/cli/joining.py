"""Joins the sources of several kernels into one that still compiles.

What two sources define alike is kept once. A name that they define differently is changed in the later one.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

_COMMENT = re.compile(r"//.*")
_ATTRIBUTE = re.compile(r"__attribute__\(\(.*?\)\)+|__\w+__\([^()]*\)|@\w+(?:\([^()]*\))?|<[^<>]*>|^#.*", re.MULTILINE)
_DECLARED = re.compile(r"(\w+)\s*[(\[{:=;]")
# WGSL wants these before any declaration.
_DIRECTIVE = re.compile(r"(?:enable|requires|diagnostic)\b")


def join(sources: Mapping[str, str]) -> str:
    """`sources` are by the name of their entry point, which is never changed."""
    if len(sources) == 1:
        return next(iter(sources.values()))
    directives: dict[str, None] = {}
    declarations: set[str] = set()
    taken, text = set(sources), ""
    for entry, source in sources.items():
        parts = list(_top_level(source))
        while name := next((n for p in parts if p not in declarations and (n := _name(p)) in taken - {entry}), None):
            fresh = f"{name.rstrip('_')}_of_{entry.lstrip('_')}"
            while fresh in taken or fresh in source:
                fresh += "2"
            parts = [_renamed(part, name, fresh) for part in parts]
        for part in parts:
            if _DIRECTIVE.match(part):
                directives[part] = None
            elif part not in declarations:
                text += part
        declarations |= {part for part in parts if _COMMENT.sub("", part).strip()}
        taken |= {_name(part) for part in parts} - {""}
        text += "\n"
    return re.sub(r"\n{3,}", "\n\n", "".join(directives) + "\n" + text).strip() + "\n"


def _top_level(source: str) -> Iterator[str]:
    """Each declaration, directive, comment and empty line that is not inside another."""
    part, depth = "", 0
    for line in source.splitlines(keepends=True):
        code = _COMMENT.sub("", line).strip()
        depth += code.count("{") - code.count("}") + code.startswith("#if") - code.startswith("#endif")
        is_alone = not part and not code
        part += line
        if depth == 0 and (is_alone or code.startswith("#") or code.endswith((";", "}"))):
            yield part
            part = ""
    yield part


def _name(part: str) -> str:
    found = None if _DIRECTIVE.match(part) else _DECLARED.search(_ATTRIBUTE.sub(" ", _COMMENT.sub("", part)))
    return found[1] if found else ""


def _renamed(part: str, name: str, fresh: str) -> str:
    """Members, attributes and comments are left alone."""
    field = r"(?!\s*:)" if part.startswith("struct") else ""
    return re.sub(rf"(//.*|@builtin\(\w+\))|(?<![\w.@]){name}\b{field}", lambda found: found[1] or fresh, part)
