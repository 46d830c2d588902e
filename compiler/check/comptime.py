"""Evaluates typed expressions at compile time."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from cubec.compiler import arithmetic, limits, ops, typed, types
from cubec.compiler.check.context import Checker
from cubec.compiler.check.inference import current
from cubec.compiler.errors import CompileError, Span, brief
from cubec.compiler.types import Choice, Known


class NotConstantError(CompileError):
    """The expression depends on something that exists only at run time."""


def evaluate(checker: Checker, expression: typed.Expression) -> Known:
    type_ = current(expression.type)
    if type_.holds_reference:
        raise NotConstantError("a constant cannot hold a reference", expression.span)
    if checker.knows_blocks and type_.holds_block:
        raise NotConstantError("a constant cannot hold a block", expression.span, "use `let`")
    # `Known` compares by the value's `repr`, which takes time to build, so a large value counts as many steps.
    _Evaluator(checker).spend(type_.value_count // 4, expression.span)
    if isinstance(expression, typed.Constant):
        return Known(type_, expression.value)
    try:
        return Known(type_, _Evaluator(checker).value(expression))
    except _Left as left:
        raise NotConstantError("a constant cannot jump out of its expression", left.span) from None


def attempt(checker: Checker, expression: typed.Expression) -> Known | None:
    try:
        return evaluate(checker, expression)
    except NotConstantError:
        return None


class _Left(Exception):
    def __init__(self, label: typed.Label, value: Any, span: Span) -> None:
        self.label, self.value, self.span = label, value, span


@dataclass(slots=True)
class _Place:
    """Values are immutable, so a write rebuilds each container on the way to its variable."""

    read: Callable[[], Any]
    write: Callable[[Any], None]


class _Unknown(_Place):
    """A run-time variable. It can be borrowed, so a method that looks only at its receiver's type is a constant."""

    def __init__(self, variable: typed.Variable, span: Span) -> None:
        def refuse(*_: Any) -> NoReturn:
            hint = "declare it with `const`, or as a `comptime` parameter"
            raise NotConstantError(f"`{variable.name}` is not known at compile time", span, hint)

        super().__init__(refuse, refuse)


def _cell(value: Any) -> _Place:
    box = [value]
    return _Place(lambda: box[0], lambda new: box.__setitem__(0, new))


class _Evaluator:
    def __init__(self, checker: Checker) -> None:
        self.checker = checker
        self.variables: dict[typed.Variable, _Place] = {}
        self.calls = 0

    def spend(self, steps: int, span: Span) -> None:
        self.checker.steps += steps
        if self.checker.steps > limits.COMPTIME_STEPS:
            raise CompileError(f"compile-time evaluation takes more than {limits.COMPTIME_STEPS:,} steps", span)

    def value(self, expression: typed.Expression) -> Any:
        self.spend(1, expression.span)
        match expression:
            case typed.Constant():
                return expression.value
            case typed.Local() | typed.Field() | typed.Payload() | typed.Index() | typed.Slice() | typed.Deref():
                place = self.place(expression)
                # A reference from run time can be passed on, as long as nothing reads through it.
                is_lent = isinstance(place, _Unknown) and isinstance(expression.type, types.Reference)
                return place if is_lent else place.read()
            case typed.Apply(type=types.Block()):
                raise NotConstantError("a block is not known at compile time", expression.span)
            case typed.Apply() if (row := ops.FUNCTIONS.get(expression.operation)) is None or row.effect == "pure":
                values = [self.value(operand) for operand in expression.operands]
                source = current(expression.operands[-1].type)
                return arithmetic.apply(expression.operation, current(expression.type), source, values)
            case typed.Block():
                return self.block(expression)
            case typed.Let():
                self.variables[expression.variable] = _cell(self.value(expression.value))
            case typed.Assign():
                place, value = self.place(expression.place), self.value(expression.value)
                if expression.operation:
                    type_ = current(expression.place.type)
                    value = arithmetic.apply(expression.operation, type_, type_, [place.read(), value])
                place.write(value)
            case typed.If():
                branch = expression.then if self.value(expression.condition) else expression.otherwise
                return self.value(branch) if branch else ()
            case typed.Leave():
                raise _Left(expression.label, self.value(expression.value) if expression.value else (), expression.span)
            case typed.Loop():
                while True:
                    self.value(expression.body)
            case typed.For():
                start, end, step = self.value(expression.start), self.value(expression.end), self.value(expression.step)
                for position in range(start, end + expression.inclusive, step) if step > 0 else ():
                    self.variables[expression.variable] = _cell(position)
                    self.value(expression.body)
            case typed.Call():
                return self.call(expression)
            case typed.Aggregate():
                return tuple([self.value(item) for item in expression.items])
            case typed.Repeat():
                assert isinstance(expression.type, types.Array)
                self.spend(expression.type.length // 64, expression.span)
                return (self.value(expression.item),) * expression.type.length
            case typed.MakeVariant():
                return Choice(expression.variant, tuple([self.value(item) for item in expression.items]))
            case typed.IsVariant():
                return self.value(expression.base).variant == expression.variant
            case typed.Borrow():
                return self.place(expression.place)
            case typed.Extent() if isinstance(expression.base.type, types.Buffer):
                return len(self.value(expression.base))
            case typed.Assert():
                # A view's own check of its bounds is for debugging. Here the read gives zero, as for an array.
                is_written = expression.condition.span != expression.span
                if is_written and not self.value(expression.condition):
                    raise CompileError(f"assertion failed at compile time: {expression.message}", expression.span)
            case _:
                raise NotConstantError(f"`{brief(expression.span)}` is not known at compile time", expression.span)
        return ()

    def block(self, block: typed.Block) -> Any:
        try:
            for statement in block.statements:
                self.value(statement)
            return self.value(block.result) if block.result else ()
        except _Left as left:
            if left.label is not block.label:
                raise
            return left.value

    def call(self, call: typed.Call) -> Any:
        function = call.function
        if not hasattr(function, "body"):
            raise CompileError(f"checking `{function.name}` needs its own result", call.span)
        if self.calls >= limits.CALL_DEPTH:
            raise CompileError(f"calls nest more than {limits.CALL_DEPTH} deep", call.span)
        arguments = [_cell(self.value(argument)) for argument in call.arguments]
        outer, self.variables = self.variables, dict(zip(function.parameters, arguments, strict=True))
        self.calls += 1
        try:
            return self.value(function.body)
        except RecursionError:
            raise CompileError("compile-time evaluation nests too deeply", call.span) from None
        finally:
            self.variables = outer
            self.calls -= 1

    def place(self, expression: typed.Expression) -> _Place:
        match expression:
            case typed.Local(variable=variable):
                return self.variables.get(variable) or _Unknown(variable, expression.span)
            case typed.Deref():
                reference = self.place(expression.reference)
                return reference if isinstance(reference, _Unknown) else reference.read()
            case typed.Field():
                base = self.place(expression.base)
                return base if isinstance(base, _Unknown) else self.item(base, expression.position, expression)
            case typed.Payload():
                whole = self.place(expression.base)
                items = _Place(lambda: whole.read().items, lambda new: whole.write(Choice(whole.read().variant, new)))
                return self.item(items, expression.position, expression)
            case typed.Index():
                return self.item(self.place(expression.base), self.value(expression.indices[0]), expression)
            case typed.Slice():
                base = self.place(expression.base)
                start = self.value(expression.start) if expression.start else 0
                end = self.value(expression.end) if expression.end else len(base.read())
                start, end = (start, end) if 0 <= start <= end else (0, 0)
                return _Place(
                    lambda: base.read()[start:end],
                    lambda new: base.write(base.read()[:start] + new + base.read()[end:]),
                )
        return _cell(self.value(expression))

    def item(self, base: _Place, position: int, expression: typed.Expression) -> _Place:
        if not 0 <= position < len(base.read()):
            return _Place(lambda: types.zero_of(current(expression.type)), lambda _: None)

        def write(new: Any) -> None:
            items = base.read()
            self.spend(len(items) // 256, expression.span)
            base.write((*items[:position], new, *items[position + 1 :]))

        return _Place(lambda: base.read()[position], write)
