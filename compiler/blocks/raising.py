"""Turns a unit's IR back into a typed kernel, so that the interpreter can check its barriers and instructions."""

from __future__ import annotations

from dataclasses import replace

from cubec.compiler import typed, types
from cubec.compiler.blocks.library import Invoke
from cubec.compiler.errors import Span
from cubec.compiler.ir import nodes as ir
from cubec.compiler.lower.places import Cell, Group, Place, Pointer, Run, Strided
from cubec.compiler.types import UNIT, Type

_BUILTINS = {"unit": "UNIT_POS", "lane": "UNIT_POS_PLANE", "cubes_x": "CUBE_COUNT_X", "cubes_y": "CUBE_COUNT_Y"}
_BUILTINS |= {f"cube_{axis}": f"CUBE_POS_{axis.upper()}" for axis in "xyz"}


def as_unit_kernel(kernel: typed.Kernel, body: ir.Block) -> typed.Kernel:
    raiser = _Raiser(kernel.function.span, body)
    statements = raiser.block(body)
    function = typed.Function(kernel.function.name, raiser.span, tuple(raiser.parameters.values()), UNIT, False)
    function.body = typed.Block(UNIT, raiser.span, (*raiser.shared, statements))
    sources = tuple([(kind, number) for kind, number, _ in raiser.parameters])
    return replace(kernel, function=function, mode="cubes", block=(), sources=sources)


class _Raiser:
    def __init__(self, span: Span, body: ir.Block) -> None:
        self.span = span
        self.names: dict[object, typed.Variable] = {}
        self.labels: dict[ir.Label, typed.Label] = {}
        self.parameters: dict[tuple[typed.Source, int, Type], typed.Variable] = {}
        self.shared: list[typed.Expression] = []
        self.barriers = {
            place.target.items[0].memory
            for each in ir.walk(body) if isinstance(each, Invoke)
            for place in each.arguments if isinstance(place, Pointer) and isinstance(place.target, Group)
            if isinstance(place.target.items[0], Cell)
        }  # fmt: skip

    def _local(self, variable: typed.Variable) -> typed.Expression:
        return typed.Local(variable.type, self.span, variable)

    def _let(self, key: object, value: typed.Expression, mutable: bool = False) -> typed.Expression:
        self.names[key] = typed.Variable(getattr(key, "name", None) or "value", value.type, mutable, self.span)
        return typed.Let(UNIT, self.span, self.names[key], value)

    def _zero(self, type_: Type) -> typed.Expression:
        return typed.Constant(type_, self.span, types.zero_of(type_))

    def _passed(self, kind: typed.Source, number: int, type_: Type, name: str) -> typed.Expression:
        return self._local(
            self.parameters.setdefault((kind, number, type_), typed.Variable(name, type_, False, self.span))
        )

    def value(self, value: ir.Value) -> typed.Expression:
        if isinstance(value, ir.Constant):
            return typed.Constant(value.type, self.span, value.value)
        if isinstance(value, ir.Input):
            return self._passed("input", value.source, value.type, value.name or "input")
        return self._local(self.names[value])

    def array(self, memory: ir.Memory, item: Type) -> typed.Expression:
        """A buffer is seen in items of the access's type, and any other memory in its own."""
        if memory.space == "buffer":
            reference = types.Reference(types.Buffer(item), True)
            return typed.Deref(
                reference.target, self.span, self._passed("binding", memory.binding, reference, memory.name)
            )
        type_ = types.Array(
            types.Tuple((memory.element,)) if memory in self.barriers else memory.element, memory.length
        )
        if memory.space == "constant":
            lanes = types.lanes_of(memory.element)
            lines = [tuple(memory.data[at : at + lanes]) for at in range(0, len(memory.data), lanes)]
            return typed.Constant(
                type_, self.span, tuple(lines if isinstance(memory.element, types.Line) else memory.data)
            )
        if memory not in self.names:
            # The interpreter tells shared variables apart by their spans.
            span = self.span._replace(start=self.span.start + len(self.shared))
            self.names[memory] = typed.Variable(memory.name, type_, True, span)
            self.shared.append(typed.Shared(UNIT, span, self.names[memory]))
        return self._local(self.names[memory])

    def _scaled(self, index: ir.Value, factor: int, plus: int = 0) -> typed.Expression:
        result = self.value(index)
        for name, number, neutral in ("mul", factor, 1), ("add", plus, 0):
            if number != neutral:
                result = typed.Apply(
                    index.type, self.span, name, (result, typed.Constant(index.type, self.span, number))
                )
        return result

    def cells(self, access: ir.Access) -> list[typed.Expression]:
        array = self.array(access.memory, access.type)
        item = array.type.parts[0]
        count = types.lanes_of(access.type) // types.lanes_of(item)
        if not count:
            lanes = typed.Constant(access.index.type, self.span, types.lanes_of(item))
            line, lane = (
                typed.Apply(access.index.type, self.span, name, (self.value(access.index), lanes))
                for name in ("div", "rem")
            )
            return [typed.Index(access.type, self.span, typed.Index(item, self.span, array, (line,), False), (lane,))]
        return [
            typed.Index(item, self.span, array, (self._scaled(access.index, count, at),), False) for at in range(count)
        ]

    def _guarded(self, access: ir.Access, action: typed.Expression) -> typed.Expression:
        if access.guard is ir.TRUE:
            return action
        return typed.If(
            action.type,
            self.span,
            self.value(access.guard),
            action,
            None if action.type == UNIT else self._zero(action.type),
        )

    def _lane(self, line: typed.Expression, index: typed.Expression) -> typed.Expression:
        return typed.Index(line.type.parts[0], self.span, line, (index,))

    def block(self, block: ir.Block, label: typed.Label | None = None) -> typed.Expression:
        return typed.Block(UNIT, self.span, tuple([new for each in block for new in self.statement(each)]), None, label)

    def statement(self, old: ir.Statement) -> list[typed.Expression]:
        span = self.span
        match old:
            case ir.Operation(operation="with_lane"):
                let = self._let(old, self.value(old.operands[0]), True)
                return [
                    let,
                    typed.Assign(
                        UNIT,
                        span,
                        self._lane(self.value(old), self.value(old.operands[1])),
                        self.value(old.operands[2]),
                    ),
                ]
            case ir.Value():
                return [self._let(old, self.expression(old))]
            case ir.Declare():
                return [self._let(old.variable, self.value(old.value), True)]
            case ir.Write():
                return [typed.Assign(UNIT, span, self._local(self.names[old.variable]), self.value(old.value))]
            case ir.DeclareArray(memory):
                return [self._let(memory, self._zero(types.Array(memory.element, memory.length)), True)]
            case ir.Store():
                cells, value = self.cells(old), self.value(old.value)
                lanes = (
                    [self._lane(value, typed.Constant(types.U32, span, at)) for at in range(len(cells))]
                    if cells[0].type != old.type
                    else [value]
                )
                stores = tuple([typed.Assign(UNIT, span, *pair) for pair in zip(cells, lanes, strict=True)])
                return [self._guarded(old, typed.Block(UNIT, span, stores))]
            case ir.If():
                return [typed.If(UNIT, old.span, self.value(old.condition), *map(self.block, old.blocks))]
            case ir.Loop():
                return [typed.Loop(UNIT, old.span, self.block(old.body))]
            case ir.For():
                counter = self.names[old.counter] = typed.Variable("counter", old.counter.type, False, span)
                start, end, step = map(self.value, old.inputs)
                return [typed.For(UNIT, old.span, counter, start, end, step, False, self.block(old.body))]
            case ir.Scope():
                return [self.block(old.body, self.labels.setdefault(old.label, typed.Label("scope")))]
            case ir.Leave():
                return [typed.Leave(types.NEVER, span, self.labels[old.label])]
            case Invoke():
                after: list[typed.Expression] = []
                before: list[typed.Expression] = []
                operands = [
                    self.argument(place, each.type, before, after)
                    for place, each in zip(old.arguments, old.call.operands, strict=True)
                ]
                return [*before, replace(old.call, operands=tuple(operands), span=span), *after]
        return []

    def expression(self, old: ir.Value) -> typed.Expression:
        span = self.span
        match old:
            case ir.Position():
                return typed.Builtin(old.type, span, _BUILTINS[old.which])
            case ir.Read():
                return self._local(self.names[old.variable])
            case ir.Load():
                cells = self.cells(old)
                return self._guarded(
                    old, cells[0] if cells[0].type == old.type else typed.Aggregate(old.type, span, tuple(cells))
                )
            case ir.Atomic():
                type_ = UNIT if old.operation == "store" else old.type
                cell = replace(self.cells(old)[0], type=types.Atomic(old.type))
                return self._guarded(
                    old, typed.AtomicAccess(type_, span, old.operation, cell, tuple(map(self.value, old.operands)))
                )
        assert isinstance(old, ir.Operation | ir.Collective), old
        operands = tuple(map(self.value, old.operands))
        if old.operation == "line":
            return typed.Aggregate(old.type, span, operands)
        return (
            self._lane(*operands) if old.operation == "lane" else typed.Apply(old.type, span, old.operation, operands)
        )

    def argument(
        self, place: Place, type_: Type, before: list[typed.Expression], after: list[typed.Expression]
    ) -> typed.Expression:
        """Of a primitive. A part of a local array is copied `before` and `after`."""
        span = self.span
        if isinstance(place, ir.Value):
            return self.value(place)
        if isinstance(place, Pointer):
            if isinstance(place.target, Strided):
                return self._passed("tensor", place.target.number, type_, place.target.name)
            return typed.Borrow(type_, span, self.argument(place.target, type_.parts[0], before, after))
        cell = place.items[0] if isinstance(place, Group) else place.first if isinstance(place, Run) else place
        assert isinstance(cell, Cell)
        array = self.array(cell.memory, cell.type)
        item = array.type.parts[0]
        if isinstance(place, Group):
            return typed.Index(item, span, array, (self.value(cell.index),), False)
        if isinstance(type_, types.Buffer):
            return typed.Slice(
                types.Buffer(item),
                span,
                array,
                self._scaled(cell.index, types.lanes_of(cell.type) // types.lanes_of(item)),
            )
        assert isinstance(type_, types.Array)
        if type_ == array.type:
            return array
        items = [typed.Index(item, span, array, (self._scaled(cell.index, 1, at),)) for at in range(type_.length)]
        before.append(self._let(key := object(), typed.Aggregate(type_, span, tuple(items)), True))
        copy = self._local(self.names[key])
        after += [
            typed.Assign(UNIT, span, each, self._lane(copy, typed.Constant(types.U32, span, at)))
            for at, each in enumerate(items)
        ]
        return copy
