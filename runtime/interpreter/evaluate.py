"""Walks the typed AST for one strand. Every rule is a generator, so that the strand can stop wherever it must wait."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import GeneratorType
from typing import Any

import numpy as np

from cubec.compiler import typed, types
from cubec.runtime.devices import report
from cubec.runtime.interpreter import (  # noqa: F401
    amd,
    arithmetic,
    atomics,
    blocks,
    collectives,
    faults,
    indexing,
    nvidia,
    places,
    values,
)
from cubec.runtime.interpreter.batch import Steps
from cubec.runtime.interpreter.primitives import FORMS, name_of
from cubec.runtime.interpreter.strand import Strand
from cubec.runtime.interpreter.values import Array, Value

# A loop is checked for spinning once in this many rounds.
_WATCHED_ROUND = 16


class _AllLeft(Exception):
    """Every active unit has left for the end of some block."""


@dataclass
class _Arrivals:
    """The units that have come to the end of a block, a branch or a loop, by any path, and their values."""

    mask: Array | None = None
    value: Value = ()

    def add(self, mask: Array, value: Value) -> None:
        self.value = value if self.mask is None else values.choose(mask, value, self.value)
        self.mask = mask if self.mask is None else mask | self.mask

    def go_on(self, strand: Strand, entered: Array) -> Value:
        if self.mask is None:
            raise _AllLeft
        is_whole = self.mask is entered or np.count_nonzero(self.mask) == np.count_nonzero(entered)
        strand.mask = entered if is_whole else self.mask
        return self.value


class Evaluator:
    def __init__(self, strand: Strand, constants: dict[typed.Expression, Value]) -> None:
        self.strand, self.constants = strand, constants
        # Nothing recurses at run time, so each variable and label has one meaning at a time.
        self.fixed: dict[typed.Variable, Value] = {}
        self.variables: dict[typed.Variable, places.Place] = {}
        self.exits: dict[typed.Label, _Arrivals] = {}
        self.watcher = faults.Watcher(strand.batch.grid.kernel)

    def run(self, function: typed.Function, arguments: Sequence[Value]) -> Steps:
        for parameter, argument in zip(function.parameters, arguments, strict=True):
            self._bind(parameter, argument)
        return self.value(function.body)

    def value(self, expression: typed.Expression) -> Steps:
        return _RULES[type(expression)](self, expression)

    def _all(self, expressions: Sequence[typed.Expression | None]) -> Steps:
        results = []
        for each in expressions:
            known = self._known(each) if each else None
            results.append(known if known is not None or each is None else (yield from self.value(each)))
        return results

    def _known(self, expression: typed.Expression) -> Value | None:
        """An immutable variable, a constant or a field of one. Most operands are such, and need no generator."""
        if type(expression) is typed.Local:
            return self.fixed.get(expression.variable)
        if type(expression) is typed.Field:
            base = self._known(expression.base)
            return None if base is None else base[expression.position]
        return self.constants.get(expression)

    def _bind(self, variable: typed.Variable, value: Value) -> None:
        if variable.mutable:
            self.variables[variable] = places.holding(self.strand, value)
        else:
            self.fixed[variable] = value

    def place(self, expression: typed.Expression) -> Steps:
        if type(expression) is typed.Local and expression.variable in self.variables:
            return self.variables[expression.variable]
        if (known := self._known(expression)) is not None:
            return places.holding(self.strand, known)
        match expression:
            case typed.Deref():
                return self._known(expression.reference) or (yield from self.value(expression.reference))
            case typed.Field():
                return (yield from self.place(expression.base)).part(expression.position)
            case typed.Index():
                base = yield from self.place(expression.base)
                return indexing.element(self.strand, expression, base, (yield from self._all(expression.indices)))
            case typed.Payload():
                return (yield from self.place(expression.base)).part(1 + expression.variant).part(expression.position)
            case typed.Slice():
                base = yield from self.place(expression.base)
                return indexing.window(expression, base, *(yield from self._all([expression.start, expression.end])))
            case typed.Storage():
                return (yield from self.place(expression.base))._replace(shape=(), strides=())
        return places.holding(self.strand, (yield from self.value(expression)))

    def _read(self, expression: typed.Expression) -> Steps:
        assert isinstance(expression, _PLACES), expression
        if (known := self._known(expression)) is not None:
            return known
        place = yield from self.place(expression)
        return places.read(self._at(expression), place)

    def _at(self, expression: typed.Expression) -> Strand:
        """The strand, with its reports pointing to this expression."""
        self.strand.current = expression
        return self.strand

    def _constant(self, expression: typed.Constant) -> Steps:
        yield from ()
        if expression not in self.constants:
            self.constants[expression] = values.constant(expression.type, expression.value)
        return self.constants[expression]

    def _builtin(self, expression: typed.Builtin) -> Steps:
        yield from ()
        type_ = expression.type
        if expression.name != "POS":
            return self.strand.position(expression.name).astype(values.dtype_of(types.scalar_of(type_)))
        parts = type_.items if isinstance(type_, types.Tuple) else [type_]
        axes = self.strand.batch.grid.position_in_shape(self.strand.position("ABSOLUTE_POS") * self.strand.mask)
        position = [axis.astype(values.dtype_of(types.scalar_of(part))) for axis, part in zip(axes, parts, strict=True)]
        return tuple(position) if isinstance(type_, types.Tuple) else position[0]

    def _apply(self, expression: typed.Apply) -> Steps:
        operands = yield from self._all(expression.operands)
        self.watcher.see(self.strand, expression, operands)
        if expression.operation in FORMS:
            return (yield from self._perform(expression, operands))
        return arithmetic.apply(expression.operation, expression.type, expression.operands[0].type, operands)

    def _primitive(self, call: typed.Primitive) -> Steps:
        by_place, operands, calls = FORMS[call.name].by_place, [], self.strand.calls
        for position, operand in enumerate(call.operands):
            operands.append((yield from self.place(operand) if position in by_place else self.value(operand)))
        # Reports leave out the wrappers in the primitive's own file.
        while call.span.source is call.function.span.source and self.strand.calls:
            call, self.strand.calls = replace(call, span=self.strand.calls[-1]), self.strand.calls[:-1]
        result = yield from self._perform(call, operands)
        self.strand.calls = calls
        return result

    def _perform(self, expression: typed.Expression, operands: list[Value]) -> Steps:
        form, strand = FORMS[name_of(expression)], self._at(expression)
        if form.whole_planes:
            strand.require_whole_planes()
        strand.batch.changes += form.apart
        result = form.function(strand, *operands)
        if isinstance(result, GeneratorType):
            result = yield from result
        return () if result is None else result

    def _aggregate(self, expression: typed.Aggregate) -> Steps:
        items = yield from self._all(expression.items)
        is_tuple = not isinstance(expression.type, types.Line | types.Array)
        return tuple(items) if is_tuple else values.stack(expression.type, items)

    def _repeat(self, expression: typed.Repeat) -> Steps:
        assert isinstance(expression.type, types.Array)
        return values.repeat((yield from self.value(expression.item)), expression.type.length)

    def _make_variant(self, expression: typed.MakeVariant) -> Steps:
        assert isinstance(expression.type, types.Enum)
        return values.variant(expression.type, expression.variant, tuple((yield from self._all(expression.items))))

    def _is_variant(self, expression: typed.IsVariant) -> Steps:
        enum = yield from self.place(expression.base)
        return places.read(self._at(expression), enum.part(0)) == expression.variant

    def _extent(self, expression: typed.Extent) -> Steps:
        base = yield from self.place(expression.base)
        return indexing.extent(expression, base, *(yield from self._all([expression.axis])))

    def _borrow(self, expression: typed.Borrow) -> Steps:
        return self.place(expression.place)

    def _atomic_access(self, expression: typed.AtomicAccess) -> Steps:
        place = yield from self.place(expression.place)
        operands = yield from self._all(expression.operands)
        scalar = types.scalar_of(expression.place.type)
        return atomics.access(self._at(expression), expression.operation, scalar, place, operands)

    def _iota(self, expression: typed.Iota) -> Steps:
        yield from ()
        return blocks.iota(expression)

    def _transpose(self, expression: typed.Transpose) -> Steps:
        return (yield from self.value(expression.operand)).swapaxes(0, 1)

    def _product(self, expression: typed.Product) -> Steps:
        return blocks.product(expression, *(yield from self._all([expression.left, expression.right])))

    def _reduce(self, expression: typed.Reduce) -> Steps:
        return blocks.reduce(expression, (yield from self.value(expression.operand)))

    def _scan(self, expression: typed.Scan) -> Steps:
        return blocks.scan(expression, (yield from self.value(expression.operand)))

    def _gather(self, expression: typed.Gather) -> Steps:
        base = yield from self.place(expression.base)
        *indices, fill = yield from self._all([*expression.indices, expression.fill])
        return blocks.gather(self._at(expression), expression, base, indices, fill)

    def _scatter(self, expression: typed.Scatter) -> Steps:
        base = yield from self.place(expression.base)
        *indices, value = yield from self._all([*expression.indices, expression.value])
        blocks.scatter(self._at(expression), expression, base, indices, value)
        return ()

    def _each(self, expression: typed.Each) -> Steps:
        operands, whole = (yield from self._all(expression.operands)), self.strand
        self.strand = elements = blocks.Elements(whole, operands)
        self.fixed.update(zip(expression.parameters, map(elements.flat, operands), strict=True))
        result = yield from self.value(expression.body)
        self.strand = whole
        return elements.block(result) if isinstance(expression.type, types.Block) else ()

    def _let(self, expression: typed.Let) -> Steps:
        self._bind(expression.variable, (yield from self.value(expression.value)))
        return ()

    def _shared(self, expression: typed.Shared) -> Steps:
        yield from ()
        slots = self.strand.slots
        windows = self.strand.batch.shared(expression, self.strand.calls)
        self.variables[expression.variable] = places.Place(windows, 1, slots[:1] if slots[0] == slots[-1] else slots)
        return ()

    def _assign(self, expression: typed.Assign) -> Steps:
        place = yield from self.place(expression.place)
        value = yield from self.value(expression.value)
        if expression.operation:
            old = places.read(self._at(expression.place), place)
            self.watcher.see(self.strand, expression, (old, value))
            value = arithmetic.per_lane(expression.operation, types.scalar_of(expression.place.type), old, value)
        places.write(self._at(expression.place), place, value)
        return ()

    def _call(self, call: typed.Call) -> Steps:
        arguments, outer = (yield from self._all(call.arguments)), self.strand.calls
        self.watcher.see(self.strand, call, arguments)
        self.strand.calls = (*outer, call.span)
        result = yield from self.run(call.function, arguments)
        self.strand.calls = outer
        return result

    def _print(self, expression: typed.Print) -> Steps:
        columns = [self.strand.of_active(value).T for value in (yield from self._all(expression.values))]
        for _, *row in zip(self.strand.active, *columns, strict=True):
            shown = [report.show(each.type, value) for each, value in zip(expression.values, row, strict=True)]
            sys.stdout.write(report.line(expression.texts, shown))
        sys.stdout.flush()
        return ()

    def _assert(self, expression: typed.Assert) -> Steps:
        if self.strand.batch.grid.debug:
            holds = yield from self.value(expression.condition)
            faults.require(self.strand, holds, expression.message, self._at(expression).site)
        return ()

    def _sequence(self, block: typed.Block) -> Steps:
        for statement in block.statements:
            yield from self.value(statement)
        return (yield from self.value(block.result)) if block.result else ()

    def _block(self, block: typed.Block) -> Steps:
        steps = self.value(block.result) if block.result and not block.statements else self._sequence(block)
        return steps if block.label is None else self._labelled(steps, block.label)

    def _labelled(self, steps: Steps, label: typed.Label) -> Steps:
        entered = self.strand.mask
        self.exits[label] = end = _Arrivals()
        yield from self._arrive(steps, end)
        return end.go_on(self.strand, entered)

    def _arrive(self, steps: Steps, end: _Arrivals) -> Steps:
        try:
            value = yield from steps
        except _AllLeft:
            return
        end.add(self.strand.mask, value)

    def _leave(self, expression: typed.Leave) -> Steps:
        value = (yield from self.value(expression.value)) if expression.value else ()
        self.exits[expression.label].add(self.strand.mask, value)
        self.strand.set_aside(self.strand.mask, expression.span)
        raise _AllLeft

    def _split(self, condition: Array) -> tuple[Array | None, Array | None]:
        """The active units for which it holds, and those for which it does not. None stands for no unit."""
        mask = self.strand.mask
        if len(condition) == 1:
            return (mask, None) if condition[0] else (None, mask)
        holds, fails = mask & condition, mask & ~condition
        return (None, mask) if not holds.any() else (holds, fails) if fails.any() else (mask, None)

    def _if(self, expression: typed.If) -> Steps:
        holds, fails = self._split((yield from self.value(expression.condition)))
        if holds is None or fails is None:
            taken = expression.otherwise if holds is None else expression.then
            return (yield from self.value(taken)) if taken else ()
        entered, end = self.strand.mask, _Arrivals()
        for branch, mask, others in (expression.then, holds, fails), (expression.otherwise, fails, holds):
            if branch:
                self.strand.mask = mask
                self.strand.set_aside(others, expression.condition.span)
                yield from self._arrive(self.value(branch), end)
            else:
                end.add(mask, ())
        return end.go_on(self.strand, entered)

    def _loop(self, loop: typed.Loop) -> Steps:
        while True:
            for _ in range(_WATCHED_ROUND - 1):
                yield from self.value(loop.body)
            yield from self._watched_round(loop)

    def _watched_round(self, loop: typed.Loop) -> Steps:
        """After a round that changed nothing, every later one is the same until another strand changes something."""
        strand, batch = self.strand, self.strand.batch
        mask, changes = strand.mask, batch.changes
        outer_epoch, outer_change = strand.watched_epoch, strand.oldest_change
        strand.epoch = strand.watched_epoch = strand.oldest_change = epoch = strand.epoch + 1
        try:
            yield from self.value(loop.body)
            is_spinning = strand.mask is mask and strand.oldest_change == epoch and batch.changes == changes
        finally:
            strand.watched_epoch, strand.oldest_change = outer_epoch, min(outer_change, strand.oldest_change)
        if is_spinning:
            yield from self._at(loop).wait(lambda: batch.changes != changes, "in this loop, which changes nothing")
        elif batch.apart:
            yield from self._at(loop).give_way()

    def _for(self, loop: typed.For) -> Steps:
        counter, stop, step = yield from self._all([loop.start, loop.end, loop.step])
        strand, entered, end = self.strand, self.strand.mask, _Arrivals()
        goes_on = (step > 0) & (counter <= stop if loop.inclusive else counter < stop)
        # Without a sign the distance cannot overflow, and this is how many rounds follow the first.
        distance = arithmetic.bits_of(stop - counter) - int(not loop.inclusive)
        later_rounds, done = distance // np.maximum(arithmetic.bits_of(step), 1), 0
        while True:
            staying, finished = self._split(goes_on)
            if finished is not None:
                end.add(finished, ())
                strand.set_aside(end.mask if end.mask is not None else finished, loop.span)
            if staying is None:
                break
            strand.mask = staying
            self._bind(loop.variable, counter)
            try:
                yield from self.value(loop.body)
            except _AllLeft:
                break
            goes_on, counter, done = later_rounds > done, counter + step, done + 1
        return end.go_on(strand, entered)


_PLACES = (typed.Local, typed.Deref, typed.Index, typed.Field, typed.Payload, typed.Slice, typed.Storage)
# Each kind of expression has a method of its name, but for the places.
_RULES: dict[type, Callable[[Evaluator, Any], Steps]] = {
    kind: getattr(Evaluator, f"_{kind.snake_name}", Evaluator._read) for kind in typed.Expression.__subclasses__()
}
