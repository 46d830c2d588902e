"""Lowers the expressions of a block kernel, whose blocks stay whole values until `compiler/blocks` runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cubec.compiler import typed, types
from cubec.compiler.errors import CompileError, Span
from cubec.compiler.ir import blocks
from cubec.compiler.ir import nodes as ir
from cubec.compiler.lower import indexing
from cubec.compiler.lower.body import Device, Lowering
from cubec.compiler.lower.places import NOTHING, Cell, Group, Lane, Place, Places, Run, Strided
from cubec.compiler.specialisation import Alignment


class BlockLowering(Lowering):
    def __init__(self, places: Places, device: Device, block: tuple[int, ...]) -> None:
        super().__init__(places, device)
        self.sizes = block

    def _builtin(self, expression: typed.Builtin) -> Place:
        build, type_ = self.build, expression.type
        parts = type_.items if isinstance(type_, types.Tuple) else (type_,)
        axes = []
        for axis, part in enumerate(parts):
            first = build.apply("mul", build.emit(blocks.BlockNumber(self.places.index_type, axis)), self.sizes[axis])
            axes.append(build.cast(first, types.scalar_of(self.places.ir_type(part))))
        return Group(tuple(axes)) if isinstance(type_, types.Tuple) else axes[0]

    def _emit(self, kind: Callable[..., ir.Value], expression: typed.Expression, *fields: Any) -> ir.Value:
        self._require_support(expression)
        type_ = expression.type if expression.type == types.UNIT else self.places.ir_type(expression.type)
        return self.build.emit(kind(type_, self._user_span(expression.span), *fields))

    def _user_span(self, span: Span) -> Span:
        return next((each for each in (span, *(call.span for call in self.calls[::-1])) if not each.in_library), span)

    def _iota(self, expression: typed.Iota) -> Place:
        return self._emit(blocks.Iota, expression)

    def _transpose(self, expression: typed.Transpose) -> Place:
        return self._emit(blocks.Transpose, expression, self.scalar(expression.operand))

    def _product(self, expression: typed.Product) -> Place:
        operands = self.scalar(expression.left), self.scalar(expression.right)
        return self._emit(blocks.Product, expression, operands, expression.tf32, self.build.fast_math)

    def _reduce(self, expression: typed.Reduce) -> Place:
        return self._emit(
            blocks.Reduce, expression, expression.operation, self.scalar(expression.operand), expression.axis
        )

    def _scan(self, expression: typed.Scan) -> Place:
        return self._emit(blocks.Scan, expression, self.scalar(expression.operand), expression.axis)

    def _gather(self, expression: typed.Gather) -> Place:
        base, indices = self.place(expression.base), tuple([self.scalar(each) for each in expression.indices])
        fill = self.scalar(expression.fill)
        if access := self._access(base):
            return self._emit(blocks.Gather, expression, *access[:5], indices, access[5], fill)
        return self._region(expression, indices, lambda at: self._item(base, at[0], fill))

    def _item(self, array: Place, index: ir.Value, fill: ir.Value) -> ir.Value:
        """Of an array that every unit has a copy of."""
        build = self.build
        assert isinstance(array, Run) and isinstance(array.first, Cell)
        lanes = types.lanes_of(array.first.type)
        inside = build.apply("lt", *indexing.comparable(build, index, build.apply("mul", array.length, lanes)))
        at = build.cast(index, self.places.index_type)
        item = self.places.shifted(array.first, build.apply("div", at, lanes), inside)
        if isinstance(array.first.type, types.Line):
            item = Lane(item, build.apply("rem", at, lanes), ir.TRUE)
        return build.select(inside, self.places.scalar(item), fill)

    def _scatter(self, expression: typed.Scatter) -> None:
        base, indices = self.place(expression.base), tuple([self.scalar(each) for each in expression.indices])
        value = self.scalar(expression.value)
        if not (access := self._access(base)):
            hint = "keep the values in a block, or write them to a kernel's argument"
            raise CompileError("a block cannot be written to a local array", expression.span, hint)
        self._emit(blocks.Scatter, expression, *access[:5], indices, access[5], value, expression.adds)

    def _access(self, base: Place) -> tuple[Any, ...] | None:
        """The memory, and the fields after it, but for the indices, of a `BlockAccess`. None if it is no buffer."""
        assert isinstance(base, Run | Strided)
        if not isinstance(base.first, Cell):
            hint = "make the array's dtype with `align=True`"
            raise CompileError("a block cannot be moved through a field that is not aligned", self.places.span, hint)
        if base.first.memory.space != "buffer":
            return None
        lanes = types.lanes_of(base.first.type)

        def in_elements(*values: ir.Value) -> tuple[ir.Value, ...]:
            return tuple([self.build.apply("mul", each, lanes) for each in values])

        length = base.length if isinstance(base, Run) else base.storage_length
        if isinstance(base, Strided) and base.form.reversed:
            length = self.places.size(0)
        start = base.first.memory, *in_elements(base.first.index, self.build.apply("add", base.first.index, length))
        if isinstance(base, Run):
            return *start, in_elements(base.length), (self.places.size(1),), None
        shape = *base.shape[:-1], *in_elements(*base.shape[-1:])
        strides = *in_elements(*base.strides[:-1]), *base.strides[-1:]
        is_described = base.form.alignment >= Alignment.ROWS
        return *start, shape, strides, blocks.Described(base.name, base.number, base.form) if is_described else None

    def _each(self, expression: typed.Each) -> Place:
        def body(elements: Sequence[ir.Value]) -> Place:
            for parameter, element in zip(expression.parameters, elements, strict=True):
                self.bind(parameter, element)
            return self.value(expression.body)

        each = self._region(expression, tuple([self.scalar(operand) for operand in expression.operands]), body)
        return NOTHING if expression.type == types.UNIT else each

    def _region(
        self, expression: typed.Expression, operands: tuple[ir.Value, ...], fill: Callable[[Sequence[ir.Value]], Place]
    ) -> ir.Value:
        build, body = self.build, ir.Block()
        parameters = tuple([ir.Counter(blocks.element_of(each)) for each in operands])
        results: list[Place] = []
        with build.inside(body):
            self._nested(expression.span, lambda: results.append(fill(parameters)))
        if isinstance(expression.type, types.Block) and not results:
            raise CompileError("this never gives a value", expression.span)
        inner = list(ir.walk(body))
        own = {_changed_by(each) for each in inner if isinstance(each, ir.Declare | ir.DeclareArray)}
        if any(_changed_by(each) not in (None, *own) for each in inner):
            hint = "keep the values in a block, or write them to a kernel's argument"
            raise CompileError("a block cannot be written to a variable or a local array", expression.span, hint)
        given = tuple([each for each in results if isinstance(each, ir.Value)])
        return self._emit(blocks.Each, expression, operands, parameters, body, given)


def _changed_by(statement: ir.Statement) -> ir.Variable | ir.Memory | None:
    if isinstance(statement, ir.Declare | ir.Write):
        return statement.variable
    is_local = isinstance(statement, ir.Store | ir.DeclareArray) and statement.memory.space == "local"
    return statement.memory if is_local and isinstance(statement, ir.Store | ir.DeclareArray) else None
