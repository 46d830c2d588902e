"""The position builtins, worked out from a one-dimensional cube in a grid that may have been folded."""

from __future__ import annotations

from math import prod

from cubec.compiler import ops, typed, types
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.blocks import BlockNumber
from cubec.compiler.ir.builder import Builder
from cubec.compiler.lower.inputs import Inputs
from cubec.compiler.lower.places import Group, Place, give_name
from cubec.compiler.targets import Target


def plane_dim(build: Builder, target: Target) -> ir.Value:
    return build.position("plane_dim", target.max_plane_dim, target.min_plane_dim)


def lane(build: Builder, target: Target, units: int) -> ir.Value:
    if target.min_plane_dim == target.max_plane_dim:
        return build.apply("rem", build.position("unit", units - 1), target.max_plane_dim)
    return build.position("lane", min(units, target.max_plane_dim) - 1)


class Positions:
    """Computes each builtin once, when it is first needed, in a block that precedes the kernel's body."""

    def __init__(self, inputs: Inputs, kernel: typed.Kernel, target: Target, folded: bool) -> None:
        self.build, self.places = inputs.build, inputs.places
        self.prologue = self.build.block
        self.kernel, self.target, self.folded = kernel, target, folded
        self.units = prod(kernel.cube_dim)
        self.most_cubes = inputs.largest // self.units
        axes = 1 if kernel.mode != "cubes" else len(kernel.counts) or 3
        self.counts = [
            inputs.extent(f"cube_count{axis.lower()}", self.most_cubes, 1) if at < axes else inputs.fixed(1)
            for at, axis in enumerate(ops.AXES)
        ]
        self.unit_count = inputs.extent("unit_count")
        self.shape = [inputs.extent(f"extent{axis}", lowest=1) for axis in range(len(kernel.counts))]
        self._done: dict[str, ir.Value] = {}

    def is_idle(self) -> ir.Value:
        """Whether this unit was launched only to round the grid up."""
        return self.build.apply("ge", self["CUBE_POS"], self["CUBE_COUNT"]) if self.folded else ir.FALSE

    def assume_inside_grid(self) -> None:
        """With `cubes = x.shape(0)`, this is what proves the bounds check of `x[CUBE_POS, j]`."""
        for axis, count in zip(ops.AXES, self.counts, strict=True):
            if isinstance(count, ir.Input):
                self.build.emit(ir.Below(self[f"CUBE_POS{axis}"], count))

    def in_shape(self, type_: types.Type) -> Place:
        """POS."""
        parts = type_.items if isinstance(type_, types.Tuple) else (type_,)
        axes = [
            self.build.cast(self[f"POS_{at}"], types.scalar_of(self.places.ir_type(part)))
            for at, part in enumerate(parts)
        ]
        return Group(tuple(axes)) if isinstance(type_, types.Tuple) else axes[0]

    def __getitem__(self, name: str) -> ir.Value:
        if name not in self._done:
            with self.build.inside(self.prologue):
                self._done[name] = self.build.cast(self._compute(name), self.places.index_type)
            give_name(self._done[name], self.places.index_type, name.lower(), stated=False)
        return self._done[name]

    def _compute(self, name: str) -> ir.Value:
        build, dims = self.build, self.kernel.cube_dim
        axis = ops.AXES.index(name[-2:]) if name.endswith(ops.AXES) else -1
        match name if axis < 0 else name[:-1]:
            case "ABSOLUTE_POS" if self.kernel.block:
                # Reports name a block by its number.
                flat = self.places.size(0)
                for at, (extent, size) in enumerate(zip(self.shape, self.kernel.block, strict=True)):
                    earlier = build.apply("mul", flat, build.apply("div_ceil", extent, size))
                    flat = build.apply("add", earlier, build.emit(BlockNumber(flat.type, at)))
                return flat
            case "UNIT_POS":
                return build.position("unit", self.units - 1)
            case "UNIT_POS_":
                return self._digit(self["UNIT_POS"], [self.places.size(dim) for dim in dims], axis)
            case "CUBE_POS" if self.folded:
                return self._folded_cube()
            case "CUBE_POS":
                return self._flat([self[f"CUBE_POS{each}"] for each in ops.AXES], self.counts)
            case "CUBE_POS_":
                if self.folded:
                    return self._digit(self["CUBE_POS"], self.counts, axis)
                return self.places.size(0) if ir.is_constant(self.counts[axis], 1) else self._cube(axis)
            case "CUBE_COUNT":
                return build.apply("mul", build.apply("mul", self.counts[0], self.counts[1]), self.counts[2])
            case "CUBE_COUNT_":
                return self.counts[axis]
            case "ABSOLUTE_POS":
                sizes = [build.apply("mul", count, dim) for count, dim in zip(self.counts, dims, strict=True)]
                return self._flat([self[f"ABSOLUTE_POS{each}"] for each in ops.AXES], sizes)
            case "ABSOLUTE_POS_":
                start = build.apply("mul", self[f"CUBE_POS{name[-2:]}"], dims[axis])
                return build.apply("add", start, self[f"UNIT_POS{name[-2:]}"])
            case "PLANE_DIM":
                return plane_dim(build, self.target)
            case "PLANE_POS":
                return build.apply("div", self["UNIT_POS"], self["PLANE_DIM"])
            case "UNIT_POS_PLANE":
                return lane(build, self.target, self.units)
        raise AssertionError(name)

    def _hardware(self, which: str, highest: int, lowest: int = 0) -> ir.Value:
        return self.build.cast(self.build.position(which, highest, lowest), self.places.index_type)

    def _cube(self, axis: int) -> ir.Value:
        count = self.counts[axis]
        most = count.value if isinstance(count, ir.Constant) and not self.folded else self.most_cubes
        return self._hardware(f"cube_{'xyz'[axis]}", max(min(self.target.max_cubes[axis], most), 1) - 1)

    def _folded_cube(self) -> ir.Value:
        sizes = [self._hardware(f"cubes_{each}", self.target.max_cubes[at], 1) for at, each in enumerate("xy")]
        return self._flat([self._cube(at) for at in range(3)], sizes)

    def _flat(self, digits: list[ir.Value], sizes: list[ir.Value]) -> ir.Value:
        flat = digits[2]
        for axis in 1, 0:
            if ir.is_constant(flat, 0):
                flat = digits[axis]
            else:
                flat = self.build.apply("add", self.build.apply("mul", flat, sizes[axis]), digits[axis])
        return flat

    def _digit(self, flat: ir.Value, sizes: list[ir.Value], axis: int) -> ir.Value:
        """One coordinate of a position whose first axis runs fastest."""
        is_last = all(ir.is_constant(size, 1) for size in sizes[axis + 1 :])
        if axis > 0 and ir.is_constant(sizes[axis], 1):
            return self.places.size(0)
        for size in sizes[:axis]:
            flat = self.build.apply("div", flat, size)
        return flat if is_last else self.build.apply("rem", flat, sizes[axis])
