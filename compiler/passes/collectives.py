"""Builds every plane operation from a few primitives on 32-bit scalars.

They are `shuffle` (x, unit), `ballot` (a `Line<u32, 4>`), `sync_plane`, `sync_cube` and `cube_uniform` (of a `u32`).
WGSL also keeps its own sums and products, since its plane width is not known here.
"""

from __future__ import annotations

from collections.abc import Callable

from cubec.compiler.errors import Span
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.rewriter import Legaliser
from cubec.compiler.lower import positions
from cubec.compiler.targets import Target
from cubec.compiler.types import BOOL, U32, UNSIGNED, Line, Type, scalar_of

_REDUCTIONS = {"plane_sum": "add", "plane_prod": "mul", "plane_min": "min", "plane_max": "max"}


def expand_collectives(body: ir.Block, target: Target, units: int) -> ir.Block:
    if not any(isinstance(each, ir.Collective) and each.operation != "sync_cube" for each in ir.walk(body)):
        return body
    return _Expander(target, units).run(body)


class _Expander(Legaliser):
    span: Span

    def __init__(self, target: Target, units: int) -> None:
        super().__init__()
        self.target, self.units = target, units
        self.is_alone = min(target.max_plane_dim, units) == 1
        # Whether the last plane may lack some units.
        self.is_ragged = units % target.max_plane_dim != 0

    def collective(self, old: ir.Collective) -> ir.Value | None:
        name, operands, self.span = old.operation, self.all(old.operands), old.span
        if name == "sync_cube" or (name == "sync_plane" and not self.is_alone):
            return self.copy(old)
        if name == "sync_plane":
            return None
        if name == "plane_elect":
            return self.build.apply("eq", self.lane(), 0)
        if name == "plane_ballot":
            return self.ballot(operands[0])
        return self.build.from_lanes(
            old.type, [self.scalar(name, x, operands[-1]) for x in self.build.lanes(operands[0])]
        )

    def scalar(self, name: str, x: ir.Value, distance: ir.Value) -> ir.Value:
        build = self.build
        if name == "cube_uniform":
            return self.by_words(x, lambda word: self.primitive("cube_uniform", U32, build.bitcast(word, U32)))
        if self.is_alone:
            return build.constant(x.type, 0) if name == "plane_exclusive_sum" else x
        if name in self.target.native_collectives and scalar_of(x.type).bits == 32:
            return self.primitive(name, x.type, x)
        if name in ("plane_all", "plane_any"):
            votes = build.apply("line_max", self.ballot(x if name == "plane_any" else build.apply("not", x)))
            return build.apply("ne" if name == "plane_any" else "eq", votes, 0)
        if name in _REDUCTIONS:
            return self.reduce(_REDUCTIONS[name], x)
        lane = self.lane()
        if name.endswith("_sum"):
            total = self.doubling(x, self.add_earlier)
            earlier = name == "plane_exclusive_sum" and self.shuffle_or_own(total, build.apply("sub", lane, 1))
            return build.apply("select", build.apply("eq", lane, 0), 0, earlier) if earlier else total
        if name in ("plane_broadcast", "plane_shuffle"):
            return self.shuffle_or_own(x, distance)
        # A huge distance must not wrap around to a unit that exists.
        distance = build.apply("min", distance, self.target.max_plane_dim)
        operation = {"plane_shuffle_xor": "xor", "plane_shuffle_up": "sub", "plane_shuffle_down": "add"}[name]
        return self.shuffle_or_own(x, build.apply(operation, lane, distance))

    def primitive(self, name: str, type_: Type, *operands: ir.Value) -> ir.Value:
        return self.build.emit(ir.Collective(type_, name, operands, self.span))

    def lane(self) -> ir.Value:
        return positions.lane(self.build, self.target, self.units)

    def exists(self, lane: ir.Value) -> ir.Value:
        build, width = self.build, positions.plane_dim(self.build, self.target)
        if self.is_ragged:
            first = build.apply("sub", build.position("unit", self.units - 1), self.lane())
            width = build.apply("min", width, build.apply("sub", self.units, first))
        return build.apply("lt", lane, width)

    def ballot(self, vote: ir.Value) -> ir.Value:
        build, zero = self.build, self.build.constant(U32, 0)
        if self.is_alone:
            return build.line([build.cast(vote, U32), zero, zero, zero])
        if "plane_ballot" in self.target.native_collectives:
            return self.primitive("ballot", Line(U32, 4), vote)
        bits = self.primitive("ballot", UNSIGNED[self.target.max_plane_dim], vote)
        words = build.lanes(build.bitcast(bits, Line(U32, self.target.max_plane_dim // 32)))
        return build.line([*words, zero, zero, zero][:4])

    def by_words(self, x: ir.Value, move: Callable[[ir.Value], ir.Value]) -> ir.Value:
        """Moves a scalar of any type with a primitive that moves 32 bits."""
        build, scalar = self.build, scalar_of(x.type)
        words = [move(word) for word in ([x] if scalar.bits == 32 else build.words(x))]
        if scalar is BOOL:
            return build.apply("ne", words[0], 0)
        if scalar.bits < 32:
            return build.bitcast(build.cast(words[0], UNSIGNED[scalar.bits]), scalar)
        return build.bitcast(build.line(words) if scalar.bits == 64 else words[0], scalar)

    def shuffle_or_own(self, x: ir.Value, source: ir.Value) -> ir.Value:
        source = self.build.apply("select", self.exists(source), source, self.lane())
        return self.by_words(x, lambda word: self.primitive("shuffle", word.type, word, source))

    def doubling(self, x: ir.Value, step: Callable[[ir.Value, ir.Value], ir.Value]) -> ir.Value:
        """Applies `step` at the distances 1, 2, 4 and so on, up to the plane's width."""
        build, width = self.build, positions.plane_dim(self.build, self.target)
        if isinstance(width, ir.Constant):
            for power in range((min(width.value, self.units) - 1).bit_length()):
                x = step(x, build.constant(U32, 1 << power))
            return x
        total = build.declare("total", x)

        def round_(power: ir.Value) -> None:
            build.write(total, step(build.read(total), build.apply("shl", 1, power)))

        build.count(
            build.constant(U32, 0), build.apply("trailing_zeros", width), build.constant(U32, 1), self.span, round_
        )
        return build.read(total)

    def reduce(self, operation: str, x: ir.Value) -> ir.Value:
        build = self.build

        def step(value: ir.Value, distance: ir.Value) -> ir.Value:
            mate = build.apply("xor", self.lane(), distance)
            combined = build.apply(operation, value, self.shuffle_or_own(value, mate))
            return build.apply("select", self.exists(mate), combined, value) if self.is_ragged else combined

        total = self.doubling(x, step)
        # In a partial plane, only the first unit is sure to have the whole total, so it is broadcast.
        return self.shuffle_or_own(total, build.constant(U32, 0)) if self.is_ragged else total

    def add_earlier(self, value: ir.Value, distance: ir.Value) -> ir.Value:
        build, lane = self.build, self.lane()
        earlier = self.shuffle_or_own(value, build.apply("sub", lane, distance))
        return build.apply("select", build.apply("ge", lane, distance), build.apply("add", earlier, value), value)
