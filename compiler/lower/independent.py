"""The position builtins of a launch by `units` or `over`.

The language numbers such units in a row, and cuts that row into cubes. The device's own cubes tile the shape instead,
so here the coordinates come first, and the other builtins follow from them.
"""

from __future__ import annotations

from functools import partial, reduce
from math import prod

from cubec.compiler import abi, ops, typed, types
from cubec.compiler.ir import nodes as ir
from cubec.compiler.lower.inputs import Inputs
from cubec.compiler.lower.positions import Positions
from cubec.compiler.targets import Target


class IndependentPositions(Positions):
    def __init__(self, inputs: Inputs, kernel: typed.Kernel, target: Target, plan: abi.Plan, folded: bool) -> None:
        super().__init__(inputs, kernel, target, folded)
        build, rank = self.build, len(self.shape)
        self.largest, self.is_tiled = inputs.largest, plan.is_tiled and not folded
        self.divisors = {
            at: (inputs.scalar(f"multiplier{at}", types.U32), inputs.scalar(f"shift{at}", types.U32, (0, 31)))
            for at in range(1, rank)
        }
        # Along each axis of the grid: where this unit is, and how far the units go.
        if self.is_tiled:
            rest = [reduce(partial(build.apply, "mul"), self.shape[:-2])] if rank > 2 else []
            self.limits = [self.shape[-1], self.shape[-2], *rest]
        else:
            self.limits = [self.unit_count]
        # `place` gives them their positions.
        self.coordinates = [build.emit(ir.Coordinate(each.type, each, each, at)) for at, each in enumerate(self.limits)]
        *inner, outer = self.coordinates
        self.position = [*self._digits(outer, max(rank, 1) - len(inner)), *reversed(inner)]

    def is_idle(self) -> ir.Value:
        # Only a hint makes a cube deeper than one unit.
        axes = self.coordinates if self.kernel.cube_dim[2] > 1 else self.coordinates[:2]
        return reduce(partial(self.build.apply, "or"), [self.build.apply("ge", each, each.limit) for each in axes])

    def assume_inside_grid(self) -> None:
        for at, extent in zip(self.position, self.shape, strict=False):
            self.build.emit(ir.Below(at, extent))

    def place(self, cube_shape: tuple[int, int, int]) -> None:
        """Comes last, since the cubes' shape follows from the body."""
        shape, first = cube_shape if self.is_tiled else (self.units, 1, 1), ir.Block()
        with self.build.inside(first):
            for each in self.coordinates:
                each.position = self._position(shape, each.axis)
        self.prologue[:0] = first

    def _position(self, shape: tuple[int, int, int], axis: int) -> ir.Value:
        build = self.build
        unit = self._digit(self._hardware("unit", prod(shape) - 1), list(map(self.places.size, shape)), axis)
        if self.is_tiled:
            limit = self.limits[axis]
            most = -(-(limit.value if isinstance(limit, ir.Constant) else self.largest) // shape[axis])
            cube = self._hardware(f"cube_{'xyz'[axis]}", min(self.target.max_cubes[axis], most) - 1)
        else:
            cube = self._folded_cube() if self.folded else self._cube(0)
        return build.apply("add", build.apply("mul", cube, shape[axis]), unit)

    def _digits(self, flat: ir.Value, count: int) -> list[ir.Value]:
        """Along the first `count` axes of the shape."""
        build, digits = self.build, list[ir.Value]()
        for axis in range(count - 1, 0, -1):
            extent, (multiplier, shift) = self.shape[axis], self.divisors[axis]
            if isinstance(extent, ir.Constant) or flat.type is not types.U32:
                quotient = build.apply("div", flat, extent)
            else:
                quotient = build.apply("shr", build.apply("add", build.apply("mul_hi", flat, multiplier), flat), shift)
            digits.append(build.apply("sub", flat, build.apply("mul", quotient, extent)))
            flat = quotient
        return [flat, *reversed(digits)]

    def _compute(self, name: str) -> ir.Value:
        build, dims = self.build, self.kernel.cube_dim
        axis = ops.AXES.index(name[-2:]) if name.endswith(ops.AXES) else -1
        match name if axis < 0 else name[:-1]:
            case "ABSOLUTE_POS":
                flat: ir.Value
                flat, *inner = reversed(self.coordinates)
                for at, limit in zip(inner, self.limits[-2::-1], strict=True):
                    flat = build.apply("add", build.apply("mul", flat, limit), at)
                return flat
            case "ABSOLUTE_POS_":
                sizes = [build.apply("mul", self.counts[0], dims[0]), *map(self.places.size, dims[1:])]
                return self._digit(self["ABSOLUTE_POS"], sizes, axis)
            case "UNIT_POS_":
                return build.apply("rem", self[f"ABSOLUTE_POS{name[-2:]}"], dims[axis])
            case "UNIT_POS":
                return self._flat([self[f"UNIT_POS{each}"] for each in ops.AXES], list(map(self.places.size, dims)))
            case "CUBE_POS" | "CUBE_POS_":
                return build.apply("div", self["ABSOLUTE_POS_X"], dims[0]) if axis <= 0 else self.places.size(0)
            case "UNIT_POS_PLANE":
                return build.apply("rem", self["UNIT_POS"], self["PLANE_DIM"])
            case _ if name.startswith("POS_"):
                return self.position[int(name.removeprefix("POS_"))]
        return super()._compute(name)
