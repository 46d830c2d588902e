"""Tile operands: name the axes of a problem, cut it into levels, and bind each array to those axes."""

from cubec.runtime.arguments.tile.builder import Arg, Launcher
from cubec.runtime.arguments.tile.operand import Operand, Spec
from cubec.runtime.arguments.tile.refusal import Reason, Refusal
from cubec.runtime.arguments.tile.space import Level, Projection, Space, axis, cubes, loop, planes, units
from cubec.runtime.arguments.tile.written import WrittenPlan, load

__all__ = [
    "Arg",
    "Launcher",
    "Level",
    "Operand",
    "Projection",
    "Reason",
    "Refusal",
    "Space",
    "Spec",
    "WrittenPlan",
    "axis",
    "cubes",
    "load",
    "loop",
    "planes",
    "units",
]
