"""Prints native code in the C dialects: inline PTX, or a statement as the user wrote it."""

from __future__ import annotations

import re
from collections.abc import Mapping

from cubec.compiler import types
from cubec.compiler.emit.text import SUM, Text
from cubec.compiler.ir import nodes as ir

CONSTRAINTS = {types.F32: "f", types.F64: "d", types.I32: "r", types.U32: "r", types.I64: "l", types.U64: "l"}
# In place of a constraint, for a register that PTX declares.
_DECLARED = "declared"
_OPERANDS_A_LINE = 8


def quoted(words: str) -> str:
    """A C string. A `?` could start a trigraph."""
    escaped = re.sub(rb'[^ -~]|["\\?]', lambda byte: b"\\%03o" % ord(byte[0]), words.encode(errors="replace"))
    return f'"{escaped.decode()}"'


def register_arrays(body: ir.Block) -> list[ir.Memory]:
    """The local arrays that native code changes and that can be plain variables, which NVRTC compiles far faster."""
    kinds = ir.Load, ir.Store, ir.Address
    uses = [each for each in ir.walk(body) if isinstance(each, kinds) and each.memory.space == "local"]
    arrays = dict.fromkeys(each.memory for each in uses if isinstance(each, ir.Address))
    for each in uses:
        count = each.count if isinstance(each, ir.Address) else 1
        if not isinstance(each.index, ir.Constant) or each.index.value + count > each.memory.length:
            arrays.pop(each.memory, None)
    return list(arrays)


def lines(
    native: ir.Native, operands: list[Text], names: Mapping[ir.Memory, str], registers: Mapping[ir.Memory, list[str]]
) -> list[str]:
    """`operands` follow `native.inputs`. That of an address in local memory is its index."""
    remaining = iter(operands)
    # For each group, the constraint and the text of each register.
    groups: list[list[tuple[str, str]]] = []
    for group in native.groups:
        groups.append([])
        for value, code in zip(group, remaining, strict=False):
            if isinstance(value, ir.Address) and value.memory.space == "local":
                start = value.index.value if isinstance(value.index, ir.Constant) else None
                constraint = "+" + CONSTRAINTS[types.scalar_of(value.element)]
                if start is not None and value.memory in registers:
                    elements = registers[value.memory][start : start + value.count]
                    constraint = _DECLARED if value.memory.in_ptx else constraint
                else:
                    indices = [f"{code.at(SUM)} + {at}" if start is None else start + at for at in range(value.count)]
                    elements = [f"{names[value.memory]}[{index}]" for index in indices]
                groups[-1] += [(constraint, each) for each in elements]
            else:
                is_simple = native.language == "ptx" or code.code.isidentifier()
                groups[-1].append((CONSTRAINTS[types.scalar_of(value.type)], code.code if is_simple else f"({code})"))
    if native.language == "ptx":
        return _assembly(native.pieces, groups)
    pieces = (each if isinstance(each, str) else ", ".join(code for _, code in groups[each]) for each in native.pieces)
    return "".join(pieces).split("\n")


def _assembly(pieces: tuple[str | int, ...], groups: list[list[tuple[str, str]]]) -> list[str]:
    outputs: list[str] = []
    inputs: list[str] = []
    numbers: dict[int, str] = {}
    # Without `&`, an output and an input that start with the same value may be given one register.
    read = {kind for group in groups for kind, _ in group}
    groups = [[("+&" + kind[1:] if kind[1:] in read else kind, code) for kind, code in group] for group in groups]
    # The outputs are numbered first.
    for at in sorted(range(len(groups)), key=lambda at: groups[at][0][0][0] != "+"):
        if groups[at][0][0] == _DECLARED:
            numbers[at] = ", ".join(name for _, name in groups[at])
            continue
        first = len(outputs) + len(inputs)
        numbers[at] = ", ".join(f"%{first + offset}" for offset in range(len(groups[at])))
        (outputs if groups[at][0][0][0] == "+" else inputs).extend(f'"{kind}"({code})' for kind, code in groups[at])
    code = "".join(piece.replace("%", "%%") if isinstance(piece, str) else numbers[piece] for piece in pieces)
    strings = [quoted(line)[:-1] + '\\n"' for line in code.split("\n")[:-1]] + [quoted(code.split("\n")[-1])]
    short = f'asm volatile({strings[0]} : {", ".join(outputs)} : {", ".join(inputs)} : "memory");'
    if len(strings) == 1 and len(short) <= 120:
        return [short.replace(":  :  :", ":::").replace(":  :", "::")]
    return [
        "asm volatile(",
        *(f"    {each}" for each in strings),
        *_listed(outputs),
        *_listed(inputs),
        '    : "memory");',
    ]


def _listed(operands: list[str]) -> list[str]:
    rows = [", ".join(operands[at : at + _OPERANDS_A_LINE]) for at in range(0, len(operands), _OPERANDS_A_LINE)]
    return f"    : {(',' + chr(10) + '      ').join(rows)}".rstrip().split("\n")
