"""Calls the library's functions from generated code, so that every instruction is spelled in .cube alone."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from cubec.compiler import typed, types
from cubec.compiler.blocks.units import Units
from cubec.compiler.check import calls, impls, paths, places, views
from cubec.compiler.check.checker import TypeChecker
from cubec.compiler.check.context import Scope
from cubec.compiler.check.modules import Parser, Program
from cubec.compiler.check.widening import in_two_passes
from cubec.compiler.errors import Source
from cubec.compiler.ir import nodes as ir
from cubec.compiler.ir.simplifying import SimplifyingBuilder
from cubec.compiler.lower import native, positions
from cubec.compiler.lower.body import Device, Lowering
from cubec.compiler.lower.places import NOTHING, Cell, Place, Places, Pointer, Run
from cubec.compiler.lower.report import Report
from cubec.compiler.syntax import tree
from cubec.compiler.targets import Target

_SHARED_ADDRESSES = 1 << 18


class Held(NamedTuple):
    """A run-time argument."""

    type: types.Type
    place: Place

    def borrowed(self, mutable: bool = True) -> Held:
        return Held(types.Reference(self.type, mutable), Pointer(self.place))


class Invoke(ir.Statement):
    """A primitive that was not inlined, because the interpreter is to run it."""

    call: typed.Primitive
    arguments: list[Place]


class _Places(Places):
    def __init__(self, units: Units, has_lists: bool) -> None:
        super().__init__(units.build, units.index_type, units.span)
        self.has_lists = has_lists
        self.lists: dict[ir.Memory, tuple[Place, ...]] = {}

    def array(self, type_: types.Type, name: str | None, items: Iterable[Place] = ()) -> Run:
        """A list of values is only read here. Once inlined it needs no storage, and so no pass to remove that."""
        items, element = tuple(items), type_.parts[0]
        if not (self.has_lists and items and all(isinstance(each, ir.Value) for each in items)):
            return super().array(type_, name, items)
        self.lists[memory := ir.Memory(name or "list", "constant", element, len(items), False)] = items
        return Run(Cell(element, memory, self.size(0)), self.size(len(items)), len(items))

    def read(self, place: Place) -> Place:
        if isinstance(place, Cell) and place.memory in self.lists:
            assert isinstance(place.index, ir.Constant) and place.guard is ir.TRUE
            return self.lists[place.memory][int(place.index.value)]
        return super().read(place)

    def fill(self, run: Run, item: Callable[[ir.Value], Place]) -> None:
        """With no loop, since nothing unrolls one later."""
        for at in range(run.count or 0):
            self.write(self.item(run, at), item(self.size(at)))


class _Inlining(Lowering):
    places: _Places

    def _is_anonymous(self, function: typed.Function) -> bool:
        return True

    def _require_support(self, expression: typed.Expression) -> None:
        """Every type here is the kernel's, and so has been allowed."""

    def _element(self, expression: typed.Index, base: Place) -> Place:
        """A short way to an item of a list."""
        if isinstance(base, Run) and isinstance(base.first, Cell) and base.first.memory in self.places.lists:
            index = self.scalar(expression.indices[0])
            assert isinstance(index, ir.Constant) and ir.is_constant(base.first.index, 0)
            return self.places.lists[base.first.memory][int(index.value)]
        return super()._element(expression, base)

    def _address(self, expression: typed.Address) -> Place:
        """Addresses that differ by a constant share the rest of their arithmetic, also in a wgmma's descriptor."""
        build, place = self.build, self.place(expression.place)
        if not (expression.space == "shared" and isinstance(place, Run) and isinstance(place.first, Cell)):
            return native.address(self.places, expression, place)
        assert isinstance(build, SimplifyingBuilder)
        cell, size = place.first, types.size_of(place.first.type)
        varying, fixed = cell.index, 0
        match cell.index:
            case ir.Constant(value=fixed):
                varying = self.places.size(0)
            case ir.Operation(operation="add", operands=(varying, ir.Constant(value=fixed))):
                pass
            case _:
                varying = cell.index
        make = partial(native.address, self.places, expression, replace(cell, index=varying))
        address = build.once(("address", cell.memory, varying, size), make)
        # Outside a cluster, no bit of it names a cube. Every slice that is passed here starts at a whole piece.
        address.bounds, address.multiple = (0, _SHARED_ADDRESSES - 1 - fixed * size), 16
        return build.apply("add", address, fixed * size)


class _KeepingPrimitives(Lowering):
    def _primitive(self, primitive: typed.Primitive) -> Place:
        self.build.emit(Invoke(primitive, [self.value(operand) for operand in primitive.operands]))
        return NOTHING


class _Positions:
    def __init__(self, units: Units) -> None:
        self.units = units

    def __getitem__(self, name: str) -> ir.Value:
        units = self.units
        if name == "PLANE_DIM":
            return units.build.cast(positions.plane_dim(units.build, units.target), units.index_type)
        position = positions.lane(units.build, units.target, units.schedule.cube_dim) if "PLANE" in name else units.unit
        return units.build.cast(position, units.index_type)


@lru_cache(maxsize=2)
def _library_program(parse: Parser) -> Program:
    """Only the library's own types reach these calls, so every kernel can share it."""
    return Program(Source("<library>", ""), Path(), parse)


@lru_cache(maxsize=32)
def _memo(program: Program, target: Target, usize: types.Scalar, cube_dim: int) -> dict[Any, Any]:
    """What earlier kernels have checked."""
    return {}


class Library:
    """Its user holds `COMPILER_LOCK`."""

    def __init__(self, parse: Parser, units: Units, keeps_primitives: bool) -> None:
        self.units, program, usize = units, _library_program(parse), types.USIZE[units.index_type.bits]
        self.checker = TypeChecker(program, units.target, 1, usize, (units.schedule.cube_dim, 1, 1))
        self._memo = _memo(program, units.target, usize, units.schedule.cube_dim)
        # A copy, so that a check that is interrupted leaves no function half made.
        self.checker.memo = self._memo.copy()
        self.places = _Places(units, not keeps_primitives)
        own: Any = _Positions(units)
        device = Device(own, Report(units.build, 0), units.target, False, False, False)
        self.lowering = (_KeepingPrimitives if keeps_primitives else _Inlining)(self.places, device)
        self._checked: dict[object, tuple[list[typed.Variable], typed.Expression]] = {}

    def type(self, module: str, name: str, *arguments: types.Type | types.Known | int) -> types.Struct:
        known = [self._constant(each) if isinstance(each, int) else each for each in arguments]
        return views.library_type(self.checker, module, name, *known)

    def associated(self, owner: types.Type, name: str) -> types.Type:
        return paths.associated_type(self.checker, owner, tree.Segment(name, self.units.span))

    def local(self, type_: types.Type, name: str | None) -> Held:
        return Held(type_, self.places.allocate(type_, name))

    def listed(self, name: str, *items: ir.Value) -> Held:
        """An array that is only read."""
        type_ = types.Array(items[0].type, len(items))
        return Held(type_, self.places.array(type_, name, items))

    def slice(self, memory: ir.Memory, item: types.Type, first: ir.Value, mutable: bool = False) -> Held:
        """From an item on. Primitives never check its length."""
        start = Cell(item, memory, self.units.build.cast(first, self.units.index_type))
        return Held(types.Buffer(item), Run(start, self.places.size(self.units.index_type.highest))).borrowed(mutable)

    def _constant(self, value: Any) -> types.Known:
        usize = self.checker.usize
        type_ = types.Tuple((usize,) * len(value)) if isinstance(value, tuple) else usize
        return types.Known(types.BOOL if isinstance(value, bool) else type_, value)

    def _passed(self, argument: Any) -> Held | types.Known:
        if isinstance(argument, ir.Value):
            if argument.type is types.BOOL:
                return Held(types.BOOL, argument)
            return Held(self.checker.usize, self.units.build.cast(argument, self.units.index_type))
        return argument if isinstance(argument, Held | types.Known) else self._constant(argument)

    def call(self, owner: str | types.Type, name: str, *arguments: Any) -> Place:
        """A function of a module or of a type. An integer in the IR is a `usize`, and one of Python's a constant."""
        passed = [self._passed(each) for each in arguments]
        key = owner, name, *(each.type if isinstance(each, Held) else each for each in passed)
        if key not in self._checked:
            self._checked[key] = self._check(owner, name, passed)
            self._memo |= self.checker.memo
        variables, call = self._checked[key]
        given = (each.place for each in passed if isinstance(each, Held))
        self.lowering.variables.update(zip(variables, given, strict=True))
        return self.lowering.value(call)

    def _check(
        self, owner: str | types.Type, name: str, passed: list[Held | types.Known]
    ) -> tuple[list[typed.Variable], typed.Expression]:
        checker, span, scope = self.checker, self.units.span, Scope(self.checker.program.root)
        if isinstance(owner, str):
            callee: impls.Bound | None = impls.Bound(checker.program.library_item(owner, name), {})
        else:
            assert isinstance(owner, types.Struct)
            scope = Scope(checker.program.library(owner.declaration.qualified_name[5:].rpartition("::")[0]))
            callee = impls.find_member(checker, scope, owner, tree.Segment(name, span))
        assert callee
        given = [
            places.local(typed.Variable("argument", each.type, False, span))
            if isinstance(each, Held)
            else typed.Constant(each.type, span, each.value)
            for each in passed
        ]
        call = in_two_passes(checker, scope, lambda body: calls.call_function(body, callee, given, None, span))
        return [each.variable for each in given if isinstance(each, typed.Local)], call
