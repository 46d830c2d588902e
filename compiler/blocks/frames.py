"""How a block's elements are spread over a cube's units and their registers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd, prod
from typing import NamedTuple

from cubec.compiler.ir import nodes as ir


class Digit(NamedTuple):
    """A digit of a position. Units that lie `stride` apart differ by one in it. With no stride, registers do."""

    size: int
    stride: int = 0


@dataclass(frozen=True)
class Spread:
    """One axis. A position is a lane of a line and then `digits`, from the fastest. Those past `extent` are padding."""

    extent: int = 1
    digits: tuple[Digit, ...] = ()
    lanes: int = 1
    # Of a window on a larger block: where it starts, and that block's extent.
    start: ir.Value | None = None
    whole: int | None = None
    # An access to one row. Every position moves down so far that its lines are aligned, and the first few wrap around.
    shift: ir.Value | None = None

    @cached_property
    def registers(self) -> int:
        """Each holds a line."""
        return prod(digit.size for digit in self.digits if not digit.stride)

    @cached_property
    def unit_digits(self) -> tuple[Digit, ...]:
        return tuple([digit for digit in self.digits if digit.stride])

    @cached_property
    def padded(self) -> int:
        return self.lanes * prod(digit.size for digit in self.digits)

    def offset(self, register: int) -> int:
        """How far a register's first lane is from that of the unit's first register."""
        offset, step = 0, self.lanes
        for size, stride in self.digits:
            if not stride:
                register, digit = divmod(register, size)
                offset += digit * step
            step *= size
        return offset

    def window(self, start: ir.Value, whole: int) -> Spread:
        return replace(self, start=start, whole=whole)


# An axis of one element, which every unit has.
ONE = Spread()


def covering(extent: int, *digits: Digit, lanes: int = 1, last: Digit | None = None) -> Spread:
    """These digits, then as many registers as the extent needs, then `last`."""
    step = lanes * prod(digit.size for digit in digits) * (last.size if last else 1)
    listed = *digits, Digit(-(-extent // step)), *filter(None, [last])
    return Spread(extent, tuple([digit for digit in listed if digit.size > 1]), lanes) if extent > 1 else ONE


class Frame(NamedTuple):
    """A block's layout. At most one axis has lines. Units that differ in a digit of neither axis hold copies."""

    rows: Spread = ONE
    columns: Spread = ONE

    @property
    def lanes(self) -> int:
        return self.rows.lanes * self.columns.lanes

    @property
    def line_axis(self) -> int:
        return 0 if self.rows.lanes > 1 else 1

    @property
    def registers(self) -> int:
        return self.rows.registers * self.columns.registers

    @property
    def values(self) -> int:
        """In each unit."""
        return self.registers * self.lanes

    def is_padding(self, *register: int | ir.Value) -> bool:
        """Whether the register of this row and column is known to be padding in every unit."""
        return any(
            isinstance(at, int) and not spread.shift and spread.offset(at) >= spread.extent
            for spread, at in zip(self, register, strict=True)
        )

    def turned(self) -> Frame:
        return Frame(self.columns, self.rows)

    def reduced(self, axes: tuple[int, ...]) -> Frame:
        return Frame(*(ONE if axis in axes else spread for axis, spread in enumerate(self)))

    def of(self, shape: tuple[int, int]) -> Frame:
        """For an operand of this shape, which broadcasts."""
        return self.reduced(tuple([axis for axis in (0, 1) if shape[axis] == 1]))


def lines(shape: tuple[int, int], units: int, lanes: int, plane: int) -> tuple[int, int]:
    """For coalesced lines along the second axis: how many lanes a line keeps, and how many units lie along a row."""
    rows, columns = shape
    while lanes > 1 and (rows * columns < units * lanes or lanes >= 2 * columns):
        lanes //= 2

    def cost(across: int) -> tuple[float, ...]:
        values = -(-rows // (units // across)) * -(-columns // (across * lanes))
        is_scattered = across < min(8, plane) and across * lanes < columns
        # A row within one plane is reduced by shuffles alone.
        return values * (1.5 if is_scattered else 1), across > plane, -across if across <= plane else across

    divisors = [each for each in range(1, units + 1) if units % each == 0]
    return lanes, min((each for each in divisors if each % plane == 0 or plane % each == 0 or each == units), key=cost)


def in_lines(shape: tuple[int, int], axis: int, units: int, lanes: int, team: int) -> Frame:
    """A frame for copying, with its lines along `axis`. It prefers at most a `team` of units in a row."""
    major, minor = shape if axis else shape[::-1]
    lanes, across = lines((major, minor), units, lanes, team)
    frame = Frame(covering(major, Digit(units // across, across)), covering(minor, Digit(across, 1), lanes=lanes))
    return frame if axis else frame.turned()


def across_lines(shape: tuple[int, int], axis: int, units: int, lanes: int) -> Frame:
    """A frame for a copy that transposes: its lines lie along `axis`, and neighbouring units along the other."""
    major, minor = shape if axis else shape[::-1]
    down = gcd(units, major)
    frame = Frame(covering(major, Digit(down, 1)), covering(minor, Digit(units // down, down), lanes=lanes))
    return frame if axis else frame.turned()
