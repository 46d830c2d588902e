"""Prints the IR, one statement a line. It reads each node's fields, so a new kind of node needs nothing here."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Iterator

from cubec.compiler import types
from cubec.compiler.errors import Span
from cubec.compiler.ir import nodes as ir

_SIGILS = {ir.Variable: "$", ir.Memory: "@", ir.Label: "'"}


def dump(body: ir.Block) -> str:
    printer = _Printer()
    lines = [f"input {printer.name(each)}: {each.type}" for each in ir.inputs_of(body)]
    for memory in ir.memories(body):
        extent = f"[{memory.element}; {memory.length}]" if memory.length else f"[{memory.element}]"
        remarks = " writable" * memory.writable + " atomic" * memory.atomic
        lines.append(f"{memory.space} {printer.name(memory)}: {extent}{remarks}")
    return "\n".join([*lines, *printer.block(body, "")]) + "\n"


class _Printer:
    def __init__(self) -> None:
        self.names: dict[object, str] = {}
        self.taken: Counter[str] = Counter()

    def name(self, thing: object) -> str:
        if isinstance(thing, ir.Constant):
            return types.show_value(thing.type, thing.value) + str(thing.type) * (thing.type is not types.BOOL)
        if thing not in self.names:
            given = getattr(thing, "name", None) or ""
            base = _SIGILS.get(type(thing), "%") + given
            self.taken[base] += 1
            is_first = given and self.taken[base] == 1
            self.names[thing] = base if is_first else f"{base}{'.' * bool(given)}{self.taken[base]}"
        return self.names[thing]

    def block(self, block: ir.Block, margin: str) -> Iterator[str]:
        for statement in block:
            verb = statement.operation if isinstance(statement, ir.Operation) else type(statement).__name__.lower()
            line = f"{verb} {', '.join(self.operands(statement))}".rstrip()
            if isinstance(statement, ir.Value):
                line = f"{self.name(statement)}: {statement.type} = {line}"
            yield margin + line + " {" * bool(statement.blocks)
            for at, inner in enumerate(statement.blocks):
                if at and inner:
                    yield margin + "} else {"
                yield from self.block(inner, margin + "  ")
            if statement.blocks:
                yield margin + "}"

    def operands(self, statement: ir.Statement) -> Iterator[str]:
        assert dataclasses.is_dataclass(statement)
        for field in dataclasses.fields(statement):
            value = getattr(statement, field.name)
            for part in value if type(value) is tuple else [value]:
                if isinstance(part, ir.Value | ir.Variable | ir.Memory | ir.Label):
                    if field.name != "guard":
                        yield self.name(part)
                    elif part is not ir.TRUE:
                        yield f"if {self.name(part)}"
                elif isinstance(part, bool):
                    yield from [field.name] * part
                elif isinstance(part, Span):
                    yield from [repr(part)] * isinstance(statement, ir.SourceLine)
                elif isinstance(part, str | int) and not isinstance(statement, ir.Operation):
                    yield str(part)
