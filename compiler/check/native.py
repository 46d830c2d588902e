"""The escape to a target's own code: `ptx`, `native`, the addresses that they take, and `#[primitive]` functions."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, Literal

from cubec.compiler import typed, types
from cubec.compiler.check import comptime, expressions, places
from cubec.compiler.check.context import Body
from cubec.compiler.check.inference import current
from cubec.compiler.errors import CompileError, Span, UnsupportedConstructError, counted
from cubec.compiler.limits import TMA_EXTENT, TMA_RANK
from cubec.compiler.syntax import tree


def call(body: Body, name: str, arguments: Sequence[tree.Expression], span: Span) -> typed.Expression:
    if not span.in_library:
        body.checker.require_units(f"`{name}`", span, "native code belongs in a unit kernel")
    # Addresses and descriptors are operands of PTX.
    target = body.checker.target
    if ("native" if name == "native" else "ptx") not in target.native_languages:
        hint = 'choose it with `comptime if TARGET.name == "cuda"`'
        raise UnsupportedConstructError(f"the {target.name} target has no `{name}`", span, hint)
    if name in ("ptx", "native"):
        return _code(body, "ptx" if name == "ptx" else "native", arguments, span)
    expressions.require_count(name, arguments, 3 if name == "tensor_descriptor" else 1, span)
    place = places.dereferenced(expressions.check(body, arguments[0]))
    if name == "shared_address":
        return typed.Address(types.U32, span, "shared", place)
    if name == "buffer_address":
        return typed.Address(types.U64, span, "buffer", place)
    box = expressions.constant(body.checker, body.scope, arguments[1], None).value
    box = box if isinstance(box, tuple) else (box,)
    swizzle = expressions.constant(body.checker, body.scope, arguments[2], body.usize).value
    if not isinstance(place.type, types.Tensor):
        raise CompileError("`tensor_descriptor` takes a tensor", span)
    if "tma" not in body.checker.target.features:
        raise UnsupportedConstructError("`tensor_descriptor` needs a target with TMA", span)
    rank, size = place.type.rank or 0, types.scalar_of(place.type.element).size
    if len(box) == TMA_RANK and box[1] == 1 and swizzle in (16, 32, 64) and is_interleaved(box, swizzle, size):
        # Its rows count pieces of 16 bytes.
        problem = box_problem((*box[:-1], box[-1] * size // 16), 0, rank, size)
    else:
        problem = box_problem(box, swizzle, rank, size)
    if problem:
        raise CompileError(problem, span)
    return typed.Address(types.U64, span, "descriptor", place, box, swizzle)


def is_interleaved(box: tuple[Any, ...], swizzle: int, size: int) -> bool:
    """Whether a box's rows are several of its swizzle's, which TMA allows only in its interleaved mode."""
    return type(box[-1]) is int and 0 < swizzle < box[-1] * size and box[-1] * size % swizzle == 0


def box_problem(box: tuple[object, ...], swizzle: object, rank: int, size: int) -> str | None:
    """What is past a tensor map's limits. They are TMA's, and hold on every target."""
    if not 1 <= rank <= TMA_RANK:
        return f"a tensor map has rank 1 to {TMA_RANK}, not {rank}"
    if len(box) != rank:
        return f"the box has {counted(len(box), 'extent')}, and the tensor has rank {rank}"
    extents = [extent for extent in box if type(extent) is int and 1 <= extent <= TMA_EXTENT]
    if len(extents) != rank:
        return f"each extent of a box is from 1 to {TMA_EXTENT}, which {box} is not"
    if swizzle not in (0, 32, 64, 128):
        return f"a swizzle spans 32, 64 or 128 bytes, not {swizzle!r}"
    if swizzle and swizzle != extents[-1] * size:
        return f"a swizzle of {swizzle} bytes needs a box whose rows have that many, not {extents[-1] * size}"
    return None


def _code(
    body: Body, language: Literal["ptx", "native"], arguments: Sequence[tree.Expression], span: Span
) -> typed.Expression:
    if not arguments:
        raise CompileError(f"`{language}` needs its code", span)
    values = [expressions.value(body, argument) for argument in arguments[1:]]
    spliced = [_spliced(body, language, value) for value in values]
    operands = [value for value, text in zip(values, spliced, strict=True) if text is None]
    pieces: list[str | int] = []
    for at, piece in enumerate(re.split(r"\$([0-9]{1,6})", _text(body, arguments[0]))):
        if at % 2 and int(piece) >= len(values):
            raise CompileError(f"the code names `${piece}`, and has {counted(len(values), 'operand')}", span)
        text = spliced[int(piece)] if at % 2 else piece
        pieces.append(operands.index(values[int(piece)]) if text is None else text)
    if language == "ptx" and not all(piece.isascii() for piece in pieces if isinstance(piece, str)):
        raise CompileError("PTX must be ASCII, in its comments too", span)
    return typed.Native(types.UNIT, span, language, tuple(pieces), tuple(operands))


def _text(body: Body, written: tree.Expression) -> str:
    """A string, or a tuple of them for its lines."""
    lines = written.items if isinstance(written, tree.TupleLiteral) else [written]
    return "\n".join(expressions.text(body, line) for line in lines)


def _spliced(body: Body, language: str, value: typed.Expression) -> str | None:
    """Text and comptime integers become part of the code. Anything else goes in registers."""
    type_ = current(value.type, settle=True)
    if type_ is types.TEXT:
        return str(comptime.evaluate(body.checker, value).value)
    if isinstance(type_, types.Scalar) and not type_.is_float and (known := comptime.attempt(body.checker, value)):
        # In C, a minus could join the one before it.
        return f"({known.value})" if known.value < 0 and language == "native" else str(int(known.value))
    is_written = isinstance(type_, types.Reference) and type_.mutable
    if not _fits_registers(type_.target if isinstance(type_, types.Reference) else type_, is_written):
        hint = "pack narrow values into `u32` with `bitcast`; for memory, pass `shared_address` or `buffer_address`"
        raise CompileError(
            f"native code takes 32- and 64-bit scalars and arrays of them, not `{type_}`", value.span, hint
        )
    return None


def _fits_registers(type_: types.Type, is_written: bool) -> bool:
    if isinstance(type_, types.Scalar):
        return type_.bits >= 32 and type_.name != "usize"
    is_plain = isinstance(type_, types.Array) or (isinstance(type_, types.Tuple | types.Line) and not is_written)
    return is_plain and type_.value_count > 0 and all(_fits_registers(part, is_written) for part in type_.parts)
