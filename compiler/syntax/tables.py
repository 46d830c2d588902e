"""Lark's parsing tables, which take a third of a second to build and so are kept beside the grammar.

After changing the grammar, write them again: python -m cubec.compiler.syntax.tables
"""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

import lark
from lark.grammar import Rule
from lark.lexer import TerminalDef

_FOLDER = Path(__file__).parents[2] / "grammar"
_TABLES = _FOLDER / "tables.json"


def _grammar() -> str:
    return (_FOLDER / "cube.lark").read_text(encoding="utf-8")


def _origin() -> str:
    """Tables made from another grammar or by another release of Lark are not used."""
    return f"lark {lark.__version__}, grammar {hashlib.sha256(_grammar().encode()).hexdigest()}"


def _restored(pairs: list[tuple[str, Any]]) -> dict[str | int, Any]:
    """JSON turns the numbers of states and tokens into text."""
    return {int(key) if key.isdigit() else key: value for key, value in pairs}


def stored() -> dict[str, Any] | None:
    tables: dict[str, Any] = json.loads(_TABLES.read_text(encoding="utf-8"), object_pairs_hook=_restored)
    return tables if tables["origin"] == _origin() else None


def parser(transformer: Any) -> lark.Lark:
    if tables := stored():
        # What Lark's own stand-alone parsers call.
        loaded: lark.Lark = lark.Lark._load_from_dict(tables["data"], tables["memo"], transformer=transformer)  # type: ignore[no-untyped-call]
        return loaded
    return lark.Lark(_grammar(), parser="lalr", transformer=transformer)


def write() -> None:
    data, memo = lark.Lark(_grammar(), parser="lalr").memo_serialize([TerminalDef, Rule])
    tables = {"origin": _origin(), "data": data, "memo": memo}
    _TABLES.write_text(json.dumps(tables, separators=(",", ":"), default=sorted) + "\n", encoding="utf-8")


if __name__ == "__main__":
    write()
