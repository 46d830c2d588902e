"""Prints the sums of wgmma as registers that PTX declares. NVRTC is very slow to pass it a hundred variables."""

from __future__ import annotations

from collections.abc import Iterator

from cubec.compiler import arithmetic, types
from cubec.compiler.emit.c_native import CONSTRAINTS
from cubec.compiler.emit.text import Text
from cubec.compiler.ir import nodes as ir

_MOVES_A_LINE = 4
_ROUNDINGS = {"encode_f16_pair": "cvt.rn.f16x2.f32", "encode_bf16_pair": "cvt.rn.bf16x2.f32"}


def declared(stem: str, count: int) -> tuple[str, list[str]]:
    """The declaration, and the names. No other name has a double underscore."""
    return f'asm volatile(".reg .b32 {stem}__<{count}>;");', [f"{stem}__{at}" for at in range(count)]


def roundings(body: ir.Block) -> dict[ir.Value, ir.Operation]:
    """For each operand of an operation that rounds a pair, that operation."""
    pairs = (each for each in ir.walk(body) if isinstance(each, ir.Operation) and each.operation in _ROUNDINGS)
    return {operand: pair for pair in pairs for operand in pair.operands}


def read(variable: str, value: ir.Value, registers: list[str]) -> str:
    """`value` is a load of one register, or one of `roundings` of two."""
    instruction = _ROUNDINGS[value.operation] if isinstance(value, ir.Operation) else "mov.b32"
    operands, constraint = ", ".join(reversed(registers)), CONSTRAINTS[types.scalar_of(value.type)]
    return f'asm volatile("{instruction} %0, {operands};" : "={constraint}"({variable}));'


def write(register: str, code: Text, type_: types.Type) -> str:
    return f'asm volatile("mov.b32 {register}, %0;" :: "{CONSTRAINTS[types.scalar_of(type_)]}"({code}));'


def write_constants(constants: list[tuple[str, ir.Constant]]) -> Iterator[str]:
    moves = [f"mov.b32 {name}, {arithmetic.to_bits(types.scalar_of(x.type), x.value):#x};" for name, x in constants]
    yield "asm volatile("
    for at in range(0, len(moves), _MOVES_A_LINE):
        yield f'    "{" ".join(moves[at : at + _MOVES_A_LINE])}\\n"'
    yield ");"
