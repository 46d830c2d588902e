"""Splits each line into the pieces that the target can compute on: vectors where it has them, else scalars."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from cubec.compiler import ops, types
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.rewriter import Legaliser, pass_name
from cubec.compiler.passes.memory import register_lanes
from cubec.compiler.targets import Target
from cubec.compiler.types import BF16, BOOL, F16, F32, U32, UNSIGNED, Line, Scalar, Type, lanes_of, scalar_of

VECTOR_OPERATIONS = frozenset({"add", "sub", "mul", "div", "neg", "fma"})
# What a target with whole lines also has, for floats and for integers of 32 bits.
_ORDERING = frozenset({"eq", "ne", "lt", "le", "gt", "ge", "min", "max", "clamp", "abs"})
_ON_FLOATS = _ORDERING | VECTOR_OPERATIONS | {"is_nan", "is_inf", "floor", "ceil", "trunc", "round"}
_COSTLY = {"sqrt", "rsqrt", "exp", "exp2", "log", "log2", "log1p", "sin", "cos", "tanh", "erf"}
_ON_FLOATS |= _COSTLY | {"sigmoid", "cbrt", "log10", "asinh", "acosh", "atanh", "erfc"}
_ON_INTEGERS = _ORDERING | {"add", "sub", "mul", "neg", "and", "or", "xor", "not", "shl", "shr"}


def with_whole_lines(target: Target) -> Target:
    """For OpenCL on a CPU. Lines of up to 32 bits a lane are then compared, selected and cast whole, as `bool`s are."""
    names = [name for name, each in types.SCALARS.items() if each.bits <= 32 and not (each.is_float and each.bits == 8)]
    return replace(target, vector_types=(*target.vector_types, *names))


def split_lines(body: ir.Block, target: Target) -> ir.Block:
    return _Splitter(target).run(body)


def _is_rounded_f32(value: ir.Value) -> bool:
    return isinstance(value, ir.Operation) and value.operation == "cast" and value.operands[0].type is F32


class _Splitter(Legaliser):
    def __init__(self, target: Target) -> None:
        super().__init__()
        self.target = target
        # Each line as consecutive parts of any width. They are regrouped only when a use needs it.
        self.parts: dict[ir.Value, list[ir.Value]] = {}
        self.pieces_of: dict[ir.Variable, list[ir.Variable]] = {}

    def parts_of(self, old: ir.Value) -> list[ir.Value]:
        """A scalar is its own one part, as is a line that is loaded or exchanged whole."""
        return self.parts.get(old) or [self.value(old)]

    def lanes(self, old: ir.Value) -> list[ir.Value]:
        return [self.build.constant_if_known(lane) for part in self.parts_of(old) for lane in self.build.lanes(part)]

    def grouped(self, old: ir.Value, width: int) -> list[ir.Value]:
        if lanes_of((parts := self.parts_of(old))[0].type) == width:
            return parts
        lanes = self.lanes(old)
        return lanes if width == 1 else [self.packed(lanes[at : at + width]) for at in range(0, len(lanes), width)]

    def packed(self, lanes: Sequence[ir.Value]) -> ir.Value:
        if all(lane is lanes[0] for lane in lanes):
            return self.build.operation("splat", Line(lanes[0].type, len(lanes)), (lanes[0],))
        return self.build.line(lanes)

    def pieces(self, old: ir.Value) -> list[ir.Value]:
        return self.grouped(old, register_lanes(self.target, old.type))

    def result(self, old: ir.Value, parts: list[ir.Value]) -> ir.Value | None:
        if not isinstance(old.type, Line):
            return parts[0]
        self.parts[old] = parts
        for at, part in enumerate(parts):
            pass_name(old, part, f"_{at}" if len(parts) > 1 else "")
        return None

    def operation(self, old: ir.Operation) -> ir.Value | None:
        if not isinstance(old.type, Line) and not isinstance(old.operands[0].type, Line) and old.operation != "dot":
            return super().operation(old)
        self.build.fast_math = old.fast_math
        return self.result(old, self.computed(old.operation, old.type, old.operands))

    def computed(self, name: str, type_: Type, operands: tuple[ir.Value, ...]) -> list[ir.Value]:
        build, element = self.build, scalar_of(type_)
        if name in ("line", "splat"):
            return list(self.all(operands)) * (lanes_of(type_) if name == "splat" else 1)
        if name == "select" and BOOL.name in self.target.vector_types and len(set(self.parts_of(operands[0]))) == 1:
            # A line is chosen whole by one `bool`, too.
            test = self.parts_of(operands[0])[0]
            if test.type is BOOL:
                pairs = zip(*map(self.pieces, operands[1:]), strict=True)
                return [build.operation(name, pair[0].type, (test, *pair)) for pair in pairs]
        if self.stays_whole(name, type_, operands):
            groups = zip(*map(self.pieces, operands), strict=True)
            return [build.operation(name, types.shaped_like(group[0].type, element), group) for group in groups]
        lanes = self.lanes(operands[0])
        if name == "lane":
            index, chosen = self.value(operands[1]), lanes[0]
            for at, lane in list(enumerate(lanes))[1:]:
                chosen = build.apply("select", build.apply("eq", index, at), lane, chosen)
            return [chosen]
        if name == "with_lane":
            index, new = self.all(operands[1:])
            return [build.apply("select", build.apply("eq", index, at), new, lane) for at, lane in enumerate(lanes)]
        if name == "bitcast":
            return self.reinterpreted(lanes, element)
        if name == "dot":
            name, lanes = "line_sum", self.by_lanes("mul", element, operands)
        if name in ops.LINE_REDUCTIONS:
            while half := len(lanes) // 2:
                lanes = [
                    build.apply(ops.LINE_REDUCTIONS[name].summary, lanes[at], lanes[half + at]) for at in range(half)
                ]
            return lanes
        return self.by_lanes(name, element, operands)

    def stays_whole(self, name: str, type_: Type, operands: tuple[ir.Value, ...]) -> bool:
        source, result = scalar_of(operands[-1].type), scalar_of(type_)
        if not {source.name, result.name} <= set(self.target.vector_types):
            return False
        if BOOL.name not in self.target.vector_types:
            return name in VECTOR_OPERATIONS
        if 64 in (source.bits, result.bits):
            return name in VECTOR_OPERATIONS or name in _COSTLY
        if name in ("select", "bitcast"):
            return source.bits == result.bits
        if name == "cast":
            # From a wide integer to a narrow float, the bits must be counted so as to round only once.
            return not (source.is_integer and source.bits == 32 and result.is_float and result is not F32)
        if source.is_float:
            return name in _ON_FLOATS and (source is F32 or name != "fma")
        return name in _ON_INTEGERS and (source.bits == 32 or source is BOOL)

    def by_lanes(self, name: str, element: Scalar, operands: tuple[ir.Value, ...]) -> list[ir.Value]:
        return [self.build.operation(name, element, group) for group in zip(*map(self.lanes, operands), strict=True)]

    def reinterpreted(self, lanes: list[ir.Value], element: Scalar) -> list[ir.Value]:
        build, source = self.build, scalar_of(lanes[0].type)
        if source.bits == element.bits:
            return [build.bitcast(lane, element) for lane in lanes]
        if element.bits == 32 and source in (F16, BF16) and all(map(_is_rounded_f32, lanes)):
            # `widen` would find these too, but only after some five more operations for each.
            wide = [lane.inputs[0] for lane in lanes]
            pairs = zip(wide[::2], wide[1::2], strict=True)
            return [build.bitcast(build.operation(f"encode_{source}_pair", U32, pair), element) for pair in pairs]
        old_bits, new_bits = UNSIGNED[source.bits], UNSIGNED[element.bits]
        lanes = [build.bitcast(lane, old_bits) for lane in lanes]
        if source.bits > element.bits:
            shifts = range(0, source.bits, element.bits)
            words = [build.cast(build.apply("shr", lane, shift), new_bits) for lane in lanes for shift in shifts]
        else:
            count, words = element.bits // source.bits, []
            for at, lane in enumerate(lanes):
                placed = build.apply("shl", build.cast(lane, new_bits), at % count * source.bits)
                words.append(build.apply("or", words.pop(), placed) if at % count else placed)
        return [build.bitcast(word, element) for word in words]

    def declare(self, old: ir.Declare) -> None:
        pieces, name = self.pieces(old.value), old.variable.name
        names = [name and f"{name}_{at}" for at in range(len(pieces))] if len(pieces) > 1 else [name]
        self.pieces_of[old.variable] = [self.build.declare(*pair) for pair in zip(names, pieces, strict=True)]

    def read(self, old: ir.Read) -> ir.Value | None:
        return self.result(old, [self.build.read(piece) for piece in self.pieces_of[old.variable]])

    def write(self, old: ir.Write) -> None:
        for variable, piece in zip(self.pieces_of[old.variable], self.pieces(old.value), strict=True):
            self.build.write(variable, piece)

    def store(self, old: ir.Store) -> None:
        (cell,) = self.grouped(old.value, lanes_of(old.value.type))
        self.build.store(self.memory(old.memory), self.value(old.index), self.value(old.guard), cell)
