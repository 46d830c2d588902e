"""Lowers a function's body, inlining every call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from cubec.compiler import abi, limits, ops, typed, types
from cubec.compiler.errors import CompileError, LocatedError, Span, UnsupportedConstructError, blame_caller
from cubec.compiler.ir import nodes as ir
from cubec.compiler.lower import indexing, native, selection
from cubec.compiler.lower.places import NOTHING, Cell, Group, Place, Places, Pointer, Run, Strided, Tagged, give_name
from cubec.compiler.lower.positions import Positions
from cubec.compiler.lower.report import Report
from cubec.compiler.lower.wrapping import Watcher
from cubec.compiler.targets import Target

_FEATURES = {types.I64: "i64", types.U64: "i64", types.F64: "f64"}


class _Unreachable(Exception):
    """Control never gets past the expression in hand."""


@dataclass
class _Exit:
    label: ir.Label
    type: types.Type
    # The block that holds the scope, and the scope's own.
    outside: ir.Block
    inside: ir.Block
    result: Place | None = None


@dataclass
class Device:
    """What a body can use on the device, and not in a launch's expressions."""

    positions: Positions
    report: Report
    target: Target
    independent_units: bool
    debug: bool
    line_information: bool
    watcher: Watcher | None = None


class Lowering:
    def __init__(self, places: Places, device: Device | None) -> None:
        self.places, self.build, self._device = places, places.build, device
        self.variables: dict[typed.Variable, Place] = {}
        self.exits: dict[typed.Label, _Exit] = {}
        self.calls: list[typed.Call] = []
        self.shared: dict[Any, Place] = {}
        self.depth = 0
        self.visited = 0
        self._anonymous: dict[typed.Function, bool] = {}

    def device(self, span: Span) -> Device:
        if self._device is None:
            hint = "it runs on the host, over scalars, comptime values, lengths, shapes and strides"
            raise CompileError("a launch attribute or a default cannot use this", span, hint)
        return self._device

    def run(self, fill: Callable[[], object]) -> None:
        """Fills the rest of a block."""
        try:
            fill()
        except _Unreachable:
            self.build.ended = True

    def results(self, expression: typed.Expression) -> list[ir.Value]:
        """A scalar, or the scalars of a tuple, for the host."""
        try:
            value = self.value(expression)
        except _Unreachable:
            raise CompileError("this never gives a value", expression.span) from None
        return [self.places.scalar(item) for item in (value.items if isinstance(value, Group) else [value])]

    def bind(self, variable: typed.Variable, value: Place, stated: bool = False) -> None:
        if self.calls and self._is_anonymous(self.calls[-1].function):
            value = self.places.writable(value, variable.type, None) if variable.mutable else value
        elif variable.mutable:
            value = self.places.writable(value, variable.type, variable.name)
        else:
            # A temporary of the checker has the span of its whole expression, and its name means nothing to the user.
            is_named = variable.span.end - variable.span.start == len(variable.name)
            give_name(value, variable.type, variable.name, stated and is_named)
        self.variables[variable] = value

    def _is_anonymous(self, function: typed.Function) -> bool:
        """Library code with no loop, such as a view's, leaves none of its names or variables in the output."""
        if function not in self._anonymous:
            self._anonymous[function] = function.span.in_library and not any(
                isinstance(part, typed.For | typed.Loop) for part in typed.walk(function.body)
            )
        return self._anonymous[function]

    def scalar(self, expression: typed.Expression) -> ir.Value:
        return self.places.scalar(self.value(expression))

    def value(self, expression: typed.Expression) -> Place:
        self.places.span = expression.span
        self.visited += 1
        if max(self.build.size, self.visited // 2) > limits.LOWERED_OPERATIONS:
            message = f"with its calls inlined, this kernel has more than {limits.LOWERED_OPERATIONS:,} operations"
            raise CompileError(message, expression.span)
        # Each kind of expression has a method of its name, but for the places.
        rule = getattr(self, f"_{expression.snake_name}", None)
        result: Place | None = rule(expression) if rule else self.places.read(self.place(expression))
        return NOTHING if result is None else result

    def place(self, expression: typed.Expression, mutable: bool = False) -> Place:
        match expression:
            case typed.Local():
                return self.variables[expression.variable]
            case typed.Deref():
                pointer = self.value(expression.reference)
                assert isinstance(pointer, Pointer)
                return pointer.target
            case typed.Field() | typed.Payload():
                base: Place | None = self.place(expression.base, mutable)
                if isinstance(base, Tagged) and isinstance(expression, typed.Payload):
                    base = base.variants[expression.variant]
                if not isinstance(base, Group):
                    raise _Unreachable
                return base.items[expression.position]
            case typed.Index():
                return self._element(expression, self.place(expression.base, mutable))
            case typed.Slice():
                run = self.place(expression.base, mutable)
                assert isinstance(run, Run)
                start, end = [self.scalar(bound) if bound else None for bound in (expression.start, expression.end)]
                return indexing.window(self.places, run, start, end)
            case typed.Storage():
                tensor = self.place(expression.base)
                assert isinstance(tensor, Strided)
                return indexing.storage(tensor)
        value = self.value(expression)
        return self.places.writable(value, expression.type, None) if mutable else value

    def _element(self, expression: typed.Index, base: Place) -> Place:
        first = base.first if isinstance(base, Run | Strided) else None
        if (isinstance(first, Cell) and first.memory.space == "buffer") or getattr(base, "pitch", None):
            self.device(expression.span)
        debug = self._device is not None and self._device.debug
        indices = [self.scalar(index) for index in expression.indices]

        def watch(axis: int, index: ir.Value, limit: ir.Value, inside: ir.Value) -> None:
            if debug and self._device:
                texts = expression.base.span.text, f" of axis {axis}" if isinstance(base, Strided) else ""
                site = abi.Site("index", expression.span, texts, (index.type,))
                self._device.report.fault(site, inside, [self._device.positions["ABSOLUTE_POS"], index, limit])

        return indexing.element(self.places, base, expression.base.type, indices, expression.checked or debug, watch)

    def _constant(self, expression: typed.Constant) -> Place:
        if isinstance(expression.type, types.Scalar | types.Block):
            self._require_support(expression)
        return self.places.constant(expression.type, expression.value)

    def _require_support(self, expression: typed.Expression) -> None:
        if self._device:
            require_support(self._device.target, expression.type, expression.span)

    def _builtin(self, expression: typed.Builtin) -> Place:
        positions = self.device(expression.span).positions
        return positions.in_shape(expression.type) if expression.name == "POS" else positions[expression.name]

    def _apply(self, expression: typed.Apply) -> Place:
        name, span = expression.operation, expression.span
        operands = tuple([self.scalar(operand) for operand in expression.operands])
        self._watch(expression, operands)
        if name not in ops.FUNCTIONS or ops.FUNCTIONS[name].effect == "pure":
            self._require_support(expression)
            return self.build.operation(name, self.places.ir_type(expression.type), operands)
        self._require_cubes(f"`{name}`", span)
        type_ = expression.type if expression.type == types.UNIT else self.places.ir_type(expression.type)
        callers = tuple(call.span for call in reversed(self.calls))
        collective = self.build.emit(ir.Collective(type_, name, operands, span, callers))
        return NOTHING if type_ == types.UNIT else collective

    def _watch(self, expression: typed.Expression, operands: Sequence[Place]) -> None:
        if self._device and self._device.watcher:
            self._device.watcher.see(expression, operands)

    def _require_cubes(self, what: str, span: Span) -> None:
        if self.device(span).independent_units:
            hint = "launch it with `cubes = c, cube_dim = d`"
            raise CompileError(f"{what} needs whole cubes, and this kernel's units are independent", span, hint)

    def _aggregate(self, expression: typed.Aggregate) -> Place:
        items = tuple([self.value(item) for item in expression.items])
        if isinstance(expression.type, types.Line):
            return self.build.line([self.places.scalar(item) for item in items])
        if not isinstance(expression.type, types.Array):
            return Group(items)
        constants = [item.value for item in items if isinstance(item, ir.Constant)]
        if len(constants) == len(items):
            return self.places.constant(expression.type, tuple(constants))
        self.places.span = expression.span
        return self.places.array(expression.type, None, items)

    def _repeat(self, expression: typed.Repeat) -> Place:
        item = self.value(expression.item)
        self.places.span = expression.span
        array = self.places.array(expression.type, None)
        self.places.fill(array, lambda _: item)
        return array

    def _make_variant(self, expression: typed.MakeVariant) -> Place:
        assert isinstance(expression.type, types.Enum)
        payload = Group(tuple([self.value(item) for item in expression.items]))
        return self.places.variant(expression.type, expression.variant, payload)

    def _is_variant(self, expression: typed.IsVariant) -> Place:
        enum = self.place(expression.base)
        assert isinstance(enum, Tagged)
        return selection.is_variant(self.build, self.places.scalar(enum.tag), expression.variant)

    def _extent(self, expression: typed.Extent) -> Place:
        base = self.place(expression.base)
        return indexing.extent(self.places, base, expression, self.scalar(expression.axis) if expression.axis else None)

    def _borrow(self, expression: typed.Borrow) -> Place:
        assert isinstance(expression.type, types.Reference)
        return Pointer(self.place(expression.place, expression.type.mutable))

    def _atomic_access(self, expression: typed.AtomicAccess) -> Place:
        cell = self.place(expression.place)
        assert isinstance(cell, Cell)
        operands = [self.scalar(operand) for operand in expression.operands]
        old = self.build.atomic(expression.operation, cell.type, cell.memory, cell.index, cell.guard, *operands)
        return NOTHING if expression.operation == "store" else old

    def _let(self, expression: typed.Let) -> None:
        self.bind(expression.variable, self.value(expression.value), stated=True)

    def _shared(self, expression: typed.Shared) -> None:
        variable = expression.variable
        self._require_cubes("shared memory", expression.span)
        require_support(self.device(variable.span).target, variable.type, variable.span)
        key = expression.span, variable.type, *(call.span for call in self.calls)
        if key not in self.shared:
            self.shared[key] = self.places.allocate(variable.type, variable.name, "shared")
        self.variables[variable] = self.shared[key]

    def _assign(self, expression: typed.Assign) -> None:
        place, value = self.place(expression.place), self.value(expression.value)
        if expression.operation:
            old = self.places.scalar(place)
            self._watch(expression, (old, value))
            value = self.build.operation(expression.operation, old.type, (old, self.places.scalar(value)))
        self.places.write(place, value)

    def _call(self, call: typed.Call) -> Place:
        function = call.function
        if any(outer.function is function for outer in self.calls):
            hint = "use a loop, or call it in a `const`, or recurse on a `comptime` parameter"
            raise CompileError(f"`{function.name}` calls itself at run time", call.span, hint)
        if len(self.calls) >= limits.CALL_DEPTH:
            raise CompileError(f"calls nest more than {limits.CALL_DEPTH} deep", call.span)
        arguments = [self.value(argument) for argument in call.arguments]
        self._watch(call, arguments)
        outer_math = self.build.fast_math
        self.build.fast_math |= function.fast_math
        self.calls.append(call)
        try:
            for parameter, argument in zip(function.parameters, arguments, strict=True):
                self.bind(parameter, argument)
            return self.value(function.body)
        except LocatedError as error:
            if function.span.in_library:
                blame_caller(error, call.span)
            else:
                error.notes.append((f"needed by this call of `{function.name}`", call.span))
            raise
        finally:
            self.calls.pop()
            self.build.fast_math = outer_math

    def _primitive(self, primitive: typed.Primitive) -> Place:
        self._require_cubes(f"`{primitive.name}`", primitive.span)
        return self._call(typed.Call(primitive.type, primitive.span, primitive.function, primitive.operands))

    def _native(self, expression: typed.Native) -> None:
        self.device(expression.span)
        native.emit(self.places, expression, [self.value(operand) for operand in expression.operands])

    def _address(self, expression: typed.Address) -> Place:
        self.device(expression.span)
        return native.address(self.places, expression, self.place(expression.place))

    def _print(self, expression: typed.Print) -> None:
        values = [self.scalar(value) for value in expression.values]
        site = abi.Site("print", expression.span, expression.texts, tuple(value.type for value in values))
        self.device(expression.span).report.print(site, values)

    def _assert(self, expression: typed.Assert) -> None:
        if self._device and self._device.debug:
            site, holds = abi.Site("assert", expression.span, (expression.message,)), self.scalar(expression.condition)
            self._device.report.fault(site, holds, [self._device.positions["ABSOLUTE_POS"]])

    def _sequence(self, block: typed.Block) -> Place:
        for part in (*block.statements, *filter(None, [block.result])):
            if self._device and self._device.line_information:
                self.build.emit(ir.SourceLine(part.span))
            result = self.value(part)
        return result if block.result else NOTHING

    def _block(self, block: typed.Block) -> Place:
        name, outside = block.label, self.build.block
        if name is None:
            return self._sequence(block)

        def fill(label: ir.Label) -> None:
            self.exits[name] = _Exit(label, block.type, outside, self.build.block)
            self.run(lambda: self._depart(self.exits[name], self._sequence(block)))

        self.build.scope(block.span, fill)
        exit_ = self.exits.pop(name)
        if exit_.result is None:
            raise _Unreachable
        return self.places.read(exit_.result) if exit_.label.uses else exit_.result

    def _depart(self, exit_: _Exit, value: Place) -> None:
        if exit_.result is None and self.build.block is exit_.inside:
            # The only way out, so the value needs no variable.
            exit_.result = value
        else:
            if exit_.result is None:
                with self.build.inside(exit_.outside):
                    exit_.result = self.places.allocate(exit_.type, None)
            self.places.write(exit_.result, value)
        self.build.leave(exit_.label)

    def _leave(self, expression: typed.Leave) -> None:
        value = self.value(expression.value) if expression.value else NOTHING
        self._depart(self.exits[expression.label], value)
        raise _Unreachable

    def _nested(self, span: Span, fill: Callable[[], object]) -> None:
        """Fills one branch or one round."""
        self.depth += 1
        if self.depth > limits.BRANCH_DEPTH:
            raise CompileError(f"branches and loops nest more than {limits.BRANCH_DEPTH} deep", span)
        self.run(fill)
        self.depth -= 1

    def _if(self, expression: typed.If) -> Place:
        build, condition = self.build, self.scalar(expression.condition)
        branches = expression.then, expression.otherwise
        if isinstance(condition, ir.Constant):
            taken = branches[not condition.value]
            return self.value(taken) if taken else NOTHING
        statement = ir.If(condition, [], [], expression.condition.span)
        values: dict[int, Place] = {}
        for at, branch in enumerate(branches):
            with build.inside(statement.blocks[at]):
                self._nested(expression.span, lambda: values.update({at: self.value(branch) if branch else NOTHING}))  # noqa: B023
        if selected := selection.selected(build, statement, values):
            return selected
        result = self.places.allocate(expression.type, None) if values else NOTHING
        for at, value in values.items():
            with build.inside(statement.blocks[at]):
                self.places.write(result, value)
        build.emit(statement)
        if not values:
            raise _Unreachable
        return self.places.read(result)

    def _loop(self, expression: typed.Loop) -> None:
        self.build.loop(expression.span, lambda: self._nested(expression.span, lambda: self.value(expression.body)))
        raise _Unreachable

    def _for(self, loop: typed.For) -> None:
        build, span = self.build, loop.span
        start, end, step = self.scalar(loop.start), self.scalar(loop.end), self.scalar(loop.step)
        scalar = types.scalar_of(start.type)

        def round_(counter: ir.Value) -> None:
            counter.name = loop.variable.name
            self.variables[loop.variable] = counter
            self._nested(span, lambda: self.value(loop.body))

        def through_the_end(label: ir.Label) -> None:
            # One past the end may not exist in the counter's type.
            counter = build.declare(loop.variable.name, start)

            def repeat() -> None:
                round_(current := build.read(counter))
                if not build.ended:
                    unsigned = types.UNSIGNED[scalar.bits]
                    left, stride = build.cast(build.apply("sub", end, current), unsigned), build.cast(step, unsigned)
                    build.branch(build.apply("lt", left, stride), span, lambda: build.leave(label))
                    build.write(counter, build.apply("add", current, step))

            build.loop(span, repeat)

        runs = build.apply("gt", step, 0)
        if loop.inclusive and not (isinstance(end, ir.Constant) and end.value < scalar.highest):
            runs = build.apply("and", runs, build.apply("le", start, end))
            build.branch(runs, span, lambda: build.scope(span, through_the_end))
        else:
            stop = build.apply("add", end, 1) if loop.inclusive else end
            build.branch(runs, span, lambda: build.count(start, stop, step, span, round_))
        if build.ended:
            raise _Unreachable


def require_support(target: Target, type_: types.Type, span: Span) -> None:
    for part in type_.walk():
        if isinstance(part, types.Scalar) and part in _FEATURES and _FEATURES[part] not in target.features:
            raise UnsupportedConstructError(f"this {target.name} target has no `{part}`", span)
        if isinstance(part, types.Atomic) and types.size_of(part) == 8 and "atomic64" not in target.features:
            raise UnsupportedConstructError(f"this {target.name} target has no `{part}`", span)
