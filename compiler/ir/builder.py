"""Appends statements to blocks. It folds operations whose operands are all constant, and nothing else."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from cubec.compiler import arithmetic, ops
from cubec.compiler.errors import Span
from cubec.compiler.ir import nodes as ir
from cubec.compiler.types import BOOL, SCALARS, U32, UNSIGNED, Block, Line, Scalar, Type, scalar_of, shaped_like

Emitted = TypeVar("Emitted", bound=ir.Statement)
Operand = ir.Value | int


class Builder:
    def __init__(self) -> None:
        self.block: ir.Block = []
        # Whether the block has been left for certain, so that nothing more in it can run.
        self.ended = False
        self.fast_math = False
        self.size = 0
        self._constants: dict[tuple[Scalar, int], ir.Constant] = {(BOOL, 1): ir.TRUE, (BOOL, 0): ir.FALSE}

    def emit(self, statement: Emitted) -> Emitted:
        self.block.append(statement)
        self.size += 1
        return statement

    @contextmanager
    def inside(self, block: ir.Block) -> Iterator[None]:
        outer = self.block, self.ended
        self.block, self.ended = block, False
        try:
            yield
        finally:
            self.block, self.ended = outer

    def constant(self, type_: Type, value: Any) -> ir.Value:
        # Most are integers that were asked for before. A float's key is its bits.
        if type(type_) is Scalar and not type_.is_float and (known := self._constants.get((type_, value))):
            return known
        if isinstance(type_, Line):
            lanes = value if isinstance(value, tuple) else (value,) * type_.lanes
            return self.line([self.constant(type_.element, lane) for lane in lanes])
        if isinstance(type_, Block):
            return self.operation("splat", type_, (self.constant(type_.element, value),))
        assert isinstance(type_, Scalar)
        value = float(value) if type_.is_float else bool(value) if type_ is BOOL else arithmetic.wrap(type_, value)
        key = type_, arithmetic.to_bits(type_, value) if type_.is_float else value
        return self._constants.get(key) or self._constants.setdefault(key, ir.constant(type_, value))

    def apply(self, name: str, *operands: Operand) -> ir.Value:
        """An operation whose type follows from its operands. A Python integer takes the type of the others."""
        first = name == "select"
        model = operands[first]
        if not isinstance(model, ir.Value):
            model = next(each for each in operands[first:] if isinstance(each, ir.Value))
        source = model.type
        values = tuple([each if isinstance(each, ir.Value) else self.constant(source, each) for each in operands])
        result = ops.OPERATIONS[name].result if name in ops.OPERATIONS else "same"
        if result == "element":
            source = scalar_of(source)
        elif result != "same":
            source = shaped_like(source, BOOL if result == "bool" else U32)
        return self.operation(name, source, values)

    def operation(self, name: str, type_: Type, operands: tuple[ir.Value, ...]) -> ir.Value:
        if name in ("cast", "bitcast") and operands[0].type == type_:
            return operands[0]
        if name == "bitcast" and all([type(it) is Scalar and it.is_integer for it in (type_, operands[0].type)]):
            # C spells a bitcast by its result alone, as one from a float.
            name = "cast"
        may_fold = isinstance(operands[0], ir.Constant)
        if may_fold and isinstance(type_, Scalar) and all([isinstance(each, ir.Constant) for each in operands]):
            return self._folded(name, type_, operands)
        if isinstance(type_, Block):
            return self.emit(ir.Operation(type_, name, operands, self.fast_math))
        if name == "and" and ir.TRUE in operands:
            return operands[operands[0] is ir.TRUE]
        return self.computed(name, type_, operands)

    def computed(self, name: str, type_: Type, operands: tuple[ir.Value, ...]) -> ir.Value:
        return self.emit(ir.Operation(type_, name, operands, self.fast_math))

    def _folded(self, name: str, type_: Scalar, operands: tuple[ir.Value, ...]) -> ir.Value:
        values = [each.value for each in operands if isinstance(each, ir.Constant)]
        verb, _, format_ = name.partition("_")
        if verb == "decode":
            return self.constant(type_, arithmetic.from_bits(SCALARS[format_], values[0]))
        if verb == "encode":
            small = SCALARS[format_.removesuffix("_pair")]
            halves = [arithmetic.to_bits(small, arithmetic.round_to(small, value)) for value in values]
            return self.constant(type_, sum(half << 16 * position for position, half in enumerate(halves)))
        return self.constant(type_, arithmetic.apply(name, type_, operands[-1].type, values))

    def cast(self, value: ir.Value, element: Scalar) -> ir.Value:
        return self.operation("cast", shaped_like(value.type, element), (value,))

    def bitcast(self, value: ir.Value, type_: Type) -> ir.Value:
        return self.operation("bitcast", type_, (value,))

    def select(self, test: ir.Value, if_true: ir.Value, if_false: ir.Value) -> ir.Value:
        """One `bool` chooses between two scalars or two whole lines."""
        if test is ir.TRUE:
            return if_true
        if isinstance(if_true.type, Line):
            test = self.operation("splat", shaped_like(if_true.type, BOOL), (test,))
        return self.apply("select", test, if_true, if_false)

    def line(self, lanes: Sequence[ir.Value]) -> ir.Value:
        return self.operation("line", Line(lanes[0].type, len(lanes)), tuple(lanes))

    def lane(self, line: ir.Value, index: Operand) -> ir.Value:
        """The index must be in range."""
        index = index if isinstance(index, ir.Value) else self.constant(U32, index)
        return self.operation("lane", scalar_of(line.type), (line, index))

    def lanes(self, value: ir.Value) -> list[ir.Value]:
        return [self.lane(value, at) for at in range(value.type.lanes)] if isinstance(value.type, Line) else [value]

    def from_lanes(self, type_: Type, lanes: Sequence[ir.Value]) -> ir.Value:
        return self.line(lanes) if isinstance(type_, Line) else lanes[0]

    def words(self, x: ir.Value) -> list[ir.Value]:
        """The bits of a scalar as `u32`s, with the low one first."""
        bits = scalar_of(x.type).bits
        if bits == 64:
            return self.lanes(self.bitcast(x, Line(U32, 2)))
        return [self.cast(x if x.type is BOOL else self.bitcast(x, UNSIGNED[bits]), U32)]

    def position(self, which: Any, highest: int, lowest: int = 0) -> ir.Value:
        if lowest == highest:
            return self.constant(U32, lowest)
        position = self.emit(ir.Position(U32, which))
        position.bounds = lowest, highest
        return position

    def declare(self, name: str | None, value: ir.Value) -> ir.Variable:
        return self.emit(ir.Declare(ir.Variable(name, value.type), value)).variable

    def read(self, variable: ir.Variable) -> ir.Value:
        return self.emit(ir.Read(variable.type, variable))

    def write(self, variable: ir.Variable, value: ir.Value) -> None:
        self.emit(ir.Write(variable, value))

    def load(self, type_: Type, memory: ir.Memory, index: ir.Value, guard: ir.Value = ir.TRUE) -> ir.Value:
        return self.emit(ir.Load(type_, memory, index, guard))

    def store(self, memory: ir.Memory, index: ir.Value, guard: ir.Value, value: ir.Value) -> None:
        self.emit(ir.Store(memory, index, guard, value))

    def atomic(
        self, operation: str, type_: Type, memory: ir.Memory, index: ir.Value, guard: ir.Value, *operands: ir.Value
    ) -> ir.Value:
        return self.emit(ir.Atomic(type_, memory, index, guard, operation, operands))

    def assume(self, condition: ir.Value, holds: bool) -> None:
        """Called on entering a branch. The simplifying builder narrows its bounds from the condition."""

    def branch(
        self, condition: ir.Value, span: Span, then: Callable[[], object], otherwise: Callable[[], object] | None = None
    ) -> None:
        """Builds an `If` by calling the two functions. With a constant condition, it calls one in place."""
        if isinstance(condition, ir.Constant):
            taken = then if condition.value else otherwise
            if taken:
                taken()
            return
        statement = ir.If(condition, [], [], span)
        ended = []
        for block, fill, holds in (statement.then, then, True), (statement.otherwise, otherwise, False):
            with self.inside(block):
                if fill:
                    self.assume(condition, holds)
                    fill()
                ended.append(self.ended)
        self.emit(statement)
        self.ended = all(ended)
        if any(ended):
            self.assume(condition, ended[1])

    def scope(self, span: Span, fill: Callable[[ir.Label], object]) -> None:
        """Builds a block that can be left early. If nothing leaves it, its statements join the enclosing block."""
        label, body = ir.Label(), ir.Block()
        with self.inside(body):
            fill(label)
            ended = self.ended
        if body and isinstance(body[-1], ir.Leave) and body[-1].label is label:
            body.pop()
            label.uses, ended = label.uses - 1, False
        if label.uses:
            self.emit(ir.Scope(label, body, span))
        else:
            self.block += body
            self.ended = ended

    def leave(self, label: ir.Label) -> None:
        label.uses += 1
        self.emit(ir.Leave(label))
        self.ended = True

    def loop(self, span: Span, fill: Callable[[], object]) -> None:
        statement = ir.Loop([], span)
        with self.inside(statement.body):
            fill()
        self.emit(statement)
        self.ended = True

    def count(
        self, start: ir.Value, end: ir.Value, step: ir.Value, span: Span, fill: Callable[[ir.Counter], object],
        stays_rolled: bool = False,
    ) -> None:  # fmt: skip
        statement = ir.For(ir.Counter(start.type), start, end, step, [], span, stays_rolled=stays_rolled)
        with self.inside(statement.body):
            self.begin_counting(statement)
            fill(statement.counter)
        self.emit(statement)

    def begin_counting(self, loop: ir.For) -> None:
        """Called on entering a counted loop. The simplifying builder sets the counter's bounds."""
